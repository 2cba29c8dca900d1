"""The error types. Each is a subclass of the built-in type that a caller would expect."""

from __future__ import annotations

import importlib
from types import ModuleType

__all__ = ["EnvStateError", "MissingKeyError", "NonFiniteError", "WorkerError"]


class MissingKeyError(KeyError):
    """A key is not there. Unlike ``KeyError``, it prints its message without escapes."""

    def __str__(self) -> str:
        return str(self.args[0])


class EnvStateError(RuntimeError):
    """The env cannot do this now: it is closed, has not started, or its episode has ended."""


class NonFiniteError(ValueError):
    """NaN or infinity under ``key``, in the env at batch index ``row``."""

    def __init__(self, key: str | tuple[str, ...], row: tuple[int, ...], advice: str) -> None:
        super().__init__(key, row, advice)
        self.key, self.row, self.advice = key, row, advice

    def __str__(self) -> str:
        row = self.row[0] if len(self.row) == 1 else self.row or 0
        return f"Key {self.key!r} is not finite: row {row} holds NaN or infinity. {self.advice}"


class HookError(TypeError, ValueError):
    """A transform's hooks disagree with its specs or its declared keys, at ``key`` if known."""

    def __init__(self, message: str, key: str | tuple[str, ...] | None = None) -> None:
        super().__init__(message)
        self.key = key


class NumpyOnlyError(HookError):
    """Hooks with ``arrays = True`` have failed on tensors."""


class NoWayBackError(HookError):
    """A transform has no ``encode``, and a search through its ``inverse`` has failed."""


class WorkerError(RuntimeError):
    """A worker raised, died or stopped answering.

    Where it raised, this is also an instance of the original error's type.
    """

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WorkerError, (str(self),)


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, feature) from error


def missing_extra(extra: str, feature: str) -> ImportError:
    return ImportError(
        f'{feature} needs the "{extra}" extra, rl-pipeline[{extra}]. '
        f'In a clone of the project, run: pip install ".[{extra}]"'
    )
