"""From the actions of a policy behind one chain to those that do the same behind another."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from tensordict import TensorDict
from torch import Tensor

from pipeline.arrays.values import as_tensor
from pipeline.engine.draws import draw_as_deployed
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.routes import (
    Passage,
    Route,
    random_actions,
)
from pipeline.keys import DONE, Frame, Key
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import choices_of, is_continuous
from pipeline.specs.spec import effective

_FAR = 10  # Times a usual action, so that a clip shows.


class _Side(NamedTuple):
    """One chain's route, and the level in it at which actions mean the same as in the other's."""

    route: Route
    level: int

    @property
    def policys(self) -> FrameSpecs:
        return self.route.specs(self.route.top)

    def passage(self, steps: TensorDict) -> Passage:
        """Follow the policy's actions in these steps."""
        return self.route.passage(steps, _chosen(steps, self.policys), self.route.top)


class Translation:
    """Goes toward the env only as far as the two chains differ, as tried on some raw ``steps``.

    So what both do to actions needs no way back, and a clip in both cuts nothing off.

    Attributes:
        is_plain: Whether an action means the same behind both.
    """

    def __init__(self, old: Plan, new: Plan, steps: TensorDict) -> None:
        self.old, self.new = old, new
        routes = Route(old, draw_as_deployed), Route(new, draw_as_deployed)
        pairs = itertools.product(
            *([_Side(x, level) for level in range(x.top + 1)] for x in routes)
        )
        from_policy = sorted(pairs, key=lambda pair: -sum(side.level for side in pair))
        self._old, self._new = next(pair for pair in from_policy if _meet(pair[0], pair[1], steps))
        self.is_plain = (self._old, self._new) == from_policy[0]

    def for_new(self, old_steps: TensorDict) -> TensorDict:
        """Return steps that were taken behind the old chain, as if behind the new one."""
        return old_steps if self.is_plain else _retaken(old_steps, self._old, self._new)

    def for_old(self, new_steps: TensorDict) -> TensorDict:
        """The reverse. If the old chain looks at no action, they are zeros, and need no encode."""
        if self.is_plain:
            return new_steps
        if _reads_actions(self.old):
            return _retaken(new_steps, self._new, self._old)
        specs = self.old.after
        zeros = {key: specs[key].zero(new_steps.shape) for key in chosen_actions(specs)}
        return _with_actions(new_steps, chosen_actions(self.new.after), zeros)

    def in_states_of(
        self, old_steps: TensorDict, new_steps: TensorDict
    ) -> Callable[[Frame], Frame]:
        """Return the function from any actions of the old policy's in these steps to the new."""
        if self.is_plain:
            return lambda actions: actions
        old, new = self._old, self._new
        old_passage, new_passage = old.passage(old_steps), new.passage(new_steps)

        def translated(actions: Frame) -> Frame:
            actions = {key: x.to(old.policys[key].device) for key, x in actions.items()}
            met = old.route.inward(actions, old_passage, old.level)
            return _chosen(new.route.outward(met, new_passage, new.level), new.policys)

        return translated

    def known(self, steps: TensorDict) -> Tensor:
        """Return the steps that have a translation, which a lag takes from those at an edge."""
        late, early = (side.route.lags(side.level) for side in (self._old, self._new))
        episodes = self._old.route.episodes_in(steps)
        known = episodes.have(0)
        for lag in (*(-lag for lag in late), *early):
            known = episodes.shifted(known, lag) & episodes.have(lag)
        return as_tensor(known[..., None], steps[DONE].device)


def _meet(old: _Side, new: _Side, steps: TensorDict) -> bool:
    """Whether the same actions at these levels give the env the same."""
    if not (old.level or new.level):
        return True
    specs, new_specs = (side.route.specs(side.level) for side in (old, new))
    if _kinds(specs) != _kinds(new_specs):
        return False
    # They are in turn from the old range, from the new one, and from far outside.
    actions, others = random_actions(specs, steps.shape), random_actions(new_specs, steps.shape)
    for key in actions:
        if is_continuous(specs[key]):
            actions[key][:, 1::3] = others[key][:, 1::3]
            actions[key][:, 2::3] = _FAR * others[key][:, 2::3]
    one, other = (x.route.passage(steps, actions, x.level).levels[0] for x in (old, new))
    envs = old.route.specs(0)
    clamps = {key: effective(envs[key]).project for key in chosen_actions(envs)}
    return all(clamp(one[key]).equal(clamp(other[key])) for key, clamp in clamps.items())


def _retaken(steps: TensorDict, source: _Side, target: _Side) -> TensorDict:
    met = source.passage(steps).levels[source.level]
    actions = _chosen(target.route.taken(steps, met, target.level), target.policys)
    return _with_actions(steps, chosen_actions(source.policys), actions)


def _kinds(specs: FrameSpecs) -> dict[Key, object]:
    def kind(key: Key) -> object:
        spec = specs[key]
        choices = None if is_continuous(spec) else [x.tolist() for x in choices_of(spec.to("cpu"))]
        return spec.shape, spec.dtype, spec.device, choices

    return {key: kind(key) for key in chosen_actions(specs)}


def _chosen(actions: Frame | TensorDict, specs: FrameSpecs) -> Frame:
    return {key: actions[key] for key in chosen_actions(specs)}


def _with_actions(steps: TensorDict, old_keys: list[Key], actions: Frame) -> TensorDict:
    steps = steps.exclude(*old_keys).copy()
    for key, value in actions.items():
        steps.set(key, value)
    return steps


def _reads_actions(plan: Plan) -> bool:
    return any(
        step.hooks - {"inverse"} and not set(step.reads).isdisjoint(chosen_actions(step.after))
        for step in plan.steps
    )
