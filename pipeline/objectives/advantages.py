"""Advantage estimation as plain functions of tensors."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pipeline.arguments import as_number, check_flags, check_same_shape
from pipeline.arrays.jit import Kernel
from pipeline.objectives.reductions import centred, magnitude, widened

__all__ = ["generalized_advantage_estimate", "standardize_advantage"]

MIN_STD = 1e-6


def generalized_advantage_estimate(
    gamma: float,
    lmbda: float,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    valid: Tensor | None = None,
    time_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the advantage and the value target of each step (Schulman et al., 2016).

    All tensors have one shape, ``[*batch, T, 1]`` unless ``time_dim`` says otherwise, and so do
    the results. ``done`` ends the sum over future steps; only ``terminated`` also discards
    ``next_state_value``. Where ``valid`` is false the inputs are ignored and both results are 0.
    Gradients flow to the inputs that require them. Nothing is broadcast. The results have the
    widest dtype of the inputs, and at least float32.

    >>> one, yes = torch.ones(1, 1), torch.tensor([[True]])
    >>> generalized_advantage_estimate(0.9, 0.95, 0 * one, 10 * one, one, yes, terminated=~yes)
    (tensor([[10.]]), tensor([[10.]]))
    >>> generalized_advantage_estimate(0.9, 0.95, 0 * one, 10 * one, one, yes, terminated=yes)
    (tensor([[1.]]), tensor([[1.]]))
    """
    gamma, lmbda = as_number("gamma", gamma, high=1), as_number("lmbda", lmbda, high=1)
    numbers = {"state_value": state_value, "next_state_value": next_state_value, "reward": reward}
    flags = {"done": done, "terminated": terminated}
    if valid is not None:
        flags["valid"] = valid
    check_same_shape(**numbers, **flags)
    check_flags(**flags)
    if time_dim is None:
        if reward.ndim > 1 and reward.shape[-1] != 1:
            raise ValueError(
                f"Tensors of shape {tuple(reward.shape)} do not show which dimension is time. Pass "
                "its position as time_dim, or give them the shape [*batch, T, 1]."
            )
        time_dim = -2
    if not -reward.ndim <= time_dim < reward.ndim:
        raise IndexError(
            f"time_dim={time_dim} is out of range for tensors of shape {tuple(reward.shape)}. "
            "Give them the shape [*batch, T, 1], or pass the position of T as time_dim."
        )

    dtype = torch.float32  # Long sums drift in half precision, and integers cannot hold them.
    for tensor in numbers.values():
        dtype = torch.promote_types(dtype, tensor.dtype)
    tensors = [tensor.to(dtype) for tensor in numbers.values()]
    tensors += [done, terminated, torch.ones_like(done) if valid is None else valid]
    use_kernel = not torch.compiler.is_compiling() and all(
        type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad for tensor in tensors
    )
    estimate = _estimate_with_kernel if use_kernel else _estimate_with_torch
    return estimate(gamma, lmbda, tensors, time_dim % reward.ndim)


def standardize_advantage(
    advantage: Tensor, *, valid: Tensor | None = None, min_std: float = MIN_STD
) -> Tensor:
    """Shift and scale all of ``advantage`` to mean 0 and sample standard deviation 1.

    Where ``valid``, of the same shape, is false, the entries do not count and become 0. A single
    sample is left as it is, because centring would erase it. A deviation below ``min_std`` counts
    as ``min_std``. It sums in at least float32, and returns the dtype of its input.

    >>> standardize_advantage(torch.tensor([1.0, 3.0, 5.0]))
    tensor([-1.,  0.,  1.])
    """
    if valid is not None:
        check_same_shape(advantage=advantage, valid=valid)
        check_flags(valid=valid)
    elif advantage.numel() < 2:
        return advantage
    elif advantage.is_cpu and advantage.dtype == torch.float32:
        # A fifth of the calls below, and as safe, because the CPU sums this in float64.
        std, centre = torch.std_mean(advantage)
        return (advantage - centre) / std.clamp_min(min_std)
    dtype = advantage.dtype if advantage.is_floating_point() else torch.float32
    kept = widened(advantage) if valid is None else torch.where(valid, widened(advantage), 0)
    unit = magnitude(kept)
    deviations = centred(kept / unit, valid)
    count = kept.new_full((), kept.numel()) if valid is None else valid.sum()
    std = torch.linalg.vector_norm(deviations) / (count - 1).clamp_min(1).sqrt()
    return torch.where(count > 1, deviations / std.maximum(min_std / unit), kept).to(dtype)


def continues(done: Tensor, valid: Tensor | None, dim: int) -> Tensor:
    """Return where the following row is the next step of the same episode."""
    linked = ~done if valid is None else ~done & valid & valid.roll(-1, dim)
    linked.movedim(dim, 0)[-1:] = False
    return linked


def _estimate_with_torch(
    gamma: float, lmbda: float, tensors: list[Tensor], dim: int
) -> tuple[Tensor, Tensor]:
    value, next_value, reward, done, terminated, valid = tensors
    # Masks select and never multiply, because 0 * NaN is NaN.
    error = reward + gamma * torch.where(terminated, 0, next_value) - value
    advantage = torch.where(valid, error, 0)
    linked = continues(done | terminated, valid, dim)
    # Each pass doubles the steps that a row has summed, so a device runs log2(T) passes, not T.
    # The last step is never linked, which masks whatever the roll wraps around.
    span = 1
    while span < reward.shape[dim]:
        ahead = torch.where(linked, advantage.roll(-span, dim), 0)
        advantage = advantage + (gamma * lmbda) ** span * ahead
        linked = linked & linked.roll(-span, dim)
        span *= 2
    return advantage, torch.where(valid, advantage + value, 0)


def _estimate_with_kernel(
    gamma: float, lmbda: float, tensors: list[Tensor], dim: int
) -> tuple[Tensor, Tensor]:
    arrays = [tensor.numpy().swapaxes(dim, -1) for tensor in tensors]
    shape, dtype = arrays[0].shape, arrays[0].dtype
    advantage, target = np.empty(shape, dtype), np.empty(shape, dtype)
    # Flat contiguous arrays, so that Numba compiles once per dtype and not once per layout.
    flat = [array.ravel() for array in (*arrays, advantage, target)]
    _kernel.run(gamma, lmbda, max(shape[-1], 1), *flat)
    return torch.from_numpy(advantage.swapaxes(dim, -1)), torch.from_numpy(target.swapaxes(dim, -1))


@Kernel
def _kernel(
    gamma: float,
    lmbda: float,
    steps: int,
    value: np.ndarray,
    next_value: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    terminated: np.ndarray,
    valid: np.ndarray,
    advantage: np.ndarray,
    target: np.ndarray,
) -> None:
    decay = gamma * lmbda
    for start in range(0, len(reward), steps):
        ahead = 0.0
        for i in range(start + steps - 1, start - 1, -1):
            if not valid[i]:
                ahead = advantage[i] = target[i] = 0.0
                continue
            error = np.float64(reward[i]) - value[i]
            if not terminated[i]:
                error += gamma * next_value[i]
            ahead = error if done[i] or terminated[i] else error + decay * ahead
            advantage[i] = ahead
            target[i] = ahead + value[i]
