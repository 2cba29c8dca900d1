"""The tables in which running moments are kept, and the arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from pipeline.arrays import Array, as_tensor, first_non_finite_row
from pipeline.errors import NonFiniteError
from pipeline.jit import compiled
from pipeline.keys import Frame, Key
from pipeline.specs import TensorSpec

# The moments of one key are a table. Row TOTAL covers everything seen, and row UNSENT what has
# been seen since the last exchange with other processes. A row holds the weight of its samples,
# the factor by which older samples have decayed meanwhile, and from MEAN on the means followed by
# the sums of squared deviations.
TOTAL, UNSENT = 0, 1
COUNT, DECAYED, MEAN = 0, 1, 2
_LANES = 64


class Moments:
    """The inside of a ``Statistics`` object.

    Attributes:
        shapes: Of one sample, by key.
        views: The tables that are on the CPU, as NumPy arrays on the same memory.
        agreed: The totals that all ranks had in common at their last exchange.
        resets: How often everything has been forgotten.
    """

    def __init__(self, decay: float = 1.0) -> None:
        self.decay = decay
        self.shapes: dict[Key, torch.Size] = {}
        self.tables: dict[Key, torch.Tensor] = {}
        self.views: dict[Key, np.ndarray] = {}
        self.agreed: dict[Key, np.ndarray] = {}
        self.resets = 0

    def learned_keys(self) -> list[Key]:
        return [
            key
            for key, table in self.tables.items()
            if self.views.get(key, table)[TOTAL, COUNT] > 0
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
        if self.shapes.get(key) != shape:
            # A table outlives the inference mode of whichever call happened to create it.
            with torch.inference_mode(False):
                table = torch.zeros(2, MEAN + 2 * shape.numel(), dtype=torch.float64, device=device)
            table[:, DECAYED] = 1
            self.shapes[key], self.tables[key] = shape, table
            self.views.pop(key, None)
            self.agreed.pop(key, None)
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

        def restore() -> None:
            self.resets = resets
            for mapping, earlier in zip(mappings, copies):
                mapping.clear()
                mapping.update(earlier)
            for table, values in contents:
                table.copy_(values)

        return restore

    def add_tensors(self, values: Mapping[Key, torch.Tensor]) -> None:
        """Add samples that fit their shapes. If any is not finite, add none."""
        batches = {}
        for key, value in values.items():
            samples = value.detach().to(self.tables[key]).reshape(-1, self.shapes[key].numel())
            mean = samples.mean(0)
            m2 = (samples - mean).square().sum(0)
            if not (mean + m2).isfinite().all():
                self._refuse(key, value)
            batches[key] = len(samples), mean, m2
        for key, (added, mean, m2) in batches.items():
            table = self.tables[key]
            count, decayed, old_mean, old_m2 = table.split([1, 1, len(mean), len(mean)], -1)
            mean, m2 = merged(count, old_mean, old_m2, added, mean, m2, self.decay)
            table.copy_(torch.cat([count * self.decay + added, decayed * self.decay, mean, m2], -1))

    def add_arrays(self, values: Mapping[Key, np.ndarray]) -> None:
        """``add_tensors`` for NumPy arrays."""
        add = compiled(_add_samples, merge_into, merged)
        if len(values) > 1:
            for key, value in values.items():
                if not add(self.views[key].copy(), value, self.decay):
                    self._refuse(key, value)
        for key, value in values.items():
            if not add(self.views[key], value, self.decay):
                self._refuse(key, value)

    def learner(self, key: Key, from_state: bool) -> Callable[[Frame, Any], None]:
        """Return ``add_arrays`` for one key as a ``learn`` hook, in the fewest calls."""
        add, views, decay = compiled(_add_samples, merge_into, merged), self.views, self.decay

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
        mean[j] = table[TOTAL, MEAN + j] if centre else 0.0
        gain[j] = 1 / math.sqrt((table[TOTAL, MEAN + size + j] / count if count > 0 else 1) + eps)
    for i in range(samples.size // max(size, 1)):
        for j in range(size):
            value = (samples[i * size + j] - mean[j]) * gain[j]
            out[i * size + j] = clip if value > clip else -clip if value < -clip else value
