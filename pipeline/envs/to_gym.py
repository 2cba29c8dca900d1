"""Envs of this library as Gymnasium envs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate
from numpy import ndarray
from tensordict import TensorDictBase

from pipeline.arrays.values import NUMPY_DTYPES, Array, any_true, as_numpy
from pipeline.envs import stepper
from pipeline.envs.action_readers import ActionReader, array_reader
from pipeline.envs.backends.adapters.protocol import Space, Value, split_mask
from pipeline.envs.backends.mask_method import METHOD
from pipeline.envs.backends.source import source_of
from pipeline.envs.backends.spaces import widest_box
from pipeline.envs.base import EnvBase, core_of
from pipeline.envs.infos import Info, batched_info, info_rows, passed_on
from pipeline.envs.input_checks import read_actions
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
    Key,
    flatten,
    is_under,
    join,
    path,
)
from pipeline.specs import Binary, Categorical, Composite, MultiCategorical, OneHot, TensorSpec
from pipeline.specs.spec import bounds_of


def to_gymnasium(env: EnvBase, *, autoreset: bool = True) -> Any:
    """Return a ``gymnasium.Env`` that steps ``env``, or a ``VectorEnv`` if it is a batch.

    One observation gives its own space and several give a nested Dict, and likewise for actions.
    The spaces follow edits of the chain, and the simulators' ``info`` comes through. A vector env
    is in ``SAME_STEP`` mode, with ``info["final_obs"]``, unless ``env`` has filler steps, in which
    case it is in ``NEXT_STEP``. An env that overrides ``reset``, ``step`` or
    ``step_and_maybe_reset`` is driven through them, which is slower and leaves
    ``info["final_info"]`` empty unless the simulator gives it. ``set_wrapper_attr`` and its
    relatives reach the simulator, as ``call``, ``get_attr`` and ``set_attr`` do for a vector env.

    Args:
        autoreset: If false, a vector env is in ``DISABLED`` mode, and the caller resets its rows.

    >>> from pipeline.envs import GymEnv
    >>> to_gymnasium(GymEnv("CartPole-v1")).action_space
    Discrete(2)
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an env of this library, but got {env!r}.")
    if len(env.batch_size) > 1:
        raise ValueError(f"A VectorEnv has one batch dimension, but the env has {env.batch_size}.")
    if not (autoreset or env.can_reset_rows):
        raise ValueError("autoreset=False needs an env that can reset single rows.")
    return _VectorEnv(env, autoreset) if env.batch_size else _Env(env)


class _Side:
    """The observations or the actions, as one space.

    Attributes:
        read: Returns copies of a frame's entries, as a value of the space.
    """

    def __init__(self, layout: Layout, keys: list[Key], is_action: bool) -> None:
        if not keys:
            raise ValueError("A Gymnasium env needs an observation, but the chain leaves none.")
        self._is_action = is_action
        self._root: Any = keys[0] if len(keys) == 1 else ()
        self._specs = Composite({key: layout.specs[key] for key in keys})
        if is_action and len(self._specs) == 1:
            self._root = next(iter(self._specs))
        self._spec = self._specs[self._root] if self._root else self._specs
        self.space = self._space(self._spec)
        self.batched = batch_space(self.space, layout.batch[0]) if layout.batch else self.space
        self.read = _reader_of(self._root, self.batched)

    def _space(self, spec: TensorSpec | Composite) -> Space:
        if isinstance(spec, Composite):
            return spaces.Dict({name: self._space(part) for name, part in spec.items()})  # type: ignore[misc]
        if isinstance(spec, OneHot) and self._is_action:
            spec = Categorical(spec.n, spec.shape[:-1])
        if isinstance(spec, Categorical) and not spec.shape:
            return spaces.Discrete(spec.n)
        bits = isinstance(spec, Binary) or spec.dtype == torch.bool
        if bits and spec.shape and not spec.dtype.is_floating_point:
            return spaces.MultiBinary(spec.shape[0] if spec.ndim == 1 else list(spec.shape))
        bounds = bounds_of(spec)
        if isinstance(spec, (Categorical, MultiCategorical)) and spec.shape and bounds:
            return spaces.MultiDiscrete(bounds[1].long().numpy() + 1)
        return _box(spec)

    def write(self, value: Value) -> Frame:
        """Return a value of the space as tensors by key."""
        return dict(_as_tensors(value, self._root, self._spec))


def _box(spec: TensorSpec) -> spaces.Box:
    bounds = bounds_of(spec)
    if bounds is None:
        return widest_box(spec.shape, spec.dtype)
    low, high = ((x if spec.dtype in NUMPY_DTYPES else x.float()).numpy().copy() for x in bounds)
    return spaces.Box(low, high, tuple(spec.shape), low.dtype.type)


def _reader_of(key: Key, space: Space) -> Callable[[Frame], Value]:
    if type(space) is spaces.Dict:
        parts = {name: _reader_of(join(key, name), part) for name, part in space.items()}
        return lambda frame: {name: read(frame) for name, read in parts.items()}
    dtype, is_one_number = space.dtype, type(space) is spaces.Discrete

    def read(frame: Frame) -> Value:
        value = frame[key]
        if type(value) is not ndarray:
            value = as_numpy(value if value.dtype in NUMPY_DTYPES else value.float())
        array = value.copy() if value.dtype is dtype else value.astype(dtype, order="C")
        return array[()] if is_one_number else array

    return read


def _as_tensors(
    value: Value, key: Key, spec: TensorSpec | Composite
) -> list[tuple[Key, torch.Tensor]]:
    if isinstance(spec, Composite):
        parts = (_as_tensors(value[name], join(key, name), part) for name, part in spec.items())
        return [entry for part in parts for entry in part]
    action = torch.from_numpy(np.array(value))
    return [
        (key, action[..., None] == torch.arange(spec.n) if isinstance(spec, OneHot) else action)
    ]


def _quick_reader(layout: Layout) -> tuple[Key, ActionReader] | None:
    """One plain action goes into a frame of the host without becoming a tensor on the way."""
    key, *others = layout.specs.action_keys
    if others or layout.on_tensors or isinstance(layout.specs[key], OneHot) or key != path(key)[0]:
        return None
    return key, array_reader(key, layout.batched(layout.specs[key]))


class _Bridge:
    """What the single and the vector env share.

    Steps go from frames straight to arrays, unless the env has stepping methods of its own.
    """

    _hides_mask = False

    def __init__(self, env: EnvBase) -> None:
        self._env, self._core = env, core_of(env)
        self._has_own_methods = any(
            getattr(getattr(env, name), "__func__", None) is not getattr(EnvBase, name)
            for name in ("reset", "step", "step_and_maybe_reset")
        )
        self._layout: Layout | None = None
        self.metadata: dict[str, Any] = {"render_modes": []}
        self.render_mode: str | None = None
        with contextlib.suppress(AttributeError):
            mode, metadata = (_first(env.get_attr(name)) for name in ("render_mode", "metadata"))
            if mode is not None:
                self.render_mode = mode
                self.metadata = {"render_modes": [mode], "render_fps": metadata.get("render_fps")}
        # A learner finds such a mask where the simulator has it, so it is no observation here.
        self._hides_mask = self._simulators_have(METHOD) and self._core.origin().has_mask_method
        self._sides()

    def _simulators_have(self, name: str) -> bool:
        self._core.check_open()
        try:
            self._core.source.reach("has", name, None)
        except AttributeError:
            return False
        return True

    def _sides(self) -> tuple[_Side, _Side]:
        layout = self._core.layout
        # Spaces are kept while the specs are, because each holds its own random state.
        if self._layout is None or (layout is not self._layout and layout.difference(self._layout)):
            keys = layout.specs.observation_keys
            keys = [key for key in keys if not (self._hides_mask and is_under(key, DEFAULT_MASK))]
            self._observations = _Side(layout, keys, False)
            self._actions = _Side(layout, layout.action_keys, True)
        if layout is not self._layout:
            self._layout, self._quick_reader = layout, _quick_reader(layout)
        return self._observations, self._actions

    @property
    def observation_space(self) -> Space:
        return self._sides()[0].batched

    @property
    def action_space(self) -> Space:
        return self._sides()[1].batched

    def _step(self, action: Value) -> Frame:
        """Step, and return the frame that follows."""
        if self._has_own_methods:
            return flatten(self._env.step(self._root_with(action))[NEXT])
        before = self._core.current("step")
        layout = before.prepared.layout
        if layout is not self._layout:
            self._sides()
        if before.may_have_ended:
            stepper.check_can_go_on(before)
        if self._quick_reader and not before.earlier_layouts:
            key, read = self._quick_reader
            actions = {key: read(action)}
        else:
            given = self._actions.write(action)
            actions = read_actions(given, before.frame, layout, before.earlier_layouts, False)
        return stepper.step(self._core, before, actions, False).following

    def _root_with(self, action: Value) -> TensorDictBase:
        return self._env.observe().update(self._sides()[1].write(action))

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
        if seed is None and not self._has_own_methods:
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
        return hasattr(self, name) or self._simulators_have(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self._env.get_attr(name)

    def set_wrapper_attr(self, name: str, value: Value, *, force: bool = True) -> bool:
        if hasattr(self, name) or not self._simulators_have(name):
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
        if self.autoreset_mode is not AutoresetMode.DISABLED and self._has_own_methods:
            transition, root = self._env.step_and_maybe_reset(self._root_with(actions))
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
