"""The random numbers of random transforms, which are drawn outside their hooks and any graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.engine.plan import Step
from pipeline.keys import DONE

# Returns a step's numbers for a batch shape, as [*batch, step.draws], from 0 up to 1.
Draw = Callable[[Step, Sequence[int]], Tensor]


def draw_globally(step: Step, batch: Sequence[int]) -> Tensor:
    """Draw from torch's global generator, for data that has no env and so no seed."""
    return _uniform(step, batch, None, is_start=False)


def draw_as_deployed(step: Step, batch: Sequence[int]) -> Tensor:
    """Give a transform its ``deployed_draw``, or without one draw globally."""
    if (number := getattr(step.transform, "deployed_draw", None)) is None:
        return draw_globally(step, batch)
    return torch.full((*batch, step.draws), float(number), device=step.before[DONE].device)


def draw_from(generator: np.random.Generator, step: Step, batch: Sequence[int]) -> Tensor:
    """Draw from a buffer's generator."""
    numbers = generator.random((*batch, step.draws), np.float32)
    if step.transform.draws_mark_start:
        numbers[..., 0] = 0
    return torch.from_numpy(numbers).to(step.before[DONE].device)


class Generators:
    """The generators of one env's chain: one for each device that it runs on."""

    def __init__(self, *seed: int) -> None:
        self.seed(*seed)

    def seed(self, *numbers: int) -> None:
        """Start again from these numbers or, given none, from the system's entropy."""
        self._seed = int(np.random.SeedSequence(numbers or None).generate_state(1, np.uint64)[0])
        self._by_device: dict[torch.device, torch.Generator] = {}
        self.note_start()

    def note_start(self) -> None:
        """All rows are about to begin their episodes together."""
        self._have_drawn: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_have_drawn": list(self._have_drawn)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _have_drawn=weakref.WeakSet(state["_have_drawn"]))

    def draw(self, step: Step, batch: Sequence[int]) -> Tensor:
        device, transform = step.before[DONE].device, step.transform
        if device not in self._by_device and device.type != "meta":
            self._by_device[device] = torch.Generator(device).manual_seed(self._seed)
        is_start = step.transform.draws_mark_start and transform not in self._have_drawn
        if is_start:
            self._have_drawn.add(transform)
        return _uniform(step, batch, self._by_device.get(device), is_start)


def _uniform(
    step: Step, batch: Sequence[int], generator: torch.Generator | None, is_start: bool
) -> Tensor:
    shape, device = (*batch, step.draws), step.before[DONE].device
    numbers = torch.rand(shape, generator=generator, dtype=torch.float32, device=device)
    if step.transform.draws_mark_start:
        numbers[..., 0].fill_(is_start)
    return numbers
