"""A whole step on tensors: through a stack of chains, the simulator, and a masked reset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.arrays import any_true, as_array, true_rows
from pipeline.engine.compiler import Program
from pipeline.engine.graph_outputs import replace_tensors
from pipeline.engine.protocol import State
from pipeline.engine.tensor import Level, Work
from pipeline.envs.core import (
    Core,
    Episode,
    Options,
    Source,
    Wrapper,
)
from pipeline.envs.layout import as_tensors
from pipeline.envs.tensor_operations import resetting_ended, restarting, stepping
from pipeline.keys import DONE, Frame


class TensorStepper:
    """Runs the operations of one env's step. It is made anew after each edit."""

    def __init__(self, core: Core) -> None:
        source, wrappers = _stack(core)
        layout, compiler = core.layout, core.simulation.compiler
        driver = self._driver = source.driver or _HostDriver(source)
        executors = dict(enumerate((each.tensor_executor() for each in wrappers), 1))
        self._executors, self._batch = executors, core.batch
        self._stepping = stepping(core, driver, executors)
        self._restarting = restarting(core, executors)
        self._stepping_and_resetting = list(self._stepping)
        if not layout.resets_by_filler:
            self._stepping_and_resetting += resetting_ended(core, driver, executors)
            self._stepping_and_resetting += self._restarting
        self._program: Program | None = None
        self._compiled_moment: object = None  # That of the episodes which the program last made.
        self._flags = {flag: layout.all_rows.new_full((), flag) for flag in (False, True)}
        if compiler is not None and not any(each.timer for each in executors.values()):
            device = source.layout.specs[DONE].device
            self._program = Program(compiler, self._stepping_and_resetting, device)

    def step(self, core: Core, actions: Frame, then_reset: bool) -> Episode:
        simulation = core.simulation
        source, wrappers = _stack(core)
        before = [each.current() for each in (source, *wrappers)]
        with simulation.checking(core.layout.all_rows):
            work = self._begin(source, before, actions)
            # A seed for the next reset is a Python value, which a graph cannot take.
            if self._program is None or self._driver.awaits_seed():
                self._compiled_moment = None
                for operation in self._stepping_and_resetting if then_reset else self._stepping:
                    operation.run(work)
            else:
                self._run_compiled(self._program, work, then_reset, before[0].moment)
                self._compiled_moment = simulation.moment
            stepped = self._stepped_episodes(source, wrappers, before, work)
            _store(source, wrappers, work, [((), _states_to_keep(each)) for each in before])
        return stepped

    def _run_compiled(self, program: Program, work: Work, then_reset: bool, moment: object) -> None:
        # Compiled code holds for one layout of its inputs, and one pattern of shared memory among
        # them. So it gets copies of all that it has not made itself.
        if moment is self._compiled_moment:
            work.actions = {key: _plain_copy(value) for key, value in work.actions.items()}
        else:
            replace_tensors([work], _plain_copy)
        work.then_reset = self._flags[then_reset]
        program.run(work)

    def reset(self, core: Core, rows: Tensor | None, options: Options) -> None:
        source, wrappers = _stack(core)
        if rows is None:  # So that a fault from before is not laid to the new episodes.
            core.simulation.raise_faults(wait=True)
            for wrapper in wrappers if core.batch else ():
                wrapper.generators.note_start()
        usable = core.layout.all_rows if rows is None else rows
        with core.simulation.checking(usable):
            running: list[Core] = [] if rows is None else [source, *wrappers]
            before = [each.current() for each in running]
            work = self._begin(source, before, {})
            work.resetting = rows
            work.frame = self._driver.reset(rows, options, work.levels[0].frame)
            for operation in self._restarting:
                operation.run(work)
            self._compiled_moment = None
            _store(source, wrappers, work, [(e.earlier_layouts, e.earlier_states) for e in before])

    def _begin(self, source: Source, episodes: list[Episode], actions: Frame) -> Work:
        """Return work on the episodes of all the envs, or of none."""
        levels = [Level({}, [])]
        levels += [Level({}, [], draws=e.draws(self._batch)) for e in self._executors.values()]
        for level, episode in zip(levels, episodes):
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
            wrapper.clock.tick(inner.frame)
            if prepared.layout.raw:
                raw = wrapper.raw_entries(inner.frame, level.actions, episode, level.stepped)
                raw = as_tensors(
                    {key: raw[key] for key in prepared.layout.raw}, prepared.layout.raw
                )
            episode = Episode(level.stepped, prepared, moment, (), raw)
        return episode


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


def _states_to_keep(before: Episode) -> Sequence[State]:
    return before.states if before.prepared.remembers_actions else ()


def _store(source: Source, wrappers: list[Wrapper], work: Work, earlier: list[Any]) -> None:
    """``earlier`` has each episode's ``earlier_layouts`` and ``earlier_states``, or is empty."""
    for index, (core, level) in enumerate(zip((source, *wrappers), work.levels)):
        if core.layout.on_tensors:  # A source on the host has stored its own episode.
            kept, moment = earlier[index] if earlier else (), core.simulation.moment
            core.episode = Episode(level.frame, core.prepare(), moment, level.states, None, *kept)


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

    def reset_ended(self, rows: Tensor, before: Frame) -> Frame:
        return self.reset(rows, None, before)

    def awaits_seed(self) -> bool:
        return False
