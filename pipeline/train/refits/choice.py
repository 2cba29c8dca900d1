"""Choosing the steps that a refit is fitted to, and those that it is judged on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from pipeline.engine.plan import Plan
from pipeline.keys import VALID
from pipeline.models.fit import writes_memory
from pipeline.train.networks import for_networks
from pipeline.train.refits.edit import LEAST_STEPS, Edit
from pipeline.train.refits.outputs import Networks
from pipeline.train.refits.raw_steps import made_up_steps, sample_size, unordered
from pipeline.train.refits.replays import (
    longest_history,
    roots_from,
    steps_that_happen,
    steps_with_their_history,
)

_MOST_IN_SEQUENCES = 16  # Times the size of a sample.


class Sets(NamedTuple):
    """Something for each set of samples. A quarter of the real ones is held out."""

    fitted: Any
    held_out: Any
    made_up: Any


class Choice:
    """One choice of steps, from all rows and all times, for the chains before and after the edit.

    Attributes:
        counted: The steps from which the choice is made.
        are_true: False if the chains look back to episodes' starts, and the steps hold none.
    """

    def __init__(self, edit: Edit, acting: Plan, networks: Networks) -> None:
        plans, steps = edit.plans, edit.old_steps
        self._edit, self._device = edit, next(networks[0].parameters()).device
        self.counted = steps_that_happen(plans[1], edit.new_steps)
        with_history = self.counted & steps_with_their_history(plans, steps)
        self.are_true = bool(with_history.sum() >= LEAST_STEPS)
        if self.are_true:
            self.counted = with_history
        self._size = sample_size(acting.before)
        places = self.counted.flatten().nonzero()[:, 0].cpu()
        chosen = places[torch.randperm(len(places))[: self._size]]
        self._fitted, self._held_out = chosen.tensor_split([len(chosen) * 3 // 4])
        self._remember = any(map(writes_memory, networks))
        length = 2 * longest_history(plans) + 32
        self._made_up = made_up_steps(steps, acting.before, acting.after, length)

    def old(self, plan: Plan) -> tuple[TensorDict, Sets]:
        """Return the networks' inputs in all steps and in the samples, before the edit."""
        return self._inputs(plan, self._edit.old_steps, lambda: self._made_up)

    def new(self, plan: Plan) -> tuple[TensorDict, Sets]:
        edit = self._edit
        return self._inputs(plan, edit.new_steps, lambda: edit.translation.for_new(self._made_up))

    def _inputs(
        self, plan: Plan, steps: TensorDict, make_up: Callable[[], TensorDict]
    ) -> tuple[TensorDict, Sets]:
        roots = for_networks(roots_from(plan, steps).set(VALID, self.counted), self._device)
        try:
            made_up = for_networks(roots_from(plan, make_up()), self._device)
        except (IndexError, RuntimeError, ValueError):  # A transform may refuse what is made up.
            made_up = None
        single = unordered(roots)
        return roots, Sets(single[self._fitted], single[self._held_out], made_up)

    def judged(self, roots: TensorDict) -> TensorDict:
        """Return the steps for the KL. In a network with memory, errors add up along a row."""
        if not self._remember:
            return unordered(roots)[self._held_out]
        return roots[: max(_MOST_IN_SEQUENCES * self._size // roots.shape[1], 1)]
