"""The ids of envs with agents: "vmas/SCENARIO", and those in PettingZoo's registry."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from pipeline.envs import EnvBase
from pipeline.envs.backends.pettingzoo import PettingZooWorld
from pipeline.errors import import_extra

_VMAS = "vmas/"
_FOR_THE_WORLD = ("state", "agent_id", "team_reward", "info_keys", "observation_keys")


def vmas_scenario(name: str) -> str | None:
    is_vmas = name.startswith(_VMAS) and name not in gym.registry
    return name.removeprefix(_VMAS) if is_vmas else None


def pettingzoo_spec(name: str) -> tuple[str, Any] | None:
    """Return the env's kind and its entry in PettingZoo's registry, which workers need not have."""
    if name in gym.registry or importlib.util.find_spec("pettingzoo") is None:
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    known = {
        id: (kind, spec)
        for kind in ("aec", "parallel")  # An id of both kinds is taken as the second.
        for id, spec in getattr(pettingzoo, f"{kind}_registry", {}).items()
    }
    if name in known:
        return known[name]
    unversioned = name.rpartition("-v")[0] or name
    for other in known:
        if other.rpartition("-v")[0] == unversioned:
            raise ValueError(f"Unknown env id {name!r}. PettingZoo has {other!r}.")
    return None


def pettingzoo_world(entry: tuple[str, Any], kwargs: Mapping[str, Any]) -> EnvBase:
    kind, spec = entry
    own = {name: value for name, value in kwargs.items() if name not in _FOR_THE_WORLD}
    others = {name: value for name, value in kwargs.items() if name in _FOR_THE_WORLD}
    pettingzoo = import_extra("pettingzoo", "pettingzoo", f"The env {spec.id}")
    try:
        return PettingZooWorld(pettingzoo.make(kind, spec, **own), **others)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise ImportError(str(error)) from error
