"""Transforms that normalise by running statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import TensorDict

from pipeline.arrays.values import Array
from pipeline.engine.node import EpisodeState, State
from pipeline.engine.ownership import holder_of
from pipeline.engine.statistics import Statistics, check_decay, moments_of
from pipeline.keys import FIRST, REWARD, Frame, Key, Keys, nest
from pipeline.specs import FrameSpecs
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.rewards import discounted_sums
from pipeline.transforms.catalogue.values import ObservationNorm, check_clip, within_clip
from pipeline.transforms.compose import Compose
from pipeline.transforms.default_keys import ChoosesMeasurements
from pipeline.transforms.guarded_values import watched


def _refuse_write() -> NoReturn:
    raise TypeError(
        "loc and scale are snapshots, so a write would not reach the statistics. Work on "
        "their clone(), or take to_observation_norm() for values that you can set."
    )


class _Functions(NamedTuple):
    """What a running norm works out from its keys.

    Attributes:
        key, add: If there is one key, that and what adds its samples. Several are added in one
            ``update``, so that all are or none is.
        not_first: The keys that mean nothing on a first frame, unless it is shown none anyway.
        each: For each key, its output key and what standardises it.
    """

    key: Key
    add: Callable[[Array, Array, float], None] | None
    not_first: list[Key]
    each: list[tuple[Key, Key, Callable[[Array, float, float | None], Array]]]


class _RunningNorm(Transform):
    """Divides by a running deviation, after subtracting the running mean if ``_centre``."""

    arrays = is_pairwise = True
    _centre = True
    settings_that_keep_state: tuple[str, ...] = ("decay",)
    settings_that_keep_meaning = ("decay",)
    statistics: Statistics
    bound_constants: _Functions

    def __init__(
        self, in_keys: KeyList, out_keys: KeyList, decay: float, eps: float, clip: float | None
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.statistics = Statistics(decay)
        self.decay, self.eps, self.clip = float(decay), eps, clip

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "decay":  # For a subclass that calls statistics.update.
            moments_of(self.statistics).decay = value

    def check_settings(self) -> None:
        super().check_settings()
        check_decay(self.decay)
        check_clip(self.clip)
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and at least 0, but got {self.eps}.")

    @property
    def scale(self) -> TensorDict:
        """What it divides by, by input key, as a read-only float64 snapshot."""
        return self._by_key(self._deviation)

    def _deviation(self, key: Key) -> torch.Tensor:
        return self.statistics.deviation(key, self.eps, self._centre)

    def _by_key(self, read: Callable[[Key], torch.Tensor]) -> TensorDict:
        snapshots = {key: watched(read(key), _refuse_write) for key, _ in self._known_pairs()}
        return nest(snapshots, ()).lock_()

    def _known_pairs(self) -> list[tuple[Key, Key]]:
        holder, moments = holder_of(self), moments_of(self.statistics)
        if holder is not None:
            holder.resolves()
        # A copy that has never run itself still shows the statistics that it shares or loaded.
        keys = self.in_keys or moments.learned_keys()
        return [p for p in zip(keys, self.out_keys or keys) if p[0] in moments.tables]

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self.key_pairs:
            after = after.with_entry(out, within_clip(self.clip, specs[key], torch.float32))
        return after

    def make_constants(self, specs: FrameSpecs) -> _Functions:
        statistics, keys = self.statistics, self.in_keys
        of_transition = [key for key in keys if key in (REWARD, *specs.action_keys)]
        functions = {key: statistics.standardiser(key, specs[key], self._centre) for key in keys}
        return _Functions(
            key=keys[0] if keys else REWARD,
            add=statistics.adder(keys[0], specs[keys[0]]) if len(keys) == 1 else None,
            not_first=of_transition if of_transition != keys else [],
            each=[(key, out, functions[key]) for key, out in self.key_pairs],
        )

    def render(self, frame: Frame, state: State) -> Frame:
        result = frame.copy()
        for key, out, standardised in self.bound_constants.each:
            result[out] = standardised(frame[key], self.eps, self.clip)
        return result


class VecNorm(_RunningNorm, ChoosesMeasurements):
    """Normalises to ``(x - mean) / sqrt(var + eps)``, as float32, by exact running moments.

    The moments are per element, in float64, over every env of the batch. Each frame is counted
    once, before it is normalised. ``loc`` and ``scale`` show what it subtracts and divides by, as
    read-only snapshots by key, and ``to_observation_norm()`` fixes them.

    Args:
        in_keys: By default all float observations but masks, records of rewards and a policy's
            memory.
        decay: Each update first multiplies the weight of earlier samples by this.
        clip: Limit the result to ``[-clip, clip]``.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), norm := VecNorm())
    >>> _ = env.rollout(5)
    >>> norm.loc["observation"].shape, norm.statistics.count("observation")
    (torch.Size([4]), 6.0)
    """

    arrays = True

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        *,
        decay: float = 1.0,
        eps: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, decay, eps, clip)
        self.check_settings()

    @property
    def loc(self) -> TensorDict:
        """The mean by input key, as a read-only float64 snapshot."""
        return self._by_key(self.statistics.mean)

    def to_observation_norm(self) -> Transform:
        """Return an ``ObservationNorm`` fixed at today's statistics; for several keys, a chain."""
        pairs = self._known_pairs()
        if not pairs:
            raise RuntimeError("This VecNorm has no statistics yet. Run it in an env first.")
        norms = [
            ObservationNorm(
                self.statistics.mean(key),
                self._deviation(key),
                [key],
                [out],
                standard_normal=True,
                clip=self.clip,
                dtype=torch.float32,
            )
            for key, out in pairs
        ]
        return norms[0] if len(norms) == 1 else Compose(*norms)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        if self.declared_keys.in_keys is not None:
            return self.declared_keys
        return self.declared_keys._replace(in_keys=self._float_candidates(specs))

    def learn(self, frame: Frame, state: State, mask: Array = None) -> None:
        key, add, not_first, _ = self.bound_constants
        if add is not None:
            return add(frame[key], mask, self.decay)
        masks = dict.fromkeys(self.in_keys, mask)
        for key in not_first:
            masks[key] = ~frame[FIRST] if mask is None else mask & ~frame[FIRST]
        self.statistics.update({key: frame[key] for key in masks}, masks, self.decay)


class RewardNorm(_RunningNorm):
    """Divides the reward by the running deviation of the discounted return.

    The return starts again with each episode. While all returns are equal, it divides by their
    size, so a first reward comes out as 1 or -1. Later the deviation counts as at least a tenth of
    the mean. Its ``history`` is 0, as the output depends on the statistics alone.

    Args:
        gamma: The discount of the return.
        in_keys: By default, the reward.
        decay: Each update first multiplies the weight of earlier samples by this.
        clip: Limit the result to ``[-clip, clip]``.
    """

    arrays = True
    _centre = False
    settings_that_keep_state = ("decay", "eps", "clip")
    history = 0  # The return feeds the statistics, and the output depends on those alone.

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        in_keys: KeyList = REWARD,
        out_keys: KeyList = None,
        decay: float = 1.0,
        eps: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        super().__init__(REWARD if in_keys is None else in_keys, out_keys, decay, eps, clip)
        self.gamma = gamma
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, but got {self.gamma}.")

    def update(self, frame: Frame, state: State) -> State:
        return discounted_sums(self.key_pairs, frame, state, self.gamma)

    def learn(self, frame: Frame, state: EpisodeState, mask: Array = None) -> None:
        key, add, _, _ = self.bound_constants
        if add is not None:
            return add(state[key], mask, self.decay)
        self.statistics.update(state, mask, self.decay)
