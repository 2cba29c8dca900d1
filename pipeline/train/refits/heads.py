"""Folding a change of the actions into the last layers of the default actor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.keys import Frame, Key
from pipeline.models.actor_critic import Actor
from pipeline.models.choices import ChoiceHead
from pipeline.models.gaussian import GaussianHead
from pipeline.specs import FrameSpecs
from pipeline.train.refits.affine import Samples, single_columns

_ROUNDING = 1e-4
Exact = Callable[[Frame], Frame]  # From the old policy's actions to the refitted one's.


class _Folded(NamedTuple):
    """A new head has taken over from that of the action ``source``, whose values map like this."""

    source: Key
    function: Callable[[Tensor], Tensor]


def fold_heads(actor: Actor, specs: FrameSpecs, old: Frame, new: Frame) -> Exact | None:
    """Give ``actor`` heads for the actions in ``specs``, which take over what they can.

    Args:
        old, new: Actions that do the same before and after the edit, in rows.

    Returns:
        How its actions have changed, or None if some head starts afresh.
    """
    old_heads: dict[Key, Any] = dict(zip(actor.action_keys, actor.heads))
    were_masked = set(actor.masks)
    actor.write_actions(specs)
    folded: dict[Key, _Folded] = {}
    head: Any
    for key, head in zip(actor.action_keys, actor.heads):
        head.to(next(iter(old_heads.values())).linear.weight.device)
        for source in sorted(old_heads, key=lambda each: each != key):
            earlier, pair = old_heads[source], (old[source].cpu(), new[key].cpu())
            if type(earlier) is not type(head):
                continue
            if isinstance(head, GaussianHead):
                function = _fold_gaussian(head, earlier, *pair)
            else:
                function = _fold_choices(head, earlier, *pair, is_masked=source in were_masked)
            if function is not None:
                folded[key] = _Folded(source, function)
                break
    if len(folded) < len(actor.heads):
        return None
    return lambda actions: {key: x.function(actions[x.source].cpu()) for key, x in folded.items()}


def _fold_gaussian(
    head: GaussianHead, earlier: GaussianHead, old: Tensor, new: Tensor
) -> Callable[[Tensor], Tensor] | None:
    """Each new element has to be one old element, up to a scale and an offset."""
    known, wanted = (x.reshape(len(x), -1).double() for x in (old, new))
    source, scale, offset = single_columns(Samples(old=wanted, new=known))
    if (source < 0).any():
        if old.shape != new.shape:
            return None
        # As under added lag, the old actions are still the best start.
        source = torch.arange(known.shape[1])
        scale, offset = torch.ones_like(scale), torch.zeros_like(offset)

    def of_source(x: Tensor) -> Tensor:
        return x.detach().cpu().double()[source]

    # The same line, between the units of the two heads.
    centre, unit = (x.cpu().double() for x in (head.centre, head.scale))
    gain = scale * of_source(earlier.scale) / unit
    shift = (scale * of_source(earlier.centre) + offset - centre) / unit
    head.linear.weight.copy_(gain[:, None] * of_source(earlier.linear.weight))
    head.linear.bias.copy_(gain * of_source(earlier.linear.bias) + shift)
    head.log_std.copy_(of_source(earlier.log_std) + gain.abs().log())
    keeps_bounds = ((gain.abs() - 1).abs() + shift.abs() < _ROUNDING).all()
    if head.squash and not keeps_bounds:
        return None

    def function(action: Tensor) -> Tensor:
        batch = action.shape[: action.ndim - len(earlier.shape)]
        elements = action.reshape(*batch, -1).double()[..., source] * scale + offset
        return elements.reshape((*batch, *head.shape)).to(head.dtype)

    return function


def _fold_choices(
    head: ChoiceHead, earlier: ChoiceHead, old: Tensor, new: Tensor, is_masked: bool
) -> Callable[[Tensor], Tensor] | None:
    """Each element has to have the same choices, in any order."""
    if head.grid != earlier.grid or not head.unused.equal(earlier.unused):
        return None
    count, device = head.grid[-1], head.low.device
    indices = earlier.index_of(old.to(device)), head.index_of(new.to(device))
    before, after = (x.cpu().reshape(len(x), -1).T for x in indices)
    same = torch.arange(count).repeat(len(before), 1)
    table = same.scatter(1, before, after)
    is_order = table.gather(1, before).equal(after) and table.sort(1).values.equal(same)
    if is_masked or not is_order:  # A mask keeps its order.
        table = same
    rows = (table + count * torch.arange(len(table))[:, None]).flatten().to(device)
    head.linear.weight[rows], head.linear.bias[rows] = earlier.linear.weight, earlier.linear.bias

    def function(action: Tensor) -> Tensor:
        index = earlier.index_of(action.to(device)).cpu()
        moved = table.gather(1, index.reshape(-1, len(table)).T).T
        return head.action_for(moved.reshape(index.shape).to(device))

    return function
