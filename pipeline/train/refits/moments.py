"""Carrying an optimiser's state over to refitted parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.train.refits.affine import AffineMap, Samples

# A state of an optimiser, such as Adam's exp_avg, by parameter.
Moments = Mapping[nn.Parameter, Tensor]


class Columns(NamedTuple):
    """Where the columns of a weight have gone, and by what factor their gradients have grown."""

    old: Tensor
    new: Tensor
    growth: Tensor
    width: int

    @classmethod
    def of(cls, affine: AffineMap, samples: Samples) -> Columns:
        old = (affine.source >= 0).nonzero()[:, 0]
        new = affine.source[old]
        # A weight's gradient is proportional to its input.
        ratio = samples.new.square().mean(0)[new] / samples.old.square().mean(0)[old]
        size = ratio.sqrt().where(ratio.isfinite() & (ratio > 0), 1 / affine.scale[old].abs())
        return cls(old, new, size * affine.scale[old].sign(), samples.new.shape[1])

    def moved(self, moment: Tensor, is_squared: bool) -> Tensor:
        growth = (self.growth.square() if is_squared else self.growth).to(moment)
        carried = moment.movedim(1, -1)[..., self.old] * growth
        # Under an old step count, a second moment of zero would give far too large steps.
        fill = (carried if carried.numel() else moment).mean() if is_squared else 0.0
        result = moment.new_zeros(*carried.shape[:-1], self.width) + fill
        result[..., self.new] = carried
        return result.movedim(-1, 1).contiguous()


class Changes:
    """What a refit has done to parameters.

    Attributes:
        origins: For a parameter that is a copy, the original.
        columns: For a weight that a map was folded into.
    """

    def __init__(self) -> None:
        self.origins: dict[nn.Parameter, nn.Parameter] = {}
        self.columns: dict[nn.Parameter, Columns] = {}

    def moment_of(self, parameter: nn.Parameter, name: str, earlier: Moments) -> Tensor:
        """Return a parameter's part of the optimiser's state ``name``."""
        is_squared = "sq" in name or name in ("sum", "exp_inf")
        moment = earlier.get(self.origins.get(parameter, parameter))
        if moment is None:
            every = torch.cat([each.reshape(-1) for each in earlier.values()])
            return torch.zeros_like(parameter) + (every.mean() if is_squared else 0.0)
        columns = self.columns.get(parameter)
        return moment.clone() if columns is None else columns.moved(moment, is_squared)

    def update(self, optimizer: torch.optim.Optimizer, added: list[nn.Parameter]) -> None:
        """Bring a torch optimiser up to date. It starts afresh with the ``added`` parameters."""
        for parameter in self.columns:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim == parameter.ndim:
                    state[name] = self.moment_of(parameter, name, {parameter: value})
        optimizer.param_groups[0]["params"] += added
