"""The common case of a transform: one function of one value. It is a thin cover over the hooks."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pipeline.arrays.values import NUMPY, NUMPY_DTYPES, TORCH_DTYPES, Array
from pipeline.engine.guard import Guard, read_only, stands_for
from pipeline.engine.node import ON_ENTRIES, State, author_of, is_trusted, takes_arrays
from pipeline.keys import Frame, Key, Keys
from pipeline.pickles import is_built_in
from pipeline.specs import FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.frame import action_spec
from pipeline.specs.spec import clipped_to, effective, fits_numpy
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.default_keys import or_one_observation
from pipeline.transforms.probe import probe

Function = Callable[[Array], Array]


class Functions(NamedTuple):
    """For each entry and each action: the key to read, the key to write, and the function."""

    forward: list[tuple[Key, Key, Function]]
    backward: list[tuple[Key, Key, Function]]


class TensorTransform(Transform):
    """A transform that applies ``transform_tensor`` to each of its ``in_keys``.

    The output specs are inferred, without bounds, unless ``transform_spec`` is overridden. If
    ``in_keys`` is left out, it is the one observation. A subclass that also has
    ``inverse_tensor`` can map the actions named in ``in_keys_inv``. Both functions get tensors,
    unless the subclass sets ``arrays = True``.

    Attributes:
        takes: What ``accepts`` asks of an entry, for error messages.

    >>> from tensordict import TensorDict
    >>> class Square(TensorTransform):
    ...     def transform_tensor(self, x):
    ...         return x * x
    >>> Square()(TensorDict(x=torch.tensor([2.0, 3.0])))["x"]
    tensor([4., 9.])
    """

    arrays = is_pairwise = True
    takes = "observation"
    bound_constants: Functions

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        super().check_settings()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "make_constants" in vars(cls):
            raise TypeError(f"{cls.__name__} defines make_constants. Use function_for instead.")
        for name, caller in ("transform_tensor", "function_for"), ("inverse_tensor", "inverse_for"):
            author = author_of(cls, caller)
            if name in vars(cls) and is_built_in(author) and name not in vars(author):
                raise TypeError(
                    f"{cls.__name__} defines {name}, which its base class never calls. Subclass "
                    "TensorTransform instead, and put both transforms in the chain."
                )

    def transform_tensor(self, x: Array) -> Array:
        """Return the new value, given one with any number of leading batch dimensions."""
        raise NotImplementedError(f"{type(self).__name__} must define transform_tensor.")

    def inverse_tensor(self, x: Array) -> Array:
        """Return the env's action, given the policy's."""
        raise NotImplementedError(f"{type(self).__name__} has no inverse_tensor.")

    def function_for(self, spec: TensorSpec) -> Function:
        """Return ``transform_tensor``, or in its place a function that depends on the spec."""
        return self.transform_tensor

    def inverse_for(self, spec: TensorSpec) -> Function | None:
        """Return ``inverse_tensor`` likewise, given the spec of the env's action."""
        has_one = author_of(type(self), "inverse_tensor") is not TensorTransform
        return self.inverse_tensor if has_one else None

    def encode_for(self, spec: TensorSpec) -> Function | None:
        """Return the function from the env's action to the policy's, or None to search for it."""
        return None

    def accepts(self, spec: TensorSpec) -> bool:
        """Whether it can take an entry, and so whether that can be its default key."""
        return True

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of a transformed value."""
        takes_both = takes_arrays(self)
        guard = Guard(type(self).__name__, takes_both and fits_numpy(spec), True, takes_both)
        return probe(lambda *trial: _inferred(self.function_for(spec), guard, spec, *trial))

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of the policy's action from the env's; by default ``transform_spec``."""
        return self.transform_spec(spec)

    # The hooks.

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys
        if keys.in_keys is None and keys.in_keys_inv:
            return keys._replace(in_keys=())
        return or_one_observation(keys, specs, self.accepts, self.takes)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self.key_pairs:
            spec = specs.observed(key)
            if not self.accepts(spec):
                article = "an" if self.takes[0] in "aeiou" else "a"
                raise ValueError(f"It takes {article} {self.takes}, but {key!r} is {spec}.")
            after = after.with_entry(out, self.transform_spec(spec))
        if specs.recorded or not self.in_keys_inv:
            return after
        actions = [self._policy_action(action_spec(specs, key)) for key in self.in_keys_inv]
        after = after.without(*(key for key in self.in_keys_inv if key not in self.out_keys_inv))
        for key, spec in zip(self.out_keys_inv, actions):
            after = after.with_action(key, spec)
        return after

    def _policy_action(self, spec: TensorSpec) -> TensorSpec:
        """Return ``policy_spec``, and map the note of an earlier clip along with it."""
        if author_of(type(self), "inverse") is TensorTransform and not _has_inverse(self):
            raise TypeError("It has in_keys_inv, but no inverse function.")
        mapped = self.policy_spec(spec)
        if effective(spec) is spec:
            return mapped
        try:
            return clipped_to(mapped, effective(self.policy_spec(effective(spec))))
        except ValueError:  # It takes the unclipped action only.
            return clipped_to(mapped, None)

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        has_work = {"render": self.key_pairs, "inverse": self.in_keys_inv and not specs.recorded}
        return [hook for hook, work in has_work.items() if not work]

    def make_constants(self, specs: FrameSpecs) -> Functions:
        # Around a user's own hooks there is a guard already.
        needs_guard = is_trusted(self) and not is_trusted(self, ON_ENTRIES)
        after = self.transform_specs(specs) if needs_guard else None

        functions = Functions([], [])
        for key, out in self.key_pairs:
            function = self.function_for(specs[key])
            if after is not None:
                function = _guarded(self, function, specs[key], out, after[out])
            functions.forward.append((key, out, function))
        if specs.recorded:
            return functions
        for key, out in self.bound_keys.action_pairs:
            if (inverse := self.inverse_for(specs[key])) is not None:
                if after is not None:
                    inverse = _guarded(self, inverse, after[out], key, specs[key])
                functions.backward.append((out, key, inverse))
        return functions

    def render(self, frame: Frame, state: State) -> Frame:
        result = frame.copy()
        for key, out, function in self.bound_constants.forward:
            result[out] = function(frame[key])
        return result

    def inverse(self, frame: Frame) -> Frame:
        others, mapped = frame.copy(), {}
        for out, key, function in self.bound_constants.backward:
            mapped[key] = function(others.pop(out))
        return others | mapped

    def encode(self, frame: Frame, state: State = None) -> Frame:
        assert self.input_specs is not None
        others, mapped = frame.copy(), {}
        for key, out in self.bound_keys.action_pairs:
            if (function := self.encode_for(self.input_specs[key])) is None:
                return super().encode(frame, state)
            mapped[out] = function(others.pop(key))
        return others | mapped


def _has_inverse(transform: TensorTransform) -> bool:
    cls = type(transform)
    return any(
        author_of(cls, name) is not TensorTransform for name in ("inverse_tensor", "inverse_for")
    )


def _guarded(
    transform: TensorTransform, function: Function, given: TensorSpec, key: Key, made: TensorSpec
) -> Function:
    """Guarding a user's function costs far less than guarding the whole frame."""
    name, takes_both = type(transform).__name__, takes_arrays(transform)
    on_host = Guard(name, lends_arrays=takes_both, on_host=True, takes_both=takes_both)
    on_tensors = Guard(name, lends_arrays=False, on_host=False, takes_both=takes_both)
    dims, device = given.ndim, given.device

    dtype, shape = NUMPY_DTYPES.get(made.dtype), tuple(made.shape)

    def call(x: Array) -> Array:
        if type(x) is ndarray and takes_both:  # What the guard would do, in fewer calls.
            result, batch = function(read_only(x)), x.shape[: x.ndim - dims]
            fits = type(result) is ndarray and result.dtype is dtype
            if fits and result.shape == batch + shape:
                return result.copy()
            return on_host.keep(key, result, made, batch)
        guard = on_host if type(x) is ndarray else on_tensors
        result = guard.call(function, guard.lend(x, device))
        return guard.keep(key, result, made, x.shape[: x.ndim - dims])

    return call


def _inferred(
    function: Function,
    guard: Guard,
    spec: TensorSpec,
    batch: tuple[int, ...],
    generator: torch.Generator,
) -> TensorSpec:
    x = spec.rand(batch, generator=generator)
    with np.errstate(all="ignore"):  # The numbers are made up.
        out = guard.call(function, guard.lend(x.numpy() if guard.lends_arrays else x, spec.device))
    if isinstance(out, torch.Tensor) and not guard.lends_arrays:
        return Unbounded(out.shape[len(batch) :], out.device, out.dtype)
    if not (isinstance(out, NUMPY) and guard.lends_arrays):
        wanted = "an array" if guard.lends_arrays else "a tensor"
        advice = "" if guard.takes_both else " For a function of NumPy arrays, set arrays=True."
        raise TypeError(f"Its function must return {wanted}, but gave {out!r}.{advice}")
    dtype = TORCH_DTYPES[out.dtype]
    if dtype != spec.dtype:  # Torch's dtype counts, so that both kinds agree.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            on_tensors = function(x)
            if stands_for(out.dtype, NUMPY_DTYPES[on_tensors.dtype]):
                dtype = on_tensors.dtype
    return Unbounded(out.shape[len(batch) :], spec.device, dtype)
