"""Checks of the indices and priorities that users give to a buffer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pipeline.data.buffer.priorities import MAX_PRIORITY

__all__: list[str] = []


def as_positions(indices: Any, size: int) -> np.ndarray:
    """Return an integer, slice, mask or array of integers as positions from 0 to ``size``."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(size))
    if isinstance(indices, (str, tuple)):
        raise TypeError(
            f"A buffer is indexed by position along one dimension, but got {indices!r}. "
            "For one entry of every step, use buffer[:][key]."
        )
    given = _as_array(indices)
    if given.dtype == bool and given.ndim:
        if given.shape != (size,):
            raise IndexError(f"A mask must have shape ({size},), but has {given.shape}.")
        return np.flatnonzero(given)
    positions = _integers(given, -size, size, f"a buffer that holds {size} steps")
    return np.where(positions < 0, positions + size, positions)


def as_updates(index: Any, priority: object, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return step numbers below ``count`` and their float64 priorities, as two vectors."""
    numbers = _integers(_as_array(index), 0, count, f"a buffer that has stored {count} steps")
    values = _as_array(priority)
    if values.dtype.kind not in "fiu":
        raise TypeError(f"priority must hold real numbers, but has dtype {values.dtype}.")
    if values.shape not in ((), numbers.shape, (*numbers.shape, 1)):
        raise ValueError(
            f"priority must be one number, or one for each index, but has shape {values.shape} "
            f"where index has {numbers.shape}."
        )
    values = np.broadcast_to(values.reshape(-1), numbers.size).astype(np.float64)
    sound = (values >= 0) & (values <= MAX_PRIORITY)
    if not sound.all():
        row = int(sound.argmin())
        raise ValueError(
            f"A priority must be at least 0 and finite as a float32, but row {row} is "
            f"{values[row]}. Pass the absolute value of an error."
        )
    return numbers.reshape(-1), values


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _integers(given: np.ndarray, low: int, end: int, where: str) -> np.ndarray:
    if given.size:
        if given.dtype.kind not in "iu":
            raise TypeError(f"Indices must be integers, but have dtype {given.dtype}.")
        for extreme in int(given.min()), int(given.max()):
            if not low <= extreme < end:
                raise IndexError(f"Index {extreme} is out of range for {where}.")
    return given.astype(np.int64)
