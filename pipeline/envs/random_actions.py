"""Drawing actions at random, within an action mask if the chain has one."""

from __future__ import annotations

import torch

from pipeline.arrays.checks import Fault
from pipeline.arrays.values import CPU, as_tensor, upload
from pipeline.envs.core import Episode
from pipeline.envs.source import Simulation
from pipeline.keys import ACTION_MASK, DONE, Key
from pipeline.specs import OneHot
from pipeline.specs.masks import MaskFormat, choices_of
from pipeline.specs.spec import mask_key_of

_NONE_ALLOWED = Fault(ValueError, "The action mask allows no action.")


def random_action(key: Key, episode: Episode, simulation: Simulation) -> torch.Tensor:
    """Return an action for each env. It is drawn on the CPU, so a seed gives the same anywhere."""
    layout, frame, generator = episode.prepared.layout, episode.frame, simulation.generator
    spec, batch = layout.specs[key], layout.batch
    if not (mask_key_of(spec) and ACTION_MASK in frame):
        return spec.rand(batch, generator=generator)
    form = MaskFormat.of(spec, layout.specs[ACTION_MASK])
    mask = as_tensor(frame[ACTION_MASK], None if layout.on_tensors else CPU)
    ended = as_tensor(frame[DONE], mask.device).reshape(*batch, *[1] * len(form.shape))
    allowed = form.table(mask | ended)  # The action of a filler step means nothing.
    if layout.on_tensors:
        with simulation.checking(layout.all_rows) as checks:
            checks.require(allowed.any(-1), _NONE_ALLOWED)
    elif not allowed.any(-1).all():
        raise ValueError(f"The action mask allows no action: {mask}.")
    scores = upload(torch.rand(allowed.shape, generator=generator), allowed.device)
    choice = form.as_elements(scores.masked_fill(~allowed, -1).argmax(-1))
    if isinstance(spec, OneHot):
        choice = choice.unsqueeze(-1) == torch.arange(spec.n, device=choice.device)
    elif (low := choices_of(spec)[0]).any():
        choice = choice + upload(low.long(), choice.device)
    return choice.to(spec.device, spec.dtype)
