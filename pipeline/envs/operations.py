"""A step as lists of operations: map the actions, step, transform, and reset what ended.

They are the same on the host and on a device. Only ``Rows`` has two forms.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from pipeline.arrays.checks import Fault, require
from pipeline.arrays.functions import moved
from pipeline.arrays.rows import ALL, Rows, rows_where
from pipeline.engine.compiling.compiler import Program
from pipeline.engine.draws import Generators
from pipeline.engine.executor import Executor, leave_out_absent
from pipeline.engine.node import State
from pipeline.engine.work import NO_DRAWS, Operation, Work, runs_of
from pipeline.envs.action_readers import screening
from pipeline.envs.conversions import as_arrays, in_kind_of
from pipeline.envs.layout import Layout, ending_worlds
from pipeline.envs.source import Options, Source
from pipeline.errors import EnvStateError
from pipeline.keys import DONE, FIRST, Frame
from pipeline.specs.spec import fits_numpy

CANNOT_TRUNCATE = (
    "It ends episodes, but this vector env cannot reset single rows. Set the time limit with "
    "max_episode_steps when making the env, or use a SerialEnv, or a tensor simulator whose "
    "autoreset mode is DISABLED."
)
_ENDED = Fault(
    EnvStateError, "The episode had ended. Call reset() first, or use step_and_maybe_reset()."
)
_CLEARED = Fault(
    ValueError, "A transform cleared the done flags, but the base env's episode has ended."
)
_TRUNCATED = Fault(ValueError, f"A transform ended an episode. {CANNOT_TRUNCATE}")


class StepWork(Work):
    """The values of an env's step, beside those that a chain needs.

    Attributes:
        frames: The source's frame, and the same after each chain that it has been through.
        then_reset: Whether the rows that end are to be reset. Compiled code gets a tensor, so
            that one program serves both cases.
        resetting: The rows that are being reset.
        stepped, stepped_states: Once a reset has begun, the frames and the states before it.
        first_frame: After a reset, that of its rows alone.
        raw: The entries under "raw", if the env keeps them.
        raw_actions: By the number of a chain that keeps raw steps, the actions as it got them.
    """

    frames: list[Frame]
    options: Options = None
    resetting: Rows | None
    then_reset: bool | Tensor
    stepped: Sequence[Frame]
    stepped_states: Sequence[State]
    reset_draws = NO_DRAWS
    first_frame: Frame
    raw: Frame | None
    raw_actions: Mapping[int, Frame] = MappingProxyType({})

    def __init__(
        self, actions: Frame, frames: list[Frame], states: Sequence[State], then_reset: bool
    ) -> None:
        # What each step reads is set here, with no call and no class attribute, which take longer.
        self.actions, self.states, self.received, self.draws = actions, [*states], {}, NO_DRAWS
        self.first, self.counted, self.learns, self.is_new = None, ALL, True, True
        self.frames, self.then_reset, self.resetting, self.stepped = frames, then_reset, None, ()
        self.raw = None

    @property
    def following(self) -> Frame:
        """The frame after the step, from before any reset."""
        return (self.stepped or self.frames)[-1]


class Chain(NamedTuple):
    """One of the chains around a source. ``layout`` is that of its output."""

    executor: Executor
    layout: Layout
    generators: Generators
    keeps_raw: bool
    writes_flags: bool
    is_adapted: bool


class Operations:
    """Those of one env, for as long as nothing is edited.

    Attributes:
        stepping: Takes the actions in and the next frame out, and chooses the rows to reset.
        resetting, resetting_ended: Get the source's first frames, for any rows or those chosen.
        restarting: Takes them out through the chains, and puts them into their rows.
        program: Under ``compile``, a whole step with its reset.
        compiled_moment: That of the episodes which the program has made last.
    """

    program: Program | None = None
    compiled_moment: object = None

    def __init__(self, source: Source, bare: Layout, chains: list[Chain]) -> None:
        self.chains, self.bare, self.on_tensors = chains, bare, bare.on_tensors
        layout = self.layout = chains[-1].layout if chains else bare
        stages = [stage for chain in chains for stage in chain.executor.stages]
        self.random_stages = [stage for stage in stages if stage.step.draws]
        self.remembers_actions = any(stage.step.remembers for stage in stages)

        stepping = [*_inward(layout, bare, chains, source), *_stepping(source, bare)]
        stepping += _outward(bare, chains, source, has_stepped=True)
        ended = _resetting(source, bare, len(stages), not any(c.writes_flags for c in chains))
        restarting = [*_outward(bare, chains, source, has_stepped=False), _MERGING]
        if not layout.resets_by_filler:
            stepping.append(_choosing_ended(layout))
        self.stepping, self.restarting = runs_of(stepping), runs_of(restarting)
        self.resetting_ended = runs_of(ended)
        self.resetting = runs_of(_resetting(source, bare, len(stages), False))

        compiler = source.simulation.compiler
        if compiler is not None and not any(chain.is_adapted for chain in chains):
            whole = stepping if layout.resets_by_filler else [*stepping, *ended, *restarting]
            self.program = Program(compiler, whole, bare.specs[DONE].device)
            self.switch = {flag: layout.all_rows.new_full((), flag) for flag in (False, True)}


# Map the actions.


def _inward(layout: Layout, bare: Layout, chains: list[Chain], source: Source) -> list[Operation]:
    operations = [_screening(layout)] if layout.on_tensors else []
    for number, chain in reversed(list(enumerate(chains))):
        if chain.keeps_raw:
            operations.append(_noting_actions(number))
        operations += chain.executor.inward
    on_device = not all(fits_numpy(bare.specs[key]) for key in bare.specs.action_keys)
    if on_device and not (bare.on_tensors or source.takes_tensors):
        operations.append(Operation("fetching the actions", _fetch_actions))
    return operations


def _screening(layout: Layout) -> Operation:
    """On the host, the input has been checked as it was read."""
    screens = {key: screening(key, layout.specs[key]) for key in layout.specs.action_keys}
    must_be_running = not layout.resets_by_filler

    def run(work: StepWork) -> None:
        if must_be_running:
            work.require(~layout.ended(work.frames[-1][DONE]), _ENDED)
        work.actions = {key: screen(work.actions[key], work) for key, screen in screens.items()}

    return Operation("checking the input", run, structure=tuple(screens))


def _noting_actions(number: int) -> Operation:
    def run(work: StepWork) -> None:
        work.raw_actions = {**work.raw_actions, number: work.actions}

    return Operation("noting the actions", run)


def _fetch_actions(work: StepWork) -> None:
    work.actions = as_arrays(work.actions)


# Step.


def _stepping(source: Source, bare: Layout) -> list[Operation]:
    step, simulation = in_kind_of(bare, source).step, source.simulation
    on_host, has_fillers, has_raw = not bare.on_tensors, bare.fillers, bool(bare.raw)

    def run(work: StepWork) -> None:
        if on_host:  # Until here, an error has lost nothing.
            simulation.moment = object()
        frame = work.frame = step(work.actions, work.frames[0], work.then_reset is True)
        work.frames = [frame]
        if has_fillers:
            work.first = rows_where(frame[FIRST])
        if has_raw:
            work.raw = source.last_raw()
        if source.info_sums is not None:
            source.info_sums.add(source.last_info(), frame)

    return [_on_source(source, "step", run)]


def _on_source(source: Source, call: str, run: Callable[[StepWork], None]) -> Operation:
    compiler = source.simulation.compiler
    traceable = compiler is not None and compiler.simulator
    return Operation(f"{call} of the simulator", run, traceable, owner=source, is_users=True)


# Transform.


def _outward(
    bare: Layout, chains: list[Chain], source: Source, has_stepped: bool
) -> list[Operation]:
    operations = []
    if bare.has_absences:
        operations.append(Operation("leaving out absent agents", leave_out_absent))
    for chain in chains:
        stages = chain.executor.stages
        operations += chain.executor.outward
        if has_stepped and any(stage.guard and stage.step.writes_flags for stage in stages):
            operations.append(_checking_ends(source.can_reset_rows, bare.on_tensors))
        if has_stepped and bare.agents and chain.writes_flags:
            operations.append(Operation("ending the worlds", _end_worlds))
        operations.append(Operation("noting the frame", _note_frame))
    return operations


def _checking_ends(can_reset_rows: bool, on_tensors: bool) -> Operation:
    def run(work: StepWork) -> None:
        before, after = work.frames[-1][DONE], work.frame[DONE]
        before = moved(before, after.device) if on_tensors else before
        require(after | ~before, _CLEARED)
        if not can_reset_rows:
            require(before | ~after, _TRUNCATED)

    return Operation("checking the flags", run)


def _end_worlds(work: StepWork) -> None:
    work.frame = ending_worlds(work.frame, work.frames[-1][DONE])


def _note_frame(work: StepWork) -> None:
    work.frames = [*work.frames, work.frame]


# Reset what ended.


def _choosing_ended(layout: Layout) -> Operation:
    has_agents = bool(layout.agents)

    def run(work: StepWork) -> None:
        wanted, done = work.then_reset, work.frame[DONE]
        if wanted is not False:
            ended = layout.ended(done) if has_agents else done
            work.resetting = rows_where(ended if wanted is True else ended & wanted)

    return Operation("choosing the rows", run)


def _resetting(source: Source, bare: Layout, count: int, have_ended: bool) -> list[Operation]:
    """``count`` is that of the states. ``have_ended`` says that no chain has ended the episodes."""
    mover, simulation, on_host = in_kind_of(bare, source), source.simulation, not bare.on_tensors

    def begin(work: StepWork) -> None:
        assert work.resetting is not None
        work.stepped, work.stepped_states, work.states = work.frames, work.states, [None] * count
        work.first, work.draws = ALL, work.reset_draws
        if not work.resetting.is_all:
            work.counted = work.resetting.among_picked()

    def run(work: StepWork) -> None:
        rows, before = work.resetting, work.stepped[0] if work.stepped else {}
        assert rows is not None
        if on_host:
            simulation.moment = object()
        if have_ended:
            work.frame = mover.reset_ended(rows, before)
        else:
            work.frame = mover.reset(rows, work.options, before)
        work.frames = [work.frame]

    return [Operation("beginning a reset", begin), _on_source(source, "reset", run)]


def _merge(work: StepWork) -> None:
    rows, levels = work.resetting, len(work.frames)
    assert rows is not None
    work.first_frame = work.frame
    if not rows.is_all:
        merged = rows.merged([*work.stepped, *work.stepped_states], [*work.frames, *work.states])
        work.frames, work.states = merged[:levels], list(merged[levels:])


_MERGING = Operation("merging the reset", _merge)
