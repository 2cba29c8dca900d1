"""Reading the entries of a TensorDict that an objective needs, with errors that name the key."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from tensordict import TensorDictBase
from torch import Tensor

from pipeline.arguments import check_flags
from pipeline.keys import STEPS_TO_NEXT, VALID, Key, as_key, as_keys, time_dim

__all__: list[str] = []

_Keys = TypeVar("_Keys")
_RENAME = "If it has another name, pass that to set_keys."


def check_tensordict(data: object, needed_by: str) -> None:
    if not isinstance(data, TensorDictBase):
        raise TypeError(
            f"{needed_by} takes a TensorDict of transitions, but got {type(data).__name__}. "
            "Wrap it with TensorDict(data, batch_size=...)."
        )


def rollout_time_dim(data: TensorDictBase, needed_by: str) -> int:
    """Return the position of the time dimension, once ``data`` is known to be a rollout."""
    check_tensordict(data, needed_by)
    if data.get(STEPS_TO_NEXT, None) is not None:
        raise ValueError(
            f"{needed_by} needs single steps, but the data has {STEPS_TO_NEXT!r}, so its "
            "transitions overlap. Pass the rollout as it was before n_step_transitions."
        )
    return time_dim(data, needed_by)


def missing_key(data: TensorDictBase, key: Key, advice: str) -> KeyError:
    present = sorted(data.keys(include_nested=True, leaves_only=True), key=str)
    return KeyError(f"Expected the key {key!r}, but the data has only {present}. {advice}")


def read(data: TensorDictBase, key: Key, advice: str = _RENAME) -> Any:
    entry = data.get(key, None)
    if entry is None:
        raise missing_key(data, key, advice)
    return entry


def read_column(data: TensorDictBase, key: Key, advice: str = _RENAME) -> Tensor:
    """Return an entry that holds one number per step, with shape ``[*batch, 1]``."""
    entry = read(data, key, advice)
    if not isinstance(entry, Tensor):
        raise TypeError(f"{key!r} must be a tensor, but is a {type(entry).__name__}. {advice}")
    extra_dims = entry.ndim - data.batch_dims
    if extra_dims == 1 and entry.shape[-1] == 1:
        return entry
    if extra_dims == 0:
        return entry.unsqueeze(-1)
    raise ValueError(
        f"{key!r} must hold one number per step, with shape {(*data.batch_size, 1)}, but has shape "
        f"{tuple(entry.shape)}. Reduce it, or make its other dimensions part of the batch size."
    )


def read_flag(data: TensorDictBase, key: Key, advice: str = _RENAME) -> Tensor:
    flag = read_column(data, key, advice)
    check_flags(**{repr(key): flag})
    return flag


def read_valid(data: TensorDictBase, key: Key = VALID) -> Tensor | None:
    """Return the mask that is false on filler rows. Only under its default name is it optional."""
    if key == VALID and data.get(key, None) is None:
        return None
    return read_flag(data, key)


def with_keys(keys: _Keys, changes: Mapping[str, Any], lists: Iterable[str] = ()) -> _Keys:
    """Return a dataclass of keys with ``changes`` made. Those named in ``lists`` may be lists."""
    known = list(vars(keys))
    checked: dict[str, Key | list[Key]] = {}
    for name, key in changes.items():
        if name not in known:
            raise TypeError(f"set_keys takes the arguments {known}, but got {name!r}.")
        if name in lists and isinstance(key, list) and key:
            checked[name] = list(as_keys(key)) if len(key) > 1 else as_key(key[0])
        else:
            checked[name] = as_key(key)
    return dataclasses.replace(keys, **checked)  # type: ignore[type-var]
