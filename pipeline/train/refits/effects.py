"""Measuring how far an edit changes what the policy's actions do in the env."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensordict import TensorDict
from torch import Tensor

from pipeline.engine.plan import Plan
from pipeline.engine.recorded.routes import Route
from pipeline.keys import Frame
from pipeline.specs import TensorSpec
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.specs.spec import effective
from pipeline.train.refits.replays import same_draws

_ROUNDING = 1e-10  # Of an action's mean square.


def shift_of_actions(
    plans: tuple[Plan, Plan],
    steps: TensorDict,
    counted: Tensor,
    draws: Sequence[Frame],
    refitted: Callable[[Frame], Frame],
) -> float:
    """Return how far the env's actions move, measured against the policy's own randomness.

    For a Gaussian policy that is the KL which the same move of its mean would have.

    Args:
        plans: Those from before and after the edit.
        draws: Two of the old policy's actions for all steps.
        refitted: Returns those that the new policy takes in their place.
    """
    old, new = plans
    if not any("inverse" in step.hooks for step in (*old.steps, *new.steps)):
        return 0.0
    before, after = _sent(old, steps, draws[0]), _sent(new, steps, refitted(draws[0]))
    specs = {key: old.before[key] for key in chosen_actions(old.before)}
    shifts = {key: _distance(before[key], after[key], specs[key], counted) for key in specs}
    if not any(shift.any() for shift in shifts.values()):
        return 0.0
    others = _sent(old, steps, draws[1])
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


def _sent(plan: Plan, steps: TensorDict, actions: Frame) -> Frame:
    route = Route(plan, same_draws(plan))
    placed = {key: x.to(plan.after[key].device) for key, x in actions.items()}
    return route.passage(steps, placed, route.top).levels[0]
