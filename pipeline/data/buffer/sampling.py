"""Choosing among the stored steps that have enough of their episode around them."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from pipeline.arrays.jit import Kernel
from pipeline.data.buffer.storage import MISSING, Storage

__all__: list[str] = []

# Redraws before all slots are scanned. Usually few steps are unusable, and one is enough.
REDRAWS = 4
_LEAST_CANDIDATES = 64


def usable(storage: Storage, slots: np.ndarray, behind: int, ahead: int = 0) -> np.ndarray:
    """Return which steps have their history and ``ahead`` more steps of their episode.

    The history is the ``behind`` steps before, or as many as the episode had.
    """
    out = np.empty(len(slots), bool)
    _reaches.run(storage.previous, storage.following, slots, behind, ahead, out)
    return out


def usable_slots(storage: Storage, behind: int, ahead: int = 0) -> np.ndarray:
    """Return the slots of all usable steps, or raise if there is none."""
    slots = np.flatnonzero(usable(storage, np.arange(len(storage)), behind, ahead))
    if not len(slots):
        refuse_to_sample(storage, behind, ahead)
    return slots


def uniform(
    storage: Storage, generator: np.random.Generator, count: int, behind: int, ahead: int = 0
) -> np.ndarray:
    """Draw slots of usable steps, with replacement."""
    if not (behind or ahead):
        return _below(len(storage), generator, count)
    found = np.zeros(0, np.int64)
    for attempt in range(REDRAWS):
        slots = _below(len(storage), generator, max(2 * count, _LEAST_CANDIDATES) * 4**attempt)
        found = np.concatenate([found, slots[usable(storage, slots, behind, ahead)]])
        if len(found) >= count:
            return found[:count]
    slots = usable_slots(storage, behind, ahead)
    return slots[_below(len(slots), generator, count)]


def walk(links: np.ndarray, slots: np.ndarray, length: int) -> np.ndarray:
    """Return ``[length, n]`` slots along ``links``. A walk that ends early repeats its last."""
    out = np.empty((length, len(slots)), np.int64)
    _walk.run(links, slots, out)
    return out


def by_episode(storage: Storage) -> tuple[np.ndarray, np.ndarray]:
    """Return all slots, one episode after the other, and how many of its steps come before each."""
    slots, index = np.empty((2, len(storage)), np.int64)
    _follow.run(storage.following, np.flatnonzero(storage.previous[: len(slots)] < 0), slots, index)
    return slots, index


def refuse_to_sample(storage: Storage, behind: int, ahead: int) -> NoReturn:
    needs = []
    if ahead:
        needs.append(f"{ahead + 1} consecutive steps of one episode")
    if behind:
        needs.append(f"a step with the {behind} before it that the transform needs")
    raise ValueError(
        f"The buffer holds {len(storage)} steps, but nowhere {', beginning at '.join(needs)}. "
        'Write more steps, in order: consecutive steps in one batch need a dimension named "time". '
        "Pass from_reset=True with a write that begins at a reset."
    )


def _below(size: int, generator: np.random.Generator, count: int) -> np.ndarray:
    # Fewer calls than generator.integers, and the bias of 53 bits is far below notice.
    draws = generator.random(count)
    draws *= size
    return draws.astype(np.int64)


@Kernel
def _reaches(
    previous: np.ndarray,
    following: np.ndarray,
    slots: np.ndarray,
    behind: int,
    ahead: int,
    out: np.ndarray,
) -> None:
    """Kernel of ``usable``."""
    for i in range(slots.size):
        back = front = slots[i]
        for _ in range(behind):
            back = previous[back]
            if back < 0:
                break
        for _ in range(ahead):
            front = following[front]
            if front < 0:
                break
        out[i] = back != MISSING and front >= 0


@Kernel
def _walk(links: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """Kernel of ``walk``."""
    for i in range(slots.size):
        slot = slots[i]
        for step in range(out.shape[0]):
            out[step, i] = slot
            if links[slot] >= 0:
                slot = links[slot]


@Kernel
def _follow(links: np.ndarray, firsts: np.ndarray, slots: np.ndarray, index: np.ndarray) -> None:
    """Kernel of ``by_episode``."""
    count = 0
    for slot in firsts:
        start = count
        while slot >= 0:
            slots[count], index[count] = slot, count - start
            count += 1
            slot = links[slot]
