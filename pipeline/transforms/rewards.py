"""Transforms that scale, clip or sum the reward, or count it off a target."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from pipeline.arguments import as_number
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.jit import compiled
from pipeline.keys import FIRST, REWARD, Frame, Key, join, path
from pipeline.specs import FrameSpecs, Unbounded
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.values import Clipping, ObservationNorm


class RewardScaling(ObservationNorm):
    """``reward * scale + loc``, or ``(reward - loc) / scale`` if ``standard_normal``."""

    def __init__(
        self,
        loc: Any,
        scale: Any,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        standard_normal: bool = False,
    ) -> None:
        keys = REWARD if in_keys is None else in_keys
        super().__init__(loc, scale, keys, out_keys, standard_normal=standard_normal)


class RewardClipping(Clipping):
    """Clamps the reward to ``[clamp_min, clamp_max]``."""

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(REWARD if in_keys is None else in_keys, out_keys)
        self.clamp_min, self.clamp_max = clamp_min, clamp_max
        self._check_settings()

    def _limits(self) -> tuple[Any, Any]:
        return self.clamp_min, self.clamp_max


class RewardSum(Transform):
    """Adds the episode's return so far, as the float32 observation ``"episode_reward"``.

    It sums the reward as it passes this place in the chain, in float64. For another of
    ``in_keys``, the default output is its name with ``episode_`` in front.
    """

    _pairwise = True

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None) -> None:
        super().__init__(REWARD if in_keys is None else in_keys, out_keys)
        self._keys = self._with_out_keys()
        self._check_settings()

    def _with_out_keys(self) -> Keys:
        in_keys, out_keys, *_ = self._declared
        defaults = (join(path(key)[:-1], f"episode_{path(key)[-1]}") for key in in_keys or ())
        return Keys(in_keys, tuple(defaults) if out_keys is None else out_keys)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        return self._with_out_keys()

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self._pairs():
            after = after.with_entry(out, Unbounded(specs[key].shape, specs[key].device))
        return after

    def update(self, frame: Frame, state: State) -> State:
        return discounted_sums(self.in_keys, frame, state, 1.0)

    def render(self, frame: Frame, state: Any) -> Frame:
        return frame | {out: state[key].float() for key, out in self._pairs()}

    def _kernel(self) -> Hooks:
        pairs = self._pairs()

        def render(frame: Frame, state: Any) -> Frame:
            for key, out in pairs:
                frame[out] = state[key].astype(np.float32)
            return frame

        return Hooks(update=sum_kernel(self, 1.0), render=render)


class TargetReturn(Transform):
    """Adds the return that the policy is to aim for, as the observation ``"target_return"``.

    Args:
        mode: ``"reduce"`` subtracts the episode's rewards so far, and ``"constant"`` does not.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> TransformedEnv(GymEnv("CartPole-v1"), TargetReturn(10)).rollout(3)["target_return"][:, 0]
    tensor([10.,  9.,  8.])
    """

    _settings_that_keep_state = ("target_return",)

    def __init__(
        self,
        target_return: float,
        mode: Literal["reduce", "constant"] = "reduce",
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.target_return, self.mode = target_return, mode
        self._check_settings()

    @property
    def history(self) -> int | None:  # type: ignore[override]
        return None if self.mode == "reduce" else 0

    def _check_settings(self) -> None:
        as_number("target_return", self.target_return, low=-math.inf)
        if self.mode not in ("reduce", "constant"):
            raise ValueError(f'mode must be "reduce" or "constant", but got {self.mode!r}.')

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        in_keys = self._declared.in_keys or (REWARD,)
        defaults = tuple(join(path(key)[:-1], "target_return") for key in in_keys)
        keys = Keys(in_keys, self._declared.out_keys or defaults)
        self._check_pairs(keys)
        return keys if self.mode == "reduce" else keys._replace(in_keys=())

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after, sources = specs, dict(zip(self.out_keys, self.in_keys))
        for out in self.out_keys:
            spec = specs[sources.get(out, REWARD)]
            after = after.with_entry(out, Unbounded(spec.shape, spec.device))
        return after

    def update(self, frame: Frame, state: State) -> State:
        return discounted_sums(self.in_keys, frame, state, 1.0)

    def render(self, frame: Frame, state: Any) -> Frame:
        sums = {out: state[key] for key, out in self._pairs()}
        zeros = torch.zeros_like(frame[FIRST], dtype=torch.float64)
        return frame | {k: (self.target_return - sums.get(k, zeros)).float() for k in self.out_keys}


def discounted_sums(keys: list[Key], frame: Frame, state: State, gamma: float) -> State:
    """Return the episode's running sum of each key, in float64."""
    if state is None:
        return {key: torch.zeros_like(frame[key], dtype=torch.float64) for key in keys}
    return {key: state[key] * gamma + frame[key] for key in keys}


def sum_kernel(transform: Transform, gamma: float) -> Callable[[Frame, State], State]:
    """Return ``discounted_sums`` for NumPy arrays."""
    specs, keys, add = transform.input_specs, transform.in_keys, compiled(_discount_and_add)
    assert specs is not None
    discount = float(gamma)
    halves = any(specs[key].dtype == torch.float16 for key in keys)  # Numba has no such type.

    def update(frame: Frame, state: State) -> State:
        sums = {}
        for key in keys:
            x = frame[key]
            total = sums[key] = np.zeros(x.shape)
            if state is not None:
                add(state[key], discount, x.astype(np.float64) if halves else x, total)
        return sums

    return update


def _discount_and_add(sums: np.ndarray, gamma: float, added: np.ndarray, out: np.ndarray) -> None:
    """Kernel: ``out = sums * gamma + added``."""
    old, x, new = sums.ravel(), added.ravel(), out.ravel()
    for i in range(new.size):
        new[i] = old[i] * gamma + x[i]
