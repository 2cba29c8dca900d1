"""Telling objects that their process has been forked."""

from __future__ import annotations

import os
import weakref

__all__: list[str] = []


class ForkAware:
    """An object that holds something which a forked child must not share as it is."""

    def watch_for_forks(self) -> None:
        _watching.add(self)

    def before_fork(self) -> None:
        pass

    def after_fork_in_parent(self) -> None:
        pass

    def after_fork_in_child(self) -> None:
        pass


_watching: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_forking: list[ForkAware] = []


def _before() -> None:
    for each in list(_watching):
        each.before_fork()
        _forking.append(each)


def _in_parent() -> None:
    while _forking:
        _forking.pop().after_fork_in_parent()


def _in_child() -> None:
    while _forking:
        _forking.pop().after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
