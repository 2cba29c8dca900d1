"""The core of a transformed env: another env's frames, through a chain."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from pipeline.arrays import CPU, Array, Rows, any_true
from pipeline.engine.draws import Draw, Generators
from pipeline.engine.host import HostExecutor, first_rows
from pipeline.engine.host_stage import in_whole_batch
from pipeline.engine.modes import plain_torch, restoring_modes
from pipeline.engine.plan import Lineage, Plan, StateOrigin, resolve
from pipeline.engine.protocol import LEARN, LEARN_PRESENT, ChainHolder, Received, States, Timer
from pipeline.engine.tensor import TensorExecutor
from pipeline.envs.base import EnvBase, core_of, keeping_statistics
from pipeline.envs.core import (
    CANNOT_TRUNCATE,
    CLEARED_DONE,
    Core,
    Episode,
    Options,
    Prepared,
    Source,
    StateHolder,
    Wrapper,
)
from pipeline.envs.layout import Layout, as_tensors, ending_worlds
from pipeline.envs.origin import Origin
from pipeline.envs.raw_marks import StepClock, ends_added, mark_specs
from pipeline.errors import NonFiniteError
from pipeline.interrupts import uninterrupted
from pipeline.keys import (
    CHAIN_ENDS,
    DONE,
    FLAGS,
    NEXT,
    REWARD,
    STEP_INDEX,
    VALID,
    Frame,
    Key,
    flatten,
    join,
    path,
)
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import with_fixed_ends
from pipeline.transforms import Compose, Transform
from pipeline.transforms.base import TransformNode
from pipeline.transforms.borrowed import note_replaced
from pipeline.transforms.compose import ChainView, Member, already_owned, members_before
from pipeline.transforms.ownership import adopt, owners_of, release


class PreparedChain(Prepared):
    """A resolved chain. What only stepping needs is made on first use."""

    def __init__(
        self, layout: Layout, plan: Plan, inner: Prepared, timer: Timer | None, draw: Draw
    ) -> None:
        super().__init__(layout)
        self.plan, self.inner, self.timer, self._draw = plan, inner, timer, draw
        self.mode = LEARN_PRESENT if layout.has_absences else LEARN
        self.remembers_actions = any(step.binding.inverse_takes_state for step in plan.steps)

    @cached_property
    def executor(self) -> HostExecutor:
        return HostExecutor(self.plan, timer=self.timer, draw=self._draw)

    @cached_property
    def tensor_executor(self) -> TensorExecutor:
        return TensorExecutor(self.plan, self.timer, self._draw)

    @cached_property
    def writes_flags(self) -> bool:
        return any(step.writes_flags for step in self.plan.steps)

    @cached_property
    def no_ends(self) -> Array:
        spec, batch = mark_specs(self.inner.layout.specs)[CHAIN_ENDS], self.layout.batch
        return spec.zero(batch) if self.layout.on_tensors else np.zeros((*batch, *spec.shape), bool)

    @cached_property
    def _trace(self) -> tuple[list[StateOrigin], Lineage]:
        return self.plan.trace(self.inner.lineage)

    @property
    def lineage(self) -> Lineage:
        return self._trace[1]

    def states_from(self, old: PreparedChain, states: Sequence[Any]) -> States:
        """Return those of the episode states from before an edit that still hold after it."""
        earlier = {
            origin.transform: (origin, state) for origin, state in zip(old._trace[0], states)
        }
        kept: States = []
        for origin in self._trace[0]:
            old_origin, state = earlier.get(origin.transform, (None, None))
            kept.append(state if old_origin == origin else None)
        return kept

    def __reduce__(self) -> Any:
        return PreparedChain, (self.layout, self.plan, self.inner, None, self._draw)


class ChainCore(Wrapper, ChainHolder):
    """Holds the chain, and runs it on the frames of the base env's core.

    Args:
        make_parent: Builds a transform's ``parent`` from the base env and the members before it.

    Attributes:
        support: The transforms that a policy needs, such as those that carry its memory. They run
            after the chain, where no edit of it reaches them.
    """

    prepared: PreparedChain | None

    def __init__(
        self,
        base_env: EnvBase,
        keep_raw: bool,
        make_parent: Callable[[EnvBase, list[Transform]], EnvBase],
    ) -> None:
        self.base_env, self.base = base_env, core_of(base_env)
        super().__init__(self.base.batch, self.base.simulation)
        self.chain, self.support = Compose(), Compose()
        self.keep_raw = keep_raw
        self.timer: Timer | None = None
        self.generators = Generators()
        if isinstance(self.base, Source):  # It may go on alone from where this env leaves it.
            self.clock = self.base.clock
        self._modes: list[tuple[nn.Module, bool]] = []  # Those from before an evaluation.
        self._make_parent = make_parent
        self._parents: dict[nn.Module, EnvBase] = {}
        self._resets_rows = self.base.can_reset_rows
        self.watch(self.base)

    @uninterrupted
    def set_chain(self, transform: Member | None) -> None:
        if isinstance(transform, ChainView) and TransformNode(transform).holder() in (self, None):
            self.chain[:] = transform
        elif transform is not self.chain:
            if isinstance(transform, ChainView) or (
                isinstance(transform, Transform) and owners_of(transform)
            ):
                raise already_owned(transform)
            members = () if transform is None else (transform,)
            chain = transform if isinstance(transform, Compose) else Compose(*members)
            release(self.chain, self)
            note_replaced(self.chain, chain)
            self.chain = chain
        adopt(self.chain, self)
        self.note_edit()

    @uninterrupted
    def set_support(self, members: Sequence[Transform]) -> None:
        self.support[:] = members
        self.note_edit()

    # What the chain asks of its holder.

    def note_edit(self) -> None:
        self._parents = {}
        super().note_edit()

    @property
    def has_stepped(self) -> bool:
        return self.clock.has_ticked

    def last_step(self) -> tuple[Frame, Frame]:
        def last_row(episode: Episode | None) -> Frame:
            if episode is None:
                return {}
            keys = [*episode.prepared.layout.specs.observation_keys, REWARD]
            return {key: episode.frame[key][(-1,) * len(self.batch)] for key in keys}

        return last_row(self.base.episode), last_row(self.episode)

    def specs_before(self, transform: nn.Module) -> FrameSpecs | None:
        return self.base_specs() if transform is self.chain else None

    def sample_before(self, transform: nn.Module, frames: int) -> Frame:
        members = (member.clone() for member in members_before(self.chain, transform) or [])
        core = ChainCore(self.base_env, False, self._make_parent)
        core.generators = self.generators
        core.set_chain(Compose(*members))
        with keeping_statistics(self.base_env):
            steps = math.ceil(frames / self.batch.numel())
            data = EnvBase(self.batch, core).rollout(steps, break_when_any_done=False).reshape(-1)
        data = data[data[VALID][:, 0]] if VALID in data else data
        return flatten(data) | {REWARD: data[NEXT, REWARD]}

    def parent_of(self, transform: nn.Module) -> EnvBase:
        if transform not in self._parents:
            before = members_before(self.chain, transform) or []
            self._parents[transform] = self._make_parent(self.base_env, before)
        return self._parents[transform]

    # The prepared chain.

    def prepare(self) -> PreparedChain:
        """As ``Core.prepare``, with the narrower type."""
        if self.prepared is None:
            self.prepared = self.describe()
        return self.prepared

    def base_specs(self) -> FrameSpecs:
        specs = self.base.layout.specs
        return specs if self._resets_rows else with_fixed_ends(specs)

    def specs_after_chain(self) -> FrameSpecs:
        """Return the specs without what ``support`` adds."""
        return self.chain.transform_specs(self.base_specs())

    def describe(self) -> PreparedChain:
        inner = self.base.prepare()
        plan = resolve(TransformNode(self.chain), self.base_specs())
        if len(self.support):
            plan = plan.followed_by(resolve(TransformNode(self.support), plan.after))
        truncator = plan.truncator()
        if truncator is not None and not self._resets_rows:
            raise ValueError(f"Cannot resolve the {truncator.name}. {CANNOT_TRUNCATE}")
        layout = self.layout_after(plan.after)
        return PreparedChain(layout, plan.bind(), inner, self.timer, self.generators.draw)

    def layout_after(self, specs: FrameSpecs) -> Layout:
        base = self.base.layout
        raw = _raw_specs(base, specs) if self.keep_raw else base.raw
        device = base.device
        if device is not None or specs[DONE].device != CPU:
            devices = {spec.device for spec in (*specs.values(), *raw.values())}
            device = devices.pop() if len(devices) == 1 else None
        on_tensors = base.on_tensors or self.simulation.compiler is not None
        return replace(
            base, specs=specs, device=device, raw=raw, on_tensors=on_tensors, has_chains=True
        )

    def build(self) -> None:
        self.base.build()
        self._executor()

    def tensor_executor(self) -> TensorExecutor:
        with plain_torch(self.simulation.inference):
            return self.prepare().tensor_executor

    def _executor(self) -> HostExecutor | TensorExecutor:
        return self.tensor_executor() if self.layout.on_tensors else self.prepare().executor

    # The episode.

    @restoring_modes
    def follow_edit(self, episode: Episode) -> Episode:
        layout, given = self.layout, self.base.current().frame
        if not layout.on_tensors:
            return self._rendered_again(episode, given)
        given = as_tensors(given, self.base.layout.specs)
        with self.simulation.checking(layout.all_rows):
            return self._rendered_again(episode, given)

    def _rendered_again(self, episode: Episode, given: Frame) -> Episode:
        old, prepared, executor = episode.prepared, self.prepare(), self._executor()
        assert isinstance(old, PreparedChain)
        before, specs = old.layout.specs, prepared.layout.specs
        states, earlier = (
            executor.adopted(prepared.states_from(old, each))
            for each in (episode.states, episode.earlier_states)
        )
        received: Received = {}
        # The last action can be followed through the new chain only if it means the same there.
        if all(
            key in before.action_keys and before[key] == specs[key] for key in specs.action_keys
        ):
            actions = {key: episode.frame[key] for key in specs.action_keys}
            received = executor.inverse(actions, earlier)[1]
        frame, states = executor.render_again(given, states, received)
        if prepared.layout.agents:
            frame = ending_worlds(frame, given[DONE])
        return Episode(frame, prepared, episode.moment, states, None, (), earlier)

    def step(self, actions: Frame, then_reset: bool) -> Episode:
        episode, prepared, before = self.episode, self.prepared, self.base.episode
        assert episode is not None and prepared is not None and before is not None
        executor = prepared.executor
        earlier = episode.states
        sent, received = executor.inverse(actions, earlier) if executor.inverts else (actions, {})
        inner = self.base.step(sent, then_reset)
        given = inner.frame
        first = first_rows(given) if prepared.layout.fillers else None
        frame, states = executor.forward(given, earlier, first, received, prepared.mode)
        if frame[DONE] is not given[DONE]:
            self._check_ends(given[DONE], frame[DONE])
            if prepared.layout.agents:
                frame = ending_worlds(frame, given[DONE])
        self.clock.tick(before.frame)
        raw = self.raw_entries(before.frame, actions, inner, frame) if prepared.layout.raw else None
        kept = earlier if prepared.remembers_actions else ()
        episode = self.episode = Episode(frame, prepared, inner.moment, states, raw, (), kept)
        return episode

    def _check_ends(self, before: np.ndarray, after: np.ndarray) -> None:
        if any_true(before & ~after):
            raise ValueError(CLEARED_DONE)
        if not self._resets_rows and any_true(before != after):
            raise ValueError(f"A transform ended an episode. {CANNOT_TRUNCATE}")

    def raw_entries(self, before: Frame, actions: Frame, inner: Episode, frame: Frame) -> Frame:
        flags: Frame = {(NEXT, flag): frame[flag] for flag in FLAGS}
        prepared = self.prepare()
        if self.keep_raw:
            layout = inner.prepared.layout
            following = {(NEXT, *path(key)): inner.frame[key] for key in layout.next_keys}
            raw = layout.as_root(before) | actions | following | flags
            raw[STEP_INDEX] = self.clock.last_index()
        else:
            raw = (inner.raw or {}) | flags
        if prepared.writes_flags:
            raw[CHAIN_ENDS] = ends_added(inner.frame, frame, raw.get(CHAIN_ENDS))
        elif self.keep_raw:
            raw[CHAIN_ENDS] = prepared.no_ends
        return raw

    def reset(self, rows: Rows | None, options: Options) -> Frame:
        executor, mode = self.prepare().executor, self.prepare().mode
        given = self.base.reset(rows, options)
        if rows is None and self.batch:
            self.generators.note_start()
        try:
            first, states = executor.forward(given, executor.no_states(), True, {}, mode)
        except NonFiniteError as error:
            raise (error if rows is None else in_whole_batch(error, rows)) from None
        self.episode = self.after_reset(rows, first, states)
        return first

    # What the base env answers, with or without the chain.

    @property
    def can_reset_rows(self) -> bool:
        return self._resets_rows

    @property
    def is_closed(self) -> bool:
        return self.base.is_closed

    def check_open(self) -> None:
        self.base.check_open()

    def check_rows(self, rows: Rows, plain: bool) -> None:
        self.base.check_rows(rows, plain)

    def raw_observations(self) -> Frame:
        if not self.keep_raw:
            return self.base.raw_observations()
        frame = self.base.current().frame
        observations = {key: frame[key] for key in self.base.layout.specs.observation_keys}
        return observations | {STEP_INDEX: self.clock.next_index(frame)}

    def origin(self) -> Origin:
        return self.base.origin().behind(self.chain, self.support)

    def inner_cores(self) -> Sequence[Core]:
        return (self.base,)

    def seed(self, seed: int) -> None:
        self.base.seed(seed)
        # The chains inside this env, or in its first row, get the same seed.
        self.generators.seed(seed, len(self.batch), sum(1 for _ in self.walk()))

    def set_evaluating(self, evaluating: bool) -> None:
        super().set_evaluating(evaluating)
        if evaluating:
            self._modes = [(module, module.training) for module in self.chain.modules()]
        for module, was_training in self._modes:
            module.train(was_training and not evaluating)

    def reach(self, verb: str, name: str, argument: Any) -> Any:
        return self.base.reach(verb, name, argument)

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        yield from ((f"base_env.{prefix}", holder) for prefix, holder in self.base.state_holders())
        yield "transform.", TransformNode(self.chain)

    def copies_episodes(self) -> bool:
        return self.base.copies_episodes()

    def close_simulators(self) -> None:
        self.base_env.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parents": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"clock": StepClock(state["batch"]), **state})
        adopt(self.chain, self)
        self.watch(self.base)


def _raw_specs(base: Layout, specs: FrameSpecs) -> dict[Key, TensorSpec]:
    raw = {**base.root_specs, **{key: specs[key] for key in specs.action_keys}}
    raw |= {join(NEXT, key): base.specs[key] for key in base.next_keys}
    return raw | mark_specs(base.specs)
