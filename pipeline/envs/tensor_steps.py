"""A whole step on tensors: through a stack of chains, the simulator, and a masked reset."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.arrays import any_true, as_array, merge_each, true_rows
from pipeline.engine.compiler import Program
from pipeline.engine.faults import Checks, Fault, deferred_checks
from pipeline.engine.graph_outputs import replace_tensors
from pipeline.engine.tensor import Level, Operation, TensorExecutor, Work
from pipeline.engine.tensor_stage import where
from pipeline.envs.action_readers import screening
from pipeline.envs.core import (
    CANNOT_TRUNCATE,
    CLEARED_DONE,
    Core,
    Episode,
    Options,
    Source,
    Wrapper,
)
from pipeline.envs.layout import as_tensors
from pipeline.errors import EnvStateError
from pipeline.keys import DONE, FIRST, Frame

_ENDED = Fault(
    EnvStateError, "The episode had ended. Call reset() first, or use step_and_maybe_reset()."
)


class TensorStepper:
    """The operations of one env's step, made once for each state of its chains.

    Level 0 of its ``Work`` is the simulator's env, and each further level has a chain.
    """

    def __init__(self, core: Core) -> None:
        source, wrappers = _stack(core)
        layout, compiler = core.layout, core.simulation.compiler
        self._driver = source.driver or _HostDriver(source)
        self._fillers, self._resets_rows = layout.fillers, source.can_reset_rows
        self._executors = dict(enumerate((each.tensor_executor() for each in wrappers), 1))
        self._screens = {key: screening(key, layout.specs[key]) for key in layout.specs.action_keys}
        self._traces_simulator = compiler is not None and compiler.simulator
        self._flags = {flag: layout.all_rows.new_full((), flag) for flag in (False, True)}
        self._stepping = self._step_operations()
        self._restarting = self._reset_operations(None)
        self._ending = (
            [] if self._fillers else [Operation("ending", _choose_ended), *self._restarting]
        )
        self._program: Program | None = None
        self._compiled_moment: object = None
        if compiler is not None and not any(each.timer for each in self._executors.values()):
            device = source.layout.specs[DONE].device
            self._program = Program(compiler, self._stepping + self._ending, device)

    def step(self, core: Core, actions: Frame, then_reset: bool) -> Episode:
        simulation = core.simulation
        source, wrappers = _stack(core)
        before = [each.current() for each in (source, *wrappers)]
        with simulation.checking(core.layout.all_rows):
            work = self._begin(source, [source, *wrappers], actions)
            if self._program is None:
                for operation in self._stepping + (self._ending if then_reset else []):
                    operation.run(work)
            else:
                self._run_compiled(self._program, work, then_reset, before[0].moment)
            self._compiled_moment = simulation.moment
            stepped = self._stepped_episodes(source, wrappers, before, work)
            _store(source, wrappers, work, keeps_earlier_layouts=False)
        return stepped

    def _run_compiled(self, program: Program, work: Work, then_reset: bool, moment: object) -> None:
        # Compiled code holds for one layout of its inputs, and one pattern of shared memory among
        # them. So it gets copies of all that it has not made itself.
        if moment is self._compiled_moment:
            work.actions = {key: _plain_copy(value) for key, value in work.actions.items()}
        else:
            replace_tensors([work, *work.levels], _plain_copy)
        work.then_reset = self._flags[then_reset]
        program.run(work)

    def reset(self, core: Core, rows: Tensor | None, options: Options) -> None:
        source, wrappers = _stack(core)
        usable = core.layout.all_rows if rows is None else rows
        with core.simulation.checking(usable):
            work = self._begin(source, [] if rows is None else [source, *wrappers], {})
            work.resetting = rows
            for operation in (
                self._restarting if options is None else self._reset_operations(options)
            ):
                operation.run(work)
            self._compiled_moment = None
            _store(source, wrappers, work, keeps_earlier_layouts=rows is not None)

    def _begin(self, source: Source, running: list[Core], actions: Frame) -> Work:
        """Return work on the episodes of the ``running`` envs, which are all or none."""
        levels = [Level({}, []) for _ in range(len(self._executors) + 1)]
        for level, core in zip(levels, running):
            episode = core.current()
            level.frame, level.states = dict(episode.frame), list(episode.states)
        if source.driver is None:
            levels[0].frame = as_tensors(levels[0].frame, source.layout.specs)
        else:
            source.simulation.moment = object()
        return Work(levels, actions)

    def _stepped_episodes(
        self, source: Source, wrappers: list[Wrapper], before: list[Episode], work: Work
    ) -> Episode:
        """Return the outermost env's episode from before any reset, with its "raw" entries."""
        moment, driver = source.simulation.moment, self._driver
        raw = driver.raw if isinstance(driver, _HostDriver) else None
        episode = Episode(work.levels[0].stepped, source.prepare(), moment, (), raw)
        for wrapper, inner, level in zip(wrappers, before, work.levels[1:]):
            prepared, raw = wrapper.prepare(), None
            if prepared.layout.raw:
                raw = wrapper.raw_entries(inner.frame, level.actions, episode, level.stepped)
                raw = as_tensors(
                    {key: raw[key] for key in prepared.layout.raw}, prepared.layout.raw
                )
            episode = Episode(level.stepped, prepared, moment, (), raw)
        return episode

    # The operations.

    def _step_operations(self) -> list[Operation]:
        driver, screens, fillers = self._driver, self._screens, self._fillers

        def check_input(work: Work) -> None:
            checks = _checks()
            if not fillers:
                checks.require(~work.levels[-1].frame[DONE], _ENDED)
            work.actions = {
                key: screen(work.actions[key], checks) for key, screen in screens.items()
            }

        def step_simulator(work: Work) -> None:
            work.frame = driver.step(work.actions, work.levels[0].frame)
            work.first = work.frame[FIRST] if fillers else None

        operations = [Operation("checking the input", check_input, structure=tuple(screens))]
        for level, executor in reversed(self._executors.items()):
            operations += [_noting_actions(level), *executor.inverse_operations(level)]
        operations += [self._on_simulator("step", step_simulator), _noting_step(0)]
        for level, executor in self._executors.items():
            operations += executor.forward_operations(level)
            if any(stage.guarded and stage.writes_flags for stage in executor.stages):
                operations.append(_checking_ends(level, self._resets_rows))
            operations.append(_noting_step(level))
        return operations

    def _reset_operations(self, options: Options) -> list[Operation]:
        driver = self._driver

        def reset_simulator(work: Work) -> None:
            work.frame = driver.reset(work.resetting, options, work.levels[0].frame)
            work.first = True

        operations = [self._on_simulator("reset", reset_simulator), _merging_reset(0)]
        for level, executor in self._executors.items():
            operations += [_forgetting_states(level, executor), *executor.forward_operations(level)]
            operations.append(_merging_reset(level))
        return operations

    def _on_simulator(self, call: str, run: Callable[[Work], None]) -> Operation:
        name = f"{call} of the simulator"
        return Operation(name, run, self._traces_simulator, self._driver, is_users=True)


def _noting_actions(index: int) -> Operation:
    def run(work: Work) -> None:
        work.levels[index].actions = work.actions

    return Operation("noting the actions", run)


def _noting_step(index: int) -> Operation:
    def run(work: Work) -> None:
        level = work.levels[index]
        level.frame = level.stepped = work.frame

    return Operation("noting the step", run)


def _checking_ends(index: int, resets_rows: bool) -> Operation:
    ended_too = Fault(ValueError, f"A transform ended an episode. {CANNOT_TRUNCATE}")

    def run(work: Work) -> None:
        after = work.frame[DONE]
        before = work.levels[index - 1].frame[DONE].to(after.device)
        _checks().require(after | ~before, Fault(ValueError, CLEARED_DONE))
        if not resets_rows:
            _checks().require(before | ~after, ended_too)

    return Operation("checking the flags", run)


def _choose_ended(work: Work) -> None:
    done = work.frame[DONE]
    work.resetting = _checks().usable = done if work.then_reset is None else done & work.then_reset


def _forgetting_states(index: int, executor: TensorExecutor) -> Operation:
    count = len(executor.stages)

    def run(work: Work) -> None:
        level = work.levels[index]
        level.earlier_states, level.states = level.states, [None] * count

    return Operation("starting the states", run)


def _merging_reset(index: int) -> Operation:
    def run(work: Work) -> None:
        level, rows = work.levels[index], work.resetting
        if rows is None:
            level.frame = work.frame
            return
        level.frame, *level.states = merge_each(
            [level.frame, *level.earlier_states],
            [work.frame, *level.states],
            lambda value, first: where(rows, first, value),
        )

    return Operation("merging the reset", run)


def _checks() -> Checks:
    checks = deferred_checks()
    assert checks is not None
    return checks


def _plain_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _stack(core: Core) -> tuple[Source, list[Wrapper]]:
    """Return the env that moves the simulators, and those around it from the inside out."""
    wrappers: list[Wrapper] = []
    while isinstance(core, Wrapper):
        wrappers.insert(0, core)
        core = core.base
    assert isinstance(core, Source)
    return core, wrappers


def _store(
    source: Source, wrappers: list[Wrapper], work: Work, keeps_earlier_layouts: bool
) -> None:
    for core, level in zip((source, *wrappers), work.levels):
        if core.layout.on_tensors:  # A source on the host has stored its own episode.
            old = core.episode if keeps_earlier_layouts else None
            earlier = () if old is None else old.earlier_layouts
            moment = core.simulation.moment
            core.episode = Episode(level.frame, core.prepare(), moment, level.states, None, earlier)


class _HostDriver:
    """An env on the host, under a compiled chain. ``raw`` is that of its last step."""

    def __init__(self, core: Source) -> None:
        self._core = core
        self.raw: Frame | None = None

    def step(self, actions: Frame, before: Frame) -> Frame:
        episode = self._core.step({key: as_array(value) for key, value in actions.items()}, False)
        self.raw = episode.raw
        return as_tensors(episode.frame, self._core.layout.specs)

    def reset(self, rows: Tensor | None, options: Options, before: Frame) -> Frame:
        core, flags = self._core, None if rows is None else rows.cpu().numpy()
        if flags is None or any_true(flags):
            core.reset(true_rows(flags) if flags is not None and core.batch else None, options)
        return as_tensors(core.current().frame, core.layout.specs)
