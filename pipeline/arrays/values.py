"""The values in a running frame: converting, copying, indexing and joining them.

A value is a NumPy array wherever NumPy can hold it, because NumPy calls cost a fraction of torch
calls; on other devices and in other dtypes it is a tensor. Nothing writes into a value once it is
in a frame, so frames share values freely and only the data handed to a user is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch.autograd.forward_ad import unpack_dual

from pipeline.keys import Frame

Array = Any  # A NumPy array or a tensor. As a union, it would need a cast at each operator.
Indices = tuple[ndarray, ...]  # As from np.nonzero on a mask of the batch's shape.

CPU = torch.device("cpu")
# Asking whether an array is a tensor goes through torch's metaclass, and takes longer.
NUMPY = (ndarray, np.generic)
_LARGE = 32_768  # Bytes from which a copy costs more than finding out that none is needed.
_NAMES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_NAMES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, n): np.dtype(n) for n in _NAMES}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}


def torch_dtype_of(value: Array) -> torch.dtype:
    # Torch 2.11 cannot trace a look-up among NumPy's dtypes, even one that finds nothing.
    return TORCH_DTYPES[value.dtype] if isinstance(value, NUMPY) else value.dtype


def as_array(tensor: torch.Tensor) -> Array:
    """Return a frame value that shares the tensor's memory."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.numpy() if tensor.is_cpu and tensor.dtype in NUMPY_DTYPES else tensor


def as_tensor(value: Array, device: torch.device | None = None) -> torch.Tensor:
    """Return a tensor that shares the value's memory, unless it is read-only or has to move."""
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        value = torch.from_numpy(array if array.flags.writeable else array.copy())
    return value if device is None else value.to(device)


def in_torch(function: Callable[[torch.Tensor], torch.Tensor], value: Array) -> Array:
    """Apply a function of tensors to either kind of value."""
    if torch.is_tensor(value):
        return function(value)
    return as_array(function(as_tensor(np.asarray(value, order="C"))))


def as_numpy(value: Array) -> ndarray:
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else value


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a CPU tensor, without waiting for a GPU to finish its earlier work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def has_float64(device: torch.device) -> bool:
    """Apple's MPS has none."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def can_read(tensor: torch.Tensor) -> bool:
    """Whether the tensor has values now, which it lacks on the meta device and while tracing."""
    return not (tensor.is_meta or torch.compiler.is_compiling())


def can_read_freely(tensor: torch.Tensor) -> bool:
    """Whether reading it is possible, and does not mean waiting for a device."""
    return tensor.is_cpu and can_read(tensor)


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(context: object) -> None:
        pass


def can_leave_torch(*tensors: torch.Tensor) -> bool:
    """Whether these are plain float32, which no tracer, autocast or forward-mode AD follows."""
    try:
        _Nothing.apply()
    except RuntimeError:  # The one public sign of being inside torch.func.
        return False
    if torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    return all(x.dtype == torch.float32 and unpack_dual(x).tangent is None for x in tensors)


def has_channels_last(image_shape: Sequence[int]) -> bool:
    return len(image_shape) > 2 and image_shape[-1] < min(image_shape[-3:-1])


def copy(value: Array) -> Array:
    return value.clone() if isinstance(value, torch.Tensor) else np.array(value, order="C")


def empty(like: Array, shape: Sequence[int]) -> Array:
    if isinstance(like, torch.Tensor):
        return like.new_empty(shape)
    return np.empty(shape, like.dtype)


def any_true(flags: ndarray) -> bool:
    """``flags.any()``, several times faster on the small arrays of one step."""
    return 1 in flags.tobytes()


def all_true(flags: ndarray) -> bool:
    """``flags.all()``, likewise."""
    return 0 not in flags.tobytes()


def take(frame: Frame, rows: tuple[object, ...]) -> Frame:
    return {key: value[rows] for key, value in frame.items()}


def put(value: Array, rows: object, part: Array | float) -> Array:
    """Return a copy of ``value`` with ``part`` in the given rows."""
    value = value.copy() if type(value) is ndarray else value.clone()
    value[rows] = part
    return value


def is_unshared(value: Array, frames: Iterable[Frame | None]) -> bool:
    """Whether a large array has memory of its own, and is in none of these frames.

    Given all the frames that it could have come from, that makes it safe to use without a copy.
    """
    if type(value) is not ndarray or value.nbytes < _LARGE or value.base is not None:
        return False
    return not any(value is other for frame in frames if frame for other in frame.values())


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
