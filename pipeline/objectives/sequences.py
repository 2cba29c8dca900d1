"""Running a critic once over each row's frames in order, so that it may read them as a sequence."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from pipeline.arrays.values import can_read_freely
from pipeline.keys import NEXT, Frame, Key, as_keys, flatten, is_under, join, nest

__all__: list[str] = []


class FrameSequence:
    """The roots of a rollout, with each ``"next"`` put in that is not also the following root.

    So the last frame of an episode, and of the rollout, comes after its own history.

    Args:
        linked: Where the following row goes on with the same episode, ``[*batch, 1]``.
        dim: The position of the time dimension.

    Attributes:
        frames: The sequence. Rows that would be shorter than others repeat their last frame.
    """

    def __init__(
        self,
        critic: TensorDictModuleBase,
        roots: TensorDictBase,
        nexts: TensorDictBase,
        linked: Tensor,
        dim: int,
    ) -> None:
        before, after = flatten(roots), flatten(nexts)
        self._dim, steps = dim, roots.shape[dim]
        for key in _observations_read(critic, before):
            same = after[key] == before[key].roll(-1, dim)
            linked = linked & same.reshape(*roots.shape, -1).all(-1, keepdim=True)
        widths = 2 - linked.squeeze(-1).long()
        self._root_places = widths.cumsum(dim) - widths
        # Off the CPU, finding the shortest length that will do would mean waiting for the device.
        length = int(widths.sum(dim).max()) if can_read_freely(widths) else 2 * steps

        times = torch.ones_like(widths).cumsum(dim) - 1
        shape = (*roots.shape[:dim], length, *roots.shape[dim + 1 :])
        sources = times.new_full(shape, 2 * steps - 1)  # Indices into the roots, then the nexts.
        sources = sources.scatter(dim, self._root_places + 1, times + steps)
        sources = sources.scatter(dim, self._root_places, times)
        leaves = {
            key: self._take(torch.cat([before[key], after[key]], dim), sources)
            for key in _on_both_sides(before, after)
        }
        self.frames = nest(leaves, shape, roots.device, roots.names)

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values of the roots and of the nexts, given those of ``frames``."""
        return self._take(values, self._root_places), self._take(values, self._root_places + 1)

    def _take(self, values: Tensor, times: Tensor) -> Tensor:
        index = list(torch.meshgrid([_range(n, times) for n in times.shape], indexing="ij"))
        index[self._dim] = times
        return values[tuple(index)]


def can_read_in_order(
    critic: TensorDictModuleBase, roots: TensorDictBase, nexts: TensorDictBase
) -> bool:
    """Whether the critic has inputs, and each is a tensor of one kind on both sides."""
    before, after = flatten(roots), flatten(nexts)
    read = _read(critic, before | after)
    return bool(read and roots.numel()) and set(read) <= set(_on_both_sides(before, after))


def _range(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)


def _read(critic: TensorDictModuleBase, frame: Frame) -> list[Key]:
    return [key for key in frame if any(is_under(key, each) for each in as_keys(critic.in_keys))]


def _observations_read(critic: TensorDictModuleBase, frame: Frame) -> list[Key]:
    """Leave out the critic's own memory, which an earlier call of it may have overwritten."""
    written = as_keys(critic.out_keys)
    return [key for key in _read(critic, frame) if join(NEXT, key) not in written]


def _on_both_sides(before: Frame, after: Frame) -> list[Key]:
    def kind(value: Any) -> Any:
        return isinstance(value, Tensor) and (value.shape, value.dtype, value.device)

    return [key for key, x in before.items() if kind(x) and kind(x) == kind(after.get(key))]
