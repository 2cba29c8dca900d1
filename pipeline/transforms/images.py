"""Transforms for images. After ``ToTensorImage`` an image has shape ``[C, H, W]``."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import NUMPY_DTYPES
from pipeline.jit import compiled
from pipeline.specs import Bounded, TensorSpec, Unbounded
from pipeline.specs.spec import bounds_of, extremes_of, within
from pipeline.transforms import image_kernels
from pipeline.transforms.base import KeyList
from pipeline.transforms.image_kernels import BLUE, GREEN, PIXEL_STEPS, RED, WEIGHT_STEPS
from pipeline.transforms.tensor import ArrayFunction, TensorFunction, TensorTransform, rearranged

_KERNEL_DTYPES = (torch.uint8, torch.float32)


class ToTensorImage(TensorTransform):
    """Turns ``[H, W, C]`` into ``[C, H, W]``, and integers from 0 to 255 into floats up to 1.

    Args:
        from_int: Whether to divide by 255; by default if an integer becomes a float.
        unsqueeze: Add a dimension in front, giving ``[1, C, H, W]``.
        dtype: Of the result; float32 by default. ``torch.uint8`` only moves the channels.
    """

    _takes = "image of shape [H, W, C] with up to four channels"

    def __init__(
        self,
        from_int: bool | None = None,
        unsqueeze: bool = False,
        dtype: torch.dtype | None = None,
        *,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.from_int, self.unsqueeze, self.dtype = from_int, unsqueeze, dtype or torch.float32
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.from_int and not self.dtype.is_floating_point:
            raise ValueError(f"from_int=True gives fractions, which {self.dtype} cannot hold.")

    def _fits(self, spec: TensorSpec) -> bool:
        return spec.ndim >= 3 and spec.shape[-1] <= 4

    def _divides(self, dtype: torch.dtype) -> bool:
        default = self.dtype.is_floating_point and not dtype.is_floating_point
        return default if self.from_int is None else self.from_int

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        image = x.movedim(-1, -3).to(self.dtype)
        image = image / 255 if self._divides(x.dtype) else image
        return image.unsqueeze(-4) if self.unsqueeze else image

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        if not self.dtype.is_floating_point and self.dtype != spec.dtype:
            raise ValueError(f"It cannot turn {spec.dtype} into {self.dtype} without loss.")
        bounds = bounds_of(spec)
        shape = self.transform_tensor(
            torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        ).shape
        sides = bounds and [self.transform_tensor(side) for side in bounds]
        return within(sides, shape, spec.device, self.dtype)

    def _array_map(self, spec: TensorSpec) -> ArrayFunction | None:
        if spec.dtype != torch.uint8 or self.dtype not in _KERNEL_DTYPES:
            return None
        height, width, channels = spec.shape[-3:]
        shape = (1,) * self.unsqueeze + (channels, height, width)
        dtype, kernel = NUMPY_DTYPES[self.dtype], compiled(image_kernels.channels_first)
        divisor = np.float32(255 if self._divides(spec.dtype) else 1)

        def channels_first(x: np.ndarray) -> np.ndarray:
            out = np.empty(x.shape[:-3] + shape, dtype)
            kernel(x.ravel(), out.ravel(), height * width, channels, divisor)
            return out

        return channels_first


class GrayScale(TensorTransform):
    """Turns ``[3, H, W]`` into ``[1, H, W]`` with the ITU-R 601 weights, keeping the dtype."""

    _takes = "image of shape [3, H, W], as ToTensorImage gives"

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None) -> None:
        super().__init__(in_keys, out_keys)

    def _fits(self, spec: TensorSpec) -> bool:
        return spec.ndim >= 3 and spec.shape[-3] == 3

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        red, green, blue = (x if x.dtype == torch.float64 else x.float()).split(1, -3)
        return (RED * red + GREEN * green + BLUE * blue).to(x.dtype)

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        # The weights sum to just under 1, which draws values toward zero.
        ends = extremes_of(spec)
        shape = (*spec.shape[:-3], 1, *spec.shape[-2:])
        return _image_spec(ends and (min(ends[0], 0), max(ends[1], 0)), shape, spec)

    def _array_map(self, spec: TensorSpec) -> ArrayFunction | None:
        if spec.dtype not in _KERNEL_DTYPES:
            return None
        height, width = spec.shape[-2:]
        kernel = compiled(image_kernels.gray)

        def gray(x: np.ndarray) -> np.ndarray:
            out = np.empty((*x.shape[:-3], 1, height, width), x.dtype)
            kernel(x.ravel(), out.ravel(), height * width)
            return out

        return gray


class _Sized(TensorTransform):
    """Gives images ``w`` rows and ``h`` columns, which is the order that TorchRL has."""

    _takes = "image of shape [..., H, W] (ToTensorImage moves channels to the front)"

    def __init__(self, w: int, h: int | None, in_keys: KeyList, out_keys: KeyList) -> None:
        super().__init__(in_keys, out_keys)
        if isinstance(w, (tuple, list)) and h is None:
            w, h = w
        self.w, self.h = w, w if h is None else h

    def _check_settings(self) -> None:
        super()._check_settings()
        as_count("w", self.w, limit=limits.IMAGE_SIDE)
        as_count("h", self.h, limit=limits.IMAGE_SIDE)

    def _fits(self, spec: TensorSpec) -> bool:
        # Three or four columns under many rows are the channels of an [H, W, C] image.
        channels_last = spec.ndim >= 3 and spec.shape[-1] in (1, 3, 4) and spec.shape[-3] > 16
        return spec.ndim >= 2 and not channels_last


class Resize(_Sized):
    """Resamples ``[..., H, W]`` to ``[..., w, h]``, with antialiasing, keeping the dtype.

    Args:
        interpolation: ``"bilinear"``, ``"bicubic"``, ``"nearest"`` or ``"area"``. Results are
            clamped to the bounds of the input, and integers are rounded.
    """

    def __init__(
        self,
        w: int,
        h: int | None = None,
        interpolation: str = "bilinear",
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(w, h, in_keys, out_keys)
        self.interpolation = interpolation
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        modes = ("bilinear", "bicubic", "nearest", "area")
        if self.interpolation not in modes:
            raise ValueError(
                f"interpolation must be one of {modes}, but got {self.interpolation!r}."
            )

    def _weights(self, spec: TensorSpec) -> list[np.ndarray]:
        sizes = zip(spec.shape[-2:], (self.w, self.h))
        exact = spec.dtype == torch.uint8
        return [_resampling(old, new, self.interpolation, exact) for old, new in sizes]

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        return _image_spec(extremes_of(spec), (*spec.shape[:-2], self.w, self.h), spec)

    def _map(self, x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        return self._tensor_map(spec, x.device)(x)

    def _tensor_map(self, spec: TensorSpec, device: torch.device) -> TensorFunction:
        dtype = torch.float64 if spec.dtype == torch.float64 else torch.float32
        rows, columns = (torch.tensor(w, dtype=dtype, device=device) for w in self._weights(spec))
        low, high = torch.tensor(_limits(spec), dtype=dtype, device=device)

        def resize(x: torch.Tensor) -> torch.Tensor:
            image = rows @ x.to(dtype)
            if x.dtype == torch.uint8:
                image = (image * PIXEL_STEPS).round() / PIXEL_STEPS
            image = (image @ columns.T).maximum(low).minimum(high)
            return (image if x.is_floating_point() else image.round()).to(x.dtype)

        return resize

    def _array_map(self, spec: TensorSpec) -> ArrayFunction | None:
        if spec.dtype not in _KERNEL_DTYPES:
            return None
        rows, columns = (_banded(weights) for weights in self._weights(spec))
        size, shape = spec.shape[-2:], (self.w, self.h)
        low, high = map(np.float32, _limits(spec))
        rounds, kernel = spec.dtype == torch.uint8, compiled(image_kernels.resample)

        def resize(x: np.ndarray) -> np.ndarray:
            out = np.empty(x.shape[:-2] + shape, x.dtype)
            planes = np.ascontiguousarray(x).reshape(-1, *size)
            kernel(planes, out.reshape(-1, *shape), *rows, *columns, low, high, rounds)
            return out

        return resize


class _Cropping(_Sized):
    def _corner(self, height: int, width: int) -> tuple[int, int]:
        raise NotImplementedError

    def transform_tensor(self, x: Any) -> Any:
        top, left = self._corner(*x.shape[-2:])
        return x[..., top : top + self.w, left : left + self.h]

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        height, width = spec.shape[-2:]
        top, left = self._corner(height, width)
        if min(top, left) < 0 or top + self.w > height or left + self.h > width:
            raise ValueError(
                f"{self.w} rows and {self.h} columns from ({top}, {left}) reach outside an image "
                f"of {height} rows and {width} columns."
            )
        return rearranged(spec, self.transform_tensor)

    def _array_map(self, spec: TensorSpec) -> ArrayFunction:
        return lambda x: np.ascontiguousarray(self.transform_tensor(x))


class Crop(_Cropping):
    """Cuts ``w`` rows and ``h`` columns out of ``[..., H, W]``, starting at ``(top, left)``."""

    def __init__(
        self,
        w: int,
        h: int | None = None,
        top: int = 0,
        left: int = 0,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(w, h, in_keys, out_keys)
        self.top, self.left = top, left
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        as_count("top", self.top, 0)
        as_count("left", self.left, 0)

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        return self.top, self.left


class CenterCrop(_Cropping):
    """Cuts ``w`` rows and ``h`` columns out of the middle of ``[..., H, W]``."""

    def __init__(
        self, w: int, h: int | None = None, in_keys: KeyList = None, out_keys: KeyList = None
    ) -> None:
        super().__init__(w, h, in_keys, out_keys)
        self._check_settings()

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        return round((height - self.w) / 2), round((width - self.h) / 2)


def _limits(spec: TensorSpec) -> tuple[float, float]:
    if spec.dtype.is_floating_point or spec.dtype == torch.bool:
        return extremes_of(spec) or (-np.inf, np.inf)
    return extremes_of(spec) or (torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max)


def _image_spec(ends: tuple[float, float] | None, shape: Any, like: TensorSpec) -> TensorSpec:
    if ends is None:
        return Unbounded(shape, like.device, like.dtype)
    return Bounded(*ends, shape, like.device, like.dtype)


@functools.lru_cache(maxsize=64)
def _resampling(old: int, new: int, mode: str, exact: bool) -> np.ndarray:
    """Return the ``[new, old]`` matrix that resamples one dimension."""
    if exact:
        # Rounding the running sums, and not the weights, keeps each row's total at 1.
        sums = np.rint(_resampling(old, new, mode, False).cumsum(1) * WEIGHT_STEPS)
        return np.diff(sums, axis=1, prepend=0) / WEIGHT_STEPS
    if mode == "area":
        edges, pixels = np.linspace(0, old, new + 1)[:, None], np.arange(old)
        overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
        return np.maximum(overlap, 0) * (new / old)
    identity = torch.eye(old, dtype=torch.float64)[None, None]
    return F.interpolate(identity, (new, old), mode=mode, antialias=mode != "nearest")[0, 0].numpy()


def _banded(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where the non-zero band of each row starts, and the bands, padded to one width."""
    used = weights != 0
    first, last = used.argmax(1), weights.shape[1] - used[:, ::-1].argmax(1)
    width = (last - first).max()
    starts = np.minimum(first, weights.shape[1] - width)
    bands = np.take_along_axis(weights, starts[:, None] + np.arange(width), 1)
    return starts.astype(np.uint64), bands.astype(np.float32)
