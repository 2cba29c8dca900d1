"""Copying frames into new TensorDicts, which is most of what a step on small tensors costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from pipeline.arrays import NUMPY_DTYPES, as_tensor, copy
from pipeline.keys import DONE, FLAGS, Frame, Key, nest
from pipeline.specs import TensorSpec

Emit = Callable[[Frame], TensorDict]

_STOCK_COUNT, _STOCK_BYTES = 32, 1 << 19


def emitter(
    specs: Mapping[Key, TensorSpec], batch: torch.Size, device: torch.device | None
) -> Emit:
    """Return a function that copies these entries of a frame into a new TensorDict."""
    keys, from_numpy = list(specs), torch.from_numpy
    if not all(spec._fits_numpy for spec in specs.values()):
        return lambda frame: nest(
            {key: as_tensor(copy(frame[key]), specs[key].device) for key in keys}, batch, device
        )
    build: Any = TensorDict if all(isinstance(key, str) for key in keys) else nest
    size = batch.numel() * sum(spec.shape.numel() * spec.dtype.itemsize for spec in specs.values())
    most = min(_STOCK_COUNT, _STOCK_BYTES // size)
    if most < 4:
        return lambda frame: build(
            {key: from_numpy(frame[key].copy()) for key in keys}, batch, device
        )

    # Small TensorDicts are built several at a time, while the code that builds them is in the
    # processor's cache. Each has memory of its own, is filled once, and is then let go.
    layouts = [
        (np.zeros if key in FLAGS else np.empty, (*batch, *spec.shape), NUMPY_DTYPES[spec.dtype])
        for key, spec in specs.items()
    ]
    every = list(enumerate(keys))
    unless_ended = [(index, key) for index, key in every if key not in FLAGS]
    stock: list[tuple[TensorDict, tuple[np.ndarray, ...]]] = []
    count = 1

    def restock() -> None:
        nonlocal count
        columns = [[new(shape, dtype) for _ in range(count)] for new, shape, dtype in layouts]
        with torch.inference_mode(False):
            tensors = [list(map(from_numpy, column)) for column in columns]
        built = [build(dict(zip(keys, row)), batch, device) for row in zip(*tensors)]
        stock.extend(zip(built, zip(*columns)))
        count = min(2 * count, most)

    def emit(frame: Frame) -> TensorDict:
        if not stock:
            restock()
        data, arrays = stock.pop()
        for index, key in every if 1 in frame[DONE].tobytes() else unless_ended:
            arrays[index][...] = frame[key]
        return data

    return emit
