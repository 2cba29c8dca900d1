"""Last observations in ``SAME_STEP`` mode, which Gymnasium passes on without copying them.

A simulator that writes each observation into one array has overwritten the last one by then.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

from pipeline.envs.backends.adapters.protocol import Value

_TRIAL_STEPS = 100


def final_observations(info: Mapping[str, Any] | None) -> object:
    return info.get("final_obs", info.get("final_observation")) if info else None


class _CopyingEnds(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Value) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = _copied(observation), _copied(info)
        return observation, reward, terminated, truncated, info


@contextlib.contextmanager
def copying_ends(env: SyncVectorEnv) -> Iterator[None]:
    """Let its rows give copies in the last steps of their episodes."""
    rows = env.envs
    try:
        env.envs = [_CopyingEnds(row) for row in rows]
        yield
    finally:
        env.envs = rows


def reset_overwrites(make_env: Callable[[], gym.Env[Any, Any]], with_info: bool) -> bool:
    """Try on a new env whether its reset changes what the step before it has returned."""
    with contextlib.closing(make_env()) as env:
        first = _copied(env.reset()[0])
        for _ in range(_TRIAL_STEPS):
            observation, _, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated or all(_changes(first, observation)):
                break
        last = (observation, info if with_info else {})
        kept = _copied(last)
        env.reset()
        return any(_changes(kept, last))


def share_memory(one: Value, other: object) -> bool:
    return any(np.shares_memory(a, b) for a in _arrays(one) for b in _arrays(other))


def _changes(old: Value, new: Value) -> list[bool]:
    return [a.tobytes() != b.tobytes() for a, b in zip(_arrays(old), _arrays(new))]


def _arrays(value: Value) -> list[np.ndarray]:
    if isinstance(value, (int, float, np.generic)):
        return [np.array(value)]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    is_branch = isinstance(value, (tuple, list, np.ndarray))
    return [array for part in value for array in _arrays(part)] if is_branch else []


def _copied(value: Value) -> Any:
    if isinstance(value, dict):
        return {name: _copied(part) for name, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value
