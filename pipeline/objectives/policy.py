"""An actor's distribution as a set of independent heads, giving one number per sample."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    OneHotCategorical,
    kl_divergence,
)
from torch.nn import functional

from pipeline.keys import Key, as_key, as_keys
from pipeline.objectives.entries import read

__all__: list[str] = []

# Each distribution by the key of its action. A Dict action has several.
Heads = dict[Key, Distribution]


def check_actor(actor: TensorDictModuleBase) -> None:
    if not (isinstance(actor, torch.nn.Module) and hasattr(actor, "get_dist")):
        raise TypeError(
            f"actor_network must be a module with get_dist, but got {type(actor).__name__}. Use a "
            "ProbabilisticTensorDictSequential that ends in a ProbabilisticTensorDictModule."
        )
    # get_dist conditions later heads on a fresh sample of earlier ones, not on the stored action.
    sampled: set[Key] = set()
    modules: list[Any] = list(actor.modules())
    for module in modules:
        if isinstance(module, TensorDictSequential) or not hasattr(module, "in_keys"):
            continue
        depends = sampled.intersection(as_keys(module.in_keys))
        is_head = isinstance(module, ProbabilisticTensorDictModule)
        if depends and is_head:
            raise ValueError(
                f"The actor's heads must be independent given the observation, but "
                f"{sorted(depends, key=str)} is computed from the sample of an earlier head. "
                "Write the heads as one torch Distribution whose log_prob does the conditioning."
            )
        if depends or is_head:
            sampled.update(as_keys(module.out_keys))


def heads_of(dist: Distribution, action_key: Key) -> Heads:
    if isinstance(dist, CompositeDistribution):
        return {as_key(key): head for key, head in dist.dists.items()}
    return {action_key: dist}


def stored_heads(actor: torch.nn.Module, data: TensorDictBase) -> list[Distribution]:
    """Rebuild the heads that collected ``data`` from the parameters that the actor left in it."""
    advice = "The KL penalty needs the distribution's parameters as the actor wrote them."
    heads: list[Distribution] = []
    for module in actor.modules():
        if isinstance(module, ProbabilisticTensorDictModule):
            for key in module.in_keys:
                read(data, key, advice)
            dist = module.get_dist(data.select(*module.in_keys).detach())
            heads += heads_of(dist, as_key(module.out_keys[0])).values()
    return heads


def joint(terms: list[Tensor], batch_dims: int) -> Tensor:
    """Sum over heads and over action dimensions, which leaves the shape ``[*batch]``."""
    sums = [term.flatten(batch_dims).sum(-1) if term.ndim > batch_dims else term for term in terms]
    return sum(sums[1:], sums[0])


def log_prob(heads: Heads, data: TensorDictBase) -> Tensor:
    terms = []
    for key, head in heads.items():
        action = read(data, key)
        # Some one-hot distributions declare no event shape, so a sample has the last word.
        if action.shape != head.batch_shape + head.event_shape:
            expected = head.sample().shape
            if action.shape != expected:
                raise ValueError(
                    f"{key!r} must have the shape of the actor's samples, {tuple(expected)}, but "
                    f"has {tuple(action.shape)}. Store actions as the actor wrote them."
                )
        terms.append(head.log_prob(action.detach()))
    return joint(terms, data.batch_dims)


def entropy(heads: Heads, batch_dims: int, samples: int) -> Tensor:
    return joint([_entropy(head, samples) for head in heads.values()], batch_dims)


def divergence(old: list[Distribution], new: Heads, batch_dims: int, samples: int) -> Tensor:
    """Return ``KL(old || new)``."""
    pairs = zip(old, new.values(), strict=True)
    return joint([_divergence(p, q, samples) for p, q in pairs], batch_dims)


def _entropy(head: Distribution, samples: int) -> Tensor:
    try:
        return head.entropy()
    except NotImplementedError:
        if head.has_rsample:
            return -head.log_prob(head.rsample(torch.Size([samples]))).mean(0)
        # The gradient of -log_prob alone averages to zero. The weight, whose value is 1, gives
        # the score-function gradient instead.
        live = head.log_prob(head.sample(torch.Size([samples])))
        fixed = live.detach()
        return -(fixed * (live - fixed).exp()).mean(0)


def _divergence(old: Distribution, new: Distribution, samples: int) -> Tensor:
    if isinstance(old, Independent) and isinstance(new, Independent):
        return _divergence(old.base_dist, new.base_dist, samples)  # joint sums over the rest.
    before, after = _log_probabilities(old), _log_probabilities(new)
    if before is not None and after is not None:
        # Torch's own form is infinite wherever a new probability rounds to 0.
        weights = before.exp()
        return (weights * torch.where(weights > 0, before - after, 0)).sum(-1)
    try:
        return kl_divergence(old, new)
    except NotImplementedError:
        draws = old.sample(torch.Size([samples]))
        return (old.log_prob(draws) - new.log_prob(draws)).mean(0)


def _log_probabilities(head: Distribution) -> Tensor | None:
    """Return those of all choices along the last dimension, if the head chooses among a few."""
    if isinstance(head, Bernoulli):
        return functional.logsigmoid(torch.stack([-head.logits, head.logits], -1))
    return head.logits if isinstance(head, (Categorical, OneHotCategorical)) else None
