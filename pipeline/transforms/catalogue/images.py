"""Transforms for images. After ``ToTensorImage`` an image has shape ``[C, H, W]``."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import Resampler, cast, channels_first, cropped, gray
from pipeline.arrays.images import WEIGHT_STEPS
from pipeline.arrays.values import Array, torch_dtype_of
from pipeline.engine.node import State
from pipeline.engine.ownership import note_edit
from pipeline.keys import Frame
from pipeline.specs import Bounded, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.spec import bounds_of, extremes_of, within
from pipeline.transforms.base import KeyList
from pipeline.transforms.catalogue.entries import rearranged
from pipeline.transforms.tensor import Function, TensorTransform


class ToTensorImage(TensorTransform):
    """Turns ``[H, W, C]`` into ``[C, H, W]``, and integers from 0 to 255 into floats up to 1.

    Args:
        from_int: Whether to divide by 255; by default if an integer becomes a float.
        unsqueeze: Add a dimension in front, giving ``[1, C, H, W]``.
        dtype: Of the result; float32 by default. ``torch.uint8`` only moves the channels.
        in_keys: By default, the one measurement of that shape with up to four channels.
    """

    arrays = True
    takes = "image of shape [H, W, C] with up to four channels"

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
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if self.from_int and not self.dtype.is_floating_point:
            raise ValueError(f"from_int=True gives fractions, which {self.dtype} cannot hold.")

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.ndim >= 3 and spec.shape[-1] <= 4

    def transform_tensor(self, x: Array) -> Array:
        is_integer = not torch_dtype_of(x).is_floating_point
        by_default = is_integer and self.dtype.is_floating_point
        divides = by_default if self.from_int is None else self.from_int
        image = channels_first(x, self.dtype, 255 if divides else 1)
        return image[..., None, :, :, :] if self.unsqueeze else image

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        if not self.dtype.is_floating_point and self.dtype != spec.dtype:
            raise ValueError(f"It cannot turn {spec.dtype} into {self.dtype} without loss.")
        bounds = bounds_of(spec)
        shape = self.transform_tensor(
            torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        ).shape
        sides = bounds and [self.transform_tensor(side) for side in bounds]
        return within(sides, shape, spec.device, self.dtype)


class GrayScale(TensorTransform):
    """Turns ``[3, H, W]`` into ``[1, H, W]`` with the ITU-R 601 weights, keeping the dtype.

    Those are 0.2989, 0.587 and 0.114, and integers are rounded toward zero. By default it takes
    the one measurement of that shape.
    """

    arrays = True
    takes = "image of shape [3, H, W], as ToTensorImage gives"

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None) -> None:
        super().__init__(in_keys, out_keys)

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.ndim >= 3 and spec.shape[-3] == 3

    def transform_tensor(self, x: Array) -> Array:
        return gray(x)

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        # The weights sum to just under 1, which draws values toward zero.
        ends = extremes_of(spec)
        shape = (*spec.shape[:-3], 1, *spec.shape[-2:])
        return _image_spec(ends and (min(ends[0], 0), max(ends[1], 0)), shape, spec)


class _OfPlanes(TensorTransform):
    takes = "image of shape [..., H, W] (ToTensorImage moves channels to the front)"

    def accepts(self, spec: TensorSpec) -> bool:
        # Three or four columns under many rows are the channels of an [H, W, C] image.
        channels_last = spec.ndim >= 3 and spec.shape[-1] in (1, 3, 4) and spec.shape[-3] > 16
        return spec.ndim >= 2 and not channels_last


class _Sized(_OfPlanes):
    """Gives images ``w`` rows and ``h`` columns, which is the order that TorchRL has."""

    def __init__(self, w: int, h: int | None, in_keys: KeyList, out_keys: KeyList) -> None:
        super().__init__(in_keys, out_keys)
        if isinstance(w, (tuple, list)) and h is None:
            w, h = w
        self.w, self.h = w, w if h is None else h

    def check_settings(self) -> None:
        super().check_settings()
        as_count("w", self.w, limit=limits.IMAGE_SIDE)
        as_count("h", self.h, limit=limits.IMAGE_SIDE)


class Resize(_Sized):
    """Resamples ``[..., H, W]`` to ``[..., w, h]``, with antialiasing, keeping the dtype.

    Args:
        w, h: The rows and the columns, in TorchRL's order. By default ``h`` is ``w``.
        in_keys: By default, the one measurement that is an image with its channels first.
        interpolation: ``"bilinear"``, ``"bicubic"``, ``"nearest"`` or ``"area"``. Results are
            clamped to the bounds of the input, and integers are rounded.
    """

    arrays = True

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
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        modes = ("bilinear", "bicubic", "nearest", "area")
        if self.interpolation not in modes:
            raise ValueError(
                f"interpolation must be one of {modes}, but got {self.interpolation!r}."
            )

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        return _image_spec(extremes_of(spec), (*spec.shape[:-2], self.w, self.h), spec)

    def function_for(self, spec: TensorSpec) -> Function:
        sizes, is_exact = zip(spec.shape[-2:], (self.w, self.h)), spec.dtype == torch.uint8
        rows, columns = (_resampling(old, new, self.interpolation, is_exact) for old, new in sizes)
        return Resampler(rows, columns, _limits(spec), spec.dtype, spec.device)


class _Cropping(_Sized):
    arrays = True

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        raise NotImplementedError

    def transform_tensor(self, x: Array) -> Array:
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


class Crop(_Cropping):
    """Cuts ``w`` rows and ``h`` columns out of ``[..., H, W]``, starting at ``(top, left)``.

    The dtype is kept, and ``h`` is ``w`` if it is left out. By default it takes the one measurement
    that is an image with its channels first.
    """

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
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        as_count("top", self.top, 0)
        as_count("left", self.left, 0)

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        return self.top, self.left


class CenterCrop(_Cropping):
    """Cuts ``w`` rows and ``h`` columns out of the middle of ``[..., H, W]``.

    The dtype is kept, and ``h`` is ``w`` if it is left out. By default it takes the one measurement
    that is an image with its channels first.
    """

    def __init__(
        self, w: int, h: int | None = None, in_keys: KeyList = None, out_keys: KeyList = None
    ) -> None:
        super().__init__(w, h, in_keys, out_keys)
        self.check_settings()

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        return round((height - self.w) / 2), round((width - self.h) / 2)


class RandomCrop(_OfPlanes):
    """Cuts a part out of ``[..., H, W]`` at a random place, and after ``eval()`` at the centre.

    Each frame of each env, and each sample of a buffer, gets a place of its own. That holds for
    all its channels and all of ``in_keys``, so it belongs after ``CatFrames``. Evaluation and a
    deployed policy take the centre. The dtype is kept.

    Args:
        size: The side of the part, or its rows and its columns.
        in_keys: By default, the one measurement that is an image with its channels first.

    >>> from tensordict import TensorDict
    >>> data = TensorDict(image=torch.arange(9).view(3, 3))
    >>> RandomCrop(1).eval()(data)["image"].tolist()
    [[4]]
    """

    arrays = moves_entries = True
    history = 0

    def __init__(
        self, size: int | tuple[int, int], in_keys: KeyList = None, out_keys: KeyList = None
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.size = size
        self.check_settings()

    def _sides(self) -> Sequence[int]:
        return self.size if isinstance(self.size, Sequence) else (self.size, self.size)

    def check_settings(self) -> None:
        super().check_settings()
        if len([as_count("size", side) for side in self._sides()]) != 2:
            raise ValueError(f"size must be one side or (rows, columns), but got {self.size!r}.")

    def train(self, mode: bool = True) -> RandomCrop:
        if mode != self.training:
            note_edit(self)
        return super().train(mode)

    def function_for(self, spec: TensorSpec) -> Function:
        return CenterCrop(*self._sides()).transform_tensor  # type: ignore[arg-type]

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        centre = CenterCrop(*self._sides()).transform_spec(spec)  # type: ignore[arg-type]
        return _image_spec(extremes_of(spec), centre.shape, spec)

    # In training, the state has how far down and how far right the part lies, from 0 up to 1.

    def count_draws(self, specs: FrameSpecs) -> int:
        return 2 if self.training else 0

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        return [*super().idle_hooks(specs), *([] if self.training else ["update"])]

    def update(self, frame: Frame, state: State, draws: Array = None) -> State:
        return None if draws is None else {"place": draws}

    def render(self, frame: Frame, state: State) -> Frame:
        if state is None:
            return super().render(frame, state)
        result, sides = frame.copy(), self._sides()
        for key, out in self.key_pairs:
            spare = [whole - side for whole, side in zip(frame[key].shape[-2:], sides)]
            top, left = (
                cast((state["place"][..., i] * (most + 1)).clip(0, most), torch.int64)
                for i, most in enumerate(spare)
            )
            result[out] = cropped(frame[key], top, left, *sides)
        return result


def _limits(spec: TensorSpec) -> tuple[float, float]:
    if spec.dtype.is_floating_point or spec.dtype == torch.bool:
        return extremes_of(spec) or (-np.inf, np.inf)
    return extremes_of(spec) or (torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max)


def _image_spec(
    ends: tuple[float, float] | None, shape: Sequence[int], like: TensorSpec
) -> TensorSpec:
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
