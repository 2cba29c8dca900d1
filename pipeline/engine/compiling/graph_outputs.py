"""Copying what a CUDA graph returns, since its next run writes into the same memory."""

from __future__ import annotations

import contextlib
import dataclasses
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
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, tuple):
        entries = [_replaced(entry, replace, visited) for entry in value]
        if all(map(operator.is_, entries, value)):
            return value
        return getattr(value, "_make", tuple)(entries)
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    container: object = getattr(value, "__dict__", None) if is_record else value
    if isinstance(container, (list, dict, TensorDict)) and id(container) not in visited:
        visited.add(id(container))
        items: Any = enumerate(container) if isinstance(container, list) else container.items()
        for place, entry in list(items):
            if (new := _replaced(entry, replace, visited)) is not entry:
                container[place] = new
    return value
