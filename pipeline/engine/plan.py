"""Resolving a chain against specs into a flat plan, and what follows from that plan."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from pipeline.engine.protocol import Binding, Hooks, Inverse, Keys, Node, Position, State
from pipeline.errors import MissingKeyError
from pipeline.keys import FIRST, FLAGS, REWARD, Frame, Key
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import missing_key, shown_keys

# For each key, the transforms that shaped its values, in order, each with its revision.
Lineage = Mapping[Key, tuple[Any, ...]]


class StateOrigin(NamedTuple):
    """What a step's episode state was made from. It outlives an edit if this stays equal."""

    transform: nn.Module
    revision: Hashable
    inputs: dict[Key, tuple[TensorSpec, tuple[Any, ...]]]


@dataclass
class Step:
    """One transform between the specs before and after it."""

    position: Position
    node: Node
    before: FrameSpecs
    binding: Binding

    @cached_property
    def name(self) -> str:
        return describe(self.position, self.node.transform)

    @property
    def keys(self) -> Keys:
        return self.binding.keys

    @property
    def after(self) -> FrameSpecs:
        return self.binding.after

    @cached_property
    def reads(self) -> tuple[Key, ...]:
        if self.keys.in_keys is None:
            return tuple({**self.before, **self.received})
        return tuple(dict.fromkeys((*self.keys.in_keys, *self.remembered_actions)))

    @cached_property
    def remembered_actions(self) -> tuple[Key, ...]:
        """The actions, as the policy names them, that its inverse maps by its episode state."""
        if not self.binding.inverse_takes_state:
            return ()
        return self.keys.out_keys_inv or self.keys.in_keys_inv or tuple(self.received)

    @cached_property
    def received(self) -> dict[Key, TensorSpec]:
        """The specs of the actions as this step gets them from the policy's side."""
        return {key: self.after[key] for key in self.after.action_keys}

    @cached_property
    def sent(self) -> dict[Key, TensorSpec]:
        """The specs of the actions as it passes them on toward the env."""
        return {key: self.before[key] for key in self.before.action_keys}

    def batch_of(self, received: Frame) -> tuple[int, ...]:
        key, value = next(iter(received.items()))
        return tuple(value.shape[: value.ndim - self.received[key].ndim])

    def inverse_from(self, hooks: Hooks) -> Inverse | None:
        """Return the hooks' ``inverse`` as a function of the actions and the episode state."""
        inverse = hooks.inverse
        if inverse is None or not self.binding.inverse_takes_state:
            return inverse and (lambda actions, state: inverse(actions))
        kept = [key for key, spec in self.sent.items() if self.received.get(key) == spec]
        unknown = {key: spec for key, spec in self.sent.items() if key not in kept}

        def with_state(actions: Frame, state: State) -> Frame:
            if state is not None or hooks.update is None:
                return inverse(actions, state)
            # An edit has added this step since the actions were taken, so it did not map them.
            zeros = {key: spec.zero(self.batch_of(actions)) for key, spec in unknown.items()}
            return {key: actions[key] for key in kept} | zeros

        return with_state

    @cached_property
    def writes_flags(self) -> bool:
        return not set(FLAGS).isdisjoint(self.writes)

    @property
    def reads_only_transition(self) -> bool:
        """Whether it reads only the reward and actions, which mean nothing on a first frame."""
        return bool(self.reads) and set(self.reads) <= {REWARD, *self.received}

    @cached_property
    def declared_writes(self) -> tuple[Key, ...] | None:
        return self.keys.in_keys if self.keys.out_keys is None else self.keys.out_keys

    @cached_property
    def writes(self) -> tuple[Key, ...]:
        declared, before = self.declared_writes, self.before
        return tuple(
            key
            for key, spec in self.after.items()
            if key not in self.received
            and key != FIRST
            and (declared is None or key in declared or key not in before or before[key] != spec)
        )

    def flows(self) -> Iterator[tuple[Key, tuple[Key, ...]]]:
        """Yield each key that this step writes, with the keys that it is computed from."""
        pairs = dict(zip(self.declared_writes or (), self.reads))
        for key in self.writes:
            yield key, (pairs[key],) if self.binding.pairwise and key in pairs else self.reads


@dataclass
class Plan:
    chain: Node
    steps: list[Step]
    before: FrameSpecs
    after: FrameSpecs

    def truncator(self) -> Step | None:
        """Return the first step that declares that it ends episodes."""
        return next((s for s in self.steps if set(s.declared_writes or ()) & set(FLAGS)), None)

    def sources(self) -> dict[Key, set[Key]]:
        """Return for each entry its own name, and those of all that it is computed from."""
        sources = {key: {key} for key in self.before}
        for step in self.steps:
            sources |= {
                key: {key, *(source for each in read for source in sources.get(each, {each}))}
                for key, read in step.flows()
            }
        return sources

    def followed_by(self, other: Plan) -> Plan:
        """Return this plan with more steps, which have no position in its chain."""
        more = [dataclasses.replace(step, position=()) for step in other.steps]
        return Plan(self.chain, [*self.steps, *more], self.before, other.after)

    def bind(self) -> Plan:
        """Let the transforms store their specs and keys, which their hooks need. Return this."""
        self.chain.bind(self.before)
        for step in self.steps:
            step.node.bind(step.before, step.binding)
        return self

    def trace(self, base: Lineage) -> tuple[list[StateOrigin], Lineage]:
        """Return the origin of each step's episode state, and the lineage of the output keys."""
        lineage = dict(base)
        origins = []
        for step in self.steps:
            transform, binding = step.node.transform, step.binding
            specs = {**step.before, **step.received}
            inputs = {key: (specs[key], lineage.get(key, ())) for key in step.reads}
            origins.append(StateOrigin(transform, binding.state_revision, inputs))
            own = (transform, binding.revision)
            written = {
                key: (*dict.fromkeys(w for s in sources for w in lineage.get(s, ())), own)
                for key, sources in step.flows()
            }
            lineage = {key: value for key, value in lineage.items() if key in step.after} | written
        return origins, lineage

    def lookback(self) -> dict[Key, Lookback]:
        """Return, for the reward and each output observation, what it needs of earlier steps."""
        needs: dict[Key, Lookback] = {}
        for index, step in enumerate(self.steps):
            history = math.inf if step.binding.history is None else step.binding.history
            needs |= _lookback_of_actions(self.steps[index + 1 :], step)
            # A root frame's reward and action come from the transition before it.
            declared = step.keys.in_keys is not None and not step.binding.lagged
            lagging = {REWARD, FIRST, *step.received} if declared else set()
            written = {}
            for key, sources in step.flows():
                inherited = [needs[source] for source in sources if source in needs]
                steps, cause = max(inherited, key=lambda need: need.steps, default=Lookback())
                cause = cause or next((need.cause for need in inherited if need.cause), None)
                if history and steps != math.inf:
                    cause = step
                lag = key != REWARD and not lagging.isdisjoint(sources)
                written[key] = Lookback(steps + history + lag, cause)
            needs = {key: need for key, need in needs.items() if key in step.after} | written
        return {key: needs.get(key, Lookback()) for key in (*self.after.observation_keys, REWARD)}


class Lookback(NamedTuple):
    """How many earlier transitions a root value depends on, and whose ``history`` is the cause."""

    steps: float = 0
    cause: Step | None = None


def _lookback_of_actions(outer: list[Step], step: Step) -> dict[Key, Lookback]:
    """Return what the actions that reach ``step`` need, if steps further out remember them."""
    causes, total = [each for each in outer if each.remembered_actions], 0.0
    for each in causes:
        observes = not (each.binding.pairwise or each.reads_only_transition)
        total += math.inf if observes or each.binding.history is None else each.binding.history
    return dict.fromkeys(step.received, Lookback(total, causes[0] if causes else None))


def describe(position: Position, transform: nn.Module) -> str:
    name = type(transform).__name__
    return f"{name} at position {'.'.join(map(str, position))}" if position else name


def resolve(chain: Node, specs: FrameSpecs) -> Plan:
    """Check ``chain`` against ``specs``. Nothing changes until the plan's ``bind`` is called."""
    steps: list[Step] = []
    seen: set[nn.Module] = set()
    after = specs
    for position, node in chain.leaves():
        if node.transform in seen or node.has_two_owners(len(position)):
            raise ValueError(
                f"The {describe(position, node.transform)} is there twice, in this chain or in "
                "another. Remove one, or use clone() or shared_copy() for it."
            )
        seen.add(node.transform)
        steps.append(_resolve_step(position, node, after))
        after = steps[-1].binding.after
    return Plan(chain, steps, specs, after)


def _resolve_step(position: Position, node: Node, specs: FrameSpecs) -> Step:
    try:
        binding = node.resolve(specs)
        _check_binding(binding, specs)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        reason = f"There is no key {error}." if type(error) is KeyError else str(error)
        if not isinstance(error, MissingKeyError):  # That kind lists the keys itself.
            reason += f" The keys are {shown_keys(specs)}."
        kinds = {KeyError: MissingKeyError, TypeError: TypeError}
        kind = next((new for old, new in kinds.items() if isinstance(error, old)), ValueError)
        raise kind(f"Cannot resolve the {describe(position, node.transform)}. {reason}") from error
    return Step(position, node, specs, binding)


def _check_binding(binding: Binding, specs: FrameSpecs) -> None:
    after = binding.after
    if not isinstance(after, FrameSpecs):
        raise TypeError(f"transform_specs must return FrameSpecs, but returned {after!r}.")
    for key in binding.keys.in_keys or ():
        if key not in specs and key not in after.action_keys:
            raise missing_key(specs, key)
        if key in specs.action_keys and key not in after.action_keys:
            raise ValueError(
                f"It cannot both read and rename the action {key!r}. Use two transforms."
            )
