"""Primitives for images. In their kernels, unsigned indices spare Numba a check for negatives."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pipeline.arrays.jit import Kernel
from pipeline.arrays.values import NUMPY_DTYPES, Array, in_torch

RED, GREEN, BLUE = 0.2989, 0.587, 0.114

# A uint8 image is resampled with weights, and values between the passes, in these fractions of 1.
# Every sum then fits a float32 exactly, so the result does not depend on the order of adding.
WEIGHT_STEPS, PIXEL_STEPS = 4096, 8

_KERNEL_DTYPES = {np.dtype(np.uint8), np.dtype(np.float32)}


def channels_first(x: Array, dtype: torch.dtype, divisor: int = 1) -> Array:
    """Turn ``[..., H, W, C]`` into ``[..., C, H, W]`` of this dtype, divided by ``divisor``."""

    def on_tensors(x: Tensor) -> Tensor:
        image = x.movedim(-1, -3).to(dtype)
        return image if divisor == 1 else image / divisor

    if not (_has_kernel(x) and (dtype == torch.float32 or (dtype, divisor) == (torch.uint8, 1))):
        return in_torch(on_tensors, x)
    *batch, height, width, channels = x.shape
    out = np.empty((*batch, channels, height, width), NUMPY_DTYPES[dtype])
    _channels_first.run(x.ravel(), out.ravel(), height * width, channels, divisor)
    return out


def cropped(x: Array, top: Array, left: Array, rows: int, columns: int) -> Array:
    """Cut each row of a batch of ``[..., H, W]`` at its own corner, given as int64 ``[*batch]``."""
    *leading, height, width = x.shape
    images = x.reshape(math.prod(top.shape), math.prod(leading[top.ndim :]), height, width)
    top, left = top.reshape(-1), left.reshape(-1)
    if isinstance(x, Tensor):
        ys = (top[:, None] + torch.arange(rows, device=top.device))[:, None, :, None]
        xs = (left[:, None] + torch.arange(columns, device=top.device))[:, None, None, :]
        parts = images.take_along_dim(ys.to(x.device), 2).take_along_dim(xs.to(x.device), 3)
    else:
        windows = sliding_window_view(images, (rows, columns), (2, 3))
        parts = windows[np.arange(len(images)), :, top, left]
    return parts.reshape(*leading, rows, columns)


def gray(x: Array) -> Array:
    """Turn ``[..., 3, H, W]`` into ``[..., 1, H, W]`` with the ITU-R 601 weights."""

    def on_tensors(x: Tensor) -> Tensor:
        red, green, blue = (x if x.dtype == torch.float64 else x.float()).split(1, -3)
        return (RED * red + GREEN * green + BLUE * blue).to(x.dtype)

    if not _has_kernel(x) or x.shape[-3] != 3:
        return in_torch(on_tensors, x)
    *batch, _, height, width = x.shape
    out = np.empty((*batch, 1, height, width), x.dtype)
    _gray.run(x.ravel(), out.ravel(), height * width)
    return out


class Resampler:
    """Maps ``[..., H, W]`` to ``rows @ x @ columns.T``, clamped, and for integers rounded.

    Args:
        rows, columns: Matrices of shape ``[new, old]`` whose entries lie in a narrow band.
        limits: The least and the greatest result.
        dtype, device: Of the images.
    """

    def __init__(
        self,
        rows: np.ndarray,
        columns: np.ndarray,
        limits: tuple[float, float],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._weights, self._limits = (rows, columns), tuple(map(np.float32, limits))
        self._shape, self._given_shape = zip(rows.shape, columns.shape)
        exact = torch.float64 if dtype == torch.float64 else torch.float32
        self._tensors = [
            torch.tensor(each, dtype=exact, device=device) for each in (rows, columns.T, *limits)
        ]

    def __call__(self, x: Array) -> Array:
        if not _has_kernel(x) or x.shape[-2:] != self._given_shape:
            return in_torch(self._on_tensors, x)
        shape = x.shape
        out = np.empty(shape[:-2] + self._shape, x.dtype)
        planes, results = x.ravel().reshape(-1, *shape[-2:]), out.reshape(-1, *self._shape)
        _resample.run(planes, results, *self._bands, *self._limits, x.itemsize == 1)
        return out

    def _on_tensors(self, x: Tensor) -> Tensor:
        rows, columns, low, high = self._tensors
        image = rows @ x.to(rows.dtype)
        if x.dtype == torch.uint8:
            image = (image * PIXEL_STEPS).round() / PIXEL_STEPS
        image = (image @ columns).maximum(low).minimum(high)
        return (image if x.is_floating_point() else image.round()).to(x.dtype)

    @functools.cached_property
    def _bands(self) -> list[np.ndarray]:
        return [part for weights in self._weights for part in _banded(weights)]


def _has_kernel(x: Array) -> bool:
    return type(x) is np.ndarray and x.dtype in _KERNEL_DTYPES


def _banded(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where the non-zero band of each row starts, and the bands, padded to one width."""
    used = weights != 0
    first, last = used.argmax(1), weights.shape[1] - used[:, ::-1].argmax(1)
    width = (last - first).max()
    starts = np.minimum(first, weights.shape[1] - width)
    bands = np.take_along_axis(weights, starts[:, None] + np.arange(width), 1)
    return starts.astype(np.uint64), bands.astype(np.float32)


@Kernel
def _channels_first(x: np.ndarray, out: np.ndarray, pixels: int, channels: int, by: int) -> None:
    size, divisor = pixels * channels, np.float32(by)
    for start in range(0, x.size, size):
        image = x[start : start + size]
        if channels == 3:  # A stride that is known at compile time lets the loop use SIMD.
            red = out[start : start + pixels]
            green = out[start + pixels : start + 2 * pixels]
            blue = out[start + 2 * pixels : start + size]
            for i in range(pixels):
                red[i] = np.float32(image[3 * i]) / divisor
                green[i] = np.float32(image[3 * i + 1]) / divisor
                blue[i] = np.float32(image[3 * i + 2]) / divisor
        else:
            for channel in range(channels):
                plane = out[start + channel * pixels : start + (channel + 1) * pixels]
                for i in range(pixels):
                    plane[i] = np.float32(image[i * channels + channel]) / divisor


@Kernel
def _gray(x: np.ndarray, out: np.ndarray, pixels: int) -> None:
    for start in range(0, out.size, pixels):
        plane = out[start : start + pixels]
        red = x[3 * start : 3 * start + pixels]
        green = x[3 * start + pixels : 3 * start + 2 * pixels]
        blue = x[3 * start + 2 * pixels : 3 * start + 3 * pixels]
        for i in range(pixels):
            plane[i] = (
                np.float32(RED) * np.float32(red[i])
                + np.float32(GREEN) * np.float32(green[i])
                + np.float32(BLUE) * np.float32(blue[i])
            )


@Kernel
def _resample(
    planes: np.ndarray,
    out: np.ndarray,
    row_starts: np.ndarray,
    row_bands: np.ndarray,
    column_starts: np.ndarray,
    column_bands: np.ndarray,
    low: np.float32,
    high: np.float32,
    rounds: bool,
) -> None:
    """Resample rows, then columns. Both passes run along contiguous memory, so they use SIMD."""
    width, (new_height, new_width) = planes.shape[2], out.shape[1:]
    row, column = np.empty(width, np.float32), np.empty(new_height, np.float32)
    turned = np.empty((width, new_height), np.float32)
    for plane in range(len(planes)):
        for i in range(new_height):
            row[:] = 0
            for tap in range(row_bands.shape[1]):
                weight, source = row_bands[i, tap], planes[plane, row_starts[i] + np.uint64(tap)]
                for j in range(width):
                    row[j] += weight * np.float32(source[j])
            if rounds:
                for j in range(width):
                    row[j] = np.rint(row[j] * np.float32(PIXEL_STEPS)) / np.float32(PIXEL_STEPS)
            for j in range(width):
                turned[j, i] = row[j]
        for j in range(new_width):
            column[:] = 0
            for tap in range(column_bands.shape[1]):
                weight, values = column_bands[j, tap], turned[column_starts[j] + np.uint64(tap)]
                for i in range(new_height):
                    column[i] += weight * values[i]
            for i in range(new_height):
                value = low if column[i] < low else high if column[i] > high else column[i]
                column[i] = np.rint(value) if rounds else value
            for i in range(new_height):
                out[plane, i, j] = column[i]
