"""The specs of one frame, as a transform sees them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pipeline import limits
from pipeline.errors import MissingKeyError
from pipeline.keys import (
    ACTION_MASK,
    FIRST,
    FLAGS,
    NEXT,
    RAW,
    REWARD,
    VALID,
    Key,
    as_key,
    is_under,
    path,
)
from pipeline.specs.discrete import Binary, Categorical, OneHot
from pipeline.specs.spec import Device, Immutable, TensorSpec, Unbounded, including

_BUILT_IN = frozenset({*FLAGS, REWARD, FIRST, ACTION_MASK})
_RESERVED = _BUILT_IN | {NEXT, RAW, VALID, "_reset"}


class FrameSpecs(Immutable, Mapping[Key, TensorSpec]):
    """An immutable mapping from each key of a frame to its spec, without batch dimensions.

    It holds the observations, the actions, ``reward``, the three flags and ``_first``.
    ``action_keys`` are what the policy writes: its actions, and under ``"next"`` any state that
    it carries. ``recorded`` is true when the specs were inferred from data, in which case the
    action specs describe the policy's action and say nothing of the env's. ``can_end_episodes`` is
    false around a vector env that cannot reset single rows. ``agent_names`` is empty unless each
    row is an agent.

    >>> specs = FrameSpecs({"x": Unbounded(3)}, {"action": Categorical(2)})
    >>> specs.with_entry("y", specs["x"]).without("x").observation_keys
    ['y']
    """

    action_keys: tuple[Key, ...]
    recorded: bool
    can_end_episodes = True
    agent_names: tuple[str, ...] = ()
    _entries: dict[Key, TensorSpec]

    def __init__(
        self,
        observations: Mapping[Key, TensorSpec],
        actions: Mapping[Key, TensorSpec],
        *,
        device: Device = None,
        recorded: bool = False,
    ) -> None:
        flag = Categorical(2, (1,), device, torch.bool)
        entries: dict[Key, TensorSpec] = dict.fromkeys((*FLAGS, FIRST), flag)
        entries[REWARD] = Unbounded((1,), device)
        vars(self).update(_entries=entries, action_keys=(), recorded=recorded)
        specs = self
        for key, spec in actions.items():
            specs = specs.with_action(key, spec)
        for key, spec in observations.items():
            specs._check_free(as_key(key))
            specs = specs.with_entry(key, spec)
        vars(self).update(vars(specs))

    @property
    def observation_keys(self) -> list[Key]:
        """The keys that are no action, reward or flag."""
        return [key for key in self._entries if not (key in _BUILT_IN or key in self.action_keys)]

    def with_entry(self, key: Key, spec: TensorSpec) -> FrameSpecs:
        """Return these specs with an observation added or replaced, or the reward's replaced."""
        key = as_key(key)
        _check_spec(key, spec)
        if key in self.action_keys:
            raise ValueError(
                f"{key!r} is an action, which only an inverse can change. Write to another key."
            )
        if key == REWARD or key in FLAGS:
            old = self._entries[key]
            if (spec.shape, spec.dtype) != (old.shape, old.dtype):
                raise ValueError(
                    f"{key!r} must keep shape (1,) and dtype {old.dtype}, but would become {spec}. "
                    "Write to another key."
                )
            # The reward is zero on a first frame.
            spec = including(spec, 0) if key == REWARD else old.to(spec.device)
        elif key not in self._entries and key != ACTION_MASK:
            self._check_free(key)
        return self._replace({**self._entries, key: spec}, self.action_keys)

    def with_action(self, key: Key, spec: TensorSpec) -> FrameSpecs:
        """Return these specs with an action added or replaced."""
        key = as_key(key)
        _check_spec(key, spec)
        keys = self.action_keys
        if key not in keys:
            self._check_free(key, allow_next=True)
            keys = (*keys, key)
        return self._replace({**self._entries, key: spec}, keys)

    def without(self, *keys: Key) -> FrameSpecs:
        """Return these specs without the given observations or actions."""
        entries = dict(self._entries)
        for key in map(as_key, keys):
            if key in _BUILT_IN and key != ACTION_MASK:
                raise ValueError(
                    f"{key!r} cannot be removed or renamed, because every transition has the "
                    "reward and the done flags. Rename(..., create_copy=True) makes a copy."
                )
            if entries.pop(key, None) is None:
                raise missing_key(self, key)
        return self._replace(entries, tuple(key for key in self.action_keys if key in entries))

    def to(self, device: Device) -> FrameSpecs:
        """Return these specs on another device."""
        return self._replace({key: spec.to(device) for key, spec in self.items()}, self.action_keys)

    def leaves(self, key: Key) -> list[Key]:
        """Return ``key``, or the keys below it if it names a branch."""
        if key in self._entries:
            return [key]
        keys = [leaf for leaf in self._entries if is_under(leaf, as_key(key))]
        if not keys:
            raise missing_key(self, key)
        return keys

    def observed(self, key: Key) -> TensorSpec:
        """Return the spec of an entry as an observation.

        An action is zero on a first frame, and a continuous one may lie outside its bounds.
        """
        spec = self[key]
        if key not in self.action_keys:
            return spec
        if isinstance(spec, OneHot):
            return Binary(None, spec.shape, spec.device, spec.dtype)
        if spec.dtype.is_floating_point:
            return Unbounded(spec.shape, spec.device, spec.dtype)
        return including(spec, 0)

    def _replace(self, entries: dict[Key, TensorSpec], action_keys: tuple[Key, ...]) -> FrameSpecs:
        specs = object.__new__(FrameSpecs)
        vars(specs).update(vars(self), _entries=entries, action_keys=action_keys)
        return specs

    def _check_free(self, key: Key, allow_next: bool = False) -> None:
        top = path(key)[0]
        if top in _RESERVED and not (allow_next and top == NEXT and key != NEXT):
            raise ValueError(f"{key!r} cannot be used as a key: the name {top!r} is reserved.")
        for other in self._entries:
            related = (other if isinstance(other, str) else other[0]) == top
            if related and (is_under(key, other) or is_under(other, key)):
                raise ValueError(f"Key {key!r} clashes with the existing key {other!r}.")

    def __getitem__(self, key: Key) -> TensorSpec:
        spec = self._entries.get(key) or self._entries.get(as_key(key))
        if spec is None:
            raise missing_key(self, key)
        return spec

    def __contains__(self, key: object) -> bool:
        return key in self._entries or as_key(key) in self._entries

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FrameSpecs)
            and (set(self.action_keys), self.recorded) == (set(other.action_keys), other.recorded)
            and self._entries == other._entries
        )

    def __repr__(self) -> str:
        lines = "".join(f"\n    {key!r}: {self[key]!r}," for key in shown_keys(self))
        return f"FrameSpecs({lines})"


def with_fixed_ends(specs: FrameSpecs) -> FrameSpecs:
    """Return ``specs`` for an env whose episodes no transform can end."""
    fixed = specs.without()
    vars(fixed)["can_end_episodes"] = False
    return fixed


def with_agents(specs: FrameSpecs, names: Sequence[str]) -> FrameSpecs:
    """Return ``specs`` for a batch whose last dimension has these agents."""
    named = specs.without()
    vars(named)["agent_names"] = tuple(names)
    return named


def chosen_actions(specs: FrameSpecs) -> list[Key]:
    """Return the keys of the actions, without the state that a policy carries under "next"."""
    return [key for key in specs.action_keys if not is_under(key, NEXT)]


def action_spec(specs: FrameSpecs, key: Key) -> TensorSpec:
    spec = specs[key]
    if key not in specs.action_keys:
        raise ValueError(f"{key!r} is not an action; the actions are {list(specs.action_keys)}.")
    return spec


def shown_keys(specs: FrameSpecs) -> list[Key]:
    """Return the keys that reach a user's data."""
    return [*specs.observation_keys, *specs.action_keys, REWARD, *FLAGS]


def missing_key(specs: FrameSpecs, key: Key) -> MissingKeyError:
    return MissingKeyError(f"There is no key {key!r}. The keys are {shown_keys(specs)}.")


def _check_spec(key: Key, spec: Any) -> None:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"{key!r} needs the spec of one tensor, but got {spec!r}.")
    check_size(key, spec.shape)


def check_size(key: Key, shape: Sequence[int]) -> None:
    if (size := math.prod(shape)) > limits.ELEMENTS:
        limits.check_limit(f"The number of elements in {key!r}", size, limits.ELEMENTS)
