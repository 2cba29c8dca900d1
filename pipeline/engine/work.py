"""A step as a list of operations on one object, and the one loop that runs such a list."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from pipeline.arrays.checks import Checks
from pipeline.arrays.rows import ALL, Rows
from pipeline.engine.node import State
from pipeline.keys import Frame

# The actions as each stage with an inverse received them, by the stage's index.
Received = dict[int, Frame]
NO_DRAWS: Mapping[int, Tensor] = MappingProxyType({})


class Work(Checks):
    """All the values of one step. Operations replace its frames, and never change one.

    Attributes:
        actions: On their way in, toward the simulator.
        frame: On its way out. ``first`` are its rows that begin an episode.
        states: The episode state of each stage. One that has none starts afresh.
        learns: Whether the transforms that are not frozen learn from the rows that count.
        is_new: Whether the frame is new to the states. After an edit, it is only rendered again.
        draws: By stage, random numbers that have been drawn ahead, as no graph can draw them.
    """

    frame: Frame
    first: Rows | None
    draws: Mapping[int, Tensor]
    received: Received

    def __init__(self, actions: Frame, states: Sequence[State]) -> None:
        self.actions, self.states, self.received, self.draws = actions, [*states], {}, NO_DRAWS
        self.first, self.counted, self.learns, self.is_new = None, ALL, True, True


Run = Callable[[Any], None]  # It takes the ``Work``, or the subclass that its list is run on.


class Operation(NamedTuple):
    """One part of a step. All but ``run`` is for the compiler.

    Attributes:
        name: For warnings, such as "The VecNorm at position 0".
        owner: The transform or the simulator whose code it runs, if any.
        is_users: Whether that code may do anything, as a simulator or a user's hook may.
        structure: Differs wherever other code would have to be compiled.
    """

    name: str
    run: Run
    traceable: bool = True
    owner: object = None
    is_users: bool = False
    structure: Hashable = None


def runs_of(operations: Sequence[Operation]) -> tuple[Run, ...]:
    return tuple(operation.run for operation in operations)


def run_all(runs: tuple[Run, ...], work: Work) -> None:
    for run in runs:
        run(work)
