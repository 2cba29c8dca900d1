"""Expressing each old input of a layer as an affine function of its new inputs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline import limits

_ROUNDING = 1e-5  # Of a value's size: some float32 operations leave less than this.
_LEAST_DISTINCT = 8  # A column with fewer values is a choice or a flag, and not a clipped number.
_RIDGE, _NO_RIDGE = 1e-6, 1e-12
_BLOCK = 1024


class Samples(NamedTuple):
    """The same states as ``[samples, columns]`` of float64, before and after an edit."""

    old: Tensor
    new: Tensor


class AffineMap(NamedTuple):
    """Old column ``j`` is ``scale[j] * new[source[j]] + offset[j]``.

    Attributes:
        source: -1 where no one column gives it.
        mixed, weights: The old columns that are sums of several new ones instead, and as
            ``[new, mixed]`` the factors of those.
    """

    source: Tensor
    scale: Tensor
    offset: Tensor
    mixed: Tensor
    weights: Tensor

    def old_from(self, new: Tensor) -> Tensor:
        old = new[:, self.source] * self.scale + self.offset
        return old.index_add(1, self.mixed, new @ self.weights)

    def folded(self, weight: Tensor) -> Tensor:
        """Return a layer's ``[..., new]`` weights, given those for the old columns."""
        mixed = weight[..., self.mixed] @ self.weights.T
        return mixed.index_add(-1, self.source.clamp_min(0), weight * self.scale)

    def unexplained(self, held_out: Samples, variances: Tensor) -> float:
        """Return the greatest share of an old column's variance that this map misses."""
        errors = (self.old_from(held_out.new) - held_out.old).square().mean(0)
        errors = errors.where(errors.sqrt() > _ROUNDING * (_size(held_out.old) + 1e-3), 0)
        return float((errors / variances).nan_to_num(0).clamp_max(1).max())


def fit_affine(real: Samples, made_up: Samples) -> AffineMap:
    """Find exact relations on all samples, and fit what is left on the real ones.

    Stacked frames are nearly collinear, so least squares alone would spread a column's weight over
    its neighbours. That is harmless on the samples, and wrong in states that are unlike them.
    """
    every = Samples(*(torch.cat(pair) for pair in zip(real, made_up)))
    source, scale, offset = single_columns(every)
    is_constant = (every.old == every.old[0]).all(0)
    _place_constants(every, is_constant, source, scale, offset)
    mixed = ((source < 0) & ~is_constant).nonzero()[:, 0]
    weights = every.new.new_zeros(every.new.shape[1], len(mixed))
    if len(mixed):
        limits.check_limit("The number of inputs to fit", len(weights), limits.FITTED_INPUTS)
        weights, offset[mixed] = _several_columns(
            *(Samples(each.old[:, mixed], each.new) for each in (every, real))
        )
    return AffineMap(source, scale, offset, mixed, weights)


def single_columns(samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """Return for each old column the new one that equals it up to a scale and an offset."""
    old, standard = samples.old, _standardised(samples.new)[0]
    blocks = (_standardised(block)[0] for block in old.split(_BLOCK, 1))
    source = torch.cat([(block.T @ standard).abs().argmax(1) for block in blocks])
    new = samples.new[:, source]
    scale, offset, is_exact = _lines(old, new, torch.ones_like(old, dtype=torch.bool))
    again = (~is_exact).nonzero()[:, 0]
    old, new = old[:, again], new[:, again]
    scale[again], offset[again], is_exact[again] = _lines(
        old, new, ~(_clipped(old) | _clipped(new))
    )
    return source.where(is_exact, -1), scale.where(is_exact, 0), offset.where(is_exact, 0)


def _lines(old: Tensor, new: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit each old column to the new one in its place. Also say whether that is exact."""

    def mean(x: Tensor) -> Tensor:
        return (x * counted).sum(0) / counted.sum(0)

    x, y = new - mean(new), old - mean(old)
    scale = mean(x * y) / mean(x * x)
    error, spread = mean((y - scale * x).square()).sqrt(), mean(y * y).sqrt()
    size = mean(old * old).sqrt() + scale.abs() * mean(new * new).sqrt()
    is_exact = (error <= _ROUNDING * size) & (error < 0.01 * spread)
    is_exact &= counted.sum(0) >= _LEAST_DISTINCT
    return scale, mean(old) - scale * mean(new), is_exact


def _place_constants(
    samples: Samples, is_constant: Tensor, source: Tensor, scale: Tensor, offset: Tensor
) -> None:
    """No sample tells constant columns apart, so each is taken to move as its neighbours did."""
    first_old, first_new = samples.old[0], samples.new[0]
    free = set((samples.new == first_new).all(0).nonzero()[:, 0].tolist())
    matched = (source >= 0).nonzero()[:, 0]
    for column in is_constant.nonzero()[:, 0].tolist():
        neighbours = [*matched[matched < column][-1:], *matched[matched > column][:1]]
        places = [*(int(column + source[each] - each) for each in neighbours), column]
        place = next((each for each in places if each in free), None)
        offset[column] = first_old[column]
        if place is not None:
            free.remove(place)
            source[column], scale[column] = place, 1.0
            offset[column] -= first_new[place]


def _several_columns(every: Samples, real: Samples) -> tuple[Tensor, Tensor]:
    every, real = _unclipped(every), _unclipped(real)
    weights, offset = _least_squares(real, _RIDGE)
    if len(every.new) > 2 * every.new.shape[1]:  # With fewer samples, anything would be exact.
        exact_weights, exact_offset = _least_squares(every, _NO_RIDGE)
        error = _size(every.new @ exact_weights + exact_offset - every.old)
        is_exact = error <= _ROUNDING * (_size(every.old) + _size(every.new) @ exact_weights.abs())
        weights = exact_weights.where(is_exact, weights)
        offset = exact_offset.where(is_exact, offset)
    return weights, offset


def _least_squares(samples: Samples, ridge: float) -> tuple[Tensor, Tensor]:
    (x, deviation), mean = _standardised(samples.new), samples.old.mean(0)
    gram = x.T @ x / len(x) + ridge * torch.eye(x.shape[1], dtype=x.dtype)
    weights = torch.linalg.solve(gram, x.T @ (samples.old - mean) / len(x)) / deviation[:, None]
    return weights, mean - samples.new.mean(0) @ weights


def _unclipped(samples: Samples) -> Samples:
    """Return the samples that no clip has touched, if they are enough for a fit."""
    rows = ~(_clipped(samples.old).any(1) | _clipped(samples.new).any(1))
    is_enough = rows.sum() > max(4 * samples.new.shape[1], len(rows) // 10)
    return Samples(samples.old[rows], samples.new[rows]) if is_enough else samples


def _clipped(x: Tensor) -> Tensor:
    """A clip leaves many values at the greatest or the least of a column that otherwise varies."""
    ordered = x.sort(0).values
    varies = (ordered.diff(dim=0) != 0).sum(0) >= _LEAST_DISTINCT + 2
    at_least, at_greatest = x == ordered[0], x == ordered[-1]
    return varies & (at_least & (at_least.sum(0) > 1) | at_greatest & (at_greatest.sum(0) > 1))


def _standardised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return it with each column's deviation, which is infinite for a constant one."""
    deviation, mean = torch.std_mean(x, 0, correction=0)
    deviation = deviation.where((x != x[0]).any(0), torch.inf)
    return (x - mean) / deviation, deviation


def _size(x: Tensor) -> Tensor:
    return x.square().mean(0).sqrt()
