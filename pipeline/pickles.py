"""Pickles that name a class by its public package, and so do not pin the file that it is in."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable

__all__: list[str] = []

Reduced = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("pipeline.")


def reduced(cls: type, package: str, state: dict[str, object]) -> Reduced:
    """Return the result of ``__reduce_ex__`` for an object of this class and state."""
    is_exported = getattr(sys.modules.get(package), cls.__name__, None) is cls
    return object.__new__, (_Named(f"{package}:{cls.__name__}") if is_exported else cls,), state


class _Named:
    """It is unpickled as what has this name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return pkgutil.resolve_name, (self._name,)
