"""The terms of the PPO objective as plain functions of tensors.

The tensors of one call have the same shape, any shape, and every result is a scalar.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.arguments import as_number, check_same_shape

__all__ = [
    "clipped_surrogate_loss",
    "clipped_value_loss",
    "explained_variance",
    "surrogate_loss",
    "value_loss",
]

_DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "smooth_l1": functional.smooth_l1_loss,
}


def surrogate_loss(log_ratio: Tensor, advantage: Tensor) -> Tensor:
    """Return ``-mean(exp(log_ratio) * advantage)``.

    ``log_ratio`` is each action's log-probability now, less the one at collection.

    >>> surrogate_loss(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(-2.)
    """
    check_same_shape(log_ratio=log_ratio, advantage=advantage)
    return -(log_ratio.exp() * advantage).mean()


def clipped_surrogate_loss(
    log_ratio: Tensor, advantage: Tensor, clip_epsilon: float = 0.2
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped loss, and the share of ratios outside ``1 ± clip_epsilon``.

    >>> clipped_surrogate_loss(torch.tensor([1.0, 2.0]).log(), torch.ones(2), clip_epsilon=0.5)
    (tensor(-1.2500), tensor(0.5000))
    """
    check_same_shape(log_ratio=log_ratio, advantage=advantage)
    epsilon = as_number("clip_epsilon", clip_epsilon)
    fixed = log_ratio.detach()
    clipped = fixed.clamp(math.log1p(-epsilon) if epsilon < 1 else None, math.log1p(epsilon))
    excess = fixed - clipped
    # Choosing before exp, not after, keeps an overflowing ratio out of the gradient.
    pessimistic = torch.where(excess * advantage > 0, clipped, log_ratio)
    return -(pessimistic.exp() * advantage).mean(), excess.bool().mean(dtype=excess.dtype)


def value_loss(prediction: Tensor, target: Tensor, *, distance: str = "smooth_l1") -> Tensor:
    """Return the mean ``"l1"``, ``"l2"`` (squared, not halved) or ``"smooth_l1"`` distance.

    >>> value_loss(torch.zeros(2), torch.tensor([1.0, 3.0]), distance="l2")
    tensor(5.)
    """
    check_same_shape(prediction=prediction, target=target)
    return distance_function("distance", distance)(prediction, target.to(prediction.dtype))


def clipped_value_loss(
    prediction: Tensor,
    target: Tensor,
    old_prediction: Tensor,
    clip_value: float,
    *,
    distance: str = "smooth_l1",
) -> tuple[Tensor, Tensor]:
    """Return the clipped value loss, and the share of predictions that were clipped.

    Each sample counts the larger of two distances: that of ``prediction``, and that of
    ``prediction`` held within ``clip_value`` of ``old_prediction``.

    >>> one = torch.ones(1)
    >>> clipped_value_loss(3 * one, 3 * one, old_prediction=0 * one, clip_value=1, distance="l2")
    (tensor(4.), tensor(1.))
    """
    check_same_shape(prediction=prediction, target=target, old_prediction=old_prediction)
    measure = distance_function("distance", distance)
    limit = as_number("clip_value", clip_value)
    target, old_prediction = target.to(prediction.dtype), old_prediction.to(prediction.dtype)
    change = prediction - old_prediction
    allowed = change.clamp(-limit, limit)
    loss = torch.maximum(
        measure(prediction, target, reduction="none"),
        measure(old_prediction + allowed, target, reduction="none"),
    )
    return loss.mean(), (change != allowed).mean(dtype=loss.dtype)


def explained_variance(prediction: Tensor, target: Tensor) -> Tensor:
    """Return ``1 - var(target - prediction) / (var(target) + eps)``, without gradient.

    The variances are population variances over all elements, and ``eps`` is that of the target's
    dtype. A perfect critic scores 1, a constant one 0, and a worse one less.

    >>> explained_variance(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 4.0]))
    tensor(0.7500)
    """
    check_same_shape(prediction=prediction, target=target)
    target = target.detach() if target.is_floating_point() else target.float()
    unexplained = (target - prediction.detach()).var(correction=0)
    return 1 - unexplained / (target.var(correction=0) + torch.finfo(target.dtype).eps)


def estimated_kl(log_ratio: Tensor) -> Tensor:
    """Return ``KL(old || new)``, without bias if the actions were drawn from the old policy."""
    return (log_ratio.expm1() - log_ratio).mean()


def distance_function(argument: str, name: str) -> Callable[..., Tensor]:
    if name not in _DISTANCES:
        raise ValueError(f"{argument} must be one of {list(_DISTANCES)}, but got {name!r}.")
    return _DISTANCES[name]
