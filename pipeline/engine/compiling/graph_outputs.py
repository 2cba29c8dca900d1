"""Copying what a CUDA graph returns, since its next run writes into the same memory."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor


def needs_copies(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


@contextlib.contextmanager
def copying_new_tensors(holders: Sequence[object]) -> Iterator[None]:
    """Afterwards, replace by a copy each tensor that is new in the attributes of ``holders``."""
    known: dict[int, tuple[Tensor, Tensor]] = {}  # By id: a tensor, and what is to stand for it.
    replace_tensors(holders, lambda tensor: known.setdefault(id(tensor), (tensor, tensor))[1])
    yield

    def copy_if_new(tensor: Tensor) -> Tensor:
        if id(tensor) not in known:
            copy = tensor.clone()
            known[id(tensor)] = known[id(copy)] = (tensor, copy)
        return known[id(tensor)][1]

    replace_tensors(holders, copy_if_new)


def replace_tensors(holders: Sequence[object], replace: Callable[[Tensor], Tensor]) -> None:
    """Replace the tensors in the attributes of ``holders``, and in the containers there."""
    visited: set[int] = set()
    for holder in holders:
        _replaced(getattr(holder, "__dict__", None), replace, visited)


def _replaced(value: Any, replace: Callable[[Tensor], Tensor], visited: set[int]) -> object:
    """As a closure it would be a cycle, and keep a graph's outputs alive into the next run."""
    kind = _kind_of(value.__class__)
    if kind is Tensor:
        return replace(value)
    if kind is tuple:
        entries = [_replaced(entry, replace, visited) for entry in value]
        if all(map(operator.is_, entries, value)):
            return value
        return getattr(value, "_make", tuple)(entries)
    if kind is SimpleNamespace:
        _replaced(getattr(value, "__dict__", None), replace, visited)
    elif kind is not None and id(value) not in visited:
        visited.add(id(value))
        for place, entry in list(enumerate(value) if kind is list else value.items()):
            if (new := _replaced(entry, replace, visited)) is not entry:
                value[place] = new
    return value


@functools.lru_cache(256)
def _kind_of(cls: type) -> type | None:
    """Return how its instances hold tensors. A dataclass does so as a namespace does."""
    if dataclasses.is_dataclass(cls):
        return SimpleNamespace
    kinds = (Tensor, tuple, SimpleNamespace, list, dict, TensorDict)
    return next((kind for kind in kinds if issubclass(cls, kind)), None)
