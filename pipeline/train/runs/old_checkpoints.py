"""The JSON part of an earlier release's checkpoint, as the next version would have it."""

from __future__ import annotations

import math
from typing import Any

from pipeline.train.config import TrainConfig
from pipeline.train.runs.saved_chains import chain_digest
from pipeline.transforms.config import LATER_NAMES
from pipeline.transforms.config_values import by_reference, decode, encode

Run = dict[str, Any]


def _from_version_1(run: Run) -> Run:
    """It has no record of earlier chains, and ``None`` for a return that was not finite."""
    returns = [math.nan if value is None else value for value in run["recent_returns"]]
    return run | {"recent_returns": returns, "chains": [[0, chain_digest(run["chain"])]]}


def _from_version_2(run: Run) -> Run:
    """Its env came from an id, and its networks were the default ones, with the same inputs."""
    keys, options = run.pop("in_keys"), run["config"]["env_kwargs"]
    return run | {
        "networks": {"actor_keys": keys, "critic_keys": keys, "first_rules": True},
        "has_env_factory": False,
        "own_types": sorted(LATER_NAMES),  # The library had none of them.
        "env_chain": {"version": 1, "transforms": []},
        "envs_are_alike": True,
        "one_hot": not options.get("categorical_action_encoding", True),
        # They were not kept, so only the simulator can tell.
        "info_specs": None if options.get("info_keys") or options.get("from_pixels") else [],
    }


def _from_version_3(run: Run) -> Run:
    """It refitted only on request, took options that did nothing, and has all settings as text."""
    options = run["config"] | {"refit": True}
    if not options.get("eval_every"):
        options["eval_episodes"] = TrainConfig.eval_episodes
    chains = {name: _with_references(run[name]) for name in ("chain", "env_chain", "edits")}
    digests = {chain_digest(run["chain"]): chain_digest(chains["chain"])}
    past = [[step, digests.get(digest, digest)] for step, digest in run["chains"]]
    return run | chains | {"config": options, "chains": past, "simulators": None}


def _with_references(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_references(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$tensor"}:
        with by_reference():
            return encode(decode(value))
    return {name: _with_references(item) for name, item in value.items()}


UPGRADES = (_from_version_1, _from_version_2, _from_version_3)
