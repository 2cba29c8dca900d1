"""Recorded data of any size, read again and again in parts of a bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import as_array, as_numpy, as_tensor, take
from pipeline.engine.recorded.episodes import Episodes
from pipeline.engine.recorded.specs import inferred_specs
from pipeline.keys import TIME, VALID, Frame, Key, flatten, time_dim

ROW = "_row"  # A step's number in all the data.
# Data is shuffled if, in its first steps, more than this share does not follow the one before.
_LOOKED_AT, _MOST_CUTS = 1024, 0.25


@runtime_checkable
class HoldsSteps(Protocol):
    """A replay buffer."""

    def raw_batches(self) -> Iterator[TensorDictBase]: ...


Recorded = TensorDictBase | HoldsSteps | Iterable[TensorDictBase]


class Part(NamedTuple):
    """Steps as arrays of this ``batch`` shape, with time along ``axis`` if they have any."""

    steps: Frame
    batch: tuple[int, ...]
    axis: int | None

    def flat(self) -> Frame:
        """Return the steps row by row, with one batch dimension and without fillers."""
        last, count = len(self.batch) - 1, int(np.prod(self.batch))
        axis = last if self.axis is None else self.axis
        moved = {key: as_array(as_tensor(x).movedim(axis, last)) for key, x in self.steps.items()}
        steps = {key: x.reshape(count, *x.shape[last + 1 :]) for key, x in moved.items()}
        if VALID not in steps:
            return steps
        valid = as_numpy(steps.pop(VALID)).reshape(-1)
        return take(steps, (valid,))


class Batches:
    """Recorded data that can be read again and again.

    Attributes:
        example: Its first batch.
        is_ordered: Whether it has a dimension of time, along which it is not shuffled.
        part_bytes: About how large a part is at most.
    """

    part_bytes = 2**26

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
        self.is_ordered = TIME in example.names and not _is_shuffled(example)

    def check_is_ordered(self, needed_by: str) -> None:
        time_dim(self.example, needed_by)
        if not self.is_ordered:
            raise ValueError(
                f'{needed_by} needs consecutive steps, but along "time" many do not follow from '
                "the one before. Give the data unshuffled."
            )

    def _given(self) -> Iterator[TensorDictBase]:
        data = self._data
        if isinstance(data, HoldsSteps):
            data = data.raw_batches()
        elif isinstance(data, TensorDictBase):
            data = [data]
        for batch in data:
            if not isinstance(batch, TensorDictBase):
                raise TypeError(f"Each batch must be a TensorDict, but got {batch!r:.80}.")
            if 0 not in batch.shape:
                yield batch if batch.ndim else batch.unsqueeze(0)

    def parts(self) -> Iterator[Part]:
        begun, self._begun, count = self._begun, None, 0
        batches = self._given() if begun is None else itertools.chain([self.example], begun)
        for batch in batches:
            if (form := _form_of(batch)) != self._form:
                raise ValueError(f"The first batch has {self._form}, and a later one {form}.")
            yield from _parts(batch, count, self.is_ordered)
            count += batch.numel()
        if self._count not in (-1, count):
            raise ValueError(
                f"The data gave {self._count:,} steps, and then {count:,} when it was read again. "
                "It has to give the same each time."
            )
        self._count = count


def _form_of(batch: TensorDictBase) -> dict[Key, object]:
    leaves = flatten(batch).items()
    form = {k: (tuple(x.shape[batch.ndim :]), x.dtype) for k, x in leaves if torch.is_tensor(x)}
    return form | {"a dimension of time": TIME in batch.names}


def _is_shuffled(batch: TensorDictBase) -> bool:
    """A loader that shuffles the rows of a dataset keeps the name of their dimension."""
    axis = batch.names.index(TIME)
    start = batch[(*[slice(None)] * axis, slice(_LOOKED_AT))]
    leaves = flatten(start)
    observed = inferred_specs(leaves, start.ndim, None).observation_keys
    episodes = Episodes(leaves, tuple(start.shape), axis, observed)
    should_go_on = (episodes.valid & ~episodes.ends)[..., :-1]
    breaks = np.any([episodes.starts & (episodes.index != 0), *episodes.jumps.values()], 0)
    return bool((breaks[..., 1:] & should_go_on).sum() > _MOST_CUTS * should_go_on.sum())


def _parts(batch: TensorDictBase, first_row: int, is_ordered: bool) -> Iterator[Part]:
    along = batch.names.index(TIME) if is_ordered else 0
    leaves = {key: as_array(x) for key, x in flatten(batch).items() if torch.is_tensor(x)}
    shape = tuple(batch.shape)
    length = max(shape[along] * Batches.part_bytes // max(bytes_in(leaves), 1), 1)
    for start in range(0, shape[along], length):
        places = [np.arange(each) for each in shape[:along]]
        places += [np.arange(start, min(start + length, shape[along]))]
        places += [np.arange(each) for each in shape[along + 1 :]]
        rows = first_row + np.ravel_multi_index(np.ix_(*places), shape)
        steps = take(leaves, (*[slice(None)] * along, slice(start, start + length)))
        yield Part(steps | {ROW: rows}, rows.shape, along if is_ordered else None)


def bytes_in(steps: Frame) -> int:
    return sum(x.nbytes for x in steps.values())
