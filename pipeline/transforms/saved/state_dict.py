"""The state dict format: tensors only, with a versioned JSON header for each transform."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from pipeline.engine.node import (
    Branch,
    Node,
    env_of,
    measured_keys,
    moments_in,
    note_new_statistics,
)
from pipeline.engine.ownership import note_edit
from pipeline.files import check_version
from pipeline.keys import Key, as_key, path
from pipeline.transforms.default_keys import actor_measurements, set_takes_all, takes_all
from pipeline.transforms.saved.old_releases import upgraded_header
from pipeline.transforms.saved.values import JsonObject

V = TypeVar("V")

VERSION = 2
HEADER = "_header"
_MOMENTS = ("count", "mean", "m2")
_OWN_ENTRY = re.compile(rf"((?:.*\.)?)(?:{HEADER}|statistics\.\d+\.\w+)")


def _identity(transform: Node) -> dict[str, object]:
    """Return its type, its keys and the settings that give its tensors their meaning."""
    declared = transform.declared_keys._asdict()
    keys = {name: [list(path(key)) for key in keys] for name, keys in declared.items() if keys}
    switches = {name: bool(getattr(transform, name)) for name in transform.settings_in_state_dict}
    return {"type": getattr(transform, "saved_as", type(transform).__name__), **keys, **switches}


def entries(transform: Node, prefix: str) -> dict[str, torch.Tensor]:
    """Return the header and the statistics of one transform, without any that it contains."""
    moments = moments_in(transform)
    learned = {key: moments.totals(key) for key in moments.learned_keys()} if moments else {}
    header = {"version": VERSION, **_identity(transform), "statistics": list(map(path, learned))}
    if takes_all(transform) is not None:
        header["takes_all"] = takes_all(transform)
    state = {prefix + HEADER: torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}
    for index, totals in enumerate(learned.values()):
        state |= {f"{prefix}statistics.{index}.{name}": value for name, value in totals.items()}
    return state


def check(chain: Node, state: Mapping[str, object]) -> None:
    """Raise unless all of ``state`` can be loaded."""
    check_is_mapping(state)
    env = env_of(chain)
    inputs_known = env is not None and env.resolves()
    modules = chain.named_modules(remove_duplicate=False)
    members = {name and f"{name}.": each for name, each in modules if isinstance(each, Node)}
    for prefix, member in members.items():
        specs = member.input_specs
        if specs and _saved_takes_all(member, state, prefix) != takes_all(member):
            # It will choose its keys anew, which may change the shapes from here on.
            inputs_known &= actor_measurements(specs) == specs.observation_keys
        for key, moments in _read(member, state, prefix).items():
            if inputs_known and member.statistics is not None:
                _check_shape(member, key, tuple(moments["mean"].shape))
    own = chain.state_dict()
    ours, theirs = ({name for name in each if _owner(name) not in members} for each in (own, state))
    if ours != theirs:
        raise another_chain(
            f"it lacks {sorted(ours - theirs)} and has {sorted(theirs - ours)} in excess"
        )
    for name in sorted(ours):
        value = own[name]
        if isinstance(value, torch.Tensor) and getattr(state[name], "shape", None) != value.shape:
            raise another_chain(f"{name!r} does not have shape {tuple(value.shape)}")


def _owner(name: object) -> str | None:
    """Return the prefix of the transform whose header or statistics this entry is, if it is one."""
    found = _OWN_ENTRY.fullmatch(str(name))
    return found and found[1]


def grouped(state: Mapping[str, V], prefixes: Iterable[str]) -> dict[str | None, dict[str, V]]:
    """Return the entries under each prefix, without it. Those under none are under ``None``."""
    groups: dict[str | None, dict[str, V]] = {None: {}, **{prefix: {} for prefix in prefixes}}
    for name, value in state.items():
        text = str(name)
        starts = (text[: dot.end()] for dot in re.finditer(r"\.", text))
        prefix = next((start for start in starts if start in groups), None)
        groups[prefix][text.removeprefix(prefix or "")] = value
    return groups


def check_is_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a state dict, but got {type(state).__name__}.")


def load_checked(chain: Node, state: Mapping[str, object], strict: bool, assign: bool) -> object:
    """Load a state dict that is known to fit."""
    # nn.Module looks through all entries for each member, which is slow for a long chain. But only
    # it can run the hooks that a user has added for loading.
    members = {f"{name}.": each for name, each in chain.named_children() if isinstance(each, Node)}
    if members and isinstance(chain, Branch) and not chain.has_load_hooks():
        groups = grouped(state, members)
        if groups[None].keys() == {HEADER}:
            results = [
                load_checked(each, groups[name], strict, assign) for name, each in members.items()
            ]
            note_edit(chain)
            return results[0]
    return nn.Module.load_state_dict(chain, state, strict, assign)


def load_own(transform: Node, state: dict[str, object], prefix: str) -> None:
    """Load the entries of one transform, and remove them from ``state``."""
    learned = _read(transform, state, prefix)
    set_takes_all(transform, bool(_saved_takes_all(transform, state, prefix)))
    del state[prefix + HEADER]
    if (moments := moments_in(transform)) is not None:
        moments.reset()
        for index, (key, totals) in enumerate(learned.items()):
            moments.load(key, **totals)
            for name in _MOMENTS:
                del state[f"{prefix}statistics.{index}.{name}"]
    note_new_statistics(transform)


def _saved_takes_all(transform: Node, state: Mapping[str, Any], prefix: str) -> bool | None:
    own = takes_all(transform)
    if own is None or "in_keys" in (header := _header(transform, state, prefix)):
        return own
    return bool(header.get("takes_all"))


def _header(transform: Node, state: Mapping[str, Any], prefix: str) -> JsonObject:
    """Check one transform's header, and return it."""
    ours, place = _identity(transform), _place(prefix)
    if prefix + HEADER not in state:
        raise another_chain(f"it has nothing for the {ours['type']} at {place}")
    with _blaming(place):
        header = json.loads(bytes(state[prefix + HEADER].to(torch.uint8).tolist()))
        header = upgraded_header(header | {"version": int(header["version"])}, str(ours["type"]))
    check_version("The state dict", header["version"], VERSION)
    theirs = {name: header[name] for name in ours if name in header}
    if any(ours[name] != value for name, value in theirs.items()):
        raise another_chain(f"at {place} it has {theirs}, where this chain has {ours}")
    return header


def _place(prefix: str) -> str:
    return f"position {prefix.rstrip('.')}" if prefix else "the top"


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The state dict is damaged at {place}: {error!r}. Nothing was loaded."
        ) from error


def _read(
    transform: Node, state: Mapping[str, Any], prefix: str
) -> dict[Key, dict[str, torch.Tensor]]:
    """Check one transform's entries, and return its saved moments by key."""
    header, place = _header(transform, state, prefix), _place(prefix)
    with _blaming(place):
        keys = [as_key(tuple(key)) for key in header["statistics"]]
        learned = {
            key: {name: state[f"{prefix}statistics.{index}.{name}"].double() for name in _MOMENTS}
            for index, key in enumerate(keys)
        }
    for key, moments in learned.items():
        count, mean, m2 = moments.values()
        finite = all(value.isfinite().all() for value in moments.values())
        if not finite or count.ndim or count <= 0 or mean.shape != m2.shape or (m2 < 0).any():
            raise ValueError(
                f"The saved statistics of {key!r} at {place} are damaged. Nothing was loaded."
            )
    return learned


def _check_shape(transform: Node, key: Key, shape: tuple[int, ...]) -> None:
    if (specs := transform.input_specs) is None:
        return
    keys = measured_keys(transform, transform.bound_keys, specs)
    inputs = {each: tuple(specs[each].shape) for each in keys}
    if inputs.get(key) != shape:
        raise another_chain(
            f"its {type(transform).__name__} has statistics of shape {shape} for {key!r}, "
            f"where the inputs here are {inputs}"
        )


def another_chain(reason: str) -> ValueError:
    return ValueError(f"The state dict is from another chain: {reason}. Nothing was loaded.")
