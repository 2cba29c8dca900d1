"""Writing into storage so that each env's steps stay linked from one write to the next."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pipeline.data.buffer.fields import NEXT_FLAGS, UNMARKED
from pipeline.data.buffer.open_episodes import OpenEpisodes
from pipeline.data.buffer.storage import MISSING, START, Storage, differ
from pipeline.engine.recorded.episodes import can_follow
from pipeline.keys import STEP_INDEX, UNKNOWN_INDEX, VALID, Frame

__all__: list[str] = []

_EVIDENCE = 8  # Fewer matching rows could be chance, where there are few different observations.


class Streams:
    """Row ``i`` of each write is stream ``i``.

    A step with an index that does not continue its stream is looked up among all open episodes.

    Attributes:
        heads: For each stream, the number of its last step, or ``START`` if its episode has
            ended, or ``MISSING``.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.heads = np.zeros(0, np.int64)
        self._flags = [key for key in NEXT_FLAGS if key in storage.fields]
        self._open = OpenEpisodes(storage)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_open": OpenEpisodes(state["storage"]), **state})

    def add(self, step: Frame, from_reset: bool) -> None:
        """Write one step, with no batch dimension, to stream 0."""
        storage, heads = self.storage, self.heads if len(self.heads) == 1 else self._resized(1)
        head = START
        if VALID not in step or step[VALID].item():
            head, before = storage.count, heads.item(0)
            index = step[STEP_INDEX].item() if STEP_INDEX in step else UNKNOWN_INDEX
            if index <= 0:
                before = START if from_reset or index == 0 else before
            elif before < 0 or not can_follow(
                storage.columns[STEP_INDEX].item(before % storage.capacity), index
            ):
                before = MISSING
            storage.append_one(step, before)
            if index > 0 and storage.previous.item(head % storage.capacity) == MISSING:
                self._open.link_since(head)
            for key in self._flags:
                if step[key].item():
                    head = START
        heads[0], self.heads = head, heads

    def extend(
        self,
        steps: Frame,
        batch: tuple[int, ...],
        axis: int | None,
        from_reset: bool,
        is_flattened: bool,
    ) -> None:
        """Write steps in order of time, which is dimension ``axis``, and then of stream.

        Args:
            is_flattened: Each row without an index may continue the row before it, and no stream.
        """
        storage, total, count = self.storage, math.prod(batch), self.storage.count
        if axis is None:
            steps, batch = {key: value[None] for key, value in steps.items()}, (1, *batch)
        else:
            steps = {key: np.moveaxis(value, axis, 0) for key, value in steps.items()}
            batch = (batch[axis], *batch[:axis], *batch[axis + 1 :])
        width = total // batch[0]
        valid = steps[VALID].reshape(total) if VALID in steps else np.ones(total, bool)
        # A filler is not stored, but the step after it begins an episode.
        ends = ~valid
        for key in self._flags:
            ends |= steps[key].reshape(total)
        # Whole laps of the ring that this write would itself overwrite are only counted.
        real = np.flatnonzero(valid)
        skipped = max(len(real) // storage.capacity - 1, 0) * storage.capacity
        kept = real[skipped:]

        # The head of each row's stream, before the write and after each of its steps.
        heads = np.full(width + total, MISSING, np.int64)
        if STEP_INDEX not in steps or (steps[STEP_INDEX][0] < 0).any():
            heads[:width] = START if from_reset else self._heads_for(steps, batch)
        heads[width + kept] = storage.count + np.arange(len(kept))
        heads[width:][ends] = START
        before = heads[:total].copy()
        if is_flattened:
            before[1:] = np.where(ends[:-1], MISSING, heads[width:-1])
            before[0] = START if from_reset else MISSING
        if STEP_INDEX in steps:
            before = self._by_index(steps, batch, valid, before, heads[width:])
        # If the write fails half-way, the old heads may already have been continued.
        self.heads = self.heads[:0]
        for chunk in storage.chunks(len(kept)):
            rows = np.unravel_index(kept[chunk], batch)
            storage.append({key: value[rows] for key, value in steps.items()}, before[kept[chunk]])
        storage.count += skipped
        self.heads = np.where(heads[total:] < 0, heads[total:], heads[total:] + skipped)
        if STEP_INDEX in steps or is_flattened:
            self._link_since(count)

    def _by_index(
        self,
        steps: Frame,
        batch: tuple[int, ...],
        valid: np.ndarray,
        before: np.ndarray,
        numbers: np.ndarray,
    ) -> np.ndarray:
        """Return ``before`` with, for each step that has an index, the one that it may continue.

        Args:
            numbers: Those that the steps will get. They are negative where nothing can follow.
        """
        index, width = steps[STEP_INDEX].reshape(-1), math.prod(batch[1:])
        earlier = np.full(len(index), MISSING)
        heads = self._resized(width)
        goes_on = self._goes_on(steps, batch, heads, valid[:width] & (index[:width] > 0))
        if goes_on:
            earlier[:width] = heads
        # Without time, a write that is no step of the same envs may be a flattened rollout.
        lag = width if goes_on or batch[0] > 1 else 1
        follows = can_follow(index[:-lag], index[lag:])
        earlier[lag:] = np.where(follows, numbers[:-lag], MISSING)
        earlier[earlier < 0] = MISSING
        return np.where(index > 0, earlier, np.where(index == 0, START, before))

    def _goes_on(
        self, steps: Frame, batch: tuple[int, ...], heads: np.ndarray, running: np.ndarray
    ) -> bool:
        """Whether these streams all continue. If one does not, the rest may only seem to."""
        storage = self.storage
        if (heads[running] < 0).any():
            return False
        held = np.flatnonzero(running & (heads >= storage.oldest))
        for chunk in storage.chunks(len(held)):
            rows, earlier = np.unravel_index(held[chunk], batch), heads[held[chunk]]
            same = storage.continues(steps, rows, earlier)
            if STEP_INDEX in steps:
                index = steps[STEP_INDEX][rows][:, 0]
                same &= can_follow(storage.indices(earlier % storage.capacity), index)
            if not same.all():
                return False
        return True

    def _link_since(self, count: int) -> None:
        storage, heads = self.storage, self.heads
        self._open.link_since(count)
        is_followed = storage.following[heads % storage.capacity] >= 0
        heads[(heads >= storage.oldest) & is_followed] = MISSING

    def looks_flattened(self, steps: Frame) -> bool:
        """Whether the first rows of a flat batch go on from one another, as steps in time do."""
        pairs = [(steps[root][:64], steps[key][:64]) for key, root in self.storage.shared.items()]
        rows = len(next(iter(steps.values())))
        if not pairs or rows <= _EVIDENCE:
            return False
        running = self.heads >= 0
        is_as_wide = rows == len(running) and running.any()
        if is_as_wide and self._goes_on(steps, (rows,), self.heads, running):
            return False
        moved = np.any([differ(root, after)[:-1] for root, after in pairs], 0)
        broken = np.any([differ(root[1:], after[:-1]) for root, after in pairs], 0)
        return bool(np.sum(moved & ~broken) >= max(_EVIDENCE, 0.6 * np.sum(moved)))

    def merge(self, other: Storage) -> np.ndarray:
        """Write the steps of other storage with their links, and return the slots they had."""
        storage = self.storage
        slots = np.arange(other.oldest, other.count) % other.capacity
        count, shift = storage.count, storage.count - other.oldest
        lacking = {key: UNMARKED[key].numpy() for key in storage.fields if key not in other.fields}
        for chunk in storage.chunks(len(slots)):
            previous = other.previous[slots[chunk]]
            before = np.where(previous < 0, previous, other.numbers(previous) + shift)
            storage.append(other.gather(slots[chunk]) | lacking, before)
        self._link_since(count)
        return slots

    def _heads_for(self, steps: Frame, batch: tuple[int, ...]) -> np.ndarray:
        """Return the heads for a write with time first, without the ends that it casts doubt on.

        Nothing in a step shows that it is an episode's first. If another stream does not go on,
        this may be other data, such as a flattened rollout, where an earlier end says nothing.
        """
        heads = self._resized(math.prod(batch[1:]))
        ended = heads == START
        if ended.any() and not self._goes_on(steps, batch, heads, heads >= 0):
            return np.where(ended, MISSING, heads)
        return heads

    def _resized(self, width: int) -> np.ndarray:
        if width == len(self.heads):
            return self.heads
        # Another number of rows suggests other envs, of which an earlier end says nothing.
        heads, kept = np.full(width, MISSING, np.int64), self.heads[:width]
        heads[: len(kept)] = np.where(kept == START, MISSING, kept)
        return heads
