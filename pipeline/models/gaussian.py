"""The last layer of an actor for a continuous action, and the distributions that it gives.

They skip torch's broadcasting and validation, which cost more than a small network. Each gives one
log-probability and one entropy for a whole action.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from pipeline.keys import Key
from pipeline.models.encoder import LAST_GAIN, orthogonal
from pipeline.specs import TensorSpec
from pipeline.specs.spec import bounds_of, effective

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_NO_BOUND = 1e18  # Envs write the largest float32 for infinity.
_EDGE = 1 - 1e-5  # Beyond this, float32 cannot tell what tanh was given.
_QUADRATURE_POINTS = 16


class GaussianHead(nn.Module):
    """A mean from the features, and a learned deviation that is the same in every state.

    Both are in units in which the action's bounds are -1 and 1.
    """

    centre: Tensor
    scale: Tensor
    bounds: Tensor
    quadrature: Tensor

    def __init__(self, key: Key, spec: TensorSpec, width: int, std: float, squash: bool) -> None:
        super().__init__()
        self.shape, self.dtype, self.squash = spec.shape, spec.dtype, squash
        self.linear = orthogonal(nn.Linear(width, spec.shape.numel()), LAST_GAIN)
        self.log_std = nn.Parameter(torch.full([spec.shape.numel()], math.log(std)))
        low, high = _bounds(spec)
        is_closed = (high - low).isfinite()
        if squash and not is_closed.all():
            raise ValueError(f"squash needs finite bounds, but {key!r} is {effective(spec)}.")
        centre = torch.where(
            is_closed, (low + high) / 2, torch.zeros_like(low).clamp(low + 1, high - 1)
        )
        self.register_buffer("centre", centre.float())
        scale = torch.where(is_closed & (high > low), (high - low) / 2, 1)
        self.register_buffer("scale", scale.float())
        self.register_buffer("bounds", torch.stack([low, high]).to(spec.dtype), persistent=False)
        points, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_POINTS)
        quadrature = torch.tensor(np.stack([points, weights / weights.sum()]), dtype=torch.float32)
        self.register_buffer("quadrature", quadrature, persistent=False)
        self.register_load_state_dict_pre_hook(_add_missing_units)
        self.register_load_state_dict_post_hook(_note_units)
        _note_units(self)

    def forward(self, features: Tensor) -> Distribution:
        return self.distribution(self.linear(features))

    def distribution(self, loc: Tensor) -> Distribution:
        """Return the distribution for the outputs of ``linear``."""
        if self.squash:
            return _Squashed(loc, self.log_std, self)
        if self.has_plain_units:
            return _Gaussian(loc, self.log_std, self)
        loc = self.centre.addcmul(loc, self.scale)
        return _Gaussian(loc, self.log_std + self.scale.log(), self)


def _bounds(spec: TensorSpec) -> tuple[Tensor, Tensor]:
    """Return the bounds that the chain clips each element to, which are infinite if it does not."""
    given = bounds_of(effective(spec).to("cpu")) or (
        torch.tensor(-math.inf),
        torch.tensor(math.inf),
    )
    low, high = (side.double().expand(spec.shape).flatten() for side in given)
    return low.where(low > -_NO_BOUND, -math.inf), high.where(high < _NO_BOUND, math.inf)


def _add_missing_units(head: GaussianHead, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights that were saved without a centre and a scale are in the action's own units."""
    if f"{prefix}log_std" in state:
        state.setdefault(f"{prefix}centre", torch.zeros_like(head.centre))
        state.setdefault(f"{prefix}scale", torch.ones_like(head.scale))


def _note_units(head: Any, *_: Any) -> None:
    head.has_plain_units = not head.centre.any() and bool((head.scale == 1).all())


class _Gaussian(Distribution):
    def __init__(self, loc: Tensor, log_std: Tensor, head: GaussianHead) -> None:
        self.loc, self.log_std, self.head = loc, log_std, head
        self._is_vector = len(head.shape) == 1 and head.dtype is loc.dtype
        super().__init__(loc.shape[:-1], head.shape, validate_args=False)

    def _as_action(self, flat: Tensor) -> Tensor:
        if self._is_vector:
            return flat
        return flat.reshape(flat.shape[:-1] + self.event_shape).to(self.head.dtype)

    def _as_vector(self, action: Tensor) -> Tensor:
        if self._is_vector:
            return action
        batch = action.shape[: action.ndim - len(self.event_shape)]
        return action.reshape(*batch, len(self.log_std)).to(self.loc.dtype)

    @property
    def mode(self) -> Tensor:
        return self._as_action(self.loc)

    def sample(self, sample_shape: object = ()) -> Tensor:
        loc = self.loc.expand(*sample_shape, *self.loc.shape) if sample_shape else self.loc  # type: ignore[misc]
        return self._as_action(loc.addcmul(torch.randn_like(loc), self.log_std.exp()).detach())

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._as_vector(value) - self.loc) / self.log_std.exp()
        return -self.log_std.addcmul(z, z, value=0.5).sum(-1) - z.shape[-1] * _LOG_SQRT_TAU

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_TAU)).sum().expand(self.batch_shape)


class _Squashed(_Gaussian):
    """The tanh of a Gaussian, stretched to the action's bounds."""

    def _as_action(self, flat: Tensor) -> Tensor:
        head = self.head
        stretched = head.centre.addcmul(flat.tanh(), head.scale).to(head.dtype)
        return super()._as_action(stretched.clamp(head.bounds[0], head.bounds[1]))

    def log_prob(self, value: Tensor) -> Tensor:
        head, std = self.head, self.log_std.exp()
        squashed = (self._as_vector(value) - head.centre) / head.scale
        drawn = squashed.clamp(-_EDGE, _EDGE).atanh()
        z = (drawn - self.loc) / std
        inside = -self.log_std.addcmul(z, z, value=0.5) - _LOG_SQRT_TAU - _log_slope(drawn)
        # All draws beyond the edge give one action, which so has the probability of that tail.
        at_edge = torch.special.log_ndtr(-z * squashed.sign())
        return torch.where(squashed.abs() < _EDGE, inside - head.scale.log(), at_edge).sum(-1)

    def entropy(self) -> Tensor:
        points, weights = self.head.quadrature
        drawn = self.loc.unsqueeze(-1) + self.log_std.exp().unsqueeze(-1) * points
        return super().entropy() + (_log_slope(drawn) @ weights + self.head.scale.log()).sum(-1)


def _log_slope(x: Tensor) -> Tensor:
    """``log(1 - tanh(x) ** 2)``, without rounding to the log of 0."""
    return 2 * (math.log(2) - x - functional.softplus(-2 * x))
