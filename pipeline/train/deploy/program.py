"""A frozen chain and an actor as one pure function of tensors, for one env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.engine.plan import Plan, Step, resolve
from pipeline.engine.tensor import TensorExecutor
from pipeline.keys import FIRST, NEXT, REWARD, Frame, Key, as_key, is_under
from pipeline.models.networks import Actor
from pipeline.specs import FrameSpecs
from pipeline.transforms import Compose
from pipeline.transforms.base import TransformNode

# Each entry of the episode state is named by its step's index, its origin and its own name.
Slot = tuple[int, str, Any]


class Program(nn.Module):
    """Maps the env's observations and the episode state to the env's actions and a new state.

    It runs only the transforms that the actor's inputs come from. The state holds theirs, and the
    last action wherever one of them reads it.
    """

    def __init__(self, chain: Compose, specs: FrameSpecs, actor: Actor) -> None:
        super().__init__()
        self.chain, self.actor = chain.freeze(), actor
        plan = resolve(TransformNode(chain), specs).bind()
        _refuse_reward(plan, actor.in_keys)
        self.specs, self._steps = specs, plan.steps
        self._needed = _needed_steps(plan, actor.in_keys)
        self._stages = TensorExecutor(plan).stages
        # Worked out now, because comparing specs reads tensors, which tracing cannot follow.
        self._writes = [step.writes for step in plan.steps]
        self._carried = [key for key in plan.after.action_keys if is_under(key, NEXT)]
        blank = {key: specs[key].zero() for key in specs.observation_keys}
        with torch.no_grad():
            state = self._run(blank, torch.tensor(True), None)[1]
        self._slots = list(state)
        self.blank_state = [torch.zeros_like(value).contiguous() for value in state.values()]

    def forward(
        self, observations: Frame, is_first: Tensor, state: Sequence[Tensor]
    ) -> tuple[Frame, list[Tensor]]:
        actions, after = self._run(observations, is_first, dict(zip(self._slots, state)))
        return actions, [after[slot] for slot in self._slots]

    def _run(
        self, observations: Frame, is_first: Tensor, old: dict[Slot, Tensor] | None
    ) -> tuple[Frame, dict[Slot, Tensor]]:
        new: dict[Slot, Tensor] = {}
        first = is_first.reshape(1)
        frame = observations | {FIRST: first}
        for index, step in enumerate(self._steps):
            if index not in self._needed:
                kept = [key for key in frame if key in step.after]
                frame = {key: frame[key] for key in kept if key not in self._writes[index]}
                continue
            # Zeros stand in for the reward, the flags and whatever else the actor does not need.
            frame = {k: frame[k] if k in frame else s.zero() for k, s in step.before.items()}
            stage, actions = self._stages[index], {k: s.zero() for k, s in step.received.items()}
            if old is not None:
                actions |= {key: old[index, "action", key] for key in _actions_read(step)}
            frame, state = stage.with_actions(frame, actions, first), None
            if stage.hooks.update:
                earlier = {
                    slot[2]: v for slot, v in (old or {}).items() if slot[:2] == (index, "state")
                }
                state = stage.update(frame, earlier or None, first)
            new |= {(index, "state", name): value for name, value in (state or {}).items()}
            if stage.hooks.render:
                frame = stage.render(frame, state, first)

        actor = self.actor
        heads = actor.distributions(actor.encoder([frame[key] for key in actor.in_keys]))
        actions = {key: head.mode for key, head in zip(actor.action_keys, heads)}
        for key in self._carried:  # The actor has no memory, so these keep their values.
            actions[key] = frame.get(as_key(key[1:]), self._steps[-1].after[key].zero())

        for index, step in reversed(list(enumerate(self._steps))):
            if index in self._needed:
                new |= {(index, "action", key): actions[key] for key in _actions_read(step)}
            if self._stages[index].hooks.inverse:
                actions = self._stages[index].inverse(actions)
        return actions, new


def _actions_read(step: Step) -> list[Key]:
    return [key for key in step.reads if key in step.received]


def _needed_steps(plan: Plan, in_keys: Sequence[Key]) -> set[int]:
    wanted, needed = set(in_keys), set()
    for index, step in reversed(list(enumerate(plan.steps))):
        flows = {key: sources for key, sources in step.flows() if key in wanted}
        if flows:
            needed.add(index)
            wanted = wanted.difference(flows).union(*flows.values())
    return needed


def _refuse_reward(plan: Plan, in_keys: Sequence[Key]) -> None:
    """Raise if the actor reads anything that was computed from the reward."""
    causes: dict[Key, Step | None] = {REWARD: None}
    for step in plan.steps:
        written = {}
        for key, sources in step.flows():
            tainted = [causes[source] for source in sources if source in causes]
            if tainted:
                written[key] = None if key == REWARD else next(filter(None, tainted), step)
        causes = {k: c for k, c in causes.items() if k in step.after and k not in step.writes}
        causes |= written
    for key in in_keys:
        if key in causes:
            cause = causes[key]
            through = f", through the {cause.name}" if cause else ""
            undeclared = cause is not None and cause.keys.in_keys is None
            hint = " That transform declares no in_keys, so it counts as reading all." * undeclared
            raise ValueError(
                f"The policy's input {key!r} depends on the reward{through}, and a deployed "
                f"policy gets no reward.{hint} Train with a chain that keeps it from the policy."
            )
