"""Running a plan over a window of frames, of which only the last one's result is wanted.

A transform with a history of ``n`` frames does work in proportion to ``n`` on each. So its first
``n`` frames of a window are only noted, and its state is then made from them at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from pipeline.arrays import any_true, put, true_rows
from pipeline.engine.host_stage import Stage
from pipeline.engine.plan import Step
from pipeline.engine.protocol import RENDER, First, Run, State
from pipeline.keys import FIRST, Frame


@runtime_checkable
class RemembersFrames(Protocol):
    def state_after(self, state: State, frames: Sequence[Frame]) -> State:
        """Return the state after ``history + 1`` frames, given that after the first of them.

        The frames hold NumPy arrays. Rows whose episodes are shorter repeat their first frame.
        """


def skipping_ahead(step: Step, stage: Stage) -> Stage:
    """Return a stage whose output is true only from ``history`` frames after a start on."""
    transform, history = step.node.transform, step.binding.history or 0
    if history < 2 or not (
        stage.run and stage.on_arrays and isinstance(transform, RemembersFrames)
    ):
        return stage
    every_frame: Run = stage.run
    noted: list[Frame] = []
    written: Frame = {}

    def run(frame: Frame, state: State, first: First, mode: int) -> tuple[Frame, State]:
        if first is True:
            noted[:] = [dict(frame)]
            frame, state = every_frame(frame, state, first, mode)
            written.update({key: frame[key] for key in step.writes})
        elif not noted:
            frame, state = every_frame(frame, state, first, mode)
        elif len(noted) < history:
            noted.append(frame)
            frame = frame | written
        else:
            state = transform.state_after(state, _padded([*noted, frame], step))
            noted.clear()
            written.clear()
            frame, state = every_frame(frame, state, first, RENDER)
        return frame, state

    return stage._replace(run=run)


def _padded(frames: list[Frame], step: Step) -> list[Frame]:
    """Make each row's repeats of its first frame equal, which noise further in may have undone."""
    for t in range(len(frames) - 1, 0, -1):
        first: np.ndarray = frames[t][FIRST]
        if any_true(first):
            rows, earlier = true_rows(first), frames[t - 1]
            same = {key: put(earlier[key], rows, frames[t][key][rows]) for key in step.reads}
            frames[t - 1] = earlier | same
    return frames
