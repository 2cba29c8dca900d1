"""The spec of one tensor, and its two numeric kinds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, SupportsIndex, TypeVar

import numpy as np
import torch

from pipeline.arrays.values import CPU, NUMPY_DTYPES, Array, as_array, as_tensor, copy, upload
from pipeline.files import check_version
from pipeline.keys import Key
from pipeline.pickles import Reduced, reduced

Shape = int | Sequence[int]
Device = torch.device | str | int | None
S = TypeVar("S", bound="TensorSpec")

_VERSION = 1  # Of pickles.


def as_size(shape: Shape | None) -> torch.Size:
    if type(shape) is torch.Size:
        return shape
    if shape is None:
        return torch.Size()
    size = torch.Size(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    if any(length < 0 for length in size):
        raise ValueError(f"A shape has no negative lengths, but got {tuple(size)}.")
    return size


def as_device(device: Device) -> torch.device:
    """Return the device as its tensors report it, so that "cuda" equals "cuda:0"."""
    if device is None or device is CPU:
        return CPU
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        known = torch.empty(0, device=device).device  # Unless it is no device at all.
        raise DeviceError(
            f"The device {known} has no float64, which statistics, sums and scalings need to stay "
            "right. Keep envs, chains and recorded data on the CPU. Networks can still run there, "
            f"as with TrainConfig(device={known.type!r})."
        ) from None
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"The device {device!r} cannot be used: {reason:.200}") from None


class DeviceError(ValueError, RuntimeError):
    """A device is misspelt, is not on this machine, or cannot hold an env."""


class Immutable:
    """A pickle of it has its attributes and, unless it is from before 0.3.0, a version."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(type(self), "pipeline.specs", self.__getstate__() | {"version": _VERSION})

    def __getstate__(self) -> dict[str, object]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        check_version("The pickled spec", vars(self).pop("version", _VERSION), _VERSION)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Specs are immutable. Build a new one instead of setting {name!r}.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Specs are immutable, so {name!r} cannot be deleted.")


class TensorSpec(Immutable):
    """The shape, dtype, device and possible values of one tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    # Two notes on an action, which play no part in equality. See ``masked`` and ``clipped_to``.
    _mask_key: Key | None = None
    _clipped_to: TensorSpec | None = None

    def __init__(self, shape: Shape | None, device: Device, dtype: torch.dtype, **more: Any):
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, but got {dtype!r}.")
        vars(self).update(shape=as_size(shape), dtype=dtype, device=as_device(device), **more)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def zero(self, shape: Shape = ()) -> torch.Tensor:
        """Return zeros of shape ``[*shape, *self.shape]``."""
        return torch.zeros(as_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> torch.Tensor:
        """Return a random member of shape ``[*shape, *self.shape]``, from a CPU generator."""
        return upload(
            self._rand(as_size(shape) + self.shape, generator).to(self.dtype), self.device
        )

    def is_in(self, value: torch.Tensor) -> bool:
        """Whether ``value`` has this dtype, ends in this shape, and holds only allowed values."""
        return (
            isinstance(value, torch.Tensor)
            and value.dtype == self.dtype
            and value.shape[max(value.ndim - self.ndim, 0) :] == self.shape
            and (value.is_meta or self._allows(value.detach().cpu()))
        )

    def expand(self: S, *shape: Any) -> S:
        """Return this spec with leading dimensions added; ``shape`` is the whole new shape."""
        size = as_size(shape[0] if len(shape) == 1 else shape)
        if len(size) < self.ndim or size[len(size) - self.ndim :] != self.shape:
            raise ValueError(f"Shape {tuple(size)} does not end in {tuple(self.shape)}.")
        return self._replace(shape=size)

    def to(self: S, device: Device) -> S:
        """Return this spec on another device."""
        return self._replace(device=as_device(device))

    def clone(self: S) -> S:
        """Return this spec. As it is immutable, it is as good as a copy."""
        return self

    def project(self, value: torch.Tensor) -> torch.Tensor:
        """Return the nearest values within the bounds."""
        for side, nearest in zip(self._bounds() or (), (torch.maximum, torch.minimum)):
            value = nearest(value, side.to(value.device))
        return value

    @property
    def space(self: S) -> S:
        """This spec, for code that reads ``spec.space.low`` or ``spec.space.n`` as in TorchRL."""
        return self

    def _replace(self: S, **fields: Any) -> S:
        spec = object.__new__(type(self))
        vars(spec).update(vars(self), **fields)
        vars(spec).pop("_extremes", None)
        return spec

    def _unbatched(self: S, dims: int) -> S:
        return self._replace(shape=self.shape[dims:])

    def _bounds(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return None

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        raise NotImplementedError

    def _allows(self, value: torch.Tensor) -> bool:
        bounds = self._bounds()
        if bounds is None:
            return not value.isnan().any()
        low, high, value = map(_comparable, (*bounds, value))
        return bool(((low <= value) & (value <= high)).all())

    def _details(self) -> str:
        return ""

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, TensorSpec) or type(other) is not type(self):
            return False
        if (self.shape, self.dtype, self.device) != (other.shape, other.dtype, other.device):
            return False
        return all(map(torch.equal, self._bounds() or (), other._bounds() or ()))

    def __hash__(self) -> int:
        return hash((type(self), self.shape, self.dtype, self.device))

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        device = "" if self.device == CPU else f", device={self.device}"
        name = type(self).__name__
        return f"{name}({self._details()}shape={tuple(self.shape)}, dtype={dtype}{device})"


class Unbounded(TensorSpec):
    """Any value of the dtype, other than NaN.

    >>> Unbounded((2, 3))
    Unbounded(shape=(2, 3), dtype=float32)
    """

    def __init__(
        self, shape: Shape = (1,), device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(shape, device, dtype or torch.float32)

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        if self.dtype.is_floating_point:
            return torch.randn(size, generator=generator)
        return torch.randint(2 if self.dtype == torch.bool else 128, size, generator=generator)


class Bounded(TensorSpec):
    """Values from ``low`` to ``high``, both included. Bounds broadcast and may be infinite.

    >>> spec = Bounded(-1, 1, (2,))
    >>> spec
    Bounded(low=-1, high=1, shape=(2,), dtype=float32)
    >>> spec.is_in(torch.tensor([0.5, 2.0]))
    False
    """

    _low: torch.Tensor
    _high: torch.Tensor

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = dtype or torch.float32
        low, high = _as_bound(low, dtype, torch.ceil), _as_bound(high, dtype, torch.floor)
        try:
            size = np.broadcast_shapes(low.shape, high.shape) if shape is None else as_size(shape)
            low.expand(size), high.expand(size)
        except (RuntimeError, ValueError):
            raise ValueError(
                f"Bounds of shapes {tuple(low.shape)} and {tuple(high.shape)} do not broadcast "
                f"to shape {shape}."
            ) from None
        if not (_comparable(low) <= _comparable(high)).all():
            raise ValueError(f"low must not exceed high, but got low={low} and high={high}.")
        super().__init__(size, device, dtype, _low=low, _high=high)

    @property
    def low(self) -> torch.Tensor:
        """The least value of each element."""
        return self._bounds()[0].contiguous().to(self.device, copy=True)

    @property
    def high(self) -> torch.Tensor:
        """The greatest value of each element."""
        return self._bounds()[1].contiguous().to(self.device, copy=True)

    def _bounds(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._low.expand(self.shape), self._high.expand(self.shape)

    def _unbatched(self, dims: int) -> Bounded:
        if not dims:
            return self
        low, high = (_comparable(bound).flatten(0, dims - 1) for bound in self._bounds())
        return Bounded(low.amin(0), high.amax(0), self.shape[dims:], self.device, self.dtype)

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        low, high = self._low.double(), self._high.double()
        uniform = torch.rand(size, dtype=torch.float64, generator=generator)
        if not self.dtype.is_floating_point:
            # Beyond 2**53 a float64 no longer tells neighbouring integers apart.
            low, high = (side.clamp(-(2.0**52), 2.0**52) for side in (low, high))
            sample = torch.minimum((low + uniform * (high - low + 1)).floor(), high)
            if self.dtype == torch.int64:
                return sample.long().clamp(self._low, self._high)
            return sample
        sample = low * (1 - uniform) + high * uniform
        if not sample.isfinite().all():
            normal = torch.randn(size, dtype=torch.float64, generator=generator)
            open_ended = torch.where(high.isfinite(), high - normal.abs(), normal)
            open_ended = torch.where(low.isfinite(), low + normal.abs(), open_ended)
            sample = torch.where(sample.isfinite(), sample, open_ended)
        return sample.clamp(low, high)

    def __getstate__(self) -> dict[str, Any]:
        # Torch cannot unpickle tensors of the wide unsigned dtypes.
        return vars(self) | {"_low": as_array(self._low), "_high": as_array(self._high)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        low, high = (as_tensor(copy(state[name])) for name in ("_low", "_high"))
        super().__setstate__(state | {"_low": low, "_high": high})

    def _details(self) -> str:
        return f"low={brief(self._low)}, high={brief(self._high)}, "


def _as_bound(
    value: Any, dtype: torch.dtype, inward: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Return a bound as a new CPU tensor. For integers, it is the nearest one that it allows."""
    if (
        dtype.is_floating_point
        or dtype == torch.bool
        or not torch.as_tensor(value).is_floating_point()
    ):
        return torch.as_tensor(value, dtype=dtype).detach().to(CPU, copy=True)
    whole = inward(torch.as_tensor(value, dtype=torch.float64).detach().cpu())
    info = torch.iinfo(dtype)
    if whole.isnan().any():
        raise ValueError(f"A bound must not be NaN, but got {value}.")
    # As a float, the greatest 64-bit integer rounds up to one that the dtype cannot hold.
    above = whole >= float(info.max)
    inside = whole.clamp(min=float(info.min)).masked_fill(above, 0).to(dtype)
    return torch.where(above, torch.tensor(info.max, dtype=dtype), inside)


# What the rest of the library asks of a spec. As methods, these would be public API.


def bounds_of(spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the least and the greatest values on the CPU, in the spec's shape and dtype."""
    return spec._bounds()


def extremes_of(spec: TensorSpec) -> tuple[float, float] | None:
    """Return the least and the greatest value of any element, worked out once."""
    if "_extremes" not in vars(spec):
        bounds = spec._bounds()
        extremes = bounds and (float(bounds[0].double().min()), float(bounds[1].double().max()))
        vars(spec)["_extremes"] = extremes
    return vars(spec)["_extremes"]


def allows(spec: TensorSpec, value: torch.Tensor) -> bool:
    """Whether a CPU tensor holds only allowed values, whatever its shape and dtype."""
    return spec._allows(value)


def fits_numpy(spec: TensorSpec) -> bool:
    return spec.device == CPU and spec.dtype in NUMPY_DTYPES


def host_zeros(spec: TensorSpec, batch: tuple[int, ...]) -> Array:
    """Return zeros as a value of a host frame."""
    if fits_numpy(spec):
        return np.zeros((*batch, *spec.shape), NUMPY_DTYPES[spec.dtype])
    return spec.zero(batch)


def changed(spec: S, **fields: Any) -> S:
    """Return ``spec`` with another shape or dtype, which the caller knows to suit its values."""
    return spec._replace(**fields)


def unbatched(spec: S, dims: int) -> S:
    """Return the spec that covers each entry of the first ``dims`` dimensions."""
    return spec._unbatched(dims)


def masked(spec: S, mask_key: Key) -> S:
    """Return an action's spec, with the note that the observation ``mask_key`` restricts it."""
    return spec._replace(_mask_key=mask_key)


def mask_key_of(spec: TensorSpec) -> Key | None:
    return spec._mask_key


def clipped_to(spec: S, limits: TensorSpec | None) -> S:
    """Return an action's spec, with the note that a chain clips it to the bounds of ``limits``."""
    return spec._replace(_clipped_to=limits)


def effective(spec: TensorSpec) -> TensorSpec:
    """Return the spec of those actions that reach the env unclipped."""
    return spec._clipped_to or spec


def reshaped(spec: S, shape: Sequence[int]) -> S:
    """Return a spec whose elements are all alike in another shape, without an action's notes."""
    return spec._replace(shape=torch.Size(shape), _mask_key=None, _clipped_to=None)


def within(
    bounds: Sequence[torch.Tensor] | None, shape: Shape, device: torch.device, dtype: torch.dtype
) -> TensorSpec:
    """Return the spec with these bounds, which the caller has worked out and will not change."""
    if bounds is None:
        return Unbounded(shape, device, dtype)
    spec = object.__new__(Bounded)
    TensorSpec.__init__(spec, shape, None, dtype, _low=bounds[0], _high=bounds[1])
    vars(spec)["device"] = device
    return spec


def including(spec: TensorSpec, value: float) -> TensorSpec:
    """Return ``spec``, with its bounds widened if they leave ``value`` out."""
    bounds = spec._bounds()
    if bounds is None:
        return spec
    low, high = (_comparable(compact(side)) for side in bounds)
    if type(spec) is Bounded:
        held = _comparable(torch.full((), value, dtype=spec.dtype))
        is_inside = bool((low <= held).all() and (held <= high).all())
    else:
        is_inside = spec._allows(torch.full(spec.shape, value, dtype=spec.dtype))
    if is_inside:
        return spec
    return Bounded(low.clamp(max=value), high.clamp(min=value), spec.shape, spec.device, spec.dtype)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view in which each dimension that was only expanded has length 1."""
    if all(tensor.stride()):
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def brief(values: torch.Tensor) -> str:
    flat = _comparable(values).flatten()
    if len(flat) and (flat == flat[0]).all():
        return f"{flat[0].item():.4g}"
    shown = [f"{value:.4g}" for value in flat[:6].tolist()]
    return f"[{', '.join(shown)}{', ...' if len(flat) > 6 else ''}]"


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Torch does not order bools or the wide unsigned integers."""
    if tensor.dtype == torch.uint64:
        return tensor.double()
    return tensor.long() if tensor.dtype in (torch.bool, torch.uint16, torch.uint32) else tensor
