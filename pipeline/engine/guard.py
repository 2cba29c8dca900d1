"""Running torch hooks, which may be a user's: on copies, and held to their specs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.arrays import CPU, as_array, as_numpy, as_tensor
from pipeline.engine.modes import plain_torch
from pipeline.engine.plan import Step
from pipeline.engine.protocol import First, Hooks, Inverse, Run, State
from pipeline.keys import DONE, FIRST, FLAGS, TERMINATED, TRUNCATED, Frame, Key
from pipeline.specs import TensorSpec


class HookError(TypeError, ValueError):
    """A transform's hooks disagree with its specs or its declared keys, at ``key`` if known."""

    def __init__(self, message: str, key: Key | None = None) -> None:
        super().__init__(message)
        self.key = key


def check_hooks(step: Step, hooks: Hooks) -> None:
    """Raise if the specs change where there is no hook to change the data."""
    before, after = step.before, step.after
    if hooks.inverse is None:
        for key in (*before.action_keys, *step.received):
            if key not in before or before[key] != step.received.get(key):
                message = f"The {step.name} changes the spec of {key!r}, but has no inverse."
                raise HookError(message, key)
    if not (hooks.update or hooks.learn or hooks.render):
        for key in (*before.observation_keys, *step.writes):
            if key not in before or key not in after or before[key] != after[key]:
                message = f"The {step.name} changes the spec of {key!r}, but has no render."
                raise HookError(message, key)


def guarded(step: Step, run: Run) -> Run:
    """Run torch hooks on copies of the frame's values, and hold the result to the specs."""
    specs = {**step.before, **step.received}
    after = dict(step.after)

    def run_in_torch(frame: Frame, state: State, first: First, mode: int) -> tuple[Frame, State]:
        batch = frame[FIRST].shape[:-1]
        tensors, arrays = _tensor_copies(frame, specs)
        restore_statistics = step.node.snapshot()
        try:
            with plain_torch():
                result, state = run(dict(tensors), state, first, mode)
            if isinstance(result, dict):
                result = {**result, FIRST: tensors[FIRST]}
            out = _checked(step, "render", result, after, batch, tensors, arrays)
            check_state(step.name, state, batch)
        except BaseException:
            if restore_statistics is not None:
                restore_statistics()
            raise
        out[FIRST] = frame[FIRST]
        if step.writes_flags:
            _settle_flags(step, frame, out)
        else:
            for flag in FLAGS:
                if result[flag] is not tensors[flag] and not result[flag].equal(tensors[flag]):
                    raise HookError(changed_flag(step.name, flag), flag)
                out[flag] = frame[flag]
        return out, state

    return run_in_torch


def guarded_inverse(step: Step, inverse: Inverse) -> Inverse:
    def inverse_in_torch(actions: Frame, state: State) -> Frame:
        batch = step.batch_of(actions)
        tensors, arrays = _tensor_copies(actions, step.received)
        with plain_torch():
            sent = inverse(dict(tensors), state)
            return _checked(step, "inverse", sent, step.sent, batch, tensors, arrays)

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
    check_frame(step.name, hook, result, specs, batch)
    # A new value is copied, because the transform may hold on to it.
    return {
        key: arrays[key] if result[key] is tensors.get(key) else as_array(result[key].clone())
        for key in specs
    }


def check_frame(
    name: str, hook: str, result: Frame, specs: Mapping[Key, TensorSpec], batch: tuple[int, ...]
) -> None:
    if not isinstance(result, dict):
        raise HookError(f"{hook} of the {name} must return a frame, but gave {result!r}.")
    if result.keys() != specs.keys():
        odd = [key for key in {**result, **specs} if (key in result) != (key in list(specs))]
        raise HookError(
            f"{hook} of the {name} and its specs disagree about the keys {odd}. "
            "Make transform_specs describe what the hooks return.",
            odd[0],
        )
    for key, spec in specs.items():
        check_output(name, key, result[key], spec, batch)


def check_output(name: str, key: Key, value: Any, spec: TensorSpec, batch: tuple[int, ...]) -> None:
    if not isinstance(value, torch.Tensor):
        raise HookError(f"The {name} gave {type(value).__name__} for {key!r}, not a tensor.", key)
    if value.dtype is not spec.dtype or value.shape != (*batch, *spec.shape):
        raise HookError(
            f"The {name} gave {key!r} shape {tuple(value.shape)} and dtype {value.dtype}, but its "
            f"spec is {spec} and the batch shape is {tuple(batch)}. Count dimensions from the "
            "right, and make the specs describe the output.",
            key,
        )


def check_state(name: str, state: State, batch: tuple[int, ...]) -> None:
    if state is not None and not (
        isinstance(state, dict)
        and all(
            isinstance(v, torch.Tensor) and v.shape[: len(batch)] == batch for v in state.values()
        )
    ):
        raise HookError(
            f"update of the {name} must return a dict of tensors with one row for each env, "
            f"whose shapes begin with {batch}, but gave {state!r}."
        )


def _settle_flags(step: Step, before: Frame, out: Frame) -> None:
    done, terminated, truncated = (as_numpy(out[flag]) for flag in FLAGS)
    either = terminated | truncated
    if done.tobytes() not in (either.tobytes(), before[DONE].tobytes()):
        raise HookError(changed_done_alone(step.name), DONE)
    out.update({DONE: either, TERMINATED: terminated, TRUNCATED: truncated})


def changed_flag(name: str, flag: str) -> str:
    return f"The {name} changed {flag!r}. Add it to its out_keys."


def changed_done_alone(name: str) -> str:
    return f'The {name} changed "done" alone. Set "terminated" or "truncated", and "done" follows.'
