"""Transforms that bring earlier frames into the current one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import put
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.jit import compiled
from pipeline.keys import FIRST, Frame, Key, join, path
from pipeline.specs import Binary, Categorical, FrameSpecs, OneHot, TensorSpec
from pipeline.specs.frame import check_size, chosen_actions
from pipeline.specs.spec import bounds_of, compact, including, reshaped, within
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.tensor import (
    action_spec,
    check_dim,
    one_observation,
)


class CatFrames(Transform):
    """Concatenates the last ``N`` frames along ``dim``, oldest first.

    Args:
        dim: Counted from the right. An entry of length ``d`` there gets length ``N * d``.
        in_keys: By default, the one observation that has this dimension.
        padding: What stands in for frames before the episode: the first frame (``"same"``), or
            ``padding_value`` (``"constant"``).

    >>> from tensordict import TensorDict
    >>> data = TensorDict(x=torch.tensor([[1], [2], [3]]), batch_size=[3], names=["time"])
    >>> CatFrames(N=2, dim=-1)(data)["x"].tolist()
    [[1, 1], [1, 2], [2, 3]]
    """

    _pairwise = True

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
        self._check_settings()

    @property
    def history(self) -> int:  # type: ignore[override]
        return self.N - 1

    def _check_settings(self) -> None:
        super()._check_settings()
        as_count("N", self.N, limit=limits.FRAMES)
        check_dim("dim", self.dim)
        if self.padding not in ("same", "constant"):
            raise ValueError(f'padding must be "same" or "constant", but got {self.padding!r}.')
        if self.padding == "same" and self.padding_value != 0:
            raise ValueError('padding_value has no effect without padding="constant".')

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        if self._declared.in_keys is not None:
            return self._declared
        takes = f"observation that has a dim {self.dim}"
        key = one_observation(specs, lambda spec: spec.ndim >= -self.dim, takes)
        return self._declared._replace(in_keys=(key,))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self._pairs():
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
        for key in self.in_keys:
            x = frame[key]
            if state is None:
                pad = x if self.padding == "same" else filled_like(x, self.padding_value)
                older = [pad] * (self.N - 1)
            else:
                length = x.shape[self.dim]
                older = [state[key].narrow(self.dim, length, (self.N - 1) * length)]
            stacks[key] = torch.cat([*older, x], self.dim)
        return stacks

    def state_after(self, state: State, frames: Sequence[Frame]) -> State:
        """Return the state after a window of frames at once, given that after the first."""
        stacks = {}
        for key in self.in_keys:
            parts = [frame[key] for frame in frames]
            for t, later in enumerate(frames[1:] if self.padding == "constant" else ()):
                parts[t] = put(parts[t], later[FIRST][..., 0], self.padding_value)
            stacks[key] = np.concatenate(parts, self.dim)
        return stacks

    def render(self, frame: Frame, state: Any) -> Frame:
        return frame | {out: state[key] for key, out in self._pairs()}

    def _kernel(self) -> Hooks | None:
        specs, pairs, count, dim = self.input_specs, self._pairs(), self.N, self.dim
        assert specs is not None
        blocks = [(key, specs[key].shape[dim:].numel()) for key in self.in_keys]
        if any(specs[key].dtype == torch.float16 or not size for key, size in blocks):
            return None
        fill = None if self.padding == "same" else self.padding_value
        shift = compiled(_shift_in)

        def update(frame: Frame, state: State) -> State:
            stacks = {}
            for key, size in blocks:
                x = frame[key]
                if state is None:
                    pad = x if fill is None else np.full_like(x, fill)
                    stacks[key] = np.concatenate([pad] * (count - 1) + [x], dim)
                else:
                    old = state[key]
                    new = stacks[key] = np.empty(old.shape, old.dtype)
                    shift(old, x, new, size, count)
            return stacks

        def render(frame: Frame, state: Any) -> Frame:
            for key, out in pairs:
                frame[out] = state[key]
            return frame

        return Hooks(update=update, render=render)


def _shift_in(
    stack: np.ndarray, newest: np.ndarray, out: np.ndarray, size: int, count: int
) -> None:
    """Kernel: in each run of ``count`` blocks of ``size``, drop the first and append a new one."""
    old, x, new = stack.ravel(), newest.ravel(), out.ravel()
    moved, kept = new[: new.size - size], old[size:]
    for i in range(moved.size):
        moved[i] = kept[i]
    for run in range(x.size // size):
        target, source = np.uint64((run * count + count - 1) * size), np.uint64(run * size)
        for j in range(np.uint64(size)):
            new[target + j] = x[source + j]


class TimeMaxPool(Transform):
    """Takes the maximum of each element over the last ``T`` frames of the episode."""

    _pairwise = True

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None, T: int = 1) -> None:
        super().__init__(in_keys, out_keys)
        self.T = T
        self._check_settings()

    @property
    def history(self) -> int:  # type: ignore[override]
        return self.T - 1

    def _check_settings(self) -> None:
        super()._check_settings()
        as_count("T", self.T, limit=limits.FRAMES)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        if self._declared.in_keys is not None:
            return self._declared
        return self._declared._replace(in_keys=(one_observation(specs, bool, "observation"),))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self._pairs():
            spec = specs.observed(key)
            if isinstance(spec, OneHot):
                spec = Binary(None, spec.shape, spec.device, spec.dtype)
            after = after.with_entry(out, spec)
        return after

    # The state is the last T frames by (key, age). Only the maximum differs for NumPy arrays.

    def update(self, frame: Frame, state: State) -> State:
        return {
            (key, age): frame[key] if state is None or age == 0 else state[key, age - 1]
            for key in self.in_keys
            for age in range(self.T)
        }

    def state_after(self, state: State, frames: Sequence[Frame]) -> State:
        """Return the state after a window of frames at once, given that after the first."""
        return {(key, age): frames[-1 - age][key] for key in self.in_keys for age in range(self.T)}

    def render(self, frame: Frame, state: State) -> Frame:
        return self._pooled(frame, state, torch.maximum)

    def _pooled(self, frame: Frame, state: Any, maximum: Any) -> Frame:
        pooled = {}
        for key, out in self._pairs():
            pooled[out] = state[key, 0]
            for age in range(1, self.T):
                pooled[out] = maximum(pooled[out], state[key, age])
        return frame | pooled

    def _kernel(self) -> Hooks:
        def render(frame: Frame, state: State) -> Frame:
            return self._pooled(frame, state, lambda a, b: np.asarray(np.maximum(a, b)))

        return Hooks(update=self.update, render=render)


class LastAction(Transform):
    """Adds the action that led to a frame as an observation, which is zero on a first frame.

    It is the action as it passes this place in the chain.

    Args:
        in_keys: By default, all actions.
        out_keys: By default ``"last_action"``, and ``("last_action", ...)`` for nested actions.
    """

    history = 1
    _pairwise = _lagged = True

    def __init__(self, in_keys: KeyList = None, out_keys: KeyList = None) -> None:
        super().__init__(in_keys, out_keys)
        self._check_settings()

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        keys = self._declared.in_keys
        if keys is None:
            keys = tuple(chosen_actions(specs))
        if not keys:
            raise ValueError("There is no action to copy.")
        defaults: tuple[Key, ...] = tuple(join("last_action", path(key)[1:]) for key in keys)
        return Keys(keys, self._declared.out_keys or defaults)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key, out in self._pairs():
            action_spec(specs, key)
            after = after.with_entry(out, specs.observed(key))
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {out: frame[key] for key, out in self._pairs()}

    def _kernel(self) -> Hooks:
        return self._hooks()


def filled_like(x: torch.Tensor, value: Any) -> torch.Tensor:
    """In a compiled env, a value that follows a schedule comes as a tensor."""
    if isinstance(value, torch.Tensor):
        return value.to(x.dtype).expand_as(x).clone()
    return torch.full_like(x, value)


def check_fill(name: str, value: float, spec: TensorSpec) -> None:
    held = torch.tensor(value, dtype=torch.float64).to(spec.dtype).item()
    if not spec.dtype.is_floating_point and held != value:
        raise ValueError(f"{name} {value} cannot be held in dtype {spec.dtype}.")
