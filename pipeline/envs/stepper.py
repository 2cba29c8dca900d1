"""Stepping an env and resetting what has ended, for all that drives one."""

from __future__ import annotations

import numpy as np

from pipeline.arrays import Rows, any_true, true_rows
from pipeline.envs.core import Core, Episode, Options
from pipeline.errors import EnvStateError
from pipeline.keys import DONE, Frame


def step(core: Core, actions: Frame, then_reset: bool) -> Episode:
    """Step a running env, and return its episode from before any reset that follows."""
    stepped = core.step(actions, then_reset)
    if then_reset and any_true(stepped.frame[DONE]):
        reset_ended(core)
    return stepped


def reset_ended(core: Core) -> None:
    """Reset the rows whose episodes have ended, unless a filler step is going to."""
    episode = core.current()
    done = episode.frame[DONE]
    if any_true(done) and not episode.prepared.layout.fillers:
        core.reset(true_rows(done) if core.batch else None, None)


def reset(core: Core, rows: Rows | None = None, options: Options = None) -> None:
    """Reset these rows of a running env, or all of any env."""
    if core.episode is None or core.episode.prepared is not core.prepared:
        core.build()
    core.reset(rows, options)


def check_can_step(episode: Episode) -> None:
    done = episode.frame[DONE]
    if any_true(done) and not episode.prepared.layout.fillers:
        rows = np.argwhere(done[..., 0]).squeeze(-1 if done.ndim == 2 else ())
        where = f" in rows {rows.tolist()}" if done.ndim > 1 else ""
        raise EnvStateError(
            f"The episode has ended{where}. Call reset() first, or use step_and_maybe_reset()."
        )
