"""Lists, mappings and tensors of a transform, into which no write goes unnoticed.

What a chain works out from a setting would otherwise go stale, and the write would apply in part.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)})
_KEEP_VALUES = frozenset({"requires_grad_", "share_memory_", "detach_"})


def _refuse(container: object, *_: object, **__: object) -> NoReturn:
    raise TypeError(
        f"A transform's keys and settings, here {container}, cannot be changed in place. Assign a "
        "new value, which is an edit."
    )


class ReadOnlyList(list[T]):
    """A list whose copies are plain. So is the result of ``+=``, which Python then assigns."""

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __imul__ = _refuse

    def __iadd__(self, items: Iterable[T]) -> list[T]:  # type: ignore[override, misc]
        return [*self, *items]

    def __reduce__(self) -> tuple[type, tuple[list[T]]]:
        return list, ([*self],)


def key_list(keys: Iterable[T] | None) -> list[T]:
    """Return keys as a list that refuses changes, which could not reach their transform."""
    return list(keys or ()) if torch.compiler.is_compiling() else ReadOnlyList(keys or ())


class ReadOnlyDict(dict[object, T]):
    """A dict whose copies are plain. So is the result of ``|=``, which Python then assigns."""

    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = _refuse

    def __ior__(self, items: Mapping[object, T]) -> dict[object, T]:  # type: ignore[override, misc]
        return {**self, **items}

    def __reduce__(self) -> tuple[type, tuple[dict[object, T]]]:
        return dict, ({**self},)


class WatchedTensor(Tensor):
    """Another handle on a tensor's memory, which calls ``on_write`` before each write into it.

    Views of it are watched too, and its NumPy arrays are read-only. All other results are plain.
    """

    plain: Tensor
    on_write: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        for target in _watched_in(_written_by(func, args, kwargs)):
            target.on_write()
        result = func(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})
        return _guarding_views(result, _watched_in([*args, *kwargs.values()]))


def watched(tensor: Tensor, on_write: Callable[[], None]) -> Tensor:
    handle = tensor.as_subclass(WatchedTensor)
    vars(handle).update(plain=tensor, on_write=on_write)
    return handle


def plain(value: T) -> T:
    """Return ``value`` with ordinary tensors in place of watched ones."""
    found: Any = value
    if isinstance(value, WatchedTensor):
        found = value.plain
    elif type(value) in (list, tuple):
        found = type(found)(map(plain, found))
    return found


def guarded(value: object, on_write: Callable[[], None]) -> object:
    """Return a copy of a mutable setting to keep: an array as a watched tensor, else read-only."""
    if type(value := plain(value)) is Tensor or isinstance(value, np.ndarray):
        with torch.inference_mode(False):
            own = (
                value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value.copy())
            )
            return watched(own, on_write)
    if isinstance(value, list):
        return ReadOnlyList(guarded(item, on_write) for item in value)
    if type(value) is tuple:
        return tuple(guarded(item, on_write) for item in value)
    if isinstance(value, dict):
        return ReadOnlyDict({k: guarded(item, on_write) for k, item in value.items()})
    return value


def _written_by(func: object, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    if is_in_place or name in _WRITERS or kwargs.get("inplace"):
        return [args[0] if args else kwargs.get("tensor")]
    return [kwargs.get("out")]


def _watched_in(value: object) -> list[WatchedTensor]:
    if isinstance(value, (list, tuple)):
        return [each for item in value for each in _watched_in(item)]
    return [value] if isinstance(value, WatchedTensor) else []


def _guarding_views(result: object, sources: list[WatchedTensor]) -> object:
    if type(result) is tuple:
        return tuple(_guarding_views(each, sources) for each in result)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    if type(result) is Tensor and result.layout == torch.strided and not result.is_meta:
        for source in sources:
            if result.untyped_storage().data_ptr() == source.plain.untyped_storage().data_ptr():
                return watched(result, source.on_write)
    return result
