"""The running moments of several entries, which copies of a transform can share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NoReturn
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from pipeline.arrays.checks import Fault, deferred_checks, first_row
from pipeline.arrays.functions import where, zeros_like
from pipeline.arrays.jit import HALF
from pipeline.arrays.moments import (
    COUNT,
    DECAYED,
    LARGEST,
    MEAN,
    TOTAL,
    Summary,
    add_samples,
    add_summary,
    summary_of,
)
from pipeline.arrays.values import Array, as_tensor
from pipeline.engine.ownership import note_edit
from pipeline.errors import NonFiniteError
from pipeline.interrupts import uninterrupted
from pipeline.keys import Key
from pipeline.specs import TensorSpec

_KEPT_OUT = "It was kept out of the statistics; reset the env to go on."


class Moments:
    """The inside of a ``Statistics`` object.

    Attributes:
        decay: For ``Statistics.update``. The library's transforms have it as a setting.
        shapes: Of one sample, by key.
        tables: By key, as ``pipeline.arrays.moments`` lays them out.
        views: The tables that are on the CPU, as NumPy arrays on the same memory.
        agreed: The totals that all ranks had in common at their last exchange.
        resets: How often everything has been forgotten.
        users: The transforms that have been bound with these statistics.
    """

    def __init__(self, decay: float = 1.0) -> None:
        self.decay = decay
        self.shapes: dict[Key, torch.Size] = {}
        self.tables: dict[Key, torch.Tensor] = {}
        self.views: dict[Key, np.ndarray] = {}
        self.agreed: dict[Key, np.ndarray] = {}
        self.resets = 0
        self.users: WeakSet[nn.Module] = WeakSet()

    def learned_keys(self) -> list[Key]:
        return [
            key
            for key, table in self.tables.items()
            if not table.is_meta and self.views.get(key, table)[TOTAL, COUNT] > 0
        ]

    def check_fit(self, specs: Mapping[Key, TensorSpec], may_lack: bool) -> None:
        """Raise if what has been learned does not fit these inputs, which ``may_lack`` some."""
        misfits = [
            key
            for key, shape in self.shapes.items()
            if (specs[key].shape != shape if key in specs else not may_lack)
        ]
        for key in misfits:
            if key in self.learned_keys():
                inputs = {name: tuple(spec.shape) for name, spec in specs.items()}
                raise ValueError(
                    f"It has learned statistics of shape {tuple(self.shapes[key])} for {key!r}, "
                    f"but its inputs are now {inputs}. Undo the change, or call reset_stats() on "
                    "it to start again."
                )

    def allocate(self, key: Key, shape: torch.Size, device: torch.device | None = None) -> None:
        is_blank = key in self.tables and self.tables[key].is_meta  # It holds no values.
        if self.shapes.get(key) != shape or (is_blank and self.tables[key].device != device):
            self._start_table(key, shape, device)

    @uninterrupted
    def _start_table(self, key: Key, shape: torch.Size, device: torch.device | None) -> None:
        # A table outlives the inference mode of whichever call happened to create it.
        with torch.inference_mode(False):
            table = torch.zeros(2, MEAN + 2 * shape.numel(), dtype=torch.float64, device=device)
        table[:, DECAYED] = 1
        self.shapes[key] = shape
        self.agreed.pop(key, None)
        self._set_table(key, table)

    @uninterrupted
    def move(self, devices: Mapping[Key, torch.device], mover: nn.Module | None = None) -> None:
        """Move tables to these devices. That is an edit of each of their users but ``mover``."""
        moving = {key: to for key, to in devices.items() if self.tables[key].device != to}
        for key, device in moving.items():
            if self.tables[key].is_meta:
                self.allocate(key, self.shapes[key], device)
            else:
                with torch.inference_mode(False):
                    self._set_table(key, self.tables[key].to(device))
        if moving:
            for user in set(self.users) - {mover}:
                note_edit(user)

    def _set_table(self, key: Key, table: torch.Tensor) -> None:
        self.tables[key] = table
        self.views.pop(key, None)
        if table.is_cpu:
            self.views[key] = table.numpy()

    def reset(self) -> None:
        self.resets += 1
        self.agreed.clear()
        for table in self.tables.values():
            table.zero_()[:, DECAYED] = 1

    def totals(self, key: Key) -> dict[str, torch.Tensor]:
        """Return copies of the count, the mean and the sum of squared deviations."""
        row = self.tables[key][TOTAL]
        mean, m2 = (half.reshape(self.shapes[key]).clone() for half in row[MEAN:].chunk(2))
        return {"count": row[COUNT].clone(), "mean": mean, "m2": m2}

    def load(self, key: Key, count: torch.Tensor, mean: torch.Tensor, m2: torch.Tensor) -> None:
        self.allocate(key, mean.shape)
        row = self.tables[key][TOTAL]
        row[COUNT] = count
        row[MEAN:] = torch.cat([mean.flatten(), m2.flatten()])
        self.agreed[key] = row.cpu().numpy().copy()

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts everything back as it is now, in the same objects."""
        mappings: list[dict[Key, Array]] = [self.shapes, self.tables, self.views, self.agreed]
        copies, resets = [dict(mapping) for mapping in mappings], self.resets
        contents = [(table, table.clone()) for table in self.tables.values()]

        @uninterrupted
        def restore() -> None:
            self.resets = resets
            for mapping, earlier in zip(mappings, copies):
                mapping.clear()
                mapping.update(earlier)
            for table, values in contents:
                table.copy_(values)

        return restore

    def add(self, values: Mapping[Key, Array], masks: Mapping[Key, Array], decay: float) -> None:
        """Add samples that fit their shapes, from the rows of each key's mask if it has one.

        In a step on tensors, a sample that is not finite is flagged and left out. Elsewhere it
        raises, and none is added.
        """
        if all(self.has_kernel(key, value) for key, value in values.items()):
            return self._add_arrays(values, masks, float(decay))
        summaries = {
            key: self._summarise(key, as_tensor(value), masks.get(key))
            for key, value in values.items()
            if 0 not in value.shape
        }
        # One table changes in one operation. Tracing cannot follow the swap of signal handlers.
        is_atomic = len(summaries) < 2 or torch.compiler.is_compiling()
        (self._add_summaries if is_atomic else uninterrupted(self._add_summaries))(summaries, decay)

    def has_kernel(self, key: Key, value: Array) -> bool:
        return type(value) is np.ndarray and key in self.views and value.itemsize != HALF

    @uninterrupted
    def _add_arrays(
        self, values: Mapping[Key, np.ndarray], masks: Mapping[Key, np.ndarray], decay: float
    ) -> None:
        tables = {key: self.views[key].copy() for key in values}
        for key, value in values.items():
            mask = masks.get(key)
            samples = value if mask is None else value[mask[..., 0]]
            if not add_samples.run(tables[key], samples, decay):
                self.refuse(key, value, mask)
        for key, table in tables.items():
            self.views[key][...] = table

    def _add_summaries(self, summaries: Mapping[Key, Summary], decay: float) -> None:
        for key, summary in summaries.items():
            add_summary(self.tables[key].to(summary[0].device), summary, decay)

    def _summarise(self, key: Key, value: torch.Tensor, rows: Array) -> Summary:
        shape, checks = self.shapes[key], deferred_checks()
        device = value.device if value.is_meta else self.tables[key].device
        samples = value.detach().to(device, torch.float64).reshape(-1, shape.numel())
        mask = None if rows is None else as_tensor(rows, device).reshape(-1, 1)
        if checks is not None:
            finite = torch.linalg.vector_norm(samples, dim=-1, keepdim=True) < LARGEST
            bad = ~finite if mask is None else mask > finite
            batch = value.shape[: value.ndim - len(shape)]
            checks.reject(bad.reshape(*batch, 1), Fault(NonFiniteError, _KEPT_OUT, key))
            return summary_of(samples, finite if mask is None else mask & finite)
        count, mean, m2 = summary_of(samples, mask)
        if not value.is_meta and not (mean + m2).isfinite().all():
            self.refuse(key, value, rows)
        return count, mean, m2

    def refuse(self, key: Key, value: Array, mask: Array = None) -> NoReturn:
        """Raise for the first sample that is not finite, or that overflows when it is squared."""
        samples = as_tensor(value).double()
        if mask is not None:
            samples = where(as_tensor(mask), samples, zeros_like(samples))
        bad = ~samples.isfinite()
        bad = bad if bad.any() else ~(samples.square() * 1e8).isfinite()
        row = first_row(bad, len(self.shapes[key])) if bad.any() else ()
        raise NonFiniteError(key, row, "The statistics are unchanged; reset the env to go on.")
