"""The operations of a tensor step, in their order, for a driver and the chains around it.

Level 0 of the work is the simulator's env, and level ``i`` has the chain ``executors[i]``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pipeline.arrays import merge_each
from pipeline.engine.faults import Fault, running_checks, without
from pipeline.engine.tensor import Operation, TensorExecutor, Work
from pipeline.engine.tensor_stage import where
from pipeline.envs.action_readers import screening
from pipeline.envs.core import CANNOT_TRUNCATE, CLEARED_DONE, Core, Driver
from pipeline.envs.layout import ending_worlds
from pipeline.errors import EnvStateError
from pipeline.keys import DONE, FIRST

Executors = Mapping[int, TensorExecutor]
_ENDED = Fault(
    EnvStateError, "The episode had ended. Call reset() first, or use step_and_maybe_reset()."
)


def stepping(core: Core, driver: Driver, executors: Executors) -> list[Operation]:
    """Take the policy's actions in to the simulator, and its frame out through the chains."""
    layout = core.layout
    specs, fillers, resets_by_filler = layout.specs, layout.fillers, layout.resets_by_filler
    screens = {key: screening(key, specs[key]) for key in specs.action_keys}

    def check_input(work: Work) -> None:
        checks = running_checks()
        if not resets_by_filler:
            checks.require(~layout.ended(work.levels[-1].frame[DONE]), _ENDED)
        work.actions = {key: screen(work.actions[key], checks) for key, screen in screens.items()}

    def step_simulator(work: Work) -> None:
        work.frame = driver.step(work.actions, work.levels[0].frame)
        work.first = work.frame[FIRST] if fillers else None

    operations = [Operation("checking the input", check_input, structure=tuple(screens))]
    for level in sorted(executors, reverse=True):
        operations += [_noting_actions(level), *executors[level].inverse_operations(level)]
    operations += [_on_simulator(core, driver, "step", step_simulator), _noting_step(0)]
    operations += [_LEAVING_OUT_ABSENT] * layout.has_absences
    for level, executor in executors.items():
        operations += executor.forward_operations(level)
        if any(stage.guarded and stage.writes_flags for stage in executor.stages):
            operations.append(_checking_ends(level, core.can_reset_rows))
        if layout.agents and any(stage.writes_flags for stage in executor.stages):
            operations.append(_ending_worlds(level))
        operations.append(_noting_step(level))
    return operations


def resetting_ended(core: Core, driver: Driver, executors: Executors) -> list[Operation]:
    """After a step, get the simulator's first frames for the rows that have ended."""
    truncates = any(stage.writes_flags for each in executors.values() for stage in each.stages)
    layout = core.layout

    def choose_ended(work: Work) -> None:
        rows = layout.ended(work.frame[DONE])
        work.resetting = running_checks().usable = (
            rows if work.then_reset is None else rows & work.then_reset
        )

    def reset_simulator(work: Work) -> None:
        rows, before = work.resetting, work.levels[0].frame
        assert rows is not None
        if truncates:
            work.frame = driver.reset(rows, None, before)
        else:
            work.frame = driver.reset_ended(rows, before)

    choosing = Operation("choosing the rows", choose_ended)
    return [choosing, _on_simulator(core, driver, "reset", reset_simulator)]


def restarting(core: Core, executors: Executors) -> list[Operation]:
    """Take first frames through the chains for all rows, and keep those that are being reset."""
    operations = [_merging_reset(0)] + [_LEAVING_OUT_ABSENT] * core.layout.has_absences
    for level, executor in executors.items():
        operations += [_forgetting_states(level, executor), *executor.forward_operations(level)]
        operations.append(_merging_reset(level))
    return operations


def _on_simulator(core: Core, driver: Driver, call: str, run: Callable[[Work], None]) -> Operation:
    compiler = core.simulation.compiler
    traceable = compiler is not None and compiler.simulator
    return Operation(f"{call} of the simulator", run, traceable, driver, is_users=True)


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
        running_checks().require(after | ~before, Fault(ValueError, CLEARED_DONE))
        if not resets_rows:
            running_checks().require(before | ~after, ended_too)

    return Operation("checking the flags", run)


def _ending_worlds(index: int) -> Operation:
    def run(work: Work) -> None:
        before = work.levels[index - 1].frame[DONE].to(work.frame[DONE].device)
        work.frame = ending_worlds(work.frame, before)

    return Operation("ending the worlds", run)


def _leave_out_absent(work: Work) -> None:
    checks = running_checks()
    absent = work.frame[FIRST] & work.frame[DONE]
    checks.usable = without(checks.usable, absent.to(checks.usable.device))


_LEAVING_OUT_ABSENT = Operation("leaving out the absent agents", _leave_out_absent)


def _forgetting_states(index: int, executor: TensorExecutor) -> Operation:
    count = len(executor.stages)

    def run(work: Work) -> None:
        level = work.levels[index]
        level.earlier_states, level.states = level.states, [None] * count
        work.first = True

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
