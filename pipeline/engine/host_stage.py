"""One step of a plan, made ready to run on frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.arrays import Rows, all_true, any_true, as_numpy, merge, put, take, true_rows
from pipeline.engine.draws import Draw
from pipeline.engine.guard import check_hooks, guarded, guarded_inverse
from pipeline.engine.plan import Step
from pipeline.engine.protocol import LEARN, LEARN_PRESENT, RENDER, First, Hooks, Inverse, Run, State
from pipeline.errors import NonFiniteError
from pipeline.keys import DONE, FIRST, REWARD, Frame, Key
from pipeline.specs.spec import fits_numpy


class Stage(NamedTuple):
    run: Run | None
    inverse: Inverse | None
    on_arrays: bool  # Whether its episode state holds NumPy arrays, and not tensors.
    render: Callable[[Frame, State], Frame] | None = None  # Set if it is all that run does.


def build_stage(step: Step, kernels: bool, draw: Draw) -> Stage:
    fits = all(fits_numpy(spec) for spec in (*step.before.values(), *step.after.values()))
    hooks = step.node.kernel() if kernels and fits else None
    on_arrays = hooks is not None
    if hooks is not None:
        run, inverse = _sequence(step, hooks, draw), step.inverse_from(hooks)
    else:
        hooks = step.node.hooks()
        if hooks.learn is not None and step.node.learn_takes_mask:
            hooks = hooks._replace(learn=_on_all_rows(hooks.learn))
        run, inverse = guarded(step, _sequence(step, hooks, draw)), step.inverse_from(hooks)
        inverse = inverse and guarded_inverse(step, inverse)
    check_hooks(step, hooks)
    if not any(hooks[:3]):
        return Stage(None, inverse, on_arrays)
    if REWARD in step.writes:
        return Stage(_zeroing_reward(run), inverse, on_arrays)
    only_renders = on_arrays and hooks.update is None and hooks.learn is None
    return Stage(run, inverse, on_arrays, hooks.render if only_renders else None)


def _on_all_rows(learn: Callable[..., None]) -> Callable[[Frame, State], None]:
    """On the host, the rows that do not count are left out before ``learn`` is called."""
    return lambda frame, state: learn(frame, state, mask=torch.ones_like(frame[FIRST]))


def _drawing(step: Step, update: Callable[..., State], draw: Draw) -> Callable[..., State]:
    def update_with_draws(frame: Frame, state: State) -> State:
        first = frame[FIRST]
        draws = draw(step, first.shape[:-1])
        return update(frame, state, draws.numpy() if type(first) is np.ndarray else draws)

    return update_with_draws


def _sequence(step: Step, hooks: Hooks, draw: Draw) -> Run:
    """Run the hooks in their order, on whichever kind of value they take."""
    update, learn, render, _ = hooks
    node, reads = step.node, step.reads
    if update is not None and step.binding.draws:
        update = _drawing(step, update, draw)
    if learn is not None and step.reads_only_transition:
        learn = skipping_first_frames(learn)

    def run(frame: Frame, state: State, first: First, mode: int) -> tuple[Frame, State]:
        if update is not None:
            if state is None or first is True:
                state = update(frame, None)
            elif mode != RENDER:
                earlier, state = state, update(frame, state)
                if first:
                    state = _start_rows(update, reads, frame, earlier, state, first)
        if learn is not None and not node.frozen:
            if mode == LEARN:
                learn(frame, state)
            elif mode == LEARN_PRESENT:
                learn_without(frame[FIRST] & frame[DONE], learn, frame, state)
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
    return lambda frame, state: learn_without(frame[FIRST], learn, frame, state)


def learn_without(
    left_out: Any, learn: Callable[[Frame, State], None], frame: Frame, state: State
) -> None:
    if type(left_out) is not np.ndarray:
        left_out = as_numpy(left_out)
    if not any_true(left_out):
        learn(frame, state)
    elif not all_true(left_out):
        rows = true_rows(~left_out)
        try:
            learn(take(frame, rows), state and take(state, rows))
        except NonFiniteError as error:
            raise in_whole_batch(error, rows) from None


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
