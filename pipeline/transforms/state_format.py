"""The state dict format: tensors only, with a versioned JSON header for each transform."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from pipeline.files import check_version
from pipeline.keys import Key, as_key, path
from pipeline.transforms.moments import Moments

VERSION = 2
HEADER = "_header"
_MOMENTS = ("count", "mean", "m2")
_OWN_ENTRY = re.compile(rf"((?:.*\.)?)(?:{HEADER}|statistics\.\d+\.\w+)")


class Member(NamedTuple):
    """One transform, without any that it contains, as a state dict sees it.

    Attributes:
        identity: Its type, its keys and the settings that give its tensors their meaning.
        takes_all: Whether its default keys spare no observation, if that applies to it.
        input_shapes: Those of its ``in_keys``, if they are known.
    """

    identity: dict[str, Any]
    moments: Moments | None
    takes_all: bool | None
    input_shapes: dict[Key, tuple[int, ...]] | None = None


def entries(member: Member, prefix: str) -> dict[str, torch.Tensor]:
    """Return the header and the statistics of one transform."""
    moments = member.moments or Moments()
    learned = moments.learned_keys()
    header = {"version": VERSION, **member.identity, "statistics": list(map(path, learned))}
    if member.takes_all is not None:
        header["takes_all"] = member.takes_all
    state = {prefix + HEADER: torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}
    for index, key in enumerate(learned):
        for name, value in moments.totals(key).items():
            state[f"{prefix}statistics.{index}.{name}"] = value
    return state


def check(members: Mapping[str, Member], own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Raise unless all of ``state`` fits a chain, given its members by prefix and its own state."""
    for prefix, member in members.items():
        for key, moments in _read(member, state, prefix).items():
            _check_shape(member, key, tuple(moments["mean"].shape))
    ours, theirs = (
        {name for name in names if _owner(name) not in members} for names in (own, state)
    )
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


def grouped(state: Mapping[str, Any], prefixes: Iterable[str]) -> dict[str | None, dict[str, Any]]:
    """Return the entries under each prefix, without it. Those under none are under ``None``."""
    groups: dict[str | None, dict[str, Any]] = {None: {}, **{prefix: {} for prefix in prefixes}}
    for name, value in state.items():
        text = str(name)
        starts = (text[: dot.end()] for dot in re.finditer(r"\.", text))
        prefix = next((start for start in starts if start in groups), None)
        groups[prefix][text.removeprefix(prefix or "")] = value
    return groups


def check_is_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a state dict, but got {type(state).__name__}.")


def load(member: Member, state: dict[str, Any], prefix: str) -> None:
    """Load the entries of one transform, and remove them from ``state``."""
    learned = _read(member, state, prefix)
    del state[prefix + HEADER]
    if member.moments is not None:
        member.moments.reset()
        for index, (key, moments) in enumerate(learned.items()):
            member.moments.load(key, **moments)
            for name in _MOMENTS:
                del state[f"{prefix}statistics.{index}.{name}"]


def takes_all(member: Member, state: Mapping[str, Any], prefix: str) -> bool | None:
    """Return ``member.takes_all`` as it was saved. Before version 2, no default keys spared any."""
    if member.takes_all is None:
        return None
    header = _header(member, state, prefix)
    if "in_keys" in header:
        return member.takes_all
    return bool(header.get("takes_all", int(header["version"]) < 2))


def _header(member: Member, state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Check one transform's header, and return it."""
    ours, place = member.identity, _place(prefix)
    if prefix + HEADER not in state:
        raise another_chain(f"it has nothing for the {ours['type']} at {place}")
    with _blaming(place):
        header = json.loads(bytes(state[prefix + HEADER].to(torch.uint8).tolist()))
        version = int(header["version"])
    check_version("The state dict", version, VERSION)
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
    member: Member, state: Mapping[str, Any], prefix: str
) -> dict[Key, dict[str, torch.Tensor]]:
    """Check one transform's entries, and return its saved moments by key."""
    header, place = _header(member, state, prefix), _place(prefix)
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


def _check_shape(member: Member, key: Key, shape: tuple[int, ...]) -> None:
    inputs = member.input_shapes
    if inputs is not None and inputs.get(key) != shape:
        raise another_chain(
            f"its {member.identity['type']} has statistics of shape {shape} for {key!r}, "
            f"where the inputs here are {inputs}"
        )


def another_chain(reason: str) -> ValueError:
    return ValueError(f"The state dict is from another chain: {reason}. Nothing was loaded.")
