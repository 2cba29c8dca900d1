"""What several families of transforms work out about an entry or its spec."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pipeline.arrays import Constant
from pipeline.arrays.values import Array
from pipeline.keys import FIRST, Frame
from pipeline.specs import Binary, Categorical, OneHot, TensorSpec
from pipeline.specs.spec import bounds_of, effective, reshaped, within


def by_row(x: Array, frame: Frame) -> Array:
    """Return an entry as ``[*batch, elements]``."""
    batch = frame[FIRST].shape[:-1]
    return x.reshape(*batch, torch.Size(x.shape[len(batch) :]).numel())


def nearest_to_zero(spec: TensorSpec) -> Constant:
    """Return the valid value that is nearest to zero. For a one-hot, that is the first choice."""
    value, bounds = spec.to("cpu").zero(), bounds_of(effective(spec))
    if isinstance(spec, OneHot):
        value[..., 0] = 1
    elif bounds is not None:
        low, high = (side.to(spec.dtype) for side in bounds)
        value = torch.where(low.double() > 0, low, torch.where(high.double() < 0, high, value))
    return Constant(value, spec.device)


def rearranged(spec: TensorSpec, function: Callable[[torch.Tensor], torch.Tensor]) -> TensorSpec:
    """Return the spec after a function that only moves, drops or repeats elements."""
    bounds = bounds_of(spec)
    if bounds is None or isinstance(spec, (Categorical, Binary)):
        layout = torch.empty((), dtype=torch.bool).expand(spec.shape)
        return reshaped(spec, function(layout).shape)
    low, high = map(function, bounds)
    return within((low, high), low.shape, spec.device, spec.dtype)


def check_fill(name: str, value: float, spec: TensorSpec) -> None:
    held = torch.tensor(value, dtype=torch.float64).to(spec.dtype).item()
    if not spec.dtype.is_floating_point and held != value:
        raise ValueError(f"{name} {value} cannot be held in dtype {spec.dtype}.")
