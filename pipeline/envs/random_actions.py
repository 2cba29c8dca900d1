"""Drawing actions at random, within an action mask if the chain has one."""

from __future__ import annotations

import torch

from pipeline.arrays import CPU, as_tensor
from pipeline.keys import ACTION_MASK, DONE, Frame
from pipeline.specs import OneHot, TensorSpec
from pipeline.specs.spec import is_masked


def random_action(
    spec: TensorSpec, frame: Frame, generator: torch.Generator | None
) -> torch.Tensor:
    """Return an action for each env of ``frame``, given its spec for one env."""
    batch = frame[DONE].shape[:-1]
    if not (is_masked(spec) and ACTION_MASK in frame):
        return spec.rand(batch, generator=generator)
    allowed = as_tensor(frame[ACTION_MASK], CPU)
    ended = as_tensor(frame[DONE]).reshape(batch + (1,) * (allowed.ndim - len(batch)))
    allowed = allowed | ended  # The action of a filler step means nothing.
    if not allowed.any(-1).all():
        raise ValueError(f"The action mask allows no action: {allowed}.")
    choice = torch.rand(allowed.shape, generator=generator).masked_fill(~allowed, -1).argmax(-1)
    if isinstance(spec, OneHot):
        choice = torch.nn.functional.one_hot(choice, spec.n)
    return choice.to(spec.device, spec.dtype)
