"""The last layer of an actor for a discrete action, and the distributions that it gives.

They skip torch's broadcasting and validation, which cost more than a small network. Each gives one
log-probability and one entropy for a whole action.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pipeline.keys import Key
from pipeline.models.encoder import LAST_GAIN, orthogonal
from pipeline.specs import OneHot, TensorSpec
from pipeline.specs.masks import MaskFormat, choices_of

_MOST_CHOICES = 2**16
_NEVER = -1e9  # A logit that never wins. It is finite so that the entropy has no 0 * inf.


class ChoiceHead(nn.Module):
    """Independent logits for each element of an integer, binary or one-hot action."""

    low: Tensor
    unused: Tensor

    def __init__(self, key: Key, spec: TensorSpec, width: int) -> None:
        super().__init__()
        low, counts = choices_of(spec.to("cpu"))
        if not counts.numel() or counts.max() > _MOST_CHOICES:
            raise ValueError(
                f"The action {key!r} has too many integer values to choose from: {spec}."
            )
        self.shape, self.dtype, self.one_hot = spec.shape, spec.dtype, isinstance(spec, OneHot)
        self.grid = (*counts.shape, int(counts.max()))
        self.linear = orthogonal(nn.Linear(width, math.prod(self.grid)), LAST_GAIN)
        # Some elements may have fewer choices than the rest.
        unused = _NEVER * (torch.arange(self.grid[-1]) >= counts.unsqueeze(-1))
        self.register_buffer("unused", unused, persistent=False)
        self.register_buffer("low", low.long(), persistent=False)
        self.is_index = not (self.shape or low.any()) and self.dtype == torch.int64

    def forward(self, features: Tensor) -> Distribution:
        return self.distribution(self.linear(features))

    def distribution(self, outputs: Tensor) -> Distribution:
        """Return the distribution for the outputs of ``linear``."""
        return _Choice(self._padded(self._as_grid(outputs)), self)

    def masked(self, features: Tensor, mask: Tensor, format: MaskFormat) -> Distribution:
        """Return the distribution over the choices that ``mask`` allows."""
        logits, allowed = self._as_grid(self.linear(features)), format.table(mask)
        if not format.is_joint:
            return _Choice(self._padded(logits.where(allowed.reshape(logits.shape), _NEVER)), self)
        # A combination's logit is the sum of those of its choices.
        by_element = logits.reshape(*features.shape[:-1], -1, self.grid[-1]).unbind(-2)
        joint = by_element[0][..., : format.counts[0]]
        for element, count in zip(by_element[1:], format.counts[1:]):
            joint = (joint.unsqueeze(-1) + element[..., None, :count]).flatten(-2)
        return _Combination(joint.unsqueeze(-2).where(allowed, _NEVER), self, format)

    def action_for(self, index: Tensor) -> Tensor:
        """Return the action in which each element takes the choice with this index."""
        if self.is_index:
            return index
        if self.one_hot:
            classes = torch.arange(self.grid[-1], device=index.device)
            return (index.unsqueeze(-1) == classes).to(self.dtype)
        return (index + self.low).to(self.dtype)

    def index_of(self, action: Tensor) -> Tensor:
        if self.is_index:
            return action
        return action.long().argmax(-1) if self.one_hot else action.long() - self.low

    def _as_grid(self, logits: Tensor) -> Tensor:
        return logits if self.is_index else logits.reshape(*logits.shape[:-1], *self.grid)

    def _padded(self, logits: Tensor) -> Tensor:
        return logits if self.is_index else logits + self.unused


class _Choice(Distribution):
    """Draws a column for each row of logits. ``table_dims`` counts their dimensions."""

    def __init__(self, logits: Tensor, head: ChoiceHead, table_dims: int | None = None) -> None:
        self.logits, self.head, self.table_dims = logits, head, table_dims or len(head.grid)
        super().__init__(logits.shape[: -self.table_dims], head.shape, validate_args=False)

    def _as_action(self, index: Tensor) -> Tensor:
        return self.head.action_for(index)

    def _as_index(self, action: Tensor) -> Tensor:
        return self.head.index_of(action)

    def _total(self, terms: Tensor) -> Tensor:
        return terms.flatten(-self.table_dims).sum(-1)

    @property
    def mode(self) -> Tensor:
        return self._as_action(self.logits.argmax(-1))

    def sample(self, sample_shape: object = ()) -> Tensor:
        # The largest logit after adding Gumbel noise is a draw from the softmax. Infinite noise
        # would let a masked choice win.
        noise = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_()  # type: ignore[misc]
        return self._as_action((self.logits - noise.clamp_min_(1e-30).log_()).argmax(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        index, table = self._as_index(value), self.logits.log_softmax(-1)
        if index.ndim >= table.ndim:
            table = table.expand(*index.shape, -1)
        return self._total(table.gather(-1, index.unsqueeze(-1)))

    def entropy(self) -> Tensor:
        table = self.logits.log_softmax(-1)
        return -self._total(table.exp() * table)


class _Combination(_Choice):
    """One draw for all elements of the action."""

    def __init__(self, logits: Tensor, head: ChoiceHead, format: MaskFormat) -> None:
        super().__init__(logits, head, table_dims=2)
        self.format = format

    def _as_action(self, index: Tensor) -> Tensor:
        return super()._as_action(self.format.as_elements(index))

    def _as_index(self, action: Tensor) -> Tensor:
        return self.format.as_columns(super()._as_index(action))
