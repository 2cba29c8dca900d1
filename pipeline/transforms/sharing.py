"""Merging statistics that were learned in different processes.

Each process learns into its own table and hands on only what it has added since the last
exchange. So every sample is counted once, no lock is needed, and a process that dies takes
nothing with it but the step that it never delivered.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch.distributed import ProcessGroup

from pipeline.arrays.moments import COUNT, DECAYED, MEAN, TOTAL, UNSENT, merge_into
from pipeline.collectives import gather_objects, gather_tensors, in_process_group
from pipeline.engine.moments import Moments
from pipeline.interrupts import uninterrupted
from pipeline.keys import Key

# One row of each key's table, with the shape of its samples. Bytes pickle faster than arrays.
PackedMoments = dict[Key, tuple[tuple[int, ...], bytes]]


def read(moments: Moments, row: int) -> PackedMoments:
    """Return a row of each table that has samples in it."""
    rows = {}
    for key, shape in moments.shapes.items():
        values = _table(moments, key)[row]
        if values[COUNT]:
            rows[key] = (tuple(shape), values.tobytes())
    return rows


def take_unsent(moments: Moments) -> PackedMoments:
    rows = read(moments, UNSENT)
    for key in rows:
        unsent = moments.views.get(key, moments.tables[key])[UNSENT]
        unsent[:] = 0
        unsent[DECAYED] = 1
    return rows


def add(moments: Moments, rows: PackedMoments) -> None:
    """Merge what another process has learned, as if it had been learned here."""
    for key, (shape, data) in rows.items():
        table = _fitting_table(moments, key, shape)
        row = np.frombuffer(data)
        means, squares = row[MEAN:].reshape(2, -1)
        merge_into.run(table, row[COUNT], row[DECAYED], means, squares)
        _store(moments, key, table)


def set_totals(moments: Moments, rows: PackedMoments) -> None:
    for key in moments.shapes:
        if key not in rows:
            moments.views.get(key, moments.tables[key])[TOTAL] = 0
    for key, (shape, data) in rows.items():
        table = _fitting_table(moments, key, shape)
        table[TOTAL] = np.frombuffer(data)
        _store(moments, key, table)


@uninterrupted
def replace(moments: Moments, rows: PackedMoments) -> None:
    """Forget everything, and take these totals as a state dict would load them."""
    moments.reset()
    set_totals(moments, rows)
    moments.agreed.update({key: np.frombuffer(data) for key, (_, data) in rows.items()})


def all_reduce(every: Iterable[Moments], group: ProcessGroup | None) -> None:
    """Give each rank what all ranks have learned since the last call."""
    if not in_process_group():
        raise RuntimeError("all_reduce needs torch.distributed.init_process_group() to have run.")
    ours = list(dict.fromkeys(every))
    gathered = _unsent_by_rank(ours, group)
    if any(len(rows) != len(ours) for rows in gathered):
        counts = [len(rows) for rows in gathered]
        raise ValueError(f"The ranks need the same chain, but have {counts} sets of statistics.")
    results = []
    for moments, additions in zip(ours, zip(*gathered)):
        # Every rank adds the same rows in the same order to the same start, and so agrees exactly.
        total, shapes = Moments(), moments.shapes
        set_totals(total, {k: (tuple(shapes[k]), v.tobytes()) for k, v in moments.agreed.items()})
        for rows in additions:
            add(total, rows)
        results.append(read(total, TOTAL))
    _replace_each(ours, results)


def _unsent_by_rank(ours: list[Moments], group: ProcessGroup | None) -> list[list[PackedMoments]]:
    """They travel as one tensor, unless a rank has tables that another has not made yet."""
    shapes = [list(each.shapes.items()) for each in ours]
    digests = gather_tensors(torch.tensor(zlib.crc32(repr(shapes).encode())), group)
    if (digests != digests[0]).any():
        return gather_objects([read(each, UNSENT) for each in ours], group)
    own = [_table(each, key)[UNSENT] for each in ours for key in each.shapes]

    def unpacked(joined: torch.Tensor) -> Iterator[PackedMoments]:
        rows = (part.numpy() for part in joined.split([len(row) for row in own]))
        for each in shapes:
            pairs = zip(each, rows)
            yield {key: (tuple(shape), row.tobytes()) for (key, shape), row in pairs if row[COUNT]}

    joined = torch.from_numpy(np.concatenate([np.zeros(0), *own]))
    return [list(unpacked(each)) for each in gather_tensors(joined, group)]


def mark_as_agreed(moments: Moments) -> None:
    """Say that all ranks have learned the same from the same samples, which then count once."""
    replace(moments, read(moments, TOTAL))


@uninterrupted
def _replace_each(every: list[Moments], results: list[PackedMoments]) -> None:
    for moments, rows in zip(every, results):
        replace(moments, rows)


def _table(moments: Moments, key: Key) -> np.ndarray:
    view = moments.views.get(key)
    return moments.tables[key].cpu().numpy() if view is None else view


def _store(moments: Moments, key: Key, table: np.ndarray) -> None:
    if key not in moments.views:
        moments.tables[key].copy_(torch.from_numpy(table))


def _fitting_table(moments: Moments, key: Key, shape: tuple[int, ...]) -> np.ndarray:
    known = moments.shapes.get(key)
    if known != shape:
        if known is not None and key in moments.learned_keys():
            raise ValueError(
                f"The statistics of {key!r} have shape {tuple(known)} here and {shape} in another "
                "process. Give both the same inputs, or call reset_stats()."
            )
        moments.allocate(key, torch.Size(shape))
    return _table(moments, key)
