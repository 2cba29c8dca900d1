"""Primitives for running moments: adding samples to a table, and standardising by it.

The moments of one entry are a float64 table. Row TOTAL covers everything seen, and row UNSENT what
has been seen since the last exchange with other processes. A row holds the weight of its samples,
the factor by which older samples have decayed meanwhile, and from MEAN on the means followed by the
sums of squared deviations.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays.jit import Kernel
from pipeline.arrays.values import Array

TOTAL, UNSENT = 0, 1
COUNT, DECAYED, MEAN = 0, 1, 2

# What is scaled but not centred needs a deviation, also where it hardly varies. In units of the
# squared mean, a variance up to the first counts as none, and then as 1; any other as at least the
# second.
_NO_VARIANCE, _LEAST_VARIANCE = 1e-12, 1e-2
_LANES = 64
_MISFIT = "The samples do not have the shape of their statistics."
LARGEST = 1e150  # The square of a larger sample could overflow.

Summary = tuple[Tensor, Tensor, Tensor]  # A count, means, and sums of squared deviations.


def _merged(
    count: Array, mean: Array, m2: Array, added: Array, new_mean: Array, new_m2: Array, decay: float
) -> tuple[Array, Array]:
    """Return the mean and the sum of squared deviations of decayed old samples and new ones.

    This is the pairwise update of Chan, Golub and LeVeque, which stays exact at large offsets.
    It takes tensors, and inside kernels numbers.
    """
    kept = count * decay
    share = added / (kept + added)
    shift = new_mean - mean
    return mean + shift * share, m2 * decay + new_m2 + shift * shift * (kept * share)


# On tensors.


def summary_of(samples: Tensor, mask: Tensor | None) -> Summary:
    """Summarise those of the ``[n, size]`` samples that an ``[n, 1]`` mask chooses."""
    if mask is None:
        mean = samples.mean(0)
        return mean.new_full((), len(samples)), mean, (samples - mean).square().sum(0)
    # Chosen by where, and not by a product, since NaN times zero is NaN.
    count = mask.sum(dtype=torch.float64)
    mean = torch.where(mask, samples, 0).sum(0) / count.clamp(min=1)
    return count, mean, torch.where(mask, samples - mean, 0).square().sum(0)


def add_summary(table: Tensor, summary: Summary, decay: float) -> None:
    added, mean, m2 = summary
    count, decayed, old_mean, old_m2 = table.split([1, 1, len(mean), len(mean)], -1)
    mean, m2 = _merged(count, old_mean, old_m2, added, mean, m2, decay)
    new = torch.cat([count * decay + added, decayed * decay, mean, m2], -1)
    table.copy_(torch.where(added > 0, new, table))


def mean_and_variance(table: Tensor) -> tuple[Tensor, Tensor]:
    """Before the first sample, they are 0 and 1."""
    row = table[TOTAL]
    mean, m2 = row[MEAN:].chunk(2)
    return mean, torch.where(row[COUNT] > 0, m2 / row[COUNT], 1.0)


def deviation(table: Tensor, centre: bool, eps: float) -> Tensor:
    mean, var = mean_and_variance(table)
    if not centre:
        square = mean.square()
        var = square.where(var <= _NO_VARIANCE * square, var.maximum(_LEAST_VARIANCE * square))
    return (var + eps).sqrt()


# On arrays.


def _merge_into(
    table: np.ndarray, added: float, decay: float, means: np.ndarray, squares: np.ndarray
) -> None:
    """Merge the moments of ``added`` samples into each row of a table. One has no squares."""
    size = (table.shape[1] - MEAN) // 2
    for row in table:
        count = row[COUNT]
        for j in range(size):
            new_m2 = squares[j] if len(squares) else 0.0
            row[MEAN + j], row[MEAN + size + j] = _merged(
                count, row[MEAN + j], row[MEAN + size + j], added, means[j], new_m2, decay
            )
        row[COUNT] = count * decay + added
        row[DECAYED] *= decay


def _add_samples(table: np.ndarray, batch: np.ndarray, decay: float) -> bool:
    """Add samples to a table. If they are not finite, return False and add none."""
    samples, size = batch.ravel(), (table.shape[1] - MEAN) // 2
    if size == 0 or samples.size == 0:
        return True
    if samples.size % size:
        raise ValueError(_MISFIT)
    if samples.size == size:  # One sample needs no sums, and so no memory for them.
        for x in samples:
            if not abs(x) < LARGEST:
                return False
        _merge_into(table, 1, decay, samples, samples[:0])
        return True
    added = samples.size // size
    # The sums are of the offsets from the first sample, which keeps them exact in one pass. Short
    # samples are summed several at a time, in lanes that the compiler can vectorise.
    width = size * max(min(added, _LANES // size), 1)
    origin, means, squares = np.zeros((3, width))
    for j in range(width):
        origin[j] = samples[j] if j < size else origin[j - size]
    for start in range(0, samples.size, width):
        for j in range(np.uint64(min(width, samples.size - start))):
            offset = samples[np.uint64(start) + j] - origin[j]
            means[j] += offset
            squares[j] += offset * offset
    for j in range(width - 1, size - 1, -1):
        means[j - size] += means[j]
        squares[j - size] += squares[j]
    for j in range(size):
        if not (math.isfinite(squares[j]) and abs(origin[j]) < LARGEST):
            return False
        shift = means[j] / added
        means[j], squares[j] = origin[j] + shift, max(squares[j] - means[j] * shift, 0.0)
    _merge_into(table, added, decay, means, squares)
    return True


merge_into = Kernel(_merge_into, _merged)
add_samples = Kernel(_add_samples, _merge_into, _merged)


def _line(table: np.ndarray, j: int, centre: bool, eps: float) -> tuple[float, float]:
    """Return what to subtract from element ``j``, and what to multiply it by."""
    count, mean = table[TOTAL, COUNT], table[TOTAL, MEAN + j]
    var = table[TOTAL, (table.shape[1] + MEAN) // 2 + j] / count if count > 0 else 1.0
    if not centre:
        square, mean = mean**2, 0.0
        var = square if var <= _NO_VARIANCE * square else max(var, _LEAST_VARIANCE * square)
    return mean, 1 / math.sqrt(var + eps)


def _clipped(value: float, clip: float) -> float:
    return clip if value > clip else -clip if value < -clip else value


def _standardise(
    table: np.ndarray, batch: np.ndarray, result: np.ndarray, centre: bool, eps: float, clip: float
) -> None:
    """Write samples to ``result``, less the mean, over the deviation and clipped."""
    size, samples, out = (table.shape[1] - MEAN) // 2, batch.ravel(), result.ravel()
    if size and samples.size % size:
        raise ValueError(_MISFIT)
    if samples.size <= size:
        for j in range(samples.size):
            mean, gain = _line(table, j, centre, eps)
            out[j] = _clipped((samples[j] - mean) * gain, clip)
        return
    width = size * max(_LANES // size, 1)
    means, gains = np.empty((2, width))
    for j in range(width):
        means[j], gains[j] = (
            _line(table, j, centre, eps) if j < size else (means[j - size], gains[j - size])
        )
    for start in range(0, samples.size, width):
        for j in range(np.uint64(min(width, samples.size - start))):
            at = np.uint64(start) + j
            out[at] = _clipped((samples[at] - means[j]) * gains[j], clip)


standardise = Kernel(_standardise, _line, _clipped)
