"""Numba kernels for the image transforms. Unsigned indices spare Numba its check for negatives."""

from __future__ import annotations

import numpy as np

RED, GREEN, BLUE = 0.2989, 0.587, 0.114
# A uint8 image is resampled with weights, and values between the passes, in these fractions of 1.
# Every sum then fits a float32 exactly, so the result does not depend on the order of adding.
WEIGHT_STEPS, PIXEL_STEPS = 4096, 8


def channels_first(
    x: np.ndarray, out: np.ndarray, pixels: int, channels: int, divisor: np.float32
) -> None:
    size = pixels * channels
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


def gray(x: np.ndarray, out: np.ndarray, pixels: int) -> None:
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


def resample(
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
