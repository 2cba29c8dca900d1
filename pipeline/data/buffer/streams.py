"""Writing into storage so that each env's steps stay linked from one write to the next."""

from __future__ import annotations

import math

import numpy as np

from pipeline.data.buffer.fields import NEXT_FLAGS
from pipeline.data.buffer.storage import MISSING, START, Storage, differ
from pipeline.keys import VALID, Frame

__all__: list[str] = []

_EVIDENCE = 8  # Fewer matching rows could be chance, where there are few different observations.


class Streams:
    """Row ``i`` of each write is stream ``i``.

    Attributes:
        heads: For each stream, the number of its last step, or ``START`` if its episode has
            ended, or ``MISSING``.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.heads = np.zeros(0, np.int64)
        self._flags = [key for key in NEXT_FLAGS if key in storage.fields]

    def add(self, step: Frame, from_reset: bool) -> None:
        """Write one step, with no batch dimension, to stream 0."""
        heads = self.heads if len(self.heads) == 1 else self._resized(1)
        head = START
        if VALID not in step or step[VALID].item():
            head = self.storage.count
            self.storage.append_one(step, START if from_reset else heads.item(0))
            for key in self._flags:
                if step[key].item():
                    head = START
        heads[0], self.heads = head, heads

    def extend(
        self, steps: Frame, batch: tuple[int, ...], axis: int | None, from_reset: bool
    ) -> None:
        """Write steps in order of time, which is dimension ``axis``, and then of stream."""
        storage, total = self.storage, math.prod(batch)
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
        heads[:width] = START if from_reset else self._heads_for(steps, batch)
        heads[width + kept] = storage.count + np.arange(len(kept))
        heads[width:][ends] = START
        # If the write fails half-way, the old heads may already have been continued.
        self.heads = self.heads[:0]
        for chunk in storage.chunks(len(kept)):
            rows = np.unravel_index(kept[chunk], batch)
            storage.append({key: value[rows] for key, value in steps.items()}, heads[kept[chunk]])
        storage.count += skipped
        self.heads = np.where(heads[total:] < 0, heads[total:], heads[total:] + skipped)

    def looks_flattened(self, steps: Frame) -> bool:
        """Whether the first rows of a flat batch go on from one another, as steps in time do."""
        pairs = [(steps[root][:64], steps[key][:64]) for key, root in self.storage.shared.items()]
        if not pairs or len(pairs[0][0]) <= _EVIDENCE:
            return False
        moved = np.any([differ(root, after)[:-1] for root, after in pairs], 0)
        broken = np.any([differ(root[1:], after[:-1]) for root, after in pairs], 0)
        return np.sum(moved & ~broken) >= max(_EVIDENCE, 0.6 * np.sum(moved))

    def merge(self, other: Storage) -> np.ndarray:
        """Write the steps of other storage with their links, and return the slots they had."""
        storage = self.storage
        slots = np.arange(other.oldest, other.count) % other.capacity
        shift = storage.count - other.oldest
        for chunk in storage.chunks(len(slots)):
            previous = other.previous[slots[chunk]]
            before = np.where(previous < 0, previous, other.numbers(previous) + shift)
            storage.append(other.gather(slots[chunk]), before)
        return slots

    def _heads_for(self, steps: Frame, batch: tuple[int, ...]) -> np.ndarray:
        """Return the heads for a write with time first, without the ends that it casts doubt on.

        Nothing in a step shows that it is an episode's first. If another stream does not go on,
        this may be other data, such as a flattened rollout, where an earlier end says nothing.
        """
        heads, storage = self._resized(math.prod(batch[1:])), self.storage
        ended, running = heads == START, np.flatnonzero(heads >= storage.oldest)
        if ended.any():
            for chunk in storage.chunks(len(running)):
                rows = np.unravel_index(running[chunk], batch)
                if not storage.continues(steps, rows, heads[running[chunk]]).all():
                    return np.where(ended, MISSING, heads)
        return heads

    def _resized(self, width: int) -> np.ndarray:
        if width == len(self.heads):
            return self.heads
        # Another number of rows suggests other envs, of which an earlier end says nothing.
        heads, kept = np.full(width, MISSING, np.int64), self.heads[:width]
        heads[: len(kept)] = np.where(kept == START, MISSING, kept)
        return heads
