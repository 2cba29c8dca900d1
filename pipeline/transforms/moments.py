"""The tables in which running moments are kept, and the arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from pipeline.arrays import Array, as_tensor, first_non_finite_row
from pipeline.engine.faults import Fault, deferred_checks, without
from pipeline.errors import NonFiniteError
from pipeline.interrupts import uninterrupted
from pipeline.jit import compiled
from pipeline.keys import Frame, Key
from pipeline.specs import TensorSpec
from pipeline.transforms.ownership import note_edit

# The moments of one key are a table. Row TOTAL covers everything seen, and row UNSENT what has
# been seen since the last exchange with other processes. A row holds the weight of its samples,
# the factor by which older samples have decayed meanwhile, and from MEAN on the means followed by
# the sums of squared deviations.
TOTAL, UNSENT = 0, 1
COUNT, DECAYED, MEAN = 0, 1, 2
# What is scaled but not centred needs a deviation, also where it hardly varies. In units of the
# squared mean, a variance up to the first counts as none, and then as 1; any other as at least the
# second.
NO_VARIANCE, LEAST_VARIANCE = 1e-12, 1e-2
_LANES = 64
_LARGEST = 1e150  # The square of a larger sample could overflow.
_KEPT_OUT = "It was kept out of the statistics; reset the env to go on."


class Moments:
    """The inside of a ``Statistics`` object.

    Attributes:
        decay: For ``Statistics.update``. The library's transforms have it as a setting.
        shapes: Of one sample, by key.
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

    def check_fit(self, specs: Mapping[Key, TensorSpec]) -> None:
        """Raise if what has been learned does not fit these inputs."""
        misfits = [
            k for k, shape in self.shapes.items() if k not in specs or specs[k].shape != shape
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
        for user in set(self.users) - {mover} if moving else ():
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
        mappings: list[Any] = [self.shapes, self.tables, self.views, self.agreed]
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

    def add_tensors(
        self,
        values: Mapping[Key, torch.Tensor],
        masks: Mapping[Key, torch.Tensor | None],
        decay: float,
    ) -> None:
        """Add samples that fit their shapes, from the rows of each key's mask.

        In a tensor step, a sample that is not finite is flagged and left out. Elsewhere it
        raises, and none is added.
        """
        summaries = {k: self._summarise(k, x, masks[k]) for k, x in values.items() if x.numel()}
        # One table changes in one operation. Tracing cannot follow the swap of signal handlers.
        is_atomic = len(summaries) < 2 or torch.compiler.is_compiling()
        (self._merge if is_atomic else uninterrupted(self._merge))(summaries, decay)

    def _merge(self, summaries: Mapping[Key, tuple[torch.Tensor, ...]], decay: float) -> None:
        for key, (added, mean, m2) in summaries.items():
            table = self.tables[key].to(mean.device)
            count, decayed, old_mean, old_m2 = table.split([1, 1, len(mean), len(mean)], -1)
            mean, m2 = merged(count, old_mean, old_m2, added, mean, m2, decay)
            new = torch.cat([count * decay + added, decayed * decay, mean, m2], -1)
            table.copy_(torch.where(added > 0, new, table))

    def _summarise(
        self, key: Key, value: torch.Tensor, mask: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        shape, checks = self.shapes[key], deferred_checks()
        device = value.device if value.is_meta else self.tables[key].device
        samples = value.detach().to(device, torch.float64).reshape(-1, shape.numel())
        mask = None if mask is None else mask.to(device).reshape(-1, 1)
        if checks is not None:
            finite = torch.linalg.vector_norm(samples, dim=-1, keepdim=True) < _LARGEST
            bad = ~finite if mask is None else without(mask, finite)
            rows = (*value.shape[: value.ndim - len(shape)], 1)
            checks.reject(bad.reshape(rows), Fault(NonFiniteError, _KEPT_OUT, key))
            return _summary(samples, finite if mask is None else mask & finite)
        count, mean, m2 = _summary(samples, mask)
        if not value.is_meta and not (mean + m2).isfinite().all():
            chosen = samples if mask is None else torch.where(mask, samples, 0)
            self._refuse(key, chosen.reshape(value.shape))
        return count, mean, m2

    @uninterrupted
    def add_arrays(self, values: Mapping[Key, np.ndarray], decay: float) -> None:
        """``add_tensors`` for NumPy arrays."""
        add = compiled(_add_samples, merge_into, merged)
        if len(values) > 1:
            for key, value in values.items():
                if not add(self.views[key].copy(), value, decay):
                    self._refuse(key, value)
        for key, value in values.items():
            if not add(self.views[key], value, decay):
                self._refuse(key, value)

    def learner(self, key: Key, decay: float, from_state: bool) -> Callable[[Frame, Any], None]:
        """Return ``add_arrays`` for one key as a ``learn`` hook, in the fewest calls."""
        add, views = compiled(_add_samples, merge_into, merged), self.views

        def learn(frame: Frame, state: Any) -> None:
            value = state[key] if from_state else frame[key]
            if not add(views[key], value, decay):
                self._refuse(key, value)

        return learn

    def _refuse(self, key: Key, value: Array) -> NoReturn:
        dims = len(self.shapes[key])
        # Finite samples can still overflow when they are squared.
        row = first_non_finite_row(value, dims)
        if row is None:
            row = first_non_finite_row(as_tensor(value).double().square() * 1e8, dims)
        raise NonFiniteError(
            key, row or (), "The statistics are unchanged; reset the env to go on."
        )


def _summary(samples: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """Return the count, the mean and the sum of squared deviations of the chosen samples."""
    if mask is None:
        mean = samples.mean(0)
        return mean.new_full((), len(samples)), mean, (samples - mean).square().sum(0)
    # Chosen by where, and not by a product, since NaN times zero is NaN.
    count = mask.sum(dtype=torch.float64)
    mean = torch.where(mask, samples, 0).sum(0) / count.clamp(min=1)
    return count, mean, torch.where(mask, samples - mean, 0).square().sum(0)


def merged(
    count: Any, mean: Any, m2: Any, added: Any, new_mean: Any, new_m2: Any, decay: Any
) -> tuple[Any, Any]:
    """Return the mean and the sum of squared deviations of decayed old samples and new ones.

    This is the pairwise update of Chan, Golub and LeVeque, which stays exact at large offsets.
    It takes tensors, and inside kernels numbers.
    """
    kept = count * decay
    share = added / (kept + added)
    shift = new_mean - mean
    return mean + shift * share, m2 * decay + new_m2 + shift * shift * (kept * share)


def merge_into(
    table: np.ndarray, added: float, decay: float, means: np.ndarray, squares: np.ndarray
) -> None:
    """Kernel: merge the moments of ``added`` samples into each row of a table."""
    size = (table.shape[1] - MEAN) // 2
    for row in table:
        count = row[COUNT]
        for j in range(size):
            row[MEAN + j], row[MEAN + size + j] = merged(
                count, row[MEAN + j], row[MEAN + size + j], added, means[j], squares[j], decay
            )
        row[COUNT] = count * decay + added
        row[DECAYED] *= decay


def _add_samples(table: np.ndarray, batch: np.ndarray, decay: float) -> bool:
    """Kernel: add samples to a table. If they are not finite, return False and add none."""
    samples, size = batch.ravel(), (table.shape[1] - MEAN) // 2
    if size == 0 or samples.size == 0:
        return True
    added = samples.size // size
    # Short samples are summed several at a time, in lanes that the compiler can vectorise.
    width = size * max(min(added, _LANES // size), 1)
    means, squares = np.zeros((2, width))
    for start in range(0, samples.size, width):
        for j in range(np.uint64(min(width, samples.size - start))):
            means[j] += samples[np.uint64(start) + j]
    for j in range(width - 1, size - 1, -1):
        means[j - size] += means[j]
    for j in range(width):
        means[j] = means[j] / added if j < size else means[j - size]
    for start in range(0, samples.size, width):
        for j in range(np.uint64(min(width, samples.size - start))):
            deviation = samples[np.uint64(start) + j] - means[j]
            squares[j] += deviation * deviation
    for j in range(width - 1, size - 1, -1):
        squares[j - size] += squares[j]
    for j in range(size):
        if not (math.isfinite(means[j]) and math.isfinite(squares[j])):
            return False
    merge_into(table, added, decay, means, squares)
    return True


def standardise(
    table: np.ndarray,
    batch: np.ndarray,
    result: np.ndarray,
    size: int,
    centre: bool,
    eps: float,
    clip: float,
) -> None:
    """Kernel: write samples to ``result``, less the mean, over the deviation and clipped."""
    if table.shape[1] != MEAN + 2 * size:
        raise ValueError("Another copy of this transform has reshaped their shared statistics.")
    samples, out, count = batch.ravel(), result.ravel(), table[TOTAL, COUNT]
    mean, gain = np.empty(size), np.empty(size)
    for j in range(size):
        var = table[TOTAL, MEAN + size + j] / count if count > 0 else 1.0
        mean[j] = table[TOTAL, MEAN + j]
        if not centre:
            square, mean[j] = mean[j] ** 2, 0.0
            var = square if var <= NO_VARIANCE * square else max(var, LEAST_VARIANCE * square)
        gain[j] = 1 / math.sqrt(var + eps)
    for i in range(samples.size // max(size, 1)):
        for j in range(size):
            value = (samples[i * size + j] - mean[j]) * gain[j]
            out[i * size + j] = clip if value > clip else -clip if value < -clip else value
