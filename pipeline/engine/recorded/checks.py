"""Refusing recorded data on which a plan would run, and give a wrong result."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from pipeline.arrays.values import as_numpy
from pipeline.engine.node import moments_in
from pipeline.engine.plan import Plan, Step
from pipeline.engine.recorded.replay import index_breaks
from pipeline.keys import DONE, NEXT, REWARD, STEP_INDEX, VALID, Frame, Key


def check_has_learned(plan: Plan, keys: Container[Key]) -> None:
    """Raise if statistics that have seen nothing would pass over data with these keys."""
    for step in plan.steps:
        moments = moments_in(step.transform)
        if moments is None:
            continue
        learned = moments.learned_keys()
        for key in step.keys.in_keys or ():
            is_there = key != REWARD or REWARD in keys or (NEXT, REWARD) in keys
            if key not in learned and is_there and step.before[key].device.type != "meta":
                raise ValueError(
                    f"The {step.name} has seen no {key!r} yet, and learns nothing from recorded "
                    "data. First run it in an env, load its state dict, or give it samples with "
                    f"its statistics.update({{{key!r}: samples}})."
                )


def check_has_history(leaves: Frame, axis: int, needed_by: Step | None) -> None:
    """Raise if a raw step comes without the one before it in its episode."""
    if STEP_INDEX not in leaves:
        return

    def by_time(key: Key) -> np.ndarray:
        return np.moveaxis(as_numpy(leaves[key]), axis, 0)

    index = by_time(STEP_INDEX)
    starts = index_breaks(leaves, leaves[STEP_INDEX].shape[:-1], axis)
    if (NEXT, DONE) in leaves:
        starts[1:] |= by_time((NEXT, DONE))[:-1]
    lacking = starts & (index > 0)
    if VALID in leaves:
        lacking &= by_time(VALID)
    if lacking.any():
        raise ValueError(
            f'Step {lacking.nonzero()[0][0]} along "time" is step {index[lacking][0]} of its '
            f"episode, and the {needed_by.name if needed_by else 'chain'} needs the ones before "
            "it. Transform the episode from its start and slice the result, or pass pad=True to "
            "go on as if it began there."
        )
