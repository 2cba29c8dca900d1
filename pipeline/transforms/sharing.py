"""Merging statistics that were learned in different processes.

Each process learns into its own table and hands on only what it has added since the last
exchange. So every sample is counted once, no lock is needed, and a process that dies takes
nothing with it but the step that it never delivered.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from pipeline.jit import compiled
from pipeline.keys import Key
from pipeline.transforms.statistics import COUNT, DECAYED, MEAN, TOTAL, UNSENT, Statistics

# One row of each key's table, with the shape of its samples. Bytes pickle faster than arrays.
Rows = dict[Key, tuple[tuple[int, ...], bytes]]


def read(statistics: Statistics, row: int) -> Rows:
    """Return a row of each table that has samples in it."""
    rows = {}
    for key, shape in statistics._shapes.items():
        values = _table(statistics, key)[row]
        if values[COUNT]:
            rows[key] = (tuple(shape), values.tobytes())
    return rows


def take_unsent(statistics: Statistics) -> Rows:
    rows = read(statistics, UNSENT)
    for key in rows:
        unsent = statistics._views.get(key, statistics._tables[key])[UNSENT]
        unsent[:] = 0
        unsent[DECAYED] = 1
    return rows


def add(statistics: Statistics, rows: Rows) -> None:
    """Merge what another process has learned, as if it had been learned here."""
    for key, (shape, data) in rows.items():
        table = _fitting_table(statistics, key, shape)
        compiled(_add_row)(table, np.frombuffer(data))
        _store(statistics, key, table)


def set_totals(statistics: Statistics, rows: Rows) -> None:
    for key in statistics._shapes:
        if key not in rows:
            statistics._views.get(key, statistics._tables[key])[TOTAL] = 0
    for key, (shape, data) in rows.items():
        table = _fitting_table(statistics, key, shape)
        table[TOTAL] = np.frombuffer(data)
        _store(statistics, key, table)


def replace(statistics: Statistics, rows: Rows) -> None:
    """Forget everything, and take these totals as a state dict would load them."""
    statistics._reset()
    set_totals(statistics, rows)
    statistics._agreed.update({key: np.frombuffer(data) for key, (_, data) in rows.items()})


def all_reduce(every: Iterable[Statistics], group: Any) -> None:
    """Give each rank what all ranks have learned since the last call."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        raise RuntimeError("all_reduce needs torch.distributed.init_process_group() to have run.")
    ours = list(dict.fromkeys(every))
    gathered: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(gathered, [read(each, UNSENT) for each in ours], group)
    if any(len(rows) != len(ours) for rows in gathered):
        counts = [len(rows) for rows in gathered]
        raise ValueError(f"The ranks need the same chain, but have {counts} sets of statistics.")
    merged = []
    for statistics, additions in zip(ours, zip(*gathered)):
        # Every rank adds the same rows in the same order to the same start, and so agrees exactly.
        total, shapes = Statistics(), statistics._shapes
        set_totals(
            total, {k: (tuple(shapes[k]), v.tobytes()) for k, v in statistics._agreed.items()}
        )
        for rows in additions:
            add(total, rows)
        merged.append(read(total, TOTAL))
    for statistics, rows in zip(ours, merged):
        replace(statistics, rows)


def _table(statistics: Statistics, key: Key) -> np.ndarray:
    view = statistics._views.get(key)
    return statistics._tables[key].cpu().numpy() if view is None else view


def _store(statistics: Statistics, key: Key, table: np.ndarray) -> None:
    if key not in statistics._views:
        statistics._tables[key].copy_(torch.from_numpy(table))


def _fitting_table(statistics: Statistics, key: Key, shape: tuple[int, ...]) -> np.ndarray:
    known = statistics._shapes.get(key)
    if known != shape:
        if known is not None and statistics.count(key):
            raise ValueError(
                f"The statistics of {key!r} have shape {tuple(known)} here and {shape} in another "
                "process. Give both the same inputs, or call reset_stats()."
            )
        statistics._allocate(key, torch.Size(shape))
    return _table(statistics, key)


def _add_row(table: np.ndarray, added: np.ndarray) -> None:
    """Kernel: ``statistics.combined``, in place."""
    size, decay = (len(added) - MEAN) // 2, added[DECAYED]
    for row in table:
        kept = row[COUNT] * decay
        row[COUNT] = kept + added[COUNT]
        row[DECAYED] *= decay
        share = added[COUNT] / row[COUNT]
        for j in range(MEAN, MEAN + size):
            shift = added[j] - row[j]
            row[j] += shift * share
            row[size + j] = row[size + j] * decay + added[size + j] + shift * shift * kept * share
