"""Stepping an env with the values of Gymnasium spaces, in the place of TensorDicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy import ndarray
from tensordict import TensorDictBase

from pipeline.arrays.values import NUMPY_DTYPES, as_numpy
from pipeline.envs import stepper
from pipeline.envs.action_readers import ActionReader, array_reader
from pipeline.envs.backends.adapters.protocol import Space, Value
from pipeline.envs.backends.spaces import widest_box
from pipeline.envs.base import EnvBase, core_of
from pipeline.envs.input_checks import read_actions
from pipeline.envs.layout import Layout
from pipeline.keys import NEXT, Frame, Key, flatten, join, path
from pipeline.specs import Binary, Categorical, Composite, MultiCategorical, OneHot, TensorSpec
from pipeline.specs.spec import bounds_of


class ArrayStepper:
    """Steps go from frames straight to arrays, unless the env has stepping methods of its own."""

    def __init__(self, env: EnvBase) -> None:
        self._env, self._core = env, core_of(env)
        self.has_own_methods = any(
            getattr(getattr(env, name), "__func__", None) is not getattr(EnvBase, name)
            for name in ("reset", "step", "step_and_maybe_reset")
        )
        self._layout: Layout | None = None

    def step(self, action: Value) -> Frame:
        """Step, and return the frame that follows."""
        if self.has_own_methods:
            return flatten(self._env.step(self.root_with(action))[NEXT])
        before = self._core.current("step")
        layout = before.prepared.layout
        if layout is not self._layout:
            self._follow(layout)
        if before.may_have_ended:
            stepper.check_can_go_on(before)
        if self._quick_reader and not before.earlier_layouts:
            key, read = self._quick_reader
            actions = {key: read(action)}
        else:
            given = self._actions.write(action)
            actions = read_actions(given, before.frame, layout, before.earlier_layouts, False)
        return stepper.step(self._core, before, actions, False).following

    def root_with(self, action: Value) -> TensorDictBase:
        root = self._env.observe()
        if self._core.layout is not self._layout:
            self._follow(self._core.layout)
        return root.update(self._actions.write(action))

    def _follow(self, layout: Layout) -> None:
        self._actions = Side(layout, layout.action_keys, is_action=True)
        self._layout, self._quick_reader = layout, _quick_reader(layout)


class Side:
    """The observations or the actions, as one space.

    Attributes:
        read: Returns copies of a frame's entries, as a value of the space.
    """

    def __init__(self, layout: Layout, keys: list[Key], is_action: bool) -> None:
        if not keys:
            raise ValueError("A Gymnasium env needs an observation, but the chain leaves none.")
        self._root: Any = keys[0] if len(keys) == 1 else ()
        specs = Composite({key: layout.specs[key] for key in keys})
        if is_action and len(specs) == 1:
            self._root = next(iter(specs))
        self._spec = specs[self._root] if self._root else specs
        self.space = space_of(self._spec, is_action)
        self.batched = batch_space(self.space, layout.batch[0]) if layout.batch else self.space
        self.read = _reader_of(self._root, self.batched)

    def write(self, value: Value) -> Frame:
        """Return a value of the space as tensors by key."""
        return dict(_as_tensors(value, self._root, self._spec))


def space_of(spec: TensorSpec | Composite, is_action: bool) -> Space:
    if isinstance(spec, Composite):
        return spaces.Dict({name: space_of(part, is_action) for name, part in spec.items()})  # type: ignore[misc]
    if isinstance(spec, OneHot) and is_action:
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
