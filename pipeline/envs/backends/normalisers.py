"""The statistics of Gymnasium's ``NormalizeObservation`` and ``NormalizeReward`` wrappers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from pipeline.envs.backends.attributes import Simulator

_NAMES = ("obs_rms", "return_rms")
_FIELDS = ("mean", "var", "count")


class WrapperStatistics(NamedTuple):
    """The mean, variance and count of each wrapper around an env, and those of its rows."""

    own: Sequence[tuple[Any, ...]] = ()
    rows: Sequence[WrapperStatistics] = ()

    @classmethod
    def of(cls, own: Sequence[Any], rows: Sequence[WrapperStatistics]) -> WrapperStatistics:
        """Without any wrapper, the result equals ``WrapperStatistics()``."""
        return cls(tuple(own), tuple(rows) if any(map(any, rows)) else ())

    def row(self, index: int) -> WrapperStatistics:
        """A batch with more rows than were saved starts again from the first."""
        return self.rows[index % len(self.rows)] if self.rows else WrapperStatistics()


def layers_around(env: Simulator) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the simulator."""
    while isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
        yield env
        env = env.env
    yield env


def read_statistics(env: Simulator) -> WrapperStatistics:
    def values(moments: list[RunningMeanStd]) -> list[tuple[Any, ...]]:
        return [tuple(copy.copy(getattr(each, name)) for name in _FIELDS) for each in moments]

    rows = [WrapperStatistics.of(values(row), ()) for row in _of_rows(env)[0]]
    return WrapperStatistics.of(values(_of_layers(env)), rows)


def write_statistics(env: Simulator, statistics: WrapperStatistics) -> None:
    rows, write_back = _of_rows(env)
    pairs = [(_of_layers(env), statistics.own)]
    pairs += [(row, statistics.row(index).own) for index, row in enumerate(rows)]
    for moments, saved in pairs:
        if len(moments) != len(saved):
            raise ValueError(
                f"The statistics are those of {len(saved)} of Gymnasium's normalising wrappers, "
                f"but {env} has {len(moments)} there. Build it with the wrappers that it had."
            )
    for moments, saved in pairs:
        for each, values in zip(moments, saved):
            vars(each).update(zip(_FIELDS, map(copy.copy, values)))
    write_back()


def set_learning(env: Simulator, learning: bool) -> None:
    """Stop the wrappers from learning, or let them go on.

    Their own switch will not do: of an ``AsyncVectorEnv``'s, only the outermost can be reached.
    """
    rows, write_back = _of_rows(env)
    for moments in itertools.chain(_of_layers(env), *rows):
        if learning:
            vars(moments).pop("update", None)
        else:
            vars(moments)["update"] = len  # It changes nothing, and any process can unpickle it.
    write_back()


def _of_layers(env: Simulator) -> list[RunningMeanStd]:
    found = (getattr(x, "__dict__", {}).get(name) for x in layers_around(env) for name in _NAMES)
    return [each for each in found if isinstance(each, RunningMeanStd)]


def _of_rows(env: Simulator) -> tuple[list[list[RunningMeanStd]], Callable[[], None]]:
    """Return the moments inside a vector env by row, and what makes changes to them count."""
    *_, inner = layers_around(env)
    if isinstance(inner, SyncVectorEnv):
        return [_of_layers(each) for each in inner.envs], lambda: None
    copies = {}
    if isinstance(inner, AsyncVectorEnv) and not inner.closed:
        for name in _NAMES:
            if not all(inner.call("has_wrapper_attr", name)):
                continue
            found = inner.call("get_wrapper_attr", name)
            if all(isinstance(each, RunningMeanStd) for each in found):
                copies[name] = found

    def write_back() -> None:
        for name, moments in copies.items():
            inner.set_attr(name, moments)

    return [list(row) for row in zip(*copies.values())], write_back
