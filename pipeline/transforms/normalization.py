"""Transforms that normalise by running statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict

from pipeline.engine.faults import without
from pipeline.engine.host_stage import skipping_first_frames
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.jit import compiled
from pipeline.keys import FIRST, REWARD, Frame, Key, nest
from pipeline.specs import Bounded, FrameSpecs, Unbounded
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.compose import Compose
from pipeline.transforms.guarded_values import watched
from pipeline.transforms.moments import LEAST_VARIANCE, NO_VARIANCE, standardise
from pipeline.transforms.ownership import holder_of
from pipeline.transforms.rewards import discounted_sums, sum_kernel
from pipeline.transforms.statistics import Statistics, check_decay, moments_of
from pipeline.transforms.values import ObservationNorm, check_clip


def _refuse_write() -> NoReturn:
    raise TypeError(
        "loc and scale are snapshots, so a write would not reach the statistics. Work on "
        "their clone(), or take to_observation_norm() for values that you can set."
    )


class _RunningNorm(Transform):
    """Divides by a running deviation, after subtracting the running mean if ``_centre``."""

    _pairwise = True
    _centre = True
    _settings_that_keep_state: tuple[str, ...] = ("decay",)
    _settings_that_keep_meaning = ("decay",)
    statistics: Statistics

    def __init__(
        self, in_keys: KeyList, out_keys: KeyList, decay: float, eps: float, clip: float | None
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.statistics = Statistics(decay)
        self.decay, self.eps, self.clip = float(decay), eps, clip

    def _change_setting(self, name: str, value: Any) -> None:
        super()._change_setting(name, value)
        if name == "decay":  # For a subclass that calls statistics.update.
            moments_of(self.statistics).decay = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Before 0.3.0, only the statistics had the decay.
        super().__setstate__({"decay": moments_of(state["statistics"]).decay} | state)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_decay(self.decay)
        check_clip(self.clip)
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and at least 0, but got {self.eps}.")

    @property
    def scale(self) -> TensorDict:
        """What it divides by, by input key, as a read-only float64 snapshot."""
        return self._by_key(self._deviation)

    def _deviation(self, key: Key) -> torch.Tensor:
        var = self.statistics.var(key)
        if not self._centre:
            square = self.statistics.mean(key).square()
            var = square.where(var <= NO_VARIANCE * square, var.maximum(LEAST_VARIANCE * square))
        return (var + self.eps).sqrt()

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
        for key, out in self._pairs():
            shape, device = specs[key].shape, specs[key].device
            clip = self.clip
            spec = Unbounded(shape, device) if clip is None else Bounded(-clip, clip, shape, device)
            after = after.with_entry(out, spec)
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {out: self._normalised(key, frame[key]) for key, out in self._pairs()}

    def _normalised(self, key: Key, x: torch.Tensor) -> torch.Tensor:
        x = x.double()
        if self._centre:
            x = x - self.statistics.mean(key).to(x.device)
        x = x / self._deviation(key).to(x.device)
        return (x if self.clip is None else x.clamp(-self.clip, self.clip)).float()

    def _render_kernel(self) -> Callable[[Frame, State], Frame] | None:
        specs, views = self.input_specs, moments_of(self.statistics).views
        assert specs is not None
        dtypes = {specs[key].dtype for key in self.in_keys}
        if torch.float16 in dtypes or not views.keys() >= set(self.in_keys):
            return None
        kernel = compiled(standardise)
        entries = [(key, out, specs[key].shape.numel()) for key, out in self._pairs()]
        centre, eps, clip = self._centre, float(self.eps), float(self.clip or math.inf)

        def render(frame: Frame, state: State) -> Frame:
            given = frame.copy() if len(entries) > 1 else frame
            for key, out, size in entries:
                x = given[key]
                y = frame[out] = np.empty(x.shape, np.float32)
                kernel(views[key], x, y, size, centre, eps, clip)
            return frame

        return render


class VecNorm(_RunningNorm):
    """Normalises to ``(x - mean) / sqrt(var + eps)``, as float32, by exact running moments.

    The moments are per element, in float64, over every env of the batch. Each frame is counted
    once, before it is normalised.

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

    _spares_by_default = True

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
        self._check_settings()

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

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        if self._declared.in_keys is not None:
            return self._declared
        keys = tuple(key for key in self._candidates(specs) if specs[key].dtype.is_floating_point)
        if not keys:
            raise ValueError("There is no float observation to normalise. Pass in_keys.")
        return self._declared._replace(in_keys=keys)

    def learn(self, frame: Frame, state: State, mask: torch.Tensor | None = None) -> None:
        masks = dict.fromkeys(self.in_keys, mask)
        for key in self._keys_without_first_frames():
            masks[key] = ~frame[FIRST] if mask is None else without(mask, frame[FIRST])
        moments_of(self.statistics).add_tensors(
            {key: frame[key] for key in masks}, masks, self.decay
        )

    def _keys_without_first_frames(self) -> list[Key]:
        """The reward and the action mean nothing on a first frame."""
        assert self.input_specs is not None
        return [key for key in self.in_keys if key in (REWARD, *self.input_specs.action_keys)]

    def _kernel(self) -> Hooks | None:
        render, moments, keys = self._render_kernel(), moments_of(self.statistics), self.in_keys
        if render is None:
            return None
        decay = float(self.decay)
        if len(keys) == 1:  # If it is the reward or an action, the executor skips first frames.
            return Hooks(learn=moments.learner(keys[0], decay, from_state=False), render=render)
        later_keys = self._keys_without_first_frames()

        def learn(frame: Frame, state: State) -> None:
            samples = {key: frame[key] for key in keys if key not in later_keys}
            if later_keys:
                add = skipping_first_frames(
                    lambda f, _: samples.update({k: f[k] for k in later_keys})
                )
                add(frame, None)
            moments.add_arrays(samples, decay)

        return Hooks(learn=learn, render=render)


class RewardNorm(_RunningNorm):
    """Divides the reward by the running deviation of the discounted return.

    The return starts again with each episode. While all returns are equal, it divides by their
    size, so a first reward comes out as 1 or -1. Later the deviation counts as at least a tenth of
    the mean.

    Args:
        gamma: The discount of the return.
        decay: Each update first multiplies the weight of earlier samples by this.
        clip: Limit the result to ``[-clip, clip]``.
    """

    _centre = False
    _settings_that_keep_state = ("decay", "eps", "clip")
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
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, but got {self.gamma}.")

    def update(self, frame: Frame, state: State) -> State:
        return discounted_sums(self.in_keys, frame, state, self.gamma)

    def learn(self, frame: Frame, state: Any, mask: torch.Tensor | None = None) -> None:
        moments_of(self.statistics).add_tensors(state, dict.fromkeys(state, mask), self.decay)

    def _kernel(self) -> Hooks | None:
        keys, moments, decay = self.in_keys, moments_of(self.statistics), float(self.decay)
        update = sum_kernel(self, self.gamma)

        def learn(frame: Frame, state: Any) -> None:
            moments.add_arrays(state, decay)

        render = self._render_kernel()
        if render is not None and len(keys) == 1:
            return Hooks(update, moments.learner(keys[0], decay, from_state=True), render)
        return render and Hooks(update, learn, render)
