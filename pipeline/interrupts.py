"""Changes that are whole or absent, whenever a signal handler raises.

Python runs a signal's handler in the main thread, between any two instructions. So while such a
change is being made there, each handler is replaced by one that only takes a note.
"""

from __future__ import annotations

import _signal  # The module behind signal, whose conversions to enums cost ten times as much.
import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

__all__: list[str] = []

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[int, FrameType | None], Any]

# A signal that comes again after this long acts at once, so that stuck code can be stopped.
_PATIENCE_SECONDS = 5.0
_SIGNALS = sorted(_signal.valid_signals())


class _Section:
    """An uninterrupted call that is running. ``noted`` has each signal's handler and time."""

    def __init__(self) -> None:
        self.depth = 1
        self.noted: dict[int, tuple[Handler, float]] = {}


class _Delayer:
    """Stands in for a handler. Outside a section it passes signals on, so none is ever lost."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if _section is not None:
            since = _section.noted.setdefault(number, (self.handler, now))[1]
            if now - since < _PATIENCE_SECONDS:
                return
            del _section.noted[number]
        self.handler(number, frame)


_section: _Section | None = None
_installed: list[object] = []  # Every signal's handler, when they were last looked at.
_delayers: list[tuple[int, _Delayer]] = []


def uninterrupted(function: F) -> F:
    """Make the handlers of signals that come during ``function`` run only after it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _section
        if threading.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        if _section is not None:
            outer = _section
            outer.depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                outer.depth -= 1
        section, delayers = _Section(), _current_delayers()
        try:
            for number, delayer in delayers:
                _signal.signal(number, delayer)
            _section = section
            return function(*args, **kwargs)
        finally:
            _section = None
            for number, delayer in delayers:
                if _signal.getsignal(number) is delayer:
                    _signal.signal(number, delayer.handler)
            if section.noted:
                _run_handlers(section)

    return cast(F, call)


def allow_interrupts() -> None:
    """Run the handlers of noted signals now, unless this is part of a larger change."""
    is_main = threading.get_ident() == threading.main_thread().ident
    if is_main and _section is not None and _section.depth == 1 and _section.noted:
        _run_handlers(_section)


def _current_delayers() -> list[tuple[int, _Delayer]]:
    global _installed, _delayers
    handlers = list(map(_signal.getsignal, _SIGNALS))
    if handlers != _installed:
        delayers = [
            (number, handler if isinstance(handler, _Delayer) else _Delayer(handler))
            for number, handler in zip(_SIGNALS, handlers)
            if callable(handler)
        ]
        _installed, _delayers = handlers, delayers
    return _delayers


def _run_handlers(section: _Section) -> None:
    noted, section.noted = section.noted, {}
    with contextlib.ExitStack() as stack:  # It calls each, even if an earlier one has raised.
        for number, (handler, _) in reversed(noted.items()):
            stack.callback(handler, number, inspect.currentframe())
