"""Recognising an env that was written for Gym before version 0.26."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

from pipeline.envs.backends.attributes import Simulator, unwrapped

THE_WAY_OVER = (
    "Change it to return (observation, info) from reset(seed=, options=) and (observation, reward, "
    "terminated, truncated, info) from step, or wrap it in shimmy.GymV21CompatibilityV0."
)


def refuse_step(results: Sized) -> NoReturn:
    old = ", as in the old Gym API" if len(results) == 4 else ""
    raise ValueError(f"The simulator's step returned {len(results)} values{old}. {THE_WAY_OVER}")


def checked_reset(env: Simulator, seed: object, options: dict[str, Any] | None) -> tuple[Any, Any]:
    try:
        result = env.reset(seed=seed, options=options and dict(options))
    except TypeError as error:
        if all(_takes(each.reset, "seed", "options") for each in (env, unwrapped(env))):
            raise
        raise TypeError(
            f"The simulator's reset takes no seed and options, as in the old Gym API. "
            f"{THE_WAY_OVER}"
        ) from error
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if not (is_pair and (result[1] is None or isinstance(result[1], Mapping))):
        raise ValueError(
            f"The simulator's reset returned no info, as in the old Gym API. {THE_WAY_OVER}"
        )
    return result[0], result[1]


def _takes(function: Callable[..., object], *names: str) -> bool:
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True
