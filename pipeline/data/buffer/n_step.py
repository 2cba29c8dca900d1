"""Transitions that span several stored steps, as ``n_step_transitions`` defines them."""

from __future__ import annotations

import numpy as np

from pipeline.arrays.values import as_numpy, as_tensor, copy
from pipeline.data.buffer.fields import Fields
from pipeline.data.buffer.readers import Reader
from pipeline.data.buffer.sampling import walk
from pipeline.data.buffer.storage import Storage
from pipeline.errors import MissingKeyError
from pipeline.keys import DONE, NEXT, REWARD, STEPS_TO_NEXT, TERMINATED, Frame, is_under

__all__: list[str] = []

DISCOUNT = "discount"
N_STEP_KEYS = (DISCOUNT, STEPS_TO_NEXT)


def check_n_step_fields(fields: Fields) -> None:
    for key in (NEXT, REWARD), (NEXT, DONE), (NEXT, TERMINATED):
        if key not in fields:
            raise MissingKeyError(
                f"n-step samples need {key!r}, but the data's keys are {list(fields)}."
            )
        if fields[key].shape != (1,):
            raise ValueError(
                f"n-step samples need {key!r} with shape (1,) for each transition, but it has "
                f"{fields[key].shape}."
            )


def read_n_step(
    reader: Reader, storage: Storage, slots: np.ndarray, n_step: int, gamma: float
) -> Frame:
    """Return transitions over ``n_step`` steps, or as many of the episode as are stored."""
    path = walk(storage.following, slots, n_step)
    steps = reader.read_along(storage, path)
    out = next(steps)
    later = [key for key in out if is_under(key, NEXT) and key != (NEXT, REWARD)]
    # The chain may still hold these as its episode state.
    out.update({key: copy(out[key]) for key in later})
    total, span = _reward(out).copy(), np.ones((len(slots), 1), np.int64)
    going = np.ones(len(slots), bool)
    for ahead in range(1, n_step):
        going &= path[ahead] != path[ahead - 1]
        # A chain may end an episode that went on in the stored data.
        going &= ~as_numpy(out[NEXT, DONE])[:, 0]
        rows = np.flatnonzero(going)
        if not len(rows):
            break
        step = next(steps)
        total[rows] += gamma**ahead * _reward(step)[rows]
        span[rows] += 1
        for key in later:
            out[key][rows] = step[key][rows]
    discount = np.where(as_numpy(out[NEXT, TERMINATED]), 0, gamma**span).astype(total.dtype)
    given = out[NEXT, REWARD]
    added: Frame = {(NEXT, REWARD): total, DISCOUNT: discount, STEPS_TO_NEXT: span}
    for key, value in added.items():
        out[key] = value if type(given) is np.ndarray else as_tensor(value, given.device)
    return out


def _reward(step: Frame) -> np.ndarray:
    reward = step[NEXT, REWARD]
    if type(reward) is not np.ndarray:
        return as_numpy(reward.float())
    return reward if reward.dtype == np.float64 else reward.astype(np.float32, copy=False)
