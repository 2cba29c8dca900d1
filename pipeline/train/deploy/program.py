"""A frozen chain and an actor as one pure function of tensors, for one env."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.arrays.rows import Mask
from pipeline.engine.executor import Executor
from pipeline.engine.node import State
from pipeline.engine.plan import Plan, Step, resolve
from pipeline.engine.recorded.checks import check_is_fitted
from pipeline.engine.stage import Stage
from pipeline.engine.work import Operation, Work
from pipeline.envs.backends.spaces import limits_of
from pipeline.envs.policies import Policy
from pipeline.keys import FIRST, NEXT, REWARD, Frame, Key, as_key, flatten, is_under, nest
from pipeline.models.fit import keys_read
from pipeline.models.support import support_for
from pipeline.specs import FrameSpecs
from pipeline.train.networks import act
from pipeline.transforms import ActionChunk, Compose, ReplaceNonFinite
from pipeline.transforms.default_keys import is_mask
from pipeline.transforms.function import FunctionTransform

# Each entry of the episode state is named by its step's index, its origin and its own name.
Slot = tuple[int, str, Any]


class Result(NamedTuple):
    """``seen`` has the actor's inputs."""

    actions: Frame
    state: dict[Slot, Tensor]
    seen: Frame

    def first_difference(self, other: Result) -> Key | None:
        theirs = other.seen | other.actions
        for key, value in (self.seen | self.actions).items():
            if not torch.allclose(value, theirs[key], rtol=0, atol=0, equal_nan=True):
                return key
        return None


class Program(nn.Module):
    """Maps the env's observations and the episode state to the env's actions and a new state.

    It runs only the transforms that the actor's inputs come from. The state holds theirs, and the
    last action wherever one of them reads it. Nothing in it is random, and the actions keep to
    the simulator's bounds.

    Args:
        actor: Any policy on a TensorDict. One without ``in_keys`` gets all observations.
        batch_dims: How many batch dimensions the actor is used to. Each has length 1 here.

    Attributes:
        input_keys: The env's observations that it needs.
        may_be_non_finite: Those that a ``ReplaceNonFinite`` looks at.
        mask_keys: Those that become masks of the actor.
    """

    def __init__(
        self, chain: Compose, specs: FrameSpecs, actor: Policy, batch_dims: int = 1
    ) -> None:
        super().__init__()
        self.chain, self.actor, self._batch = chain.freeze().eval(), actor, (1,) * batch_dims
        plan = resolve(chain, specs)
        if isinstance(actor, nn.Module) and (support := support_for(plan.after, [actor])):
            self.support = Compose(*support.values())
            plan = plan.followed_by(resolve(self.support, plan.after))
        check_is_fitted(plan.bind())
        from_reward, self._after = _from_reward(plan.steps), plan.after
        self._in_keys = keys_read(actor, plan.after)
        if not hasattr(actor, "in_keys"):
            self._in_keys = [key for key in self._in_keys if key not in from_reward]
        _refuse_reward(from_reward, self._in_keys, "The policy's input")
        self.specs, self._steps = specs, plan.steps
        self._needed, wanted = plan.needed_for(self._in_keys)
        for index in sorted(self._needed):
            _check_deployable(plan.steps, index)
        self.input_keys = [key for key in specs.observation_keys if key in wanted]
        self.may_be_non_finite = {
            key
            for index, step in enumerate(plan.steps)
            if isinstance(step.transform, ReplaceNonFinite)
            for key in plan.until(index).needed_for(step.reads)[1]
        }
        self.mask_keys = {
            key
            for mask in self._in_keys
            if is_mask(plan.after, mask)
            for key in plan.needed_for([mask])[1]
            if key in specs and specs[key].shape == plan.after[mask].shape
        }
        self._executor = Executor(plan, on_tensors=True, adapt=self._deployed)
        self._limits = {key: x for key in specs.action_keys if (x := limits_of(specs[key]))}
        self._chunking = _sole_chunking(plan)
        self._some_actions = _made_up(plan.after, plan.after.action_keys)
        stated = (getattr(step.transform, "deployed_draw", None) for step in plan.steps)
        self._draws = {index: draw for index, draw in enumerate(stated) if draw is not None}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            once = self._run_without_chance()
        self._slots = list(once.state)
        self.blank_state = [torch.zeros_like(value).contiguous() for value in once.state.values()]

    def forward(
        self, observations: Frame, is_first: Tensor, state: Sequence[Tensor], may_skip: bool = False
    ) -> tuple[Frame, list[Tensor], Frame]:
        """Also return what the actor read and wrote, in which a NaN is still to be seen.

        An argmax hides one, and in some runtimes so does a clamp.

        Args:
            may_skip: Do not run the actor for a chunk that would be ignored. No graph can do that.
        """
        old = dict(zip(self._slots, state))
        actions, after, seen = self._run(observations, is_first, old, may_skip)
        clamped = {key: _clamped(actions[key], *limits) for key, limits in self._limits.items()}
        return actions | clamped, [after[slot] for slot in self._slots], seen | actions

    def _run_without_chance(self) -> Result:
        """Run on a made-up first frame, and raise if the result depends on random numbers."""
        observations = _made_up(self.specs, self.specs.observation_keys)
        run = partial(self._run, observations, torch.tensor(True), None)
        random = [index for index in sorted(self._needed) if self._steps[index].draws]
        unsettled = [index for index in random if index not in self._draws]
        self._draws |= dict.fromkeys(unsettled, 0.001)
        once = run()
        if key := once.first_difference(run()):
            raise ValueError(
                f"The chain gives {key!r} two values for one observation, so a transform draws "
                "random numbers of its own, and a deployed policy is not random. Give transform= "
                "with one that draws none in evaluation mode, or train with it in a TrainingOnly."
            )
        for index in unsettled:
            self._draws[index] = 0.999
            if once.first_difference(run()):
                raise ValueError(
                    f"The {self._steps[index].name} is random, and a deployed policy is not. Give "
                    "its class the attribute deployed_draw, the number from 0 to 1 that it then "
                    "gets for each draw, or train with it in a TrainingOnly."
                )
        return once

    def _deployed(self, stage: Stage) -> Stage:
        """Let a stage that the actor needs run on what there is, and any other only drop keys."""
        step, index = stage.step, stage.index
        # Worked out now, because comparing specs reads tensors, which tracing cannot follow.
        kept = [key for key in step.after if key not in step.writes]

        def drop(work: Work) -> None:
            work.frame = {key: value for key, value in work.frame.items() if key in kept}

        def complete(work: Work) -> None:
            """Zeros stand in for the reward, the flags and whatever the actor does not need."""
            assert work.first is not None
            frame, last = work.frame, work.received[index]
            frame = {
                key: frame[key] if key in frame else s.zero() for key, s in step.before.items()
            }
            if "inverse" not in step.hooks:  # Otherwise, the stage takes its actions itself.
                frame |= {key: work.first.zeroed(value) for key, value in last.items()}
            work.frame = frame
            if step.draws:
                work.draws = {index: torch.full((step.draws,), self._draws[index]).float()}

        if index in self._needed:
            stage.outward = [Operation("completing the frame", complete), *stage.outward]
        else:
            stage.outward = [Operation("dropping what is not needed", drop)]
        return stage

    def _run(
        self,
        observations: Frame,
        is_first: Tensor,
        old: dict[Slot, Tensor] | None,
        may_skip: bool = False,
    ) -> Result:
        first, needed = is_first.reshape(1), sorted(self._needed)
        states: list[State] = [
            _part_of(old, index, "state") or None for index in range(len(self._steps))
        ]
        last_actions = {
            index: {key: spec.zero() for key, spec in self._steps[index].received.items()}
            | _part_of(old, index, "action")
            for index in needed
        }
        frame = observations | {FIRST: first}
        frame, states = self._executor.forward(frame, states, Mask(first), last_actions)
        new = {(i, "state", name): x for i in needed for name, x in (states[i] or {}).items()}

        # Made-up inputs, which only show the shapes of the state, may not suit the actor.
        seen = {k: frame[k] if k in frame else self._after[k].zero() for k in self._in_keys}
        is_idle = old is None or (may_skip and self._ignores_actor(states))
        actions = self._some_actions if is_idle else self._act(seen, frame)

        sent, received = self._executor.inverse(actions, states)
        for index in reversed(needed):
            # It has got the actions that the nearest inverse on their way then got.
            got = next((received[i] for i in range(index, -1, -1) if i in received), sent)
            new |= {(index, "action", key): got[key] for key in _actions_read(self._steps[index])}
        return Result(sent, new, seen)

    def _ignores_actor(self, states: Sequence[State]) -> bool:
        if self._chunking is None:
            return False
        index, chunk = self._chunking
        return not chunk.takes_chunk(states[index] or {})

    def _act(self, inputs: Frame, frame: Frame) -> Frame:
        batch = self._batch
        root = nest({key: x.reshape(batch + x.shape) for key, x in inputs.items()}, batch)
        written, actions = flatten(act(self.actor, root)), {}
        for key in self._after.action_keys:
            spec = self._after[key]
            if key in written:
                actions[key] = written[key].reshape(spec.shape).to(spec.dtype)
            elif is_under(key, NEXT):  # State that the actor does not write keeps its value.
                actions[key] = frame.get(as_key(key[1:]), spec.zero())
            else:
                raise ValueError(f"The policy must write {key!r}, but gave only {list(written)}.")
        return actions


def _sole_chunking(plan: Plan) -> tuple[int, ActionChunk] | None:
    """Return an ``ActionChunk`` with its index, if nothing else needs what the actor writes."""
    for index, step in reversed(list(enumerate(plan.steps))):
        if isinstance(step.transform, ActionChunk):
            takes_all = set(step.received) == set(step.keys.in_keys_inv or ())
            return (index, step.transform) if takes_all else None
        is_read = step.hooks - {"inverse"} and _actions_read(step)
        if is_read or any(is_under(key, NEXT) for key in step.received):
            return None
    return None


def _part_of(state: dict[Slot, Tensor] | None, index: int, origin: str) -> Frame:
    return {slot[2]: value for slot, value in (state or {}).items() if slot[:2] == (index, origin)}


def _actions_read(step: Step) -> list[Key]:
    return [key for key in step.reads if key in step.received]


def _check_deployable(steps: list[Step], index: int) -> None:
    step = steps[index]
    hint = " Declare its in_keys, if only as an empty list." if step.keys.in_keys is None else ""
    subject = f"The {step.name} maps actions by its state.{hint} Its input"
    _refuse_reward(_from_reward(steps[:index]), step.steering_keys, subject)


def _made_up(specs: FrameSpecs, keys: Sequence[Key]) -> Frame:
    """Floats are not zero, which would hide a random factor."""
    generator, frame = torch.Generator().manual_seed(0), {}
    for key in keys:
        spec = specs[key]
        frame[key] = spec.rand(generator=generator) if spec.dtype.is_floating_point else spec.zero()
    return frame


def _clamped(action: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if action.is_floating_point():
        return action.clamp(low, high)
    # ONNX Runtime cannot clamp short integers.
    return action.long().clamp(low.long(), high.long()).to(action.dtype)


def _from_reward(steps: list[Step]) -> dict[Key, Step | None]:
    """Return each key that is computed from the reward, with the step that began that."""
    causes: dict[Key, Step | None] = {REWARD: None}
    for step in steps:
        transform, written = step.transform, {}
        ignores_reward = isinstance(transform, FunctionTransform) and not transform.needs_reward
        for key, sources in step.flows():
            if ignores_reward and key != REWARD:
                sources = tuple(source for source in sources if source != REWARD)
            tainted = [causes[source] for source in sources if source in causes]
            if tainted:
                written[key] = next(filter(None, tainted), step)
        causes = {k: c for k, c in causes.items() if k in step.after and k not in step.writes}
        causes |= written | {REWARD: None}
    return causes


def _refuse_reward(causes: dict[Key, Step | None], in_keys: Sequence[Key], subject: str) -> None:
    for key in in_keys:
        if key in causes:
            cause = causes[key]
            through = f", through the {cause.name}" if cause else ""
            hint = ""
            if cause is not None and cause.keys.in_keys is None:
                hint = (
                    " That transform declares no in_keys, unlike a UnaryTransform, so all that it "
                    "writes counts as coming from all that it reads."
                )
            raise ValueError(
                f"{subject} {key!r} depends on the reward{through}, and a deployed "
                f"policy gets no reward.{hint} Train with a chain that keeps it from the policy."
            )
