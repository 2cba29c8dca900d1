"""Watching what hooks write into, which a running chain hides by handing them copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch

from pipeline.arrays.values import Array, as_tensor
from pipeline.engine.node import HOOKS
from pipeline.engine.statistics import moments_of
from pipeline.keys import Frame, Key
from pipeline.testing.comparisons import Mismatch
from pipeline.transforms import Transform
from pipeline.transforms.base import leaves_of
from pipeline.transforms.function import FunctionTransform

# What a tensor is to the transform, its key, the tensor, and its values when it was seen.
Snapshot = list[tuple[str, Key, Array, torch.Tensor]]


def watched(chain: Transform) -> Transform:
    """Make the hooks of ``chain`` raise ``Mismatch`` on a write that is not theirs to make."""
    for leaf in leaves_of(chain):
        # A callable is allowed to change the TensorDict that it gets.
        if not isinstance(leaf, FunctionTransform):
            for hook in HOOKS:
                vars(leaf)[hook] = _watching(leaf, hook, getattr(leaf, hook))
    return chain


def _watching(
    transform: Transform, hook: str, function: Callable[..., Frame]
) -> Callable[..., Frame]:
    returned: Snapshot = []

    def call(frame: Frame, *state: Frame, **mask: Array) -> Frame:
        held = _snapshot("the frame that it was given", frame)
        held += _snapshot("the episode state that it was given", state[0] if state else None)
        if hook != "learn" and transform.statistics is not None:
            held += _snapshot("the statistics", moments_of(transform.statistics).tables)
        result = function(frame, *state, **mask)
        for what, key, value, before in held + returned:
            tensor = as_tensor(value)
            if not (tensor.equal(before) or tensor.isclose(before, 0, 0, equal_nan=True).all()):
                raise Mismatch(f"{hook} of the {type(transform).__name__} writes into {what}.", key)
        returned[:] = _snapshot("a tensor that it returned earlier", result)
        return result

    return call


def _snapshot(what: str, tensors: Mapping[Key, Array] | None) -> Snapshot:
    items = tensors.items() if isinstance(tensors, Mapping) else ()
    values = ((key, x) for key, x in items if isinstance(x, (torch.Tensor, np.ndarray)))
    return [(what, key, value, as_tensor(value).clone()) for key, value in values]
