"""Transforms that rename, remove, keep or join entries."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from pipeline.arrays import NUMPY_DTYPES
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.keys import NEXT, Frame, Key, as_key, as_keys, is_under, join, path
from pipeline.specs import FrameSpecs
from pipeline.specs.spec import bounds_of, within
from pipeline.transforms.base import KeyList, Transform, key_list
from pipeline.transforms.default_keys import actor_measurements
from pipeline.transforms.tensor import action_spec, check_dim


class RenameTransform(Transform):
    """Moves entries, or whole branches, from ``in_keys`` to ``out_keys``.

    Args:
        in_keys_inv: Actions to rename, as the env names them.
        out_keys_inv: The same actions, as the policy names them.
        create_copy: Keep the entries of ``in_keys`` too. The reward and the done flags can only
            be copied.

    >>> from tensordict import TensorDict
    >>> RenameTransform(["x"], [("some", "obs")])(TensorDict(x=torch.ones(1)))["some", "obs"]
    tensor([1.])
    """

    _pairwise = True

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
        self._check_settings()

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        in_keys, out_keys, in_keys_inv, out_keys_inv = self._declared
        self._check_pairs(self._declared)
        actions = ((), ()) if specs.recorded else _moves(specs, in_keys_inv, out_keys_inv)
        return Keys(*_moves(specs, in_keys, out_keys), *actions)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        if not self.create_copy:
            for key in set(self.in_keys).intersection(specs.action_keys):
                raise ValueError(
                    f"{key!r} is an action. Rename it with in_keys_inv and out_keys_inv."
                )
            after = after.without(*self.in_keys)
        after = after.without(*self.in_keys_inv)
        for key in (*self.out_keys, *self.out_keys_inv):
            if key in after:
                raise ValueError(f"{key!r} exists already, and would be lost. Exclude it first.")
        for key, out in self._pairs():
            after = after.with_entry(out, specs.observed(key))
        for key, out in zip(self.in_keys_inv, self.out_keys_inv):
            after = after.with_action(out, action_spec(specs, key))
        return after

    def render(self, frame: Frame, state: State) -> Frame:
        kept = frame if self.create_copy else _without(frame, self.in_keys)
        return kept | {out: frame[key] for key, out in self._pairs()}

    def inverse(self, frame: Frame) -> Frame:
        pairs = zip(self.in_keys_inv, self.out_keys_inv)
        return _without(frame, self.out_keys_inv) | {key: frame[out] for key, out in pairs}

    def _hooks(self) -> Hooks:
        hooks = super()._hooks()
        return hooks if self.in_keys_inv else hooks._replace(inverse=None)

    def _kernel(self) -> Hooks:
        pairs, copies = self._pairs(), self.create_copy
        if set(self.in_keys) & set(self.out_keys):
            return self._hooks()

        def render(frame: Frame, state: State) -> Frame:
            for key, out in pairs:
                frame[out] = frame[key] if copies else frame.pop(key)
            return frame

        return self._hooks()._replace(render=render)


class _Removal(Transform):
    """Removes its ``in_keys``, which a subclass works out from ``keys``."""

    def __init__(self, *keys: Key) -> None:
        super().__init__(keys, ())

    @property
    def keys(self) -> list[Key]:
        """The keys that it was given."""
        return key_list(self._declared.in_keys)

    @keys.setter
    def keys(self, keys: KeyList) -> None:
        self._declare(in_keys=keys)

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.keys))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        for key in set(self.in_keys).intersection(specs.action_keys):
            raise ValueError(f"The action {key!r} cannot be removed: the env needs it.")
        return specs.without(*self.in_keys)

    def render(self, frame: Frame, state: State) -> Frame:
        return _without(frame, self.in_keys)

    def _kernel(self) -> Hooks:
        keys = self.in_keys

        def render(frame: Frame, state: State) -> Frame:
            for key in keys:
                del frame[key]
            return frame

        return Hooks(render=render)


class ExcludeTransform(_Removal):
    """Removes observations, or whole branches of them. A key that is absent is an error."""

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        leaves = (leaf for key in self.keys for leaf in specs.leaves(key))
        return Keys(tuple(dict.fromkeys(leaves)), ())


class SelectTransform(_Removal):
    """Removes all other observations. The action, the reward and the done flags always stay."""

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        kept = {leaf for key in self.keys for leaf in specs.leaves(key)}
        return Keys(tuple(key for key in specs.observation_keys if key not in kept), ())


class CatTensors(Transform):
    """Concatenates ``in_keys`` into ``out_key``.

    Args:
        in_keys: By default all observations but masks, the group ``"critic"``, a world's
            ``"state"``, records of rewards and a policy's memory.
        dim: Where to join them, counted from the right. The dtype is their common one.
        del_keys: Remove the observations that were joined.
        unsqueeze_if_oor: Give an entry that is one dimension short a new one at ``dim``.
        sort: Join in the order of the keys' names, and not in the order given.

    >>> from tensordict import TensorDict
    >>> CatTensors(["b", "a"], "ab")(TensorDict(a=torch.zeros(1), b=torch.ones(2)))["ab"]
    tensor([0., 1., 1.])
    """

    _spares_by_default = True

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
        self._check_settings()

    def _check_settings(self) -> None:
        check_dim("dim", self.dim)

    def _candidates(self, specs: FrameSpecs) -> list[Key]:
        return specs.observation_keys if self._takes_all else actor_measurements(specs)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        declared = self._declared.in_keys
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
        try:
            joined = self._join([spec.zero() for spec in parts], specs)
        except (IndexError, RuntimeError) as error:
            shapes = {key: tuple(specs[key].shape) for key in self.in_keys}
            raise ValueError(
                f"It cannot join the shapes {shapes} along dim {self.dim}: {error} Flatten them "
                "first, or pass unsqueeze_if_oor=True for entries that are one dimension short."
            ) from error
        bounds = [bounds_of(spec) for spec in parts]
        sides = None if None in bounds else [self._join(side, specs) for side in zip(*bounds)]
        spec = within(sides, joined.shape, joined.device, joined.dtype)
        return specs.without(*self._removed(specs)).with_entry(self.out_keys[0], spec)

    def render(self, frame: Frame, state: State) -> Frame:
        assert self.input_specs is not None
        joined = self._join([frame[key] for key in self.in_keys], self.input_specs)
        return _without(frame, self._removed(self.input_specs)) | {self.out_keys[0]: joined}

    def _removed(self, specs: FrameSpecs) -> list[Key]:
        return [key for key in specs.observation_keys if self.del_keys and key in self.in_keys]

    def _short(self, specs: FrameSpecs) -> list[bool]:
        dims = [specs[key].ndim for key in self.in_keys]
        return [self.unsqueeze_if_oor and dim < max(*dims, -self.dim) for dim in dims]

    def _dtype(self, specs: FrameSpecs) -> torch.dtype:
        return functools.reduce(torch.promote_types, (specs[key].dtype for key in self.in_keys))

    def _join(self, values: Sequence[torch.Tensor], specs: FrameSpecs) -> torch.Tensor:
        dtype = self._dtype(specs)
        parts = [
            x.unsqueeze(self.dim) if short else x for x, short in zip(values, self._short(specs))
        ]
        return torch.cat([part.to(dtype) for part in parts], self.dim)

    def _kernel(self) -> Hooks:
        specs = self.input_specs
        assert specs is not None
        dim, out, removed = self.dim, self.out_keys[0], self._removed(specs)
        dtype = NUMPY_DTYPES[self._dtype(specs)]
        inputs = list(zip(self.in_keys, self._short(specs)))

        def render(frame: Frame, state: State) -> Frame:
            parts = [np.expand_dims(frame[k], dim) if short else frame[k] for k, short in inputs]
            for key in removed:
                del frame[key]
            frame[out] = np.concatenate(parts, dim, dtype=dtype, casting="unsafe")
            return frame

        return Hooks(render=render)


def _without(frame: Frame, keys: Sequence[Key]) -> Frame:
    return {key: value for key, value in frame.items() if key not in keys}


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
