"""Sampling in proportion to priorities, with a sum tree."""

from __future__ import annotations

import numpy as np

from pipeline.arrays.jit import Kernel
from pipeline.data.buffer.sampling import REDRAWS, refuse_to_sample, usable
from pipeline.data.buffer.storage import Storage

__all__: list[str] = []

EPS = 1e-8  # Added to each priority, so that every step can be drawn.
MAX_PRIORITY = float(np.finfo(np.float32).max)


class Priorities:
    """A priority for each slot. A step's chance is in proportion to ``(priority + EPS) ** alpha``.

    A step without its history is never trained on, so it would keep its first, high priority and
    crowd out the rest. Such a step is parked when it is drawn: it then has no share of the sum.

    Attributes:
        highest: The highest priority so far, which new steps get.
        parked_for: The length of history that the parked steps lack.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha, self.highest, self.parked_for = alpha, 1.0, 0
        self.values = np.zeros(capacity)
        # Node 1 is the root, node n has children 2n and 2n + 1, and slot s is node capacity + s.
        self._sums = np.zeros(2 * capacity)
        self._least = np.full(2 * capacity, np.inf)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self._sums.nbytes + self._least.nbytes

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Set float64 priorities. Of several for one slot, the last counts."""
        self.highest = _set.run(
            self._sums, self._least, self.values, slots, priorities, self.alpha, self.highest, False
        )

    def park(self, slots: np.ndarray) -> None:
        same = self.values[slots]
        _set.run(self._sums, self._least, self.values, slots, same, self.alpha, 0.0, True)

    def parked(self, size: int) -> np.ndarray:
        return np.flatnonzero(self._sums[len(self.values) :][:size] == 0)

    def draw(
        self, storage: Storage, generator: np.random.Generator, count: int, behind: int
    ) -> np.ndarray:
        """Draw slots of steps that have ``behind`` steps of history, with replacement."""
        if behind < self.parked_for:
            parked = self.parked(len(storage))
            self.set(parked, self.values[parked])
        self.parked_for = behind
        slots, open_rows, attempt = np.empty(count, np.int64), np.arange(count), 0
        while len(open_rows):
            if not self._sums[1]:
                refuse_to_sample(storage, behind, 0)
            drawn = np.empty(len(open_rows), np.int64)
            _descend.run(self._sums, generator.random(len(drawn)), drawn)
            if not behind:
                return drawn
            slots[open_rows] = drawn
            unusable = ~usable(storage, drawn, behind)
            open_rows, attempt = open_rows[unusable], attempt + 1
            if attempt == REDRAWS and len(open_rows):
                self.park(np.flatnonzero(~usable(storage, np.arange(len(storage)), behind)))
            elif len(open_rows):
                self.park(drawn[unusable])
        return slots

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """Return importance weights, which are 1 for the least likely step of the buffer."""
        ratios = self._least[1] / self._least[len(self.values) + slots]
        return np.asarray(ratios**beta, np.float32)


@Kernel
def _set(
    sums: np.ndarray,
    least: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    priorities: np.ndarray,
    alpha: float,
    highest: float,
    park: bool,
) -> float:
    """Kernel. Each node is summed afresh from its children, so rounding never builds up."""
    for i in range(slots.size):
        node = values.size + slots[i]
        values[slots[i]], highest = priorities[i], max(highest, priorities[i])
        least[node] = (priorities[i] + EPS) ** alpha
        sums[node] = 0.0 if park else least[node]
        while node > 1:
            node //= 2
            sums[node] = sums[2 * node] + sums[2 * node + 1]
            least[node] = min(least[2 * node], least[2 * node + 1])
    return highest


@Kernel
def _descend(sums: np.ndarray, draws: np.ndarray, out: np.ndarray) -> None:
    """Kernel: turn numbers from [0, 1) into slots."""
    capacity = sums.size // 2
    for i in range(draws.size):
        node, rest = 1, draws[i] * sums[1]
        while node < capacity:
            node *= 2
            # Rounding must not lead into a branch that holds nothing.
            if rest >= sums[node] and sums[node + 1] > 0:
                rest -= sums[node]
                node += 1
        out[i] = node - capacity
