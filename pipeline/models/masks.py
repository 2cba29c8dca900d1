"""Finding the masks that restrict an actor's choices, and checking their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.envs import EnvBase
from pipeline.envs.transformed import steps_around
from pipeline.keys import ACTION_MASK, DEFAULT_MASK, DONE, VALID, Key, join, path
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import MaskFormat, is_continuous
from pipeline.specs.spec import mask_key_of
from pipeline.transforms import Exclude, Rename
from pipeline.transforms.default_keys import is_mask as is_mask

_FAULTS = (
    "must hold only 0 and 1. Keep it out of transforms such as VecNorm, or rename it if it is "
    "no mask",
    "allows no action. Make the env always allow one, if only to do nothing",
)


class Mask(NamedTuple):
    """The observation ``key``, which restricts one action."""

    key: Key
    format: MaskFormat

    def faults(self, data: TensorDictBase) -> Tensor:
        """Return a flag for each way to be wrong. Where an episode has ended, anything will do."""
        mask: Any = data[self.key]
        is_odd = ((mask != 0) & (mask != 1)).reshape(*data.shape, -1).any(-1)
        is_empty = ~self.format.table(mask).any(-1).all(-1)
        by_row = torch.stack([is_odd, is_empty], -1)
        if DONE in data:
            by_row = by_row & ~data[DONE]
        if VALID in data:
            by_row = by_row & data[VALID]
        return by_row.reshape(-1, 2).any(0)

    def raise_for(self, faults: list[Any]) -> None:
        for found, fault in zip(faults, _FAULTS):
            if found:
                raise ValueError(f"The action mask {self.key!r} {fault}.")


def find_masks(specs: FrameSpecs) -> dict[Key, Mask]:
    """Return the mask of each action that has one."""
    actions = [key for key in chosen_actions(specs) if not is_continuous(specs[key])]
    named = {action: key for action in actions if (key := mask_key_of(specs[action]))}
    if ACTION_MASK in specs and not named:  # A later transform has rebuilt the action's spec.
        raise ValueError(
            "The policy cannot follow the ActionMask, because a later transform changes its "
            "action. Put the ActionMask after that transform, with a mask for the new action."
        )
    keys = {action: join(DEFAULT_MASK, path(action)[1:]) for action in actions}
    keys = {action: key for action, key in keys.items() if key in specs and key != DEFAULT_MASK}
    if actions and DEFAULT_MASK in specs and DEFAULT_MASK not in named.values():
        if len(actions) > 1:
            raise ValueError(
                f"{DEFAULT_MASK!r} could belong to any of the actions {actions}. Say which with "
                "ActionMask(action_key=...), or give a Dict of masks with the actions' names."
            )
        keys[actions[0]] = DEFAULT_MASK
    return {action: _mask(specs, action, key) for action, key in (keys | named).items()}


def _mask(specs: FrameSpecs, action: Key, key: Key) -> Mask:
    try:
        return Mask(key, MaskFormat.of(specs[action], specs[key if key in specs else ACTION_MASK]))
    except ValueError as error:
        raise ValueError(
            f"{key!r} does not fit the action {action!r}. {error} If it is no mask, rename it."
        ) from None


def check_masks_are_followed(env: EnvBase, followed: Mapping[Key, Mask]) -> None:
    """Refuse an entry with a mask's name that is nested, or that a chain has used up."""
    specs = env.specs
    if followed or all(is_continuous(specs[key]) for key in specs.action_keys):
        return
    # To exclude or rename an entry is to say that it is no mask.
    steps = [s for s in steps_around(env) if not isinstance(s.node.transform, (Exclude, Rename))]
    lost = [key for step in steps for key in step.before if key not in step.after]
    for key in (*lost, *specs.observation_keys):
        if path(key)[-1] == DEFAULT_MASK:
            raise ValueError(
                f"The policy would not follow {key!r}, which is nested or does not get through "
                f"the chain. Begin the chain with ActionMask(mask_key={key!r}), or rename the "
                "entry if it is no mask."
            )
