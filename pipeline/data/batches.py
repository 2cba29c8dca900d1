"""Stacking, joining and splitting TensorDicts, with less overhead in the regular case.

The regular case is plain TensorDicts of plain tensors that agree in structure. Anything else, bad
input included, goes to TensorDict, so that its results and errors are the only ones there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

__all__ = ["cat", "split", "stack"]

_IRREGULAR = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


def stack(batches: Sequence[TensorDictBase], dim: int = 0) -> TensorDictBase:
    """Stack batches along a new batch dimension, as ``torch.stack`` does.

    >>> stack([TensorDict(x=torch.zeros(3))] * 2)["x"].shape
    torch.Size([2, 3])
    """
    try:
        return _joined(batches, dim, True, [])
    except _IRREGULAR:
        pass
    return torch.stack(batches, dim)  # type: ignore[arg-type, return-value]


def cat(batches: Sequence[TensorDictBase], dim: int = 0) -> TensorDictBase:
    """Join batches along a batch dimension that they have, as ``torch.cat`` does.

    >>> cat([TensorDict(x=torch.zeros(2, 3), batch_size=[2])] * 2)["x"].shape
    torch.Size([4, 3])
    """
    try:
        return _joined(batches, dim, False, [])
    except _IRREGULAR:
        pass
    return torch.cat(batches, dim)  # type: ignore[arg-type, return-value]


def split(batch: TensorDictBase, size: int | list[int], dim: int = 0) -> tuple[TensorDictBase, ...]:
    """Cut a batch into views of ``size`` rows, or of each size in a list, as ``batch.split`` does.

    >>> [part["x"].tolist() for part in split(TensorDict(x=torch.arange(4), batch_size=[4]), 2)]
    [[0, 1], [2, 3]]
    """
    if type(batch) is TensorDict and type(size) is int and size > 0:
        try:
            shape = batch.batch_size
            count, rest = divmod(shape[dim], size)
            if count and not rest:
                # Parts that come from unbind skip the checks that a constructor makes for each.
                axis = dim % len(shape)
                return _grouped(batch, axis, (count, size), []).unbind(axis)
        except _IRREGULAR:
            pass
    return tuple(batch.split(size, dim))


def _joined(batches: Sequence[Any], dim: int, stacking: bool, outer: list[Any]) -> TensorDict:
    """Stack or cat one level, whose parent has the dimension names ``outer``, or raise."""
    first = batches[0]
    if type(first) is not TensorDict:
        raise TypeError
    shape, device, names = first.batch_size, first.device, first.names
    if dim < 0:
        dim += len(shape) + stacking
    if not 0 <= dim < len(shape) + stacking or (outer and names[: len(outer)] != outer):
        raise ValueError
    columns: dict[str, Any] = {key: [] for key, _ in first.items()}
    count = len(batches)
    length = count if stacking else count * shape[dim]
    for batch in batches:
        if type(batch) is not TensorDict:
            raise TypeError
        if batch.batch_size != shape:
            if stacking or batch.batch_dims != len(shape):
                raise ValueError
            length += batch.batch_size[dim] - shape[dim]
        for key, value in batch.items():
            columns[key].append(value)
    join = torch.stack if stacking else torch.cat
    for key, column in columns.items():
        if len(column) != count:
            raise KeyError
        is_leaf = type(column[0]) is Tensor
        columns[key] = join(column, dim) if is_leaf else _joined(column, dim, stacking, names)
    sizes = [*shape]
    sizes[dim : dim if stacking else dim + 1] = (length,)
    if device is not None and not stacking and any(batch.device != device for batch in batches):
        raise ValueError
    if not any(names):
        return TensorDict(columns, sizes, device)
    if stacking:
        if any(batch.names != names for batch in batches):
            raise ValueError
        names.insert(dim, None)
    return TensorDict(columns, sizes, device, names)


def _grouped(batch: Any, dim: int, groups: tuple[int, int], outer: list[object]) -> TensorDict:
    """Return a view in which ``dim`` has become two dimensions of these sizes, or raise."""
    if type(batch) is not TensorDict or batch.is_locked:
        raise TypeError
    names = batch.names
    if outer and names[: len(outer)] != outer:
        raise ValueError
    entries: dict[str, Any] = {
        key: torch.unflatten(value, dim, groups)
        if type(value) is Tensor
        else _grouped(value, dim, groups, names)
        for key, value in batch.items()
    }
    sizes = [*batch.batch_size]
    sizes[dim : dim + 1] = groups
    names.insert(dim, None)
    return TensorDict(entries, sizes, batch.device, names if any(names) else None)
