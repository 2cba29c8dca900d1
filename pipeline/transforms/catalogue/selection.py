"""Transforms that rename, remove, keep or join entries."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from pipeline.arrays import cast, cat
from pipeline.arrays.values import Array
from pipeline.engine.node import State
from pipeline.keys import NEXT, Frame, Key, Keys, as_key, as_keys, is_under, join, path
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import action_spec
from pipeline.specs.spec import bounds_of, within
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.default_keys import ChoosesMeasurements, actor_measurements
from pipeline.transforms.guarded_values import key_list
from pipeline.transforms.settings import assign_keys, check_dim, check_pairs


class RenameTransform(Transform):
    """Moves entries, or whole branches, from ``in_keys`` to ``out_keys``.

    ``Rename`` is its short name.

    Args:
        in_keys_inv: Actions to rename, as the env names them.
        out_keys_inv: The same actions, as the policy names them.
        create_copy: Keep the entries of ``in_keys`` too. The reward and the done flags can only
            be copied.

    >>> from tensordict import TensorDict
    >>> RenameTransform(["x"], [("some", "obs")])(TensorDict(x=torch.ones(1)))["some", "obs"]
    tensor([1.])
    """

    arrays = is_pairwise = True

    def __init__(
        self,
        in_keys: KeyList,
        out_keys: KeyList,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys or (), out_keys or (), in_keys_inv, out_keys_inv)
        if create_copy and not in_keys:
            raise ValueError(
                "create_copy has no effect without in_keys. LastAction copies actions."
            )
        self.create_copy = create_copy
        self.check_settings()

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        in_keys, out_keys, in_keys_inv, out_keys_inv = self.declared_keys
        check_pairs(self, self.declared_keys)
        actions = ((), ()) if specs.recorded else _moves(specs, in_keys_inv, out_keys_inv)
        return Keys(*_moves(specs, in_keys, out_keys), *actions)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        if not self.create_copy:
            if actions := [key for key in self.in_keys if key in specs.action_keys]:
                raise ValueError(
                    f"{actions[0]!r} is an action. Rename it with in_keys_inv and out_keys_inv."
                )
            after = after.without(*self.in_keys)
        after = after.without(*self.in_keys_inv)
        for key in (*self.out_keys, *self.out_keys_inv):
            if key in after:
                raise ValueError(f"{key!r} exists already, and would be lost. Exclude it first.")
        for key, out in self.key_pairs:
            after = after.with_entry(out, specs.observed(key))
        for key, out in zip(self.in_keys_inv, self.out_keys_inv):
            after = after.with_action(out, action_spec(specs, key))
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        result, pairs = frame.copy(), self.key_pairs
        if not self.create_copy:
            for key, _ in pairs:
                del result[key]
        for key, out in pairs:
            result[out] = frame[key]
        return result

    def inverse(self, frame: Frame) -> Frame:
        pairs = self.bound_keys.action_pairs
        return _without(frame, [out for _, out in pairs]) | {key: frame[out] for key, out in pairs}

    def encode(self, frame: Frame, state: State = None) -> Frame:
        pairs = self.bound_keys.action_pairs
        return _without(frame, [key for key, _ in pairs]) | {out: frame[key] for key, out in pairs}

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        return [] if self.bound_keys.in_keys_inv else ["inverse"]


class _Removal(Transform):
    """Removes its ``in_keys``, which a subclass works out from ``keys``."""

    arrays = True

    def __init__(self, *keys: Key) -> None:
        super().__init__(keys, ())

    @property
    def keys(self) -> list[Key]:
        """The keys that it was given."""
        return key_list(self.declared_keys.in_keys)

    @keys.setter
    def keys(self, keys: KeyList) -> None:
        assign_keys(self, in_keys=keys)

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.keys))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        if actions := [key for key in self.in_keys if key in specs.action_keys]:
            raise ValueError(f"The action {actions[0]!r} cannot be removed: the env needs it.")
        return specs.without(*self.in_keys)

    def render(self, frame: Frame, state: State) -> Frame:
        return _without(frame, self.bound_keys.in_keys or ())


class ExcludeTransform(_Removal):
    """Removes observations, or whole branches of them. A key that is absent is an error.

    ``Exclude`` is its short name.
    """

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        leaves = (leaf for key in self.keys for leaf in specs.leaves(key))
        return Keys(tuple(dict.fromkeys(leaves)), ())


class SelectTransform(_Removal):
    """Removes all other observations. The action, the reward and the done flags always stay.

    ``Select`` is its short name.
    """

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        kept = {leaf for key in self.keys for leaf in specs.leaves(key)}
        return Keys(tuple(key for key in specs.observation_keys if key not in kept), ())


class CatTensors(Transform, ChoosesMeasurements):
    """Concatenates ``in_keys`` into ``out_key``.

    Args:
        in_keys: By default all observations but masks, ``"critic"``, ``"privileged_state"``, a
            world's ``"state"``, records of rewards and a policy's memory.
        dim: Where to join them, counted from the right. The dtype is their common one.
        del_keys: Remove the observations that were joined.
        unsqueeze_if_oor: Give an entry that is one dimension short a new one at ``dim``.
        sort: Join in the order of the keys' names, and not in the order given.

    >>> from tensordict import TensorDict
    >>> CatTensors(["b", "a"], "ab")(TensorDict(a=torch.zeros(1), b=torch.ones(2)))["ab"]
    tensor([0., 1., 1.])
    """

    arrays = True
    bound_constants: _Join

    def __init__(
        self,
        in_keys: KeyList = None,
        out_key: Key = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        super().__init__(in_keys)
        self.out_key, self.dim, self.del_keys = as_key(out_key), dim, del_keys
        self.unsqueeze_if_oor, self.sort = unsqueeze_if_oor, sort
        self.check_settings()

    def check_settings(self) -> None:
        check_dim("dim", self.dim)

    def _candidates(self, specs: FrameSpecs) -> list[Key]:
        return specs.observation_keys if self.takes_all else actor_measurements(specs)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        declared = self.declared_keys.in_keys
        keys = (
            self._candidates(specs)
            if declared is None
            else [k for key in declared for k in specs.leaves(key)]
        )
        if not keys:
            raise ValueError("It has nothing to concatenate. Pass in_keys.")
        return Keys(tuple(sorted(keys, key=path) if self.sort else keys), as_keys([self.out_key]))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        parts = [specs.observed(key) for key in self.in_keys]
        join = self.make_constants(specs)
        try:
            joined = join.of([spec.zero() for spec in parts])
        except (IndexError, RuntimeError) as error:
            shapes = {key: tuple(specs[key].shape) for key in self.in_keys}
            raise ValueError(
                f"It cannot join the shapes {shapes} along dim {self.dim}: {error} Flatten them "
                "first, or pass unsqueeze_if_oor=True for entries that are one dimension short."
            ) from error
        bounds = [bounds_of(spec) for spec in parts]
        sides = None if None in bounds else [join.of(side) for side in zip(*bounds)]
        spec = within(sides, joined.shape, joined.device, joined.dtype)
        return specs.without(*join.removed).with_entry(self.out_keys[0], spec)

    def make_constants(self, specs: FrameSpecs) -> _Join:
        dims = [specs[key].ndim for key in self.in_keys]
        return _Join(
            dim=self.dim,
            dtype=functools.reduce(torch.promote_types, (specs[key].dtype for key in self.in_keys)),
            short=[self.unsqueeze_if_oor and ndim < max(*dims, -self.dim) for ndim in dims],
            removed=[
                key for key in specs.observation_keys if self.del_keys and key in self.in_keys
            ],
        )

    def render(self, frame: Frame, state: State) -> Frame:
        keys, (out,) = self.bound_keys.in_keys or (), self.bound_keys.out_keys or ()
        joined = self.bound_constants.of([frame[key] for key in keys])
        return _without(frame, self.bound_constants.removed) | {out: joined}


class _Join(NamedTuple):
    """``short`` says which entries need a new dimension at ``dim``."""

    dim: int
    dtype: torch.dtype
    short: list[bool]
    removed: list[Key]

    def of(self, values: Sequence[Array]) -> Array:
        new_dim = (..., None, *[slice(None)] * (-1 - self.dim))
        parts = [x[new_dim] if short else x for x, short in zip(values, self.short)]
        return cat([cast(part, self.dtype) for part in parts], self.dim)


def _without(frame: Frame, keys: Sequence[Key]) -> Frame:
    result = frame.copy()
    for key in keys:
        del result[key]
    return result


def _moves(
    specs: FrameSpecs, sources: Sequence[Key] | None, targets: Sequence[Key] | None
) -> tuple[tuple[Key, ...], tuple[Key, ...]]:
    """Return the leaves below each source, and where each of them goes."""
    moves = [
        (leaf, join(target, path(leaf)[len(path(source)) :]))
        for source, target in zip(sources or (), targets or ())
        for leaf in specs.leaves(source)
    ]
    for _, target in moves:
        if is_under(target, NEXT):
            raise ValueError(f'{target!r} cannot be used as a key: the name "next" is reserved.')
    return tuple(leaf for leaf, _ in moves), tuple(target for _, target in moves)
