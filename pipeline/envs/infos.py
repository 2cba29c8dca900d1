"""The simulators' infos, row by row and in the form of a Gymnasium vector env."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

Info = dict[str, Any]
Infos = Any  # An info, which may be None; or for a batch of envs, a list of theirs.
_FINAL_OBSERVATIONS = ("final_obs", "final_observation")  # From before the chain.


def info_rows(info: Mapping[str, Any] | list[Info] | None, count: int) -> list[Info]:
    """Return each row's info, given a list of them or the batched info of a vector env."""
    if isinstance(info, list):
        return [dict(row or {}) for row in info]
    rows: list[Info] = [{} for _ in range(count)]
    entries = info or {}
    for name, value in entries.items():
        is_mask = str(name).startswith("_") and name[1:] in entries
        if not is_mask and name not in _FINAL_OBSERVATIONS:
            present, values = _on_host(entries.get(f"_{name}")), _split(value, count)
            having = range(count) if present is None else np.flatnonzero(present).tolist()
            for row in having:
                rows[row][name] = values[row]
    return rows


def _split(value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return info_rows(value, count)
    value = _on_host(value)
    has_rows = isinstance(value, np.ndarray) and value.shape[:1] == (count,)
    return value.copy() if has_rows else [value] * count


def _on_host(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def passed_on(info: Infos, count: int) -> Info:
    """Return the simulators' infos as a vector env's, without what they say of their own resets."""
    if not (any(info) if isinstance(info, list) else info):
        return {}
    rows = info_rows(info, count)
    return batched_info([{k: x for k, x in row.items() if k != "final_info"} for row in rows])


def batched_info(rows: Sequence[Info]) -> Info:
    """Return an array for each name, and under ``_name`` the mask of the rows that have it."""
    info: Info = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        present = np.array([name in row for row in rows])
        values = [row[name] for row in rows if name in row]
        if all(isinstance(value, dict) for value in values):
            info[name] = batched_info([row.get(name, {}) for row in rows])
        else:
            info[name] = _scattered(values, present)
        info[f"_{name}"] = present
    return info


def _scattered(values: list[Any], present: np.ndarray) -> np.ndarray:
    is_numeric = all(
        isinstance(value, (int, float, np.number, np.bool_, np.ndarray)) for value in values
    )
    if is_numeric and len({np.shape(value) for value in values}) == 1:
        given = np.array(values)
        array = np.zeros((len(present), *given.shape[1:]), given.dtype)
        array[present] = given
        return array
    objects = np.full(len(present), None)
    for row, value in zip(np.flatnonzero(present), values):
        objects[row] = value
    return objects


def as_numbers(value: Any) -> Any:
    """Gymnasium batches what it does not know, np.bool_ among it, as objects with None for gaps."""
    if not (isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1):
        return value
    given = [entry for entry in value if entry is not None]
    blank = np.zeros_like(given[0]) if given else 0
    with contextlib.suppress(ValueError):  # Ragged entries are refused later, by their key.
        return np.array([blank if entry is None else entry for entry in value])
    return value
