"""Driving a batched tensor simulator, in any autoreset mode, without reading a value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from pipeline.engine.faults import Fault, running_checks, without
from pipeline.engine.tensor_stage import choose, zeroed
from pipeline.envs.backends.extras import InfoKeys, end_to_end, info_spec, lookup, wanted_specs
from pipeline.envs.backends.mask_method import MaskMethod, method_of, rows_have_method
from pipeline.envs.backends.old_api import refuse_step
from pipeline.envs.backends.same_step import final_observations
from pipeline.envs.backends.simulators import reward_vector
from pipeline.envs.backends.spaces import check_not_observed, chosen_entries, observation_key
from pipeline.envs.backends.tensor_adapters import Adapter, unwrapped
from pipeline.envs.backends.tensor_spaces import TensorCodec, checked_tensor
from pipeline.envs.core import Options
from pipeline.envs.tally import InfoTally
from pipeline.keys import (
    ACTION,
    DONE,
    FIRST,
    FLAGS,
    REWARD,
    REWARD_VECTOR,
    TERMINATED,
    TRUNCATED,
    Frame,
    Key,
)
from pipeline.specs import Categorical, FrameSpecs, MultiCategorical, TensorSpec
from pipeline.specs.frame import with_agents
from pipeline.specs.spec import bounds_of


class TensorDriver:
    """Turns a simulator's results into frames, which are copies of any buffers that it reuses."""

    mask_method: MaskMethod | None = None
    _repeats_last = False

    def __init__(
        self,
        adapter: Adapter,
        info_keys: InfoKeys,
        observation_keys: Key | Iterable[Key] | None,
        reward_vector_size: int | None,
        repeats_last: bool = False,
    ) -> None:
        self._repeats_last = repeats_last
        if not repeats_last:
            adapter.ask_for_last_observations()
        self.adapter, self._batch, device = adapter, adapter.batch, adapter.device
        space = chosen_entries(adapter.observation_space, observation_keys)
        self.spaces = space, adapter.action_space
        self._observations = TensorCodec(space, observation_key(space), self._batch, device)
        self._actions = TensorCodec(adapter.action_space, ACTION, self._batch, device)
        wanted = wanted_specs(info_keys)
        # What has no spec is learned from a reset, which the first real reset then replaces.
        info = adapter.reset(None, None)[1] if None in wanted.values() else {}
        specs = {key: info_spec(key, spec, info, len(self._batch)) for key, spec in wanted.items()}
        self._info = {key: spec.to(device) for key, spec in (specs | adapter.added).items()}
        check_not_observed(self._info, self._observations.specs)
        vector = {key: spec.to(device) for key, spec in reward_vector(reward_vector_size).items()}
        observed, self._rewards = self._observations.specs | self._info | vector, (REWARD, *vector)
        method = MaskMethod(adapter.action_space, observed)
        if method.specs and method_of(adapter.simulator):
            self.mask_method = method
            observed |= {key: spec.to(device) for key, spec in method.specs.items()}
        elif method.specs and rows_have_method(unwrapped(adapter.simulator)):
            raise TypeError(
                "The envs inside this vector env give masks as NumPy arrays, by action_masks(). "
                "Pass it to GymWrapper, without the wrapper that makes tensors."
            )
        self.specs = with_agents(
            FrameSpecs(observed, self._actions.specs, device=device), adapter.agent_names
        )
        self._choices = {
            key: (bounds[1].to(device), Fault(ValueError, f"{key!r} is outside the space, {spec}."))
            for key, spec in observed.items()
            if isinstance(spec, (Categorical, MultiCategorical)) and (bounds := bounds_of(spec))
        }
        self.info: Any = {}  # Of the last step or reset.
        self._unset = self.specs[DONE].zero(self._batch)
        zeros = {k: self.specs[k].zero(self._batch) for k in (*self._rewards, *self._actions.specs)}
        self._first_entries = zeros | dict.fromkeys(FLAGS, self._unset) | {FIRST: ~self._unset}
        self._restarted: Frame = {}  # In SAME_STEP mode, the observations after its own resets.
        self.next_seed: int | None = None
        self.tally: InfoTally | None = None

    def step(self, actions: Frame, before: Frame) -> Frame:
        results = self.adapter.step(self._actions.write(actions))
        if len(results) != 5:
            refuse_step(results)
        observation, *outcome = results[:4]
        info = results[4] or {}
        keys = (self._rewards[-1], TERMINATED, TRUNCATED)
        frame: Frame = {key: self._column(key, value) for key, value in zip(keys, outcome)}
        if REWARD not in frame:
            frame[REWARD] = frame[REWARD_VECTOR].sum(-1, keepdim=True)
        frame |= actions | {DONE: frame[TERMINATED] | frame[TRUNCATED], FIRST: self._unset}
        observed = self._observed(observation, info)
        if self.adapter.mode is AutoresetMode.NEXT_STEP:
            fillers = frame[FIRST] = before[DONE]
            frame |= {key: zeroed(fillers, frame[key]) for key in (*self._rewards, *actions)}
        elif self.adapter.mode is AutoresetMode.SAME_STEP:
            self._restarted = observed
            observed = observed | choose(
                frame[DONE], *self._last_and_new(observation, info, before, frame[DONE])
            )
            self._check_choices(observed)
        if self.tally is not None:
            self.tally.add(info, frame)
        return observed | frame

    def _check_choices(self, observed: Frame) -> None:
        checks = running_checks()
        for key, (highest, fault) in self._choices.items():
            checks.require((observed[key] >= 0) & (observed[key] <= highest), fault)

    def _last_and_new(
        self, observation: Any, info: Any, before: Frame, done: Tensor
    ) -> tuple[Frame, Frame]:
        """Return what the rows that ended saw last, and the same entries after their reset."""
        final = final_observations(info)
        if final is not None and not self._observations.are_the_same(final, observation):
            last = self._observations.read(final, " in its final_obs")
        else:
            last = {key: before[key] for key in self._observations.specs}
            if not self._repeats_last:
                message = (
                    "The simulator reset an episode and gave no copy of its last observation. "
                    f"{self.adapter.last_observation_switch} To take the one before in its place, "
                    "as rsl_rl does, pass repeat_last_observation=True to TensorEnv."
                )
                running_checks().require(~done, Fault(ValueError, message))
        if "final_info" in info:
            last |= self._read_info(info["final_info"])
        return last, {key: self._restarted[key] for key in last}

    def reset(self, rows: Tensor | None, options: Options, before: Frame) -> Frame:
        if rows is None:
            self._restarted = self._observed(*self.adapter.reset(self._take_seed(), options))
            return self._restarted | self._first_entries
        if self.adapter.mode is not AutoresetMode.SAME_STEP:
            return before | self._reset_rows(rows, options) | self._first_entries
        # The rows that ended have been reset by the simulator already.
        observed = self._restarted
        if self.adapter.resets_rows:
            rows = without(rows, before[DONE]) if options is None else rows
            fresh = self._reset_rows(rows, options)
            observed = self._restarted = choose(rows, fresh, observed) if fresh else observed
        return observed | self._first_entries

    def reset_ended(self, rows: Tensor, before: Frame) -> Frame:
        if self.adapter.mode is AutoresetMode.SAME_STEP:
            return self._restarted | self._first_entries
        return self.reset(rows, None, before)

    def _reset_rows(self, rows: Tensor, options: Options) -> Frame:
        """Return the observations after resetting these rows, or nothing if there are none."""
        mask = rows[..., 0]
        if self.adapter.is_known_empty(mask):
            return {}
        observation, info = self.adapter.reset_rows(mask, self._take_seed(), options)
        if self.tally is not None and info and "log" in info:
            # mjlab and Isaac Lab sum up the episodes that they reset.
            self.tally.add_summaries({"log": info["log"]})
        return self._observed(observation, info)

    def awaits_seed(self) -> bool:
        return self.next_seed is not None and self.adapter.mode is AutoresetMode.DISABLED

    def _take_seed(self) -> int | None:
        if torch.compiler.is_compiling():
            return None
        seed, self.next_seed = self.next_seed, None
        return seed

    def _column(self, key: Key, value: Any) -> Tensor:
        if isinstance(value, Tensor) and value.shape == self._batch:
            value = value.unsqueeze(-1)
        if isinstance(value, Tensor) and key in FLAGS:
            value = value.bool()
        return checked_tensor(key, value, self.specs[key], self._batch)

    def _observed(self, observation: Any, info: Any) -> Frame:
        self.info = info
        observed = self._observations.read(observation) | self._read_info(info)
        self._check_choices(observed)
        if self.mask_method is not None:
            result = method_of(self.adapter.simulator)()
            for leaf in self.mask_method.leaves:
                flags = end_to_end(leaf.within(result)).reshape(*self._batch, -1)
                spec, where = self.specs[leaf.key], " from action_masks()"
                observed[leaf.key] = checked_tensor(leaf.key, flags, spec, self._batch, where)
        return observed

    def _read_info(self, info: Any) -> Frame:
        return {key: self._info_entry(info, key, spec) for key, spec in self._info.items()}

    def _info_entry(self, info: Any, key: Key, spec: TensorSpec) -> Tensor:
        value, present = lookup(info, key)
        if value is None:
            return spec.zero(self._batch)
        if isinstance(value, (int, float)):
            value = torch.full((), value, dtype=torch.float64, device=spec.device)
        if isinstance(value, Tensor) and spec.shape.numel() == 1 and value.ndim <= 1:
            # One number, such as a mean for the log, holds for every row.
            value = value.reshape(-1, *spec.shape)
            value = value.expand(*self._batch, *spec.shape) if len(value) == 1 else value
        entry = checked_tensor(key, value, spec, self._batch)
        return entry if present is None else zeroed(~present.reshape(-1, 1), entry)

    def holders(self) -> list[object]:
        """Return the objects in whose attributes a step may leave tensors."""
        simulator = self.adapter.simulator
        return [self, self.tally, simulator, unwrapped(simulator)]
