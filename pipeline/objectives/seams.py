"""Finding where a rollout breaks off and another goes on, although no episode ends."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.arrays import can_read_freely
from pipeline.engine.recorded_specs import NOT_OBSERVATIONS
from pipeline.keys import NEXT, RAW, STEP_INDEX, Key, flatten, join, path

__all__: list[str] = []


def seams(
    data: TensorDictBase, linked: Tensor, dim: int, ignored: Sequence[Key] = ("state_value",)
) -> Tensor:
    """Return those of the ``linked`` steps whose following row is not their next step.

    The index of raw steps shows that. So does an entry that changes, and whose "next" is the
    following root in at least half of the steps. Any other may have been made for each side apart,
    as an augmented image is.
    """
    leaves, found = flatten(data), torch.zeros_like(linked)
    steps = data.shape[dim] - 1
    if steps < 1 or not data.numel():
        return found
    inner, candidates = found.narrow(dim, 0, steps), linked.narrow(dim, 0, steps)
    for key, root in leaves.items():
        after = leaves.get(join(NEXT, key), ())
        if key in (STEP_INDEX, (RAW, STEP_INDEX)):
            earlier, later = root.narrow(dim, 0, steps), root.narrow(dim, 1, steps)
            inner |= candidates & (later != earlier + 1) & (earlier >= 0) & (later >= 0)
        elif _are_alike(root, after) and not (
            path(key)[0] in NOT_OBSERVATIONS or key in ignored or join(NEXT, key) in ignored
        ):
            inner |= _jumps(root, after.narrow(dim, 0, steps), candidates, dim)
    return found


def _are_alike(root: object, after: object) -> bool:
    return (
        isinstance(root, Tensor)
        and isinstance(after, Tensor)
        and (root.shape, root.dtype, root.device) == (after.shape, after.dtype, after.device)
        and root.numel() > 0
    )


def _jumps(root: Tensor, after: Tensor, linked: Tensor, dim: int) -> Tensor:
    """``root`` has one more step than the others."""

    def in_any_element(differs: Tensor) -> Tensor:
        return linked & differs.reshape(*linked.shape[:-1], -1).any(-1, True).to(linked.device)

    own, following = (root.narrow(dim, start, after.shape[dim]) for start in (0, 1))
    jumps = in_any_element(after != following)
    if can_read_freely(jumps) and not jumps.any():
        return jumps
    if after.is_floating_point():  # What is computed from each side may be rounded differently.
        jumps = in_any_element(~torch.isclose(after, following, 1e-5, 1e-6, equal_nan=True))
    is_handed_on = (in_any_element(after != own) & ~jumps).any()
    return jumps & is_handed_on & (2 * jumps.sum() <= linked.sum())
