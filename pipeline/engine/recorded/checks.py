"""Refusing recorded data on which a plan would run, and give a wrong result."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from pipeline.engine.node import is_fitted, moments_in
from pipeline.engine.plan import Plan, Step
from pipeline.engine.recorded.episodes import Episodes
from pipeline.engine.stage import Stage
from pipeline.engine.work import Operation
from pipeline.errors import MissingKeyError
from pipeline.keys import NEXT, REWARD, STEP_INDEX, Frame, Key


def check_has_learned(plan: Plan, keys: Container[Key]) -> None:
    """Raise if statistics that have seen nothing would pass over data with these keys."""
    has_reward = REWARD in keys or (NEXT, REWARD) in keys
    for step in plan.steps:
        _check_step(step, [key for key in step.measured if key != REWARD or has_reward])


def check_is_fitted(plan: Plan) -> None:
    """Raise if statistics have seen nothing, and no live step would change that."""
    for step in plan.steps:
        if is_fitted(step.transform):
            _check_step(step, step.measured)


def waiting_for_fit(stage: Stage) -> Stage:
    """Let a live stage raise for as long as it has not been fitted."""
    step = stage.step
    if is_fitted(step.transform) and _unseen(step, step.measured):
        check = Operation("checking the fit", lambda _: _check_step(step, step.measured), False)
        stage.outward = [check, *stage.outward]
    return stage


def _unseen(step: Step, keys: Iterable[Key]) -> list[Key]:
    if (moments := moments_in(step.transform)) is None:
        return []
    learned = moments.learned_keys()
    return [key for key in keys if key not in learned and step.before[key].device.type != "meta"]


def _check_step(step: Step, keys: Iterable[Key]) -> None:
    if unseen := _unseen(step, keys):
        live = "" if is_fitted(step.transform) else " run it in an env,"
        raise ValueError(
            f"The {step.name} has seen no {unseen[0]!r} yet. First call fit(data) on its chain,"
            f"{live} or load its state dict."
        )


def check_has_reward(plan: Plan, leaves: Frame, in_order: bool) -> None:
    """Raise where the zero that stands in for an absent reward would pass for a result."""
    if (NEXT, REWARD) in leaves:
        return
    for step in plan.steps:
        observes = in_order and any(key != REWARD for key in step.writes)
        if REWARD in (step.keys.in_keys or ()) and (observes or REWARD in leaves):
            raise MissingKeyError(
                f"The {step.name} reads the reward from {(NEXT, REWARD)}, but the data's keys "
                f"are {list(leaves)}."
            )


def check_has_history(leaves: Frame, axis: int, needed_by: Step | None) -> None:
    """Raise if a raw step comes without the one before it in its episode."""
    if STEP_INDEX not in leaves:
        return
    episodes = Episodes(leaves, leaves[STEP_INDEX].shape[:-1], axis, ())
    index = episodes.index
    lacking = episodes.starts & (index > 0) & episodes.valid
    if lacking.any():
        raise ValueError(
            f'Step {lacking.nonzero()[-1][0]} along "time" is step {index[lacking][0]} of its '
            f"episode, and the {needed_by.name if needed_by else 'chain'} needs the ones before "
            "it. Transform the episode from its start and slice the result, or pass pad=True to "
            "go on as if it began there."
        )


def check_has_later_steps(episodes: Episodes, needed_by: Step) -> None:
    """Raise if steps were picked from inside episodes. A recording that just stops is no fault."""
    is_cut = np.roll(episodes.starts, -1, -1) & ~episodes.ends & episodes.valid
    if is_cut.any() and (episodes.starts & (episodes.index > 0)).any():
        raise ValueError(
            f'Step {is_cut.nonzero()[-1][0]} along "time" comes without the next of its episode, '
            f"whose action the {needed_by.name} needs. Transform whole episodes and then slice or "
            "shuffle the result, or pass pad=True to go on as if the episode ended there."
        )
