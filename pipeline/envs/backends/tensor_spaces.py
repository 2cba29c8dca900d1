"""The values of a simulator's spaces as tensors, to and from frames."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.engine.faults import Fault, deferred_checks
from pipeline.envs.backends.spaces import codec_for, leaves_of, limits_of, parts_of
from pipeline.keys import Frame, Key, join
from pipeline.specs import TensorSpec


class TensorCodec:
    """Converts the values of one space for a whole batch, without reading any."""

    def __init__(
        self,
        space: spaces.Space[Any],
        key: Key | tuple[()],
        batch: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self.specs = {k: s.to(device) for k, s in codec_for(space, key, False).specs.items()}
        self._batch, self._leaves = batch, leaves_of(space, key)
        shifted = [leaf for leaf in self._leaves if leaf.start.any()]
        self._starts = {leaf.key: torch.tensor(leaf.start, device=device) for leaf in shifted}
        self._nesting = _nesting(space, key)
        self._find_limits()

    def read(self, value: Any, where: str = "") -> Frame:
        """Return copies of a simulator's value. ``where`` is for errors."""
        frame = {}
        for leaf in self._leaves:
            key = leaf.key
            tensor = checked_tensor(key, leaf.within(value), self.specs[key], self._batch, where)
            frame[key] = tensor - self._starts[key] if key in self._starts else tensor
        return frame

    def are_the_same(self, one: Any, other: Any) -> bool:
        """Whether two values of the space have a tensor in common."""
        return any(leaf.within(one) is leaf.within(other) for leaf in self._leaves)

    def write(self, frame: Frame) -> Any:
        """Return a value within the space for the simulator, which it is free to change."""
        return _filled(self._nesting, {key: self._written(key, frame[key]) for key in self.specs})

    def _written(self, key: Key, value: Tensor) -> Tensor:
        if key in self._limits:
            return value.clamp(*self._limits[key])
        return value + self._starts[key] if key in self._starts else value.clone()

    def _find_limits(self) -> None:
        self._limits = {
            key: [side.to(spec.device) for side in limits]
            for key, spec in self.specs.items()
            # Torch cannot compare the wider unsigned types.
            if (limits := limits_of(spec)) and (spec.dtype.is_signed or spec.dtype == torch.uint8)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find_limits()


def checked_tensor(
    key: Key, value: Any, spec: TensorSpec, batch: tuple[int, ...], where: str = ""
) -> Tensor:
    """Return a copy of a simulator's tensor in the spec's dtype, which must be able to hold it."""
    if not isinstance(value, Tensor):
        advice = " For a simulator of NumPy arrays, use GymWrapper." * isinstance(value, np.ndarray)
        raise TypeError(
            f"The simulator gave {key!r} as {type(value).__name__}, not a tensor.{advice}"
        )
    if value.shape != (*batch, *spec.shape):
        raise ValueError(
            f"The simulator gave {key!r}{where} with shape {tuple(value.shape)}, but its spec "
            f"says {(*batch, *spec.shape)}."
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


def _nesting(space: Any, key: Any) -> Any:
    """Return the space's dicts, and its tuples as lists, with a frame's keys for their leaves."""
    parts = {name: _nesting(part, join(key, str(name))) for name, part in parts_of(space)}
    return list(parts.values()) if isinstance(space, spaces.Tuple) else parts or key


def _filled(nesting: Any, values: Frame) -> Any:
    if isinstance(nesting, dict):
        return {name: _filled(part, values) for name, part in nesting.items()}
    if isinstance(nesting, list):
        return tuple(_filled(part, values) for part in nesting)
    return values[nesting]
