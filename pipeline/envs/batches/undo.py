"""Undoing edits, so that all envs of a batch take one or none does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pipeline.envs.base import EnvBase
from pipeline.transforms import Transform


class Checkpoint:
    """An env with all the envs, transforms and statistics inside it, as they are now.

    Envs and transforms replace their attributes and never change them in place, so a shallow
    copy of each is enough. The simulators must not move before ``restore``.
    """

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self._attributes = [(part, _attributes(part)) for part in _parts(env)]
        transforms = [part for part, _ in self._attributes if isinstance(part, Transform)]
        statistics = {t.statistics for t in transforms if t.statistics is not None}
        self._statistics: list[Callable[[], None]] = [each._saved() for each in statistics]
        tensors = {tensor for t in transforms for tensor in t.buffers(recurse=False)}
        self._buffers = [(tensor, tensor.clone()) for tensor in tensors]

    def restore(self) -> None:
        # Transforms that the edit brought in are free again.
        kept = {id(part) for part, _ in self._attributes}
        for part in _parts(self._env):
            if isinstance(part, Transform) and id(part) not in kept:
                for owner in part._live_owners():
                    if id(owner) in kept:
                        part._release(owner)
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(attributes)
        for restore in self._statistics:
            restore()
        with torch.no_grad():
            for tensor, values in self._buffers:
                tensor.copy_(values)


def _parts(env: EnvBase) -> Iterator[Any]:
    yield env
    chain = getattr(env, "transform", None)
    if chain is not None:
        yield from (module for module in chain.modules() if isinstance(module, Transform))
    for inner in env._inner_envs():
        yield from _parts(inner)


def _attributes(part: Any) -> dict[str, Any]:
    # A module keeps its members and buffers in dicts, which it does change in place.
    copies = isinstance(part, Transform)
    return {k: v.copy() if copies and type(v) is dict else v for k, v in vars(part).items()}
