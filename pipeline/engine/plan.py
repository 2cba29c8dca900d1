"""Resolving a chain against specs into a flat plan, and what follows from that plan."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.errors import MissingKeyError
from pipeline.keys import FIRST, FLAGS, REWARD, Key
from pipeline.specs import FrameSpecs

if TYPE_CHECKING:
    from pipeline.transforms.base import Transform

# For each key, the transforms that shaped its values, in order.
Writers = Mapping[Key, tuple[Any, ...]]


class Keys(NamedTuple):
    """The keys of a transform. ``None`` stands for a list that was left out."""

    in_keys: tuple[Key, ...] | None = None
    out_keys: tuple[Key, ...] | None = None
    in_keys_inv: tuple[Key, ...] | None = None
    out_keys_inv: tuple[Key, ...] | None = None


@dataclass
class Step:
    """One transform between the specs before and after it."""

    position: tuple[int, ...]
    transform: Transform
    keys: Keys
    before: FrameSpecs
    after: FrameSpecs

    @property
    def name(self) -> str:
        return describe(self.position, self.transform)

    @cached_property
    def reads(self) -> tuple[Key, ...]:
        if self.keys.in_keys is None:
            return tuple({**self.before, **self.received})
        return self.keys.in_keys

    @cached_property
    def received(self) -> dict[Key, Any]:
        """The specs of the actions as this step gets them from the policy's side."""
        return {key: self.after[key] for key in self.after.action_keys}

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
            yield key, (pairs[key],) if self.transform._pairwise and key in pairs else self.reads


@dataclass
class Plan:
    steps: list[Step]
    before: FrameSpecs
    after: FrameSpecs

    def truncator(self) -> Step | None:
        """Return the first step that declares that it ends episodes."""
        return next((s for s in self.steps if set(s.declared_writes or ()) & set(FLAGS)), None)

    def trace(self, base: Writers) -> tuple[list[Any], Writers]:
        """Return what each step's episode state rests on, and the writers of the output keys.

        A step keeps its state across an edit if what it rests on compares equal.
        """
        writers = dict(base)
        grounds = []
        for step in self.steps:
            own = (step.transform, step.transform._revision)
            specs = {**step.before, **step.received}
            inputs = {key: (specs[key], writers.get(key, ())) for key in step.reads}
            grounds.append(((step.transform, step.transform._state_revision), inputs))
            written = {
                key: (*dict.fromkeys(w for s in sources for w in writers.get(s, ())), own)
                for key, sources in step.flows()
            }
            writers = {key: value for key, value in writers.items() if key in step.after} | written
        return grounds, writers

    def lookback(self) -> dict[Key, Lookback]:
        """Return, for the reward and each output observation, what it needs of earlier steps."""
        needs: dict[Key, Lookback] = {}
        for step in self.steps:
            transform = step.transform
            history = math.inf if transform.history is None else transform.history
            # A root frame's reward and action come from the transition before it.
            declared = step.keys.in_keys is not None and not transform._lagged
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


def describe(position: tuple[int, ...], transform: Transform) -> str:
    name = type(transform).__name__
    return f"{name} at position {'.'.join(map(str, position))}" if position else name


def resolve(chain: Transform, specs: FrameSpecs, *, commit: bool = True) -> Plan:
    """Check ``chain`` against ``specs`` and bind its transforms: all of them, or none."""
    plan = Plan([], specs, specs)
    earlier: dict[Transform, Keys] = {}
    resolved = False
    try:
        for position, transform in chain._leaves():
            if transform in earlier or len(transform._owners) > 1 or len(position) > 1:
                _check_single(position, transform, transform in earlier)
            earlier[transform] = transform._keys
            plan.steps.append(_resolve_step(position, transform, plan.after))
            plan.after = plan.steps[-1].after
        resolved = True
    finally:
        if not (resolved and commit):
            for transform, keys in earlier.items():
                vars(transform)["_keys"] = keys
    if commit:
        bind(chain, plan)
    return plan


def bind(chain: Transform, plan: Plan) -> None:
    vars(chain)["input_specs"] = plan.before
    for step in plan.steps:
        vars(step.transform).update(input_specs=step.before, _keys=step.keys)
        if step.transform.statistics is not None:
            for key in step.transform.in_keys:
                spec = step.before[key]
                step.transform.statistics._allocate(key, spec.shape, spec.device)


def _check_single(position: tuple[int, ...], transform: Transform, repeated: bool) -> None:
    # It is also there twice if a nested chain around it is.
    holder = transform
    for _ in range(max(len(position), 1)):
        owners = holder._live_owners()
        repeated = repeated or len(owners) > 1
        if len(owners) != 1 or not hasattr(owners[0], "_live_owners"):
            break
        holder = owners[0]
    if repeated:
        raise ValueError(
            f"The {describe(position, transform)} is there twice, in this chain or in another. "
            "Remove one, or use clone() or shared_copy() for it."
        )


def _resolve_step(position: tuple[int, ...], transform: Transform, specs: FrameSpecs) -> Step:
    try:
        keys = vars(transform)["_keys"] = transform._bind_keys(specs)
        transform._check_settings()
        after = transform.transform_specs(specs)
        if not isinstance(after, FrameSpecs):
            raise TypeError(f"transform_specs must return FrameSpecs, but returned {after!r}.")
        for key in keys.in_keys or ():
            if key not in specs and key not in after.action_keys:
                raise specs._missing(key)
            if key in specs.action_keys and key not in after.action_keys:
                raise ValueError(
                    f"It cannot both read and rename the action {key!r}. Use two transforms."
                )
        if transform.statistics is not None:
            transform.statistics._check_fit({key: specs[key] for key in transform.in_keys})
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        reason = f"There is no key {error}." if type(error) is KeyError else str(error)
        if "The keys are" not in reason:
            reason += f" The keys are {specs._public_keys()}."
        kinds = {KeyError: MissingKeyError, TypeError: TypeError}
        kind = next((new for old, new in kinds.items() if isinstance(error, old)), ValueError)
        raise kind(f"Cannot resolve the {describe(position, transform)}. {reason}") from error
    return Step(position, transform, keys, specs, after)
