"""Finding where a rollout breaks off and another goes on, although no episode ends."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.arrays import library_of
from pipeline.arrays.values import Array, can_read_freely
from pipeline.engine.recorded.episodes import can_follow
from pipeline.engine.recorded.specs import NOT_OBSERVATIONS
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
    if data.shape[dim] < 2 or not data.numel():
        return torch.zeros_like(linked)
    on_host = can_read_freely(linked)

    def by_time(value: Tensor) -> Array:
        value = value.detach().to(linked.device)
        value = value.float() if value.dtype == torch.bfloat16 else value
        return (value.numpy() if on_host else value).swapaxes(0, dim)

    leaves, found = flatten(data), torch.zeros_like(linked)
    inner, candidates = by_time(found)[:-1], by_time(linked)[:-1]
    for key, root in leaves.items():
        after = leaves.get(join(NEXT, key), ())
        if key in (STEP_INDEX, (RAW, STEP_INDEX)):
            index = by_time(root)
            inner |= candidates & ~can_follow(index[:-1], index[1:])
        elif _are_alike(root, after) and not (
            path(key)[0] in NOT_OBSERVATIONS or key in ignored or join(NEXT, key) in ignored
        ):
            inner |= _jumps(
                by_time(root), by_time(after)[:-1], candidates, root.is_floating_point()
            )
    return found


def _are_alike(root: object, after: object) -> bool:
    return (
        isinstance(root, Tensor)
        and isinstance(after, Tensor)
        and (root.shape, root.dtype, root.device) == (after.shape, after.dtype, after.device)
        and root.numel() > 0
    )


def _jumps(root: Array, after: Array, linked: Array, is_rounded: bool) -> Array:
    """Time comes first, and ``root`` has one more step than the others."""

    def in_any_element(differs: Array) -> Array:
        return linked & differs.reshape(*linked.shape, -1).any(-1)

    differs = after != root[1:]
    if type(linked) is np.ndarray:
        differs[~linked[..., 0]] = False
        if not differs.any():
            return np.zeros_like(linked)
    if is_rounded:  # What is computed from each side may be rounded differently.
        differs = ~library_of(after).isclose(after, root[1:], 1e-5, 1e-6, equal_nan=True)
    jumps = in_any_element(differs)
    is_handed_on = (in_any_element(after != root[:-1]) & ~jumps).any()
    return jumps & is_handed_on & (2 * jumps.sum() <= linked.sum())
