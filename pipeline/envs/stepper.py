"""Stepping an env and resetting what has ended, for all that drives one."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays import any_true, true_rows
from pipeline.engine.modes import plain_torch, restoring_modes
from pipeline.envs.core import Core, Episode, Options, TensorSteps
from pipeline.envs.layout import Layout
from pipeline.envs.tensor_steps import TensorStepper
from pipeline.errors import EnvStateError
from pipeline.keys import DONE, Frame


def step(core: Core, layout: Layout, actions: Frame, then_reset: bool) -> Episode:
    """Step a running env, and return its episode from before any reset that follows."""
    had_gradients = torch.is_grad_enabled()
    if layout.marks:
        core.clock.tick(core.current().frame)
    try:
        if layout.on_tensors:
            return _tensor_steps(core).step(core, actions, then_reset)
        stepped = core.step(actions, then_reset)
        if then_reset and any_true(stepped.frame[DONE]):
            reset_ended(core)
        return stepped
    except BaseException:  # As restoring_modes does, without the cost of its call.
        torch.set_grad_enabled(had_gradients)
        raise


def reset_ended(core: Core) -> None:
    """Reset the rows whose episodes have ended, unless a filler step is going to."""
    episode = core.current()
    layout = episode.prepared.layout
    if layout.resets_by_filler:
        return
    done = layout.ended(episode.frame[DONE])
    if layout.on_tensors:
        _tensor_steps(core).reset(core, done, None)
    elif any_true(done):
        core.reset(true_rows(done) if core.batch else None, None)


@restoring_modes
def reset(core: Core, rows: Tensor | None = None, options: Options = None) -> None:
    """Reset the rows of a ``[*batch, 1]`` mask in a running env, or all of any env."""
    if core.episode is None or core.episode.prepared is not core.prepared:
        core.build()
    layout = core.layout
    if not layout.on_tensors:
        core.reset(None if rows is None else true_rows(rows.cpu().numpy()), options)
    else:
        mask = None if rows is None else rows.to(layout.specs[DONE].device, copy=True)
        _tensor_steps(core).reset(core, mask, options)


def _tensor_steps(core: Core) -> TensorSteps:
    prepared = core.prepare()
    if prepared.tensor_steps is None:
        with plain_torch(core.simulation.inference):
            prepared.tensor_steps = TensorStepper(core)
    return prepared.tensor_steps


def check_can_go_on(episode: Episode) -> None:
    """Raise for a host frame in which an episode has ended, unless a filler step follows."""
    layout = episode.prepared.layout
    done = layout.ended(episode.frame[DONE])
    if any_true(done) and not layout.resets_by_filler:
        rows = np.argwhere(done[..., 0]).squeeze(-1 if done.ndim == 2 else ())
        where = f" in rows {rows.tolist()}" if done.ndim > 1 else ""
        raise EnvStateError(
            f"The episode has ended{where}. Call reset() first, or use step_and_maybe_reset()."
        )
