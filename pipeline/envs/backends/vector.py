"""Driving a Gymnasium vector env, in any of its autoreset modes, in terms of frames."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from pipeline.arrays import Rows, any_true, merge, put, stack_frames, take, true_rows
from pipeline.envs.backends.mask_method import METHOD, method_of, rows_have_method
from pipeline.envs.backends.old_api import checked_reset, refuse_step
from pipeline.envs.backends.same_step import (
    copying_ends,
    final_observations,
    reset_overwrites,
    share_memory,
)
from pipeline.envs.backends.simulators import (
    Backend,
    Reading,
    is_from,
    one_each,
    reach,
    rewards_of,
    with_flags,
)
from pipeline.envs.backends.tensor_adapters import ASK_FOR_MODE, as_mode
from pipeline.keys import DONE, FIRST, TERMINATED, Frame

USE_TENSOR_ENV = "GymWrapper passes NumPy arrays. Wrap a batched tensor simulator in TensorEnv."


class VectorSimulator(Backend):
    _keeps_last_frames = False  # Whether a trial has shown that no reset overwrites them.

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        reading: Reading,
        can_reset_rows: bool | None,
        mode: AutoresetMode | str | None,
    ) -> None:
        self._mode, info_keys, pixels = _mode_of(env, mode), reading.info_keys, reading.pixels
        if pixels and self._mode == AutoresetMode.SAME_STEP:
            raise ValueError(
                "A SAME_STEP vector env cannot render an episode's last frame. For from_pixels, "
                "use another autoreset mode or a SerialEnv."
            )
        self._is_ale = is_from("ale_py", env.unwrapped)
        if info_keys and self._is_ale and self._mode == AutoresetMode.SAME_STEP:
            raise ValueError(
                "In SAME_STEP mode, ALE gives no info for an episode's last step. For info_keys, "
                "use its default autoreset mode."
            )
        self._is_envpool = is_from("envpool", env.unwrapped)
        if self._is_envpool and getattr(env.unwrapped, "is_async", False):
            raise ValueError(
                "An EnvPool whose batch_size is below num_envs steps only some of its rows at a "
                "time. Make it without batch_size."
            )
        spaces = (env.single_observation_space, env.single_action_space)
        super().__init__(env, (env.num_envs,), spaces, reading)
        if can_reset_rows is None:
            known = self._is_ale or self._is_envpool
            known = known or isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv))
            # A wrapper may keep state of its own that a partial reset would spoil. Without
            # autoreset, though, partial resets are the only way to go on.
            can_reset_rows = known and (
                env is env.unwrapped or self._mode == AutoresetMode.DISABLED
            )
        self.can_reset_rows = can_reset_rows
        self.fillers = self._mode == AutoresetMode.NEXT_STEP and not can_reset_rows
        self._seeds = np.full(env.num_envs, None)
        self._ended = np.zeros((env.num_envs, 1), bool)
        self._held: Frame = {}  # In SAME_STEP mode, the observations after the env's own resets.
        self._gives_tensors = False
        if method_of(env) or rows_have_method(env.unwrapped):
            self.follow_mask_method()

    def step(self, actions: Frame) -> Frame:
        try:
            results = self._step(self.actions.write(actions))
        except (AttributeError, TypeError) as error:
            if self._gives_tensors:
                raise TypeError(f"The env failed on NumPy actions. {USE_TENSOR_ENV}") from error
            raise
        if len(results) != 5:
            refuse_step(results)
        observation, reward, terminated, truncated, info = results
        frame = self.observed(observation, info)
        rewards = rewards_of(reward, self.batch, self.reward_vector_size)
        outcome = with_flags(actions | rewards, terminated, truncated, self.batch)
        if self.fillers and any_true(self._ended):
            rows = true_rows(self._ended)
            outcome[FIRST] = self._ended
            for value in rewards.values():
                value[rows] = 0
            outcome.update({key: put(value, rows, 0) for key, value in actions.items()})
        self._ended, resets_itself = outcome[DONE], self._mode == AutoresetMode.SAME_STEP
        if self.mask_method is not None:
            frame |= self._masks(resets_itself | ~outcome[TERMINATED][:, 0])
        if resets_itself and any_true(self._ended):
            rows = true_rows(self._ended)
            last = self._last_frames(observation, info, rows)
            self._check_last_frames(last, take(frame, rows))
            if self.mask_method is not None:
                last |= stack_frames([self.mask_method.read(None)] * len(rows[0]))
            self._held, frame = frame, merge(frame, rows, last)
        elif self.fillers and final_observations(info) is not None:
            raise ValueError(
                'The vector env gives "final_obs", so it resets episodes within their last step, '
                'and not in the next one. Pass autoreset_mode="same_step" to GymWrapper.'
            )
        return frame | outcome

    def _step(self, actions: Any) -> tuple[Any, ...]:
        if self._mode == AutoresetMode.SAME_STEP and isinstance(self.env.unwrapped, SyncVectorEnv):
            with copying_ends(self.env.unwrapped):
                return self.env.step(actions)
        return self.env.step(actions)

    def _masks(self, asked: np.ndarray) -> Frame:
        """Return the masks of these rows. The others, whose games are over, allow everything."""
        assert self.mask_method is not None
        inner = self.env.unwrapped
        if method := method_of(self.env):
            results = [mask if is_asked else None for mask, is_asked in zip(method(), asked)]
        else:
            results = [_mask_of(inner, row) if asked[row] else None for row in range(len(asked))]
        return stack_frames([self.mask_method.read(result) for result in results])

    def _check_last_frames(self, last: Frame, first: Frame) -> None:
        """No copy can be made in an ``AsyncVectorEnv``'s workers, so look into what seems lost."""
        inner = self.env.unwrapped
        if self._keeps_last_frames or not isinstance(inner, AsyncVectorEnv):
            return
        if any(np.array_equal(*pair) for key in last for pair in zip(last[key], first[key])):
            if reset_overwrites(inner.env_fns[0], self.extras is not None):
                raise ValueError(
                    "The simulator's reset overwrites the results of its last step, and in "
                    "SAME_STEP mode an AsyncVectorEnv keeps no copy of them. Make it with "
                    "autoreset_mode=AutoresetMode.NEXT_STEP."
                )
            self._keeps_last_frames = True

    def _last_frames(self, observation: Any, info: dict[str, Any], rows: Rows) -> Frame:
        final = final_observations(info)
        if final is None or share_memory(final, observation):
            raise ValueError(
                'A SAME_STEP vector env must give "final_obs" in its info, as a copy of the '
                "observations from before its reset, but gave none."
            )
        if isinstance(final, np.ndarray) and final.dtype == object:
            frame = self.observations.read_each(list(final[rows]))
        else:
            frame = self.observations.read(_rows_of(final, rows), (len(rows[0]),))
        if self.extras is not None:
            frame |= take(self.extras.read(info.get("final_info", {})), rows)
        return frame

    def holds_first_frames(self, rows: Rows) -> bool:
        return self._mode == AutoresetMode.SAME_STEP and bool(self._ended[rows].all())

    def reset(self, rows: Rows | None, options: dict[str, Any] | None) -> Frame:
        mask = np.zeros(self.batch, bool)
        mask[... if rows is None else rows] = True
        whole = mask.all()
        seeded = any(seed is not None for seed in self._seeds[mask])
        wanted = mask.copy()
        plain = options is None and not (seeded and self.can_reset_rows)
        if rows is not None and plain and self._mode == AutoresetMode.SAME_STEP:
            wanted &= ~self._ended[:, 0]
        frame = self._held
        if wanted.any():
            fresh = self._reset_simulators(wanted, options)
            frame = (
                fresh
                if (wanted == mask).all()
                else merge(frame, wanted.nonzero(), take(fresh, wanted.nonzero()))
            )
        self._ended = put(self._ended, mask, False)
        return self.as_first(dict(frame) if whole else take(frame, rows), (int(mask.sum()),))

    def _reset_simulators(self, mask: np.ndarray, options: dict[str, Any] | None) -> Frame:
        seeds = [seed if chosen else None for seed, chosen in zip(self._seeds, mask)]
        seed: Any = None
        if not mask.all():
            if not self.can_reset_rows:
                raise ValueError(
                    "This vector env does not reset by itself, and is not known to honour "
                    '"reset_mask". If it does, pass can_reset_rows=True to GymWrapper.'
                )
            options = {**(options or {}), "reset_mask": mask}
        if None not in seeds:
            seed = seeds[0]
        elif any(entry is not None for entry in seeds):
            ale_seeds = [-1 if entry is None else entry for entry in self._seeds[mask]]
            seed = np.array(ale_seeds) if self._is_ale else seeds
        observation, info = self._reset(mask, seed, options)
        self._seeds[mask] = None
        if mask.all():
            self._check_for_tensors(observation)
        elif self._is_envpool:  # It returns only the rows that it has reset.
            observation, info = (_spread(x, info["env_id"], len(mask)) for x in (observation, info))
        frame = self.observed(observation, info)
        return frame if self.mask_method is None else frame | self._masks(mask)

    def _reset(
        self, mask: np.ndarray, seed: Any, options: dict[str, Any] | None
    ) -> tuple[Any, Any]:
        inner, owed = self.env.unwrapped, mask & self._ended[:, 0]
        if isinstance(inner, AsyncVectorEnv) and self._mode == AutoresetMode.NEXT_STEP:
            # Without shared memory, a worker whose episode has ended resets at its next step even
            # if it has been reset meanwhile. So it gets that step first.
            for row in () if inner.shared_memory else owed.nonzero()[0]:
                _ask_worker(inner, row, "step", inner.single_action_space.sample())
        return checked_reset(self.env, seed, options)

    def _check_for_tensors(self, observation: Any) -> None:
        while isinstance(observation, (Mapping, tuple)) and len(observation):
            parts = observation.values() if isinstance(observation, Mapping) else observation
            observation = next(iter(parts))
        if isinstance(observation, torch.Tensor) and not observation.is_cpu:
            raise TypeError(f"The env gives tensors on {observation.device}. {USE_TENSOR_ENV}")
        if isinstance(observation, torch.Tensor) and not self._gives_tensors:
            self._gives_tensors = True
            warnings.warn(f"The env gives tensors. {USE_TENSOR_ENV}", stacklevel=2)

    def seed(self, seed: int) -> None:
        if self._is_envpool:
            warnings.warn(
                "EnvPool takes a seed only when it is made, so this one seeds random actions "
                "alone. Pass seed to envpool.make.",
                stacklevel=2,
            )
        else:
            self._seeds[:] = range(seed, seed + len(self._seeds))

    def reach(self, verb: str, name: str, argument: Any) -> Any:
        inner, count = self.env.unwrapped, self.env.num_envs
        if isinstance(inner, SyncVectorEnv):
            arguments = one_each(verb, argument, count)
            return [reach(env, verb, name, each) for env, each in zip(inner.envs, arguments)]
        if not isinstance(inner, AsyncVectorEnv):
            return reach(self.env, verb, name, argument)
        # An error inside one of its workers would shut the whole vector env down.
        if not all(inner.call("has_wrapper_attr", name)):
            raise AttributeError(f"The simulators of {inner} have no attribute {name!r}.")
        if verb == "has":
            return True
        if verb == "set":
            return inner.set_attr(name, list(one_each(verb, argument, count)))
        args, kwargs = argument or ((), {})
        return list(
            inner.call(name, *args, **kwargs)
            if verb == "call"
            else inner.call("get_wrapper_attr", name)
        )


def _ask_worker(env: AsyncVectorEnv, row: int, command: str, argument: Any) -> Any:
    """Its own methods would ask all rows."""
    env.parent_pipes[row].send((command, argument))
    result, succeeded = env.parent_pipes[row].recv()
    if not succeeded:
        raise env.error_queue.get()[2]
    return result


def _mask_of(env: Any, row: int) -> Any:
    if isinstance(env, AsyncVectorEnv):
        return _ask_worker(env, row, "_call", (METHOD, (), {}))
    return method_of(env.envs[row])()


def _spread(part: Any, rows: np.ndarray, count: int) -> Any:
    """Return the arrays of some rows as those of a whole batch, whose other rows mean nothing."""
    if isinstance(part, Mapping):
        return {name: _spread(value, rows, count) for name, value in part.items()}
    whole = np.repeat(part[:1], count, 0)
    whole[rows] = part
    return whole


def _rows_of(value: Any, rows: Rows) -> Any:
    """Return some rows of a batch of observations. The others may hold anything."""
    if isinstance(value, Mapping):
        return {name: _rows_of(part, rows) for name, part in value.items()}
    return (
        tuple(_rows_of(part, rows) for part in value)
        if isinstance(value, tuple)
        else np.asarray(value)[rows]
    )


def _mode_of(env: VectorEnv[Any, Any, Any], given: AutoresetMode | str | None) -> AutoresetMode:
    # ALE keeps the mode in metadata that all its instances share, so the attribute comes first.
    inner = env.unwrapped
    own = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if given is None:
        if not (own or is_from("envpool", inner)):
            raise ValueError(f"The {type(inner).__name__} {ASK_FOR_MODE}")
        return as_mode(own or AutoresetMode.NEXT_STEP)
    is_certain = env is inner and type(inner) in (SyncVectorEnv, AsyncVectorEnv)
    if is_certain and as_mode(given) is not as_mode(own):
        raise ValueError(
            f"autoreset_mode is {given!r}, but the {type(inner).__name__} was made with {own}. "
            "Leave it out."
        )
    return as_mode(given)
