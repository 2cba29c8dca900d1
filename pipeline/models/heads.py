"""The last layer of an actor for each kind of action, and the distribution that it gives.

The distributions skip torch's broadcasting and validation, which cost more than a small network.
Each gives one log-probability and one entropy for a whole action.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pipeline.keys import Key
from pipeline.models.encoder import orthogonal
from pipeline.specs import Binary, OneHot, TensorSpec
from pipeline.specs.spec import bounds_of

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_MOST_CHOICES = 2**16
# Small last weights make the first policy the same in every state.
_GAIN = 0.01


def make_head(key: Key, spec: TensorSpec, width: int, initial_std: float) -> nn.Module:
    if _is_continuous(spec):
        return GaussianHead(spec, width, initial_std)
    low, counts = _choices(spec)
    if not counts.numel() or counts.max() > _MOST_CHOICES:
        raise ValueError(f"The action {key!r} has too many integer values to choose from: {spec}.")
    return ChoiceHead(spec, width, low.long(), counts.long())


def describe_action(spec: TensorSpec) -> str:
    """Return all that a head assumes of its action. Equal descriptions are interchangeable."""
    if _is_continuous(spec):
        return f"{spec.dtype} numbers of shape {tuple(spec.shape)}"
    low, counts = (part.long().tolist() for part in _choices(spec))
    return f"{spec.dtype} of shape {tuple(spec.shape)} with {counts} choices from {low}"


def _is_continuous(spec: TensorSpec) -> bool:
    return spec.dtype.is_floating_point and not isinstance(spec, (Binary, OneHot))


def _choices(spec: TensorSpec) -> tuple[Tensor, Tensor]:
    """Return the lowest value of each element, and how many values it has."""
    if isinstance(spec, OneHot):
        return torch.zeros(spec.shape[:-1]), torch.full(spec.shape[:-1], spec.n)
    low, high = bounds_of(spec) or (torch.tensor(0), torch.tensor(math.inf))
    return low.double(), high.double() - low.double() + 1


class GaussianHead(nn.Module):
    """A mean from the features, and a learned deviation that is the same in every state."""

    def __init__(self, spec: TensorSpec, width: int, initial_std: float) -> None:
        super().__init__()
        self.shape, self.dtype = spec.shape, spec.dtype
        self.linear = orthogonal(nn.Linear(width, spec.shape.numel()), _GAIN)
        self.log_std = nn.Parameter(torch.full([spec.shape.numel()], math.log(initial_std)))

    def forward(self, features: Tensor) -> Distribution:
        return _Gaussian(self.linear(features), self.log_std, self.shape, self.dtype)


class _Gaussian(Distribution):
    def __init__(self, loc: Tensor, log_std: Tensor, shape: torch.Size, dtype: torch.dtype):
        self.loc, self.log_std, self.dtype = loc, log_std, dtype
        self._is_vector = len(shape) == 1 and dtype is loc.dtype
        super().__init__(loc.shape[:-1], shape, validate_args=False)

    def _as_action(self, flat: Tensor) -> Tensor:
        if self._is_vector:
            return flat
        return flat.reshape(flat.shape[:-1] + self.event_shape).to(self.dtype)

    @property
    def mode(self) -> Tensor:
        return self._as_action(self.loc)

    def sample(self, sample_shape: object = ()) -> Tensor:
        loc = self.loc.expand(*sample_shape, *self.loc.shape) if sample_shape else self.loc  # type: ignore[misc]
        return self._as_action(loc.addcmul(torch.randn_like(loc), self.log_std.exp()).detach())

    def log_prob(self, value: Tensor) -> Tensor:
        if not self._is_vector:
            batch = value.shape[: value.ndim - len(self.event_shape)]
            value = value.reshape(*batch, len(self.log_std)).to(self.loc.dtype)
        z = (value - self.loc) / self.log_std.exp()
        return -self.log_std.addcmul(z, z, value=0.5).sum(-1) - z.shape[-1] * _LOG_SQRT_TAU

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_TAU)).sum().expand(self.batch_shape)


class ChoiceHead(nn.Module):
    """Independent logits for each element of an integer, binary or one-hot action."""

    low: Tensor
    unused: Tensor

    def __init__(self, spec: TensorSpec, width: int, low: Tensor, counts: Tensor) -> None:
        super().__init__()
        self.shape, self.dtype, self.one_hot = spec.shape, spec.dtype, isinstance(spec, OneHot)
        self.grid = (*counts.shape, int(counts.max()))
        self.linear = orthogonal(nn.Linear(width, math.prod(self.grid)), _GAIN)
        # Elements with fewer choices than the rest get logits that never win. They are finite so
        # that the entropy has no 0 * inf.
        unused = -1e9 * (torch.arange(self.grid[-1]) >= counts.unsqueeze(-1))
        self.register_buffer("unused", unused, persistent=False)
        self.register_buffer("low", low, persistent=False)
        self.is_index = not (self.shape or low.any()) and self.dtype == torch.int64

    def forward(self, features: Tensor) -> Distribution:
        logits = self.linear(features)
        if not self.is_index:
            logits = logits.reshape(*logits.shape[:-1], *self.grid) + self.unused
        return _Choice(logits, self)


class _Choice(Distribution):
    def __init__(self, logits: Tensor, head: ChoiceHead) -> None:
        self.logits, self.head = logits, head
        super().__init__(logits.shape[: -len(head.grid)], head.shape, validate_args=False)

    def _best(self, scores: Tensor) -> Tensor:
        head, index = self.head, scores.argmax(-1)
        if head.is_index:
            return index
        if head.one_hot:
            classes = torch.arange(head.grid[-1], device=index.device)
            return (index.unsqueeze(-1) == classes).to(head.dtype)
        return (index + head.low).to(head.dtype)

    def _total(self, terms: Tensor) -> Tensor:
        return terms.flatten(-len(self.head.grid)).sum(-1)

    @property
    def mode(self) -> Tensor:
        return self._best(self.logits)

    def sample(self, sample_shape: object = ()) -> Tensor:
        # The largest logit after adding Gumbel noise is a draw from the softmax.
        noise = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_()  # type: ignore[misc]
        return self._best(self.logits - noise.log_())

    def log_prob(self, value: Tensor) -> Tensor:
        head = self.head
        if not head.is_index:
            value = value.long().argmax(-1) if head.one_hot else value.long() - head.low
        table = self.logits.log_softmax(-1)
        if value.ndim >= table.ndim:
            table = table.expand(*value.shape, -1)
        return self._total(table.gather(-1, value.unsqueeze(-1)))

    def entropy(self) -> Tensor:
        table = self.logits.log_softmax(-1)
        return -self._total(table.exp() * table)
