"""Exact quantiles near both ends, of more samples than are kept."""

from __future__ import annotations

import numpy as np


class Extremes:
    """Keeps the ``rank + 1`` least and greatest values of each element, in linear time.

    >>> extremes = Extremes(rank=1)
    >>> extremes.add(np.array([3, 9]))
    >>> extremes.add(np.array([-50, 4, 5]))
    >>> extremes.range().tolist()
    [3.0, 5.0]
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._parts: list[np.ndarray] = []
        self._count = 0

    def add(self, samples: np.ndarray) -> None:
        """Take ``[n, *shape]`` samples."""
        self._parts.append(np.moveaxis(samples, 0, -1).copy())
        self._count += len(samples)
        kept = self._rank + 1
        if self._count >= 4 * kept:
            every = self._partitioned()
            self._parts = [every[..., :kept].copy(), every[..., -kept:].copy()]
            self._count = 2 * kept

    def range(self) -> np.ndarray:
        """Return the values of that rank from below and from above, moved apart if they are one."""
        every = self._partitioned()
        ends = np.stack([every[..., self._rank], every[..., -1 - self._rank]]).astype(np.float64)
        is_one = ends[0] == ends[1]
        margins = np.zeros(is_one.shape)
        margins[is_one] = _usual_distance(every[is_one], ends[0][is_one])
        return np.stack([ends[0] - margins, ends[1] + margins])

    def _partitioned(self) -> np.ndarray:
        every, rank = np.concatenate(self._parts, -1), self._rank
        every.partition(rank)  # With two ranks in one call, NumPy takes a far slower way.
        if (above := every[..., rank + 1 :]).shape[-1] > rank:
            above.partition(above.shape[-1] - 1 - rank)
        return every


def _usual_distance(values: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return for each row the median distance of the values that are not its centre.

    Without any it is 1, or as much more as a huge centre needs to be changed by it.
    """
    distances = np.abs(values - centres[:, None])
    counts = np.count_nonzero(distances, -1)
    distances.sort()
    medians = distances[np.arange(len(counts)), -1 - counts // 2]
    return np.where(counts > 0, medians, np.maximum(1, np.abs(centres) * 2**-24))
