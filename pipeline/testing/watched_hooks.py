"""Watching what hooks write into, which a running chain hides by handing them copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pipeline.engine.protocol import HOOKS
from pipeline.keys import Frame
from pipeline.testing.comparisons import Mismatch
from pipeline.transforms import Transform
from pipeline.transforms.base import leaves_of
from pipeline.transforms.function import FunctionTransform
from pipeline.transforms.statistics import moments_of

# What a tensor is to the transform, its key, the tensor, and its values when it was seen.
Snapshot = list[tuple[str, Any, torch.Tensor, torch.Tensor]]


def without_kernels(chain: Transform) -> Transform:
    """Make ``chain`` run its plain torch hooks, and return it."""
    for leaf in leaves_of(chain):
        vars(leaf)["_kernel"] = lambda: None
    return chain


def watched(chain: Transform) -> Transform:
    """Make the hooks of ``chain`` raise ``Mismatch`` on a write that is not theirs to make."""
    for leaf in leaves_of(without_kernels(chain)):
        # A callable is allowed to change the TensorDict that it gets.
        if not isinstance(leaf, FunctionTransform):
            for hook in HOOKS:
                vars(leaf)[hook] = _watching(leaf, hook, getattr(leaf, hook))
    return chain


def _watching(transform: Transform, hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
    returned: Snapshot = []

    def call(frame: Frame, *state: Any, **mask: Any) -> Any:
        held = _snapshot("the frame that it was given", frame)
        held += _snapshot("the episode state that it was given", state[0] if state else None)
        if hook != "learn" and transform.statistics is not None:
            held += _snapshot("the statistics", moments_of(transform.statistics).tables)
        result = function(frame, *state, **mask)
        for what, key, tensor, before in held + returned:
            if not (tensor.equal(before) or tensor.isclose(before, 0, 0, equal_nan=True).all()):
                raise Mismatch(f"{hook} of the {type(transform).__name__} writes into {what}.", key)
        returned[:] = _snapshot("a tensor that it returned earlier", result)
        return result

    return call


def _snapshot(what: str, tensors: Mapping[Any, Any] | None) -> Snapshot:
    items = tensors.items() if isinstance(tensors, Mapping) else ()
    return [(what, key, value, value.clone()) for key, value in items if torch.is_tensor(value)]
