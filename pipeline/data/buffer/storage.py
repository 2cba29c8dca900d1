"""A ring of transitions that are linked into episodes, and hold each observation once.

Steps are numbered from 0 as they are stored, and step ``n`` lives in slot ``n % capacity``. An
observation under ``"next"`` is the root of the step that follows. A step that nothing follows,
such as an episode's last, keeps it in a row of a side table instead: its tail.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.arrays.jit import Kernel
from pipeline.data.buffer.allocation import allocate, chunks
from pipeline.data.buffer.fields import HELD_AS, UNMARKED, Fields
from pipeline.keys import (
    ACTION,
    FLAGS,
    MARKS,
    NEXT,
    REWARD,
    STEP_INDEX,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    Key,
    join,
    path,
)

__all__: list[str] = []

# In place of a step before: the episode begins here, or what came before is not known.
START, MISSING = -1, -2

_NOT_OBSERVATIONS = {ACTION, NEXT, REWARD, VALID, *FLAGS, *MARKS}
_UNPLACED = np.iinfo(np.int64).min


class Storage:
    """The arrays of a buffer. Callers check the data; frames here hold NumPy arrays.

    Attributes:
        count: How many steps have been stored, overwritten ones included.
        shared: For each observation's key under ``"next"``, its key at the root.
        columns: For every other key, an array with a row for each slot.
        tails: For each shared key, the side table.
        previous: For each slot, that of the step before, or ``START`` or ``MISSING``.
        following: For each slot, that of the step after, or ``~row`` of its tail.
    """

    def __init__(self, fields: Fields, capacity: int, directory: Path | None) -> None:
        self.capacity, self.directory = capacity, directory
        self._set_fields(fields)
        self.shared: dict[Key, Key] = {
            join(NEXT, key): key
            for key, field in fields.items()
            if path(key)[0] not in _NOT_OBSERVATIONS
            and field.nbytes
            and fields.get(join(NEXT, key)) == field
        }
        self.columns = {key: self._table(key, capacity) for key in fields if key not in self.shared}
        self.tails = {key: self._table(key, 0) for key in self.shared}
        self.previous = np.zeros(capacity, np.int64)
        self.following = np.zeros(capacity, np.int64)
        self.bfloat16_keys = [key for key, field in fields.items() if field.dtype == torch.bfloat16]
        self.count = 0
        # A stack of the unused tail rows, which fill its first _free_count places.
        self._free, self._free_count = np.zeros(0, np.int64), 0
        self._before_one = np.zeros(1, np.int64)

    def _set_fields(self, fields: Fields) -> None:
        self.fields, self.row_bytes = fields, sum(field.nbytes for field in fields.values())
        self._kinds = [(key, field.shape, HELD_AS[field.dtype]) for key, field in fields.items()]

    def __len__(self) -> int:
        return min(self.count, self.capacity)

    @property
    def oldest(self) -> int:
        """The number of the oldest step that is still held."""
        return max(self.count - self.capacity, 0)

    @property
    def nbytes(self) -> int:
        tables = (*self.columns.values(), *self.tails.values())
        return sum(a.nbytes for a in (*tables, self.previous, self.following, self._free))

    def numbers(self, slots: np.ndarray) -> np.ndarray:
        return self.oldest + (slots - self.oldest) % self.capacity

    def indices(self, slots: np.ndarray) -> np.ndarray:
        """Return each step's index in its episode."""
        column = self.columns.get(STEP_INDEX)
        return np.full(len(slots), UNKNOWN_INDEX) if column is None else column[:, 0][slots]

    def clear(self) -> None:
        self.count, self._free_count = 0, len(self._free)
        self._free = np.arange(self._free_count, dtype=np.int64)[::-1].copy()

    # Writing.

    def add_marks(self, fields: Fields) -> None:
        """Take on these fields, which are the present ones and marks that no step so far had."""
        new = {key: fields[key] for key in fields if key not in self.fields}
        for key, (shape, dtype) in new.items():
            self.columns[key] = allocate((self.capacity, *shape), HELD_AS[dtype], self.directory)
            self.columns[key][: len(self)] = UNMARKED[key].numpy()
        self._set_fields(fields)

    def exact_step(self, leaves: Frame) -> Frame | None:
        """Return one transition as arrays if it fits as it is, and otherwise ``None``."""
        if len(leaves) != len(self._kinds) or self.bfloat16_keys:
            return None
        step = {}
        try:
            for key, shape, dtype in self._kinds:
                value = step[key] = leaves[key].numpy()
                if value.shape != shape or value.dtype != dtype:
                    return None
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return None
        return step

    def append_one(self, step: Frame, before: int) -> None:
        """Do what ``append`` does for one step with no batch dimension, in far fewer calls."""
        count, capacity, following = self.count, self.capacity, self.following
        if before >= 0:
            if before < count - capacity:
                before = MISSING
            else:
                tail = ~following.item(before % capacity)
                for key, root in self.shared.items():
                    if self.tails[key][tail].tobytes() != step[root].tobytes():
                        before = MISSING
        if before < 0 and not self._free_count:
            self._reserve(1)
        self._before_one[0] = before
        self._place(self._before_one)
        slot = count % capacity
        for key, column in self.columns.items():
            column[slot] = step[key]
        tail = ~following.item(slot)
        for key, table in self.tails.items():
            table[tail] = step[key]

    def append(self, steps: Frame, before: np.ndarray) -> None:
        """Store at most ``capacity`` steps.

        Args:
            before: For each step ``START``, ``MISSING``, or the number of an earlier step that
                nothing follows yet. They are linked if that step's ``"next"`` is this one's root.
        """
        count, capacity = self.count, self.capacity
        before = np.where((before >= 0) & (before < self.oldest), MISSING, before)
        new = np.flatnonzero(before >= count)
        old = np.flatnonzero((before >= 0) & (before < count))
        earlier = before[new] - count
        for key, root in self.shared.items():
            before[new[differ(steps[root][new], steps[key][earlier])]] = MISSING
        before[old[~self.continues(steps, old, before[old])]] = MISSING
        self._reserve(int((before < 0).sum()))
        self._place(before)
        slots = np.arange(count, self.count) % capacity
        for key, column in self.columns.items():
            column[slots] = steps[key]
        following = self.following[slots]
        last = np.flatnonzero(following < 0)
        for key, table in self.tails.items():
            table[~following[last]] = steps[key][last]

    def link(self, earlier: int, later: int) -> None:
        """Join the steps in two slots. Nothing follows the first, whose "next" is the second."""
        self._free[self._free_count] = ~self.following[earlier]
        self._free_count += 1
        self.previous[later], self.following[earlier] = earlier, later

    def continues(self, steps: Frame, rows: Any, earlier: np.ndarray) -> np.ndarray:
        """Return whether these rows' roots equal ``"next"`` of held steps that nothing follows."""
        tails, same = ~self.following[earlier % self.capacity], np.ones(len(earlier), bool)
        for key, root in self.shared.items():
            same &= ~differ(steps[root][rows], self.tails[key][tails])
        return same

    def restore(self, count: int, previous: np.ndarray) -> int:
        """Set the links of empty storage. Tails go in slot order; return how many there are."""
        size = len(previous)
        linked = np.flatnonzero(previous >= 0)
        self.previous[:size], self.following[:size] = previous, _UNPLACED
        self.following[previous[linked]] = linked
        last = np.flatnonzero(self.following[:size] == _UNPLACED)
        self._reserve(len(last))
        self.following[last] = ~np.arange(len(last))
        self._free_count -= len(last)
        self.count = count
        return len(last)

    def _place(self, before: np.ndarray) -> None:
        self._free_count = _link.run(
            self.previous, self.following, self._free, self._free_count, self.count, before
        )
        self.count += len(before)

    def _reserve(self, needed: int) -> None:
        """Make room for so many more tails. There are never more than one for each slot."""
        held, free = len(self._free), self._free_count
        if needed <= free or held == self.capacity:
            return
        size = min(max(held + held // 2, held + needed - free), self.capacity)
        tails = {key: self._table(key, size) for key in self.tails}
        for key, table in tails.items():
            table[:held] = self.tails[key]
        stack = np.zeros(size, np.int64)
        stack[: size - held] = np.arange(held, size)[::-1]
        stack[size - held : size - held + free] = self._free[:free]
        self.tails, self._free, self._free_count = tails, stack, size - held + free

    def _table(self, key: Key, rows: int) -> np.ndarray:
        shape, dtype = self.fields[key]
        return allocate((rows, *shape), HELD_AS[dtype], self.directory)

    # Reading.

    def gather(self, slots: np.ndarray, keys: Iterable[Key] | None = None) -> Frame:
        """Return copies of the steps in these slots, as they are held."""
        columns, frame = self.columns, {}
        for key in self.fields if keys is None else keys:
            column = columns.get(key)
            frame[key] = self._following(key, slots) if column is None else column.take(slots, 0)
        return frame

    def values(self, slots: np.ndarray, keys: Iterable[Key] | None = None) -> Frame:
        """Return copies of the steps in these slots, as frame values of their own dtypes."""
        frame = self.gather(slots, keys)
        for key in self.bfloat16_keys:
            if key in frame:
                frame[key] = torch.from_numpy(frame[key]).view(torch.bfloat16)
        return frame

    def chunks(self, rows: int) -> Iterable[slice]:
        """Split so many steps into runs that ``append`` takes."""
        return chunks(rows, self.row_bytes, self.capacity)

    def _following(self, key: Key, slots: np.ndarray) -> np.ndarray:
        roots, tails = self.columns[self.shared[key]], self.tails[key]
        out = np.empty((len(slots), *roots.shape[1:]), roots.dtype)
        # Plain words, so that two compiled versions serve every dtype and shape.
        word = np.uint8 if roots.strides[0] % 4 else np.uint32
        _copy_following.run(
            np.frombuffer(roots, word),
            np.frombuffer(tails, word),
            self.following,
            slots,
            np.frombuffer(out, word),
        )
        return out


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return which rows differ in their bits, so that a NaN equals itself."""
    if not len(first):
        return np.zeros(0, bool)
    a, b = (np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in (first, second))
    return np.asarray((a != b).any(1))


@Kernel
def _link(
    previous: np.ndarray,
    following: np.ndarray,
    free: np.ndarray,
    free_count: int,
    count: int,
    before: np.ndarray,
) -> int:
    """Kernel: evict the oldest steps, link the new ones and give them tails."""
    capacity = previous.size
    for i in range(before.size):
        number, earlier = count + i, before[i]
        slot = number % capacity
        if number >= capacity:
            after = following[slot]
            if after >= 0:
                previous[after] = MISSING
            else:
                free[free_count] = ~after
                free_count += 1
        if earlier < 0:
            previous[slot] = earlier
        elif earlier <= number - capacity:
            previous[slot] = MISSING
        else:
            earlier %= capacity
            if following[earlier] != _UNPLACED:
                free[free_count] = ~following[earlier]
                free_count += 1
            previous[slot], following[earlier] = earlier, slot
        following[slot] = _UNPLACED
    for number in range(count, count + before.size):
        if following[number % capacity] == _UNPLACED:
            free_count -= 1
            following[number % capacity] = ~free[free_count]
    return free_count


@Kernel
def _copy_following(
    roots: np.ndarray, tails: np.ndarray, following: np.ndarray, slots: np.ndarray, out: np.ndarray
) -> None:
    """Kernel: copy each slot's next observation. Unsigned indices let the loops vectorise."""
    width = roots.size // following.size
    for i in range(slots.size):
        after, target = following[slots[i]], np.uint64(i * width)
        if after >= 0:
            source = np.uint64(after * width)
            for j in range(np.uint64(width)):
                out[target + j] = roots[source + j]
        else:
            source = np.uint64(~after * width)
            for j in range(np.uint64(width)):
                out[target + j] = tails[source + j]
