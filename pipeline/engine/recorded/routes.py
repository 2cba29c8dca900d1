"""The way of actions through a plan, in both directions, on raw steps of shape ``[rows, time]``."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.arrays.values import as_array, as_tensor
from pipeline.engine.draws import Draw
from pipeline.engine.executor import Executor
from pipeline.engine.node import State
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.replay import Replay, States
from pipeline.engine.way_back import encoded
from pipeline.keys import DONE, NEXT, VALID, Frame, Key, flatten, is_under
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.spec import effective

_LONGEST_LAG = 64
# Gives the actions for a time, or for all times, and the state of the last stage by then.
Choose = Callable[[int | slice, State], Frame]


class Passage(NamedTuple):
    """What went through a route in each step: the actions by level, and its stages' states."""

    levels: list[Frame]
    states: list[State]


class Route:
    """The stages of a bound plan that map actions.

    Level 0 has the env's actions, and each further one those that the next stage receives. A stage
    that only holds an action back is no function of one step, so it counts as a shift in time.

    Attributes:
        top: The level of the policy's actions.
    """

    def __init__(self, plan: Plan, draw: Draw) -> None:
        self._plan, self._draw = plan, draw
        self._stages = [stage for stage in Executor(plan).stages if stage.inward]
        self.top = len(self._stages)
        self._lags: list[dict[Key, int]] = [{} for _ in self._stages]

    def specs(self, level: int) -> FrameSpecs:
        return self._stages[level - 1].step.after if level else self._plan.before

    @property
    def remembers(self) -> bool:
        return any(stage.step.remembers for stage in self._stages)

    def find_lags(self, steps: TensorDictBase) -> None:
        """See which stages hold actions back, by sending random ones along these steps."""
        if self.remembers:
            actions = random_actions(self.specs(self.top), steps.shape)
            levels = self.passage(steps, actions, self.top).levels
            self._lags = [_lags(*pair, steps) for pair in zip(levels[1:], levels)]

    def passage(self, steps: TensorDictBase, actions: Frame, level: int) -> Passage:
        """Follow to the env the actions that were taken at ``level``."""
        return self._run(steps, level, lambda time, _: _at(actions, time))

    def taken(self, steps: TensorDictBase, actions: Frame, level: int) -> Frame:
        """Return what the policy has to take, step by step, to give these actions at ``level``."""
        for index in range(level, self.top):
            stage, early = self._stages[index], _early(actions, self._lags[index])

            def choose(time: int | slice, state: State) -> Frame:
                sent = with_carried(_at(actions, time), stage.step.before)  # noqa: B023
                return encoded(stage, sent, state) | _at(early, time)  # noqa: B023

            actions = self._run(steps, index + 1, choose).levels[-1]
        return actions

    def inward(self, actions: Frame, passage: Passage, level: int) -> Frame:
        """Return what other actions of the policy's would have been at ``level``, and when."""
        for index in reversed(range(level, self.top)):
            stage, lags = self._stages[index], self._lags[index]
            late = _early(actions, {key: -lag for key, lag in lags.items()})
            actions = stage.sent(with_carried(actions, stage.step.after), passage.states[index])
            actions |= late
        return actions

    def outward(self, actions: Frame, passage: Passage, level: int) -> Frame:
        """Return what the policy would have had to take, in each step alone, to give these."""
        for index in range(level, self.top):
            stage, early = self._stages[index], _early(actions, self._lags[index])
            sent = with_carried(actions, stage.step.before)
            actions = encoded(stage, sent, passage.states[index]) | early
        return actions

    def lags(self, level: int) -> list[int]:
        """Return each shift in time from ``level`` to the policy."""
        return [lag for lags in self._lags[level:] for lag in lags.values()]

    def _run(self, steps: TensorDictBase, level: int, choose: Choose) -> Passage:
        if not level:
            return Passage([choose(slice(None), None)], [])
        stages = self._stages[:level]
        recorder = _Recorder(self._plan.until(stages[-1].index + 1), self._draw, choose)
        if not any("update" in stage.step.hooks for stage in stages):
            return recorder.passage(slice(None), recorder.executor.no_states)
        recorder.run(recorder.inputs(flatten(steps)), tuple(steps.shape), axis=1)
        levels, states = (zip(*each) for each in zip(*recorder.passages))
        return Passage([*map(_stacked, levels)], [x[0] and _stacked(x) for x in states])


class _Recorder(Replay):
    """Replays steps with the actions that it is told, and notes their passage in each."""

    def __init__(self, plan: Plan, draw: Draw, choose: Choose) -> None:
        super().__init__(plan, draw)
        self._choose = choose
        self.passages: list[Passage] = []

    def passage(self, time: int | slice, states: States) -> Passage:
        actions = with_carried(self._choose(time, states[-1]), self.plan.after)
        sent, received = self.executor.inverse({k: as_array(x) for k, x in actions.items()}, states)
        places = sorted(received)
        levels = [_copied(each) for each in (sent, *(received[place] for place in places))]
        return Passage(levels, [states[place] and _copied(states[place] or {}) for place in places])

    def advance(
        self, step: Frame, batch: tuple[int, ...], states: States, *others: tuple[str, ...]
    ) -> tuple[Frame, States]:
        self.passages.append(self.passage(len(self.passages), states))
        actions = {key: as_array(x) for key, x in self.passages[-1].levels[-1].items()}
        return super().advance(step | actions, batch, states, *others)


def random_actions(specs: FrameSpecs, batch: torch.Size) -> Frame:
    """Return such as no clip cuts, which are the same for equal specs."""
    generator = torch.Generator().manual_seed(0)
    unclipped = {key: effective(specs[key]).to(specs[key].device) for key in chosen_actions(specs)}
    return {key: spec.rand(batch, generator=generator) for key, spec in unclipped.items()}


def with_carried(actions: Frame, specs: FrameSpecs) -> Frame:
    """Return the actions in ``specs``, with zeros for state that a policy carries and they lack."""
    first = chosen_actions(specs)[0]
    batch = actions[first].shape[: actions[first].ndim - specs[first].ndim]
    return {
        key: specs[key].zero(batch) if is_under(key, NEXT) and key not in actions else actions[key]
        for key in specs.action_keys
    }


def shifted(x: Tensor, lag: int) -> Tensor:
    """Return for each step the value ``lag`` steps later, or the nearest that there is."""
    times = torch.arange(x.shape[1], device=x.device)
    return x[:, (times + lag).clamp(0, len(times) - 1)]


def in_one_episode(steps: TensorDictBase, lag: int) -> Tensor:
    """Return the steps that are real, and have one ``lag`` steps later in their episode."""
    ends: Tensor = steps[NEXT, DONE]
    episodes = ends.cumsum(1) - ends.long()
    times = torch.arange(ends.shape[1], device=ends.device)[:, None] + lag
    is_there = (times >= 0) & (times < ends.shape[1]) & (shifted(episodes, lag) == episodes)
    return is_there & steps[VALID] & shifted(steps[VALID], lag) if VALID in steps else is_there


def _lags(received: Frame, sent: Frame, steps: TensorDictBase) -> dict[Key, int]:
    """Return the lags of those actions that are sent on unchanged, but later."""

    def is_lag(key: Key, lag: int) -> bool:
        rows = in_one_episode(steps, lag)[..., 0].cpu()
        return bool(rows.any()) and shifted(sent[key], lag).cpu()[rows].equal(
            received[key].cpu()[rows]
        )

    keys = [key for key in received if key in sent and received[key].shape == sent[key].shape]
    tried = range(min(_LONGEST_LAG, steps.shape[1]))
    lags = {key: next((lag for lag in tried if is_lag(key, lag)), 0) for key in keys}
    return {key: lag for key, lag in lags.items() if lag}


def _early(actions: Frame, lags: dict[Key, int]) -> Frame:
    return {key: shifted(actions[key], lag) for key, lag in lags.items()}


def _at(actions: Frame, time: int | slice) -> Frame:
    return {key: x[:, time] for key, x in actions.items()}


def _copied(values: Frame) -> Frame:
    return {name: as_tensor(x).clone() for name, x in values.items()}


def _stacked(frames: tuple[Frame, ...]) -> Frame:
    return {name: torch.stack([frame[name] for frame in frames], 1) for name in frames[0]}
