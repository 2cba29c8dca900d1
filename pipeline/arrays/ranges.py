"""Exact quantiles near both ends, of more samples than are kept."""

from __future__ import annotations

import numpy as np


class Extremes:
    """Keeps the ``rank + 1`` least and greatest values of each element, in linear time.

    >>> extremes = Extremes(rank=1)
    >>> extremes.add(np.array([3, 9]))
    >>> extremes.add(np.array([-50, 4, 5]))
    >>> extremes.ends().tolist()
    [-50.0, 3.0, 5.0, 9.0]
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

    def ends(self) -> np.ndarray:
        """Return the least, the values of that rank from below and from above, and the greatest."""
        every = self._partitioned()
        inner = every[..., self._rank], every[..., -1 - self._rank]
        return np.stack([every.min(-1), *inner, every.max(-1)]).astype(np.float64)

    def _partitioned(self) -> np.ndarray:
        every, rank = np.concatenate(self._parts, -1), self._rank
        every.partition(rank)  # With two ranks in one call, NumPy takes a far slower way.
        if (above := every[..., rank + 1 :]).shape[-1] > rank:
            above.partition(above.shape[-1] - 1 - rank)
        return every
