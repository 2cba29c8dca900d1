"""Making the bare envs of a run from an id."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from pipeline import envs
from pipeline.envs.backends.gym import GymCore, is_atari
from pipeline.envs.base import core_of


def make_env(env_id: str, env_kwargs: Mapping[str, Any]) -> envs.EnvBase:
    """Return one env without a chain. For Atari, that is what lies under the preset's chains."""
    if "num_envs" in env_kwargs:
        raise ValueError("env_kwargs are for one env, so they cannot have num_envs. Use envs.")
    try:
        if not is_atari(env_id):
            return envs.GymEnv(env_id, **env_kwargs)
        env: envs.EnvBase = envs.atari(env_id, **env_kwargs)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise ValueError(
            f"Unknown env id {env_id!r}. {error} If a module of your own registers it, give the "
            "id as 'module:Name-v0'."
        ) from None
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        raise ValueError(f"Cannot make the env {env_id!r}. {error}") from error
    while isinstance(env, envs.TransformedEnv):
        env = env.base_env
    return env


def spaces_of(env: envs.EnvBase) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """Return the observation space, with only the entries that are kept, and the action space."""
    core = core_of(env)
    assert isinstance(core, GymCore)
    return core.backend.spaces


def make_batch(env_id: str, env_kwargs: Mapping[str, Any], n: int, workers: int) -> envs.EnvBase:
    make = functools.partial(make_env, env_id, env_kwargs)
    return envs.ParallelEnv(n, make, workers=workers) if workers else envs.SerialEnv(n, make)


def without_module(env_id: str) -> str:
    """Drop the ``module:`` that Gymnasium would import, which no file may make us do."""
    return env_id.rpartition(":")[2]
