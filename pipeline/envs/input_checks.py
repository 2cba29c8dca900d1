"""Checking what is passed to ``step`` and ``reset``, before anything moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase

from pipeline.arrays import NUMPY_DTYPES, Array, as_array, as_numpy, as_tensor
from pipeline.keys import DONE, NEXT, Frame, Key, flatten
from pipeline.specs import Binary, Categorical, OneHot, TensorSpec

if TYPE_CHECKING:
    from pipeline.envs.layout import Layout

ActionReader = Callable[[Any], Array]

_FEW = 32  # Up to this many, Python numbers are cheaper than calls into NumPy.


def action_reader(key: Key, spec: TensorSpec) -> ActionReader:
    """Return a function that checks an action and copies it into a frame value.

    A continuous action may lie outside its bounds, as a Gaussian policy's does, but not be NaN.
    """
    shape, dtype = spec.shape, spec.dtype

    def read_any(value: Any) -> Array:
        return as_array(_converted(key, value, spec))

    if dtype not in NUMPY_DTYPES:
        return read_any

    def read_one_choice(value: Any) -> Array:
        if type(value) is torch.Tensor and value.dtype is dtype:
            choice = value.tolist()
            if type(choice) is int and 0 <= choice < count:
                return choices[choice] if choice < len(choices) else np.array(choice, np.int64)
        return read_any(value)

    def read_few_numbers(value: Any) -> Array:
        if type(value) is torch.Tensor and value.dtype is dtype and value.shape == shape:
            numbers = value.tolist()
            if math.isfinite(sum(numbers)):
                return np.array(numbers, array_dtype)
        return read_any(value)

    def read_regular(value: Any) -> Array:
        if type(value) is torch.Tensor and value.dtype is dtype and value.shape == shape:
            try:
                array = value.numpy().copy()
            except (RuntimeError, TypeError):  # It has a gradient, or is on another device.
                array = value.numpy(force=True).copy()
            if 0 not in allowed(array).tobytes():
                return array
        return read_any(value)

    allowed: Callable[[np.ndarray], np.ndarray]
    if isinstance(spec, Categorical) and dtype == torch.int64:
        count = spec.n
        if not shape:
            choices = [np.array(choice, np.int64) for choice in range(min(count, _FEW))]
            return read_one_choice
        # Seen as unsigned, a negative choice is a very large one.
        allowed = lambda array: array.view(np.uint64) < count  # noqa: E731
    elif dtype.is_floating_point and not _is_discrete(spec):
        if len(shape) == 1 and shape[0] <= _FEW:
            array_dtype = NUMPY_DTYPES[dtype]
            return read_few_numbers
        allowed = np.isfinite
    else:
        return read_any
    return read_regular


def _is_discrete(spec: TensorSpec) -> bool:
    return not spec.dtype.is_floating_point or isinstance(spec, (Binary, Categorical, OneHot))


def _converted(key: Key, value: Any, spec: TensorSpec) -> torch.Tensor:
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
    value = value.detach()
    cast = value.to(spec.dtype, copy=True, memory_format=torch.contiguous_format)
    if not _is_discrete(spec):
        if not cast.isfinite().all():
            raise ValueError(f"{key!r} holds NaN or infinity: {value}. Check the policy's output.")
    elif not (spec._allows(cast.cpu()) and cast.double().equal(value.double())):
        _refuse_action(key, value, spec)
    return cast


def _refuse_action(key: Key, value: Any, spec: TensorSpec) -> NoReturn:
    raise ValueError(f"{key!r} is {value}, which is outside its spec {spec}.")


def check_new_bounds(actions: Frame, layout: Layout, outdated: list[Layout]) -> None:
    """An action chosen for the chain before an edit must make sense for the one after it."""
    for key in layout.action_keys:
        spec = layout.specs[key]
        changed = any(old.specs.get(key) != spec for old in outdated)
        if changed and not spec.is_in(as_tensor(actions[key])):
            _refuse_action(key, actions[key], spec)


def check_container(data: Any, batch: torch.Size) -> None:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"step takes a TensorDict that holds the action, but got {data!r}.")
    if data.is_locked:
        raise ValueError('The TensorDict is locked, so "next" cannot be set. Pass a copy.')
    if data.batch_size != batch[: data.batch_dims]:
        raise ValueError(
            f"The TensorDict has batch shape {tuple(data.batch_size)}, but the env has "
            f"{tuple(batch)}."
        )


def check_carried(data: TensorDictBase, layout: Layout) -> None:
    written = flatten(data[NEXT], (NEXT,))
    undeclared = [key for key in written if key not in layout.carried_keys]
    # With flags in it, "next" is left over from an earlier step.
    if undeclared and (NEXT, DONE) not in written:
        raise ValueError(
            f"The policy wrote {undeclared}, which the env would drop. To carry state from "
            "step to step, declare it with a TensorDictPrimer."
        )


def reset_mask(data: TensorDictBase | None, batch: torch.Size) -> np.ndarray | None:
    if data is not None and not isinstance(data, (TensorDictBase, Mapping)):
        raise TypeError(f"reset takes a TensorDict, and a seed as seed=, but got {data!r}.")
    mask = None if data is None else data.get("_reset", None)
    if mask is None:
        return None
    mask = torch.as_tensor(mask)
    if mask.dtype != torch.bool or mask.shape not in (batch, (*batch, 1)):
        raise ValueError(
            f'"_reset" must be bool of shape {(*batch, 1)}, but is {mask.dtype} of '
            f"shape {tuple(mask.shape)}."
        )
    return as_numpy(mask).reshape(batch)
