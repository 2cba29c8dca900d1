"""The host executor: a plan on frames of NumPy arrays, for live envs and recorded data alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pipeline.arrays import any_true, as_array, as_tensor, put, true_rows
from pipeline.engine.draws import Draw, draw_globally
from pipeline.engine.host_stage import Stage, build_stage
from pipeline.engine.plan import Plan, Step
from pipeline.engine.protocol import RENDER, First, Received, State, States, Timer
from pipeline.keys import FIRST, Frame
from pipeline.specs.spec import host_zeros

Adapt = Callable[[Step, Stage], Stage]  # Gives the stage to run in the place of a step's own.


class HostExecutor:
    """Runs a plan on frames. It holds no episode state: callers pass that in and get it back."""

    def __init__(
        self,
        plan: Plan,
        kernels: bool = True,
        timer: Timer | None = None,
        draw: Draw = draw_globally,
        adapt: Adapt | None = None,
    ) -> None:
        stages = [build_stage(step, kernels, draw) for step in plan.steps]
        if adapt is not None:
            stages = [adapt(step, stage) for step, stage in zip(plan.steps, stages)]
        if timer is not None:
            stages = [_timed(stage, step, timer) for stage, step in zip(stages, plan.steps)]
        self.plan, self.stages = plan, stages
        self._forward = [
            (index, stage.run, stage.render, plan.steps[index] if stage.inverse else None)
            for index, stage in enumerate(stages)
            if stage.run or stage.inverse
        ]
        self._backward = [(i, s.inverse) for i, s in enumerate(stages) if s.inverse][::-1]
        self.inverts = bool(self._backward)

    def no_states(self) -> States:
        return [None] * len(self.stages)

    def inverse(self, actions: Frame, states: Sequence[State]) -> tuple[Frame, Received]:
        """Return the policy's actions as the base env takes them."""
        received = {}
        for index, inverse in self._backward:
            received[index] = actions
            actions = inverse(dict(actions), states[index])
        return actions, received

    def forward(
        self, frame: Frame, states: Sequence[State], first: First, received: Received, mode: int
    ) -> tuple[Frame, States]:
        """Return the output frame and the new states. A step with no state starts afresh."""
        frame, states = frame.copy(), list(states)
        for index, run, render, step in self._forward:
            if step is not None:
                for key in step.before.action_keys:
                    del frame[key]
                actions = received.get(index)
                if actions is None or first is True:
                    batch = frame[FIRST].shape[:-1]
                    actions = {key: host_zeros(spec, batch) for key, spec in step.received.items()}
                elif first:
                    actions = {key: put(value, first, 0) for key, value in actions.items()}
                frame.update(actions)
            if render is not None:
                frame = render(frame, None)
            elif run is not None:
                frame, states[index] = run(frame, states[index], first, mode)
        return frame, states

    def render_again(
        self, frame: Frame, states: States, received: Received
    ) -> tuple[Frame, States]:
        """Render the current frame after an edit, given the states that are still valid."""
        return self.forward(frame, states, first_rows(frame), received, RENDER)

    def adopted(self, states: States) -> States:
        """Return states from before an edit, in the kind of value that the stages now take."""
        return [_converted(state, stage) for state, stage in zip(states, self.stages)]


def _timed(stage: Stage, step: Step, timer: Timer) -> Stage:
    run, inverse = (
        None if function is None else timer(step.position, step.node.transform, function)
        for function in (stage.run, stage.inverse)
    )
    return Stage(run, inverse, stage.on_arrays)


def _converted(state: State, stage: Stage) -> State:
    """Return ``state`` in the kind of value that the stage's hooks take."""
    if state is None:
        return None
    tensors = {name: as_tensor(value) for name, value in state.items()}
    return {name: as_array(x) for name, x in tensors.items()} if stage.on_arrays else tensors


def first_rows(frame: Frame) -> First:
    first = frame[FIRST]
    if not any_true(first):
        return None
    return true_rows(first) if first.ndim > 1 else True
