"""Interaction logs as transitions for recommender RL."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch.utils.data import Dataset

from pipeline.arguments import as_count
from pipeline.arrays.values import as_numpy, as_tensor
from pipeline.data.batches import stack
from pipeline.data.datasets.columns import Column
from pipeline.errors import MissingKeyError
from pipeline.keys import (
    ACTION,
    DONE,
    FLAGS,
    NEXT,
    REWARD,
    TERMINATED,
    TIME,
    TRUNCATED,
    Frame,
    nest,
)

__all__ = ["InteractionWindows", "collate"]

Index = int | slice | Sequence[int] | np.ndarray | torch.Tensor


def collate(batch: TensorDictBase | Sequence[TensorDictBase]) -> TensorDictBase:
    """The ``collate_fn`` for a ``DataLoader`` of windows. It gives a TensorDict of shape ``[B]``.

    With it, a ``DataLoader`` gathers each batch in one call, with or without workers. A list of
    single transitions, as from a ``ConcatDataset``, is stacked. It is also there as
    ``windows.collate``.

    >>> windows = InteractionWindows({"user": [1] * 4, "item": [5, 6, 7, 8]}, 2, reward=None)
    >>> next(iter(torch.utils.data.DataLoader(windows, 2, collate_fn=collate)))["action"]
    tensor([2, 3])
    """
    return batch if isinstance(batch, TensorDictBase) else stack(batch)


class InteractionWindows(Dataset[TensorDictBase]):
    """Each run of ``frame_size + 1`` events of one user, as a transition.

    ``"items"`` (int64) and ``"rewards"`` (float32), of shape ``[*batch, frame_size]``, hold the
    run's first events at the root and its last events under ``"next"``. ``"action"``, int64
    ``[*batch]``, is the last item, and ``("next", "reward")``, float32 ``[*batch, 1]``, its reward.
    ``"done"`` and ``"terminated"`` under ``"next"``, bool ``[*batch, 1]``, are true on a user's
    last window. ``"truncated"`` and the root's flags are false. To bootstrap past the end of a
    user's log, swap ``"terminated"`` and ``"truncated"`` under ``"next"``.

    Windows are ordered by user id and then by time, and are built only when asked for. An index
    is an int, a slice, or integers of any shape, which becomes the batch shape. Two logs number
    their items differently, so split one dataset with a ``Subset`` for training and testing.

    A bad value is refused with its column and row. ``None``, NaN, NaT, ``pandas.NA``, a masked
    entry and an empty string are refused as missing.

    Args:
        log: A pandas DataFrame, or a mapping from column names to columns. It is copied.
        user, item: The columns of ids, each all integers or all strings. Whole floats count as
            integers, unless they are too large to be exact.
        reward: The column of rewards, which are finite numbers. With ``None`` every event has
            reward 1.
        time: A column of numbers, dates or ISO 8601 text. Events at the same time, and all events
            if this is ``None``, keep the log's order. Other text, such as ``01/02/2024``, is
            refused. So are times with and without a zone together, and float32 that is too large to
            be exact.

    Attributes:
        item_ids: Every item of the log, sorted. Transitions hold indices into this array.
        user_ids: The users who have a window, sorted, which is the order of their windows.
        skipped_users: How many users were left out for having ``frame_size`` events or fewer.

    >>> log = {"user": [7, 7, 7, 9], "item": ["c", "a", "b", "a"], "reward": [1, 2, 3, 4]}
    >>> windows = InteractionWindows(log, frame_size=2)
    >>> len(windows), windows.skipped_users
    (1, 1)
    >>> windows[0]["items"], windows.item_ids[windows[0]["action"]]
    (tensor([2, 0]), 'b')
    """

    collate = staticmethod(collate)

    def __init__(
        self,
        log: Any,
        frame_size: int,
        user: str = "user",
        item: str = "item",
        reward: str | None = "reward",
        time: str | None = None,
    ) -> None:
        self.frame_size = as_count("frame_size", frame_size)
        named = [user, item, *(name for name in (reward, time) if name is not None)]
        columns = {name: Column(log, name) for name in named}
        lengths = {name: len(column.values) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns must be equally long, but their lengths are {lengths}.")
        if not lengths[user]:
            raise ValueError("The log has no events.")
        user_ids, users = columns[user].ids()
        self.item_ids, items = columns[item].ids()
        rewards = np.ones(len(items), np.float32) if reward is None else columns[reward].rewards()
        order = np.lexsort((users,) if time is None else (columns[time].times(), users))

        counts = np.bincount(users)
        kept = counts > self.frame_size
        self.user_ids = user_ids[kept]
        self.skipped_users = len(user_ids) - len(self.user_ids)
        if self.skipped_users:
            order = order[np.repeat(kept, counts)]
        self._items, self._rewards = items[order], rewards[order]
        # User u has the windows from _edges[u] up to _edges[u + 1], and frame_size more events
        # than windows. So window w of user u starts at event w + u * frame_size.
        self._edges = np.concatenate([[0], np.cumsum(counts[kept] - self.frame_size)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: Index) -> TensorDict:
        windows = self._positions(index, len(self), "window")
        users = np.searchsorted(self._edges, windows, "right") - 1
        before = (windows + users * self.frame_size)[..., None] + np.arange(self.frame_size)
        after = before + 1
        done = (windows + 1 == self._edges[users + 1])[..., None]
        frame: Frame = {
            "items": self._items[before],
            "rewards": self._rewards[before],
            ACTION: self._items[after[..., -1]],
            **{flag: np.zeros_like(done) for flag in FLAGS},
            (NEXT, "items"): self._items[after],
            (NEXT, "rewards"): self._rewards[after],
            (NEXT, REWARD): self._rewards[after[..., -1:]],
            (NEXT, DONE): done,
            (NEXT, TERMINATED): done.copy(),
            (NEXT, TRUNCATED): np.zeros_like(done),
        }
        return nest({key: as_tensor(value) for key, value in frame.items()}, windows.shape)

    def __getitems__(self, indices: Sequence[int]) -> TensorDict:
        """Gather a ``DataLoader``'s whole batch at once."""
        return self[indices]

    def histories(self, users: Index = slice(None)) -> TensorDict:
        """Return whole histories, for recurrent models. ``users`` indexes ``user_ids``.

        ``"items"``, ``"rewards"`` and the bool ``"mask"`` have shape ``[*users, T]``, where ``T``
        is the longest of these histories. Shorter ones end in zeros, where the mask is false.
        By default it returns those of all users.

        >>> log = {"user": [1, 1, 2, 2, 2], "item": [9, 8, 7, 8, 9]}
        >>> InteractionWindows(log, 1, reward=None).histories()["mask"]
        tensor([[ True,  True, False],
                [ True,  True,  True]])
        """
        rows = self._positions(users, len(self.user_ids), "user")[..., None]
        lengths = self._edges[rows + 1] - self._edges[rows] + self.frame_size
        steps = np.arange(lengths.max(initial=0))
        mask = steps < lengths
        events = (self._edges[rows] + rows * self.frame_size + steps)[mask]
        items, rewards = np.zeros(mask.shape, np.int64), np.zeros(mask.shape, np.float32)
        items[mask], rewards[mask] = self._items[events], self._rewards[events]
        frame: Frame = {"items": items, "rewards": rewards, "mask": mask}
        names = [*[None] * (mask.ndim - 1), TIME]
        return nest(
            {key: as_tensor(value) for key, value in frame.items()}, mask.shape, None, names
        )

    def item_indices(self, ids: object) -> torch.Tensor:
        """Return the int64 indices of item ids, in their shape: the inverse of ``item_ids``.

        >>> log = {"user": [1, 1], "item": ["tea", "jam"]}
        >>> InteractionWindows(log, 1, reward=None).item_indices(["tea", "jam"])
        tensor([1, 0])
        """
        wanted = np.asarray(ids, object)
        try:
            indices = [self._index_of[id] for id in wanted.flat]
        except KeyError as error:
            raise MissingKeyError(
                f"The log has no item {error.args[0]!r}. Its first ids are "
                f"{self.item_ids[:3].tolist()}."
            ) from None
        return torch.tensor(indices, dtype=torch.int64).reshape(wanted.shape)

    @functools.cached_property
    def _index_of(self) -> dict[Any, int]:
        return {id: index for index, id in enumerate(self.item_ids.tolist())}

    def _positions(self, index: Index, count: int, noun: str) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        positions = np.asarray(as_numpy(index))
        # A tuple would index several dimensions anywhere else.
        if isinstance(index, tuple) or (positions.size and positions.dtype.kind not in "iu"):
            raise TypeError(
                f"A {noun} index is an int, a slice, or a list or array of ints, but got {index!r}."
            )
        outside = positions[(positions < -count) | (positions >= count)]
        if outside.size:
            raise IndexError(f"Index {outside[0]} is out of range for {count} {noun}s.")
        positions = positions.astype(np.int64)
        return np.where(positions < 0, positions + count, positions)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self)} windows, frame_size={self.frame_size}, "
            f"{len(self.user_ids)} users, {self.skipped_users} skipped, {len(self.item_ids)} items)"
        )
