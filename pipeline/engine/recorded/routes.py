"""The way of actions through a plan, in both directions, on raw steps.

Time is the dimension of that name, or else the last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import Indices, as_array, as_tensor, cat_frames, take
from pipeline.engine.draws import Draw
from pipeline.engine.executor import Executor
from pipeline.engine.node import State
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.episodes import Episodes, has_next
from pipeline.engine.recorded.replay import Replay, States
from pipeline.engine.stage import Stage
from pipeline.engine.way_back import encoded
from pipeline.keys import FLAGS, NEXT, TIME, Frame, Key, flatten, is_under, join, nest, path
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.spec import effective

_LONGEST_LAG, _TRIED_ROWS = 64, 2
_PLACE = "_place"
# Gives the actions for the steps in some places, and the state of the last stage in those.
Choose = Callable[[Indices, State], Frame]


class Passage(NamedTuple):
    """What went through a route in each step: the actions by level, and its stages' states."""

    levels: list[Frame]
    states: list[State]
    episodes: Episodes


class Route:
    """The stages of a bound plan that map actions.

    Level 0 has the env's actions, and each further one those that the next stage receives. A stage
    that holds an action back, or plays a chunk of them, is no function of one step. It counts as a
    shift in time.

    Attributes:
        top: The level of the policy's actions.
    """

    def __init__(self, plan: Plan, draw: Draw) -> None:
        self._plan, self._draw = plan, draw
        self._stages = [stage for stage in Executor(plan).stages if stage.inward]
        self.top = len(self._stages)

    def specs(self, level: int) -> FrameSpecs:
        return self._stages[level - 1].step.after if level else self._plan.before

    @property
    def needs_history(self) -> bool:
        """Whether the policy's action for one of the env's depends on the steps before."""
        return any(map(_needs_state, self._stages))

    @property
    def steps_ahead(self) -> int:
        """On how many of the env's later actions one of the policy's depends."""
        chunks = [max(stage.step.transform.chunk_length - 1, 0) for stage in self._stages]
        return sum(chunks) + sum(max(lags.values(), default=0) for lags in self._lags)

    def lags(self, level: int) -> list[int]:
        """Return each lag from ``level`` to the policy."""
        return [lag for lags in self._lags[level:] for lag in lags.values()]

    def episodes_in(self, steps: TensorDictBase) -> Episodes:
        leaves = flatten(steps)
        observed = [key for key in self._plan.before.observation_keys if key in leaves]
        return Episodes(leaves, tuple(steps.shape), _time_of(steps), observed)

    def passage(self, steps: TensorDictBase, actions: Frame, level: int) -> Passage:
        """Follow to the env the actions that were taken at ``level``."""
        return self._run(steps, level, lambda place, _: take(actions, place))

    def taken(self, steps: TensorDictBase, actions: Frame, level: int) -> Frame:
        """Return what the policy has to take, step by step, to give these actions at ``level``.

        Beside a chunk stand the flags of its padding.
        """
        episodes = self.episodes_in(steps) if self.needs_history or self.has_chunks else None
        pads: Frame = {}
        for index in range(level, self.top):
            stage = self._stages[index]
            sent = with_carried(actions, stage.step.before)
            early = {} if episodes is None else self._early(index, sent, episodes)

            def choose(place: Indices, state: State) -> Frame:
                return encoded(stage, take(sent, place), state) | take(early, place)  # noqa: B023

            if _needs_state(stage):
                actions = self._run(steps, index + 1, choose).levels[-1]
            else:
                actions = choose((), None)
            if episodes is not None:
                pads |= _pads(stage, episodes)
        return actions | pads

    def inward(self, actions: Frame, passage: Passage, level: int) -> Frame:
        """Return what other actions of the policy's would have been at ``level``, and when."""
        for index in reversed(range(level, self.top)):
            stage, lags = self._stages[index], self._lags[index]
            late = {key: passage.episodes.shifted(actions[key], -lag) for key, lag in lags.items()}
            for key, chunk in _chunks(stage):
                late[key] = actions[chunk].select(passage.episodes.starts.ndim, 0)
            actions = stage.sent(with_carried(actions, stage.step.after), passage.states[index])
            actions |= late
        return actions

    def outward(self, actions: Frame, passage: Passage, level: int) -> Frame:
        """Return what the policy would have had to take, in each step alone, to give these."""
        for index in range(level, self.top):
            stage, early = self._stages[index], self._early(index, actions, passage.episodes)
            sent = with_carried(actions, stage.step.before)
            actions = encoded(stage, sent, passage.states[index]) | early
        return actions

    def _early(self, index: int, sent: Frame, episodes: Episodes) -> Frame:
        """Return the actions that a stage has to receive before the step in which it sends them."""
        stage = self._stages[index]
        early = {key: episodes.shifted(sent[key], lag) for key, lag in self._lags[index].items()}
        for key, chunk in _chunks(stage):
            ahead = [episodes.shifted(sent[key], lag) for lag in _offsets(stage)]
            early[chunk] = torch.stack(ahead, episodes.starts.ndim)
        return early

    @property
    def has_chunks(self) -> bool:
        return any(map(_chunks, self._stages))

    @cached_property
    def _lags(self) -> list[dict[Key, int]]:
        """See which stages hold actions back, by sending random ones along a made-up episode."""
        if not self.needs_history:
            return [{} for _ in self._stages]
        specs, shape = self._plan.before, torch.Size([_TRIED_ROWS, 2 * _LONGEST_LAG])
        generator = torch.Generator().manual_seed(0)
        seen = {key: specs[key].rand(generator=generator) for key in specs.observation_keys}
        steps = nest({key: x.expand(*shape, *x.shape) for key, x in seen.items()}, shape)
        levels = self.passage(steps, random_actions(self.specs(self.top), shape), self.top).levels
        return [_lags_between(*pair) for pair in zip(levels[1:], levels)]

    def _run(self, steps: TensorDictBase, level: int, choose: Choose) -> Passage:
        episodes, stages = self.episodes_in(steps), self._stages[:level]
        if not stages:
            return Passage([choose((), None)], [], episodes)
        recorder = _Recorder(self._plan.until(stages[-1].index + 1), self._draw, choose)
        if not any("update" in stage.step.hooks for stage in stages):
            return Passage(*recorder.passage((), recorder.executor.no_states), episodes)
        data, batch = flatten(steps), tuple(steps.shape)
        if not has_next(data):
            data |= {join(NEXT, flag): data[flag] for flag in FLAGS if flag in data}
        for key in self._plan.before.observation_keys:
            if join(NEXT, key) not in data:
                data[join(NEXT, key)] = episodes.shifted(data[key], 1)
        return Passage(*recorder.record(data, batch, _time_of(steps)), episodes)


class _Recorder(Replay):
    """Replays steps with the actions that it is told, and notes their passage in each."""

    def __init__(self, plan: Plan, draw: Draw, choose: Choose) -> None:
        super().__init__(plan, draw)
        self._choose, self.reads_actions = choose, True
        self._noted: list[tuple[np.ndarray, list[Frame], list[State]]] = []

    def passage(self, place: Indices, states: States) -> tuple[list[Frame], list[State]]:
        actions = with_carried(self._choose(place, states[-1]), self.plan.after)
        sent, received = self.executor.inverse({k: as_array(x) for k, x in actions.items()}, states)
        places = sorted(received)
        levels = [_copied(each) for each in (sent, *(received[place] for place in places))]
        return levels, [states[place] and _copied(states[place] or {}) for place in places]

    def record(
        self, data: Frame, batch: tuple[int, ...], axis: int
    ) -> tuple[list[Frame], list[State]]:
        """Return the passage of all these steps."""
        places = np.moveaxis(np.indices(batch), 0, -1)
        self.run(self.inputs(data) | {_PLACE: places}, batch, axis)
        visited, levels, states = zip(*self._noted)
        order = np.ravel_multi_index(tuple(np.concatenate(visited).T), batch).argsort()

        def in_place(turns: Sequence[Frame]) -> Frame:
            return take(cat_frames(turns), (order.reshape(batch),))

        return [*map(in_place, zip(*levels))], [x[0] and in_place(x) for x in zip(*states)]

    def advance(
        self, step: Frame, batch: tuple[int, ...], states: States, *others: tuple[str, ...]
    ) -> tuple[Frame, States]:
        levels, kept = self.passage(tuple(step[_PLACE].T), states)
        self._noted.append((step[_PLACE], levels, kept))
        actions = {key: as_array(x) for key, x in levels[-1].items()}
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


def pad_key(chunk: Key) -> Key:
    *branch, name = path(chunk)
    return join(*branch, f"{name}_is_pad")


def _time_of(steps: TensorDictBase) -> int:
    return steps.names.index(TIME) if TIME in steps.names else steps.ndim - 1


def _needs_state(stage: Stage) -> bool:
    return stage.step.remembers and not stage.step.transform.chunk_length


def _offsets(stage: Stage) -> range:
    return range(stage.step.transform.chunk_length)


def _chunks(stage: Stage) -> tuple[tuple[Key, Key], ...]:
    """Return each action that it plays from a chunk, with the key of that."""
    return stage.step.keys.action_pairs if _offsets(stage) else ()


def _pads(stage: Stage, episodes: Episodes) -> Frame:
    pads = {}
    for _, chunk in _chunks(stage):
        flags = np.stack([~episodes.have(lag) for lag in _offsets(stage)], -1)
        pads[pad_key(chunk)] = as_tensor(flags, stage.step.after[chunk].device)
    return pads


def _lags_between(received: Frame, sent: Frame) -> dict[Key, int]:
    """Return the lags of those actions that are sent on unchanged, but later."""

    def is_lag(key: Key, lag: int) -> bool:
        return sent[key][:, lag:].cpu().equal(received[key][:, : 2 * _LONGEST_LAG - lag].cpu())

    keys = [key for key in received if key in sent and received[key].shape == sent[key].shape]
    lags = {key: next((lag for lag in range(_LONGEST_LAG) if is_lag(key, lag)), 0) for key in keys}
    return {key: lag for key, lag in lags.items() if lag}


def _copied(values: Frame) -> Frame:
    return {name: as_tensor(x).clone() for name, x in values.items()}
