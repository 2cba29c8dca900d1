"""The step that is made up to end the episodes of a worker that was lost."""

from __future__ import annotations

import numpy as np

from pipeline.envs.core import Episode, Prepared, Source
from pipeline.envs.layout import Layout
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


class LostEnvs(Source):
    """Stands where the envs of a lost worker stood, for a policy to take their last step."""

    def __init__(self, layout: Layout, frame: Frame, raw_root: Frame) -> None:
        super().__init__(layout.batch)
        self.prepared = Prepared(layout)
        self.episode = Episode(frame, self.prepared, self.simulation.moment)
        self._frame, self._raw_root = frame, raw_root
        self.clock.go_on_at(np.full(frame[DONE].shape, UNKNOWN_INDEX))

    def step_simulators(self, actions: Frame, then_reset: bool) -> Frame:
        frame, self._raw = last_step(self.layout, self._frame, self._raw_root, actions)
        return frame

    def last_raw(self) -> Frame:
        return self._raw
