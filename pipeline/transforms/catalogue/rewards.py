"""Transforms that scale, clip or sum the reward, or count it off a target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch

from pipeline.arguments import as_number
from pipeline.arrays import add_discounted, cast, zeros_like
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import FIRST, REWARD, Frame, Key, Keys, join, path
from pipeline.specs import FrameSpecs, Unbounded
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.values import Clipping, Numbers, ObservationNorm
from pipeline.transforms.settings import check_pairs


class RewardScaling(ObservationNorm):
    """``reward * scale + loc``, or ``(reward - loc) / scale`` if ``standard_normal``.

    It is an ``ObservationNorm`` whose ``in_keys`` are by default the reward.
    """

    def __init__(
        self,
        loc: Numbers,
        scale: Numbers,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        standard_normal: bool = False,
    ) -> None:
        keys = REWARD if in_keys is None else in_keys
        super().__init__(loc, scale, keys, out_keys, standard_normal=standard_normal)


class RewardClipping(Clipping):
    """Clamps the reward to ``[clamp_min, clamp_max]``.

    One of the limits may be left out. ``in_keys`` can name other entries in the reward's place.
    """

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(REWARD if in_keys is None else in_keys, out_keys)
        self.clamp_min, self.clamp_max = clamp_min, clamp_max
        self.check_settings()

    def _limits(self) -> tuple[float | None, float | None]:
        return self.clamp_min, self.clamp_max


class RewardSum(Transform):
    """Adds the episode's return so far, as the float32 observation ``"episode_reward"``.

    It sums the reward as it passes this place in the chain, in float64, so put it first for the
    raw return. For another of ``in_keys``, the default output is its name with ``episode_`` in
    front. Its history is the whole episode.
    """

    arrays = is_pairwise = True

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None) -> None:
        super().__init__(REWARD if in_keys is None else in_keys, out_keys)
        vars(self).update(bound_keys=(keys := self._with_out_keys()), key_pairs=keys.pairs)
        self.check_settings()

    def _with_out_keys(self) -> Keys:
        in_keys, out_keys, *_ = self.declared_keys
        defaults = (join(path(key)[:-1], f"episode_{path(key)[-1]}") for key in in_keys or ())
        return Keys(in_keys, tuple(defaults) if out_keys is None else out_keys)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        return self._with_out_keys()

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self.key_pairs:
            after = after.with_entry(out, Unbounded(specs[key].shape, specs[key].device))
        return after

    def update(self, frame: Frame, state: State) -> State:
        return discounted_sums(self.key_pairs, frame, state, 1.0)

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        result = frame.copy()
        for key, out in self.key_pairs:
            result[out] = cast(state[key], torch.float32)
        return result


class TargetReturn(Transform):
    """Adds the return that the policy is to aim for, as the observation ``"target_return"``.

    By default it reads the reward. With ``mode="reduce"``, its history is the whole episode.

    Args:
        mode: ``"reduce"`` subtracts the episode's rewards so far, and ``"constant"`` does not.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> TransformedEnv(GymEnv("CartPole-v1"), TargetReturn(10)).rollout(3)["target_return"][:, 0]
    tensor([10.,  9.,  8.])
    """

    arrays = True
    settings_that_keep_state = ("target_return",)

    def __init__(
        self,
        target_return: float,
        mode: Literal["reduce", "constant"] = "reduce",
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.target_return, self.mode = target_return, mode
        self.check_settings()

    @property
    def history(self) -> int | None:  # type: ignore[override]
        return None if self.mode == "reduce" else 0

    def check_settings(self) -> None:
        as_number("target_return", self.target_return, low=-math.inf)
        if self.mode not in ("reduce", "constant"):
            raise ValueError(f'mode must be "reduce" or "constant", but got {self.mode!r}.')

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        in_keys = self.declared_keys.in_keys or (REWARD,)
        defaults = tuple(join(path(key)[:-1], "target_return") for key in in_keys)
        keys = Keys(in_keys, self.declared_keys.out_keys or defaults)
        check_pairs(self, keys)
        return keys if self.mode == "reduce" else keys._replace(in_keys=())

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after, sources = specs, dict(zip(self.out_keys, self.in_keys))
        for out in self.out_keys:
            spec = specs[sources.get(out, REWARD)]
            after = after.with_entry(out, Unbounded(spec.shape, spec.device))
        return after

    def update(self, frame: Frame, state: State) -> State:
        return discounted_sums(self.key_pairs, frame, state, 1.0)

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        sums: Frame = dict.fromkeys(self.out_keys, zeros_like(frame[FIRST], torch.float64))
        sums |= {out: state[key] for key, out in self.key_pairs}
        return frame | {key: cast(self.target_return - x, torch.float32) for key, x in sums.items()}


def discounted_sums(
    pairs: Sequence[tuple[Key, Key]], frame: Frame, state: State, gamma: float
) -> State:
    """Return the episode's running sum of each input key, in float64."""
    sums = {}
    for key, _ in pairs:
        x = frame[key]
        sums[key] = (
            zeros_like(x, torch.float64) if state is None else add_discounted(state[key], gamma, x)
        )
    return sums
