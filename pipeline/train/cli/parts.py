"""The options that bring a user's own code to any command."""

from __future__ import annotations

import importlib
import inspect
import operator
import os
import sys
from dataclasses import dataclass, field
from typing import Annotated, Any

from tyro.conf import UseAppendAction, arg

from pipeline.transforms import Transform

_Name = Annotated[str | None, arg(metavar="MODULE:NAME")]


@dataclass(frozen=True, kw_only=True)
class Parts:
    imports: Annotated[UseAppendAction[list[str]], arg(name="import", metavar="MODULE")] = field(
        default_factory=list
    )
    """Import this module first, for the envs or transforms that it registers. Repeatable."""
    env_factory: _Name = None
    """A function that takes n and returns a batch of n envs."""
    networks: _Name = None
    """A function that takes the env's specs and returns an actor and a critic."""
    transform: _Name = None
    """A chain, or a function that returns one, for members that JSON cannot hold."""

    def load_parts(self) -> dict[str, Any]:
        """Import all that is named, and return the parts as arguments for ``Trainer``."""
        for module in self.imports:
            _import("--import", module)
        chain = _find("--transform", self.transform)
        return {
            "env": _find("--env-factory", self.env_factory),
            "networks": _find("--networks", self.networks),
            "transform": chain if chain is None or isinstance(chain, Transform) else _made(chain),
        }


def _made(function: Any) -> object:
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise TypeError(
            "--transform names a chain, or a function without arguments that returns one. For a "
            "function on a TensorDict, name Compose(function)."
        ) from None
    return function()


def _import(option: str, module: str) -> object:
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise ValueError(f"{option} takes a module's name as for import, but got {module!r}.")
    if os.getcwd() not in sys.path:  # As "python -m" does.
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{option} cannot import {module!r}: {error}.") from error


def _find(option: str, text: str | None) -> object:
    if text is None:
        return None
    module, _, name = text.partition(":")
    if not name:
        raise ValueError(f"{option} takes MODULE:NAME, such as my_robot:make, but got {text!r}.")
    imported = _import(option, module)
    try:
        found = operator.attrgetter(name)(imported)
    except AttributeError:
        raise ValueError(f"{option}: the module {module!r} has no {name!r}.") from None
    if not callable(found):
        raise TypeError(f"{option} needs a function, but {text} is {found!r:.80}.")
    return found
