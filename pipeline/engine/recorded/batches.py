"""Reading recorded data block by block: as whole episodes, or with each frame once."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import as_array, as_numpy, as_tensor, cat_frames, copy, take
from pipeline.engine.recorded.episodes import Episodes, ends_in, has_next
from pipeline.keys import (
    NEXT,
    STEP_INDEX,
    TIME,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    Key,
    flatten,
    join,
)

ROW, EPISODE = "_row", "_episode"  # A step's number in all the data, and that of its episode.
_BLOCK_BYTES = 2**26


@runtime_checkable
class HoldsSteps(Protocol):
    """A replay buffer."""

    def raw_batches(self) -> Iterator[TensorDictBase]: ...


Recorded = TensorDictBase | HoldsSteps | Iterable[TensorDictBase]


class Block(NamedTuple):
    """Steps as arrays with one batch dimension, and without fillers.

    Attributes:
        firsts: The steps whose roots are the "next" of no other, or None if that is unknown.
        going_on: The episodes that a later block may continue.
    """

    steps: Frame
    firsts: np.ndarray | None
    going_on: Iterable[int] = ()


class Batches:
    """Recorded data that can be read again and again.

    Attributes:
        example: Its first batch.
    """

    def __init__(self, data: Recorded) -> None:
        is_one = isinstance(data, (TensorDictBase, HoldsSteps))
        if not is_one and (not isinstance(data, Iterable) or isinstance(data, Iterator)):
            raise TypeError(
                "The data is read several times, so it must be a TensorDict, a ReplayBuffer, or a "
                f"list, a DataLoader or the like of TensorDicts, but got a {type(data).__name__}."
            )
        self._data, self._count = data, -1
        self._begun: Iterator[TensorDictBase] | None = self._given()
        if (example := next(self._begun, None)) is None:
            raise ValueError("The data has no steps.")
        self.example, self._form = example, _form_of(example)

    def _given(self) -> Iterator[TensorDictBase]:
        data = self._data
        if isinstance(data, HoldsSteps):
            data = data.raw_batches()
        for batch in [data] if isinstance(data, TensorDictBase) else data:
            if not isinstance(batch, TensorDictBase):
                raise TypeError(f"Each batch must be a TensorDict, but got {batch!r:.80}.")
            if 0 not in batch.shape:
                yield batch if batch.ndim else batch.unsqueeze(0)

    def _numbered(self) -> Iterator[tuple[Frame, tuple[int, ...], int | None]]:
        """Yield parts of a bounded size, with their batch shape and their dimension of time."""
        begun, self._begun, count = self._begun, None, 0
        for batches in [self._given()] if begun is None else [[self.example], begun]:
            for batch in batches:
                if (form := _form_of(batch)) != self._form:
                    raise ValueError(f"The first batch has {self._form}, and a later one {form}.")
                yield from _parts(batch, count)
                count += batch.numel()
        if self._count not in (-1, count):
            raise ValueError(
                f"The data gave {self._count:,} steps, and then {count:,} when it was read again. "
                "It has to give the same each time."
            )
        self._count = count

    def blocks(
        self, observations: Sequence[Key], needed_by: str | None, pad: bool
    ) -> Iterator[Block]:
        """Yield all steps. If something is ``needed_by`` name, they have to be in order."""
        linker = _Linker(observations, None if pad else needed_by)
        for steps, batch, axis in self._numbered():
            if axis is None:
                steps = _real(_flat(steps, batch, len(batch) - 1))
                index = as_numpy(steps[STEP_INDEX])[:, 0] if STEP_INDEX in steps else None
                yield Block(steps, None if index is None or (index < 0).any() else index == 0)
                continue
            episodes = Episodes(steps, batch, axis, observations)
            if needed_by is not None:
                episodes.check_in_order()
            yield linker.linked(_flat(steps, batch, axis), episodes)


def _form_of(batch: TensorDictBase) -> dict[Key, object]:
    leaves = flatten(batch).items()
    form = {k: (tuple(x.shape[batch.ndim :]), x.dtype) for k, x in leaves if torch.is_tensor(x)}
    return form | {"a dimension of time": TIME in batch.names}


def _parts(
    batch: TensorDictBase, count: int
) -> Iterator[tuple[Frame, tuple[int, ...], int | None]]:
    leaves = {key: as_array(x) for key, x in flatten(batch).items() if torch.is_tensor(x)}
    axis, shape = batch.names.index(TIME) if TIME in batch.names else None, tuple(batch.shape)
    along = axis or 0
    length = max(shape[along] * _BLOCK_BYTES // max(_bytes_in(leaves), 1), 1)
    for start in range(0, shape[along], length):
        places = [np.arange(each) for each in shape[:along]]
        places += [np.arange(start, min(start + length, shape[along]))]
        places += [np.arange(each) for each in shape[along + 1 :]]
        rows = count + np.ravel_multi_index(np.ix_(*places), shape)
        part = take(leaves, (*[slice(None)] * along, slice(start, start + length)))
        yield part | {ROW: rows}, rows.shape, axis


def _bytes_in(steps: Frame) -> int:
    return sum(x.nbytes for x in steps.values())


def _flat(steps: Frame, batch: tuple[int, ...], axis: int) -> Frame:
    """Return the steps row by row."""
    last, count = len(batch) - 1, int(np.prod(batch))
    moved = {key: as_array(as_tensor(x).movedim(axis, last)) for key, x in steps.items()}
    return {key: x.reshape(count, *x.shape[len(batch) :]) for key, x in moved.items()}


def _real(steps: Frame) -> Frame:
    if VALID not in steps:
        return steps
    valid = as_numpy(steps[VALID]).reshape(-1)
    return take({key: x for key, x in steps.items() if key != VALID}, (valid,))


class _Linker:
    """Numbers the episodes of consecutive batches.

    A step continues the open episode whose last observation is its own, and whose last index is
    one less. Without an index, it has to be in the same row.
    """

    def __init__(self, observations: Sequence[Key], needed_by: str | None) -> None:
        self._observations, self._needed_by = observations, needed_by
        self._open: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        self._count = 0

    def linked(self, steps: Frame, episodes: Episodes) -> Block:
        valid, length = episodes.valid.reshape(-1), episodes.valid.shape[-1]
        after_end = np.roll(episodes.ends | ~episodes.valid, 1, -1)
        after_end[..., 0] = False
        starts = np.any([episodes.starts, after_end, *episodes.jumps.values()], 0)
        starts, after_end, ends, index = (
            each.reshape(-1)[valid] for each in (starts, after_end, episodes.ends, episodes.index)
        )
        steps, rows = _real(steps), np.flatnonzero(valid) // length
        heads = np.flatnonzero(starts)
        tails = np.append(heads, len(starts))[1:] - 1

        def sign(side: tuple[str, ...], step: int, at: int) -> Hashable:
            seen = (as_tensor(steps[join(side, key)][step]).cpu() for key in self._observations)
            content = tuple(x.flatten().clone().view(torch.uint8).numpy().tobytes() for x in seen)
            return hash(content), at if index[step] >= 0 else -1 - int(rows[step])

        numbers, firsts = self._count + np.arange(len(heads)), starts.copy()
        self._count += len(heads)
        for piece in np.flatnonzero((index[heads] != 0) & ~(after_end[heads] & (index[heads] < 0))):
            head = heads[piece]
            if waiting := self._open.get(name := sign((), head, int(index[head]))):
                numbers[piece], firsts[head] = waiting.popleft(), False
                if not waiting:
                    del self._open[name]
            elif index[head] > 0 and self._needed_by is not None:
                raise ValueError(
                    f"Row {steps[ROW][head]} is step {index[head]} of its episode, and the "
                    f"{self._needed_by} needs the ones before it. Give episodes from their starts "
                    "and in order, or pass pad=True to go on as if they began there."
                )
        for piece in np.flatnonzero(~ends[tails]) if has_next(steps) else ():
            tail = tails[piece]
            self._open[sign((NEXT,), tail, int(index[tail]) + 1)].append(int(numbers[piece]))
        steps[EPISODE] = np.repeat(numbers, tails + 1 - heads)
        return Block(steps, firsts, (each for open_ in self._open.values() for each in open_))


def whole_episodes(blocks: Iterable[Block]) -> Iterator[Frame]:
    """Yield many episodes at a time, end to end. The index is 0 where one begins."""
    held: list[Frame] = []
    size, enough = 0, _BLOCK_BYTES
    for block in blocks:
        held.append({key: copy(x) for key, x in block.steps.items()})  # A loader may reuse them.
        size += _bytes_in(block.steps)
        if size >= enough:
            steps = cat_frames(held)
            is_open = np.isin(steps[EPISODE], list(block.going_on))
            held = [take(steps, (is_open,))]
            size = _bytes_in(held[0])
            enough = max(2 * size, _BLOCK_BYTES)
            yield from _in_order(steps, np.flatnonzero(~is_open))
    if held:
        steps = cat_frames(held)
        yield from _in_order(steps, np.arange(len(steps[EPISODE])))


def _in_order(steps: Frame, rows: np.ndarray) -> Iterator[Frame]:
    if len(rows):
        steps = take(steps, (rows[np.argsort(steps[EPISODE][rows], kind="stable")],))
        begins = np.diff(steps[EPISODE], prepend=-1) != 0
        yield steps | {STEP_INDEX: np.where(begins, 0, UNKNOWN_INDEX)[:, None]}


def each_frame_once(
    steps: Frame, firsts: np.ndarray | None, observations: Sequence[Key]
) -> tuple[Frame, Frame]:
    """Return for a block the steps of which the roots count, and those of which "next" does."""
    if firsts is not None and has_next(steps):
        return take(steps, (firsts,)), steps
    # Each root takes the place of its "next", beside the reward. That leaves out the last ones.
    moved = steps | {join(NEXT, key): steps[key] for key in observations}
    lasts = take(steps, (ends_in(steps, steps[ROW].shape) & has_next(steps),))
    finals = {key: lasts.get(join(NEXT, key), lasts[key]) for key in observations}
    return finals | {ROW: lasts[ROW]}, moved
