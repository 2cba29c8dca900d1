"""Running code that may be a user's: on values that it cannot spoil, and held to its specs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays.checks import Fault, require
from pipeline.arrays.values import (
    CPU,
    NUMPY,
    NUMPY_DTYPES,
    Array,
    as_array,
    as_numpy,
    as_tensor,
    copy,
)
from pipeline.engine.modes import plain_torch
from pipeline.engine.node import State
from pipeline.engine.plan import Step
from pipeline.errors import HookError, NumpyOnlyError
from pipeline.keys import DONE, FIRST, FLAGS, TERMINATED, TRUNCATED, Frame, Key
from pipeline.specs import TensorSpec

R = TypeVar("R")
Specs = Mapping[Key, TensorSpec]


@dataclass
class Guard:
    """Lends arrays read-only, and tensors as copies. What comes back is checked and copied.

    Attributes:
        name: Of the transform, for errors.
        lends_arrays: Whether the code gets NumPy arrays.
        on_host: Whether the values come from, and go back into, a frame of the host.
        takes_both: Whether the code has said, by ``arrays = True``, that it takes either kind.
    """

    name: str
    lends_arrays: bool
    on_host: bool
    takes_both: bool

    def lend(self, value: Array, device: torch.device) -> Array:
        if self.lends_arrays:
            return read_only(value)
        if not self.on_host:
            return value.clone()
        if type(value) is np.ndarray and device == CPU:
            return torch.from_numpy(value.copy())
        return as_tensor(value).to(device, copy=True)

    def lend_frame(self, frame: Frame, specs: Specs) -> Frame:
        return {key: self.lend(value, specs[key].device) for key, value in frame.items()}

    def lend_state(self, state: State) -> State:
        if state is None or not self.takes_both:
            return state
        return {name: read_only(x) if self.lends_arrays else x.clone() for name, x in state.items()}

    def call(self, function: Callable[..., R], *arguments: object) -> R:
        if self.lends_arrays:
            return function(*arguments)
        if not self.on_host:  # A step on tensors has set the modes already.
            return self._call_on_tensors(function, arguments)
        with plain_torch():
            return self._call_on_tensors(function, arguments)

    def _call_on_tensors(self, function: Callable[..., R], arguments: tuple[object, ...]) -> R:
        if not self.takes_both:
            return function(*arguments)
        try:
            return function(*arguments)
        except HookError:
            raise
        except (AttributeError, TypeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "numpy" not in str(error).lower():
                raise
            raise self._numpy_only(f"It raised {error!r}.") from error

    def _numpy_only(self, symptom: str) -> NumpyOnlyError:
        return NumpyOnlyError(
            f"The {self.name} has arrays=True, but works only on NumPy arrays. On a device, under "
            f"compile() and in export it gets tensors. {symptom} Use operators and methods that "
            "both kinds have, or the functions of pipeline.arrays."
        )

    def keep(self, key: Key, value: Array, spec: TensorSpec, batch: tuple[int, ...]) -> Array:
        """Return a checked copy of a result, since the code may hold on to it."""
        if self.lends_arrays:
            if not isinstance(value, NUMPY):
                raise self._wrong_kind(key, value)
            dtype = NUMPY_DTYPES[spec.dtype]
            if stands_for(value.dtype, dtype) and value.shape == batch + spec.shape:
                return np.array(value, dtype, order="C")
        elif not isinstance(value, Tensor):
            raise self._wrong_kind(key, value)
        elif value.dtype is spec.dtype and value.shape == (*batch, *spec.shape):
            return copy(as_array(value)) if self.on_host else value.clone()
        raise HookError(
            f"The {self.name} gave {key!r} shape {tuple(value.shape)} and dtype {value.dtype}, but "
            f"its spec is {spec} and the batch shape is {tuple(batch)}. Count dimensions from the "
            "right, and make the specs describe the output.",
            key,
        )

    def _wrong_kind(self, key: Key, value: object) -> HookError:
        if self.takes_both and isinstance(value, NUMPY):
            return self._numpy_only(f"It gave an array for {key!r}.")
        wanted = "an array" if self.lends_arrays else "a tensor"
        return HookError(
            f"The {self.name} gave {type(value).__name__} for {key!r}, not {wanted}.", key
        )

    def keep_frame(
        self,
        hook: str,
        result: Frame,
        specs: Specs,
        batch: tuple[int, ...],
        lent: Frame,
        given: Frame,
    ) -> Frame:
        """Return ``result`` as a frame of the engine's. ``lent`` is what was made of ``given``."""
        if not isinstance(result, dict):
            raise HookError(f"{hook} of the {self.name} must return a frame, but gave {result!r}.")
        if result.keys() != specs.keys():
            odd = [key for key in {**result, **specs} if (key in result) != (key in specs)]
            raise HookError(
                f"{hook} of the {self.name} and its specs disagree about the keys {odd}. "
                "Make transform_specs describe what the hooks return.",
                odd[0],
            )
        frame = {}
        for key, spec in specs.items():
            value = result[key]
            is_as_lent = key in lent and value is lent[key] and self._still_fits(value, spec, batch)
            if not is_as_lent:
                frame[key] = self.keep(key, value, spec, batch)
            elif self.lends_arrays:
                frame[key] = given[key]
            else:  # A callable may have written into its copy.
                frame[key] = as_array(value) if self.on_host else value
        return frame

    def _still_fits(self, value: Array, spec: TensorSpec, batch: tuple[int, ...]) -> bool:
        dtype = NUMPY_DTYPES[spec.dtype] if self.lends_arrays else spec.dtype
        return bool(value.dtype == dtype and value.shape == (*batch, *spec.shape))

    def keep_state(self, state: State, batch: tuple[int, ...]) -> State:
        kinds = NUMPY if self.lends_arrays else Tensor
        if isinstance(state, dict) and self.takes_both:
            for name, value in state.items():
                if not isinstance(value, kinds):
                    raise self._wrong_kind(name, value)
        if state is not None and not (
            isinstance(state, dict)
            and all(isinstance(x, kinds) and x.shape[: len(batch)] == batch for x in state.values())
        ):
            raise HookError(
                f"update of the {self.name} must return a dict of tensors with one row for each "
                f"env, whose shapes begin with {tuple(batch)}, but gave {state!r}."
            )
        return self.lend_state(state) if self.lends_arrays else state

    def settle_flags(self, frame: Frame, given: Frame, changed: list[str], writes: bool) -> None:
        """Let "done" follow the other two flags, or refuse a change that was not declared."""

        def flag(source: Frame, name: str) -> Array:
            return as_numpy(source[name]) if self.on_host else source[name].to(frame[name].device)

        frame[FIRST] = flag(given, FIRST)
        if writes:
            done, terminated, truncated = (flag(frame, name) for name in FLAGS)
            either = terminated | truncated
            if changed or not self.lends_arrays:
                advice = 'Set "terminated" or "truncated", and "done" follows.'
                fault = Fault(HookError, f'The {self.name} changed "done" alone. {advice}', DONE)
                require((done == either) | (done == flag(given, DONE)), fault)
            frame.update({DONE: either, TERMINATED: terminated, TRUNCATED: truncated})
            return
        for name in changed:
            message = f"The {self.name} changed {name!r}. Add it to its out_keys."
            require(flag(frame, name) == flag(given, name), Fault(HookError, message, name))
        frame.update({name: flag(given, name) for name in FLAGS})


def stands_for(given: np.dtype, wanted: np.dtype) -> bool:
    """Whether NumPy may give this dtype where torch gives the wanted one for the same operation."""
    is_a_sum_of_bytes = given == np.uint64 and wanted == np.int64
    return given == wanted or given.kind == wanted.kind == "f" or is_a_sum_of_bytes


def read_only(value: Array) -> np.ndarray:
    view = (value if type(value) is np.ndarray else np.asarray(value)).view()
    view.setflags(False)  # type: ignore[call-arg]  # By keyword it takes twice as long.
    return view


def check_hooks(step: Step) -> None:
    """Raise if the specs change where there is no hook to change the data."""
    before, after = step.before, step.after
    if "inverse" not in step.hooks:
        for key in (*before.action_keys, *step.received):
            if key not in before or before[key] != step.received.get(key):
                message = f"The {step.name} changes the spec of {key!r}, but has no inverse."
                raise HookError(message, key)
    if step.hooks <= {"inverse"}:
        for key in (*before.observation_keys, *step.writes):
            if key not in before or key not in after or before[key] != after[key]:
                message = f"The {step.name} changes the spec of {key!r}, but has no render."
                raise HookError(message, key)
