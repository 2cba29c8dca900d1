"""Transforms whose hooks are written once, and run on tensors and on NumPy arrays alike."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pipeline.arrays import Array, as_array, library_of
from pipeline.engine import tensor_stage
from pipeline.engine.protocol import Hooks
from pipeline.keys import FIRST, Frame
from pipeline.specs import FrameSpecs, OneHot, TensorSpec
from pipeline.specs.spec import bounds_of, effective
from pipeline.transforms.base import Transform


class ArrayTransform(Transform):
    """Its hooks use only what both kinds of value have, and the functions of this module."""

    _tensors: dict[Any, torch.Tensor]
    _arrays: dict[Any, Array]

    def _make_constants(self, specs: FrameSpecs) -> dict[Any, torch.Tensor]:
        """Return what the hooks need of the specs and the settings, on the device of its entry."""
        return {}

    def _constant(self, name: Any, like: Array) -> Array:
        return (self._tensors if isinstance(like, torch.Tensor) else self._arrays)[name]

    def _hooks(self) -> Hooks:
        assert self.input_specs is not None
        with torch.inference_mode(False):
            tensors = self._make_constants(self.input_specs)
        vars(self).update(_tensors=tensors, _arrays={n: as_array(x) for n, x in tensors.items()})
        return super()._hooks()

    def _kernel(self) -> Hooks:
        return self._hooks()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tensors": {}, "_arrays": {}}


def cast(x: Array, like: Array) -> Array:
    """NumPy also needs this to turn the result of arithmetic on one number back into an array."""
    return x.to(like.dtype) if isinstance(x, torch.Tensor) else np.asarray(x, like.dtype)


def by_row(x: Array, frame: Frame) -> Array:
    """Return an entry as ``[*batch, elements]``."""
    batch = frame[FIRST].shape[:-1]
    return x.reshape(*batch, torch.Size(x.shape[len(batch) :]).numel())


def where(rows: Array, chosen: Array, others: Array) -> Array:
    """Return ``others`` with ``chosen`` in the rows of a ``[*batch, 1]`` mask."""
    if isinstance(others, torch.Tensor):
        return tensor_stage.where(rows, chosen.expand_as(others), others)
    spread = rows.reshape(rows.shape[:-1] + (1,) * (others.ndim - rows.ndim + 1))
    return np.where(spread, chosen, others)


def between(x: Array, low: Array, high: Array) -> Array:
    library = library_of(x)
    return cast(library.minimum(library.maximum(x, low), high), x)


def nearest_to_zero(spec: TensorSpec) -> torch.Tensor:
    """Return the valid value that is nearest to zero. For a one-hot, that is the first choice."""
    value, bounds = spec.to("cpu").zero(), bounds_of(effective(spec))
    if isinstance(spec, OneHot):
        value[..., 0] = 1
    elif bounds is not None:
        low, high = (side.to(spec.dtype) for side in bounds)
        value = torch.where(low.double() > 0, low, torch.where(high.double() < 0, high, value))
    return value.to(spec.device)
