"""Running a plan: on live envs, on recorded data, in a buffer and in an exported policy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from pipeline.arrays.rows import Rows, rows_where
from pipeline.engine.draws import Draw, draw_globally
from pipeline.engine.node import State, moments_in, overrides
from pipeline.engine.plan import Plan, Step
from pipeline.engine.stage import Stage
from pipeline.engine.work import Received, Work, run_all, runs_of
from pipeline.keys import DONE, FIRST, Frame

Adapt = Callable[[Stage], Stage]  # Gives the stage to run in the place of a step's own.


class Executor:
    """The stages of a bound plan. It holds no episode state: callers pass that in and get it back.

    Args:
        on_tensors: Whether frames hold tensors, which nothing may read.
        start: How many states, of the chains further in, come before those of this plan.

    Attributes:
        inward: What takes the policy's actions to the env's side.
        outward: What takes a frame through the chain.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        on_tensors: bool = False,
        start: int = 0,
        draw: Draw = draw_globally,
        adapt: Adapt | None = None,
    ) -> None:
        self.stages: list[Stage] = []
        for index, step in enumerate(plan.steps, start):
            _store_constants(step)
            if on_tensors:
                _move_statistics(step)
            stage = Stage(step, index, draw, on_tensors)
            self.stages.append(stage if adapt is None else adapt(stage))
        self.inward = [each for stage in reversed(self.stages) for each in stage.inward]
        self.outward = [each for stage in self.stages for each in stage.outward]
        self._inward, self._outward = runs_of(self.inward), runs_of(self.outward)
        self.no_states: Sequence[State] = (None,) * (start + len(self.stages))

    def inverse(self, actions: Frame, states: Sequence[State]) -> tuple[Frame, Received]:
        """Return the policy's actions as the base env takes them, and as each stage got them."""
        work = Work(actions, states)
        run_all(self._inward, work)
        return work.actions, work.received

    def forward(
        self,
        frame: Frame,
        states: Sequence[State],
        first: Rows | None,
        received: Received,
        *,
        learns: bool = False,
        is_new: bool = True,
    ) -> tuple[Frame, list[State]]:
        """Return the output frame and the new states. ``Work`` describes the arguments."""
        work = Work({}, states)
        work.frame, work.first, work.received = frame, first, received
        work.learns, work.is_new = learns, is_new
        if learns:
            leave_out_absent(work)
        run_all(self._outward, work)
        return work.frame, work.states


def leave_out_absent(work: Work) -> None:
    """The frame of an absent agent is a first frame that is done, and does not count."""
    if work.counted is not None:
        work.counted = work.counted.without(rows_where(work.frame[FIRST] & work.frame[DONE]))


def _store_constants(step: Step) -> None:
    if overrides(type(step.transform), "make_constants"):
        with torch.inference_mode(False), torch.no_grad():  # They outlive the caller's mode.
            vars(step.transform)["bound_constants"] = step.transform.make_constants(step.before)


def _move_statistics(step: Step) -> None:
    """Bring them to the inputs' device. A frozen copy leaves them with the one that learns."""
    transform, moments = step.transform, moments_in(step.transform)
    if moments is not None and not (transform.frozen and len(moments.users) > 1):
        devices = {key: step.before[key].device for key in step.measured}
        # The meta device would lose what has been learned.
        moments.move({key: to for key, to in devices.items() if to.type != "meta"}, transform)
