"""A transform's settings: the arguments of its constructor, which double as attributes."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, cast

from torch import nn

from pipeline.pickles import is_built_in

F = TypeVar("F", bound=Callable[..., object])


def once_for_each_class(function: F) -> F:
    """``functools.cache``, whose own type hides the signature and refuses a module's class."""
    return cast(F, functools.cache(function))


@once_for_each_class
def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """Return the named arguments of its constructor."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return {each.name: each for each in parameters if each.kind != each.VAR_KEYWORD}


@once_for_each_class
def setting_names(cls: type) -> frozenset[str]:
    """Return the settings of ``cls`` and of its base classes."""
    bases = [base for base in cls.__mro__ if issubclass(base, nn.Module)]
    own = [base for base in bases if base.__init__ is not nn.Module.__init__]
    return frozenset(name for base in own for name in parameters_of(base))


@once_for_each_class
def built_in_setting_names(cls: type) -> frozenset[str]:
    """Return those of the settings that the library's own code reads."""
    return setting_names(next(base for base in cls.__mro__ if is_built_in(base)))


def settings_of(transform: nn.Module) -> dict[str, object]:
    """Return those of its settings that it keeps as plain attributes."""
    names = setting_names(type(transform))
    return {name: value for name, value in vars(transform).items() if name in names}


@contextlib.contextmanager
def with_settings(transform: nn.Module, values: Mapping[str, object]) -> Iterator[None]:
    """Give it these settings for a while. That is no edit."""
    attributes = vars(transform)
    earlier = {name: attributes[name] for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        attributes.update(earlier)
