"""Running the plans from before and after an edit on the same raw steps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from pipeline.arrays.values import CPU, as_tensor
from pipeline.engine.draws import Draw, Generators
from pipeline.engine.plan import Plan, Step
from pipeline.engine.recorded.replay import Replay
from pipeline.engine.recorded.routes import with_carried
from pipeline.keys import DONE, NEXT, STEP_INDEX, TIME, VALID, Frame, flatten, nest
from pipeline.seeds import keeping_globals, seed_globals
from pipeline.specs.frame import chosen_actions


def replayed(
    plan: Plan, steps: TensorDict, learns: bool = False, draw: Draw | None = None
) -> Frame:
    """Return what the plan writes. A transform that draws for itself gets the same each time."""
    replay, data = Replay(plan, draw or same_draws(plan), learns), flatten(steps)
    with keeping_globals(CPU):
        seed_globals(0)
        given = replay.inputs(data | with_carried(data, plan.after))
        return replay.run(given, tuple(steps.shape), axis=1)


def same_draws(plan: Plan) -> Draw:
    """The nth random transform of a kind gets the same numbers in any chain."""
    kinds: Counter[str] = Counter()
    generators = {}
    for step in plan.steps:
        if step.draws:
            kind = f"{type(step.transform).__name__} {step.draws}"
            kinds[kind] += 1
            generators[step.transform] = Generators(kinds[kind], *kind.encode())

    def draw(step: Step, batch: Sequence[int]) -> Tensor:
        return generators[step.transform].draw(step, batch)

    return draw


def roots_from(plan: Plan, steps: TensorDict, draw: Draw | None = None) -> TensorDict:
    """Return what the networks would have been given, as ``[rows, time]``."""
    written = replayed(plan, steps, draw=draw)
    roots = {k: as_tensor(written[k], plan.after[k].device) for k in plan.after.observation_keys}
    actions = chosen_actions(plan.after)
    roots |= {key: steps[key] for key in (*actions, DONE, VALID) if key in steps}
    return nest(roots, steps.shape, names=[None, TIME])


def longest_history(plans: Iterable[Plan]) -> int:
    needs = [need.steps for plan in plans for need in plan.lookback().values()]
    return int(max(steps for steps in (0, *needs) if steps < math.inf))


def steps_that_happen(plan: Plan, steps: TensorDict) -> Tensor:
    """Leave out fillers, and the steps after which this plan would have ended an episode."""
    counted = steps[VALID].clone() if VALID in steps else torch.ones_like(steps[DONE])
    if plan.truncator() is not None:
        ends = as_tensor(replayed(plan, steps)[NEXT, DONE], counted.device)
        counted[:, 1:] &= ~(ends & ~steps[NEXT, DONE])[:, :-1]
    return counted


def steps_with_their_history(plans: Iterable[Plan], steps: TensorDict) -> Tensor:
    """A count or a sum over the episode is true only where the episode's start is among them."""
    index = steps[STEP_INDEX]
    needs = [plan.lookback()[key].steps for plan in plans for key in plan.after.observation_keys]
    if math.inf not in needs:
        return torch.ones_like(index, dtype=torch.bool)
    return index <= torch.arange(steps.shape[1], device=index.device)[:, None]
