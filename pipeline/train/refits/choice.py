"""Choosing the steps that a refit is fitted to, and those that it is judged on."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from pipeline.engine.plan import Plan
from pipeline.keys import VALID
from pipeline.models.fit import writes_memory
from pipeline.train.networks import for_networks
from pipeline.train.refits.outputs import Networks
from pipeline.train.refits.raw_steps import made_up_steps, sample_size
from pipeline.train.refits.replays import (
    longest_history,
    roots_from,
    steps_that_happen,
    steps_with_their_history,
)

LEAST_STEPS = 8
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

    def __init__(
        self, steps: TensorDict, plans: tuple[Plan, Plan], acting: Plan, networks: Networks
    ) -> None:
        self._steps, self._device = steps, next(networks[0].parameters()).device
        self.counted = steps_that_happen(plans[1], steps)
        with_history = self.counted & steps_with_their_history(plans, steps)
        self.are_true = bool(with_history.sum() >= LEAST_STEPS)
        if self.are_true:
            self.counted = with_history
        self._size, places = (
            sample_size(acting.before),
            self.counted.flatten().nonzero()[:, 0].cpu(),
        )
        chosen = places[torch.randperm(len(places))[: self._size]]
        self._fitted, self._held_out = chosen.tensor_split([len(chosen) * 3 // 4])
        self._remember = any(map(writes_memory, networks))
        length = 2 * longest_history(plans) + 32
        self._made_up = made_up_steps(steps, acting.before, acting.after, length)

    def roots(self, plan: Plan) -> TensorDict:
        return for_networks(roots_from(plan, self._steps).set(VALID, self.counted), self._device)

    def sets(self, plan: Plan, roots: TensorDict) -> Sets:
        try:
            made_up = for_networks(roots_from(plan, self._made_up), self._device)
        except (IndexError, RuntimeError, ValueError):  # A transform may refuse what is made up.
            made_up = None
        return Sets(_at(roots, self._fitted), _at(roots, self._held_out), made_up)

    def judged(self, roots: TensorDict) -> TensorDict:
        """Return the steps for the KL. In a network with memory, errors add up along a row."""
        if not self._remember:
            return _at(roots, self._held_out)
        return roots[: max(_MOST_IN_SEQUENCES * self._size // roots.shape[1], 1)]


def _at(roots: TensorDict, places: torch.Tensor) -> TensorDict:
    steps = roots.reshape(-1)[places]
    steps.names = [None]
    return steps
