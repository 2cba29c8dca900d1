"""The figures of a PPO update over the samples of all ranks, from sums in float64."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.keys import VALID, Frame
from pipeline.objectives.advantages import MIN_STD
from pipeline.train.ranks import Ranks


class _Pooled(NamedTuple):
    """``share`` is this rank's part of the samples, and ``variance`` is that of the population."""

    samples: Tensor
    share: Tensor
    mean: Tensor
    variance: Tensor


def _pooled(ranks: Ranks, columns: list[tuple[Tensor, Tensor | None]]) -> list[_Pooled]:
    """Return the moments of several sets of values, each with its ``valid``, in one collective."""
    own = torch.stack([_sums(values, valid) for values, valid in columns])
    count, total, squares = ranks.sum(own).T
    share, mean, mean_square = (x / count.clamp_min(1) for x in (own[:, 0], total, squares))
    variance = (mean_square - mean.square()).clamp_min(0)
    return [_Pooled(*each) for each in zip(count, share, mean, variance)]


def _sums(values: Tensor, valid: Tensor | None) -> Tensor:
    counted = torch.ones_like(values, dtype=torch.bool) if valid is None else valid
    kept = values.double().where(counted, 0)
    return torch.stack([counted.sum(dtype=torch.float64), kept.sum(), kept.square().sum()])


def judged(
    ranks: Ranks, entropy: Tensor, value: Tensor, target: Tensor, valid: Tensor | None
) -> dict[str, Tensor]:
    """Return the mean entropy and the explained variance."""
    columns = [(each, valid) for each in (entropy, target - value, target)]
    entropies, errors, targets = _pooled(ranks, columns)
    variance = targets.variance.where(targets.variance > 0, torch.finfo(target.dtype).eps)
    return {"entropy": entropies.mean, "explained_variance": 1 - errors.variance / variance}


def standardised_advantages(
    ranks: Ranks, samples: Frame, minibatches: list[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Return for the rows of each minibatch their advantages, and this rank's share of it."""
    valid = samples.get(VALID)
    columns = [(samples["advantage"][x], None if valid is None else valid[x]) for x in minibatches]
    results = []
    for (advantage, _), (count, share, mean, variance) in zip(columns, _pooled(ranks, columns)):
        std = (variance * count / (count - 1).clamp_min(1)).sqrt().clamp_min(MIN_STD)
        standard = ((advantage - mean) / std).where(count > 1, advantage)
        results.append((standard.to(advantage.dtype), share.to(advantage.dtype)))
    return results
