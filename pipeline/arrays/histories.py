"""Primitives for episode state: a stack of frames, and a running sum."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from pipeline.arrays.functions import cat
from pipeline.arrays.jit import HALF, Kernel
from pipeline.arrays.values import Array


def push_frame(stack: Array, newest: Array, dim: int) -> Array:
    """Return frames that are joined along ``dim``, without the oldest and with ``newest`` last.

    ``dim`` is counted from the right.

    >>> push_frame(np.array([1, 2, 3]), np.array([4]), -1)
    array([2, 3, 4])
    """
    if type(stack) is ndarray and stack.dtype is newest.dtype and stack.itemsize != HALF:
        out = np.empty(stack.shape, stack.dtype)
        if _push.run(stack, newest, out, dim):
            return out
    after_dim = (slice(None),) * (-1 - dim)
    return cat([stack[(..., slice(newest.shape[dim], None), *after_dim)], newest], dim)


@Kernel
def _push(stack: ndarray, newest: ndarray, out: ndarray, dim: int) -> bool:
    """Return false, and do nothing, unless the stack is a whole number of such frames."""
    if stack.ndim != newest.ndim or not -stack.ndim <= dim < 0 or newest.size == 0:
        return False
    shape, frame_shape, size = stack.shape, newest.shape, 1
    for axis in range(-stack.ndim, 0):
        if axis != dim and shape[axis] != frame_shape[axis]:
            return False
        size *= frame_shape[axis] if axis >= dim else 1
    count = stack.size // newest.size
    if count == 0 or count * newest.size != stack.size:
        return False
    old, x, new = stack.ravel(), newest.ravel(), out.ravel()
    moved, kept = new[: new.size - size], old[size:]
    for i in range(moved.size):
        moved[i] = kept[i]
    for run in range(x.size // size):
        target, source = np.uint64((run * count + count - 1) * size), np.uint64(run * size)
        for j in range(np.uint64(size)):
            new[target + j] = x[source + j]
    return True


def add_discounted(total: Array, gamma: float, x: Array) -> Array:
    """Return ``total * gamma + x``, for a float64 total."""
    if type(total) is not ndarray:
        return total * gamma + x
    out = total.copy()
    if type(x) is ndarray and x.itemsize != HALF and _add_discounted.run(out, gamma, x):
        return out
    return np.asarray(total * gamma + x)


@Kernel
def _add_discounted(total: ndarray, gamma: float, added: ndarray) -> bool:
    """Return false, and do nothing, unless both have one shape."""
    if total.shape != added.shape:
        return False
    sums, x = total.ravel(), added.ravel()
    for i in range(sums.size):
        sums[i] = sums[i] * gamma + x[i]
    return True
