"""Checking a policy's action against its spec, and taking it into a frame."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch

from pipeline.arrays import where
from pipeline.arrays.checks import Checks, Fault
from pipeline.arrays.values import NUMPY_DTYPES, Array, all_true, as_array
from pipeline.keys import Key
from pipeline.specs import Binary, Categorical, OneHot, TensorSpec
from pipeline.specs.spec import allows, bounds_of, fits_numpy

ActionReader = Callable[[object], Array]

_FEW = 32  # Up to this many, Python numbers are cheaper than calls into NumPy.


def action_reader(key: Key, spec: TensorSpec) -> ActionReader:
    """Return a function that checks a tensor and copies it into a frame value.

    A continuous action may lie outside its bounds, as a Gaussian policy's does, but not be NaN.
    """
    shape, dtype, choices, allowed = spec.shape, spec.dtype, _few_choices(spec), _quick_test(spec)

    def read_any(value: object) -> Array:
        return as_array(_converted(key, value, spec))

    def read_one_choice(value: object) -> Array:
        if type(value) is torch.Tensor:
            choice: object = value.tolist()
            if type(choice) is int and 0 <= choice < len(choices):
                return choices[choice]
        return read_regular(value)

    def read_few_numbers(value: object) -> Array:
        if type(value) is torch.Tensor and value.dtype is dtype and value.shape == shape:
            numbers = value.tolist()
            if math.isfinite(sum(numbers)):
                return np.array(numbers, NUMPY_DTYPES[dtype])
        return read_any(value)

    def read_regular(value: object) -> Array:
        if (
            allowed
            and type(value) is torch.Tensor
            and value.dtype is dtype
            and value.shape == shape
        ):
            try:
                array = value.numpy().copy()
            except (RuntimeError, TypeError):  # It has a gradient, or is on another device.
                array = value.numpy(force=True).copy()
            if all_true(allowed(array)):
                return array
        return read_any(value)

    if not fits_numpy(spec):
        return read_any
    if allowed is np.isfinite and len(shape) == 1 and shape[0] <= _FEW:
        return read_few_numbers
    return read_one_choice if choices else read_regular


def array_reader(key: Key, spec: TensorSpec) -> ActionReader:
    """As ``action_reader``, for the numbers and NumPy arrays that Gymnasium's learners give."""
    read_tensor, choices, allowed = action_reader(key, spec), _few_choices(spec), _quick_test(spec)
    shape, dtype = tuple(spec.shape), NUMPY_DTYPES.get(spec.dtype)

    def read(value: Array) -> Array:
        if choices and type(value) in (int, np.int64) and 0 <= value < len(choices):
            return choices[value]
        array = np.array(value, order="C")
        if allowed and array.dtype == dtype and array.shape == shape and all_true(allowed(array)):
            return array
        return read_tensor(torch.from_numpy(array))

    return read


def _few_choices(spec: TensorSpec) -> list[np.ndarray]:
    """Return the first values of a single choice, as frames hold them."""
    is_one_choice = isinstance(spec, Categorical) and spec.dtype == torch.int64 and not spec.shape
    count = min(spec.n, _FEW) if is_one_choice else 0  # type: ignore[attr-defined]
    return [np.array(choice, np.int64) for choice in range(count)]


def _quick_test(spec: TensorSpec) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return what finds the valid elements in an array of the right dtype, if one call does."""
    if isinstance(spec, Categorical) and spec.dtype == torch.int64:
        count = np.uint64(spec.n)  # Seen as unsigned, a negative choice is a very large one.
        return lambda array: array.view(np.uint64) < count
    return np.isfinite if spec.dtype in NUMPY_DTYPES and not _is_discrete(spec) else None


def _is_discrete(spec: TensorSpec) -> bool:
    return not spec.dtype.is_floating_point or isinstance(spec, (Binary, Categorical, OneHot))


def tensor_action_reader(key: Key, spec: TensorSpec) -> ActionReader:
    """Return a function that checks all but an action's values, which ``screening`` does."""
    return lambda value: _of_the_right_kind(key, value, spec).to(spec.device)


def screening(key: Key, spec: TensorSpec) -> Callable[[torch.Tensor, Checks], torch.Tensor]:
    """Return a function that casts a batch of actions, given the spec of one, and reads nothing.

    It flags the rows that are invalid, and puts a valid action there so that no simulator breaks.
    """
    bounds, device = bounds_of(spec), spec.device
    if not _is_discrete(spec):
        fault = Fault(ValueError, f"{key!r} holds NaN or infinity. Check the policy's output.")
        zero = spec.zero()

        def screen_numbers(value: torch.Tensor, checks: Checks) -> torch.Tensor:
            cast = value.to(spec.dtype)
            return where(checks.require(cast.abs() < math.inf, fault), cast, zero.expand_as(cast))

        return screen_numbers

    fault = Fault(ValueError, f"{key!r} is outside its spec {spec}.")
    limits = bounds and [side.to(device, torch.float64) for side in bounds]
    valid = spec.rand(generator=torch.Generator().manual_seed(0))
    is_one_hot = isinstance(spec, OneHot)

    def screen_choices(value: torch.Tensor, checks: Checks) -> torch.Tensor:
        cast, exact = value.to(spec.dtype), value.double()
        ok = cast.double() == exact
        if limits is not None:
            ok = ok & (exact.clamp(*limits).floor() == exact)
        if is_one_hot:
            ok = ok & (exact.sum(-1, keepdim=True) == 1)
        return where(checks.require(ok, fault), cast, valid.expand_as(cast))

    return screen_choices


def _of_the_right_kind(key: Key, value: object, spec: TensorSpec) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{key!r} must be a tensor that fits {spec}, but got {value!r}.")
    if value.shape != spec.shape:
        raise ValueError(
            f"{key!r} must have shape {tuple(spec.shape)}, but has shape {tuple(value.shape)}. "
            f"Its spec is {spec}."
        )
    integral = not spec.dtype.is_floating_point and not isinstance(spec, (Binary, OneHot))
    if value.is_complex() or (value.is_floating_point() and integral):
        raise TypeError(f"{key!r} must hold integers, as in {spec}, but has dtype {value.dtype}.")
    return value.detach()


def _converted(key: Key, value: object, spec: TensorSpec) -> torch.Tensor:
    value = _of_the_right_kind(key, value, spec).to(spec.device)
    cast = value.to(spec.dtype, copy=True, memory_format=torch.contiguous_format)
    if not _is_discrete(spec):
        if not cast.isfinite().all():
            raise ValueError(f"{key!r} holds NaN or infinity: {value}. Check the policy's output.")
    elif not (allows(spec, cast.cpu()) and cast.double().equal(value.double())):
        refuse_action(key, value, spec)
    return cast


def refuse_action(key: Key, value: object, spec: TensorSpec) -> NoReturn:
    raise ValueError(f"{key!r} is {value}, which is outside its spec {spec}.")
