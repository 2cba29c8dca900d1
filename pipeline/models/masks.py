"""Finding the masks that restrict an actor's choices, and checking their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.envs import EnvBase
from pipeline.envs.transformed import steps_around
from pipeline.keys import ACTION_MASK, DONE, VALID, Key, is_under, join, path
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import MASK_NAMES, MaskFormat, has_mask_name, is_continuous
from pipeline.specs.spec import mask_key_of
from pipeline.transforms import Exclude, Rename

_FAULTS = (
    "must hold only 0 and 1. Keep it out of transforms such as VecNorm, or rename it if it is "
    "no mask",
    "allows no action. Make the env always allow one, if only to do nothing",
)


class Mask(NamedTuple):
    """The observation ``key``, which restricts one action.

    Attributes:
        leaves: ``key`` itself, or for a Tuple the entries under it, one for each element.
    """

    key: Key
    format: MaskFormat
    leaves: tuple[Key, ...]

    def read(self, data: TensorDictBase) -> Tensor:
        parts: list[Tensor] = [data[key] for key in self.leaves]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def faults(self, data: TensorDictBase) -> Tensor:
        """Return a flag for each way to be wrong. Where an episode has ended, anything will do."""
        mask = self.read(data)
        is_odd = ((mask != 0) & (mask != 1)).reshape(*data.shape, -1).any(-1)
        is_empty = ~self.format.table(mask).any(-1).all(-1)
        by_row = torch.stack([is_odd, is_empty], -1)
        if DONE in data:
            by_row = by_row & ~data[DONE]
        if VALID in data:
            by_row = by_row & data[VALID]
        return by_row.reshape(-1, 2).any(0)

    def raise_for(self, faults: list[object]) -> None:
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
    keys: dict[Key, Key] = {}
    for name in reversed(MASK_NAMES):  # If there are both, the first counts.
        own = {action: join(name, path(action)[1:]) for action in actions}
        keys |= {a: key for a, key in own.items() if key != name and _leaves(specs, key)}
        is_whole = name in specs or (len(actions) == 1 and own[actions[0]] == name)
        if actions and is_whole and _leaves(specs, name) and name not in named.values():
            if len(actions) > 1:
                raise ValueError(
                    f"{name!r} could belong to any of the actions {actions}. Say which with "
                    "ActionMask(action_key=...), or give a Dict of masks with the actions' names."
                )
            keys[actions[0]] = name
    return {action: _mask(specs, action, key) for action, key in (keys | named).items()}


def _leaves(specs: FrameSpecs, key: Key) -> list[Key]:
    return [leaf for leaf in specs.observation_keys if is_under(leaf, key)]


def _mask(specs: FrameSpecs, action: Key, key: Key) -> Mask:
    leaves = _leaves(specs, key)
    try:
        if leaves and key not in specs:
            in_order = [join(key, str(index)) for index in range(len(leaves))]
            if set(leaves) != set(in_order):
                raise ValueError("Its parts have no order, so give them as a Tuple.")
            form = MaskFormat.of_parts(specs[action], [specs[leaf] for leaf in in_order])
            return Mask(key, form, tuple(in_order))
        return Mask(
            key, MaskFormat.of(specs[action], specs[key if leaves else ACTION_MASK]), (key,)
        )
    except ValueError as error:
        raise ValueError(
            f"{key!r} does not fit the action {action!r}. {error} If it is no mask, rename it."
        ) from None


def check_masks_are_followed(env: EnvBase, followed: Mapping[Key, Mask]) -> None:
    """Refuse an entry with a mask's name that fits no action, or that a chain has used up."""
    specs = env.specs
    if followed or all(is_continuous(specs[key]) for key in specs.action_keys):
        return
    # To exclude or rename an entry is to say that it is no mask.
    steps = [s for s in steps_around(env) if not isinstance(s.transform, (Exclude, Rename))]
    lost = [key for step in steps for key in step.before if key not in step.after]
    for key in (*lost, *specs.observation_keys):
        if has_mask_name(key):
            raise ValueError(
                f"The policy would not follow {key!r}, which is nested, is named after no action "
                "or does not get through the chain. "
                f"Begin the chain with ActionMask(mask_key={key!r}), or rename the "
                "entry if it is no mask."
            )
