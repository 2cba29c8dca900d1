"""A transform's settings: the arguments of its constructor, which double as attributes."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

_cached: Any = functools.cache


@_cached
def setting_names(cls: type) -> tuple[str, ...]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return tuple(p.name for p in parameters if p.kind != p.VAR_KEYWORD)


@_cached
def inherited_setting_names(cls: type, root: type) -> frozenset[str]:
    """Return the settings of ``cls`` and of its base classes up to ``root``."""
    bases = [base for base in cls.__mro__ if issubclass(base, root)]
    return frozenset(name for base in bases for name in setting_names(base))


@_cached
def built_in_setting_names(cls: type, root: type) -> frozenset[str]:
    """Return those of the settings that the library's own code reads."""
    built_in = next(base for base in cls.__mro__ if issubclass(base, root) and is_built_in(base))
    return inherited_setting_names(built_in, root)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("pipeline.")


@_cached
def takes_state(inverse: Any) -> bool:
    """Whether an ``inverse`` has a second argument, which is named ``state`` or has no default."""
    more = list(inspect.signature(inverse).parameters.values())[2:3]
    named = [p for p in more if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.name == "state" or p.default is p.empty for p in named)


def show_settings(transform: object) -> str:
    shown = []
    for name in setting_names(type(transform)):
        value = getattr(transform, name, None)
        if isinstance(value, torch.Tensor):
            readable = value.numel() == 1 and not value.is_meta
            value = value.item() if readable else f"<{tuple(value.shape)}>"
        if isinstance(value, (int, float, str, tuple, torch.dtype)) or (
            isinstance(value, list) and value
        ):
            shown.append(f"{name}={value!r}")
    return ", ".join(shown)


def overridden_by_user(cls: type, names: tuple[str, ...]) -> bool:
    """Whether a subclass from outside this library replaces any of these methods."""
    return any(
        not base.__module__.startswith(("pipeline.", "torch.")) and name in vars(base)
        for base in cls.__mro__
        for name in names
    )
