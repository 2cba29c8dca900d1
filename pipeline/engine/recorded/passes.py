"""One pass over recorded data: with each frame once, or as whole episodes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from pipeline.arrays.values import as_numpy, as_tensor, cat_frames, copy, take
from pipeline.engine.recorded.batches import ROW, Batches, Part, bytes_in
from pipeline.engine.recorded.episodes import Episodes, ends_in, has_next
from pipeline.keys import NEXT, STEP_INDEX, UNKNOWN_INDEX, Frame, Key, join

_EPISODE = "_episode"
T = TypeVar("T")


class _Pieces:
    """A part, cut wherever a step does not follow from the one before it.

    Attributes:
        heads, tails: For each piece, the places of its first and its last step in ``steps``.
        index: For each piece, the index of its first step.
    """

    def __init__(self, part: Part, observations: Sequence[Key]) -> None:
        assert part.axis is not None
        self.episodes = episodes = Episodes(part.steps, part.batch, part.axis, observations)
        self.steps, self._observations = part.flat(), observations
        after_end = np.roll(episodes.ends | ~episodes.valid, 1, -1)
        after_end[..., 0] = False
        starts = np.any([episodes.starts, after_end, *episodes.jumps.values()], 0)
        valid = episodes.valid
        self.heads = np.flatnonzero(starts[valid])
        self.tails = np.append(self.heads, valid.sum())[1:] - 1
        self._indices, self._rows = episodes.index[valid], np.flatnonzero(valid) // valid.shape[-1]
        self.index = self._indices[self.heads]
        self._may_continue = np.where(self.index < 0, ~after_end[valid][self.heads], self.index > 0)
        self._may_go_on = ~episodes.ends[valid][self.tails] & has_next(self.steps)

    def open_heads(self) -> Iterator[tuple[int, Hashable]]:
        """Yield each piece that may continue another, with the joint that the two would share."""
        for piece in np.flatnonzero(self._may_continue).tolist():
            yield piece, self._joint(self.heads[piece], is_next=False)

    def open_tails(self) -> Iterator[tuple[int, Hashable]]:
        """Yield likewise each that another may continue."""
        for piece in np.flatnonzero(self._may_go_on).tolist():
            yield piece, self._joint(self.tails[piece], is_next=True)

    def _joint(self, step: int, is_next: bool) -> Hashable:
        """A frame is known by its observations and its index or, without one, its row."""
        keys = [join(NEXT, key) if is_next else key for key in self._observations]
        seen = [as_tensor(self.steps[key][step]).cpu().flatten().clone() for key in keys]
        content = hash(tuple(x.view(torch.uint8).numpy().tobytes() for x in seen))
        if (index := int(self._indices[step])) < 0:
            return content, "row", int(self._rows[step])
        return content, "index", index + is_next


class _Waiting(Generic[T]):
    """What waits at joints, the oldest first."""

    def __init__(self) -> None:
        self._at: defaultdict[Hashable, deque[T]] = defaultdict(deque)

    def add(self, joint: Hashable, item: T) -> None:
        self._at[joint].append(item)

    def pop(self, joint: Hashable) -> T | None:
        if joint not in self._at:
            return None
        item = self._at[joint].popleft()
        if not self._at[joint]:
            del self._at[joint]
        return item

    def __iter__(self) -> Iterator[T]:
        return (item for items in self._at.values() for item in items)


def each_frame_once(data: Batches, observations: Sequence[Key]) -> Iterator[tuple[Frame, Frame]]:
    """Yield pairs of steps: those of which the roots count, and those of which "next" does.

    Each step is in the second of one pair. A root counts if it is the "next" of no other step.
    """
    tails, heads = _Waiting[bool](), _Waiting[Frame]()
    for part in data.parts():
        if part.axis is None or not has_next(part.steps):
            yield _without_order(part.flat(), observations)
            continue
        pieces = _Pieces(part, observations)
        counts, roots = np.ones(len(pieces.heads), bool), _roots(pieces.steps, observations)
        for piece, joint in pieces.open_heads():
            if tails.pop(joint):
                counts[piece] = False
            elif pieces.index[piece] > 0:  # The step before it may be yet to come.
                counts[piece] = False
                heads.add(joint, take(roots, (pieces.heads[[piece]],)))
        for _, joint in pieces.open_tails():
            if heads.pop(joint) is None:
                tails.add(joint, True)
        yield take(roots, (pieces.heads[counts],)), pieces.steps
    if left := list(heads):
        yield cat_frames(left), {ROW: np.arange(0)}


def _roots(steps: Frame, observations: Sequence[Key]) -> Frame:
    return {key: steps[key] for key in (*observations, ROW)}


def _without_order(steps: Frame, observations: Sequence[Key]) -> tuple[Frame, Frame]:
    if has_next(steps) and STEP_INDEX in steps:
        index = as_numpy(steps[STEP_INDEX])[:, 0]
        if (index >= 0).all():
            return take(_roots(steps, observations), (index == 0,)), steps
    # Each root takes the place of its "next", beside the reward. That leaves out the last ones.
    moved = steps | {join(NEXT, key): steps[key] for key in observations}
    lasts = take(steps, (ends_in(steps, steps[ROW].shape) & has_next(steps),))
    finals = {key: lasts.get(join(NEXT, key), lasts[key]) for key in observations}
    return finals | {ROW: lasts[ROW]}, moved


def whole_episodes(
    data: Batches, observations: Sequence[Key], needed_by: str, pad: bool
) -> Iterator[Frame]:
    """Yield many episodes at a time, end to end. The index is 0 where one begins."""
    data.check_is_ordered(needed_by)
    going_on, count = _Waiting[int](), 0
    held: list[Frame] = []
    size, enough = 0, data.part_bytes
    for part in data.parts():
        pieces = _Pieces(part, observations)
        pieces.episodes.check_in_order()
        numbers = count + np.arange(len(pieces.heads))
        count += len(numbers)
        for piece, joint in pieces.open_heads():
            if (number := going_on.pop(joint)) is not None:
                numbers[piece] = number
            elif pieces.index[piece] > 0 and not pad:
                raise ValueError(
                    f"Row {pieces.steps[ROW][pieces.heads[piece]]} is step {pieces.index[piece]} "
                    f"of its episode. {needed_by} needs the ones before it. Give episodes from "
                    "their starts and in order, or pass pad=True to go on as if they began there."
                )
        for piece, joint in pieces.open_tails():
            going_on.add(joint, int(numbers[piece]))

        steps = {key: copy(x) for key, x in pieces.steps.items()}  # A loader may reuse them.
        held.append(steps | {_EPISODE: np.repeat(numbers, pieces.tails + 1 - pieces.heads)})
        size += bytes_in(steps)
        if size >= enough:
            steps = cat_frames(held)
            is_open = np.isin(steps[_EPISODE], list(going_on))
            held = [take(steps, (is_open,))]
            size = bytes_in(held[0])
            enough = max(2 * size, data.part_bytes)
            yield from _by_episode(steps, np.flatnonzero(~is_open))
    steps = cat_frames(held)
    yield from _by_episode(steps, np.arange(len(steps[_EPISODE])))


def _by_episode(steps: Frame, rows: np.ndarray) -> Iterator[Frame]:
    if len(rows):
        steps = take(steps, (rows[np.argsort(steps[_EPISODE][rows], kind="stable")],))
        begins = np.diff(steps[_EPISODE], prepend=-1) != 0
        yield steps | {STEP_INDEX: np.where(begins, 0, UNKNOWN_INDEX)[:, None]}
