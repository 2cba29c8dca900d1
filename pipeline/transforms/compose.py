"""A chain of transforms that can be edited like a list."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NoReturn, SupportsIndex

from torch import nn

from pipeline.engine.node import Branch, Node, Position, all_leaves
from pipeline.engine.ownership import adopt, note_edit, outermost_chain, owners_of, release
from pipeline.engine.plan import resolve
from pipeline.interrupts import uninterrupted
from pipeline.keys import Key
from pipeline.pickles import Reduced, reduced
from pipeline.specs import FrameSpecs
from pipeline.transforms.base import Transform
from pipeline.transforms.function import FunctionTransform
from pipeline.transforms.guarded_values import key_list

Member = Transform | Callable[..., object]
Index = int | slice | Sequence[int]


class Group(Transform, Branch):
    """A transform whose work is done by its members."""

    _members: tuple[Transform, ...] = ()

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The members, in their order."""
        return self._members

    @property
    def history(self) -> int | None:  # type: ignore[override]
        lengths = [member.history for member in self._members]
        return None if None in lengths else sum(length or 0 for length in lengths)

    @property
    def frozen(self) -> bool:  # type: ignore[override]
        """Whether it has members, and all of them are frozen."""
        leaves = [leaf for _, leaf in self.leaves(running=False) if not isinstance(leaf, Group)]
        return bool(leaves) and all(leaf.frozen for leaf in leaves)

    def leaves(self, running: bool) -> Iterator[tuple[Position, Node]]:
        for index, member in enumerate(self._members):
            for position, leaf in all_leaves(member, running):
                yield (index, *position), leaf

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for member in set(self._members):
            adopt(member, self)

    def extra_repr(self) -> str:
        return ""


class Compose(Group):
    """Transforms that run in order, and actions that run through them in reverse.

    It is a mutable sequence, and edits take effect at the next use, also in a running env. An
    index is an int, a slice or a list of ints; the last two give a read-only view. A plain
    callable on a TensorDict is accepted wherever a transform is.

    >>> from pipeline.transforms import Exclude, VecNorm
    >>> chain = Compose(VecNorm(), Exclude("debug"))
    >>> chain[0], chain[1] = chain[1], chain[0]
    >>> type(chain.pop()).__name__, len(chain)
    ('VecNorm', 1)
    """

    def __init__(self, *transforms: Member) -> None:
        super().__init__()
        self._edit(transforms)

    @property  # type: ignore[misc]
    def in_keys(self) -> list[Key]:
        """The keys that members read and no earlier member writes."""
        keys: list[Key] = []
        written: set[Key] = set()
        for member in self._members:
            keys += [key for key in member.in_keys if key not in written and key not in keys]
            written.update(member.out_keys)
        return key_list(keys)

    @property  # type: ignore[misc]
    def out_keys(self) -> list[Key]:
        """The keys that its members write."""
        keys = dict.fromkeys(key for member in self._members for key in member.out_keys)
        return key_list(keys)

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        return resolve(self, specs).after

    def _edit(self, items: Iterable[Member]) -> None:
        """Replace the members. Every edit comes through here, and is checked before it is made."""
        old = set(self._members)
        new = tuple(item if item in old else self._admit(item) for item in map(as_transform, items))
        self._commit(old, new)

    @uninterrupted
    def _commit(self, old: set[Transform], new: tuple[Transform, ...]) -> None:
        for member in old.difference(new):
            release(member, self)
        for member in set(new).difference(old):
            adopt(member, self)
        self._set_members(new)
        note_edit(self)

    def _set_members(self, members: tuple[Transform, ...]) -> None:
        old = self._members
        for index, member in enumerate(members):
            if index >= len(old) or old[index] is not member:
                nn.Module.add_module(self, str(index), member)
        for index in range(len(members), len(old)):
            nn.Module.__delattr__(self, str(index))
        vars(self)["_members"] = members

    def _admit(self, member: Transform) -> Transform:
        if isinstance(member, ChainView):
            raise ValueError(
                "A slice is a view of transforms that another chain owns. Add its clone(), or "
                "assign it to a slice of the same chain."
            )
        if members_before(member, self) is not None:
            raise ValueError("A chain cannot contain itself.")
        if owners_of(member) and outermost_chain(member) is not outermost_chain(self):
            raise already_owned(member)
        return member

    def _position(self, index: Any) -> int:
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(
                f"A chain is indexed by an int, a slice or a list of ints, but got {index!r}."
            ) from None
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of range for a chain of {len(self)}.")
        return position % len(self)

    def _positions(self, index: Index) -> list[int] | None:
        """Return the positions that a slice or list selects, or None for a single index."""
        if isinstance(index, slice):
            return list(range(len(self))[index])
        if isinstance(index, (list, tuple, range)):
            return [self._position(entry) for entry in index]
        return None

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Transform]:
        return iter(self._members)

    def __reversed__(self) -> Iterator[Transform]:
        return reversed(self._members)

    def __contains__(self, item: object) -> bool:
        return any(_matches(member, item) for member in self._members)

    def __getitem__(self, index: Index) -> Any:
        positions = self._positions(index)
        if positions is None:
            return self._members[self._position(index)]
        return ChainView(*(self._members[position] for position in positions))

    def __setitem__(self, index: Index, value: Any) -> None:
        members: list[Member] = list(self._members)
        positions = self._positions(index)
        if positions is None:
            members[self._position(index)] = value
        elif isinstance(index, slice):
            members[index] = self._as_list(value)
        else:
            values = self._as_list(value)
            if len(values) != len(positions) or len(set(positions)) != len(positions):
                raise ValueError(
                    f"Expected one transform for each of the distinct positions {index}, "
                    f"but got {len(values)}."
                )
            for position, item in zip(positions, values):
                members[position] = item
        self._edit(members)

    @staticmethod
    def _as_list(values: object) -> list[Member]:
        if not isinstance(values, Iterable):
            raise TypeError(f"Expected a list of transforms, but got {type(values).__name__}.")
        return list(values)

    def __delitem__(self, index: Index) -> None:
        positions = self._positions(index)
        gone = {self._position(index)} if positions is None else set(positions)
        self._edit([member for at, member in enumerate(self._members) if at not in gone])

    def __iadd__(self, transforms: Iterable[Member]) -> Compose:
        return self.extend(transforms)

    def insert(self, index: int, transform: Member) -> Compose:
        """Add a member before this position."""
        if not -len(self) <= operator.index(index) <= len(self):
            raise IndexError(f"index {index} is out of range for a chain of {len(self)}.")
        self._edit((*self._members[:index], transform, *self._members[index:]))
        return self

    def append(self, transform: Member) -> Compose:
        """Add a transform or a callable at the end."""
        return self.insert(len(self), transform)

    def extend(self, transforms: Iterable[Member]) -> Compose:
        """Add several members at the end, in one edit."""
        self._edit((*self._members, *self._as_list(transforms)))
        return self

    def pop(self, index: int | None = None) -> Transform:
        """Remove and return a transform, by default the last. It keeps its statistics."""
        position = self._position(-1 if index is None else index)
        member = self._members[position]
        del self[position]
        return member

    def index(self, item: Member) -> int:
        """Return the position of a member."""
        for position, member in enumerate(self._members):
            if _matches(member, item):
                return position
        raise ValueError(f"{item!r} is not in the chain.")

    def count(self, item: Member) -> int:
        """Return how often this is a member."""
        return sum(_matches(member, item) for member in self._members)

    def remove(self, item: Member) -> None:
        """Remove this member, which keeps its statistics."""
        del self[self.index(item)]

    def reverse(self) -> None:
        """Reverse the order of the members."""
        self._edit(self._members[::-1])

    def clear(self) -> None:
        """Remove all members."""
        self._edit(())

    def add_module(self, name: str, module: nn.Module | None) -> NoReturn:
        raise TypeError("Edit a Compose as a list: append, insert, pop, or assign to an index.")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) or name.isdigit():
            self.add_module(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name.isdigit():
            self.add_module(name, None)
        super().__delattr__(name)


MutableSequence.register(Compose)


class ChainView(Compose):
    """Some members of a chain, read-only. It owns nothing, and a copy of it is a ``Compose``."""

    saved_as = "Compose"

    def __init__(self, *transforms: Transform) -> None:
        Transform.__init__(self)
        self._set_members(transforms)

    def _edit(self, items: Iterable[Member]) -> NoReturn:
        raise TypeError(
            "A slice is a read-only view. Edit the chain itself, or the slice's clone()."
        )

    @property
    def parent(self) -> object:
        return self._members[0].parent if self._members else None

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(Compose, "pipeline.transforms", self.__getstate__())


def members_before(chain: Transform, target: nn.Module) -> list[Transform] | None:
    """Return the members, at any depth, that run before ``target``; None if it is absent."""
    if chain is target:
        return []
    members = chain.transforms if isinstance(chain, Group) else ()
    for index, member in enumerate(members):
        inner = members_before(member, target)
        if inner is not None:
            return [*members[:index], *inner]
    return None


def as_transform(item: Member) -> Transform:
    if isinstance(item, Transform):
        return item
    if any(base.__module__.startswith("torchrl.envs.") for base in type(item).__mro__):
        raise TypeError(
            f"This {type(item).__name__} is from TorchRL, whose hooks a chain never calls. Use "
            "the transform of that name in pipeline.transforms, or see docs/moving-over.md."
        )
    if isinstance(item, type) or not callable(item):
        advice = " Pass an instance, not the class." if isinstance(item, type) else ""
        raise TypeError(
            f"Expected a Transform or a callable on a TensorDict, but got {item!r}.{advice}"
        )
    return FunctionTransform(item)


def already_owned(member: Transform) -> ValueError:
    return ValueError(
        f"This {type(member).__name__} already belongs to another chain or env. Use its clone() "
        "or shared_copy(), or remove it there first."
    )


def _matches(member: Transform, item: object) -> bool:
    return member is item or (isinstance(member, FunctionTransform) and member.function is item)
