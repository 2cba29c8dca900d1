"""The JSON part of an earlier release's checkpoint, as the next version would have it."""

from __future__ import annotations

import math
from collections.abc import Callable

from pipeline.train.config import TrainConfig
from pipeline.train.runs.saved_chains import chain_digest
from pipeline.transforms.saved.old_releases import OWN
from pipeline.transforms.saved.values import Json, JsonObject, by_reference, decode, encode

Run = JsonObject

# The library had none of these when it wrote version 2, so there they are classes of a user's.
_ADDED_IN_VERSION_3 = "ActionSmoothing AddNoise Delay LineariseRewards RandomTruncationTransform"
_ADDED_IN_VERSION_3 += " ReplaceNonFinite StickyAction TargetReturn TerminateTransform TrainingOnly"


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
        "own_types": _ADDED_IN_VERSION_3.split(),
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
    run = run | {"config": options, "simulators": None}
    return _with_each_entry(run, _stored_apart)


def _stored_apart(entry: Run) -> Json:
    with by_reference():
        return encode(decode(entry)) if entry.keys() == {"$tensor"} else entry


def _from_version_4(run: Run) -> Run:
    """A user's class could have the name of a built-in, and one switch stood for three options.

    ``refit_max_kl`` had a default.
    """
    if run["config"].get("refit_max_kl") == 0.05:
        run["config"]["refit_max_kl"] = None
    if networks := run["networks"]:
        is_old = networks.pop("first_rules")
        networks.update(follows_masks=not is_old, reads_stacked_images=not is_old)
        networks.update(exports_all_observations=is_old)
    own = run.pop("own_types", [])

    def renamed(entry: Run) -> Run:
        return entry | {"type": OWN + entry["type"]} if entry.get("type") in own else entry

    return _with_each_entry(run, renamed)


def _with_each_entry(run: Run, change: Callable[[Run], Json]) -> Run:
    """Change each JSON object in the run's chains, and let the record of earlier ones follow."""

    def changed(value: Json) -> Json:
        if type(value) is dict:  # A stored tensor is of a subclass.
            return change({name: changed(item) for name, item in value.items()})
        return [changed(item) for item in value] if isinstance(value, list) else value

    chains = {name: changed(run[name]) for name in ("chain", "env_chain", "edits")}
    digests = {chain_digest(run["chain"]): chain_digest(chains["chain"])}
    past = [[step, digests.get(digest, digest)] for step, digest in run["chains"]]
    return run | chains | {"chains": past}


UPGRADES = (_from_version_1, _from_version_2, _from_version_3, _from_version_4)
