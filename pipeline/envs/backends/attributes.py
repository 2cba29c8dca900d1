"""Looking at a simulator through its wrappers, and getting, setting and calling its attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

Simulator = Any  # A user's object, of which nothing is known but the calls that it is said to have.


SKIPPED = ...  # As an argument of ``reach``, it leaves that simulator alone.


class ByRow(list[object]):
    """An argument of ``reach`` for each simulator of a batch."""


def unwrapped(simulator: Simulator) -> Simulator:
    return getattr(simulator, "unwrapped", simulator)


def reach(env: Simulator, verb: str, name: str, argument: Any) -> object:
    """Look for ("has"), call, get or set an attribute, on the outermost wrapper that has it."""
    if argument is SKIPPED:
        return None
    holder = env
    while not hasattr(holder, name):
        if not isinstance(holder, (gym.Wrapper, gym.vector.VectorWrapper)):
            raise AttributeError(f"The simulator {env} has no attribute {name!r}.")
        holder = holder.env
    if verb == "has":
        return True
    if verb == "set":
        # A wrapper shows some attributes of its env as properties that cannot be set.
        while isinstance(holder, gym.Wrapper) and _is_read_only(holder, name):
            holder = holder.env
        setattr(holder, name, argument)
        return None
    value = getattr(holder, name)
    if verb == "get":
        return value
    if not callable(value):
        raise TypeError(f"The simulator's {name!r} is {value!r}, not a method. Use get_attr.")
    args, kwargs = argument
    return value(*args, **kwargs)


def _is_read_only(holder: object, name: str) -> bool:
    attribute = getattr(type(holder), name, None)
    return isinstance(attribute, property) and attribute.fset is None


def one_each(verb: str, argument: object, count: int) -> Sequence[object]:
    """Return the argument of ``reach`` for each simulator of a batch."""
    if isinstance(argument, ByRow):
        return argument
    if verb != "set" or not isinstance(argument, (list, tuple)):
        return [argument] * count
    if len(argument) != count:
        raise ValueError(
            f"A list or tuple gives one value for each of the {count} envs, but has "
            f"{len(argument)}. To give all of them the same list, repeat it."
        )
    return argument


def is_from(package: str, simulator: object) -> bool:
    """Whether its class, or a base of that, is from this package, which need not be installed."""
    return any(base.__module__.partition(".")[0] == package for base in type(simulator).__mro__)
