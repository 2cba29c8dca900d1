"""The terms of the PPO objective as plain functions of tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.arguments import as_number, check_flags, check_same_shape
from pipeline.objectives.reductions import centred, magnitude, mean, widened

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


def surrogate_loss(log_ratio: Tensor, advantage: Tensor, *, valid: Tensor | None = None) -> Tensor:
    """Return ``-mean(exp(log_ratio) * advantage)``.

    ``log_ratio`` is each action's log-probability now, less the one at collection.

    The tensors must have the same shape, which can be any. Nothing is broadcast. Where the bool
    ``valid`` is false, the entries do not count, and if none counts, the loss is 0. It sums in at
    least float32, and returns a scalar in the dtype of its inputs.

    >>> surrogate_loss(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(-2.)
    """
    dtype = _result_dtype(log_ratio, advantage)
    log_ratio, advantage = _kept(valid, log_ratio=log_ratio, advantage=advantage)
    return -mean(log_ratio.exp() * advantage, valid).to(dtype)


def clipped_surrogate_loss(
    log_ratio: Tensor, advantage: Tensor, clip_epsilon: float = 0.2, *, valid: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped loss, and the share of ratios outside ``1 ± clip_epsilon``.

    Shapes, dtypes and ``valid`` are as for :func:`surrogate_loss`.

    >>> clipped_surrogate_loss(torch.tensor([1.0, 2.0]).log(), torch.ones(2), clip_epsilon=0.5)
    (tensor(-1.2500), tensor(0.5000))
    """
    dtype = _result_dtype(log_ratio, advantage)
    log_ratio, advantage = _kept(valid, log_ratio=log_ratio, advantage=advantage)
    epsilon = as_number("clip_epsilon", clip_epsilon)
    fixed = log_ratio.detach()
    clipped = fixed.clamp(math.log1p(-epsilon) if epsilon < 1 else None, math.log1p(epsilon))
    excess = fixed - clipped
    # Choosing before exp, not after, keeps an overflowing ratio out of the gradient.
    pessimistic = torch.where(excess * advantage > 0, clipped, log_ratio)
    loss, fraction = -mean(pessimistic.exp() * advantage, valid), mean(excess != 0, valid)
    return loss.to(dtype), fraction.to(dtype)


def value_loss(
    prediction: Tensor, target: Tensor, *, distance: str = "smooth_l1", valid: Tensor | None = None
) -> Tensor:
    """Return the mean ``"l1"``, ``"l2"`` (squared, not halved) or ``"smooth_l1"`` distance.

    Shapes and ``valid`` are as for :func:`surrogate_loss`. The dtype is that of ``prediction``.

    >>> value_loss(torch.zeros(2), torch.tensor([1.0, 3.0]), distance="l2")
    tensor(5.)
    """
    dtype = _result_dtype(prediction)
    prediction, target = _kept(valid, prediction=prediction, target=target)
    measure, target = distance_function("distance", distance), target.to(prediction.dtype)
    if valid is None:
        return measure(prediction, target).to(dtype)
    return mean(measure(prediction, target, reduction="none"), valid).to(dtype)


def clipped_value_loss(
    prediction: Tensor,
    target: Tensor,
    old_prediction: Tensor,
    clip_value: float,
    *,
    distance: str = "smooth_l1",
    valid: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the clipped value loss, and the share of predictions that were clipped.

    Each sample counts the larger of two distances: that of ``prediction``, and that of
    ``prediction`` held within ``clip_value`` of ``old_prediction``. The rest is as for
    :func:`value_loss`.

    >>> one = torch.ones(1)
    >>> clipped_value_loss(3 * one, 3 * one, old_prediction=0 * one, clip_value=1, distance="l2")
    (tensor(4.), tensor(1.))
    """
    dtype = _result_dtype(prediction)
    prediction, target, old_prediction = _kept(
        valid, prediction=prediction, target=target, old_prediction=old_prediction
    )
    measure = distance_function("distance", distance)
    limit = as_number("clip_value", clip_value)
    target, old_prediction = target.to(prediction.dtype), old_prediction.to(prediction.dtype)
    change = prediction - old_prediction
    allowed = change.clamp(-limit, limit)
    loss = torch.maximum(
        measure(prediction, target, reduction="none"),
        measure(old_prediction + allowed, target, reduction="none"),
    )
    return mean(loss, valid).to(dtype), mean(change != allowed, valid).to(dtype)


def explained_variance(
    prediction: Tensor, target: Tensor, *, valid: Tensor | None = None
) -> Tensor:
    """Return ``1 - var(target - prediction) / var(target)``, without gradient.

    The variances are population variances over all elements. A perfect critic scores 1, a constant
    one 0, and a worse one less, at any scale. For constant targets, the ``eps`` of their dtype
    stands in for their variance. Shapes, dtypes and ``valid`` are as for :func:`surrogate_loss`.

    >>> explained_variance(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 4.0]))
    tensor(0.7500)
    """
    dtype = _result_dtype(prediction, target)
    eps = torch.finfo(target.dtype if target.is_floating_point() else torch.float32).eps
    prediction, target = (x.detach() for x in _kept(valid, prediction=prediction, target=target))
    unit = magnitude(target)
    prediction, target = (centred(x / unit, valid) for x in (prediction, target))
    unexplained, variance = (mean(x.square(), valid) for x in (target - prediction, target))
    share = torch.where(variance > 0, unexplained / variance, unexplained * unit * unit / eps)
    return (1 - share).to(dtype)


def estimated_kl(log_ratio: Tensor, valid: Tensor | None = None) -> Tensor:
    """Return ``KL(old || new)``, without bias if the actions were drawn from the old policy."""
    wide = widened(log_ratio)
    return mean(wide.expm1() - wide, valid).to(log_ratio.dtype)


def _result_dtype(*tensors: Tensor) -> torch.dtype:
    dtypes = [x.dtype for x in tensors if isinstance(x, Tensor) and x.is_floating_point()]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float32


def _kept(valid: Tensor | None, **tensors: Tensor) -> list[Tensor]:
    """Check the shapes, and return the tensors in at least float32.

    They get zeros where ``valid`` is false, so that no NaN there reaches a gradient.
    """
    if valid is None:
        check_same_shape(**tensors)
        return [widened(tensor) for tensor in tensors.values()]
    check_same_shape(**tensors, valid=valid)
    check_flags(valid=valid)
    return [torch.where(valid, widened(tensor), 0) for tensor in tensors.values()]


def distance_function(argument: str, name: str) -> Callable[..., Tensor]:
    if name not in _DISTANCES:
        raise ValueError(f"{argument} must be one of {list(_DISTANCES)}, but got {name!r}.")
    return _DISTANCES[name]
