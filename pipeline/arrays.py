"""The values in a running frame, and operations on their rows.

A value is a NumPy array wherever NumPy can hold it, because NumPy calls cost a fraction of torch
calls; on other devices and in other dtypes it is a tensor. Nothing writes into a value once it is
in a frame, so frames share values freely and only the data handed to a user is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.keys import Frame

__all__: list[str] = []

Array = Any
Rows = tuple[np.ndarray, ...]  # As from np.nonzero on a mask of the batch's shape.

CPU = torch.device("cpu")
_NAMES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_NAMES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, n): np.dtype(n) for n in _NAMES}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}


def as_array(tensor: torch.Tensor) -> Array:
    """Return a frame value that shares the tensor's memory."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.numpy() if tensor.is_cpu and tensor.dtype in NUMPY_DTYPES else tensor


def as_tensor(value: Array, device: torch.device | None = None) -> torch.Tensor:
    """Return a tensor that shares the value's memory, unless it has to change device."""
    tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.asarray(value))
    return tensor if device is None else tensor.to(device)


def as_numpy(value: Array) -> np.ndarray:
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else value


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a CPU tensor, without waiting for a GPU to finish its earlier work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def can_read(tensor: torch.Tensor) -> bool:
    """Whether the tensor has values now, which it lacks on the meta device and while tracing."""
    return not (tensor.is_meta or torch.compiler.is_compiling())


def can_read_freely(tensor: torch.Tensor) -> bool:
    """Whether reading it is possible, and does not mean waiting for a device."""
    return tensor.is_cpu and can_read(tensor)


def library_of(value: Array) -> Any:
    return torch if isinstance(value, torch.Tensor) else np


def has_channels_last(image_shape: Sequence[int]) -> bool:
    return len(image_shape) > 2 and image_shape[-1] < min(image_shape[-3:-1])


def copy(value: Array) -> Array:
    return value.clone() if isinstance(value, torch.Tensor) else np.array(value, order="C")


def empty(like: Array, shape: Sequence[int]) -> Array:
    if isinstance(like, torch.Tensor):
        return like.new_empty(shape)
    return np.empty(shape, like.dtype)


def any_true(flags: np.ndarray) -> bool:
    """``flags.any()``, several times faster on the small arrays of one step."""
    return 1 in flags.tobytes()


def all_true(flags: np.ndarray) -> bool:
    """``flags.all()``, likewise."""
    return 0 not in flags.tobytes()


def true_rows(flags: np.ndarray) -> Rows:
    """Return the rows in which a flag of shape ``[*batch, 1]`` is set."""
    return (flags.ravel() if flags.ndim == 2 else flags[..., 0]).nonzero()


def take(frame: Frame, rows: Any) -> Frame:
    if len(rows) == 1 and type(rows[0]) is np.ndarray:  # take is several times faster than [].
        return {
            key: value.take(rows[0], 0) if type(value) is np.ndarray else value[rows]
            for key, value in frame.items()
        }
    return {key: value[rows] for key, value in frame.items()}


def put(value: Array, rows: Any, part: Any) -> Array:
    """Return a copy of ``value`` with ``part`` in the given rows."""
    value = value.copy() if type(value) is np.ndarray else value.clone()
    value[rows] = part
    return value


def merge(frame: Frame, rows: Rows, part: Frame) -> Frame:
    return {key: put(value, rows, part[key]) for key, value in frame.items()}


def merge_each(
    frames: Sequence[Frame | None],
    parts: Sequence[Frame | None],
    combine: Callable[[Array, Array], Array],
) -> list[Any]:
    """Return each frame with ``combine(value, part)`` for its values, or ``None`` for ``None``.

    A frame history is both episode state and output, and is large. Such a value is combined once.
    """
    known: list[tuple[Array, Array, Array]] = []

    def once(value: Array, part: Array) -> Array:
        for known_value, known_part, result in known:
            if known_value is value and known_part is part:
                return result
        known.append((value, part, combine(value, part)))
        return known[-1][2]

    return [
        None if frame is None or part is None else {k: once(v, part[k]) for k, v in frame.items()}
        for frame, part in zip(frames, parts)
    ]


def stack_frames(frames: Sequence[Frame]) -> Frame:
    return {
        key: (torch.stack if isinstance(value, torch.Tensor) else np.array)(
            [frame[key] for frame in frames]
        )
        for key, value in frames[0].items()
    }


def cat_frames(frames: Sequence[Frame]) -> Frame:
    return {
        key: (torch.cat if isinstance(value, torch.Tensor) else np.concatenate)(
            [frame[key] for frame in frames]
        )
        for key, value in frames[0].items()
    }


def first_non_finite_row(value: Array, feature_dims: int) -> tuple[int, ...] | None:
    """Return the batch index of the first NaN or infinity, or ``None`` if there is none."""
    bad = ~as_tensor(value).isfinite()
    if not bad.any():
        return None
    return tuple(bad.nonzero()[0].tolist()[: bad.ndim - feature_dims])
