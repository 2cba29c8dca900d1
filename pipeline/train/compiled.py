"""Compiling a function from frames to frames, for the shapes that it usually gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pipeline.engine.compiling.graph_outputs import needs_copies
from pipeline.engine.compiling.tracing import compiled_apart
from pipeline.keys import Frame


def _call(function: Callable[..., Frame], frame: Frame, batch: tuple[int, ...]) -> Frame:
    return function(frame, batch)


class Compiled:
    """Compiles for the first batch shape. Others, as of a last minibatch, run uncompiled."""

    def __init__(self, function: Callable[..., Frame], device: torch.device) -> None:
        self._function, self._captures = function, needs_copies(device)
        options: dict[str, Any] = {"mode": "reduce-overhead"} if self._captures else {}
        self._compiled = compiled_apart(_call, {"dynamic": False, **options})
        self._batch: tuple[int, ...] | None = None

    def __call__(self, frame: Frame, batch: tuple[int, ...]) -> Frame:
        self._batch = self._batch or batch
        if batch != self._batch:
            return self._function(frame, batch)
        if not self._captures:
            return self._compiled(self._function, frame, batch)
        torch.compiler.cudagraph_mark_step_begin()
        # The next run of a CUDA graph writes into the memory of its results.
        return {k: x.clone() for k, x in self._compiled(self._function, frame, batch).items()}
