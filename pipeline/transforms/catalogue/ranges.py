"""Normalising by a range that has been fitted on recorded data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from tensordict import TensorDict

from pipeline.arguments import as_number
from pipeline.arrays import Constant, between, cast
from pipeline.arrays.ranges import Extremes
from pipeline.arrays.values import Array
from pipeline.engine.node import State
from pipeline.engine.statistics import Statistics, moments_of
from pipeline.keys import Frame, Key, Keys, nest
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import action_spec
from pipeline.specs.spec import bounds_of
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.values import check_clip, check_continuous, within_clip
from pipeline.transforms.default_keys import ChoosesMeasurements
from pipeline.transforms.tensor import Function


class _Functions(NamedTuple):
    """For each entry and each action: the key to read, the key to write, and the function."""

    forward: list[tuple[Key, Key, Callable[[Array, float, float | None], Array]]]
    backward: list[tuple[Key, Key, Function]]


class RangeNorm(Transform, ChoosesMeasurements):
    """Maps the range that ``fit`` has found to ``[-1, 1]``, and the policy's actions back.

    The range is per element, and stays as it is in a live env. Values outside it lie on the same
    line, except that the env gets no action beyond its bounds. Entries come out as float32.

    Args:
        in_keys: By default all float measurements, unless ``in_keys_inv`` is given.
        in_keys_inv: The actions to map.
        quantile: The share of the samples that ``fit`` leaves out at each end, rounded up. With 0
            the range is from the minimum to the maximum. If the rest are all equal, their value
            becomes 0, and the median distance of the others from it, or else 1, becomes 1.
        clip: Limit entries and the policy's actions to ``[-clip, clip]``.

    >>> data = TensorDict(x=torch.tensor([10.0, 20.0, 30.0, 40.0, 999.0]), batch_size=[5])
    >>> RangeNorm().fit(data)(data)["x"][1:4].tolist()
    [-1.0, 0.0, 1.0]
    """

    arrays = is_pairwise = True
    settings_that_keep_state = settings_that_keep_meaning = ("quantile",)
    statistics: Statistics
    bound_constants: _Functions

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        quantile: float = 0.01,
        clip: float | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        # Its two samples are the ends of the range, which so has that mean and deviation.
        self.statistics = Statistics()
        self.quantile, self.clip = quantile, clip
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        check_clip(self.clip)
        if as_number("quantile", self.quantile) >= 0.5:
            raise ValueError(
                f"quantile is left out at each end, so it must be below 0.5, not {self.quantile}."
            )

    @property
    def low(self) -> TensorDict:
        """What becomes -1, by the env's key, as a float64 snapshot."""
        return self._end(-1)

    @property
    def high(self) -> TensorDict:
        """What becomes 1, likewise."""
        return self._end(1)

    def _end(self, side: int) -> TensorDict:
        known, keys = self.statistics, moments_of(self.statistics).learned_keys()
        return nest({k: known.mean(k) + side * known.deviation(k, 0) for k in keys}, ()).lock_()

    def fit_statistics(self, read: Callable[[], Iterable[Frame]]) -> None:
        counts: Counter[Key] = Counter()
        for samples in read():
            counts.update({key: len(x) for key, x in samples.items()})
        ranks = {
            k: min(math.ceil(self.quantile * (n - 1)), (n - 1) // 2) for k, n in counts.items()
        }
        extremes = {key: Extremes(rank) for key, rank in ranks.items()}
        for samples in read():
            for key, x in samples.items():
                extremes[key].add(x)
        self.statistics.update({key: each.range() for key, each in extremes.items()})

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys
        if keys.in_keys is not None or keys.in_keys_inv:
            return keys._replace(in_keys=keys.in_keys or ())
        return keys._replace(in_keys=self._float_candidates(specs))

    def _action_pairs(self, specs: FrameSpecs) -> tuple[tuple[Key, Key], ...]:
        return () if specs.recorded else self.bound_keys.action_pairs

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after, pairs = specs, self._action_pairs(specs)
        for key, out in self.key_pairs:
            if key in specs.action_keys:
                raise ValueError(f"{key!r} is an action, so it belongs in in_keys_inv.")
            after = after.with_entry(out, within_clip(self.clip, specs[key], torch.float32))
        after = after.without(*(key for key, _ in pairs if key not in self.out_keys_inv))
        for key, out in pairs:
            check_continuous(spec := action_spec(specs, key))
            after = after.with_action(out, within_clip(self.clip, spec, spec.dtype))
        return after

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        has_work = {"render": self.key_pairs, "inverse": self._action_pairs(specs)}
        return [hook for hook, work in has_work.items() if not work]

    def make_constants(self, specs: FrameSpecs) -> _Functions:
        return _Functions(
            [(k, out, self.statistics.standardiser(k, specs[k])) for k, out in self.key_pairs],
            [(out, k, self._to_env(k, specs[k])) for k, out in self._action_pairs(specs)],
        )

    def _to_env(self, key: Key, spec: TensorSpec) -> Function:
        bounds = [Constant(side, spec.device) for side in bounds_of(spec) or ()]

        def to_env(x: Array) -> Array:
            centre, half = self.statistics.mean_and_deviation(key, x)
            action = cast(cast(x, torch.float64) * half + centre, spec.dtype)
            return between(action, *(side.like(x) for side in bounds)) if bounds else action

        return to_env

    def render(self, frame: Frame, state: State) -> Frame:
        result = frame.copy()
        for key, out, standardised in self.bound_constants.forward:
            result[out] = standardised(frame[key], 0.0, self.clip)
        return result

    def inverse(self, frame: Frame) -> Frame:
        others = frame.copy()
        mapped = {
            key: to_env(others.pop(out)) for out, key, to_env in self.bound_constants.backward
        }
        return others | mapped

    def encode(self, frame: Frame, state: State = None) -> Frame:
        others, mapped = frame.copy(), {}
        for key, out in self.bound_keys.action_pairs:
            centre, half = self.statistics.mean_and_deviation(key, x := others.pop(key))
            exact = (cast(x, torch.float64) - centre) / half
            limited = exact if self.clip is None else exact.clip(-self.clip, self.clip)
            mapped[out] = cast(limited, x.dtype)
        return others | mapped
