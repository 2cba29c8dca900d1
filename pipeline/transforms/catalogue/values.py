"""Transforms that apply a fixed function to values, or check them."""

from __future__ import annotations

import functools
import math
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from pipeline.arguments import as_count, check_bool
from pipeline.arrays import Constant, between, cast, check_finite, library_of
from pipeline.arrays.values import CPU, Array, torch_dtype_of
from pipeline.engine.modes import evaluating
from pipeline.engine.node import State, author_of, note_change
from pipeline.engine.ownership import holder_of
from pipeline.keys import Frame, Key, Keys, as_key, as_keys, nest
from pipeline.pickles import is_built_in
from pipeline.specs import Bounded, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.spec import allows, bounds_of, compact, within
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.default_keys import or_one_observation
from pipeline.transforms.guarded_values import plain, watched
from pipeline.transforms.probe import probe
from pipeline.transforms.tensor import Function, TensorTransform

Numbers = Any  # A number, nested lists of numbers, an array or a tensor.


class ObservationNorm(TensorTransform):
    """A fixed affine map: ``x * scale + loc``, or ``(x - loc) / scale`` if ``standard_normal``.

    The arithmetic is in float64. ``VecNorm.to_observation_norm()`` builds one from statistics.

    Args:
        loc, scale: If both are left out, call ``init_stats`` once it is in an env.
        in_keys: By default the one measurement, unless ``in_keys_inv`` is given.
        clip: Limit the result to ``[-clip, clip]``.
        dtype: Of the result. By default a float keeps its own, and an integer gives float32.

    >>> from tensordict import TensorDict
    >>> ObservationNorm(1.0, 2.0, standard_normal=True)(TensorDict(x=torch.tensor([5])))["x"]
    tensor([2.])
    """

    arrays = True
    settings_in_state_dict = ("standard_normal",)
    loc: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        loc: Numbers = None,
        scale: Numbers = None,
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
        self.check_settings()

    def __setattr__(self, name: str, value: Any) -> None:
        is_numbers = name in ("loc", "scale") and value is not None
        super().__setattr__(name, as_float64(value) if is_numbers else value)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name not in ("loc", "scale") or value is None or torch.compiler.is_compiling():
            return value
        _readers.add(self)
        return watched(
            typing.cast(torch.Tensor, value), functools.partial(_note_write, name, value)
        )

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> ObservationNorm:
        # As statistics do, loc and scale follow the device and stay float64.
        def moved(x: torch.Tensor) -> torch.Tensor:
            is_own = x is plain(self.loc) or x is plain(self.scale)
            result = fn(x)
            return x.to(result.device) if is_own and result.dtype != x.dtype else result

        return super()._apply(moved, recurse)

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
        keys = self.choose_keys(self.parent.specs).in_keys or () if key is None else [as_key(key)]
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

    def check_settings(self) -> None:
        super().check_settings()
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

    def _line(self, device: torch.device) -> tuple[Constant, Constant]:
        return Constant(plain(self.loc), device), Constant(plain(self.scale), device)

    def _affine(self, device: torch.device, dtype: torch.dtype) -> Function:
        loc, scale = self._line(device)

        def affine(x: Array) -> Array:
            x, offset, slope = cast(x, torch.float64), loc.like(x), scale.like(x)
            out = (x - offset) / slope if self.standard_normal else x * slope + offset
            return cast(out if self.clip is None else out.clip(-self.clip, self.clip), dtype)

        return affine

    def transform_tensor(self, x: Array) -> Array:
        device = x.device if isinstance(x, torch.Tensor) else CPU
        return self._affine(device, self._dtype(torch_dtype_of(x)))(x)

    def function_for(self, spec: TensorSpec) -> Function:
        if not is_built_in(author_of(type(self), "transform_tensor")):
            return self.transform_tensor
        return self._affine(spec.device, self._dtype(spec.dtype))

    def inverse_for(self, spec: TensorSpec) -> Function:
        loc, scale = self._line(spec.device)
        bounds = bounds_of(spec)
        inside = bounds and (bounds_of(self.transform_spec(spec)) or bounds)
        clamp = bounds and inside and rounding_clamp(inside, bounds, spec.device)

        def to_env(x: Array) -> Array:
            exact, offset, slope = cast(x, torch.float64), loc.like(x), scale.like(x)
            out = exact * slope + offset if self.standard_normal else (exact - offset) / slope
            return cast(out if clamp is None else clamp(x, out), spec.dtype)

        return to_env

    def encode_for(self, spec: TensorSpec) -> Function:
        return self._affine(spec.device, self._dtype(spec.dtype))

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        if self.loc is None:
            raise ValueError("It has no loc and scale. Give them, call init_stats, or use VecNorm.")
        for name in "loc", "scale":
            check_broadcast(name, getattr(self, name), spec)
        bounds, dtype = None if self.loc.is_meta else bounds_of(spec), self._dtype(spec.dtype)
        if bounds is None:
            return within_clip(self.clip, spec, dtype)
        low, high = map(self.transform_tensor, bounds)
        # An infinite bound times a scale of zero is NaN, where every value becomes loc.
        fixed = self.transform_tensor(torch.zeros_like(bounds[0]))
        low, high = (torch.where(side.isnan(), fixed, side) for side in (low, high))
        return within((low.minimum(high), low.maximum(high)), spec.shape, spec.device, dtype)

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        check_continuous(spec)
        return self.transform_spec(spec)


# Those that have read their buffers, and so may have worked out specs from them.
_readers: weakref.WeakSet[ObservationNorm] = weakref.WeakSet()


def _note_write(name: str, buffer: object) -> None:
    """A write is an edit of each shared copy too."""
    for norm in [each for each in list(_readers) if plain(getattr(each, name)) is buffer]:
        note_change(norm, name)


class Clipping(TensorTransform):
    """Clamps entries to the limits that ``_limits`` returns, either of which may be None."""

    arrays = True

    def _limits(self) -> tuple[Numbers, Numbers]:
        raise NotImplementedError

    def check_settings(self) -> None:
        super().check_settings()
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

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.dtype != torch.bool

    def function_for(self, spec: TensorSpec) -> Function:
        low, high = (Constant(compact(limit), spec.device) for limit in self._typed_limits(spec))
        return lambda x: between(x, low.like(x), high.like(x))

    inverse_for = encode_for = function_for

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        limits, bounds = self._typed_limits(spec), bounds_of(spec)
        for name, limit in zip(("The lower limit", "The upper limit"), limits):
            check_broadcast(name, limit, spec)
        low, high = limits if bounds is None else (between(side, *limits) for side in bounds)
        return Bounded(low, high, spec.shape, spec.device, spec.dtype)

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        clipped = self.transform_spec(spec)
        if not all(allows(spec, side) for side in bounds_of(clipped) or ()):
            raise ValueError(f"Actions clipped to {clipped} would lie outside of {spec}.")
        return clipped


class ClipTransform(Clipping):
    """Clamps entries, and any actions in ``in_keys_inv``, to ``[low, high]``.

    One of the limits may be left out. With no keys given, it takes the one measurement that is not
    bool.
    """

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        low: Numbers = None,
        high: Numbers = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.low, self.high = low, high
        self.check_settings()

    def _limits(self) -> tuple[Numbers, Numbers]:
        return self.low, self.high


class SignTransform(TensorTransform):
    """Replaces entries, and any actions in ``in_keys_inv``, by their sign: -1, 0 or 1.

    With no keys given, it takes the one measurement.
    """

    arrays = True

    def transform_tensor(self, x: Array) -> Array:
        library, dtype = library_of(x), torch_dtype_of(x)
        if not dtype.is_floating_point:
            return x if dtype == torch.bool else cast(library.sign(x), dtype)
        return library.where(library.isnan(x), x, library.sign(x))  # torch.sign gives 0 for NaN.

    inverse_tensor = transform_tensor

    def encode_for(self, spec: TensorSpec) -> Function:
        return self.transform_tensor

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        bounds = bounds_of(spec) or (
            torch.tensor(-1 if spec.dtype.is_signed else 0),
            torch.tensor(1),
        )
        return Bounded(bounds[0].sign(), bounds[1].sign(), spec.shape, spec.device, spec.dtype)

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        signs = self.transform_spec(spec)
        if not all(allows(spec, side) for side in bounds_of(signs) or ()):
            raise ValueError(f"The signs of the actions in {spec} lie outside of it.")
        return signs


class UnaryTransform(TensorTransform):
    """Applies ``fn`` to entries, and ``inv_fn`` to the actions in ``in_keys_inv``.

    With no keys given, it takes the one measurement. The results have no bounds, and with
    ``inv_fn`` neither has the policy's action.

    Args:
        arrays: Give the functions NumPy arrays on the host, which is several times faster. On a
            device, under ``compile()`` and in export they still get tensors.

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
        fn: Function,
        inv_fn: Function | None = None,
        arrays: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if not callable(fn) or not (inv_fn is None or callable(inv_fn)):
            raise TypeError(f"fn and inv_fn must be callable, but got {fn!r} and {inv_fn!r}.")
        check_bool("arrays", arrays)
        self.fn, self.inv_fn = fn, inv_fn
        if arrays:  # A checkpoint knows it by the settings that it has of its own.
            self.arrays = arrays

    def check_settings(self) -> None:
        super().check_settings()
        if self.inv_fn is not None and not self.in_keys_inv:
            raise ValueError("inv_fn has no effect without in_keys_inv, such as ['action'].")
        if (
            self.inv_fn is None
            and self.in_keys_inv
            and type(self).inverse_tensor is UnaryTransform.inverse_tensor
        ):
            raise TypeError("It has in_keys_inv, but no inverse function.")

    def transform_tensor(self, x: Array) -> Array:
        return self.fn(x)

    def inverse_tensor(self, x: Array) -> Array:
        assert self.inv_fn is not None
        return self.inv_fn(x)


class ModuleTransform(Transform):
    """Runs a frozen network, such as an encoder, in eval mode and without gradients.

    The module always gets exactly one batch dimension.

    Args:
        module: A ``tensordict.nn`` module, which names its own keys; or an ``nn.Module`` that
            takes ``in_keys`` as arguments and returns a tensor for each of ``out_keys``.
        in_keys: For an ``nn.Module``, by default the one measurement.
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

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        return or_one_observation(self.declared_keys, specs)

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

    arrays = True
    bound_constants: dict[Key, int]

    def __init__(self) -> None:
        super().__init__(None, ())

    def make_constants(self, specs: FrameSpecs) -> dict[Key, int]:
        return {
            k: s.ndim for k, s in specs.items() if s.dtype.is_floating_point or s.dtype.is_complex
        }

    def render(self, frame: Frame, state: State) -> Frame:
        for key, dims in self.bound_constants.items():
            check_finite(key, frame[key], dims, "Found by FiniteTensorDictCheck.")
        return frame


def check_clip(clip: float | None) -> None:
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be above 0, or None, but got {clip}.")


def within_clip(clip: float | None, like: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """Return the spec of values that nothing bounds but ``[-clip, clip]``."""
    if clip is None:
        return Unbounded(like.shape, like.device, dtype)
    return Bounded(-clip, clip, like.shape, like.device, dtype)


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
    x_bounds: Sequence[torch.Tensor], out_bounds: Sequence[torch.Tensor], device: torch.device
) -> Callable[[Array, Array], Array]:
    """Return ``clamp(x, out)``, which keeps ``out`` in its bounds where ``x`` is in its own."""
    x_low, x_high = (Constant(side, device) for side in x_bounds)
    low, high = (Constant(side.double(), device) for side in out_bounds)

    def clamp(x: Array, out: Array) -> Array:
        is_inside = (x_low.like(x) <= x) & (x <= x_high.like(x))
        return library_of(x).where(is_inside, between(out, low.like(x), high.like(x)), out)

    return clamp


def as_float64(setting: Numbers) -> torch.Tensor:
    """Return a setting's numbers as a tensor with memory of its own."""
    return torch.as_tensor(plain(setting), dtype=torch.float64).detach().clone()


def _float64(value: Numbers, default: float) -> torch.Tensor:
    return as_float64(default if value is None else value)
