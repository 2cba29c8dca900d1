"""Asking a teacher about raw steps, and putting its answers into the student's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from torch import Tensor, nn

from pipeline.arrays import where
from pipeline.engine.draws import draw_as_deployed
from pipeline.engine.modes import evaluating, interacting
from pipeline.engine.plan import Plan
from pipeline.keys import (
    STEP_INDEX,
    VALID,
    Frame,
    flatten,
    nest,
    without_next,
)
from pipeline.models.fit import memory_written, writes_memory
from pipeline.objectives import policy
from pipeline.objectives.networks import overwrite_fillers
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.train.distilling.teachers import Teacher
from pipeline.train.networks import act, action_key_of, for_networks
from pipeline.train.refits.edit import Edit
from pipeline.train.refits.raw_steps import unordered
from pipeline.train.refits.replays import roots_from

_DRAWS = 8
_MOST_ELEMENTS, _LEAST_CONTEXT = 2**24, 16
_BLOCK_ELEMENTS = 2**22


class Answers(NamedTuple):
    """What a teacher says of ``[rows, time]``, with its actions in the student's units.

    Attributes:
        draws: As ``[rows, time, draws]``, and empty for a teacher without a distribution.
        known: The steps that have an answer.
    """

    likeliest: Frame
    draws: Frame
    known: Tensor
    values: Tensor | None

    def last(self, length: int) -> Answers:
        likeliest, draws = ({k: x[:, -length:] for k, x in each.items()} for each in self[:2])
        values = None if self.values is None else self.values[:, -length:]
        return Answers(likeliest, draws, self.known[:, -length:], values)


class Tutor:
    """Answers for consecutive steps of one batch.

    Args:
        batch: The shape in which a teacher that is a function gets the rows.
    """

    def __init__(self, teacher: Teacher, edit: Edit, batch: torch.Size, device: torch.device):
        self._teacher, self._edit, self._batch, self._device = teacher, edit, batch, device
        self._plan = edit.chains.plan_of(teacher.chain, teacher.networks)
        self._earlier: TensorDict | None = None
        translates = not edit.translation.is_plain
        remembers = any(map(writes_memory, teacher.networks))
        self._context = math.inf if remembers else _steps_back(self._plan)
        if translates and any(step.remembers for plan in edit.plans for step in plan.steps):
            self._context = math.inf

    def of_own_steps(self) -> Answers:
        """Answer for the steps that the teacher has taken itself."""
        return self._answers(self._edit.old_steps, self._edit.new_steps, has_acted=True)

    def of_students_steps(self, steps: TensorDict) -> Answers:
        """Answer for the raw steps that follow those of the last call."""
        earlier, length = self._earlier, steps.shape[1]
        if earlier is not None:
            leaves = flatten(steps)
            joined = {key: torch.cat([x, leaves[key]], 1) for key, x in flatten(earlier).items()}
            steps = nest(joined, (len(steps), earlier.shape[1] + length))
        step_size = sum(x[:, 0].numel() for x in flatten(steps).values())
        since_start = int(steps[STEP_INDEX][:, -1].max()) + 1
        kept = min(self._context, since_start, max(_MOST_ELEMENTS // step_size, _LEAST_CONTEXT))
        self._earlier = steps[:, -int(kept) :].clone() if kept else None
        return self._answers(self._edit.translation.for_old(steps), steps).last(length)

    def _answers(self, old: TensorDict, new: TensorDict, has_acted: bool = False) -> Answers:
        teacher, translation = self._teacher, self._edit.translation
        translated, keys = translation.in_states_of(old, new), chosen_actions(self._plan.after)
        roots = roots_from(self._plan, old, draw_as_deployed).exclude(*keys)
        with evaluating(teacher.networks):
            if teacher.networks:
                roots = with_memory(for_networks(roots, self._device), old, teacher.networks)
                said = self._ask_networks(roots)
            else:
                said = old if has_acted else self._ask_function(roots)
        likeliest, draws = translated({key: said[key] for key in keys}), {}
        if teacher.is_random:
            each = [translated({k: said["draws"][k][:, :, i] for k in keys}) for i in range(_DRAWS)]
            draws = {key: torch.stack([x[key] for x in each], 2) for key in likeliest}
        for key in draws:
            # A bin at the edge gets all that lies beyond it, and must not become the likeliest.
            if not (translation.is_plain or is_continuous(translation.new.after[key])):
                draws[key][:, :, : _DRAWS // 2] = likeliest[key].unsqueeze(2)
        values = None if teacher.critic is None else said["state_value"]
        return Answers(likeliest, draws, translation.known(old), values)

    def _ask_function(self, roots: TensorDict) -> TensorDict:
        roots = roots.exclude(VALID)
        roots.names = [None, None]
        said = [self._teacher.policy(x.reshape(self._batch)).reshape(-1) for x in roots.unbind(1)]
        return torch.stack(said, 1)  # type: ignore[return-value]

    def _ask_networks(self, roots: TensorDict) -> TensorDict:
        actor: Any = self._teacher.policy
        steps, blocks = unordered(roots), []
        size = sum(x[0].numel() for x in flatten(steps).values())
        for block in steps.split(max(_BLOCK_ELEMENTS // size, 1)):
            with interacting(InteractionType.DETERMINISTIC):
                said = act(actor, block.copy()).select(*chosen_actions(self._plan.after))
            if self._teacher.is_random:
                heads = policy.heads_of(actor.get_dist(block.copy()), action_key_of(actor))
                for key, head in heads.items():
                    said["draws", key] = torch.stack([head.sample() for _ in range(_DRAWS)], 1)
            if self._teacher.critic is not None:
                said["state_value"] = self._teacher.critic(block.copy())["state_value"]
            blocks.append(said)
        return TensorDict.cat(blocks).reshape(roots.shape)


def with_memory(roots: TensorDict, raw: TensorDict, networks: Sequence[nn.Module]) -> TensorDict:
    """Return replayed ``roots`` without fillers, and with what the networks would remember."""
    if VALID in roots:
        roots = overwrite_fillers(roots, roots[VALID])
    remembering = [each for each in networks if writes_memory(each)]
    written = [key for each in remembering for key in memory_written(each)]
    if not written:
        return roots
    roots, goes_on = roots.clone(), raw[STEP_INDEX].to(roots[without_next(written[0])].device) > 0
    for t in range(roots.shape[1] - 1):
        root = roots[:, t].copy()
        for network in remembering:
            getattr(network, "get_dist", network)(root)
        for key in written:
            stored = roots[without_next(key)]
            stored[:, t + 1] = where(goes_on[:, t + 1], root[key], stored[:, t + 1])
    return roots


def _steps_back(plan: Plan) -> float:
    needs = plan.lookback()
    return max(needs[key].steps for key in plan.after.observation_keys)
