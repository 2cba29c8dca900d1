"""Two chains side by side on the same raw steps: that of a policy, and that of its successor."""

from __future__ import annotations

from typing import NamedTuple

from tensordict import TensorDict

from pipeline.engine.plan import Plan
from pipeline.train.refits.chains import Chains, without_statistics
from pipeline.train.refits.translation import Translation
from pipeline.transforms import Compose

LEAST_STEPS = 8


class Edit(NamedTuple):
    """``old_steps`` and ``new_steps`` differ only in their actions."""

    chains: Chains
    translation: Translation
    old_steps: TensorDict
    new_steps: TensorDict

    @classmethod
    def of(cls, chains: Chains, steps: TensorDict, foreign: Compose | None = None) -> Edit:
        """Compare the chains, after the new one has learned from ``steps`` what it has to.

        Args:
            foreign: The chain behind which the steps were taken, if that is not ``chains.old``.
        """
        if steps.shape[1] < LEAST_STEPS:
            raise ValueError(f"A refit needs at least {LEAST_STEPS} steps of each env.")
        old = chains.plan_of(chains.old if foreign is None else foreign)
        chains.fit_ranges(old, steps)
        unlearned = chains.plan_of(without_statistics(chains.new()))
        rough = Translation(old, unlearned, steps).for_new(steps)
        chains.warm_statistics(steps if foreign is None else rough, rough)
        translation = Translation(old, chains.plan_of(chains.new()), steps)
        return cls(chains, translation, steps, translation.for_new(steps))

    @property
    def plans(self) -> tuple[Plan, Plan]:
        """The old and the new, as deployed, and without what only networks need."""
        return self.translation.old, self.translation.new
