"""Measuring how far an edit changes what the policy's actions do in the env."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from pipeline.arrays.values import as_tensor
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.replay import Replay, States
from pipeline.keys import Frame, flatten
from pipeline.specs import TensorSpec
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.specs.spec import effective
from pipeline.train.refits.replays import same_draws

_ROUNDING = 1e-10  # Of an action's mean square.


def shift_of_actions(
    old: Plan, new: Plan, steps: TensorDict, counted: Tensor, draw: Callable[[], Frame]
) -> float:
    """Return how far the env's actions move, measured against the policy's own randomness.

    For a Gaussian policy that is the KL which the same move of its mean would have.

    Args:
        draw: Returns actions of the policy for all steps, or none if it has no distribution.
    """
    if not any("inverse" in step.hooks for step in (*old.steps, *new.steps)):
        return 0.0

    def with_drawn_actions() -> Frame:
        return flatten(steps) | {key: x.to(old.after[key].device) for key, x in draw().items()}

    data = with_drawn_actions()
    before, after = _sent(old, data, steps.shape), _sent(new, data, steps.shape)
    specs = {key: old.before[key] for key in before}
    shifts = {key: _distance(before[key], after[key], specs[key], counted) for key in specs}
    if not any(shift.any() for shift in shifts.values()):
        return 0.0
    others = _sent(old, with_drawn_actions(), steps.shape)
    spreads = {key: _distance(before[key], others[key], specs[key], counted) for key in specs}
    return sum(float((shifts[k] / spreads[k]).nan_to_num(0, math.inf).sum()) for k in specs)


def _distance(one: Tensor, other: Tensor, spec: TensorSpec, counted: Tensor) -> Tensor:
    """Return for each element the mean squared difference, or for a choice how often it differs."""
    rows = counted[..., 0].to(one.device)
    if not is_continuous(spec):
        return (one != other)[rows].double().mean(0)
    one, other = (effective(spec).project(x[rows]).double() for x in (one, other))
    distance = (one - other).square().mean(0)
    return distance.where(~(distance <= _ROUNDING * one.square().mean(0)), 0).nan_to_num(math.inf)


class _SendingReplay(Replay):
    """Also notes the actions that the env would get in each step."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, draw=same_draws(plan))
        self.sent: list[Frame] = []

    def advance(
        self, step: Frame, batch: tuple[int, ...], states: States, *others: tuple[str, ...]
    ) -> tuple[Frame, States]:
        actions = {key: step[key] for key in self.plan.after.action_keys}
        self.sent.append(self.executor.inverse(actions, states)[0])
        return super().advance(step, batch, states, *others)


def _sent(plan: Plan, data: Frame, batch: torch.Size) -> Frame:
    carried = {
        key: plan.after[key].zero(batch) for key in plan.after.action_keys if key not in data
    }
    replay, keys = _SendingReplay(plan), chosen_actions(plan.before)
    given = replay.inputs(data | carried)
    if any(step.remembers for step in plan.steps):
        replay.run(given, tuple(batch), axis=1)
        return {key: torch.stack([as_tensor(x[key]) for x in replay.sent], 1) for key in keys}
    actions = {key: given[key] for key in plan.after.action_keys}
    sent = replay.executor.inverse(actions, replay.executor.no_states)[0]
    return {key: as_tensor(sent[key]) for key in keys}
