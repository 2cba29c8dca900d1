"""Copying what a CUDA graph returns, since its next run writes into the same memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def needs_copies(device: torch.device) -> bool:
    return device.type == "cuda"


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
    """Replace the tensors in the attributes of ``holders``, and in dicts and lists there."""
    for holder in holders:
        _replaced(getattr(holder, "__dict__", None), replace)


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) is tuple:
        return tuple(_replaced(entry, replace) for entry in value)
    if type(value) is list:
        value[:] = [_replaced(entry, replace) for entry in value]
    elif type(value) is dict:
        value.update({name: _replaced(entry, replace) for name, entry in value.items()})
    return value
