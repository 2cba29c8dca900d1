"""A policy that chooses several consecutive actions at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import cat, where, zeros_like
from pipeline.arrays.values import Array
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import ACTION, FIRST, Frame, Key, Keys, is_under
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import action_spec, check_size, chosen_actions
from pipeline.specs.spec import clipped_to, effective, mask_key_of, reshaped
from pipeline.transforms.base import KeyList, Transform

_PLAYED = "_played"


class ActionChunk(Transform):
    """Lets the policy give ``n`` consecutive actions at once, along a new first dimension.

    The env gets the first ``execute`` of them, one in each step, and the chunks that the policy
    offers meanwhile are ignored. A reset drops what is left.

    In a dataset, each action becomes the next ``n`` of its episode, padded with the last one.
    ``"action_is_pad"``, bool of shape ``[*batch, n]``, marks the padding.

    Args:
        execute: By default ``n``.
        in_keys_inv: By default, all actions.

    >>> from tensordict import TensorDict
    >>> data = TensorDict(action=torch.tensor([5, 6, 7]), batch_size=[3], names=["time"])
    >>> chunks = ActionChunk(2)(data)
    >>> chunks["action"].tolist(), chunks["action_is_pad"][-1].tolist()
    ([[5, 6], [6, 7], [7, 7]], [False, True])
    """

    arrays = is_pairwise = True
    bound_constants: dict[Key, int]

    def __init__(self, n: int, execute: int | None = None, in_keys_inv: KeyList = None) -> None:
        super().__init__((), (), in_keys_inv)
        self.n, self.execute = n, execute
        self.check_settings()

    @property
    def chunk_length(self) -> int:  # type: ignore[override]
        return self.n

    @property
    def history(self) -> int | None:  # type: ignore[override]
        return 0 if (self.execute or self.n) == 1 else None

    def check_settings(self) -> None:
        as_count("n", self.n, limit=limits.FRAMES)
        if self.execute is not None and as_count("execute", self.execute) > self.n:
            raise ValueError(f"execute is {self.execute}, but a chunk has only {self.n} actions.")

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys.in_keys_inv
        return Keys((), (), tuple(chosen_actions(specs)) if keys is None else keys)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        if specs.recorded:
            return specs
        after = specs
        for key in self.in_keys_inv:
            spec = action_spec(specs, key)
            if mask_key_of(spec) is not None:
                raise ValueError(f"The mask of {key!r} holds for one step, and not for a chunk.")
            shape = (self.n, *spec.shape)
            check_size(key, shape)
            clip = None if effective(spec) is spec else effective(spec).expand(shape)
            after = after.with_action(key, clipped_to(spec.expand(shape), clip))
        return after

    def guess_env_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        chunks = super().guess_env_actions(given)
        if self.declared_keys.in_keys_inv is None:
            chunks = {key: spec for key, spec in given.items() if is_under(key, ACTION)}
        return {key: reshaped(spec, spec.shape[1:]) for key, spec in chunks.items()}

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        return ["update", "inverse"] if specs.recorded else []

    def make_constants(self, specs: FrameSpecs) -> dict[Key, int]:
        """Return the dimensions of one of the env's actions."""
        return {key: specs[key].ndim for key in self.in_keys_inv if not specs.recorded}

    # The state has what is left of each chunk, and how many steps of it have been played.

    def takes_chunk(self, state: EpisodeState) -> Array:
        """Return the rows in which the policy's next chunk will be played."""
        return state[_PLAYED] == 0

    def _playing(self, key: Key, frame: Frame, state: EpisodeState) -> Array:
        return where(self.takes_chunk(state), frame[key], state[key])

    def update(self, frame: Frame, state: State) -> State:
        if state is None:
            chunks = {key: frame[key] for key in self.bound_constants}
            return chunks | {_PLAYED: zeros_like(frame[FIRST], torch.int64)}
        new: EpisodeState = {_PLAYED: (state[_PLAYED] + 1) % (self.execute or self.n)}
        for key, dims in self.bound_constants.items():
            chunk = self._playing(key, frame, state)
            parts = [_part(chunk, slice(1, None), dims), _part(chunk, slice(-1, None), dims)]
            new[key] = cat(parts, -dims - 1)
        return new

    def inverse(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        each = self.bound_constants.items()
        return frame | {key: _part(self._playing(key, frame, state), 0, dims) for key, dims in each}

    def encode(self, frame: Frame, state: State = None) -> Frame:
        """One step tells of no later ones, so its action is repeated."""
        each = self.bound_constants.items()
        single = {key: (_part(frame[key], None, dims), dims) for key, dims in each}
        return frame | {key: cat([x] * self.n, -dims - 1) for key, (x, dims) in single.items()}


def _part(x: Array, index: int | slice | None, dims: int) -> Array:
    """Index the dimension before the last ``dims``."""
    return x[(..., index, *[slice(None)] * dims)]
