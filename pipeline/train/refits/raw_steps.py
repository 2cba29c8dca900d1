"""Raw steps to run a chain on: those of a rollout, and made-up ones in which everything varies."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from pipeline.keys import (
    DONE,
    FLAGS,
    NEXT,
    RAW,
    REWARD,
    TIME,
    VALID,
    Frame,
    Key,
    flatten,
    join,
    nest,
)
from pipeline.specs import Categorical, FrameSpecs, TensorSpec
from pipeline.specs.masks import is_continuous
from pipeline.transforms.default_keys import is_mask

_MOST_STEPS, _LEAST_STEPS, _MOST_ELEMENTS = 4096, 256, 2**22


def raw_steps(rollout: TensorDictBase, specs: FrameSpecs) -> TensorDict:
    """Return a rollout's ``"raw"`` as ``[rows, time]``, with the policy's actions in ``specs``."""
    leaves = flatten(rollout[RAW]) | {key: rollout[key] for key in specs.action_keys}
    return _by_row(leaves, rollout.shape)


def by_row(rollout: TensorDictBase) -> TensorDict:
    return _by_row(flatten(rollout), rollout.shape).refine_names(None, TIME)


def _by_row(leaves: Frame, batch: torch.Size) -> TensorDict:
    shape = (batch[:-1].numel(), batch[-1])
    return nest({key: x.reshape(shape + x.shape[len(batch) :]) for key, x in leaves.items()}, shape)


def unordered(data: TensorDictBase) -> TensorDict:
    """Return the steps along one unnamed dimension, so that no network runs over it as time."""
    steps = data.reshape(-1)
    steps.names = [None]
    return steps


def single_steps(data: TensorDict) -> TensorDict:
    """Return the steps without their order, and without fillers."""
    steps = unordered(data)
    return steps[steps[VALID][:, 0]] if VALID in steps else steps


def sample_size(specs: FrameSpecs) -> int:
    """Return how many steps a fit takes, which are fewer for large observations."""
    elements = sum(specs[key].shape.numel() for key in specs.observation_keys)
    return min(max(_MOST_ELEMENTS // max(elements, 1), _LEAST_STEPS), _MOST_STEPS)


def made_up_steps(
    real: TensorDict, specs: FrameSpecs, actions: FrameSpecs, length: int
) -> TensorDict:
    """Return episodes of ``length`` steps, in which each element of each frame is drawn anew.

    Real steps cannot tell apart two inputs that were equal or constant in them, such as one-hots
    of places that the policy never reached. These can.
    """
    rows = max(math.ceil(sample_size(specs) / length), 2)
    leaves: Frame = {}
    roots = single_steps(real)
    for key in specs.observation_keys:
        frames = _like(roots[key], specs[key], rows * (length + 1), is_mask(specs, key))
        frames = frames.unflatten(0, (rows, length + 1))
        leaves |= {key: frames[:, :-1], join(NEXT, key): frames[:, 1:]}
    shape = (rows, length)
    others: dict[Key, TensorSpec] = {key: actions[key] for key in actions.action_keys}
    for key, spec in (others | {(NEXT, REWARD): specs[REWARD]}).items():
        leaves[key] = spec.rand(shape)
    unset = specs[DONE].zero(shape)
    return nest(leaves | {k: unset for flag in FLAGS for k in (flag, (NEXT, flag))}, shape)


def _like(real: Tensor, spec: TensorSpec, count: int, keeps_values: bool) -> Tensor:
    if keeps_values:  # Any other mask might allow nothing.
        return real[torch.randint(len(real), [count])]
    if isinstance(spec, Categorical) and spec.dtype != torch.bool:  # Every choice has its turn.
        order = torch.rand(count, *spec.shape).argsort(0)
        return (order % spec.n).to(real)
    if not is_continuous(spec):
        return spec.rand(count)
    deviation, mean = torch.std_mean(real.nan_to_num(0, 0, 0).cpu().double(), 0, correction=0)
    # A normaliser magnifies a constant element, and may then clip all but its least changes.
    any_size = 10 ** (-6 * torch.rand(count, *spec.shape)) * mean.abs().clamp_min(1)
    drawn = mean + torch.randn(count, *spec.shape) * deviation.where(deviation > 0, any_size)
    return spec.project(drawn.to(real))
