"""Making each Gymnasium id mean in a worker what it means in the parent."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


def dump_registry() -> dict[str, bytes]:
    registry = {}
    for name, spec in gym.registry.items():
        with contextlib.suppress(Exception):  # It matters only if a worker asks for this id.
            registry[name] = cloudpickle.dumps(spec)
    return registry


def load_registry(registry: dict[str, bytes]) -> dict[str, EnvSpec]:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # When a plugin is imported.
    specs = {}
    for name, data in registry.items():
        with contextlib.suppress(Exception):  # Gymnasium names the id if it turns out needed.
            specs[name] = pickle.loads(data)
    gym.registry.update(specs)
    return specs


def as_registered(make: Callable[[], Any], specs: dict[str, EnvSpec]) -> Callable[[], Any]:
    """Return ``make``, run with the parent's registry.

    A module that registers ids does so again when a worker first imports it, and so undoes the
    parent's later changes. An env whose making imported such a module is made again.
    """

    def make_as_registered() -> Any:
        gym.registry.update(specs)
        modules = len(sys.modules)
        env = make()
        if len(sys.modules) == modules or all(
            _same(gym.registry.get(n), s) for n, s in specs.items()
        ):
            return env
        env.close()
        gym.registry.update(specs)
        return make()

    return make_as_registered


def _same(ours: EnvSpec | None, theirs: EnvSpec) -> bool:
    return ours is theirs or repr(ours) == repr(theirs)
