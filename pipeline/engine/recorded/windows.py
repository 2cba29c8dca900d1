"""Running a plan over a window of frames, of which only the last one's result is wanted.

A transform with a history of ``n`` frames does work in proportion to ``n`` on each. So its first
``n`` frames of a window are only noted, and its state is then made from them at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from pipeline.arrays.rows import rows_where
from pipeline.engine.guard import Guard, read_only
from pipeline.engine.node import State, author_of, is_trusted, takes_arrays
from pipeline.engine.plan import Step
from pipeline.engine.stage import Stage
from pipeline.engine.work import Run, Work
from pipeline.keys import FIRST, Frame


@runtime_checkable
class RemembersFrames(Protocol):
    def state_after(self, state: State, frames: Sequence[Frame]) -> State:
        """Return the state after ``history + 1`` frames, given that after the first of them.

        The frames hold NumPy arrays. Rows whose episodes are shorter repeat their first frame.
        """


def skipping_ahead(stage: Stage) -> Stage:
    """Return a stage whose output is true only from ``history`` frames after a start on."""
    step = stage.step
    if (step.history or 0) >= 2 and _can_skip(stage):
        stage.outward = [
            each._replace(run=_skipping(each.run, stage)) if each.owner else each
            for each in stage.outward
        ]
    return stage


def _can_skip(stage: Stage) -> bool:
    """An inherited ``state_after`` does not hold for a subclass that has changed ``update``."""
    transform, cls = stage.step.transform, type(stage.step.transform)
    if not (stage.takes_arrays and isinstance(transform, RemembersFrames)):
        return False
    gets_arrays = takes_arrays(transform) or is_trusted(transform, ["state_after"])
    knows_update = issubclass(author_of(cls, "state_after"), author_of(cls, "update"))
    return gets_arrays and knows_update and "update" not in vars(transform)


def _skipping(every_frame: Run, stage: Stage) -> Run:
    step, index = stage.step, stage.index
    transform, history = step.transform, step.history
    assert isinstance(transform, RemembersFrames) and history is not None
    is_ours = stage.guard is None and is_trusted(transform, ["state_after"])
    guard = Guard(step.name, lends_arrays=True, on_host=True, takes_both=True)
    noted: list[Frame] = []
    written: Frame = {}

    def state_after(state: State, frames: list[Frame]) -> State:
        if is_ours:
            return transform.state_after(state, frames)
        lent = [{key: read_only(value) for key, value in frame.items()} for frame in frames]
        state = transform.state_after(guard.lend_state(state), lent)
        return guard.keep_state(state, frames[0][FIRST].shape[:-1])

    def run(work: Work) -> None:
        if work.first is not None and work.first.is_all:
            noted[:] = [work.frame]
            every_frame(work)
            written.update({key: work.frame[key] for key in step.writes})
        elif not noted:
            every_frame(work)
        elif len(noted) < history:
            noted.append(work.frame)
            work.frame = work.frame | written
        else:
            frames = _padded([*noted, work.frame], step)
            work.states[index] = state_after(work.states[index], frames)
            noted.clear()
            written.clear()
            work.is_new = False
            every_frame(work)
            work.is_new = True

    return run


def _padded(frames: list[Frame], step: Step) -> list[Frame]:
    """Make each row's repeats of its first frame equal, which noise further in may have undone."""
    for t in range(len(frames) - 1, 0, -1):
        if rows := rows_where(frames[t][FIRST]):
            earlier = frames[t - 1]
            same = {key: rows.put(earlier[key], rows.pick(frames[t][key])) for key in step.reads}
            frames[t - 1] = earlier | same
    return frames
