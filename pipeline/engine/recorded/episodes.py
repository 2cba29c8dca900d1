"""Where episodes begin and end in recorded steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from pipeline.arrays.values import Array, Indices, as_numpy
from pipeline.keys import (
    FLAGS,
    NEXT,
    STEP_INDEX,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    Key,
    is_under,
    join,
)

_COMPARED_AT_ONCE = 2**22


class Episodes:
    """The runs of consecutive steps in data whose batch dimension ``axis`` is time.

    A filler step goes on from the episode before it, and leads into the next.

    Args:
        observations: The keys that have to go on from one step to the next.

    Attributes:
        starts: True for the first step of each run. As in all flags here, time comes last.
        ends: True for the steps that are done.
        jumps: By key, the steps inside a run whose root is not the "next" before it.
    """

    def __init__(
        self, data: Frame, batch: tuple[int, ...], axis: int, observations: Sequence[Key]
    ) -> None:
        self._batch, self._axis = batch, axis
        self.ends = np.moveaxis(ends_in(data, batch), axis, -1)
        self.valid = np.moveaxis(_column(data, VALID, True, batch), axis, -1)
        self.index = np.moveaxis(_column(data, STEP_INDEX, UNKNOWN_INDEX, batch), axis, -1)
        keys = observations if has_next(data) else ()
        jumps = {key: self._jumps(data[key], data[join(NEXT, key)]) for key in keys}

        after_end = self.ends[..., :-1]
        breaks = ~can_follow(self.index[..., :-1], self.index[..., 1:])
        if has_next(data) and VALID in data:  # A filler's root is new only if its world was reset.
            is_reset = np.any([each[..., 1:] for each in jumps.values()], 0)
            after_end = after_end & (self.valid[..., 1:] | is_reset)
            breaks &= self.valid[..., :-1] | is_reset
        self.starts = np.ones(self.ends.shape, bool)
        self.starts[..., 1:] = after_end | breaks
        self.jumps = {key: each & ~self.starts for key, each in jumps.items()}

    def _jumps(self, roots: Array, following: Array) -> np.ndarray:
        axis, jumps = self._axis, np.zeros(self._batch, bool)
        length = max(_COMPARED_AT_ONCE * self._batch[axis] // max(np.prod(roots.shape), 1), 1)
        for start in range(1, self._batch[axis], int(length)):
            stop = min(start + int(length), self._batch[axis])
            now, before = ((slice(None),) * axis + (slice(start - k, stop - k),) for k in (0, 1))
            new, old = roots[now], following[before]
            differs = (old != new) & ((old == old) | (new == new))
            jumps[now] = as_numpy(differs.reshape(*jumps[now].shape, -1).any(-1))
        return np.moveaxis(jumps, axis, -1)

    def check_in_order(self) -> None:
        for key, jumps in self.jumps.items():
            if jumps.any():
                t = jumps.nonzero()[-1].min()
                raise ValueError(
                    f'Along "time", {key!r} at step {t} differs from "next" of step {t - 1}, '
                    "although no episode ends there. A chain with history needs consecutive "
                    'steps: keep them in order, and mark a cut with "done" and "truncated".'
                )

    def turns(self) -> Iterator[Indices]:
        """Yield the places of the first steps of all runs, then of the second, and so on.

        The longest runs come first, so those that go on are always the first of the turn before.
        """
        lengths = np.diff(np.flatnonzero(self.starts), append=self.starts.size)
        order = np.argsort(-lengths, kind="stable")
        *rows, times = (each[order] for each in self.starts.nonzero())
        counts = np.searchsorted(-lengths[order], -np.arange(lengths.max()))
        for t, count in enumerate(counts.tolist()):
            yield self._place([each[:count] for each in rows], times[:count] + t)

    def _place(self, rows: Sequence[np.ndarray], times: np.ndarray) -> Indices:
        return (*rows[: self._axis], times, *rows[self._axis :])

    # Looking along an episode.

    @cached_property
    def _reach(self) -> tuple[np.ndarray, np.ndarray]:
        """For each step, the times of the first and the last that there are of its episode."""
        first = self.starts | ~self.valid | np.roll(self.ends | ~self.valid, 1, -1)
        times = np.arange(first.shape[-1])
        lasts = np.where(np.roll(first, -1, -1), times, len(times))[..., ::-1]
        firsts = np.maximum.accumulate(np.where(first, times, 0), -1)
        return firsts, np.minimum.accumulate(lasts, -1)[..., ::-1]

    def _times(self, lag: int) -> np.ndarray:
        return np.arange(self._batch[self._axis]) + lag

    def shifted(self, x: Array, lag: int) -> Array:
        """Return for each step the value ``lag`` steps later, or the nearest in its episode."""
        rows: Indices = np.indices(self.starts.shape, sparse=True)[:-1]
        place = self._place(rows, self._times(lag).clip(*self._reach))
        return x[tuple(np.moveaxis(each, -1, self._axis) for each in place)]

    def have(self, lag: int) -> np.ndarray:
        """Return the steps that are real, and have one ``lag`` steps later in their episode."""
        times, (firsts, lasts) = self._times(lag), self._reach
        return np.moveaxis(self.valid & (firsts <= times) & (times <= lasts), -1, self._axis)


def has_next(keys: Iterable[Key]) -> bool:
    return any(is_under(key, NEXT) for key in keys)


def ends_in(data: Frame, batch: tuple[int, ...]) -> np.ndarray:
    """Return the steps that are done, by the flags under "next" or, without that, at the root."""
    side = (NEXT,) if has_next(data) else ()
    return np.any([_column(data, join(side, flag), False, batch) for flag in FLAGS], 0)


def _column(data: Frame, key: Key, default: int, batch: tuple[int, ...]) -> np.ndarray:
    return as_numpy(data[key]).reshape(batch) if key in data else np.full(batch, default)


def can_follow(earlier: Array, index: Array) -> Array:
    """Whether a step of this index can come after one of the earlier. Either may be unknown."""
    return (index < 0) | ((index > 0) & ((earlier == index - 1) | (earlier < 0)))
