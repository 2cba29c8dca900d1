"""Exact running moments by key, in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy import ndarray

from pipeline.arrays.moments import (
    COUNT,
    MEAN,
    TOTAL,
    add_samples,
    deviation,
    mean_and_variance,
    standardise,
)
from pipeline.arrays.values import NUMPY, Array, as_numpy, in_torch
from pipeline.engine.moments import Moments
from pipeline.errors import MissingKeyError
from pipeline.keys import Key, as_key
from pipeline.pickles import Reduced, reduced
from pipeline.specs import TensorSpec

_FLOAT32 = np.dtype(np.float32)


class Statistics:
    """Running means and population variances, which outlive episodes.

    A transform that sets ``self.statistics = Statistics()`` gets moments for each of its
    ``in_keys``, and with them copying, sharing and ``state_dict``. Before the first update the
    mean is 0 and the variance 1. Samples may be tensors or NumPy arrays.

    Args:
        decay: Each update first multiplies the weight of all earlier samples by this.
    """

    def __init__(self, decay: float = 1.0) -> None:
        check_decay(decay)
        self._moments = Moments(float(decay))

    def update(
        self,
        values: Mapping[Key, Array],
        mask: Array | Mapping[Key, Array] = None,
        decay: float | None = None,
    ) -> None:
        """Add samples of shape ``[*batch, *shape]`` by key. One that is not finite is an error.

        Args:
            mask: Bool of shape ``[*batch, 1]`` or ``[*batch]``, true for the samples to add; or
                such masks by key. If it is all false, nothing changes and nothing decays.
            decay: In the place of the object's own.
        """
        moments = self._moments
        decay = moments.decay if decay is None else decay
        samples, masks = {}, {}
        for name, x in values.items():
            key, rows = self._known(name), mask.get(name) if isinstance(mask, Mapping) else mask
            samples[key], batch = x, self._batch_of(key, x)
            if rows is None:
                continue
            if rows.dtype not in (torch.bool, bool) or rows.shape not in (batch, (*batch, 1)):
                raise ValueError(
                    f"The mask needs one bool for each sample of {key!r}, in shape {(*batch, 1)}, "
                    f"but is {rows.dtype} of shape {tuple(rows.shape)}."
                )
            masks[key] = rows.reshape(*batch, 1)
        moments.add(samples, masks, decay)

    def adder(self, key: Key, spec: TensorSpec) -> Callable[[Array, Array, float], None]:
        """Return ``add(x, mask, decay)``, a quicker ``update`` for samples that have this spec."""
        moments, tables = self._moments, self._for_kernels(spec)

        def add(x: Array, mask: Array, decay: float) -> None:
            if mask is not None or type(x) is not ndarray or (table := tables.get(key)) is None:
                self.update({key: x}, mask, decay)
            elif not add_samples.run(table, x, decay):
                moments.refuse(key, x)

        return add

    def standardiser(
        self, key: Key, spec: TensorSpec, centre: bool = True
    ) -> Callable[[Array, float, float | None], Array]:
        """Return ``f(x, eps, clip)``: ``(x - mean) / deviation`` as float32, within ``±clip``.

        Args:
            spec: That of ``x``.
            centre: If false, the mean stays in.
        """
        tables = self._for_kernels(spec)

        def standardised(x: Array, eps: float, clip: float | None) -> Array:
            if type(x) is not ndarray or (table := tables.get(key)) is None:
                return in_torch(functools.partial(on_tensors, eps, clip), x)
            out = np.empty(x.shape, _FLOAT32)
            standardise.run(table, x, out, centre, eps, clip or inf)
            return out

        def on_tensors(eps: float, clip: float | None, x: torch.Tensor) -> torch.Tensor:
            x = x.double() - self.mean(key).to(x.device) if centre else x.double()
            x = x / self.deviation(key, eps, centre).to(x.device)
            return (x if clip is None else x.clamp(-clip, clip)).float()

        return standardised

    def mean_and_deviation(self, key: Key, like: Array) -> tuple[Array, Array]:
        """Return them in float64, of the kind of ``like``. This is quick enough for a hook."""
        table = self._moments.views.get(key)
        if type(like) is not ndarray or table is None or not table[TOTAL, COUNT]:
            return self.mean(key, like), self.var(key, like) ** 0.5
        mean, m2 = table[TOTAL, MEAN:].reshape(2, *self._moments.shapes[key])
        return mean.copy(), np.sqrt(m2 / table[TOTAL, COUNT])

    def _for_kernels(self, spec: TensorSpec) -> Mapping[Key, ndarray]:
        return {} if spec.dtype == torch.float16 else self._moments.views  # Numba lacks float16.

    def _batch_of(self, key: Key, x: Array) -> tuple[int, ...]:
        shape = self._moments.shapes[key]
        batch = x.shape[: max(x.ndim - len(shape), 0)]
        if x.shape[len(batch) :] != shape:
            raise ValueError(
                f"Samples of {key!r} must end in shape {tuple(shape)}, "
                f"but have shape {tuple(x.shape)}."
            )
        return tuple(batch)

    def count(self, key: Key) -> float:
        """Return the number of samples seen, or with decay their total weight."""
        return float(self._moments.tables[self._known(key)][TOTAL, COUNT])

    def mean(self, key: Key, like: Array = None) -> Array:
        """Return the float64 mean of each element of an entry, as an array if ``like`` is one."""
        key = self._known(key)
        return self._shaped(key, mean_and_variance(self._moments.tables[key])[0].clone(), like)

    def var(self, key: Key, like: Array = None) -> Array:
        """Return the population variance of each element of an entry, as ``mean`` does."""
        key = self._known(key)
        return self._shaped(key, mean_and_variance(self._moments.tables[key])[1], like)

    def deviation(self, key: Key, eps: float = 1e-8, centre: bool = True) -> torch.Tensor:
        """Return ``sqrt(var + eps)``, by which a ``standardiser`` divides.

        Without ``centre`` it is at least a tenth of the mean, and while all samples are equal it
        is their size.
        """
        key = self._known(key)
        return self._shaped(key, deviation(self._moments.tables[key], centre, eps), None)

    def _shaped(self, key: Key, values: torch.Tensor, like: Array) -> Array:
        values = values.reshape(self._moments.shapes[key])
        if isinstance(like, NUMPY):
            return as_numpy(values)
        return values if like is None else values.to(like.device)

    def _known(self, name: Key) -> Key:
        key = as_key(name)
        if key not in self._moments.tables:
            raise MissingKeyError(
                f"There are no statistics for {name!r}; the keys are {list(self._moments.tables)}. "
                "A transform gets its statistics when its chain is first used."
            )
        return key

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        moments = self._moments
        # NumPy copies, because multiprocessing would move tensors into shared memory.
        tables = {
            key: (
                np.zeros(table.shape) if table.is_meta else table.cpu().numpy().copy(),
                table.device,
            )
            for key, table in moments.tables.items()
        }
        state = {"decay": moments.decay, "shapes": moments.shapes, "agreed": moments.agreed}
        return reduced(type(self), "pipeline.transforms", state | {"tables": tables})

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
