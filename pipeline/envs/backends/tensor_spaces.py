"""The values of a simulator's spaces as tensors, to and from frames."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.engine.faults import Fault, deferred_checks
from pipeline.envs.backends.spaces import codec_for
from pipeline.keys import Frame, Key, join
from pipeline.specs import TensorSpec


class _Leaf(NamedTuple):
    """One entry of a frame. ``steps`` are the indices that lead to it in the simulator's value."""

    key: Key
    steps: tuple[Any, ...]
    start: Tensor | None  # What the simulator counts its choices from, if not from zero.


class TensorCodec:
    """Converts the values of one space for a whole batch, without reading any."""

    def __init__(
        self, space: spaces.Space[Any], key: Key | tuple[()], rows: int, device: torch.device
    ) -> None:
        self.specs = {k: s.to(device) for k, s in codec_for(space, key, False).specs.items()}
        self._rows, self._leaves = rows, _leaves(space, key, (), device)
        self._nesting = _nesting(space, key)

    def read(self, value: Any, where: str = "") -> Frame:
        """Return copies of a simulator's value. ``where`` is for errors."""
        frame = {}
        for key, steps, start in self._leaves:
            tensor = checked_tensor(
                key, _entry(value, key, steps), self.specs[key], self._rows, where
            )
            frame[key] = tensor if start is None else tensor - start
        return frame

    def write(self, frame: Frame) -> Any:
        """Return a value for the simulator, which it is free to change."""
        values = {
            key: frame[key].clone() if start is None else frame[key] + start
            for key, _, start in self._leaves
        }
        return _filled(self._nesting, values)


def checked_tensor(key: Key, value: Any, spec: TensorSpec, rows: int, where: str = "") -> Tensor:
    """Return a copy of a simulator's tensor in the spec's dtype, which must be able to hold it."""
    if not isinstance(value, Tensor):
        advice = " For a simulator of NumPy arrays, use GymWrapper." * isinstance(value, np.ndarray)
        raise TypeError(
            f"The simulator gave {key!r} as {type(value).__name__}, not a tensor.{advice}"
        )
    if value.shape != (rows, *spec.shape):
        raise ValueError(
            f"The simulator gave {key!r}{where} with shape {tuple(value.shape)}, but its spec "
            f"says {(rows, *spec.shape)}."
        )
    cast = value.detach().to(
        spec.device, spec.dtype, copy=True, memory_format=torch.contiguous_format
    )
    checks = deferred_checks()
    if checks is not None and value.dtype != spec.dtype and not spec.dtype.is_floating_point:
        message = f"The simulator gave {key!r} a value that {spec.dtype} cannot hold."
        checks.require(
            cast.double() == value.to(spec.device, torch.float64), Fault(ValueError, message)
        )
    return cast


def _parts(space: spaces.Space[Any]) -> list[tuple[Any, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else []


def _leaves(space: Any, key: Any, steps: tuple[Any, ...], device: torch.device) -> list[_Leaf]:
    if not _parts(space):
        start = np.array(getattr(space, "start", 0), np.int64)
        return [_Leaf(key, steps, torch.tensor(start, device=device) if start.any() else None)]
    return [
        leaf
        for name, part in _parts(space)
        for leaf in _leaves(part, join(key, str(name)), (*steps, name), device)
    ]


def _nesting(space: Any, key: Any) -> Any:
    """Return the space's dicts, and its tuples as lists, with a frame's keys for their leaves."""
    parts = {name: _nesting(part, join(key, str(name))) for name, part in _parts(space)}
    return list(parts.values()) if isinstance(space, spaces.Tuple) else parts or key


def _filled(nesting: Any, values: Frame) -> Any:
    if isinstance(nesting, dict):
        return {name: _filled(part, values) for name, part in nesting.items()}
    if isinstance(nesting, list):
        return tuple(_filled(part, values) for part in nesting)
    return values[nesting]


def _entry(value: Any, key: Key, steps: tuple[Any, ...]) -> Any:
    for step in steps:
        names = range(len(value)) if isinstance(value, (tuple, list)) else ()
        if step not in (value.keys() if hasattr(value, "keys") else names):
            raise ValueError(f"The simulator's observation lacks the entry {key!r} of its space.")
        value = value[step]
    return value
