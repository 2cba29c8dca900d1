"""The common case of a transform: one function of one tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pipeline.arrays import CPU, as_array
from pipeline.engine.guard import check_output
from pipeline.engine.modes import plain_torch
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.keys import Frame, Key
from pipeline.specs import Binary, Categorical, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.spec import bounds_of, clipped_to, effective, reshaped, within
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.default_keys import measurements
from pipeline.transforms.probe import probe
from pipeline.transforms.settings import overridden_by_user

ArrayFunction = Callable[[np.ndarray], np.ndarray]
TensorFunction = Callable[[torch.Tensor], torch.Tensor]


class TensorTransform(Transform):
    """A transform that applies ``transform_tensor`` to each of its ``in_keys``.

    The output specs are inferred, without bounds, unless ``transform_spec`` is overridden. If
    ``in_keys`` is left out, it is the one observation. A subclass that also has
    ``inverse_tensor`` can map the actions named in ``in_keys_inv``.

    >>> from tensordict import TensorDict
    >>> class Square(TensorTransform):
    ...     def transform_tensor(self, x):
    ...         return x * x
    >>> Square()(TensorDict(x=torch.tensor([2.0, 3.0])))["x"]
    tensor([4., 9.])
    """

    _pairwise = True
    _takes = "observation"  # What a default key has to be, for error messages.

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        super()._check_settings()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, caller in ("transform_tensor", "_map"), ("inverse_tensor", "_unmap"):
            if name in vars(cls) and getattr(cls, caller) is not getattr(TensorTransform, caller):
                raise TypeError(
                    f"{cls.__name__} defines {name}, which its base class never calls. Subclass "
                    "TensorTransform instead, and put both transforms in the chain."
                )

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        """Return the new value, given one with any number of leading batch dimensions."""
        raise NotImplementedError(f"{type(self).__name__} must define transform_tensor.")

    def inverse_tensor(self, x: torch.Tensor) -> torch.Tensor:
        """Return the env's action, given the policy's."""
        raise NotImplementedError(f"{type(self).__name__} has no inverse_tensor.")

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of a transformed value. For an action, that is the policy's spec."""

        def trial(batch: tuple[int, ...], generator: torch.Generator) -> TensorSpec:
            out = self._map(spec.rand(batch, generator=generator), spec)
            if not isinstance(out, torch.Tensor):
                raise TypeError(f"Its function must return a tensor, but gave {out!r}.")
            return Unbounded(out.shape[len(batch) :], out.device, out.dtype)

        return probe(trial)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for in_key, out_key in self._pairs():
            spec = specs.observed(in_key)
            if not self._fits(spec):
                raise ValueError(f"It takes {_a(self._takes)}, but {in_key!r} is {spec}.")
            after = after.with_entry(out_key, self.transform_spec(spec))
        if self.in_keys_inv and not specs.recorded:
            if not self._has_inverse():
                raise TypeError("It has in_keys_inv, but no inverse function.")
            actions = [self._policy_action(action_spec(specs, key)) for key in self.in_keys_inv]
            after = after.without(*(k for k in self.in_keys_inv if k not in self.out_keys_inv))
            for key, spec in zip(self.out_keys_inv, actions):
                after = after.with_action(key, spec)
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {out: self._map(frame[key], self._spec(key)) for key, out in self._pairs()}

    def inverse(self, frame: Frame) -> Frame:
        pairs = zip(self.in_keys_inv, self.out_keys_inv)
        mapped = {key: self._unmap(frame[out], self._spec(key)) for key, out in pairs}
        return {k: v for k, v in frame.items() if k not in self.out_keys_inv} | mapped

    def _spec(self, key: Key) -> Any:
        return None if self.input_specs is None else self.input_specs[key]

    # What the library's own subclasses override, besides the public methods.

    def _fits(self, spec: TensorSpec) -> bool:
        return True

    def _default_keys(self, specs: FrameSpecs) -> list[Key]:
        return [one_observation(specs, self._fits, self._takes)]

    def _map(self, x: torch.Tensor, spec: Any) -> torch.Tensor:
        return self.transform_tensor(x)

    def _unmap(self, x: torch.Tensor, spec: Any) -> torch.Tensor:
        return self.inverse_tensor(x)

    def _has_inverse(self) -> bool:
        names = ("inverse", "inverse_tensor", "_unmap")
        return any(getattr(type(self), n) is not getattr(TensorTransform, n) for n in names)

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        return self.transform_spec(spec)

    def _policy_action(self, spec: TensorSpec) -> TensorSpec:
        """Return ``_policy_spec``, and map the note of an earlier clip along with it."""
        mapped = self._policy_spec(spec)
        if effective(spec) is spec:
            return mapped
        try:
            return clipped_to(mapped, effective(self._policy_spec(effective(spec))))
        except ValueError:  # It takes the unclipped action only.
            return clipped_to(mapped, None)

    def _array_map(self, spec: Any) -> ArrayFunction | None:
        """Return ``_map`` for NumPy arrays of this spec, if there is a faster way than torch."""
        return None

    def _array_unmap(self, spec: Any) -> ArrayFunction | None:
        return None

    def _tensor_map(self, spec: Any, device: torch.device) -> TensorFunction:
        """Return ``_map`` for this spec, with any constants already on ``device``."""
        return lambda x: self._map(x, spec)

    def _tensor_unmap(self, spec: Any, device: torch.device) -> TensorFunction:
        return lambda x: self._unmap(x, spec)

    def _calls_users_code(self) -> bool:
        return overridden_by_user(type(self), ("transform_tensor", "inverse_tensor"))

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        keys = self._declared
        if keys.in_keys is not None:
            return keys
        return keys._replace(in_keys=() if keys.in_keys_inv else tuple(self._default_keys(specs)))

    def _hooks(self) -> Hooks:
        hooks = super()._hooks()
        own = type(self).inverse is not TensorTransform.inverse
        inverts = own or (self.in_keys_inv and self.input_specs and not self.input_specs.recorded)
        renders = self.in_keys or type(self).render is not TensorTransform.render
        return hooks._replace(
            render=hooks.render if renders else None, inverse=hooks.inverse if inverts else None
        )

    def _kernel(self) -> Hooks:
        ours = not self._calls_users_code()

        def forward(key: Key, spec: TensorSpec, made: TensorSpec) -> ArrayFunction:
            fast = self._array_map(spec) if ours else None
            return fast or _on_arrays(self._checked(self._tensor_map(spec, CPU), key, spec, made))

        def backward(key: Key, given: TensorSpec, spec: TensorSpec) -> ArrayFunction:
            fast = self._array_unmap(spec) if ours else None
            return fast or _on_arrays(
                self._checked(self._tensor_unmap(spec, CPU), key, given, spec)
            )

        return self._hooks_from(forward, backward)

    def _tensor_kernel(self) -> Hooks:
        def guarded(function: TensorFunction, *checked_as: Any) -> TensorFunction:
            if not self._calls_users_code():
                return function
            checked = self._checked(function, *checked_as)
            return lambda x: checked(x.clone()).clone()

        def forward(key: Key, spec: TensorSpec, made: TensorSpec) -> TensorFunction:
            return guarded(self._tensor_map(spec, spec.device), key, spec, made)

        def backward(key: Key, given: TensorSpec, spec: TensorSpec) -> TensorFunction:
            return guarded(self._tensor_unmap(spec, spec.device), key, given, spec)

        return self._hooks_from(forward, backward)

    def _hooks_from(self, make_map: Callable[..., Any], make_unmap: Callable[..., Any]) -> Hooks:
        """Return hooks of one function for each key, made from its output key and its two specs."""
        assert self.input_specs is not None
        specs, hooks = self.input_specs, self._hooks()
        after = self.transform_specs(specs)
        forward = [(key, out, make_map(out, specs[key], after[out])) for key, out in self._pairs()]
        backward = [
            (out, key, make_unmap(key, after[out], specs[key]))
            for key, out in zip(self.in_keys_inv, self.out_keys_inv)
            if hooks.inverse
        ]

        def render(frame: Frame, state: State) -> Frame:
            given = frame.copy() if len(forward) > 1 else frame
            for key, out, function in forward:
                frame[out] = function(given[key])
            return frame

        def inverse(frame: Frame) -> Frame:
            mapped = {}
            for out, key, function in backward:
                mapped[key] = function(frame.pop(out))
            return frame | mapped if frame else mapped

        return Hooks(render=hooks.render and render, inverse=hooks.inverse and inverse)

    def _checked(
        self, function: TensorFunction, key: Key, given: TensorSpec, made: TensorSpec
    ) -> TensorFunction:
        name, dims = type(self).__name__, given.ndim

        def call(x: torch.Tensor) -> torch.Tensor:
            batch = x.shape[: x.ndim - dims]
            out = function(x)
            check_output(name, key, out, made, batch)
            return out

        return call


def _on_arrays(function: TensorFunction) -> ArrayFunction:
    def call(x: np.ndarray) -> np.ndarray:
        with plain_torch():
            out = function(torch.from_numpy(x.copy()))
        return as_array(out).copy()  # The function may hold on to its result.

    return call


def one_observation(specs: FrameSpecs, fits: Callable[[TensorSpec], bool], takes: str) -> Key:
    """Return the one measurement that fits, or if none does the one other observation."""
    fitting = [key for key in specs.observation_keys if fits(specs[key])]
    keys = [key for key in measurements(specs) if key in fitting] or fitting
    if len(keys) != 1:
        found = f"{keys} all fit" if keys else "none fits"
        raise ValueError(f"Without in_keys it takes the one {takes}, but {found}. Pass in_keys.")
    return keys[0]


def action_spec(specs: FrameSpecs, key: Key) -> TensorSpec:
    spec = specs[key]
    if key not in specs.action_keys:
        raise ValueError(f"{key!r} is not an action; the actions are {list(specs.action_keys)}.")
    return spec


def rearranged(spec: TensorSpec, function: Callable[[torch.Tensor], torch.Tensor]) -> TensorSpec:
    """Return the spec after a function that only moves, drops or repeats elements."""
    bounds = bounds_of(spec)
    if bounds is None or isinstance(spec, (Categorical, Binary)):
        layout = torch.empty((), dtype=torch.bool).expand(spec.shape)
        return reshaped(spec, function(layout).shape)
    low, high = map(function, bounds)
    return within((low, high), low.shape, spec.device, spec.dtype)


def check_dim(name: str, dim: Any) -> None:
    if not isinstance(dim, int) or dim >= 0:
        raise ValueError(
            f"{name} must be a negative int, counted from the right so that it holds for any "
            f"batch shape, but got {dim!r}."
        )


def _a(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"
