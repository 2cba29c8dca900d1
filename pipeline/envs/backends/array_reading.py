"""Reading the results of a simulator of NumPy arrays into frames."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.envs.backends.adapters.protocol import Space, Value
from pipeline.envs.backends.attributes import Simulator
from pipeline.envs.backends.extras import Extras, InfoKeys
from pipeline.envs.backends.mask_method import MaskMethod
from pipeline.envs.backends.spaces import (
    check_not_observed,
    checked_array,
    chosen_entries,
    codec_for,
    observation_key,
)
from pipeline.envs.infos import Info
from pipeline.keys import (
    ACTION,
    DONE,
    FIRST,
    FLAGS,
    REWARD,
    REWARD_VECTOR,
    TERMINATED,
    TRUNCATED,
    Frame,
    Key,
)
from pipeline.specs import FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.spec import host_zeros


class Reading(NamedTuple):
    """The options of ``GymWrapper`` that decide what is read from an env."""

    one_hot: bool
    info_keys: InfoKeys
    pixels: bool
    observation_keys: Key | Iterable[Key] | None
    reward_vector_size: int | None


class ArrayReader:
    """Knows the specs of a simulator whose values have these batch dimensions.

    Args:
        has_masks: Whether the simulator has ``action_masks()``.

    Attributes:
        write: Returns the actions of a frame as the simulator takes them.
    """

    def __init__(
        self,
        env: Simulator,
        batch: tuple[int, ...],
        spaces: tuple[Space, Space],
        reading: Reading,
        has_masks: bool,
    ) -> None:
        one_hot, info_keys, pixels, observation_keys, self.reward_vector_size = reading
        spaces = self.spaces = chosen_entries(spaces[0], observation_keys), spaces[1]
        self.batch = batch
        self.observations = codec_for(spaces[0], observation_key(spaces[0]), one_hot)
        self.actions = codec_for(spaces[1], ACTION, one_hot)
        self.write = self.actions.write
        self.extras = Extras(env, batch, info_keys, pixels) if info_keys or pixels else None
        added = (self.extras.specs if self.extras else {}) | reward_vector(self.reward_vector_size)
        check_not_observed(added, self.observations.specs)
        observed = self.observations.specs | added
        method = MaskMethod(spaces[1], observed)
        self.mask_method = method if has_masks and method.specs else None
        self.specs = FrameSpecs(observed | (method.specs if has_masks else {}), self.actions.specs)
        self._first_entries: dict[tuple[int, ...], Frame] = {}

    def observed(self, observation: Value, info: Info) -> Frame:
        frame = self.observations.read(observation, self.batch)
        return frame if self.extras is None else frame | self.extras.read(info)

    def rewards(self, reward: Value) -> Frame:
        return rewards_of(reward, self.batch, self.reward_vector_size)

    def flags(self, terminated: Value, truncated: Value) -> Frame:
        return flags_of(terminated, truncated, self.batch)

    def as_first(self, frame: Frame, batch: tuple[int, ...] | None = None) -> Frame:
        """Complete observations, by default with one batch dimension, to a first frame."""
        batch = next(iter(frame.values())).shape[:1] if batch is None else batch
        if batch not in self._first_entries:
            unset = _unset(batch)
            keys = (*self.actions.specs, REWARD, *reward_vector(self.reward_vector_size))
            entries = {key: host_zeros(self.specs[key], batch) for key in keys}
            self._first_entries[batch] = entries | dict.fromkeys(FLAGS, unset) | {FIRST: ~unset}
        return frame | self._first_entries[batch]


def reward_vector(size: int | None) -> dict[Key, TensorSpec]:
    """Return the spec of the entry for several rewards, if the simulator gives several."""
    if size is None:
        return {}
    return {REWARD_VECTOR: Unbounded(as_count("reward_vector_size", size, limit=limits.ELEMENTS))}


def rewards_of(reward: Value, batch: tuple[int, ...], vector_size: int | None) -> Frame:
    if vector_size is None:
        return {REWARD: column(REWARD, reward, np.float32, batch)}
    vector = checked_array(REWARD_VECTOR, reward, (*batch, vector_size), np.dtype(np.float32))
    return {REWARD_VECTOR: vector, REWARD: vector.sum(-1, keepdims=True)}


def flags_of(terminated: Value, truncated: Value, batch: tuple[int, ...]) -> Frame:
    terminated = column(TERMINATED, terminated, bool, batch)
    truncated = column(TRUNCATED, truncated, bool, batch)
    first = _unset(batch)
    return {
        TERMINATED: terminated,
        TRUNCATED: truncated,
        DONE: terminated | truncated,
        FIRST: first,
    }


@functools.lru_cache(maxsize=8)
def _unset(batch: tuple[int, ...]) -> np.ndarray:
    return np.zeros((*batch, 1), bool)


def column(key: str, values: Value, dtype: type, batch: tuple[int, ...]) -> np.ndarray:
    """Return one number for each env, each of which may have come in an array of its own."""
    try:
        try:
            array: np.ndarray = np.array(values, dtype)
        except ValueError:
            array = np.concatenate([np.ravel(np.asarray(value, dtype)) for value in values])
        return array.reshape((*batch, 1))
    except ValueError:
        advice = " For several, pass reward_vector_size." if key == REWARD else ""
        raise ValueError(
            f"The simulator must give one {key} for each env, but gave {values!r:.200}.{advice}"
        ) from None
