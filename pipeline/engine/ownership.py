"""Which chain or env holds a transform.

A transform refers to its owner weakly, so it is free again as soon as the owner is gone. It has
one owner, except in the middle of an edit such as a swap.
"""

from __future__ import annotations

import weakref

from torch import nn

from pipeline.keys import Frame
from pipeline.specs import FrameSpecs


class ChainHolder:
    """An env, as the chain that it holds sees it."""

    keep_raw: bool

    @property
    def has_stepped(self) -> bool:
        raise NotImplementedError

    def last_step(self) -> tuple[Frame, Frame]:
        """Return the last row's current observations and reward, before and after the chain."""
        raise NotImplementedError

    def note_edit(self) -> None:
        """Drop whatever was worked out from the chain."""
        raise NotImplementedError

    def resolves(self) -> bool:
        """Resolve the chain if it can be, and say whether it could."""
        raise NotImplementedError

    def specs_before(self, transform: nn.Module) -> FrameSpecs | None:
        """Return the base env's specs if ``transform`` is the whole chain."""
        raise NotImplementedError

    def sample_before(self, transform: nn.Module, frames: int) -> Frame:
        """Return at least this many roots of random steps, as they would reach ``transform``."""
        raise NotImplementedError

    def parent_of(self, transform: nn.Module) -> object:
        """Return a read-only env of all that comes before ``transform``."""
        raise NotImplementedError


Owner = nn.Module | ChainHolder
OWNERS = "_owners"  # The attribute in which they are kept. Copies leave it out.


def owners_of(transform: nn.Module) -> list[Owner]:
    return [owner for ref in vars(transform).get(OWNERS, ()) if (owner := ref()) is not None]


def adopt(transform: nn.Module, owner: Owner) -> None:
    _set_owners(transform, [*(o for o in owners_of(transform) if o is not owner), owner])


def release(transform: nn.Module, owner: Owner) -> None:
    _set_owners(transform, [other for other in owners_of(transform) if other is not owner])


def _set_owners(transform: nn.Module, owners: list[Owner]) -> None:
    vars(transform)[OWNERS] = tuple(map(weakref.ref, owners))


def outermost_chain(transform: nn.Module) -> nn.Module:
    owners = owners_of(transform)
    return outermost_chain(owners[0]) if owners and isinstance(owners[0], nn.Module) else transform


def holder_of(transform: nn.Module) -> ChainHolder | None:
    owners = owners_of(outermost_chain(transform))
    return owners[0] if owners and isinstance(owners[0], ChainHolder) else None


def has_two_owners(transform: nn.Module, depth: int) -> bool:
    """Whether ``transform``, or a chain around it up to this depth, is held in two places."""
    if depth <= 1 and len(vars(transform).get(OWNERS, ())) <= 1:
        return False
    owners = owners_of(transform)
    if len(owners) == 1 and depth > 1 and isinstance(owners[0], nn.Module):
        return has_two_owners(owners[0], depth - 1)
    return len(owners) > 1


def note_edit(transform: nn.Module) -> None:
    """Tell every env around ``transform`` that it has changed."""
    for owner in owners_of(transform):
        if isinstance(owner, ChainHolder):
            owner.note_edit()
        else:
            note_edit(owner)
