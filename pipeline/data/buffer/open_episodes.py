"""Finding the episode that a step continues, wherever in a buffer that was left off."""

from __future__ import annotations

import zlib

import numpy as np

from pipeline.data.buffer.fields import NEXT_FLAGS
from pipeline.data.buffer.storage import MISSING, Storage
from pipeline.keys import STEP_INDEX

__all__: list[str] = []


class OpenEpisodes:
    """The steps that nothing follows and that end no episode, by their index and their "next".

    Steps are listed only when one is looked for, so a single writer pays nothing for this.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._numbers: dict[tuple[int, int], list[int]] = {}
        self._listed = self._begun = 0  # Steps from _begun up to _listed have been looked at.

    def link_since(self, count: int) -> None:
        """Link the steps from this number on that lack the step before."""
        storage = self._storage
        numbers = np.arange(max(count, storage.oldest), storage.count)
        slots = numbers % storage.capacity
        lacking = (storage.previous[slots] == MISSING) & (storage.indices(slots) > 0)
        if not lacking.any():
            return
        if self._begun + storage.capacity < storage.oldest:  # Most entries are overwritten by now.
            self._numbers, self._listed = {}, storage.oldest
            self._begun = self._listed
        ends = self._unlisted_ends()
        for number in numbers[lacking].tolist():
            while ends and ends[-1] < number:
                self._list(ends.pop())
            self._link(number)
        for number in reversed(ends):
            self._list(number)

    def _unlisted_ends(self) -> list[int]:
        """Return their numbers, newest first."""
        storage = self._storage
        numbers = np.arange(max(self._listed, storage.oldest), storage.count)
        slots, self._listed = numbers % storage.capacity, storage.count
        is_open = (storage.following[slots] < 0) & (storage.indices(slots) >= 0)
        for key in storage.fields.keys() & NEXT_FLAGS:
            is_open &= ~storage.columns[key][slots].reshape(-1)
        return numbers[is_open][::-1].tolist()

    def _list(self, number: int) -> None:
        entry = self._index(number) + 1, zlib.crc32(self._last_observations(number))
        self._numbers.setdefault(entry, []).append(number)

    def _link(self, number: int) -> None:
        storage, slot = self._storage, number % self._storage.capacity
        seen = b"".join(storage.columns[root][slot].tobytes() for root in storage.shared.values())
        entry = self._index(number), zlib.crc32(seen)
        listed = self._numbers.pop(entry, [])
        found: list[int] = []
        while listed and len(found) < 2:
            if self._is_open(earlier := listed.pop()):
                found.insert(0, earlier)
        # Of two episodes that stand alike, the wrong one would lend the step a false history.
        if len(found) == 1 and self._last_observations(found[0]) == seen:
            storage.link(found[0] % storage.capacity, slot)
        elif found:
            listed += found
            self._numbers[entry] = listed

    def _is_open(self, number: int) -> bool:
        storage = self._storage
        return number >= storage.oldest and storage.following.item(number % storage.capacity) < 0

    def _index(self, number: int) -> int:
        return int(self._storage.columns[STEP_INDEX].item(number % self._storage.capacity))

    def _last_observations(self, number: int) -> bytes:
        storage = self._storage
        tail = ~storage.following.item(number % storage.capacity)
        return b"".join(storage.tails[key][tail].tobytes() for key in storage.shared)
