"""The state in a transform's pickle, which names none of the library's own classes."""

from __future__ import annotations

from typing import Any

from pipeline.engine.node import Node, Revisions, overrides
from pipeline.engine.ownership import OWNERS
from pipeline.files import check_version
from pipeline.keys import Keys
from pipeline.transforms.saved.old_releases import upgraded_pickle

VERSION = 1
Attributes = dict[str, Any]

_VERSION = "_pickle_version"
_TUPLES = {"declared_keys": Keys, "bound_keys": Keys, "revisions": Revisions}


def state_of(transform: Node, attributes: Attributes) -> Attributes:
    """Leave out its owners, and what is worked out again before it runs."""
    left_out = [OWNERS, "key_pairs"]
    if overrides(type(transform), "make_constants"):
        left_out.append("bound_constants")
    state = {name: value for name, value in attributes.items() if name not in left_out}
    return (
        state
        | {name: tuple(state[name]) for name in _TUPLES if name in state}
        | {_VERSION: VERSION}
    )


def attributes_from(cls: type, state: Attributes) -> Attributes:
    attributes = upgraded_pickle(cls, dict(state))
    check_version("The pickled transform", attributes.pop(_VERSION, VERSION), VERSION)
    attributes |= {
        name: kind(*attributes[name]) for name, kind in _TUPLES.items() if name in attributes
    }
    return attributes | {"key_pairs": attributes["bound_keys"].pairs}
