"""Checking what is passed to ``step`` and ``reset``, before anything moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import as_tensor
from pipeline.envs.action_readers import refuse_action
from pipeline.envs.layout import Layout
from pipeline.errors import MissingKeyError
from pipeline.keys import DONE, NEXT, Frame, Key, flatten, path, without_next


def read_actions(
    data: TensorDictBase | Frame,
    frame: Frame,
    layout: Layout,
    earlier_layouts: Sequence[Layout],
    has_next: bool,
) -> Frame:
    """Return checked copies of what the policy wrote into the root of ``frame``."""
    actions = {}
    for key, read in layout.action_readers:
        try:
            value = data[key]
        except KeyError:
            value = _unwritten(data, frame, key)
        actions[key] = read(value)
    if earlier_layouts:
        _check_new_bounds(actions, layout, earlier_layouts)
    elif has_next:
        _check_carried(data, layout)
    return actions


def _unwritten(data: TensorDictBase | Frame, frame: Frame, key: Key) -> torch.Tensor:
    """Return carried state that the policy left as it was, or raise for a missing action."""
    if path(key)[0] != NEXT:
        raise MissingKeyError(
            f"The TensorDict has no action {key!r}. Its keys are {list(flatten(data))}."
        )
    return as_tensor(frame.get(without_next(key), frame[key]))


def _check_new_bounds(actions: Frame, layout: Layout, earlier: Sequence[Layout]) -> None:
    """An action chosen for the chain before an edit must make sense for the one after it."""
    for key in layout.action_keys:
        spec = layout.specs[key]
        changed = any(old.specs.get(key) != spec for old in earlier)
        if changed and not spec.is_in(as_tensor(actions[key]).to(spec.dtype)):
            refuse_action(key, actions[key], spec)


def check_container(data: Any, batch: torch.Size) -> None:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"step takes a TensorDict that holds the action, but got {data!r}.")
    if data.is_locked:
        raise ValueError('The TensorDict is locked, so "next" cannot be set. Pass a copy.')
    if data.batch_size != batch[: data.batch_dims]:
        raise ValueError(
            f"The TensorDict has batch shape {tuple(data.batch_size)}, but the env has "
            f"{tuple(batch)}."
        )


def _check_carried(data: TensorDictBase | Frame, layout: Layout) -> None:
    written = flatten(data[NEXT], (NEXT,))
    undeclared = [key for key in written if key not in layout.carried_keys]
    # With flags in it, "next" is left over from an earlier step.
    if undeclared and (NEXT, DONE) not in written:
        raise ValueError(
            f"The policy wrote {undeclared}, which the env would drop. To carry state from "
            "step to step, declare it with a TensorDictPrimer."
        )


def reset_mask(data: TensorDictBase | None, batch: torch.Size) -> torch.Tensor | None:
    if data is not None and not isinstance(data, (TensorDictBase, Mapping)):
        raise TypeError(f"reset takes a TensorDict, and a seed as seed=, but got {data!r}.")
    mask = None if data is None else data.get("_reset", None)
    if mask is None:
        return None
    mask = torch.as_tensor(mask)
    if mask.dtype != torch.bool or mask.shape not in (batch, (*batch, 1)):
        raise ValueError(
            f'"_reset" must be bool of shape {(*batch, 1)}, but is {mask.dtype} of '
            f"shape {tuple(mask.shape)}."
        )
    return mask.reshape((*batch, 1))
