"""Exact running moments by key, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from pipeline.arrays import Array, as_tensor, first_non_finite_row
from pipeline.errors import MissingKeyError, NonFiniteError
from pipeline.jit import compiled
from pipeline.keys import Key, as_key
from pipeline.specs import TensorSpec

# The moments of one key are a table. Row TOTAL covers everything seen, and row UNSENT what has
# been seen since the last exchange with other processes. A row holds the weight of its samples,
# the factor by which older samples have decayed meanwhile, and from MEAN on the means followed by
# the sums of squared deviations.
TOTAL, UNSENT = 0, 1
COUNT, DECAYED, MEAN = 0, 1, 2
_LANES = 64


class Statistics:
    """Running means and population variances, which outlive episodes.

    A transform that sets ``self.statistics = Statistics()`` gets moments for each of its
    ``in_keys``, and with them copying, sharing and ``state_dict``. Before the first update the
    mean is 0 and the variance 1.

    Args:
        decay: Each update first multiplies the weight of all earlier samples by this.
    """

    def __init__(self, decay: float = 1.0) -> None:
        if not 0 < decay <= 1:
            raise ValueError(f"decay must be above 0 and at most 1, but got {decay}.")
        self._decay = float(decay)
        self._shapes: dict[Key, torch.Size] = {}
        self._tables: dict[Key, torch.Tensor] = {}
        self._views: dict[Key, np.ndarray] = {}
        self._agreed: dict[Key, np.ndarray] = {}  # The totals that all ranks had in common.
        self._resets = 0

    def update(self, values: Mapping[Key, torch.Tensor]) -> None:
        """Add samples of shape ``[*batch, *shape]`` by key. If any is not finite, add none."""
        batches = {}
        for name, value in values.items():
            key, table = as_key(name), self._table(name)
            shape = self._shapes[key]
            if value.shape[max(value.ndim - len(shape), 0) :] != shape:
                raise ValueError(
                    f"Samples of {key!r} must end in shape {tuple(shape)}, "
                    f"but have shape {tuple(value.shape)}."
                )
            if value.numel():
                samples = value.detach().to(table).reshape(-1, shape.numel())
                mean = samples.mean(0)
                head = table.new_tensor([len(samples), self._decay])
                batches[key] = torch.cat([head, mean, (samples - mean).square().sum(0)])
                if not batches[key].isfinite().all():
                    self._refuse(key, value)
        for key, batch in batches.items():
            self._tables[key].copy_(combined(self._tables[key], batch))

    def count(self, key: Key) -> float:
        """Return the number of samples seen, or with decay their total weight."""
        return float(self._table(key)[TOTAL, COUNT])

    def mean(self, key: Key) -> torch.Tensor:
        means = self._table(key)[TOTAL, MEAN:].chunk(2)[0]
        return means.reshape(self._shapes[as_key(key)]).clone()

    def var(self, key: Key) -> torch.Tensor:
        row = self._table(key)[TOTAL]
        var = torch.where(row[COUNT] > 0, row[MEAN:].chunk(2)[1] / row[COUNT], 1.0)
        return var.reshape(self._shapes[as_key(key)])

    def _table(self, key: Key) -> torch.Tensor:
        table = self._tables.get(as_key(key))
        if table is None:
            raise MissingKeyError(
                f"There are no statistics for {key!r}; the keys are {list(self._tables)}. "
                "A transform gets its statistics when its chain is first used."
            )
        return table

    def _learned_keys(self) -> list[Key]:
        return [
            key
            for key, table in self._tables.items()
            if self._views.get(key, table)[TOTAL, COUNT] > 0
        ]

    def _check_fit(self, specs: Mapping[Key, TensorSpec]) -> None:
        for key in self._learned_keys():
            if key not in specs or specs[key].shape != self._shapes[key]:
                inputs = {name: tuple(spec.shape) for name, spec in specs.items()}
                raise ValueError(
                    f"It has learned statistics of shape {tuple(self._shapes[key])} for {key!r}, "
                    f"but its inputs are now {inputs}. Undo the change, or call reset_stats() on "
                    "it to start again."
                )

    def _allocate(self, key: Key, shape: torch.Size, device: torch.device | None = None) -> None:
        if self._shapes.get(key) != shape:
            # A table outlives the inference mode of whichever call happened to create it.
            with torch.inference_mode(False):
                table = torch.zeros(2, MEAN + 2 * shape.numel(), dtype=torch.float64, device=device)
            table[:, DECAYED] = 1
            self._shapes[key], self._tables[key] = shape, table
            self._views.pop(key, None)
            self._agreed.pop(key, None)
            if table.is_cpu:
                self._views[key] = table.numpy()

    def _reset(self) -> None:
        self._resets += 1
        self._agreed.clear()
        for table in self._tables.values():
            table.zero_()[:, DECAYED] = 1

    def _export(self, key: Key) -> dict[str, torch.Tensor]:
        row = self._tables[key][TOTAL]
        mean, m2 = (half.reshape(self._shapes[key]).clone() for half in row[MEAN:].chunk(2))
        return {"count": row[COUNT].clone(), "mean": mean, "m2": m2}

    def _import(self, key: Key, count: torch.Tensor, mean: torch.Tensor, m2: torch.Tensor) -> None:
        self._allocate(key, mean.shape)
        row = self._tables[key][TOTAL]
        row[COUNT] = count
        row[MEAN:] = torch.cat([mean.flatten(), m2.flatten()])
        self._agreed[key] = row.cpu().numpy().copy()

    def _saved(self) -> Callable[[], None]:
        """Return a function that puts everything back as it is now, in the same objects."""
        mappings: list[Any] = [self._shapes, self._tables, self._views, self._agreed]
        copies, resets = [dict(mapping) for mapping in mappings], self._resets
        contents = [(table, table.clone()) for table in self._tables.values()]

        def restore() -> None:
            self._resets = resets
            for mapping, earlier in zip(mappings, copies):
                mapping.clear()
                mapping.update(earlier)
            for table, values in contents:
                table.copy_(values)

        return restore

    def _refuse(self, key: Key, value: Array) -> NoReturn:
        dims = len(self._shapes[key])
        # Finite samples can still overflow when they are squared.
        row = first_non_finite_row(value, dims)
        if row is None:
            row = first_non_finite_row(as_tensor(value).double().square() * 1e8, dims)
        raise NonFiniteError(
            key, row or (), "The statistics are unchanged; reset the env to go on."
        )

    def _update_arrays(self, values: Mapping[Key, np.ndarray]) -> None:
        """``update`` for NumPy arrays that fit their specs."""
        add = compiled(_add_samples)
        if len(values) > 1:
            for key, value in values.items():
                if not add(self._views[key].copy(), value, self._decay):
                    self._refuse(key, value)
        for key, value in values.items():
            if not add(self._views[key], value, self._decay):
                self._refuse(key, value)

    def _learner(self, key: Key, from_state: bool) -> Callable[[Any, Any], None]:
        """Return ``_update_arrays`` for one key as a ``learn`` hook, in the fewest calls."""
        add, views, decay = compiled(_add_samples), self._views, self._decay

        def learn(frame: Any, state: Any) -> None:
            value = state[key] if from_state else frame[key]
            if not add(views[key], value, decay):
                self._refuse(key, value)

        return learn

    def __getstate__(self) -> dict[str, Any]:
        # NumPy copies, because multiprocessing would move tensors into shared memory.
        tables = {key: (t.cpu().numpy().copy(), t.device) for key, t in self._tables.items()}
        return {
            "decay": self._decay,
            "shapes": self._shapes,
            "tables": tables,
            "agreed": self._agreed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Statistics.__init__(self, state["decay"])
        for key, (table, device) in state["tables"].items():
            self._allocate(key, state["shapes"][key], device)
            self._tables[key].copy_(torch.from_numpy(table))
        self._agreed.update(state["agreed"])


def combined(older: torch.Tensor, newer: torch.Tensor) -> torch.Tensor:
    """Return the rows ``older``, decayed and merged with the non-empty row ``newer``.

    This is the pairwise update of Chan, Golub and LeVeque, which stays exact at large offsets.
    """
    decay, added = newer[DECAYED], newer[COUNT]
    kept = older[..., COUNT, None] * decay
    count = kept + added
    mean, m2 = older[..., MEAN:].chunk(2, -1)
    new_mean, new_m2 = newer[MEAN:].chunk(2)
    shift = new_mean - mean
    m2 = m2 * decay + new_m2 + shift * shift * (kept * added / count)
    decayed = older[..., DECAYED, None] * decay
    return torch.cat([count, decayed, mean + shift * (added / count), m2], -1)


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
    for row in table:
        kept = row[COUNT] * decay
        count = kept + added
        for j in range(size):
            shift = means[j] - row[MEAN + j]
            spread = squares[j] + shift * shift * (kept * added / count)
            row[MEAN + j] += shift * (added / count)
            row[MEAN + size + j] = row[MEAN + size + j] * decay + spread
        row[COUNT] = count
        row[DECAYED] *= decay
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
        mean[j] = table[TOTAL, MEAN + j] if centre else 0.0
        gain[j] = 1 / math.sqrt((table[TOTAL, MEAN + size + j] / count if count > 0 else 1) + eps)
    for i in range(samples.size // max(size, 1)):
        for j in range(size):
            value = (samples[i * size + j] - mean[j]) * gain[j]
            out[i * size + j] = clip if value > clip else -clip if value < -clip else value
