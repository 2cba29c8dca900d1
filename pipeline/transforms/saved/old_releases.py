"""Converting the transforms that earlier releases stored. Only the readers call this."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pipeline.engine.statistics import moments_of
from pipeline.keys import Keys
from pipeline.pickles import is_built_in
from pipeline.transforms.default_keys import ChoosesMeasurements

# A user's class could once have the name of a built-in. It has to be renamed, with this in front.
OWN = "Own"

_MODULES = "actions base casting endings episodes history images imperfections normalization plan"
_MODULES += " reward_terms rewards saved_state selection shapes statistics training_only values"
_RENAMED = {"_declared": "declared_keys", "_keys": "bound_keys", "_frozen": "frozen"}
_DROPPED = ("_revision", "_state_revision", "_meaning_revision", "_tensors", "_arrays")


def load_hook(*_: object) -> None:
    """Old pickles have registered this on each transform."""


def add_old_modules(classes: Mapping[str, object]) -> None:
    """Let ``pickle`` find these classes in the modules that they were in."""
    names = [f"pipeline.transforms.{name}" for name in _MODULES.split()]
    for name in (*names, "pipeline.engine.protocol"):
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(classes, Keys=Keys)
        vars(sys.modules[name])["load_hook"] = load_hook


def upgraded_pickle(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of a pickle from before 0.3.0 as today's, and any other as it is."""
    if "_declared" not in state:
        return state
    state = {_RENAMED.get(name, name): x for name, x in state.items() if name not in _DROPPED}
    hooks = state["_load_state_dict_pre_hooks"]
    for number in [number for number, each in hooks.items() if each.hook is load_hook]:
        del hooks[number]
    if issubclass(cls, ChoosesMeasurements):
        state["takes_all"] = state["declared_keys"].in_keys is None
    if _built_in_bases(cls) & {"VecNorm", "RewardNorm"}:  # Only their statistics had the decay.
        state["decay"] = moments_of(state["statistics"]).decay
    return state | idle_settings(cls, state | state["declared_keys"]._asdict())


def idle_settings(cls: type, stored: Mapping[str, object]) -> dict[str, object]:
    """Return defaults for the stored settings that did nothing, and that are now refused."""
    names = _built_in_bases(cls)
    idle: dict[str, object] = {}
    if "CatFrames" in names and stored.get("padding", "same") == "same":
        idle["padding_value"] = 0
    if "RenameTransform" in names and not stored.get("in_keys"):
        idle["create_copy"] = False
    if "UnaryTransform" in names and not stored.get("in_keys_inv"):
        idle["inv_fn"] = None
    return {name: value for name, value in idle.items() if name in stored}


def upgraded_header(header: dict[str, Any], class_name: str) -> dict[str, Any]:
    """Return a transform's header in a state dict as today's, given the class that loads it."""
    if class_name == f"{OWN}{header.get('type')}":
        header = header | {"type": class_name}
    return header if header["version"] > 1 else {"takes_all": True} | header


def _built_in_bases(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if is_built_in(base)}
