"""One step of a plan, made ready to run on frames."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.arrays import CPU, Rows, as_array, as_numpy, as_tensor, merge, put, take, true_rows
from pipeline.errors import NonFiniteError
from pipeline.keys import DONE, FIRST, FLAGS, REWARD, TERMINATED, TRUNCATED, Frame, Key
from pipeline.specs import TensorSpec
from pipeline.transforms.plan import Step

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
        run = _in_torch(step, _sequence(step, hooks))
        inverse = hooks.inverse and _inverse_in_torch(step, hooks.inverse)
    if inverse is None and step.received != {k: step.before[k] for k in step.before.action_keys}:
        raise TypeError(f"The {step.name} changes the action specs, but has no inverse.")
    if not any(hooks[:3]):
        if any(
            key not in step.before or step.before[key] != step.after[key] for key in step.writes
        ):
            raise TypeError(f"The {step.name} changes the specs, but has no render.")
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


def _in_torch(step: Step, run: Run) -> Run:
    """Run torch hooks on copies of the frame's values, and hold the result to the specs."""
    specs = {**step.before, **step.received}
    statistics = step.transform.statistics
    writes_flags = not set(FLAGS).isdisjoint(step.writes)

    def run_in_torch(frame: Frame, state: State, first: First, mode: int) -> tuple[Frame, State]:
        batch = frame[FIRST].shape[:-1]
        tensors, arrays = _tensor_copies(frame, specs)
        saved = [(t, t.clone()) for t in statistics._tables.values()] if statistics else ()
        try:
            with torch.no_grad():
                result, state = run(dict(tensors), state, first, mode)
            if isinstance(result, dict):
                result = {**result, FIRST: tensors[FIRST]}
            out = _checked(step, "render", result, step.after, batch, tensors, arrays)
            _check_state(step, state, batch)
        except BaseException:
            for table, before in saved:
                table.copy_(before)
            raise
        out[FIRST] = frame[FIRST]
        if writes_flags:
            _settle_flags(step, frame, out)
        else:
            for flag in FLAGS:
                if result[flag] is not tensors[flag] and not result[flag].equal(tensors[flag]):
                    raise ValueError(f"The {step.name} changed {flag!r}. Add it to its out_keys.")
                out[flag] = frame[flag]
        return out, state

    return run_in_torch


def _inverse_in_torch(step: Step, inverse: Callable[[Frame], Frame]) -> Callable[[Frame], Frame]:
    sent = {key: step.before[key] for key in step.before.action_keys}

    def inverse_in_torch(actions: Frame) -> Frame:
        key, value = next(iter(actions.items()))
        batch = tuple(value.shape[: value.ndim - step.received[key].ndim])
        tensors, arrays = _tensor_copies(actions, step.received)
        with torch.no_grad():
            return _checked(step, "inverse", inverse(dict(tensors)), sent, batch, tensors, arrays)

    return inverse_in_torch


def _tensor_copies(frame: Frame, specs: Mapping[Key, TensorSpec]) -> tuple[Frame, Frame]:
    """Return tensors for the hooks, and frame values on the same memory."""
    tensors, arrays = {}, {}
    for key, value in frame.items():
        device = specs[key].device
        if type(value) is np.ndarray and device == CPU:
            array = arrays[key] = value.copy()
            tensors[key] = torch.from_numpy(array)
        else:
            tensors[key] = as_tensor(value).to(device, copy=True)
            arrays[key] = as_array(tensors[key])
    return tensors, arrays


def _checked(
    step: Step,
    hook: str,
    result: Frame,
    specs: Mapping[Key, TensorSpec],
    batch: tuple[int, ...],
    tensors: Frame,
    arrays: Frame,
) -> Frame:
    if not isinstance(result, dict):
        raise TypeError(f"{hook} of the {step.name} must return a frame, but gave {result!r}.")
    if len(result) != len(specs) or not all(map(result.__contains__, specs)):
        odd = [key for key in {**result, **specs} if (key in result) != (key in list(specs))]
        raise ValueError(
            f"{hook} of the {step.name} and its specs disagree about the keys {odd}. "
            "Make transform_specs describe what the hooks return."
        )
    out = {}
    for key, spec in specs.items():
        value = result[key]
        check_output(step.name, key, value, spec, batch)
        # A new value is copied, because the transform may hold on to it.
        out[key] = arrays[key] if value is tensors.get(key) else as_array(value.clone())
    return out


def check_output(name: str, key: Key, value: Any, spec: TensorSpec, batch: tuple[int, ...]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"The {name} gave {type(value).__name__} for {key!r}, not a tensor.")
    if value.dtype is not spec.dtype or value.shape != (*batch, *spec.shape):
        raise ValueError(
            f"The {name} gave {key!r} shape {tuple(value.shape)} and dtype {value.dtype}, but its "
            f"spec is {spec} and the batch shape is {tuple(batch)}. Count dimensions from the "
            "right, and make the specs describe the output."
        )


def _check_state(step: Step, state: State, batch: tuple[int, ...]) -> None:
    if state is not None and not (
        isinstance(state, dict)
        and all(
            isinstance(v, torch.Tensor) and v.shape[: len(batch)] == batch for v in state.values()
        )
    ):
        raise TypeError(
            f"update of the {step.name} must return a dict of tensors with one row for each env, "
            f"whose shapes begin with {batch}, but gave {state!r}."
        )


def _settle_flags(step: Step, before: Frame, out: Frame) -> None:
    done, terminated, truncated = (as_numpy(out[flag]) for flag in FLAGS)
    either = terminated | truncated
    if done.tobytes() not in (either.tobytes(), before[DONE].tobytes()):
        raise ValueError(
            f'The {step.name} changed "done" alone. Set "terminated" or "truncated", and "done" '
            "follows."
        )
    out.update({DONE: either, TERMINATED: terminated, TRUNCATED: truncated})
