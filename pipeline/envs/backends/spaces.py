"""Gymnasium spaces as specs, and their values to and from frames."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy import ndarray

from pipeline.arrays import between
from pipeline.arrays.values import NUMPY_DTYPES, TORCH_DTYPES, all_true
from pipeline.envs.backends.adapters.protocol import Space, Value
from pipeline.errors import MissingKeyError
from pipeline.keys import Frame, Key, as_key, as_keys, join, path
from pipeline.specs import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)


class Codec:
    """Converts the values of one space. Each leaf of the space is one entry of a frame."""

    specs: dict[Key, TensorSpec]

    def read(self, value: Value, batch: tuple[int, ...]) -> Frame:
        """Return copies of a simulator's value, which has these batch dimensions."""
        raise NotImplementedError

    def read_each(self, values: Sequence[Value]) -> Frame:
        """Return the values of several simulators, stacked."""
        return self.read(values, (len(values),))

    def write(self, frame: Frame) -> Value:
        """Return a value within the space for a simulator, which it is free to change."""
        raise NotImplementedError

    def write_each(self, frame: Frame) -> Sequence[Value]:
        """Return one value for each row of a frame with one batch dimension."""
        return self.write(frame)


def codec_for(space: Space, key: Key | tuple[()], one_hot: bool) -> Codec:
    if isinstance(space, (spaces.Dict, spaces.Tuple)) and len(space.spaces):
        return _Branch(space, key, one_hot)
    if isinstance(space, (spaces.Box, spaces.MultiBinary)) and space.dtype in TORCH_DTYPES:
        return _Array(space, as_key(key))
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return _Choice(space, as_key(key), one_hot)
    raise TypeError(
        f"The {type(space).__name__} space {space} at key {key or 'observation'!r} has no fixed "
        "shape and dtype that a tensor can hold. Leave it out by naming the others in "
        "observation_keys=, or use a Gymnasium wrapper to turn it into a Box, Discrete, "
        "MultiDiscrete or MultiBinary."
    )


def widest_box(shape: Sequence[int], dtype: torch.dtype) -> spaces.Box:
    """Return the space of all values of this dtype, or of float32 if NumPy lacks it."""
    kind = NUMPY_DTYPES.get(dtype, np.dtype(np.float32))
    if kind.kind == "f":
        return spaces.Box(-np.inf, np.inf, tuple(shape), kind.type)
    limits = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
    return spaces.Box(*limits, tuple(shape), kind.type)


def limits_of(action: TensorSpec) -> tuple[torch.Tensor, ...]:
    """Return the bounds to which a simulator's action is clamped, if it has any."""
    return (action.low, action.high) if isinstance(action, Bounded) else ()


def check_not_observed(added: Iterable[Key], observed: Container[Key]) -> None:
    for key in added:
        if key in observed:
            raise ValueError(f"{key!r} is an observation already, so it cannot be added again.")


def observation_key(space: Space) -> Key | tuple[()]:
    """Return the key under which an observation goes. The entries of a Dict go at the top."""
    return () if isinstance(space, spaces.Dict) else "observation"


class Leaf(NamedTuple):
    """A part of a space that is one entry of a frame. ``steps`` are the indices that lead to it."""

    key: Key
    steps: tuple[str | int, ...]
    space: Space

    @property
    def start(self) -> ndarray:
        """What the simulator counts its choices from."""
        return np.array(getattr(self.space, "start", 0), np.int64)

    def within(self, value: Value) -> Value:
        """Return this part of a value of the whole space."""
        for step in self.steps:
            names = range(len(value)) if isinstance(value, (tuple, list)) else ()
            if step not in (value.keys() if hasattr(value, "keys") else names):
                raise ValueError(f"The observation lacks the entry {self.key!r} of its space.")
            value = value[step]
        return value


def parts_of(space: Space) -> list[tuple[str | int, Space]]:
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else []


def leaves_of(space: Space, key: Key, steps: tuple[str | int, ...] = ()) -> list[Leaf]:
    return [
        leaf
        for name, part in parts_of(space)
        for leaf in leaves_of(part, join(key, str(name)), (*steps, name))
    ] or [Leaf(key, steps, space)]


def chosen_entries(space: Space, keys: Key | Iterable[Key] | None) -> Space:
    """Return a Dict space with only these entries and branches. ``None`` keeps any space whole."""
    if keys is None:
        return space
    paths = [path(key) for key in as_keys(keys)]
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    unknown = [steps[0] for steps in paths if steps[0] not in parts]
    if unknown or not paths:
        raise MissingKeyError(
            f"observation_keys must name entries of a Dict space, but got {unknown} for {space}."
        )
    chosen = []
    for name, part in parts.items():
        rests = [steps[1:] for steps in paths if steps[0] == name]
        if rests:
            chosen.append((name, chosen_entries(part, rests if all(rests) else None)))
    return spaces.Dict(chosen)


def check_choices(key: Key, choices: ndarray, counts: ndarray) -> None:
    """Refuse int64 choices that a one-hot would turn into zeros. ``counts`` is uint64."""
    # Seen as unsigned, a negative choice is a very large one.
    if not all_true(choices.view(np.uint64) < counts):
        raise ValueError(
            f"The simulator gave {key!r} a value outside the space, which has {counts.tolist()} "
            f"choices. Counted from zero, it is {choices.tolist()!r:.80}."
        )


def checked_array(key: Key, value: Value, shape: tuple[int, ...], dtype: np.dtype) -> ndarray:
    """Return a copy of a simulator's value in the given dtype, unless that would change it."""
    try:
        array = np.array(value, order="C")
    except ValueError as error:
        raise ValueError(f"The simulators gave {key!r} in differing shapes: {error}") from None
    if array.shape != shape:
        raise ValueError(
            f"The simulator gave {key!r} with shape {array.shape}, but its spec says {shape}."
        )
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The simulator gave {key!r} as {value!r}, which is not numeric.")
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, array):
        raise ValueError(f"The simulator gave {key!r} as {value!r}, which {dtype} cannot hold.")
    return cast


class _Array(Codec):
    def __init__(self, space: Any, key: Key) -> None:
        self._key, self._shape, self._dtype = key, space.shape, space.dtype
        dtype = TORCH_DTYPES[space.dtype]
        spec: TensorSpec
        if isinstance(space, spaces.MultiBinary):
            spec = Binary(None, space.shape, None, dtype)
        elif dtype.is_floating_point and np.isinf(space.low).all() and np.isinf(space.high).all():
            spec = Unbounded(space.shape, None, dtype)
        else:
            spec = Bounded(np.array(space.low), np.array(space.high), space.shape, None, dtype)
        self.specs = {key: spec}

    def read(self, value: Value, batch: tuple[int, ...]) -> Frame:
        shape, dtype = batch + self._shape, self._dtype
        if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
            return {self._key: value.copy()}
        return {self._key: checked_array(self._key, value, shape, dtype)}

    @cached_property
    def _bounds(self) -> list[ndarray]:
        return [side.numpy() for side in limits_of(self.specs[self._key])]

    def write(self, frame: Frame) -> Value:
        if not self._bounds:
            return frame[self._key].copy()
        low, high = self._bounds
        return between(frame[self._key], low, high)

    def write_each(self, frame: Frame) -> Sequence[Value]:
        rows = self.write(frame)
        return rows if self._shape else [np.array(row) for row in rows]


class _Choice(Codec):
    """Choices count from zero in frames, and from the space's ``start`` in the simulator."""

    def __init__(self, space: Any, key: Key, one_hot: bool) -> None:
        self._key, self._shape, self._dtype = key, space.shape, space.dtype
        self._start = np.array(space.start, np.int64) if np.any(space.start) else None
        self._single = isinstance(space, spaces.Discrete)
        self._classes = np.arange(space.n) if one_hot and self._single else None
        spec: TensorSpec
        if not self._single:
            spec = MultiCategorical(space.nvec.astype(np.int64))
        else:
            spec = OneHot(int(space.n), dtype=torch.int64) if one_hot else Categorical(int(space.n))
        self.specs = {key: spec}
        self._counts = np.array(space.n if self._single else space.nvec, np.uint64)

    def read(self, value: Value, batch: tuple[int, ...]) -> Frame:
        choice = checked_array(self._key, value, batch + self._shape, np.dtype(np.int64))
        if self._start is not None:
            choice -= self._start
        check_choices(self._key, choice, self._counts)
        if self._classes is not None:
            choice = (choice[..., None] == self._classes).astype(np.int64)
        return {self._key: choice}

    def write(self, frame: Frame) -> Value:
        choice = frame[self._key]
        if self._classes is not None:
            choice = choice.argmax(-1)
        if self._start is not None:
            choice = choice + self._start
        return choice.item() if self._single and not choice.ndim else np.array(choice, self._dtype)

    def write_each(self, frame: Frame) -> Sequence[Value]:
        choices = self.write(frame)
        return choices.tolist() if self._single else choices


class _Branch(Codec):
    """A Dict nests by name, and a Tuple by position: "0", "1" and so on."""

    def __init__(self, space: spaces.Dict | spaces.Tuple, key: Key | tuple[()], one_hot: bool):
        self._is_tuple = isinstance(space, spaces.Tuple)
        self._parts = {
            name: codec_for(part, join(key, str(name)), one_hot) for name, part in parts_of(space)
        }
        self.specs = {k: spec for part in self._parts.values() for k, spec in part.specs.items()}

    def read(self, value: Value, batch: tuple[int, ...]) -> Frame:
        frame: Frame = {}
        for name, part in self._parts.items():
            frame.update(part.read(self._entry(value, name), batch))
        return frame

    def read_each(self, values: Sequence[Value]) -> Frame:
        frame: Frame = {}
        for name, part in self._parts.items():
            frame.update(part.read_each([self._entry(value, name) for value in values]))
        return frame

    def _entry(self, value: Value, name: str | int) -> object:
        try:
            return value[name]
        except (IndexError, KeyError, TypeError):
            raise ValueError(
                f"The simulator gave {value!r}, which lacks the entry {name!r} of its space."
            ) from None

    def write(self, frame: Frame) -> Value:
        return self._joined([part.write(frame) for part in self._parts.values()])

    def write_each(self, frame: Frame) -> Sequence[object]:
        columns = [part.write_each(frame) for part in self._parts.values()]
        return [self._joined(row) for row in zip(*columns)]

    def _joined(self, values: Sequence[Value]) -> object:
        return tuple(values) if self._is_tuple else dict(zip(self._parts, values))
