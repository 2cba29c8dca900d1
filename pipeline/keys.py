"""Nested keys, and flat frames to and from nested TensorDicts."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase

__all__ = ["Frame", "Key"]

Key = str | tuple[str, ...]
Frame = dict[Key, Any]

DONE, TERMINATED, TRUNCATED = FLAGS = ("done", "terminated", "truncated")
ACTION = "action"
REWARD = "reward"
REWARD_VECTOR = "reward_vector"  # An observation, from an env that has several rewards.
DEFAULT_MASK = "action_mask"  # The observation that is a mask without an ActionMask to say so.
STATE, AGENT_ID = "state", "agent_id"  # Observations that an env with agents can add.
NEXT = "next"
RAW = "raw"
VALID = "valid"
TIME = "time"
STEPS_TO_NEXT = "steps_to_next_obs"  # Marks n-step transitions.

# What a recorded step says of itself. Data from elsewhere may have none of these.
STEP_INDEX = "index_in_episode"  # 0 if its root is a first frame. Only raw steps have it.
CHAIN_ENDS = "ended_by_chain"  # For each of ENDINGS under "next", whether a chain has set it.
ENV_ACTION = "is_env_action"  # Whether its action is the env's, and not the policy's.
MARKS = (STEP_INDEX, CHAIN_ENDS, ENV_ACTION)
ENDINGS = (TERMINATED, TRUNCATED)
UNKNOWN_INDEX = -1

# These two travel in frames but never reach the user's data.
FIRST = "_first"
ACTION_MASK = "_action_mask"


class Keys(NamedTuple):
    """The four key lists of a transform, as tuples. ``None`` stands for one that was left out."""

    in_keys: tuple[Key, ...] | None = None
    out_keys: tuple[Key, ...] | None = None
    in_keys_inv: tuple[Key, ...] | None = None
    out_keys_inv: tuple[Key, ...] | None = None

    @property
    def writes(self) -> tuple[Key, ...] | None:
        """``out_keys``, which are ``in_keys`` if they were left out."""
        return self.in_keys if self.out_keys is None else self.out_keys

    @property
    def pairs(self) -> tuple[tuple[Key, Key], ...]:
        """Each of ``in_keys`` with its output key."""
        return tuple(zip(self.in_keys or (), self.writes or ()))

    @property
    def action_pairs(self) -> tuple[tuple[Key, Key], ...]:
        """Each action as the env names it, with the policy's name for it."""
        return Keys(self.in_keys_inv, self.out_keys_inv).pairs

    def with_sides_merged(self, present: Container[Key] = ()) -> Keys:
        """Drop ``("next", key)`` where ``key`` is listed too, and spell the reward as frames do.

        Keys that are ``present`` in a frame as they are need neither.
        """
        ins = self.in_keys or ()
        if all(isinstance(key, str) or key[0] != NEXT or key in present for key in ins):
            return self
        is_paired = self.out_keys is not None and len(self.out_keys) == len(ins)
        pairs = list(self.pairs if is_paired else zip(ins, ins))
        for index, (key, out) in enumerate(pairs):
            plain = without_next(key), without_next(out)
            if plain in pairs or plain[0] in (REWARD, *FLAGS):
                pairs[index] = plain
        new_ins, new_outs = zip(*dict.fromkeys(pairs))
        return self._replace(in_keys=new_ins, out_keys=new_outs if is_paired else self.out_keys)


def as_key(key: object) -> Key:
    """Return the one spelling of ``key``: a string at the top level, a flat tuple below it."""
    if isinstance(key, str) and key:
        return key
    if isinstance(key, tuple) and key:
        if len(key) == 2 and type(key[0]) is type(key[1]) is str and all(key):
            return key
        parts = tuple(part for entry in key for part in path(as_key(entry)))
        return parts[0] if len(parts) == 1 else parts
    raise TypeError(f"A key is a non-empty string or a tuple of them, but got {key!r}.")


def as_keys(keys: Key | Iterable[Key]) -> tuple[Key, ...]:
    """Return a sequence of keys as a tuple. One bare string counts as a list of one."""
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        return (as_key(keys),)
    return tuple(as_key(key) for key in keys)


def path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def join(*keys: Key) -> Key:
    parts = tuple(part for key in keys for part in path(key))
    return parts[0] if len(parts) == 1 else parts


def is_under(key: Key, branch: Key) -> bool:
    """Whether ``key`` is ``branch`` itself or lies below it."""
    return key == branch or (not isinstance(key, str) and key[: len(path(branch))] == path(branch))


def without_next(key: Key) -> Key:
    return join(path(key)[1:]) if key != NEXT and is_under(key, NEXT) else key


def flatten(data: TensorDictBase | Mapping[Any, Any], prefix: tuple[str, ...] = ()) -> Frame:
    """Return the leaves of nested data by key, without copying them. Strings are leaves too."""
    if type(data) is not TensorDict and isinstance(data, LazyStackedTensorDict):
        _check_same_keys(data, prefix)
    frame: Frame = {}
    for name, value in data.items():
        if type(value) is not torch.Tensor and (type(value) is TensorDict or _is_branch(value)):
            frame.update(flatten(value, (*prefix, name)))
        else:
            frame[(*prefix, name) if prefix else name] = value
    return frame


def _is_branch(value: object) -> TypeGuard[TensorDictBase | dict[str, object]]:
    return isinstance(value, (TensorDictBase, dict)) and not isinstance(value, NonTensorStack)


def _check_same_keys(stack: LazyStackedTensorDict, prefix: tuple[str, ...]) -> None:
    """A lazy stack shows only the keys that all of its members have."""
    shown = set(stack.keys())
    for member in stack.tensordicts:
        if hidden := set(member.keys()) - shown:
            raise ValueError(
                f"Only some of the stacked TensorDicts have {join(*prefix, min(hidden))!r}. Give "
                "it to all of them, or exclude it."
            )


def nest(
    frame: Mapping[Key, Any],
    batch_size: Sequence[int],
    device: torch.device | None = None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """Build a nested TensorDict from leaves by key, without copying them."""
    top: dict[str, object] = {}
    branches: dict[str, Frame] = {}
    for key, value in frame.items():
        if isinstance(key, str):
            top[key] = value
        else:
            branches.setdefault(key[0], {})[key[1] if len(key) == 2 else key[1:]] = value
    for name, branch in branches.items():
        top[name] = nest(branch, batch_size, device, names)
    return TensorDict(top, batch_size, device, names)  # type: ignore[arg-type]


def nest_like(leaves: Frame, data: TensorDictBase) -> TensorDictBase:
    devices = {value.device for value in leaves.values() if isinstance(value, torch.Tensor)}
    device = data.device if devices == {data.device} else None
    names = list(data.names)
    return nest(leaves, data.batch_size, device, names if any(names) else None)


def time_dim(data: TensorDictBase, needed_by: str) -> int:
    """Return the position of the batch dimension named ``"time"``, or raise."""
    names = list(data.names)
    if TIME not in names:
        raise ValueError(
            f'{needed_by} needs consecutive steps along a batch dimension named "time", but the '
            f"data has batch shape {tuple(data.batch_size)} with names {names}. Pass the rollout "
            "before flattening or sampling it. If its last dimension does hold consecutive steps, "
            'say so with data.refine_names(..., "time").'
        )
    return names.index(TIME)
