"""Comparing what networks give before and after a refit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from pipeline.engine.modes import evaluating
from pipeline.keys import VALID, Frame, flatten, nest
from pipeline.objectives import policy
from pipeline.train.networks import action_key_of
from pipeline.train.refits.raw_steps import single_steps

Networks = Sequence[nn.Module]
_KL_DRAWS = 8
_ROUNDING = 1e-4  # Of an output's mean square.
_GREATEST_GAIN = 100  # By which a network is taken to magnify the share that its inputs lose.


def outputs_of(networks: Networks, data: TensorDict) -> dict[str, Tensor]:
    """Return by name what those networks write that give no distribution, such as critics."""
    steps = single_steps(data)
    outputs: dict[str, Tensor] = {}
    given = flatten(steps)
    for index, network in enumerate(networks):
        if not hasattr(network, "get_dist"):
            scratch = steps.copy()
            with evaluating(networks):
                result = network(scratch)
            result = scratch if result is None else result
            written = {"output": result} if isinstance(result, Tensor) else flatten(result)
            new = {key: x for key, x in written.items() if x is not given.get(key)}
            outputs |= {f"{key!r} of network {index}": x.cpu().double() for key, x in new.items()}
    return outputs


def drifts(old: dict[str, Tensor], new: dict[str, Tensor]) -> dict[str, float]:
    """Return how far each output has moved, as a share of its mean square."""
    return {
        name: float((new[name] - x).square().mean() / (x.square().mean() + 1e-8))
        for name, x in old.items()
        if name in new and x.shape == new[name].shape
    }


def check_drifts(moved: dict[str, float], unexplained: float) -> None:
    """Raise if an output has moved far more than the loss in the inputs can account for."""
    for name, drift in moved.items():
        if drift > _ROUNDING + _GREATEST_GAIN * unexplained:
            raise ValueError(
                f"{name} would change by {drift**0.5:.0%}, although its inputs can be rebuilt. A "
                "first layer cannot take up an offset if it has no bias or pads with zeros, and "
                "inputs must reach nothing but such layers."
            )


def _heads(networks: Networks, data: TensorDict) -> list[policy.Heads]:
    actors: list[Any] = [each for each in networks if hasattr(each, "get_dist")]
    with evaluating(networks):
        return [policy.heads_of(x.get_dist(data.copy()), action_key_of(x)) for x in actors]


def actions_of(networks: Networks, data: TensorDict) -> Frame:
    """Return a draw of the first actor's actions in these states, if there is an actor."""
    actors = _heads(networks, data)
    return {key: head.sample() for key, head in actors[0].items()} if actors else {}


def draws_of(networks: Networks, data: TensorDict) -> list[list[tuple[TensorDict, Tensor]]]:
    """Return for each actor some of its actions in these states, with their log-probabilities."""

    def draw(heads: policy.Heads) -> tuple[TensorDict, Tensor]:
        actions = nest({key: head.sample() for key, head in heads.items()}, data.shape)
        return actions, policy.log_prob(heads, actions)

    return [[draw(heads) for _ in range(_KL_DRAWS)] for heads in _heads(networks, data)]


def kl_from(
    old: list[list[tuple[TensorDict, Tensor]]], new: Networks, data: TensorDict
) -> float | None:
    """Estimate it from probability ratios, so that any distribution will do."""
    divergences = []
    for draws, heads in zip(old, _heads(new, data)):
        logs = torch.stack([policy.log_prob(heads, actions) - was for actions, was in draws])
        logs = logs.cpu().double()
        terms = (logs.expm1() - logs).mean(0)
        counted = terms[data[VALID][..., 0].cpu()] if VALID in data else terms
        divergences.append(float(counted.mean()))
    return max(divergences, default=None)
