"""Checks of the numbers and tensors that are passed as arguments."""

from __future__ import annotations

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from pipeline.limits import check_limit

__all__: list[str] = []


def as_number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Return ``value`` as a finite float from ``low`` to ``high``, or raise."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    number = float(value)
    if not (low <= number <= high and math.isfinite(number)):
        span = f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}"
        raise ValueError(f"{name} must be {span}, but got {value!r}.")
    return number


def as_count(name: str, value: object, least: int = 1, *, limit: int | None = None) -> int:
    """Return ``value`` as an int from ``least`` to ``limit``, or raise."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value!r}.")
    if limit is not None:
        check_limit(name, int(value), limit)
    return int(value)


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")


def check_same_shape(**tensors: Tensor) -> None:
    """Refuse tensors that would broadcast: ``[n]`` against ``[n, 1]`` pairs all with all."""
    shape = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} must be a tensor, but got {type(tensor).__name__}. "
                "Convert it with torch.as_tensor."
            )
        if shape is None:
            shape = tensor.shape
        elif tensor.shape != shape:
            raise ValueError(
                f"{name} must have the shape of {next(iter(tensors))}, {tuple(shape)}, but has "
                f"{tuple(tensor.shape)}. Nothing is broadcast here: squeeze or reshape one of them."
            )


def check_flags(**flags: Tensor) -> None:
    for name, flag in flags.items():
        if flag.dtype != torch.bool:
            raise TypeError(f"{name} must be bool, but is {flag.dtype}. Convert it with .bool().")
