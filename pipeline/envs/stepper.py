"""Stepping and resetting an env, for all that drives one: its methods, rollouts and workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays.rows import ALL, Index, Mask, Rows, rows_where
from pipeline.arrays.values import any_true, as_numpy, is_unshared
from pipeline.engine.compiling.compiler import Program
from pipeline.engine.compiling.graph_outputs import replace_tensors
from pipeline.engine.modes import plain_torch, restoring_modes
from pipeline.engine.node import State
from pipeline.engine.work import Run, run_all
from pipeline.envs.core import Core, Episode, Prepared
from pipeline.envs.layout import Layout, as_tensors
from pipeline.envs.operations import Operations, StepWork
from pipeline.envs.raw_marks import StepClock, ends_added, no_ends
from pipeline.envs.source import Options
from pipeline.errors import EnvStateError, NonFiniteError
from pipeline.keys import CHAIN_ENDS, DONE, FLAGS, NEXT, STEP_INDEX, Frame, path

Move = Callable[[Operations, StepWork], None]


def step(core: Core, before: Episode, actions: Frame, then_reset: bool) -> StepWork:
    """Step from the env's current episode. The result has ``following`` and ``raw``."""
    prepared = before.prepared
    operations = prepared.operations or _operations_of(core)
    work = StepWork(actions, before.frames, before.states, then_reset)
    had_gradients = torch.is_grad_enabled()
    try:
        if operations.on_tensors:
            _on_tensors(core, operations, work, _step_and_reset)
        else:
            _step_and_reset(operations, work)
    except BaseException:  # As restoring_modes does, without the cost of its call.
        torch.set_grad_enabled(had_gradients)
        raise
    clock = core.simulation.clock
    clock.steps += 1
    if before.may_be_first:
        clock.note_firsts(before.frames[0])
    if prepared.layout.raw:
        work.raw = _raw_step(operations, clock, before.frames, work)
    _store(core, prepared, work, before.states if operations.remembers_actions else ())
    return work


def _step_and_reset(operations: Operations, work: StepWork) -> None:
    run_all(operations.stepping, work)
    if work.resetting is not None:
        _restart(operations.resetting_ended, operations, work)


def _only_reset(operations: Operations, work: StepWork) -> None:
    _restart(operations.resetting, operations, work)


def _restart(resetting: tuple[Run, ...], operations: Operations, work: StepWork) -> None:
    run_all(resetting, work)
    try:
        run_all(operations.restarting, work)
    except NonFiniteError as error:
        raise (work.resetting or ALL).renumbered(error) from None


def _store(core: Core, prepared: Prepared, work: StepWork, earlier_states: Sequence[State]) -> None:
    """Give this env, and each one inside it, the new episode."""
    episode = core.episode = Episode(
        work.frames[-1],
        work.frames,
        work.states,
        prepared,
        core.simulation.moment,
        work.first is not None,
        work.then_reset is not True,
        earlier_states,
    )
    for inner in core.inner:
        inner.episode = episode


@restoring_modes
def reset(core: Core, rows: Rows = ALL, options: Options = None) -> Frame:
    """Reset some rows of a running env, or all of any env. Return those rows' first frames."""
    prepared = core.prepare()
    operations = prepared.operations or _operations_of(core)
    if not rows.is_all:
        before = core.current()
        work = StepWork({}, before.frames, before.states, then_reset=False)
    else:
        work = StepWork({}, [], (), then_reset=False)
        core.simulation.raise_faults(wait=True)  # An earlier fault is not the new episodes'.
        if core.batch:
            for chain in operations.chains:
                chain.generators.note_start()
    work.resetting, work.options = rows, options
    if operations.on_tensors:
        _on_tensors(core, operations, work, _only_reset)
    else:
        _only_reset(operations, work)
    _store(core, prepared, work, () if rows.is_all else before.earlier_states)
    if not rows.is_all and core.episode is not None:  # The caller may still hold older roots.
        core.episode.earlier_layouts = before.earlier_layouts
    return work.first_frame


def reset_ended(core: Core) -> None:
    """Reset the rows whose episodes have ended, unless a filler step is going to."""
    episode = core.current()
    layout = episode.prepared.layout
    if not layout.resets_by_filler and (rows := rows_where(layout.ended(episode.frame[DONE]))):
        reset(core, rows)


def spare(before: Episode, work: StepWork) -> Frame:
    """Return the large arrays of the step's last frame that only it holds, once rows were reset.

    The reset has put copies in their place. Handing them out saves a fifth of a large batch's step.
    """
    if len(work.stepped) < 2:  # No chain has made any.
        return {}
    taken: Frame = {}
    holders = [
        *before.frames,
        *before.states,
        *work.stepped[:-1],
        *work.frames,
        *work.states,
        taken,
    ]
    for key, value in work.following.items():
        if is_unshared(value, holders):
            taken[key] = value
    return taken


def rows_in(layout: Layout, mask: Tensor) -> Rows:
    """Return the rows of a caller's mask, in the form that the env works with."""
    if layout.on_tensors:
        return Mask(mask.to(layout.specs[DONE].device, copy=True))
    return Index(as_numpy(mask).copy())


def check_can_go_on(episode: Episode) -> None:
    """Raise for a host frame in which an episode has ended, unless a filler step follows."""
    layout = episode.prepared.layout
    if layout.on_tensors or not any_true(episode.frame[DONE]) or layout.resets_by_filler:
        return
    if any_true(done := layout.ended(episode.frame[DONE])):
        rows = np.argwhere(done[..., 0]).squeeze(-1 if done.ndim == 2 else ())
        where = f" in rows {rows.tolist()}" if done.ndim > 1 else ""
        raise EnvStateError(
            f"The episode has ended{where}. Call reset() first, or use step_and_maybe_reset()."
        )


@restoring_modes
def _operations_of(core: Core) -> Operations:
    core.build()
    prepared = core.prepare()
    with plain_torch(core.simulation.inference):
        bare = (*prepared.inner, prepared)[0].layout
        prepared.operations = Operations(core.source, bare, prepared.chains())
    return prepared.operations


def _raw_step(
    operations: Operations, clock: StepClock, before: Sequence[Frame], work: StepWork
) -> Frame:
    """Return "raw": the step under the outermost chain that keeps one, with the final flags."""
    frames, raw, inner = work.stepped or work.frames, work.raw or {}, operations.bare
    for number, chain in enumerate(operations.chains):
        given, frame = frames[number], frames[number + 1]
        if chain.keeps_raw:
            raw = inner.as_root(before[number]) | work.raw_actions[number]
            raw |= {(NEXT, *path(key)): given[key] for key in inner.next_keys}
            raw |= {STEP_INDEX: clock.last_index(), CHAIN_ENDS: no_ends(given[DONE])}
        if raw:
            raw = raw | {(NEXT, flag): frame[flag] for flag in FLAGS}
            if chain.writes_flags:
                raw[CHAIN_ENDS] = ends_added(given, frame, raw[CHAIN_ENDS])
        inner = chain.layout
    return as_tensors({key: raw[key] for key in inner.raw}, inner.raw) if inner.on_tensors else raw


# On a device, or compiled.


def _on_tensors(core: Core, operations: Operations, work: StepWork, move: Move) -> None:
    """Draw the random numbers, which no graph can do, and collect what the value checks flag."""
    simulation, program = core.simulation, operations.program
    with simulation.checking(operations.layout.all_rows, work):
        drawn = {s.index: s.draw(s.step, (2, *core.batch)) for s in operations.random_stages}
        work.raw_actions = {}
        work.draws = {index: both[0] for index, both in drawn.items()}
        work.reset_draws = {index: both[1] for index, both in drawn.items()}
        has_made_inputs = operations.compiled_moment is simulation.moment
        simulation.moment = object()
        if program is None or move is _only_reset or core.source.awaits_seed():
            move(operations, work)
        else:
            work.then_reset = operations.switch[work.then_reset is True]
            _run_compiled(program, work, has_made_inputs)
            operations.compiled_moment = simulation.moment


def _run_compiled(program: Program, work: StepWork, has_made_inputs: bool) -> None:
    # Compiled code holds for one layout of its inputs, and one pattern of shared memory among
    # them. So it gets copies of all that it has not made itself, and of what may be shared.
    work.frames = [dict(work.frames[0]), {DONE: _plain_copy(work.frames[-1][DONE])}]
    if has_made_inputs:
        work.actions = {key: _plain_copy(value) for key, value in work.actions.items()}
    else:
        replace_tensors([work], _plain_copy)
    program.run(work)


def _plain_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
