"""Telling apart members of a chain that have one name, such as two lambdas, by their digests."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

from pipeline.engine.settings import settings_of
from pipeline.transforms import Transform

_WORDS, _VALUES, _BYTECODE = _LEVELS = range(3)
# A function can hold on to anything, so only this much of it is looked at.
_DEPTH, _ITEMS, _ELEMENTS, _PARTS = 6, 32, 1024, 2048


def marks_of(member: Transform) -> list[str]:
    """Return digests of a member, of which each covers more than the one before.

    The first has the words and operators of its functions, and the layout of its modules. The next
    adds the values that they hold, which a run may change. The last adds their bytecode, which
    changes with Python's version. Weights are left out, since the checkpoint has them.
    """
    modules = [(type(each).__name__, each.extra_repr()) for each in member.modules()][1:]
    parts = list(itertools.islice(_parts(settings_of(member), _DEPTH), _PARTS))
    texts = (repr([modules, [x for at, x in parts if at <= level]]) for level in _LEVELS)
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]


def matched(saved: Sequence[list[str]], members: list[Transform]) -> list[Transform] | None:
    """Return ``members`` in the order of the ``saved`` marks, or ``None`` if that is unknown."""
    places, left = dict(enumerate(saved)), [(marks_of(each), each) for each in members]
    chosen: dict[int, Transform] = {}

    def pair(some: list[int], offered: list[tuple[list[str], Transform]]) -> None:
        # Members that were alike in the run can stand in any order.
        if len(some) == len(offered) and all(places[p] == places[some[0]] for p in some):
            for place, each in zip(some, offered):
                chosen[place] = each[1]
                left.remove(each)
                del places[place]

    for level in reversed(_LEVELS):
        for mark in dict.fromkeys(marks[level] for marks in places.values()):
            some = [place for place, marks in places.items() if marks[level] == mark]
            pair(some, [each for each in left if each[0][level] == mark])
    pair(list(places), list(left))  # One that has been rewritten takes the place that is left.
    return None if places else [chosen[place] for place in range(len(saved))]


def _parts(value: object, depth: int) -> Iterator[tuple[int, object]]:
    """Yield what ``value`` is made of, each with its level, and the same in every process."""
    inner: list[object] = []
    if value is None or isinstance(value, (int, float, str, bytes, slice, np.generic, torch.dtype)):
        yield _VALUES, str(value)
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield _VALUES, (value.shape, value.flat[:_ELEMENTS].tobytes())
    elif isinstance(value, torch.Tensor):
        with contextlib.suppress(RuntimeError):  # It may be sparse, or have no data.
            yield _VALUES, (tuple(value.shape), value.flatten()[:_ELEMENTS].tolist())
    elif isinstance(value, FunctionType):
        yield from _code_parts(value.__code__)
        inner = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # Its variable is not assigned yet.
                inner.append(cell.cell_contents)
    elif isinstance(value, MethodType):
        inner = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    elif isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, Mapping) else value
        inner = list(itertools.islice(items, _ITEMS))
    elif isinstance(value, torch.nn.Module):
        yield _VALUES, repr(value)
        inner = list(itertools.islice(value.parameters(), _ITEMS))
    elif isinstance(value, (type, ModuleType)) or not hasattr(value, "__dict__"):
        yield _VALUES, getattr(value, "__name__", type(value).__name__)
    else:
        yield _VALUES, type(value).__name__
        inner = [vars(value)]
    if depth:
        for each in inner:
            yield from _parts(each, depth - 1)


def _code_parts(code: CodeType) -> Iterator[tuple[int, object]]:
    yield _WORDS, code.co_names
    yield _BYTECODE, code.co_code
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _code_parts(step.argval)
        elif isinstance(step.argval, frozenset):  # Its order differs between processes.
            yield _WORDS, sorted(map(repr, step.argval))
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "COMPARE_OP"):
            yield _WORDS, step.argval
        elif step.opname == "BINARY_OP":
            yield _WORDS, step.argrepr
