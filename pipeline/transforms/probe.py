"""Trying a user's function on made-up data, to infer its specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from pipeline.engine.modes import plain_torch, restoring_modes

R = TypeVar("R")


@restoring_modes
def probe(trial: Callable[[tuple[int, ...], torch.Generator], R]) -> R:
    """Return ``trial(batch, generator)`` without a batch, or with one if it needs one.

    The global random stream is left as it was, so that resolving never changes a seeded run.
    """
    generator = torch.Generator().manual_seed(0)
    with plain_torch(), torch.random.fork_rng(devices=[]):
        try:
            return trial((), generator)
        except (IndexError, RuntimeError, ValueError) as unbatched:
            try:
                return trial((2,), generator)
            except (IndexError, RuntimeError, ValueError):
                raise unbatched from None
