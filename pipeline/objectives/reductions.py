"""Means and deviations over the valid entries, which neither overflow nor lose small values."""

from __future__ import annotations

import torch
from torch import Tensor

__all__: list[str] = []


def widened(values: Tensor) -> Tensor:
    """Return ``values`` in at least float32. A sum or a square of halves soon overflows."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def mean(values: Tensor, valid: Tensor | None) -> Tensor:
    """Return the mean in at least float32. It is 0 if nothing is valid."""
    if valid is None:
        return widened(values).mean()
    return torch.where(valid, widened(values), 0).sum() / valid.sum().clamp_min(1)


def magnitude(values: Tensor) -> Tensor:
    """Return a power of two near the largest value. Division by it is exact, and squares fit."""
    largest = values.detach().abs().amax() if values.numel() else values.new_ones(())
    power = (largest.log2().floor() - 1).exp2().clamp_min(torch.finfo(values.dtype).tiny)
    return torch.where(largest > 0, power, 1)


def centred(values: Tensor, valid: Tensor | None) -> Tensor:
    """Return ``values`` less their mean. Constant ones give exact zeros, whatever the rounding."""
    if not values.numel():
        return values
    counted = values if valid is None else torch.where(valid, values, -torch.inf)
    shifted = values - counted.detach().amax().nan_to_num(neginf=0)
    shifted = shifted - mean(shifted, valid)
    return shifted if valid is None else torch.where(valid, shifted, 0)
