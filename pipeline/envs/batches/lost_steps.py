"""The step that is made up to end the episodes of a worker that was lost."""

from __future__ import annotations

import numpy as np

from pipeline.envs.core import Core
from pipeline.envs.layout import Layout
from pipeline.envs.source import Source
from pipeline.keys import (
    DONE,
    FIRST,
    NEXT,
    REWARD,
    STEP_INDEX,
    TERMINATED,
    TRUNCATED,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    join,
)
from pipeline.specs.spec import host_zeros


def last_step(layout: Layout, frame: Frame, raw_root: Frame, actions: Frame) -> tuple[Frame, Frame]:
    """Return the next frame and the raw entries: the same observations, no reward, truncated."""
    yes = np.ones_like(frame[DONE])
    end: Frame = {REWARD: np.zeros_like(frame[REWARD]), DONE: yes, TERMINATED: ~yes, TRUNCATED: yes}
    zeros = {key: host_zeros(spec, yes.shape[:-1]) for key, spec in layout.raw.items()}
    zeros[STEP_INDEX] = np.full(yes.shape, UNKNOWN_INDEX)
    following = {join(NEXT, key): value for key, value in (raw_root | end).items()}
    absent = frame[DONE]  # Only an agent can be done and still take a step.
    valid = {VALID: ~absent} if VALID in layout.raw else {}
    return frame | actions | end | {FIRST: absent}, zeros | raw_root | valid | actions | following


def lost_envs(layout: Layout, frame: Frame, raw_root: Frame) -> Core:
    """Return what stands where a lost worker's envs stood, for a policy to take a last step."""
    core = Core(_Lost(layout, raw_root))
    core.episode = core.episode_at(frame)
    core.simulation.clock.go_on_at(np.full(frame[DONE].shape, UNKNOWN_INDEX))
    return core


class _Lost(Source):
    def __init__(self, layout: Layout, raw_root: Frame) -> None:
        super().__init__(layout.batch)
        self._layout, self._raw_root = layout, raw_root

    def describe(self) -> Layout:
        return self._layout

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        frame, self._raw = last_step(self._layout, before, self._raw_root, actions)
        return frame

    def last_raw(self) -> Frame:
        return self._raw
