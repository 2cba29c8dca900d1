"""What NumPy and torch both have, under other names or with other arguments."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays.jit import HALF, Kernel
from pipeline.arrays.values import CPU, NUMPY, NUMPY_DTYPES, Array, as_array, as_tensor

DType = torch.dtype | np.dtype


class Constant:
    """Numbers that a hook needs, kept as an array and as a tensor so that no step uploads them.

    >>> Constant([1.0, 2.0]).like(np.zeros(2))
    array([1., 2.], dtype=float32)
    """

    def __init__(self, value: Array, device: torch.device = CPU) -> None:
        # Detached, so that compiled code takes it as an input, and holds for other numbers.
        self._tensor = torch.as_tensor(value).detach().contiguous().to(device)
        self._array = self._tensor if torch.compiler.is_compiling() else as_array(self._tensor)

    def like(self, x: Array) -> Array:
        """Return it as the kind of value that ``x`` is."""
        return self._array if isinstance(x, NUMPY) else self._tensor


def library_of(x: Array) -> ModuleType:
    """Return ``torch`` or ``numpy``, for the functions that both have, such as ``tanh``."""
    return np if isinstance(x, NUMPY) else torch


def cast(x: Array, dtype: DType) -> Array:
    """Return ``x`` in a dtype of torch or of its own library. A NumPy scalar gives an array."""
    if not isinstance(x, NUMPY):
        return x.to(dtype)
    return np.asarray(x, NUMPY_DTYPES.get(dtype, dtype))  # type: ignore[arg-type]


def moved(x: Array, device: torch.device) -> Array:
    """Return ``x`` on this device."""
    return x if device == CPU and isinstance(x, NUMPY) else as_tensor(x, device)


def zeros_like(x: Array, dtype: DType | None = None) -> Array:
    """Return zeros of the shape and the kind of ``x``."""
    if not isinstance(x, NUMPY):
        return torch.zeros_like(x, dtype=dtype)  # type: ignore[arg-type]
    return np.zeros(x.shape, x.dtype if dtype is None else NUMPY_DTYPES.get(dtype, dtype))  # type: ignore[arg-type]


def full_like(x: Array, value: float | Tensor) -> Array:
    """Return ``value`` in the shape, the dtype and the kind of ``x``."""
    if isinstance(value, Tensor):  # In a compiled env, a setting that follows a schedule is one.
        return value.to(x.dtype).expand_as(x).clone()
    return library_of(x).full_like(x, value)


def cat(parts: Sequence[Array], dim: int) -> Array:
    """Join values of one dtype along a dimension."""
    if isinstance(parts[0], NUMPY):
        return np.concatenate(parts, dim)
    return torch.cat(list(parts), dim)


def permuted(x: Array, dims: Sequence[int]) -> Array:
    """Return ``x`` with its last dimensions in this order, which counts them from the right."""
    order = (*range(x.ndim - len(dims)), *dims)
    return x.transpose(order).copy() if isinstance(x, np.ndarray) else x.permute(order)


def between(x: Array, low: Array, high: Array) -> Array:
    """Clamp ``x`` to limits of its own kind and dtype. NaN stays NaN."""
    if not isinstance(x, NUMPY):
        return x.maximum(low).minimum(high)
    if x.ndim == low.ndim == high.ndim == 1 and x.itemsize != HALF:
        out = x.copy()
        if _clamp.run(out, low, high):
            return out
    return np.asarray(np.minimum(np.maximum(x, low), high))  # np.clip costs several times as much.


@Kernel
def _clamp(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Return false, and do nothing, unless each limit has one element or as many as ``x``."""
    if low.size not in (1, x.size) or high.size not in (1, x.size):
        return False
    for i in range(x.size):
        least, most = low[min(i, low.size - 1)], high[min(i, high.size - 1)]
        x[i] = least if x[i] < least else most if x[i] > most else x[i]
    return True


def where(rows: Array, chosen: Array, others: Array) -> Array:
    """Return ``others`` with ``chosen`` in the rows of a bool mask of shape ``[*batch, 1]``."""
    if rows.ndim != others.ndim:
        batch = rows.shape[:-1]
        rows = rows.reshape((*batch, *[1] * (others.ndim - len(batch))))
    if isinstance(others, NUMPY):
        return np.where(rows, chosen, others)
    rows = rows.to(others.device)
    # ONNX Runtime has no Where for bools and short integers.
    if torch.compiler.is_exporting() and others.dtype in (torch.bool, torch.int8, torch.int16):
        return torch.where(rows, chosen.int(), others.int()).to(others.dtype)
    return torch.where(rows, chosen, others).contiguous()
