"""A chain in a checkpoint. A member that JSON cannot hold is named, to be given on loading."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.engine.settings import settings_of
from pipeline.envs import EnvBase
from pipeline.envs.base import core_of
from pipeline.train.runs.marks import marks_of, matched
from pipeline.transforms import (
    Compose,
    RewardNorm,
    TrainingOnly,
    Transform,
    VecNorm,
    from_config,
    to_config,
)
from pipeline.transforms.compose import ChainView, Member, as_transform
from pipeline.transforms.saved.config import VERSION
from pipeline.transforms.saved.values import JsonObject, by_reference

GIVEN = "$given"
Entry = JsonObject


@by_reference()
def chain_to_config(chain: Compose) -> dict[str, object]:
    try:
        return to_config(chain)
    except TypeError:
        # The marks stand apart, since ranks and digests compare the entries alone.
        marks = [marks_of(member) for member in _given_members(chain)]
        entries = [entry_of(each) for each in chain]
        return {"version": VERSION, "transforms": entries, "marks": marks}


def chain_digest(config: JsonObject) -> str:
    """Return a short name for a chain's settings, which is the same in every release."""
    text = json.dumps(config["transforms"], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def chains_in(env: EnvBase) -> Compose:
    """Return frozen copies of all the chains around one simulator of ``env``, as one chain."""
    return Compose(*core_of(env).origin().chains)


def take_over_chains(env: EnvBase, config: JsonObject, state: Mapping[str, Any]) -> bool:
    """Load the state of a like env that may have more rows. Say whether its chains are the same."""

    def is_in_batch(name: str) -> bool:
        row = re.match(r"(?:base_env\.)*envs\.(\d+)\.", name)
        return row is None or int(row[1]) < env.batch_size[0]

    try:
        env.load_state_dict({name: x for name, x in state.items() if is_in_batch(name)})
    except ValueError:
        return False
    chain = chains_in(env)
    if chain_to_config(chain)["transforms"] != config["transforms"]:
        return False
    members = _given_members(chain)
    return _in_saved_order([config], members) == members


@by_reference()
def entry_of(member: Transform) -> Entry:
    if isinstance(member, Compose):
        return {"type": "Compose", "transforms": [entry_of(each) for each in member]}
    try:
        return to_config(ChainView(member))["transforms"][0]
    except TypeError:
        if type(member) is TrainingOnly:
            return {"type": "TrainingOnly", "transform": entry_of(member.transform)}
        return {"type": GIVEN, "name": _name(member), "frozen": member.frozen}


def _name(member: Transform) -> str:
    """Return what can be checked of a member: its class, keys, plain settings and functions."""
    settings = {name: keys for name, keys in member.declared_keys._asdict().items() if keys}
    for name, value in settings_of(member).items():
        if name == "decay" and isinstance(member, (VecNorm, RewardNorm)):  # Any value will do.
            continue
        if isinstance(value, (bool, int, float, str)):
            settings[name] = value
        elif callable(value) and hasattr(value, "__name__"):
            settings[name] = value.__name__
    return f"{type(member).__name__}({', '.join(f'{n}={v!r}' for n, v in settings.items())})"


def chains_from_configs(configs: list[JsonObject], given: Member | None) -> list[Compose]:
    """Build the chains, with copies of the members of ``given`` where they have only a name."""
    offered = [] if given is None else _given_members(as_transform(given))
    members = _in_saved_order(configs, offered)

    def build(entry: Entry, version: int) -> Transform:
        if entry["type"] == "Compose":
            return Compose(*(build(each, version) for each in entry["transforms"]))
        if entry["type"] == "TrainingOnly" and "transform" in entry:
            return TrainingOnly(build(entry["transform"], version))
        if entry["type"] != GIVEN:
            return from_config({"version": version, "transforms": [entry]}).pop()
        member = members.pop(0).clone()
        return member.freeze() if entry["frozen"] else member.unfreeze()

    if not members:
        return [from_config(config) for config in configs]
    return [Compose(*(build(each, c["version"]) for each in c["transforms"])) for c in configs]


def _given_members(chain: Transform) -> list[Transform]:
    if isinstance(chain, Compose):
        return [each for member in chain for each in _given_members(member)]
    if type(chain) is TrainingOnly:
        return _given_members(chain.transform)
    return [chain] if entry_of(chain)["type"] == GIVEN else []


def _in_saved_order(configs: list[JsonObject], offered: list[Transform]) -> list[Transform]:
    """Return one of the ``offered`` members for each entry that has only a name."""
    names = [entry["name"] for entry in _entries_in(configs) if entry["type"] == GIVEN]
    marks = [each for config in configs for each in config.get("marks", ())]
    found = Counter(map(_name, offered))
    chosen: dict[int, Transform] = {}
    for name, count in Counter(names).items():
        if found[name] != count:
            listed = ", ".join(f"{number} of {other}" for other, number in found.items())
            raise ValueError(
                f"The run's chain holds {count} of {name}, which no file can hold. Give it again, "
                "as transform= or as --transform MODULE:NAME."
                + (f" The given chain has {listed}." if found else "")
            )
        places = [place for place, each in enumerate(names) if each == name]
        members = [member for member in offered if _name(member) == name]
        order = matched([marks[p] for p in places], members) if marks else members
        if order is None:
            raise ValueError(
                f"The run's chain holds {count} of {name}, and the given ones are not those, so "
                "their order is unknown. Give transform= with the code and the values that they "
                "had in the run."
            )
        chosen.update(zip(places, order))
    return [chosen[place] for place in range(len(names))]


def _entries_in(chains: list[Entry]) -> Iterator[Entry]:
    for chain in chains:
        for entry in chain["transforms"]:
            yield entry
            if entry["type"] == "Compose":
                yield from _entries_in([entry])
            elif entry["type"] == "TrainingOnly" and "transform" in entry:
                yield from _entries_in([{"transforms": [entry["transform"]]}])
