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


def pettingzoo_spec(name: str) -> Any:
    """Return the entry of PettingZoo's registry, which workers then need not have, or ``None``."""
    if name in gym.registry or importlib.util.find_spec("pettingzoo") is None:
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    if name in getattr(pettingzoo, "parallel_registry", ()):
        return pettingzoo.parallel_registry[name]
    if name in getattr(pettingzoo, "aec_registry", ()):
        raise ValueError(
            f"In {name} the agents take turns. Convert it with turn_based_aec_to_parallel of "
            "pettingzoo.utils.conversions, in an env factory that returns a PettingZooEnv."
        )
    unversioned = name.rpartition("-v")[0] or name
    for other in getattr(pettingzoo, "parallel_registry", ()):
        if other.rpartition("-v")[0] == unversioned:
            raise ValueError(f"Unknown env id {name!r}. PettingZoo has {other!r}.")
    return None


def pettingzoo_world(spec: Any, kwargs: Mapping[str, Any]) -> EnvBase:
    own = {name: value for name, value in kwargs.items() if name not in _FOR_THE_WORLD}
    others = {name: value for name, value in kwargs.items() if name in _FOR_THE_WORLD}
    pettingzoo = import_extra("pettingzoo", "pettingzoo", f"The env {spec.id}")
    try:
        return PettingZooWorld(pettingzoo.make("parallel", spec, **own), **others)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise ImportError(str(error)) from error
