"""The recent raw steps that a refit is fitted to, and judged on."""

from __future__ import annotations

import torch
from tensordict import TensorDict

from pipeline.arrays.values import cat_frames
from pipeline.keys import DONE, NEXT, STEP_INDEX, TRUNCATED, Frame, flatten, nest
from pipeline.train.ranks import Ranks

_ENOUGH_STEPS, _LONGEST_ROW = 4096, 4096
_MOST_ELEMENTS = 2**24
_LEAST_ROWS, _SHORTEST_ROW = 16, 16  # However large the observations are.
_LEAST_ROWS_OF_A_RANK = 64


class Window:
    """The latest raw steps of a batch, back to the start of a whole episode in each row.

    If those are too many, it keeps a random choice of the rows, and after that fewer steps. All
    ranks keep the same number of both.

    Attributes:
        is_complete: Whether it has a whole episode of each row, or as many steps as it can keep.
    """

    def __init__(self, envs: int, ranks: Ranks) -> None:
        self._rows = torch.randperm(envs, generator=torch.Generator().manual_seed(0))
        self._ranks = ranks
        self._parts: list[Frame] = []
        self._start = self._end = 0  # Times are counted from the first step that was added.
        self._began = torch.full([envs], -1)  # The time at which each row's last whole episode did.
        self.is_complete = False

    def __len__(self) -> int:
        return self._end - self._start

    def steps(self) -> TensorDict:
        """Return them as ``[rows, time]``."""
        parts = self._parts
        joined = {key: torch.cat([part[key] for part in parts], 1) for key in parts[-1]}
        return nest(joined, (len(self._rows), len(self)))

    def steps_of_all_ranks(self) -> TensorDict:
        """Return the same steps on each rank, so that all make the same fit."""
        steps, ranks = self.steps(), self._ranks
        if ranks.size == 1:
            return steps
        own = flatten(steps[: max(len(steps) // ranks.size, _LEAST_ROWS_OF_A_RANK)])
        joined = cat_frames(ranks.gather({key: x.to("cpu", copy=True) for key, x in own.items()}))
        return nest(
            {key: x.to(own[key].device) for key, x in joined.items()}, joined[DONE].shape[:2]
        )

    def add(self, steps: TensorDict) -> None:
        """Add the ``[rows, time]`` that follow those so far."""
        part = {key: x[self._rows.to(x.device)] for key, x in flatten(steps).items()}
        if self._parts and _shapes(part) != _shapes(self._parts[-1]):
            self._parts, self._start = [], self._end
        if self._parts:
            _mark_cuts(self._parts[-1], part)
        self._note_episodes(part)
        self._parts.append(part)
        self._end += steps.shape[1]
        self._forget()

    def _note_episodes(self, part: Frame) -> None:
        index, ends = part[STEP_INDEX][..., 0], part[NEXT, DONE][..., 0]
        times = self._end + torch.arange(index.shape[1], device=index.device)
        self._began = self._began.maximum((times - index).where(ends, -1).amax(1).cpu())

    def _forget(self) -> None:
        began = min(self._ranks.gather(int(self._began.min())))
        needed = max(self._end - began, _ENOUGH_STEPS // len(self._rows), _SHORTEST_ROW)
        most_steps = _MOST_ELEMENTS // sum(x[0, 0].numel() for x in self._parts[-1].values())
        length = min(len(self), needed, _LONGEST_ROW)
        rows = min(len(self._rows), max(most_steps // length, _LEAST_ROWS))
        longest = min(max(most_steps // rows, _SHORTEST_ROW), _LONGEST_ROW)
        self.is_complete = began >= self._start or len(self) >= longest
        self._keep(rows, min(length, longest))

    def _keep(self, rows: int, length: int) -> None:
        # Copies, because a slice would keep all of a part's memory.
        while (excess := len(self) - length) > 0:
            oldest = self._parts.pop(0)
            if excess < oldest[DONE].shape[1]:
                self._parts.insert(0, {key: x[:, excess:].clone() for key, x in oldest.items()})
            self._start += min(excess, oldest[DONE].shape[1])
        if rows < len(self._rows):
            self._rows, self._began = self._rows[:rows], self._began[:rows]
            self._parts = [{k: x[:rows].clone() for k, x in part.items()} for part in self._parts]


def _shapes(part: Frame) -> dict[object, torch.Size]:
    return {key: value.shape[2:] for key, value in part.items()}


def _mark_cuts(earlier: Frame, later: Frame) -> None:
    """End the episodes of rows that have been reset from outside between two rollouts."""
    is_first = later[STEP_INDEX][:, 0] == 0
    is_cut = is_first & ~earlier[NEXT, DONE][:, -1]
    for flag in DONE, TRUNCATED:
        earlier[NEXT, flag][:, -1] |= is_cut
