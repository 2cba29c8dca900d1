"""The activations of the default networks. They may overwrite their input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.arrays.values import can_leave_torch, can_read_freely

# Torch's own tanh is as quick for fewer elements, or with more threads.
_LEAST_ELEMENTS, _MOST_THREADS = 8192, 4


class _NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        values = x.detach().numpy()
        np.tanh(values, out=values)
        context.mark_dirty(x)
        context.save_for_backward(x)
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


def _tanh(x: Tensor) -> Tensor:
    """On the CPU, torch's takes a sixth of an update. NumPy's is quicker, on some CPUs by far."""
    pays = can_read_freely(x) and x.numel() >= _LEAST_ELEMENTS
    if pays and torch.get_num_threads() <= _MOST_THREADS and can_leave_torch(x):
        return _NumpyTanh.apply(x)
    return x.tanh_()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh,
    "relu": torch.relu_,
    "elu": functional.elu_,
    "silu": functional.silu,
    "gelu": functional.gelu,
}
