"""An env's observations, actions and masks in the forms that Stable-Baselines3 takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.envs.array_stepper import Side, space_of
from pipeline.envs.backends.adapters.protocol import Space
from pipeline.envs.layout import Layout
from pipeline.keys import Frame, Key, path
from pipeline.models.masks import Mask, find_masks
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.spec import effective
from pipeline.transforms.default_keys import is_reward_record

# The key of each entry of a Dict, by its name there. The name of any other space is None.
Names = dict[str | None, Key]


class Observations:
    """All but a mask and records of rewards, as one array or a flat dict of them, by row."""

    def __init__(self, layout: Layout) -> None:
        mask = mask_in(layout.specs)
        hidden = [key for key in layout.specs if is_reward_record(key)] + [
            *(mask.leaves if mask else ())
        ]
        keys = [key for key in layout.specs.observation_keys if key not in hidden]
        self.names: Names = {"/".join(path(key)): key for key in keys}
        if len(self.names) < len(keys) or not keys:
            raise ValueError(f"SB3 needs observations with names of their own, but got {keys}.")
        if len(keys) == 1:
            self.names = {None: keys[0]}
        sides = {name: Side(layout, [key], is_action=False) for name, key in self.names.items()}
        parts: Any = {name: side.space for name, side in sides.items()}
        self.space: Space = parts[None] if None in parts else spaces.Dict(parts)
        self._readers = {name: (x.read, (-1, *(x.space.shape or ()))) for name, x in sides.items()}

    def read(self, frame: Frame) -> Any:
        return joined({name: read(frame).reshape(to) for name, (read, to) in self._readers.items()})

    def row(self, observations: Any, row: int) -> Any:
        return joined({name: x[row] for name, x in parts_of(observations).items()})


def parts_of(value: Any) -> dict[Any, Any]:
    """Return the entries of a dict or a Dict space by name, or any other value under ``None``."""
    return dict(value) if isinstance(value, (dict, spaces.Dict)) else {None: value}


def joined(parts: dict[str | None, Any]) -> Any:
    return parts.get(None, parts)


def action_space_of(specs: FrameSpecs) -> Space:
    """SB3 needs bounds, so behind an ``ActionClip`` it gets those of the clip."""
    key, *others = chosen_actions(specs)
    if others:
        raise ValueError(f"SB3 gives one action, but this env takes {[key, *others]}.")
    return space_of(effective(specs[key]).to("cpu"), is_action=True)


def mask_in(specs: FrameSpecs) -> Mask | None:
    return next(iter(find_masks(specs).values()), None)


def flags_by_choice(mask: Mask, parts: Sequence[Tensor], rows: int) -> Tensor:
    """Return the values of a mask's leaves as sb3-contrib takes them."""
    if mask.format.is_joint:
        raise ValueError(
            f"{mask.key!r} has a flag for each combination of choices, and MaskablePPO takes one "
            "for each choice."
        )
    return torch.cat([part.reshape(rows, -1) for part in parts], -1) != 0
