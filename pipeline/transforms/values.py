"""Transforms that apply a fixed function to values, or check them."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from pipeline.arguments import as_count
from pipeline.arrays import CPU, NUMPY_DTYPES, all_true, as_tensor, can_read, first_non_finite_row
from pipeline.engine.faults import Fault, deferred_checks
from pipeline.engine.modes import evaluating
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.errors import NonFiniteError
from pipeline.jit import compiled
from pipeline.keys import Frame, Key, as_key, as_keys, nest
from pipeline.specs import Bounded, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.spec import allows, bounds_of, within
from pipeline.transforms.base import KeyList, Transform, TransformNode
from pipeline.transforms.guarded_values import plain, watched
from pipeline.transforms.ownership import holder_of
from pipeline.transforms.probe import probe
from pipeline.transforms.tensor import (
    ArrayFunction,
    TensorFunction,
    TensorTransform,
    one_observation,
)


class ObservationNorm(TensorTransform):
    """A fixed affine map: ``x * scale + loc``, or ``(x - loc) / scale`` if ``standard_normal``.

    The arithmetic is in float64. ``VecNorm.to_observation_norm()`` builds one from statistics.

    Args:
        loc, scale: If both are left out, call ``init_stats`` once it is in an env.
        clip: Limit the result to ``[-clip, clip]``.
        dtype: Of the result. By default a float keeps its own, and an integer gives float32.

    >>> from tensordict import TensorDict
    >>> ObservationNorm(1.0, 2.0, standard_normal=True)(TensorDict(x=torch.tensor([5])))["x"]
    tensor([2.])
    """

    _switches_in_header = ("standard_normal",)
    loc: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        loc: Any = None,
        scale: Any = None,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        standard_normal: bool = False,
        *,
        clip: float | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        for name, value in ("loc", loc), ("scale", scale):
            self.register_buffer(name, None)
            setattr(self, name, value)
        self.standard_normal, self.clip, self.dtype = standard_normal, clip, dtype
        self._check_settings()

    def __setattr__(self, name: str, value: Any) -> None:
        is_numbers = name in ("loc", "scale") and value is not None
        super().__setattr__(name, _float64(value) if is_numbers else value)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name not in ("loc", "scale") or value is None or torch.compiler.is_compiling():
            return value
        _readers.add(self)
        return watched(cast(torch.Tensor, value), functools.partial(_note_write, name, value))

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> ObservationNorm:
        # As statistics do, loc and scale follow the device and stay float64.
        def moved(x: torch.Tensor) -> torch.Tensor:
            is_own = x is plain(self.loc) or x is plain(self.scale)
            result = fn(x)
            return x.to(result.device) if is_own and result.dtype != x.dtype else result

        return super()._apply(moved, recurse)

    def _loc_and_scale(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        # Detached, so that compiled code takes them as inputs, and holds for new ones.
        return plain(self.loc).detach().to(device), plain(self.scale).detach().to(device)

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] = 0,
        cat_dim: int | None = None,
        key: Key | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Set ``loc`` and ``scale`` to standardise ``num_iter`` frames of random steps in its env.

        An element that was constant is only shifted. Afterwards the env needs a reset.

        Args:
            reduce_dim: Further dimensions that share their moments, counted as in a rollout. Those
                of the batch and of time always do.
            key: The entry to measure, if there are several ``in_keys``.
            cat_dim, keep_dims: TorchRL's, which make no difference here.
        """
        holder = holder_of(self)
        if holder is None:
            raise RuntimeError("init_stats steps an env, so put the transform in a TransformedEnv.")
        keys = self._bind_keys(self.parent.specs).in_keys or () if key is None else [as_key(key)]
        if len(keys) != 1:
            raise ValueError(f"Pass key, to say which of {list(keys)} is to be measured.")
        ndim, leading = self.parent.specs[keys[0]].ndim, len(self.parent.batch_size) + 1
        dims = [reduce_dim] if isinstance(reduce_dim, int) else reduce_dim
        if not all(-leading - ndim <= dim < leading + ndim for dim in dims):
            raise ValueError(
                f"reduce_dim is {reduce_dim}, but a rollout has {leading + ndim} dims."
            )
        shared = {dim % (leading + ndim) - leading + 1 for dim in dims}
        samples = holder.sample_before(self, as_count("num_iter", num_iter, least=2))[keys[0]]
        std, mean = torch.std_mean(
            samples.double(), [0, *(d for d in shared if d > 0)], keepdim=True
        )
        if not std.isfinite().all():
            raise ValueError(f"{keys[0]!r} held NaN or infinity, so it has no moments.")
        std, mean = std[0].where(std[0] > 0, 1.0), mean[0]
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_clip(self.clip)
        divides = self.standard_normal or self.in_keys_inv
        if (self.loc is None) != (self.scale is None):
            raise TypeError("Give both loc and scale, or neither and then call init_stats.")
        if self.loc is None or self.loc.is_meta:
            return
        if not (self.loc.isfinite().all() and self.scale.isfinite().all()) or (
            divides and not self.scale.all()
        ):
            raise ValueError(
                "loc and scale must be finite, and a scale that divides must not be zero, but got "
                f"loc={self.loc.tolist()} and scale={self.scale.tolist()}."
            )

    def _dtype(self, given: torch.dtype) -> torch.dtype:
        return self.dtype or (given if given.is_floating_point else torch.float32)

    def _affine(self, x: Any, loc: Any, scale: Any) -> Any:
        out = (x - loc) / scale if self.standard_normal else x * scale + loc
        return out if self.clip is None else out.clip(-self.clip, self.clip)

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        return self._affine_on(x.device)(x)

    def _affine_on(self, device: torch.device) -> TensorFunction:
        loc, scale = self._loc_and_scale(device)
        return lambda x: self._affine(x.double(), loc, scale).to(self._dtype(x.dtype))

    def _tensor_map(self, spec: TensorSpec, device: torch.device) -> TensorFunction:
        return self.transform_tensor if self._calls_users_code() else self._affine_on(device)

    def _unmap(self, x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        return self._tensor_unmap(spec, x.device)(x)

    def _tensor_unmap(self, spec: TensorSpec, device: torch.device) -> TensorFunction:
        loc, scale = self._loc_and_scale(device)
        bounds = bounds_of(spec)
        inside = bounds and (bounds_of(self.transform_spec(spec)) or bounds)
        clamp = bounds and inside and rounding_clamp(inside, bounds, device)

        def unmap(x: torch.Tensor) -> torch.Tensor:
            out = x.double() * scale + loc if self.standard_normal else (x.double() - loc) / scale
            return (out if clamp is None else clamp(x, out)).to(spec.dtype)

        return unmap

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        if self.loc is None:
            raise ValueError("It has no loc and scale. Give them, call init_stats, or use VecNorm.")
        for name in "loc", "scale":
            check_broadcast(name, getattr(self, name), spec)
        bounds, dtype = None if self.loc.is_meta else bounds_of(spec), self._dtype(spec.dtype)
        if bounds is None and self.clip is None:
            return Unbounded(spec.shape, spec.device, dtype)
        if bounds is None:
            return Bounded(-(self.clip or 0), self.clip, spec.shape, spec.device, dtype)
        low, high = map(self.transform_tensor, bounds)
        # An infinite bound times a scale of zero is NaN, where every value becomes loc.
        fixed = self.transform_tensor(torch.zeros_like(bounds[0]))
        low, high = (torch.where(side.isnan(), fixed, side) for side in (low, high))
        return within((low.minimum(high), low.maximum(high)), spec.shape, spec.device, dtype)

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        check_continuous(spec)
        return self.transform_spec(spec)

    def _array_map(self, spec: TensorSpec) -> ArrayFunction:
        loc, scale = (value.double().numpy() for value in self._loc_and_scale(CPU))
        dtype = NUMPY_DTYPES[self._dtype(spec.dtype)]
        return lambda x: np.asarray(self._affine(x.astype(np.float64), loc, scale), dtype)


# Those that have read their buffers, and so may have worked out specs from them.
_readers: weakref.WeakSet[ObservationNorm] = weakref.WeakSet()


def _note_write(name: str, buffer: object) -> None:
    """A write is an edit of each shared copy too."""
    for norm in [each for each in list(_readers) if plain(getattr(each, name)) is buffer]:
        TransformNode(norm).note_change(name)


class Clipping(TensorTransform):
    """Clamps entries to the limits that ``_limits`` returns, either of which may be None."""

    def _limits(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _check_settings(self) -> None:
        super()._check_settings()
        low, high = self._limits()
        if low is None and high is None:
            raise TypeError(f"{type(self).__name__} needs a lower limit, an upper limit or both.")
        if not (_float64(low, -math.inf) <= _float64(high, math.inf)).all():
            raise ValueError(f"The lower limit {low} must not exceed the upper limit {high}.")

    def _typed_limits(self, spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
        """Return both limits on the CPU in the entry's dtype, with fractions rounded inward."""
        low, high = self._limits()
        low, high = _float64(low, -math.inf), _float64(high, math.inf)
        if not spec.dtype.is_floating_point:
            info = torch.iinfo(spec.dtype)
            least, most = max(info.min, -(2**62)), min(info.max, 2**62)
            low, high = low.ceil().clamp(least, most), high.floor().clamp(least, most)
        return low.to(spec.dtype), high.to(spec.dtype)

    def _fits(self, spec: TensorSpec) -> bool:
        return spec.dtype != torch.bool

    def _map(self, x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        return self._tensor_map(spec, x.device)(x)

    def _tensor_map(self, spec: TensorSpec, device: torch.device) -> TensorFunction:
        low, high = (limit.to(device) for limit in self._typed_limits(spec))
        return lambda x: x.maximum(low).minimum(high)

    _unmap, _tensor_unmap = _map, _tensor_map

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        limits, bounds = self._typed_limits(spec), bounds_of(spec)
        for name, limit in zip(("The lower limit", "The upper limit"), limits):
            check_broadcast(name, limit, spec)
        low, high = limits if bounds is None else (self._map(side, spec) for side in bounds)
        return Bounded(low, high, spec.shape, spec.device, spec.dtype)

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        clipped = self.transform_spec(spec)
        if not all(allows(spec, side) for side in bounds_of(clipped) or ()):
            raise ValueError(f"Actions clipped to {clipped} would lie outside of {spec}.")
        return clipped

    def _array_map(self, spec: TensorSpec) -> ArrayFunction:
        low, high = (limit.numpy() for limit in self._typed_limits(spec))
        if spec.dtype not in (torch.float32, torch.float64) or not spec.shape.numel():
            return lambda x: np.asarray(np.minimum(np.maximum(x, low), high))
        limits = np.array([np.broadcast_to(side, spec.shape).ravel() for side in (low, high)])
        kernel = compiled(_clamp)

        def clamp(x: np.ndarray) -> np.ndarray:
            out = np.empty(x.shape, x.dtype)
            kernel(x, limits, out)
            return out

        return clamp

    _array_unmap = _array_map


def _clamp(batch: np.ndarray, limits: np.ndarray, result: np.ndarray) -> None:
    """Kernel: clamp each sample to the two rows of ``limits``. NaN stays NaN."""
    size = limits.shape[1]
    samples, out = batch.ravel().reshape(-1, size), result.reshape(-1, size)
    for i in range(len(samples)):
        for j in range(size):
            x, low, high = samples[i, j], limits[0, j], limits[1, j]
            x = low if x < low else x
            out[i, j] = high if x > high else x


class ClipTransform(Clipping):
    """Clamps entries, and any actions in ``in_keys_inv``, to ``[low, high]``."""

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        low: Any = None,
        high: Any = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.low, self.high = low, high
        self._check_settings()

    def _limits(self) -> tuple[Any, Any]:
        return self.low, self.high


class SignTransform(TensorTransform):
    """Replaces entries, and any actions in ``in_keys_inv``, by their sign: -1, 0 or 1."""

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        # torch.sign would hide a NaN as 0.
        return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()

    inverse_tensor = transform_tensor

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        bounds = bounds_of(spec) or (
            torch.tensor(-1 if spec.dtype.is_signed else 0),
            torch.tensor(1),
        )
        return Bounded(bounds[0].sign(), bounds[1].sign(), spec.shape, spec.device, spec.dtype)

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        signs = self.transform_spec(spec)
        if not all(allows(spec, side) for side in bounds_of(signs) or ()):
            raise ValueError(f"The signs of the actions in {spec} lie outside of it.")
        return signs

    def _array_map(self, spec: TensorSpec) -> ArrayFunction | None:
        return None if spec.dtype == torch.bool else lambda x: np.asarray(np.sign(x))


class UnaryTransform(TensorTransform):
    """Applies ``fn`` to entries, and ``inv_fn`` to the actions in ``in_keys_inv``.

    >>> from tensordict import TensorDict
    >>> UnaryTransform(["x"], ["y"], fn=torch.sqrt)(TensorDict(x=torch.tensor([4.0])))["y"]
    tensor([2.])
    """

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        fn: Callable[[torch.Tensor], torch.Tensor],
        inv_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if not callable(fn) or not (inv_fn is None or callable(inv_fn)):
            raise TypeError(f"fn and inv_fn must be callable, but got {fn!r} and {inv_fn!r}.")
        self.fn, self.inv_fn = fn, inv_fn

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.inv_fn is not None and not self.in_keys_inv:
            raise ValueError("inv_fn has no effect without in_keys_inv, such as ['action'].")

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        return self.fn(x)

    def inverse_tensor(self, x: torch.Tensor) -> torch.Tensor:
        assert self.inv_fn is not None
        return self.inv_fn(x)

    def _has_inverse(self) -> bool:
        return self.inv_fn is not None

    def _calls_users_code(self) -> bool:
        return True


class ModuleTransform(Transform):
    """Runs a frozen network, such as an encoder, in eval mode and without gradients.

    The module always gets exactly one batch dimension.

    Args:
        module: A ``tensordict.nn`` module, which names its own keys; or an ``nn.Module`` that
            takes ``in_keys`` as arguments and returns a tensor for each of ``out_keys``.
    """

    def __init__(
        self, module: nn.Module, in_keys: KeyList = None, out_keys: KeyList = None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, but got {module!r}.")
        if isinstance(module, TensorDictModuleBase):
            if in_keys is not None or out_keys is not None:
                raise TypeError("A tensordict module names its own keys; leave them out here.")
            in_keys, out_keys = as_keys(module.in_keys), as_keys(module.out_keys)
        super().__init__(in_keys, out_keys)
        self.module = module

    def train(self, mode: bool = True) -> ModuleTransform:
        return self

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        if self._declared.in_keys is not None:
            return self._declared
        return self._declared._replace(in_keys=(one_observation(specs, bool, "observation"),))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        def trial(_: tuple[int, ...], generator: torch.Generator) -> list[torch.Tensor]:
            return self._run([specs[key].rand(2, generator=generator) for key in self.in_keys])

        for key, value in zip(self.out_keys, probe(trial)):
            specs = specs.with_entry(key, Unbounded(value.shape[1:], value.device, value.dtype))
        return specs

    def render(self, frame: Frame, state: State) -> Frame:
        assert self.input_specs is not None
        shapes = {key: self.input_specs[key].shape for key in self.in_keys}
        first = frame[self.in_keys[0]]
        batch = first.shape[: first.ndim - len(shapes[self.in_keys[0]])]
        outputs = self._run([frame[key].reshape(-1, *shapes[key]) for key in self.in_keys])
        return frame | {k: y.reshape(batch + y.shape[1:]) for k, y in zip(self.out_keys, outputs)}

    def _tensor_kernel(self) -> None:
        return None

    def _run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        # A learner may share the module, and need it in training mode between calls.
        with evaluating([self.module]):
            return self._outputs([x.clone() for x in inputs])  # A layer may work in place.

    def _outputs(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if isinstance(self.module, TensorDictModuleBase):
            data = self.module(nest(dict(zip(self.in_keys, inputs)), inputs[0].shape[:1]))
            return [data[key] for key in self.out_keys]
        result = self.module(*inputs)
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(outputs) != len(self.out_keys) or not all(map(torch.is_tensor, outputs)):
            raise ValueError(f"The module must return one tensor for each of {self.out_keys}.")
        return outputs


class FiniteTensorDictCheck(Transform):
    """Raises a ``ValueError`` that names the key and the row if a frame holds NaN or infinity."""

    def __init__(self) -> None:
        super().__init__(None, ())

    def render(self, frame: Frame, state: State) -> Frame:
        assert self.input_specs is not None
        checks, advice = deferred_checks(), "Found by FiniteTensorDictCheck."
        for key, spec in self.input_specs.items():
            if not (spec.dtype.is_floating_point or spec.dtype.is_complex):
                continue
            if checks is not None:
                checks.require(frame[key].isfinite(), Fault(NonFiniteError, advice, key))
            elif can_read(as_tensor(frame[key])):
                row = first_non_finite_row(frame[key], spec.ndim)
                if row is not None:
                    raise NonFiniteError(key, row, advice)
        return frame

    def _kernel(self) -> Hooks:
        assert self.input_specs is not None
        keys = [key for key, spec in self.input_specs.items() if spec.dtype.is_floating_point]

        def render(frame: Frame, state: State) -> Frame:
            for key in keys:
                if not all_true(np.isfinite(frame[key])):
                    self.render(frame, state)
            return frame

        return Hooks(render=render)


def check_clip(clip: float | None) -> None:
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be above 0, or None, but got {clip}.")


def check_continuous(spec: TensorSpec) -> None:
    if not (isinstance(spec, (Bounded, Unbounded)) and spec.dtype.is_floating_point):
        raise ValueError(f"It needs a continuous action, but got {spec}.")


def check_broadcast(name: str, value: torch.Tensor, spec: TensorSpec) -> None:
    pairs = zip(reversed(value.shape), reversed(spec.shape))
    if value.ndim > spec.ndim or any(length not in (1, full) for length, full in pairs):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast to the entry's "
            f"shape {tuple(spec.shape)}."
        )


def rounding_clamp(
    x_bounds: tuple[Any, Any], out_bounds: tuple[Any, Any], device: torch.device
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Return ``clamp(x, out)``, which keeps ``out`` in its bounds where ``x`` is in its own."""
    x_low, x_high = (side.to(device) for side in x_bounds)
    low, high = (side.to(device, torch.float64) for side in out_bounds)
    return lambda x, out: torch.where(
        (x_low <= x) & (x <= x_high), out.maximum(low).minimum(high), out
    )


def as_float64(setting: Any) -> torch.Tensor:
    """Return a setting's numbers as a tensor with memory of its own."""
    return torch.as_tensor(plain(setting), dtype=torch.float64).detach().clone()


def _float64(value: Any, default: float | None = None) -> torch.Tensor:
    return as_float64(default if value is None else value)
