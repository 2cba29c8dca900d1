"""Exact running moments by key, in float64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.errors import MissingKeyError
from pipeline.keys import Key, as_key
from pipeline.transforms.moments import COUNT, MEAN, TOTAL, Moments


class Statistics:
    """Running means and population variances, which outlive episodes.

    A transform that sets ``self.statistics = Statistics()`` gets moments for each of its
    ``in_keys``, and with them copying, sharing and ``state_dict``. Before the first update the
    mean is 0 and the variance 1.

    Args:
        decay: Each update first multiplies the weight of all earlier samples by this.
    """

    def __init__(self, decay: float = 1.0) -> None:
        check_decay(decay)
        self._moments = Moments(float(decay))

    def update(self, values: Mapping[Key, torch.Tensor], mask: torch.Tensor | None = None) -> None:
        """Add samples of shape ``[*batch, *shape]`` by key. One that is not finite is an error.

        Args:
            mask: Bool of shape ``[*batch, 1]`` or ``[*batch]``, true for the samples to add. If it
                is all false, nothing changes and nothing decays.
        """
        samples = {self._known(key): value for key, value in values.items()}
        for key, value in samples.items():
            shape = self._moments.shapes[key]
            batch = value.shape[: max(value.ndim - len(shape), 0)]
            if value.shape[len(batch) :] != shape:
                raise ValueError(
                    f"Samples of {key!r} must end in shape {tuple(shape)}, "
                    f"but have shape {tuple(value.shape)}."
                )
            if mask is not None and (
                mask.dtype != torch.bool or mask.shape not in (batch, (*batch, 1))
            ):
                raise ValueError(
                    f"The mask needs one bool for each sample of {key!r}, in shape {(*batch, 1)}, "
                    f"but is {mask.dtype} of shape {tuple(mask.shape)}."
                )
        self._moments.add_tensors(samples, dict.fromkeys(samples, mask), self._moments.decay)

    def count(self, key: Key) -> float:
        """Return the number of samples seen, or with decay their total weight."""
        return float(self._moments.tables[self._known(key)][TOTAL, COUNT])

    def mean(self, key: Key) -> torch.Tensor:
        """Return the mean of each element of an entry, in float64."""
        key = self._known(key)
        means = self._moments.tables[key][TOTAL, MEAN:].chunk(2)[0]
        return means.reshape(self._moments.shapes[key]).clone()

    def var(self, key: Key) -> torch.Tensor:
        """Return the population variance of each element of an entry, in float64."""
        key = self._known(key)
        row = self._moments.tables[key][TOTAL]
        var = torch.where(row[COUNT] > 0, row[MEAN:].chunk(2)[1] / row[COUNT], 1.0)
        return var.reshape(self._moments.shapes[key])

    def _known(self, name: Key) -> Key:
        key = as_key(name)
        if key not in self._moments.tables:
            raise MissingKeyError(
                f"There are no statistics for {name!r}; the keys are {list(self._moments.tables)}. "
                "A transform gets its statistics when its chain is first used."
            )
        return key

    def __getstate__(self) -> dict[str, Any]:
        moments = self._moments
        # NumPy copies, because multiprocessing would move tensors into shared memory.
        tables = {
            key: (
                np.zeros(table.shape) if table.is_meta else table.cpu().numpy().copy(),
                table.device,
            )
            for key, table in moments.tables.items()
        }
        return {
            "decay": moments.decay,
            "shapes": moments.shapes,
            "tables": tables,
            "agreed": moments.agreed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        moments = self._moments = Moments(state["decay"])
        for key, (table, device) in state["tables"].items():
            moments.allocate(key, state["shapes"][key], device)
            moments.tables[key].copy_(torch.from_numpy(table))
        moments.agreed.update(state["agreed"])


def check_decay(decay: float) -> None:
    if not 0 < decay <= 1:
        raise ValueError(f"decay must be above 0 and at most 1, but got {decay}.")


def moments_of(statistics: Statistics) -> Moments:
    """Return the tables behind ``statistics``, which are no part of its public interface."""
    return statistics._moments
