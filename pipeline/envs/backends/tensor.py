"""Batched simulators that take and return tensors, as envs of this library."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from pipeline.arguments import check_bool
from pipeline.arrays.checks import Fault, require
from pipeline.arrays.rows import Rows
from pipeline.envs.backends.adapters.protocol import MASK, TensorAdapter, Value
from pipeline.envs.backends.adapters.tensor_simulators import tensor_adapter_for
from pipeline.envs.backends.attributes import Simulator, unwrapped
from pipeline.envs.backends.extras import InfoKeys
from pipeline.envs.backends.same_step import final_observations
from pipeline.envs.backends.tensor_reading import TensorReader
from pipeline.envs.backends.vector import VectorSource
from pipeline.envs.base import EnvBase
from pipeline.envs.core import Core
from pipeline.envs.infos import Info
from pipeline.envs.origin import Origin
from pipeline.envs.source import Options
from pipeline.keys import ACTION, Frame, Key
from pipeline.specs import Bounded


class TensorEnv(EnvBase):
    """A batched simulator that follows Gymnasium's vector calls on tensors.

    It needs ``num_envs``, ``single_observation_space``, ``single_action_space``, ``device``,
    ``reset`` and ``step``, and no base class. It may reuse its buffers. The envs of Isaac Lab,
    mjlab and ManiSkill, MuJoCo Playground's wrapper and rsl_rl's ``VecEnv`` are recognised as they
    are. Keys and specs are as for ``GymWrapper``. On a device, a step reads no value on the host.

    Args:
        autoreset_mode: A ``gymnasium.vector.AutoresetMode`` or its name; by default the
            simulator's ``metadata["autoreset_mode"]``. With ``SAME_STEP``, the simulator gives the
            whole batch's last observations as ``info["final_obs"]``. With ``DISABLED``, it gets
            ``reset(options={"reset_mask": mask})``, where the mask may be all false.
        info_keys: Entries of ``info`` to add as observations, as for ``GymWrapper``.
        observation_keys: Keep only these entries, or branches, of a Dict observation space.
        reward_vector_size: For a simulator that gives several rewards, as for ``GymWrapper``.
        repeat_last_observation: Where a ``SAME_STEP`` simulator gives no last observation, take
            the one before. Otherwise Isaac Lab, mjlab and Playground are made to give it, and
            any other simulator is refused at the end of its first episode.

    >>> import gymnasium as gym
    >>> simulator = gym.wrappers.vector.NumpyToTorch(gym.make_vec("CartPole-v1", 8))
    >>> TensorEnv(simulator).rollout(3)["next", "observation"].shape
    torch.Size([8, 3, 4])
    """

    def __init__(
        self,
        simulator: Simulator,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        info_keys: InfoKeys = None,
        observation_keys: Key | Iterable[Key] | None = None,
        reward_vector_size: int | None = None,
        repeat_last_observation: bool = False,
    ) -> None:
        check_bool("repeat_last_observation", repeat_last_observation)
        adapter = tensor_adapter_for(simulator, autoreset_mode)
        if repeat_last_observation and adapter.mode is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"In {adapter.mode.name} mode no last observation is lost, so leave out "
                "repeat_last_observation."
            )
        reading = info_keys, observation_keys, reward_vector_size
        self._source = TensorSource(adapter, *reading, repeat_last_observation)
        super().__init__(Core(self._source))

    def __repr__(self) -> str:
        name, device = type(unwrapped(self._source.simulator)).__name__, self._source.device
        return f"TensorEnv({name}, batch_size={tuple(self.batch_size)}, device={device})"


class TensorSource(VectorSource):
    adapter: TensorAdapter
    reader: TensorReader
    takes_tensors = True
    cannot_reset_rows = (
        "This simulator cannot reset some rows and leave the others. Reset all of it, or "
        "use one whose autoreset mode is DISABLED."
    )

    def __init__(
        self,
        adapter: TensorAdapter,
        info_keys: InfoKeys,
        observation_keys: Key | Iterable[Key] | None = None,
        reward_vector_size: int | None = None,
        repeats_last: bool = False,
    ) -> None:
        if not repeats_last:
            adapter.ask_for_last_observations()
        reader = TensorReader(adapter, info_keys, observation_keys, reward_vector_size)
        super().__init__(adapter.simulator, reader, adapter.batch, adapter.device)
        self.adapter, self._repeats_last = adapter, repeats_last
        self.can_reset_rows, self.is_only_one = adapter.resets_rows, adapter.is_only_one
        self.has_fillers = adapter.mode is AutoresetMode.NEXT_STEP
        # What a simulator makes in inference mode it cannot write into outside of that mode.
        self.simulation.inference = torch.is_inference_mode_enabled()

    def origin(self) -> Origin:
        """A deployed policy has to keep to a limit that the simulator has kept for it."""
        origin, limit = super().origin(), self.adapter.action_limit
        if limit is None:
            return origin
        shape = origin.specs[ACTION].shape
        specs = origin.specs.with_action(ACTION, Bounded(-limit, limit, shape))
        return dataclasses.replace(origin, action_space=Box(-limit, limit, shape), specs=specs)

    def reset_ended(self, rows: Rows, before: Frame) -> Frame:
        if self.adapter.mode is AutoresetMode.SAME_STEP:  # Finding no other rows would take a wait.
            return self.reader.as_first(self._held)
        return self.reset(rows, None, before)

    def awaits_seed(self) -> bool:
        return self.next_seed is not None and self.adapter.mode is AutoresetMode.DISABLED

    def _after_step(self, observation: Value, info: Info, flags: Frame) -> Frame:
        return self.reader.observed(observation, info)

    def _with_last_observations(
        self, ended: Rows, observation: Value, info: Info, before: Frame
    ) -> Frame:
        codec, final = self.reader.observations, final_observations(info)
        if final is not None and not codec.are_the_same(final, observation):
            last = codec.read(final, " in its final_obs")
        else:
            last = {key: before[key] for key in codec.specs}
            if not self._repeats_last:
                message = (
                    "The simulator reset an episode and gave no copy of its last observation. "
                    f"{self.adapter.last_observation_switch} To take the one before in its place, "
                    "as rsl_rl does, pass repeat_last_observation=True to TensorEnv."
                )
                require(~ended.flags, Fault(ValueError, message))
        if "final_info" in info:
            last |= self.reader.read_info(info["final_info"])
        observed = self._held | {key: ended.put(self._held[key], x) for key, x in last.items()}
        self.reader.check_choices(observed)
        return observed

    def _restarted(self, rows: Rows, options: Options) -> Frame:
        if not rows.is_all:
            mask = rows.flags[..., 0]
            if not self.can_reset_rows or self._is_known_empty(mask):
                return {}
            options = {**(options or {}), MASK: mask.clone()}
        observation, info = self.adapter.reset(seed=self._take_seed(), options=options)
        self.info = info
        if self.info_sums is not None and not rows.is_all and info and "log" in info:
            self.info_sums.add_summaries({"log": info["log"]})  # Of the episodes that have ended.
        return self.reader.observed(observation, info or {})

    def _is_known_empty(self, mask: torch.Tensor) -> bool:
        """The mask is read where that is free, and where the simulator needs it."""
        if self.adapter.takes_empty_reset:
            return not torch.compiler.is_compiling() and mask.is_cpu and not mask.any()
        return not mask.is_meta and not mask.any()

    def _take_seed(self) -> int | None:
        if torch.compiler.is_compiling():
            return None
        seed, self.next_seed = self.next_seed, None
        return seed
