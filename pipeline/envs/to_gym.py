"""Envs of this library as Gymnasium envs."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from numpy import ndarray
from tensordict import TensorDictBase

from pipeline.arrays.values import Array, any_true, as_numpy
from pipeline.envs import stepper
from pipeline.envs.array_stepper import ArrayStepper, Side
from pipeline.envs.backends.adapters.protocol import Space, Value, split_mask
from pipeline.envs.backends.mask_method import METHOD
from pipeline.envs.backends.source import simulators_have, source_of
from pipeline.envs.base import EnvBase, check_is_env, core_of
from pipeline.envs.infos import Info, batched_info, info_rows, passed_on
from pipeline.envs.layout import Layout
from pipeline.envs.source import Options
from pipeline.keys import (
    DEFAULT_MASK,
    DONE,
    NEXT,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Frame,
    flatten,
    is_under,
)


def to_gymnasium(env: EnvBase, *, autoreset: bool = True) -> Any:
    """Return a ``gymnasium.Env`` that steps ``env``, or a ``VectorEnv`` if it is a batch.

    One observation gives its own space and several give a nested Dict, and likewise for actions.
    The spaces follow edits of the chain, and the simulators' ``info`` comes through. A vector env
    is in ``SAME_STEP`` mode, with ``info["final_obs"]``, unless ``env`` has filler steps, in which
    case it is in ``NEXT_STEP``. An env that overrides ``reset``, ``step`` or
    ``step_and_maybe_reset`` is driven through them, which is slower and leaves
    ``info["final_info"]`` empty unless the simulator gives it. ``set_wrapper_attr`` and its
    relatives reach the simulator, as ``call``, ``get_attr`` and ``set_attr`` do for a vector env.

    Some of Gymnasium's vector wrappers refuse ``SAME_STEP`` mode. Its ``check_env`` expects equal
    observations from equal seeds, so freeze any statistics before you run that.

    Args:
        autoreset: If false, a vector env is in ``DISABLED`` mode, and the caller resets its rows.

    >>> from pipeline.envs import GymEnv
    >>> to_gymnasium(GymEnv("CartPole-v1")).action_space
    Discrete(2)
    """
    check_is_env(env)
    if len(env.batch_size) > 1:
        raise ValueError(f"A VectorEnv has one batch dimension, but the env has {env.batch_size}.")
    if not (autoreset or env.can_reset_rows):
        raise ValueError("autoreset=False needs an env that can reset single rows.")
    return _VectorEnv(env, autoreset) if env.batch_size else _Env(env)


class _Bridge:
    """What the single and the vector env share."""

    def __init__(self, env: EnvBase) -> None:
        self._env, self._core = env, core_of(env)
        self._stepper = ArrayStepper(env)
        self._layout: Layout | None = None
        self.metadata: dict[str, Any] = {"render_modes": []}
        self.render_mode: str | None = None
        with contextlib.suppress(AttributeError):
            mode, metadata = (_first(env.get_attr(name)) for name in ("render_mode", "metadata"))
            if mode is not None:
                self.render_mode = mode
                self.metadata = {"render_modes": [mode], "render_fps": metadata.get("render_fps")}
        # A learner finds such a mask where the simulator has it, so it is no observation here.
        self._hides_mask = (
            simulators_have(self._core, METHOD) and self._core.origin().has_mask_method
        )
        self._sides()

    def _sides(self) -> tuple[Side, Side]:
        layout = self._core.layout
        # Spaces are kept while the specs are, because each holds its own random state.
        if self._layout is None or (layout is not self._layout and layout.difference(self._layout)):
            keys = layout.specs.observation_keys
            keys = [key for key in keys if not (self._hides_mask and is_under(key, DEFAULT_MASK))]
            self._observations = Side(layout, keys, False)
            self._actions = Side(layout, layout.action_keys, True)
        self._layout = layout
        return self._observations, self._actions

    @property
    def observation_space(self) -> Space:
        return self._sides()[0].batched

    @property
    def action_space(self) -> Space:
        return self._sides()[1].batched

    def _step(self, action: Value) -> Frame:
        """Step, and return the frame that follows."""
        following = self._stepper.step(action)
        if self._core.layout is not self._layout:
            self._sides()
        return following

    def _observe(self, root: TensorDictBase | None) -> Value:
        frame = self._core.current().frame if root is None else flatten(root)
        return self._sides()[0].read(frame)

    def render(self) -> Any:
        return None if self.render_mode is None else self._env.call("render")


def _first(value: Value) -> Any:
    return _first(value[0]) if isinstance(value, list) else value


class _Env(_Bridge, gym.Env[Any, Any]):  # type: ignore[override]
    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, Info]:
        gym.Env.reset(self, seed=seed)
        root = None
        if seed is None and not self._stepper.has_own_methods:
            self._core.check_open()
            stepper.reset(self._core, options=options)
        else:
            root = self._env.reset(seed=seed, options=options)
        return self._observe(root), dict(self._core.source.last_info() or {})

    def step(self, action: Value) -> tuple[Value, float, bool, bool, Info]:
        after = self._step(action)
        info = self._core.source.info
        return (
            self._observations.read(after),
            after[REWARD].item(),
            after[TERMINATED].item(),
            after[TRUNCATED].item(),
            {**info} if info else {},
        )

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or simulators_have(self._core, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self._env.get_attr(name)

    def set_wrapper_attr(self, name: str, value: Value, *, force: bool = True) -> bool:
        if hasattr(self, name) or not simulators_have(self._core, name):
            return super().set_wrapper_attr(name, value, force=force)
        self._env.set_attr(name, value)
        return True

    def close(self) -> None:
        self._env.close()


class _VectorEnv(_Bridge, gym.vector.VectorEnv[Any, Any, Any]):  # type: ignore[override]
    def __init__(self, env: EnvBase, autoreset: bool) -> None:
        super().__init__(env)
        self.num_envs = env.batch_size[0]
        fillers = core_of(env).layout.fillers
        mode = AutoresetMode.NEXT_STEP if fillers else AutoresetMode.SAME_STEP
        self.autoreset_mode = mode if autoreset else AutoresetMode.DISABLED
        self.metadata["autoreset_mode"] = self.autoreset_mode

    @property
    def single_observation_space(self) -> Space:  # type: ignore[override]
        return self._sides()[0].space

    @property
    def single_action_space(self) -> Space:  # type: ignore[override]
        return self._sides()[1].space

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Value, Info]:
        mask, others = split_mask(options)
        given: Any = {"_reset": mask}
        root = self._env.reset(given, seed=seed, options=others)
        gym.vector.VectorEnv.reset(self, seed=seed)
        chosen = [True] * self.num_envs if mask is None else np.ravel(mask)
        rows = [row if is_reset else {} for row, is_reset in zip(self._infos(), chosen)]
        return self._observe(root), passed_on(rows, self.num_envs)

    def _infos(self) -> list[Info]:
        return info_rows(self._core.source.last_info(), self.num_envs)

    def step(self, actions: Value) -> tuple[Value, Array, Array, Array, Info]:
        resets = self.autoreset_mode is AutoresetMode.SAME_STEP
        root = None
        if self.autoreset_mode is not AutoresetMode.DISABLED and self._stepper.has_own_methods:
            transition, root = self._env.step_and_maybe_reset(self._stepper.root_with(actions))
            after = flatten(transition[NEXT])
        else:
            after = self._step(actions)
        done = as_numpy(after[DONE])
        if resets and any_true(done):
            info = self._reset_ended(after, done[:, 0].copy(), has_been_reset=root is not None)
            observation = self._observe(root)
        else:
            info = passed_on(self._core.source.last_info(), self.num_envs)
            observation = self._observations.read(after) if root is None else self._observe(root)
        reward = as_numpy(after[REWARD]).ravel().astype(np.float64)
        flags = as_numpy(after[TERMINATED]).flatten(), as_numpy(after[TRUNCATED]).flatten()
        return observation, reward, *flags, info

    def _reset_ended(self, after: Frame, done: ndarray, has_been_reset: bool) -> Info:
        """Return the info of a ``SAME_STEP`` step in which these rows have ended."""
        side, rows = self._observations, self._infos()
        # A simulator that has reset a row by itself has put its last info under "final_info".
        last = [row.get("final_info", {} if has_been_reset else row) for row in rows]
        if not has_been_reset:
            stepper.reset_ended(self._core)
        rows = [new if ended else row for row, new, ended in zip(rows, self._infos(), done)]
        final = np.full(self.num_envs, None)
        for row, observation in enumerate(iterate(side.batched, side.read(after))):
            final[row] = observation if done[row] else None
        final_info = batched_info([row if ended else {} for row, ended in zip(last, done)])
        info = passed_on(rows, self.num_envs) | {"final_obs": final, "_final_obs": done}
        return info | {"final_info": final_info, "_final_info": done.copy()}

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[object, ...]:
        return self._by_row(self._env.call(name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self._by_row(self._env.get_attr(name))

    def set_attr(self, name: str, values: object) -> None:
        self._env.set_attr(name, values)

    def _by_row(self, result: Any) -> tuple[object, ...]:
        """One simulator that holds all rows gives the same result for each."""
        is_split = source_of(self._core).splits_lists()
        return tuple(result) if is_split else (result,) * self.num_envs

    def close_extras(self, **kwargs: object) -> None:
        self._env.close()
