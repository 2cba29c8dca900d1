"""Copying frames into new TensorDicts, which is most of what a step on small tensors costs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict

from pipeline.arrays import as_tensor, copy
from pipeline.keys import Frame, Key, nest
from pipeline.specs import TensorSpec
from pipeline.specs.spec import fits_numpy

Emit = Callable[[Frame], TensorDict]


def emitter(
    specs: Mapping[Key, TensorSpec],
    batch: torch.Size,
    device: torch.device | None,
    on_tensors: bool,
) -> Emit:
    """Return a function that copies these entries of a frame into a new TensorDict."""
    keys, from_numpy = list(specs), torch.from_numpy
    if on_tensors:
        return lambda frame: nest({key: frame[key].clone() for key in keys}, batch, device)
    if not all(fits_numpy(spec) for spec in specs.values()):
        return lambda frame: nest(
            {key: as_tensor(copy(frame[key]), specs[key].device) for key in keys}, batch, device
        )
    build: Any = TensorDict if all(isinstance(key, str) for key in keys) else nest
    if device is not None:
        build = functools.partial(build, device=device)

    def emit(frame: Frame) -> TensorDict:
        tensors = {}
        for key in keys:
            tensors[key] = from_numpy(frame[key].copy())
        return build(tensors, batch)

    return emit
