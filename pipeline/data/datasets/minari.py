"""Minari datasets as trajectories in this library's layout."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from tensordict import TensorDict

from pipeline.arrays.values import as_tensor
from pipeline.envs.backends.spaces import Codec, checked_array, codec_for
from pipeline.errors import MissingKeyError, import_extra
from pipeline.keys import (
    ACTION,
    DONE,
    ENV_ACTION,
    FLAGS,
    NEXT,
    REWARD,
    STEP_INDEX,
    TERMINATED,
    TIME,
    TRUNCATED,
    Frame,
    join,
    nest,
)
from pipeline.specs import FrameSpecs

if TYPE_CHECKING:
    from minari import MinariDataset

__all__ = ["from_minari"]


def from_minari(
    dataset: MinariDataset,
    *,
    categorical_action_encoding: bool = True,
    exclude: str | Iterable[str] = (),
) -> TensorDict:
    """Return a dataset's episodes end to end, with batch shape ``[steps]`` named ``"time"``.

    Keys, shapes, dtypes and encodings are those of a ``GymWrapper`` rollout of the same env. An
    episode whose recording stops before its end is marked as truncated. Infos are left out.
    Each step also has its ``"index_in_episode"``, and a true ``"is_env_action"``. It needs the
    ``minari`` extra.

    Args:
        dataset: As from ``minari.load_dataset``. All of it is read into memory, so choose a part
            of a large one with its ``filter_episodes`` or with ``minari.split_dataset``.
        categorical_action_encoding: If false, Discrete actions and observations are one-hots.
        exclude: Entries of a Dict observation space to leave out, such as text, which no tensor
            holds.

    >>> data = from_minari(minari.load_dataset("cartpole/random-v0"))  # doctest: +SKIP
    >>> data.names, data["next", "reward"].shape[1:]  # doctest: +SKIP
    (['time'], torch.Size([1]))
    """
    minari = import_extra("minari", "minari", "from_minari")
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(
            f"from_minari takes a MinariDataset, but got {type(dataset).__name__}. To open one by "
            "its id, use minari.load_dataset."
        )
    one_hot = not categorical_action_encoding
    observations = _observation_codec(dataset.observation_space, exclude, one_hot)
    actions = codec_for(dataset.action_space, ACTION, one_hot)
    FrameSpecs(observations.specs, actions.specs)  # Refuses observations named "reward" and so on.
    total = dataset.total_steps
    if not total:
        raise ValueError(f"The Minari dataset {dataset.id} has no steps.")
    storage: Frame = {}
    start = 0
    for episode in dataset.iterate_episodes():
        try:
            frame = _transitions(episode, observations, actions)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Episode {episode.id} of {dataset.id} does not fit the dataset's spaces. {error}"
            ) from None
        stop = start + len(episode)
        if not storage:
            storage = {key: np.empty((total, *v.shape[1:]), v.dtype) for key, v in frame.items()}
        if stop <= total:
            for key, value in frame.items():
                storage[key][start:stop] = value
        start = stop
    if start != total:
        raise ValueError(
            f"The Minari dataset {dataset.id} claims {total} steps, but its episodes hold {start}."
        )
    return nest({key: as_tensor(value) for key, value in storage.items()}, [total], None, [TIME])


def _observation_codec(space: Any, exclude: str | Iterable[str], one_hot: bool) -> Codec:
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    entries = space.spaces if isinstance(space, spaces.Dict) else {}
    for name in excluded:
        if name not in entries:
            raise MissingKeyError(
                f"Cannot exclude {name!r}: the observation space has the entries {list(entries)}."
            )
    if not entries:
        return codec_for(space, "observation", one_hot)
    kept = [(name, part) for name, part in entries.items() if name not in excluded]
    if not kept:
        raise ValueError(f"Excluding {excluded} leaves no observation.")
    for name, part in kept:
        try:
            codec_for(part, name, one_hot)
        except TypeError:
            raise TypeError(
                f"No tensor can hold the observation {name!r}, whose space is {part}. Leave it "
                f"out with exclude=[{name!r}]."
            ) from None
    return codec_for(spaces.Dict(kept), (), one_hot)


def _transitions(episode: Any, observations: Codec, actions: Codec) -> Frame:
    steps = len(episode)

    def column(key: str, values: Any, dtype: type) -> np.ndarray:
        return checked_array(key, values, (steps,), np.dtype(dtype))[:, None]

    seen = observations.read(episode.observations, (steps + 1,))
    terminated = column(TERMINATED, episode.terminations, bool)
    truncated = column(TRUNCATED, episode.truncations, bool)
    # Without an end, a chain would carry its history into the episode that follows.
    truncated[-1:] |= ~terminated[-1:]
    return {
        **{key: value[:-1] for key, value in seen.items()},
        **dict.fromkeys(FLAGS, np.zeros_like(terminated)),
        **actions.read(episode.actions, (steps,)),
        **{join(NEXT, key): value[1:] for key, value in seen.items()},
        (NEXT, REWARD): column(REWARD, episode.rewards, np.float32),
        (NEXT, DONE): terminated | truncated,
        (NEXT, TERMINATED): terminated,
        (NEXT, TRUNCATED): truncated,
        STEP_INDEX: np.arange(steps, dtype=np.int64)[:, None],
        ENV_ACTION: np.ones_like(terminated),
    }
