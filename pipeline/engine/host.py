"""The code that runs a resolved chain, for live envs and recorded data alike."""

from __future__ import annotations

from pipeline.arrays import Rows, merge, put
from pipeline.engine.host_stage import First, Stage, State, build_stage
from pipeline.engine.plan import Plan
from pipeline.keys import FIRST, Frame

States = list[State]
# The actions as each step with an inverse received them, by the step's index.
Received = dict[int, Frame]


class Runner:
    """Runs a plan on frames. It holds no episode state: callers pass that in and get it back."""

    def __init__(self, plan: Plan, kernels: bool = True) -> None:
        self.plan = plan
        self.use([build_stage(step, kernels) for step in plan.steps])

    def use(self, stages: list[Stage]) -> None:
        """Run these stages, one for each step of the plan."""
        self.stages, plan = stages, self.plan
        self._forward = [
            (index, stage.run, stage.render, plan.steps[index] if stage.inverse else None)
            for index, stage in enumerate(stages)
            if stage.run or stage.inverse
        ]
        self._backward = [(i, s.inverse) for i, s in enumerate(stages) if s.inverse][::-1]
        self.inverts = bool(self._backward)

    def no_states(self) -> States:
        return [None] * len(self.stages)

    def inverse(self, actions: Frame) -> tuple[Frame, Received]:
        """Return the policy's actions as the base env takes them."""
        received = {}
        for index, inverse in self._backward:
            received[index] = actions
            actions = inverse(dict(actions))
        return actions, received

    def forward(
        self, frame: Frame, states: States, first: First, received: Received, mode: int
    ) -> tuple[Frame, States]:
        """Return the output frame and the new states. A step with no state starts afresh."""
        frame, states = frame.copy(), states.copy()
        for index, run, render, step in self._forward:
            if step is not None:
                for key in step.before.action_keys:
                    del frame[key]
                actions = received.get(index)
                if actions is None or first is True:
                    batch = frame[FIRST].shape[:-1]
                    actions = {key: spec._zeros(batch) for key, spec in step.received.items()}
                elif first:
                    actions = {key: put(value, first, 0) for key, value in actions.items()}
                frame.update(actions)
            if render is not None:
                frame = render(frame, None)
            elif run is not None:
                frame, states[index] = run(frame, states[index], first, mode)
        return frame, states


def merge_states(states: States, rows: Rows, fresh: States) -> States:
    return [old and new and merge(old, rows, new) for old, new in zip(states, fresh)]
