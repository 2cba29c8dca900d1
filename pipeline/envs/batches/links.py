"""Statistics that keep their identity when they are pickled for a worker."""

from __future__ import annotations

import io
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from pipeline.arrays.moments import TOTAL
from pipeline.engine.node import set_frozen
from pipeline.engine.statistics import moments_of
from pipeline.transforms import Statistics, Transform, sharing
from pipeline.transforms.base import leaves_of, reads_only
from pipeline.transforms.sharing import PackedMoments

# To a worker, by link: the totals, and whether the parent's transform is frozen.
Totals = dict[str, tuple[PackedMoments, bool | None]]
# From a worker, by link: whether the rows replace the totals or add to them, and the rows.
Learned = dict[str, tuple[bool, PackedMoments]]


def _dumps(value: Any, persistent_id: Callable[[object], object]) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> object:
            return persistent_id(item)

        def reducer_override(self, item: object) -> object:
            if isinstance(item, FunctionType) and _names_statistics(item, set()):
                item = _nameless(item)
            return super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _names_statistics(value: Any, seen: set[FunctionType]) -> bool:
    """Whether it has statistics, or is a function that reaches some among its module's globals."""
    if isinstance(value, Transform):
        return any(leaf.statistics is not None for leaf in leaves_of(value))
    if not isinstance(value, FunctionType) or value in seen:
        return isinstance(value, Statistics)
    seen.add(value)
    scope = value.__globals__
    named = (scope.get(name) for name in _names_in(value.__code__))
    return any(
        _names_statistics(each, seen)
        for each in named
        if not isinstance(each, FunctionType) or each.__globals__ is scope
    )


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _nameless(function: FunctionType) -> FunctionType:
    """Return a copy, which is pickled with its globals. By name, each worker would make its own."""
    parts = function.__globals__, None, function.__defaults__, function.__closure__
    copied = FunctionType(function.__code__, *parts)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _loads(data: bytes, linked: Mapping[str, Statistics]) -> object:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, link: tuple[str, float]) -> Statistics:
            name, decay = link
            moments_of(linked[name]).decay = decay
            return linked[name]

    return Unpickler(io.BytesIO(data)).load()


def _new_name() -> str:
    return uuid.uuid4().hex[:12]


class ParentLinks:
    """The parent's side. It holds the one true total of each linked statistics object."""

    def __init__(self) -> None:
        self._statistics: dict[str, Statistics] = {}
        self._captured: dict[str, weakref.WeakSet[Transform]] = {}

    def dumps(self, value: Any) -> tuple[bytes, list[str]]:
        """Pickle ``value`` for a worker. Also return the names of the links in it."""
        names, known = [], {id(each): name for name, each in self._statistics.items()}

        def name_of(statistics: Statistics) -> str:
            if id(statistics) not in known:
                name = known[id(statistics)] = _new_name()
                self._statistics[name] = statistics
            return known[id(statistics)]

        def persistent_id(item: object) -> object:
            if isinstance(item, Transform) and item.statistics is not None:
                self._captured.setdefault(name_of(item.statistics), weakref.WeakSet()).add(item)
            if not isinstance(item, Statistics):
                return None
            names.append(name_of(item))
            return names[-1], moments_of(item).decay

        try:
            return _dumps(value, persistent_id), names
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"{value!r} cannot be sent to a worker: {error}") from error

    def loads(self, data: bytes) -> Any:
        return _loads(data, self._statistics)

    def totals(self, names: Iterable[str]) -> Totals:
        totals: Totals = {}
        for name in names:
            captured = [transform.frozen for transform in self._captured.get(name, ())]
            frozen = all(captured) if captured else None
            totals[name] = sharing.read(moments_of(self._statistics[name]), TOTAL), frozen
        return totals

    def absorb(self, learned: Learned) -> None:
        for name, (replaces, rows) in learned.items():
            if name not in self._statistics:  # A worker's own, kept here for a restart.
                self._statistics[name] = Statistics()
            (sharing.replace if replaces else sharing.add)(moments_of(self._statistics[name]), rows)

    def keep(self, names: set[str]) -> None:
        """Let go of the statistics that no worker uses any more."""
        for name in self._statistics.keys() - names:
            del self._statistics[name]
            self._captured.pop(name, None)


class WorkerLinks:
    """A worker's side: its own copy of each linked object, renewed with every message."""

    def __init__(self) -> None:
        self._statistics: dict[str, Statistics] = {}
        self._resets: dict[str, int] = {}
        self._frozen: dict[str, bool | None] = {}
        self._paused: dict[str, list[Transform]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._statistics)

    def loads(self, data: bytes) -> Any:
        return _loads(data, self._statistics)

    def dumps(self, value: Any, links_all: bool = True) -> bytes:
        """Pickle ``value`` for the parent. For a successor, all statistics in it are linked."""
        names = {id(known): name for name, known in self._statistics.items()}

        def persistent_id(item: Any) -> object:
            if isinstance(item, Statistics) and links_all and id(item) not in names:
                name = names[id(item)] = _new_name()
                self._statistics[name], self._resets[name] = item, -1
            return (names[id(item)], moments_of(item).decay) if id(item) in names else None

        return _dumps(value, persistent_id)

    def snapshot(self) -> Callable[[], None]:
        """Return what follows the undoing of all that the transforms go through from now on."""
        names, frozen, paused = self.names, dict(self._frozen), dict(self._paused)

        def restore() -> None:
            self._frozen.update(frozen)
            self._paused.update(paused)
            for name in self._resets.keys() & names:
                self._resets[name] = -1  # The restored totals replace the parent's.

        return restore

    def renew(self, totals: Totals, transforms: Callable[[], list[Transform]]) -> None:
        for name, (rows, frozen) in totals.items():
            if name not in self._statistics:
                self._statistics[name], self._resets[name] = Statistics(), 0
                self._frozen[name] = frozen
            sharing.set_totals(moments_of(self._statistics[name]), rows)
            if frozen is not None and frozen != self._frozen.get(name):
                self.set_frozen(name, frozen, transforms())

    def set_frozen(self, name: str, frozen: bool, transforms: list[Transform]) -> None:
        """Follow the parent's transform. A copy that was frozen on its own stays frozen."""
        statistics = self._statistics[name]
        users = [t for t in transforms if t.statistics is statistics and not reads_only(t)]
        if frozen:
            self._paused[name] = [t for t in users if not t.frozen]
        else:
            users = self._paused.pop(name, users)
        for transform in users:
            set_frozen(transform, frozen)
        self._frozen[name] = frozen

    def learned(self) -> Learned:
        learned: Learned = {}
        for name, statistics in self._statistics.items():
            moments = moments_of(statistics)
            rows = sharing.take_unsent(moments)
            if moments.resets != self._resets[name]:
                self._resets[name] = moments.resets
                learned[name] = True, sharing.read(moments, TOTAL)
            elif rows:
                learned[name] = False, rows
        return learned

    def keep(self, statistics: Iterable[Statistics | None]) -> None:
        used = set(map(id, statistics))
        for name in [n for n, known in self._statistics.items() if id(known) not in used]:
            for mapping in self._statistics, self._resets, self._frozen, self._paused:
                mapping.pop(name, None)
