"""Transforms that bring earlier frames into the current one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import torch

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import cast, cat, full_like, library_of, push_frame, where
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import FIRST, Frame, Key, Keys, join, path
from pipeline.specs import Binary, Categorical, FrameSpecs, OneHot, TensorSpec
from pipeline.specs.frame import action_spec, check_size, chosen_actions
from pipeline.specs.spec import bounds_of, compact, including, reshaped, within
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.entries import check_fill
from pipeline.transforms.default_keys import or_one_observation
from pipeline.transforms.settings import check_dim


class CatFrames(Transform):
    """Concatenates the last ``N`` frames along ``dim``, oldest first.

    Its ``history`` is ``N - 1``.

    Args:
        dim: Counted from the right. An entry of length ``d`` there gets length ``N * d``.
        in_keys: By default, the one measurement that has this dimension.
        padding: What stands in for frames before the episode: the first frame (``"same"``), or
            ``padding_value`` (``"constant"``).

    >>> from tensordict import TensorDict
    >>> data = TensorDict(x=torch.tensor([[1], [2], [3]]), batch_size=[3], names=["time"])
    >>> CatFrames(N=2, dim=-1)(data)["x"].tolist()
    [[1, 1], [1, 2], [2, 3]]
    """

    arrays = is_pairwise = True

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        padding: Literal["same", "constant"] = "same",
        padding_value: float = 0,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.N, self.dim, self.padding, self.padding_value = N, dim, padding, padding_value
        self.check_settings()

    @property
    def history(self) -> int:  # type: ignore[override]
        return self.N - 1

    def check_settings(self) -> None:
        super().check_settings()
        as_count("N", self.N, limit=limits.FRAMES)
        check_dim("dim", self.dim)
        if self.padding not in ("same", "constant"):
            raise ValueError(f'padding must be "same" or "constant", but got {self.padding!r}.')
        if self.padding == "same" and self.padding_value != 0:
            raise ValueError('padding_value has no effect without padding="constant".')

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        takes = f"observation that has a dim {self.dim}"
        return or_one_observation(self.declared_keys, specs, lambda x: x.ndim >= -self.dim, takes)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self.key_pairs:
            spec = specs.observed(key)
            if spec.ndim < -self.dim:
                raise ValueError(
                    f"{key!r} has shape {tuple(spec.shape)}, which has no dim {self.dim}. "
                    "UnsqueezeTransform adds one."
                )
            spec = self._stacked(key, spec)
            if self.padding == "constant":
                check_fill("padding_value", self.padding_value, spec)
                spec = including(spec, self.padding_value)
            after = after.with_entry(out, spec)
        return after

    def _stacked(self, key: Key, spec: TensorSpec) -> TensorSpec:
        shape, bounds = list(spec.shape), bounds_of(spec)
        shape[self.dim] *= self.N
        limits.check_limit(f"The stacked length of {key!r}", shape[self.dim], limits.STACKED_LENGTH)
        check_size(key, shape)
        if bounds is None or isinstance(spec, (Binary, Categorical)):
            return reshaped(spec, shape)
        return within([self._repeated(side) for side in bounds], shape, spec.device, spec.dtype)

    def _repeated(self, bound: torch.Tensor) -> torch.Tensor:
        """Return a bound for the stack. One that is the same all along ``dim`` takes no memory."""
        bound = compact(bound)
        if bound.shape[self.dim] == 1:
            return bound
        if bound.numel() > 1024 and (bound == bound.narrow(self.dim, 0, 1)).all():
            return bound.narrow(self.dim, 0, 1)
        return torch.cat([bound] * self.N, self.dim)

    def update(self, frame: Frame, state: State) -> State:
        stacks = {}
        for key, _ in self.key_pairs:
            x = frame[key]
            if state is not None:
                stacks[key] = push_frame(state[key], x, self.dim)
            else:
                padding = x if self.padding == "same" else full_like(x, self.padding_value)
                stacks[key] = cat([padding] * (self.N - 1) + [x], self.dim)
        return stacks

    def state_after(self, state: EpisodeState, frames: Sequence[Frame]) -> State:
        """Return the state after a window of frames at once, given that after the first."""
        stacks = {}
        for key in self.in_keys:
            parts = [frame[key] for frame in frames]
            if self.padding == "constant":
                for t, later in enumerate(frames[1:]):
                    padding = full_like(parts[t], self.padding_value)
                    parts[t] = where(later[FIRST], padding, parts[t])
            stacks[key] = cat(parts, self.dim)
        return stacks

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        result = frame.copy()
        for key, out in self.key_pairs:
            result[out] = state[key]
        return result


class TimeMaxPool(Transform):
    """Takes the maximum of each element over the last ``T`` frames of the episode.

    By default it takes the one measurement. Its ``history`` is ``T - 1``.
    """

    arrays = is_pairwise = True

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None, T: int = 1) -> None:
        super().__init__(in_keys, out_keys)
        self.T = T
        self.check_settings()

    @property
    def history(self) -> int:  # type: ignore[override]
        return self.T - 1

    def check_settings(self) -> None:
        super().check_settings()
        as_count("T", self.T, limit=limits.FRAMES)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        return or_one_observation(self.declared_keys, specs)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self.key_pairs:
            spec = specs.observed(key)
            if isinstance(spec, OneHot):
                spec = Binary(None, spec.shape, spec.device, spec.dtype)
            after = after.with_entry(out, spec)
        return after

    # The state is the last T frames by (key, age).

    def update(self, frame: Frame, state: State) -> State:
        return {
            (key, age): frame[key] if state is None or age == 0 else state[key, age - 1]
            for key in self.in_keys
            for age in range(self.T)
        }

    def state_after(self, state: EpisodeState, frames: Sequence[Frame]) -> State:
        """Return the state after a window of frames at once, given that after the first."""
        return {(key, age): frames[-1 - age][key] for key in self.in_keys for age in range(self.T)}

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        pooled, maximum = {}, library_of(frame[FIRST]).maximum
        for key, out in self.key_pairs:
            most = functools.reduce(maximum, [state[key, age] for age in range(self.T)])
            pooled[out] = cast(most, frame[key].dtype)
        return frame | pooled


class LastAction(Transform):
    """Adds the action that led to a frame as an observation, which is zero on a first frame.

    It is the action as it passes this place in the chain. Its ``history`` is 1.

    Args:
        in_keys: By default, all actions.
        out_keys: By default ``"last_action"``, and ``("last_action", ...)`` for nested actions.
    """

    history = 1
    arrays = is_pairwise = True

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None) -> None:
        super().__init__(in_keys, out_keys)
        self.check_settings()

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys.in_keys
        if keys is None:
            keys = tuple(chosen_actions(specs))
        if not keys:
            raise ValueError("There is no action to copy.")
        defaults: tuple[Key, ...] = tuple(join("last_action", path(key)[1:]) for key in keys)
        return Keys(keys, self.declared_keys.out_keys or defaults)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self.key_pairs:
            action_spec(specs, key)
            after = after.with_entry(out, specs.observed(key))
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {out: frame[key] for key, out in self.key_pairs}
