"""What a raw step says of itself: its index in its episode, and which flags a chain has set."""

from __future__ import annotations

import numpy as np
import torch

from pipeline.arrays.values import Array, as_tensor
from pipeline.keys import CHAIN_ENDS, DONE, ENDINGS, FIRST, STEP_INDEX, Frame, Key
from pipeline.specs import Categorical, FrameSpecs, TensorSpec, Unbounded


def index_spec(specs: FrameSpecs) -> TensorSpec:
    return Unbounded((1,), specs[DONE].device, torch.int64)


def mark_specs(base: FrameSpecs) -> dict[Key, TensorSpec]:
    device = base[DONE].device
    marks: dict[Key, TensorSpec] = {
        STEP_INDEX: index_spec(base),
        CHAIN_ENDS: Categorical(2, (len(ENDINGS),), device, torch.bool),
    }
    if taken := [key for key in marks if key in base]:
        raise ValueError(f"keep_raw adds {taken[0]!r} to raw steps, so rename the env's entry.")
    return marks


class StepClock:
    """Counts an env's steps, and notes at which of them each row's episode began.

    So a step in which no episode begins costs one addition. The frames say where one does, which
    covers resets, filler steps and agents that join alike.
    """

    def __init__(self, batch: torch.Size) -> None:
        self.steps = 0
        self._began: Array = np.zeros((*batch, 1), np.int64)

    def note_firsts(self, root: Frame) -> None:
        """Note the rows whose episodes have begun with the step just counted, from this frame."""
        first = root[FIRST]
        if type(first) is np.ndarray:
            return np.putmask(self._began, first, self.steps)
        if type(self._began) is np.ndarray:
            is_zero = not self._began.any()  # Then it needs no upload.
            zeros = torch.zeros_like(first, dtype=torch.int64)
            self._began = zeros if is_zero else as_tensor(self._began, first.device)
        self._began = self._began.masked_fill(first, self.steps)

    def go_on_at(self, index: np.ndarray) -> None:
        """Give this index to the next step, unless an episode begins there."""
        self._began = self.steps + 1 - index

    def last_index(self) -> Array:
        """Return the index of the step that was counted last."""
        return self.steps - self._began

    def next_index(self, root: Frame) -> Array:
        """Return the index of the step that is to be taken from this frame."""
        return (self.last_index() + 1) * ~root[FIRST]


def no_ends(done: Array) -> Array:
    """Return the mark of steps, with this flag, whose episodes no chain has ended."""
    shape = (*done.shape[:-1], len(ENDINGS))
    return np.zeros(shape, bool) if type(done) is np.ndarray else done.new_zeros(shape)


def ends_added(given: Frame, frame: Frame, earlier: Array) -> Array:
    """Return which ``ENDINGS`` are set in ``frame`` and not in ``given``, or were ``earlier``."""
    if type(frame[DONE]) is np.ndarray:
        return earlier | np.concatenate([frame[flag] > given[flag] for flag in ENDINGS], -1)
    device = frame[DONE].device
    ends = torch.cat([frame[flag] > as_tensor(given[flag], device) for flag in ENDINGS], -1)
    return ends | as_tensor(earlier, device)
