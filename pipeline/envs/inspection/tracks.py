"""Running figures of one entry at one stage of a chain."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.specs import Bounded, TensorSpec
from pipeline.specs.spec import bounds_of, effective

_HISTOGRAM_VALUES = 50_000


@dataclass(frozen=True)
class Values:
    """What one entry held. The first four figures are over all its finite values.

    Attributes:
        at_limit: The share of values at or beyond a bound, or ``None`` if it has none.
        constant, non_finite: The indices, in the flattened entry, of the elements that never
            changed, and of those that were NaN or infinite at some time.
        sample: Some finite values, drawn evenly from all.
        last: The last value of one env.
    """

    min: float
    max: float
    mean: float
    std: float
    at_limit: float | None
    constant: list[int]
    non_finite: list[int]
    spec: TensorSpec = field(repr=False)
    sample: Tensor = field(repr=False)
    last: Tensor = field(repr=False)


class Track:
    """Takes an entry's values batch by batch, in memory that does not grow with their number."""

    def __init__(self, spec: TensorSpec, batches: int) -> None:
        self._spec, size = spec, spec.shape.numel()
        limited = effective(spec)
        has_limits = isinstance(limited, Bounded) and limited.dtype.is_floating_point
        self._limits: list[Tensor] = []
        if has_limits and (bounds := bounds_of(limited)):
            self._limits = [side.double().flatten() for side in bounds]
        self._least = torch.full([size], math.inf, dtype=torch.float64)
        self._greatest = -self._least
        self._is_broken = torch.zeros(size, dtype=torch.bool)
        self._parts: list[tuple[int, float, float]] = []  # Each batch's count, mean and variance.
        self._at_limit = self._rows = 0
        self._samples: list[Tensor] = []
        self._per_batch = max(_HISTOGRAM_VALUES // batches, 1)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, value: Tensor) -> None:
        if not value.numel():
            return
        x = value.reshape(-1, len(self._least)).cpu()
        self._last, self._rows = x[-1].reshape(self._spec.shape), self._rows + len(x)
        x = x.double()
        least, greatest, finite = x, x, x.flatten()
        if not x.sum().isfinite():
            is_finite = x.isfinite()
            self._is_broken |= ~is_finite.all(0)
            least, greatest = x.where(is_finite, math.inf), x.where(is_finite, -math.inf)
            finite = x[is_finite]
        self._least = self._least.minimum(least.amin(0))
        self._greatest = self._greatest.maximum(greatest.amax(0))
        if self._limits:
            self._at_limit += int(
                ((least <= self._limits[0]) | (greatest >= self._limits[1])).sum()
            )
        if len(finite):
            variance, mean = torch.var_mean(finite, correction=0)
            self._parts.append((len(finite), float(mean), float(variance)))
            drawn = torch.randint(len(finite), [self._per_batch], generator=self._generator)
            self._samples.append(finite if len(finite) <= len(drawn) else finite[drawn])

    def values(self) -> Values | None:
        """Return the figures, unless nothing has come this far."""
        if not self._rows:
            return None
        counts, means, variances = torch.tensor(self._parts, dtype=torch.float64).reshape(-1, 3).T
        mean = (counts * means).sum() / counts.sum()
        variance = (counts * (variances + (means - mean) ** 2)).sum() / counts.sum()
        is_limited = any(side.isfinite().any() for side in self._limits)
        is_constant = (self._least == self._greatest) & ~self._is_broken & (self._rows > 1)
        return Values(
            min=float(self._least.min()) if self._parts else math.nan,
            max=float(self._greatest.max()) if self._parts else math.nan,
            mean=float(mean),
            std=float(variance.sqrt()),
            at_limit=self._at_limit / (self._rows * len(self._least)) if is_limited else None,
            constant=is_constant.nonzero()[:, 0].tolist(),
            non_finite=self._is_broken.nonzero()[:, 0].tolist(),
            spec=self._spec,
            sample=torch.cat([torch.empty(0, dtype=torch.float64), *self._samples]),
            last=self._last,
        )
