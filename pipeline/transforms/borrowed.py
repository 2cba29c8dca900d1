"""A reference to a chain that moves on when the chain's env is given another."""

from __future__ import annotations

import weakref

from pipeline.transforms.base import Transform

_references: weakref.WeakKeyDictionary[Transform, weakref.WeakSet[Borrowed]]
_references = weakref.WeakKeyDictionary()


class Borrowed:
    """Refers to ``chain``, and keeps no env alive."""

    def __init__(self, chain: Transform | None) -> None:
        self.refer_to(chain)

    def refer_to(self, chain: Transform | None) -> None:
        self.chain = chain
        if chain is not None:
            _references.setdefault(chain, weakref.WeakSet()).add(self)

    def __reduce__(self) -> tuple[type, tuple[Transform | None]]:
        return Borrowed, (self.chain,)


def note_replaced(old: Transform, new: Transform) -> None:
    for reference in list(_references.pop(old, ())):
        reference.refer_to(new)
