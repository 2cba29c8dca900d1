"""One step of a plan, made ready to run on frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.arrays import Rows, as_numpy, merge, put, take, true_rows
from pipeline.engine.guard import HookError, guarded, guarded_inverse
from pipeline.engine.plan import Step
from pipeline.errors import NonFiniteError
from pipeline.keys import FIRST, REWARD, Frame, Key

State = dict[Any, Any] | None
# Which rows of a frame begin an episode: none (None), all (True), or some.
First = Rows | bool | None
# What to do with a frame: everything, all but learning, or rendering alone.
LEARN, UPDATE, RENDER = range(3)
Run = Callable[[Frame, State, First, int], tuple[Frame, State]]


class Hooks(NamedTuple):
    update: Callable[[Frame, State], State] | None = None
    learn: Callable[[Frame, State], None] | None = None
    render: Callable[[Frame, State], Frame] | None = None
    inverse: Callable[[Frame], Frame] | None = None


HOOKS = Hooks._fields


class Stage(NamedTuple):
    run: Run | None
    inverse: Callable[[Frame], Frame] | None
    on_arrays: bool  # Whether its episode state holds NumPy arrays, and not tensors.
    render: Callable[[Frame, State], Frame] | None = None  # Set if it is all that run does.


def overridden_by_user(cls: type, names: tuple[str, ...]) -> bool:
    """Whether a subclass from outside this library replaces a method that a kernel stands for."""
    return any(
        not base.__module__.startswith(("pipeline.", "torch.")) and name in vars(base)
        for base in cls.__mro__
        for name in names
    )


def build_stage(step: Step, kernels: bool) -> Stage:
    transform = step.transform
    hooks = None
    if kernels and not overridden_by_user(type(transform), HOOKS):
        specs = [*step.before.values(), *step.after.values()]
        hooks = transform._kernel() if all(spec._fits_numpy for spec in specs) else None
    on_arrays = hooks is not None
    if hooks is not None:
        run, inverse = _sequence(step, hooks), hooks.inverse
    else:
        hooks = transform._hooks()
        run = guarded(step, _sequence(step, hooks))
        inverse = hooks.inverse and guarded_inverse(step, hooks.inverse)
    if inverse is None:
        for key in (*step.before.action_keys, *step.received):
            if key not in step.before or step.before[key] != step.received.get(key):
                message = f"The {step.name} changes the spec of {key!r}, but has no inverse."
                raise HookError(message, key)
    if not any(hooks[:3]):
        for key in (*step.before.observation_keys, *step.writes):
            if (
                key not in step.before
                or key not in step.after
                or step.before[key] != step.after[key]
            ):
                message = f"The {step.name} changes the spec of {key!r}, but has no render."
                raise HookError(message, key)
        return Stage(None, inverse, on_arrays)
    if REWARD in step.writes:
        return Stage(_zeroing_reward(run), inverse, on_arrays)
    only_renders = on_arrays and hooks.update is None and hooks.learn is None
    return Stage(run, inverse, on_arrays, hooks.render if only_renders else None)


def _sequence(step: Step, hooks: Hooks) -> Run:
    """Run the hooks in their order, on whichever kind of value they take."""
    update, learn, render, _ = hooks
    transform, reads = step.transform, step.reads
    # The reward and the action mean nothing on a first frame.
    if learn is not None and reads and set(reads) <= {REWARD, *step.received}:
        learn = skipping_first_frames(learn)

    def run(frame: Frame, state: State, first: First, mode: int) -> tuple[Frame, State]:
        if update is not None:
            if state is None or first is True:
                state = update(frame, None)
            elif mode != RENDER:
                earlier, state = state, update(frame, state)
                if first:
                    state = _start_rows(update, reads, frame, earlier, state, first)
        if learn is not None and mode == LEARN and not transform._frozen:
            learn(frame, state)
        return (frame if render is None else render(frame, state)), state

    return run


def _start_rows(
    update: Any, reads: tuple[Key, ...], frame: Frame, earlier: Any, state: Any, rows: Any
) -> State:
    """Return ``state`` with the state of a first frame in these rows."""
    if type(frame[FIRST]) is not np.ndarray:
        return merge(state, rows, update(take(frame, rows), None))
    fresh = update(take({key: frame[key] for key in (*reads, FIRST)}, rows), None)
    # An array that a kernel has just made is in no frame yet, so it can be written in place.
    shared = {*map(id, frame.values()), *map(id, earlier.values())}
    for name, value in state.items():
        if value.base is None and id(value) not in shared:
            value[rows] = fresh[name]
        else:
            state[name] = put(value, rows, fresh[name])
    return state


def skipping_first_frames(
    learn: Callable[[Frame, State], None],
) -> Callable[[Frame, State], None]:
    def learn_from_steps(frame: Frame, state: State) -> None:
        first = frame[FIRST]
        if type(first) is not np.ndarray:
            first = as_numpy(first)
        marks = first.tobytes()
        if 1 not in marks:
            learn(frame, state)
        elif 0 in marks:
            rows = true_rows(~first)
            try:
                learn(take(frame, rows), state and take(state, rows))
            except NonFiniteError as error:
                raise in_whole_batch(error, rows) from None

    return learn_from_steps


def in_whole_batch(error: NonFiniteError, rows: Rows) -> NonFiniteError:
    """Return an error about a selection of rows, renumbered for the batch that they came from."""
    row = tuple(int(index[error.row[0]]) for index in rows) if error.row else ()
    return NonFiniteError(error.key, row, error.advice)


def _zeroing_reward(run: Run) -> Run:
    def run_and_zero(frame: Frame, state: State, first: First, mode: int) -> tuple[Frame, State]:
        frame, state = run(frame, state, first, mode)
        if first:
            frame[REWARD] = put(frame[REWARD], ... if first is True else first, 0)
        return frame, state

    return run_and_zero
