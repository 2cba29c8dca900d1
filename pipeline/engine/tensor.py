"""The tensor executor: a plan as a list of operations, which can be compiled in runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from pipeline.arrays import as_tensor
from pipeline.engine.draws import Draw, draw_globally
from pipeline.engine.plan import Plan
from pipeline.engine.protocol import Node, Received, State, States, Timer
from pipeline.engine.tensor_stage import FirstRows, TensorStage
from pipeline.keys import FIRST, Frame


@dataclass
class Level:
    """What a step reads and makes for one env of a stack of transformed envs.

    Attributes:
        frame, states: Those of its episode.
        actions: As this env got them.
        stepped: Its frame after the step, and before any reset.
        draws: By step, the random numbers for this step's frame, and for a first frame after it.
        earlier_states: During a reset, the states of the rows that go on.
    """

    frame: Frame
    states: States
    actions: Frame = field(default_factory=dict)
    received: Received = field(default_factory=dict)
    stepped: Frame = field(default_factory=dict)
    draws: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    earlier_states: States = field(default_factory=list)


@dataclass
class Work:
    """All the values of one step, which each operation changes in turn.

    Attributes:
        levels: From the simulator's env outward.
        actions: On their way in, toward the simulator.
        frame: On its way out. ``first`` are its rows that begin an episode.
        resetting: The rows that are being reset, or ``None`` for all.
        then_reset: Whether the rows that end are to be reset. It is a tensor so that one compiled
            program serves both cases.
    """

    levels: list[Level]
    actions: Frame = field(default_factory=dict)
    frame: Frame = field(default_factory=dict)
    first: FirstRows = None
    resetting: Tensor | None = None
    then_reset: Tensor | None = None


class Operation(NamedTuple):
    """One part of a step.

    Attributes:
        name: For warnings, such as "render of the VecNorm at position 0".
        owner: The transform or the simulator's driver whose code it runs, if any.
        is_users: Whether that code may do anything, as a simulator or a user's hook may.
        structure: Differs wherever other code would have to be compiled.
    """

    name: str
    run: Callable[[Work], None]
    traceable: bool = True
    owner: Any = None
    is_users: bool = False
    node: Node | None = None
    structure: Hashable = None


class TensorExecutor:
    """Runs a plan on frames of tensors. Like the host executor, it holds no episode state."""

    def __init__(self, plan: Plan, timer: Timer | None = None, draw: Draw = draw_globally) -> None:
        for step in plan.steps:
            step.node.move_statistics()
        self.stages = [TensorStage(step) for step in plan.steps]
        self.timer, self._after, self._draw = timer, plan.after, draw
        self._random = [(i, step) for i, step in enumerate(plan.steps) if step.binding.draws]

    def draws(self, batch: Sequence[int]) -> dict[int, tuple[Tensor, ...]]:
        """Return the ``draws`` of a level, which no graph can make itself."""
        return {index: self._draw(step, (2, *batch)).unbind() for index, step in self._random}

    def inverse_operations(self, level: int) -> list[Operation]:
        """Return what takes ``work.actions`` from this level's policy side to its env side."""

        def inverse(index: int, stage: TensorStage) -> Operation:
            def run(work: Work) -> None:
                work.levels[level].received[index] = work.actions
                work.actions = stage.inverse(work.actions, work.levels[level].states[index])

            return self._operation(stage, "inverse", run)

        return [inverse(i, stage) for i, stage in enumerate(self.stages) if stage.hooks.inverse][
            ::-1
        ]

    def forward_operations(self, level: int) -> list[Operation]:
        """Return what takes ``work.frame`` through the chain, and updates this level's states."""
        return [op for i in range(len(self.stages)) for op in self._forward_operations(level, i)]

    def _forward_operations(self, level: int, index: int) -> list[Operation]:
        stage = self.stages[index]

        def take_actions(work: Work) -> None:
            actions = work.levels[level].received.get(index)
            work.frame = stage.with_actions(work.frame, actions, work.first)

        def update(work: Work) -> None:
            states, both = work.levels[level].states, work.levels[level].draws.get(index)
            draws = None if both is None else both[1 if work.first is True else 0]
            states[index] = stage.update(work.frame, states[index], work.first, draws)

        def learn(work: Work) -> None:
            stage.learn(work.frame, work.levels[level].states[index], work.first)

        def render(work: Work) -> None:
            work.frame = stage.render(work.frame, work.levels[level].states[index], work.first)

        operations = [Operation("taking actions", take_actions)] if stage.hooks.inverse else []
        for hook, run in ("update", update), ("learn", learn), ("render", render):
            if getattr(stage.hooks, hook):
                operations.append(self._operation(stage, hook, run))
        return operations

    def _operation(self, stage: TensorStage, hook: str, run: Callable[[Work], None]) -> Operation:
        step, node = stage.step, stage.node
        if self.timer is not None:
            run = self.timer(step.position, node.transform, run)
        inputs = tuple((key, spec.shape, spec.dtype) for key, spec in step.before.items())
        traceable = hook != "learn" or stage.takes_mask
        name, structure = f"{hook} of the {stage.name}", (step.keys, inputs, step.binding.draws)
        return Operation(name, run, traceable, node.transform, stage.guarded, node, structure)

    def inverse(self, actions: Frame, states: Sequence[State]) -> tuple[Frame, Received]:
        """Return the policy's actions as the base env takes them."""
        specs = self._after
        tensors = {key: as_tensor(value, specs[key].device) for key, value in actions.items()}
        work = Work([Level({}, list(states))], tensors)
        for operation in self.inverse_operations(0):
            operation.run(work)
        return work.actions, work.levels[0].received

    def render_again(
        self, frame: Frame, states: States, received: Received
    ) -> tuple[Frame, States]:
        """Render the current frame after an edit, given the states that are still valid."""
        first, new_states = frame[FIRST], []
        for index, (stage, state) in enumerate(zip(self.stages, states)):
            if stage.hooks.inverse:
                frame = stage.with_actions(frame, received.get(index), first)
            if state is None and stage.hooks.update:
                step = stage.step
                draws = self._draw(step, first.shape[:-1]) if step.binding.draws else None
                state = stage.update(frame, None, first, draws)
            if stage.hooks.render:
                frame = stage.render(frame, state, first)
            new_states.append(state)
        return frame, new_states

    def adopted(self, states: States) -> States:
        """Return states from before an edit as tensors, which before ``compile`` they were not."""
        return [state and {name: as_tensor(x) for name, x in state.items()} for state in states]
