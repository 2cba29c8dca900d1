"""Undoing edits, so that all envs of a batch take one or none does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from pipeline.engine.ownership import owners_of, release
from pipeline.engine.settings import settings_of
from pipeline.engine.statistics import moments_of
from pipeline.envs.chain_core import ChainCore
from pipeline.envs.core import Core
from pipeline.transforms import Transform
from pipeline.transforms.guarded_values import plain


class Undo:
    """Some envs with their transforms and statistics, as they are now.

    Envs and transforms replace their attributes and never change them in place, so a shallow
    copy of each is enough. The simulators must not move before ``restore``.
    """

    def __init__(self, cores: Iterable[Core]) -> None:
        self._cores = list(cores)
        self._attributes = [(part, attributes_of(part)) for part in _parts(self._cores)]
        transforms = [part for part, _ in self._attributes if isinstance(part, Transform)]
        statistics = {t.statistics for t in transforms if t.statistics is not None}
        self._statistics: list[Callable[[], None]] = [
            moments_of(each).snapshot() for each in statistics
        ]
        tensors = {tensor for each in transforms for tensor in tensors_of(each)}
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore(self) -> None:
        # Transforms that the edit brought in are free again.
        kept = {id(part) for part, _ in self._attributes}
        for part in _parts(self._cores):
            if isinstance(part, Transform) and id(part) not in kept:
                for owner in owners_of(part):
                    if id(owner) in kept:
                        release(part, owner)
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(attributes)
        for restore in self._statistics:
            restore()
        for tensor, values in self._tensors:
            tensor.data.copy_(values)


def tensors_of(transform: Transform) -> list[torch.Tensor]:
    """Return its parameters, buffers and tensor settings, all of which can change in place."""
    settings = map(plain, settings_of(transform).values())
    own = [value for value in settings if isinstance(value, torch.Tensor)]
    return [*transform.parameters(), *transform.buffers(), *own]


def _parts(cores: list[Core]) -> Iterator[object]:
    for each in cores:
        yield each
        if isinstance(each, ChainCore):
            yield from (module for module in each.chain.modules() if isinstance(module, Transform))


def attributes_of(part: object) -> dict[str, object]:
    # A module keeps its members and buffers in dicts, which it does change in place.
    copies = isinstance(part, nn.Module)
    return {k: v.copy() if copies and type(v) is dict else v for k, v in vars(part).items()}
