"""From the actions of a policy behind one chain to those that do the same behind another."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tensordict import TensorDict
from torch import Tensor

from pipeline.engine.draws import draw_as_deployed
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.routes import (
    Passage,
    Route,
    in_one_episode,
    random_actions,
    shifted,
)
from pipeline.keys import Frame, Key
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import choices_of, is_continuous
from pipeline.specs.spec import effective

_FAR = 10  # Times a usual action, so that a clip shows.


class Translation:
    """Goes toward the env only as far as the two chains differ, as tried on some raw ``steps``.

    So what both do to actions needs no way back, and a clip in both cuts nothing off.

    Attributes:
        is_plain: Whether an action means the same behind both.
    """

    def __init__(self, old: Plan, new: Plan, steps: TensorDict) -> None:
        self.old, self.new = old, new
        self._routes = Route(old, draw_as_deployed), Route(new, draw_as_deployed)
        pairs = itertools.product(*(range(route.top + 1) for route in self._routes))
        from_policy = sorted(pairs, key=sum, reverse=True)
        self._levels = next(pair for pair in from_policy if self._meet_at(pair, steps))
        self.is_plain = self._levels == from_policy[0]
        for route in () if self.is_plain else self._routes:
            route.find_lags(steps)

    def _meet_at(self, levels: tuple[int, ...], steps: TensorDict) -> bool:
        """Whether the same actions at these levels give the env the same."""
        if not any(levels):
            return True
        specs = [route.specs(level) for route, level in zip(self._routes, levels)]
        if _kinds(specs[0]) != _kinds(specs[1]):
            return False
        actions, others = (random_actions(each, steps.shape) for each in specs)
        for key in (key for key in actions if is_continuous(specs[0][key])):
            actions[key][:, 1::3], actions[key][:, 2::3] = (
                others[key][:, 1::3],
                _FAR * others[key][:, 2::3],
            )
        one, other = (
            route.passage(steps, actions, level).levels[0]
            for route, level in zip(self._routes, levels)
        )
        bounds = {key: effective(self.old.before[key]) for key in chosen_actions(self.old.before)}
        return all(x.project(one[key]).equal(x.project(other[key])) for key, x in bounds.items())

    def for_new(self, old_steps: TensorDict) -> TensorDict:
        """Return steps that were taken behind the old chain, as if behind the new one."""
        return self._retaken(old_steps, 0, 1)

    def for_old(self, new_steps: TensorDict) -> TensorDict:
        """The reverse. If the old chain looks at no action, they are zeros, and need no encode."""
        if self.is_plain or _reads_actions(self.old):
            return self._retaken(new_steps, 1, 0)
        specs = self.old.after
        zeros = {key: specs[key].zero(new_steps.shape) for key in chosen_actions(specs)}
        return _with_actions(new_steps, chosen_actions(self.new.after), zeros)

    def _retaken(self, steps: TensorDict, source: int, target: int) -> TensorDict:
        if self.is_plain:
            return steps
        met = self._passage(source, steps).levels[self._levels[source]]
        route = self._routes[target]
        actions = _chosen(route.taken(steps, met, self._levels[target]), route.specs(route.top))
        return _with_actions(steps, chosen_actions((self.old, self.new)[source].after), actions)

    def in_states_of(
        self, old_steps: TensorDict, new_steps: TensorDict
    ) -> Callable[[Frame], Frame]:
        """Return the function from any actions of the old policy's in these steps to the new."""
        if self.is_plain:
            return lambda actions: actions
        passages = self._passage(0, old_steps), self._passage(1, new_steps)

        def translated(actions: Frame) -> Frame:
            old, new = self._routes
            actions = {key: x.to(self.old.after[key].device) for key, x in actions.items()}
            met = old.inward(actions, passages[0], self._levels[0])
            return _chosen(new.outward(met, passages[1], self._levels[1]), self.new.after)

        return translated

    def known(self, steps: TensorDict) -> Tensor:
        """Return the steps that have a translation, which a lag takes from those at an edge."""
        late, early = (route.lags(level) for route, level in zip(self._routes, self._levels))
        known = in_one_episode(steps, 0)
        for lag in (*(-lag for lag in late), *early):
            known = shifted(known, lag) & in_one_episode(steps, lag)
        return known

    def _passage(self, side: int, steps: TensorDict) -> Passage:
        route = self._routes[side]
        return route.passage(steps, _chosen(steps, route.specs(route.top)), route.top)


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
