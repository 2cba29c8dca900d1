"""What evaluating and exporting need to know when they are given a trainer's env."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from pipeline.envs import EnvBase
from pipeline.envs.transformed import layers_of
from pipeline.train.returns import count_worlds
from pipeline.train.spare_envs import SpareEnvs

P = TypeVar("P")
_open: weakref.WeakSet[LiveRun] = weakref.WeakSet()


@dataclass(eq=False)
class LiveRun:
    """A trainer that has not been closed.

    Attributes:
        follow_edits: Refits if an edit is pending, and returns the actor before and after that.
        is_training: Whether it will go on with the episodes that its env is in.
    """

    spare: SpareEnvs
    follow_edits: Callable[[], tuple[nn.Module, nn.Module]]
    is_training: bool = False

    def __post_init__(self) -> None:
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        self.spare.close()


def _run_on(env: EnvBase) -> LiveRun | None:
    bare = layers_of(env)[0]
    return next((run for run in _open if run.spare.trained is bare), None)


def up_to_date(env: EnvBase, policy: P) -> P | nn.Module:
    """Have a trainer follow the edits of its ``env`` now. Its actor may then be a new object."""
    if (run := _run_on(env)) is None:
        return policy
    old, new = run.follow_edits()
    return new if policy is old else policy


def undisturbing(env: EnvBase) -> EnvBase:
    """Return what lies under the chains of ``env``, or its like if training is to go on there."""
    run, bare = _run_on(env), layers_of(env)[0]
    return run.spare.like_trained(count_worlds(bare)) if run and run.is_training else bare
