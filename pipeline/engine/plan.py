"""Resolving a chain against specs into a flat plan, and what follows from that plan."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipeline.arguments import as_count
from pipeline.engine.node import (
    Node,
    Position,
    Revisions,
    active_hooks,
    changes_in,
    is_fitted,
    measured_keys,
    moments_in,
    on_trial,
    running_leaves,
)
from pipeline.engine.ownership import has_two_owners
from pipeline.errors import MissingKeyError
from pipeline.keys import FIRST, FLAGS, NEXT, REWARD, Key, Keys, is_under, without_next
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import missing_key, shown_keys

# For each key, the transforms that shaped its values, in order, each with its revision.
Provenance = Mapping[Key, tuple[object, ...]]


class StateOrigin(NamedTuple):
    """What a step's episode state was made from. It outlives an edit if this stays equal."""

    transform: Node
    revision: Hashable
    inputs: dict[Key, tuple[TensorSpec, tuple[object, ...]]]


@dataclass(kw_only=True)
class Step:
    """One transform, and what it has made of the specs that reach it.

    Attributes:
        keys: Its keys, with the defaults filled in.
        hooks: The names of those that have something to do.
        history: How many past frames its output depends on, or ``None`` if there is no bound.
        draws: How many random numbers its ``update`` takes for each row.
        attributes: What the transform is to store if the whole chain resolves.
    """

    position: Position
    transform: Node
    before: FrameSpecs
    after: FrameSpecs
    keys: Keys
    hooks: frozenset[str]
    history: int | None
    draws: int
    revisions: Revisions
    attributes: Mapping[str, object]

    @cached_property
    def name(self) -> str:
        return describe(self.position, self.transform)

    @property
    def measured(self) -> tuple[Key, ...]:
        """The inputs of which it has statistics, if it has any."""
        return measured_keys(self.transform, self.keys, self.before)

    @property
    def inverse_takes_state(self) -> bool:
        return takes_state(type(self.transform).inverse)

    @property
    def learn_takes_mask(self) -> bool:
        return _takes_mask(type(self.transform).learn)

    @property
    def remembers(self) -> bool:
        """Whether it maps actions by its episode state."""
        return {"update", "inverse"} <= self.hooks and self.inverse_takes_state

    @cached_property
    def reads(self) -> tuple[Key, ...]:
        if self.keys.in_keys is None:
            return tuple({**self.before, **self.received})
        return tuple(dict.fromkeys((*self.keys.in_keys, *self.remembered_actions)))

    @cached_property
    def remembered_actions(self) -> tuple[Key, ...]:
        """The actions, as the policy names them, that it maps by its episode state."""
        if not self.remembers:
            return ()
        return self.keys.out_keys_inv or self.keys.in_keys_inv or tuple(self.received)

    @property
    def steering_keys(self) -> list[Key]:
        """The observations, and perhaps the reward, by which it maps the actions."""
        is_steered = self.remembered_actions and not self.transform.is_pairwise
        return [key for key in self.reads if key not in self.received] if is_steered else []

    @cached_property
    def received(self) -> dict[Key, TensorSpec]:
        """The specs of the actions as this step gets them from the policy's side."""
        return {key: self.after[key] for key in self.after.action_keys}

    @cached_property
    def sent(self) -> dict[Key, TensorSpec]:
        """The specs of the actions as it passes them on toward the env."""
        return {key: self.before[key] for key in self.before.action_keys}

    @cached_property
    def writes_flags(self) -> bool:
        return not set(FLAGS).isdisjoint(self.writes)

    @property
    def reads_only_transition(self) -> bool:
        """Whether it reads only the reward and actions, which mean nothing on a first frame."""
        return bool(self.reads) and set(self.reads) <= {REWARD, *self.received}

    @cached_property
    def writes(self) -> tuple[Key, ...]:
        declared, before = self.keys.writes, self.before
        return tuple(
            key
            for key, spec in self.after.items()
            if key not in self.received
            and key != FIRST
            and (declared is None or key in declared or key not in before or before[key] != spec)
        )

    def flows(self) -> Iterator[tuple[Key, tuple[Key, ...]]]:
        """Yield each key that this step writes, with the keys that it is computed from."""
        pairs = dict(zip(self.keys.writes or (), self.reads)) if self.transform.is_pairwise else {}
        for key in self.writes:
            yield key, (pairs[key],) if key in pairs else self.reads

    def steps_back(self, key: Key, sources: tuple[Key, ...]) -> float:
        """Return how many earlier transitions this step adds to those that a root value needs.

        A root's reward and action come from the transition before it. So two frames of an
        observation need one, and two frames of the action need two. ``LastAction`` needs one: a
        step without state, or one that hands a policy's memory on, counts it in its history.
        """
        history = math.inf if self.history is None else self.history
        of_transition = [each for each in sources if each in (REWARD, FIRST, *self.received)]
        if key == REWARD or self.keys.in_keys is None or not of_transition:
            return history
        hands_on = history == 1 and all(is_under(each, NEXT) for each in of_transition)
        return max(history, 1) if hands_on or "update" not in self.hooks else history + 1


@functools.cache
def takes_state(hook: Callable[..., object]) -> bool:
    """Whether a hook on actions has a second argument, named ``state`` or without a default."""
    more = list(inspect.signature(hook).parameters.values())[2:3]
    named = [p for p in more if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.name == "state" or p.default is p.empty for p in named)


@functools.cache
def _takes_mask(learn: Callable[..., object]) -> bool:
    return "mask" in inspect.signature(learn).parameters


@dataclass
class Plan:
    chain: Node
    steps: list[Step]
    before: FrameSpecs
    after: FrameSpecs

    @property
    def reads_actions(self) -> bool:
        """Whether any entry or statistic depends on the actions."""
        actions = {key for step in self.steps for key in step.received}
        readers = [step for step in self.steps if step.writes or "learn" in step.hooks]
        return any(not actions.isdisjoint(s.reads) and s.hooks - {"inverse"} for s in readers)

    def truncator(self) -> Step | None:
        """Return the first step that declares that it ends episodes."""
        return next((s for s in self.steps if set(s.keys.writes or ()) & set(FLAGS)), None)

    def sources(self) -> dict[Key, set[Key]]:
        """Return for each entry its own name, and those of all that it is computed from."""
        sources = {key: {key} for key in self.before}
        for step in self.steps:
            sources |= {
                key: {key, *(source for each in read for source in sources.get(each, {each}))}
                for key, read in step.flows()
            }
        return sources

    def needed_for(self, keys: Iterable[Key]) -> tuple[set[int], set[Key]]:
        """Return the steps that a policy with these inputs needs, and the keys that go in."""
        wanted, needed = set(keys), set()
        for index, step in reversed(list(enumerate(self.steps))):
            flows = {key: sources for key, sources in step.flows() if key in wanted}
            if flows or step.remembered_actions:
                needed.add(index)
                wanted = wanted.difference(flows).union(*flows.values(), step.steering_keys)
        return needed, wanted

    def until(self, count: int) -> Plan:
        """Return the plan of the first ``count`` steps."""
        after = self.steps[count - 1].after if count else self.before
        return Plan(self.chain, self.steps[:count], self.before, after)

    def followed_by(self, other: Plan) -> Plan:
        """Return this plan with more steps, which have no position in its chain."""
        more = [dataclasses.replace(step, position=()) for step in other.steps]
        return Plan(self.chain, [*self.steps, *more], self.before, other.after)

    def bind(self) -> Plan:
        """Let the transforms store their specs and keys, which their hooks need. Return this."""
        vars(self.chain)["input_specs"] = self.before
        for step in self.steps:
            vars(step.transform).update(step.attributes, input_specs=step.before)
            if (moments := moments_in(step.transform)) is not None:
                moments.users.add(step.transform)
                for key in step.measured:
                    moments.allocate(key, step.before[key].shape, step.before[key].device)
        return self

    def trace(self, base: Provenance) -> tuple[list[StateOrigin], Provenance]:
        """Return the origin of each step's episode state, and the provenance of the output keys."""
        provenance = dict(base)
        origins = []
        for step in self.steps:
            specs = {**step.before, **step.received}
            inputs = {key: (specs[key], provenance.get(key, ())) for key in step.reads}
            origins.append(StateOrigin(step.transform, (step.revisions.state, step.draws), inputs))
            own = (step.transform, step.revisions.meaning)
            written = {
                key: (*dict.fromkeys(w for s in sources for w in provenance.get(s, ())), own)
                for key, sources in step.flows()
            }
            provenance = {
                key: value for key, value in provenance.items() if key in step.after
            } | written
        return origins, provenance

    def lookback(self, env_actions: bool = False) -> dict[Key, Lookback]:
        """Return, for the reward and each output observation, what it needs of earlier steps.

        Args:
            env_actions: Whether those are known, and need not be worked out from the policy's.
        """
        needs: dict[Key, Lookback] = {}
        for index, step in enumerate(self.steps):
            needs |= _lookback_of_actions([] if env_actions else self.steps[index + 1 :], step)
            written = {}
            for key, sources in step.flows():
                inherited = [needs[source] for source in sources if source in needs]
                steps, cause = max(inherited, key=lambda need: need.steps, default=Lookback())
                cause = cause or next((need.cause for need in inherited if need.cause), None)
                if step.history != 0 and steps != math.inf:
                    cause = step
                written[key] = Lookback(steps + step.steps_back(key, sources), cause)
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
        observes = not (each.transform.is_pairwise or each.reads_only_transition)
        total += math.inf if observes or each.history is None else each.history
    return dict.fromkeys(step.received, Lookback(total, causes[0] if causes else None))


def describe(position: Position, transform: Node) -> str:
    name = type(transform).__name__
    return f"{name} at position {'.'.join(map(str, position))}" if position else name


def resolve(chain: Node, specs: FrameSpecs) -> Plan:
    """Check ``chain`` against ``specs``. Nothing changes until the plan's ``bind`` is called."""
    steps: list[Step] = []
    seen: set[Node] = set()
    after = specs
    for position, transform in running_leaves(chain):
        if transform in seen or has_two_owners(transform, len(position)):
            raise ValueError(
                f"The {describe(position, transform)} is there twice, in this chain or in "
                "another. Remove one, or use clone() or shared_copy() for it."
            )
        seen.add(transform)
        try:
            steps.append(_resolve_step(position, transform, after))
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
            raise _explained(error, describe(position, transform), after) from error
        after = steps[-1].after
    if any(step.transform.moves_entries for step in steps):
        _check_moved_last(steps)
    return Plan(chain, steps, specs, after)


def _check_moved_last(steps: list[Step]) -> None:
    moved_by: dict[Key, Step] = {}
    for step in steps:
        if not step.keys.in_keys:
            continue
        for key, sources in step.flows():
            mover = next((moved_by[each] for each in sources if each in moved_by), None)
            if mover is not None and step.history and "update" in step.hooks:
                raise ValueError(
                    f"The {mover.name} moves each frame on its own, and the {step.name} would "
                    "then join frames that do not line up. Swap the two."
                )
            if mover is not None or step.transform.moves_entries:
                moved_by[key] = mover or step


def _resolve_step(position: Position, transform: Node, specs: FrameSpecs) -> Step:
    trial = on_trial(transform, _keys_for(transform, specs))
    trial.check_settings()
    after, keys = trial.transform_specs(specs), trial.bound_keys
    if not isinstance(after, FrameSpecs):
        raise TypeError(f"transform_specs must return FrameSpecs, but returned {after!r}.")
    for key in keys.in_keys or ():
        if key not in specs and key not in after.action_keys:
            raise missing_key(specs, key)
        if key in specs.action_keys and key not in after.action_keys:
            raise ValueError(
                f"It cannot both read and rename the action {key!r}. Use two transforms."
            )
    if (moments := moments_in(trial)) is not None:
        measured = {key: specs[key] for key in measured_keys(trial, keys, specs)}
        moments.check_fit(measured, may_lack=is_fitted(trial))
    return Step(
        position=position,
        transform=transform,
        before=specs,
        after=after,
        keys=keys,
        hooks=active_hooks(trial, specs),
        history=trial.history,
        draws=as_count("The result of count_draws", trial.count_draws(specs), least=0),
        revisions=trial.revisions,
        attributes=changes_in(trial),
    )


def _keys_for(transform: Node, specs: FrameSpecs) -> Keys:
    """As in TorchRL, an entry may be named at the root and under "next". One stands for both."""
    declared = transform.declared_keys
    if (merged := declared.with_sides_merged(specs)) is declared:
        return transform.choose_keys(specs)
    keys = on_trial(transform, merged, declared=merged).choose_keys(specs)
    ins = declared.in_keys or ()
    names_both = any(without_next(key) != key and without_next(key) in ins for key in ins)
    is_paired = transform.is_pairwise or len(declared.out_keys or ()) == len(ins)
    if names_both and not is_paired and not {*(keys.out_keys or ())} <= {*(keys.in_keys or ())}:
        raise ValueError(
            f"It sees one side of a transition at a time, so it cannot join {list(ins)}. Use "
            "torch.cat on the data."
        )
    return keys


def _explained(error: Exception, name: str, specs: FrameSpecs) -> Exception:
    reason = f"There is no key {error}." if type(error) is KeyError else str(error)
    if not isinstance(error, MissingKeyError):  # That kind lists the keys itself.
        reason += f" The keys are {shown_keys(specs)}."
    kinds = {KeyError: MissingKeyError, TypeError: TypeError}
    kind = next((new for old, new in kinds.items() if isinstance(error, old)), ValueError)
    return kind(f"Cannot resolve the {name}. {reason}")
