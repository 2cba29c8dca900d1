"""The core of a transformed env: another env's frames, through a chain."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from pipeline.arrays.rows import rows_where
from pipeline.arrays.values import CPU
from pipeline.engine.draws import Generators
from pipeline.engine.executor import Adapt, Executor
from pipeline.engine.modes import plain_torch, restoring_modes
from pipeline.engine.node import State, env_of
from pipeline.engine.ownership import ChainHolder, adopt, owners_of, release
from pipeline.engine.plan import Plan, Provenance, StateOrigin, resolve
from pipeline.engine.recorded.checks import waiting_for_fit
from pipeline.engine.work import Received
from pipeline.envs.base import EnvBase, core_of, keeping_statistics
from pipeline.envs.core import Core, Episode, Prepared, StateDict, StateHolder
from pipeline.envs.layout import Layout, as_tensors, ending_worlds
from pipeline.envs.operations import CANNOT_TRUNCATE, Chain
from pipeline.envs.origin import Origin
from pipeline.envs.raw_marks import mark_specs
from pipeline.interrupts import uninterrupted
from pipeline.keys import DONE, FIRST, NEXT, REWARD, STEP_INDEX, VALID, Frame, Key, flatten, join
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import with_fixed_ends
from pipeline.transforms import Compose, Transform
from pipeline.transforms.borrowed import note_replaced
from pipeline.transforms.compose import ChainView, Member, already_owned, members_before
from pipeline.transforms.saved import state_dict


class PreparedChain(Prepared):
    """A resolved chain around ``base``. What only stepping needs is made on first use."""

    def __init__(
        self,
        layout: Layout,
        plan: Plan,
        base: Prepared,
        generators: Generators,
        keeps_raw: bool = False,
        adapt: Adapt | None = None,
    ) -> None:
        super().__init__(layout)
        self.plan, self.base, self.inner = plan, base, (*base.inner, base)
        self.count = base.count + len(plan.steps)
        self._generators, self._keeps_raw, self._adapt = generators, keeps_raw, adapt

    @cached_property
    def executor(self) -> Executor:
        adapt = self._adapt or (lambda stage: stage)
        return Executor(
            self.plan,
            on_tensors=self.layout.on_tensors,
            start=self.base.count,
            draw=self._generators.draw,
            adapt=lambda stage: adapt(waiting_for_fit(stage)),
        )

    def chains(self) -> list[Chain]:
        own = Chain(
            self.executor,
            self.layout,
            self._generators,
            keeps_raw=self._keeps_raw,
            writes_flags=any(step.writes_flags for step in self.plan.steps),
            is_adapted=self._adapt is not None,
        )
        return [*self.base.chains(), own]

    @cached_property
    def _trace(self) -> tuple[list[StateOrigin], Provenance]:
        return self.plan.trace(self.base.provenance)

    @property
    def provenance(self) -> Provenance:
        return self._trace[1]

    def states_from(self, old: PreparedChain, states: Sequence[State]) -> list[State]:
        """Return those of this chain's episode states from before an edit that still hold."""
        pairs = zip(old._trace[0], states[old.base.count :])
        earlier = {origin.transform: (origin, state) for origin, state in pairs}
        kept = []
        for origin, stage in zip(self._trace[0], self.executor.stages):
            old_origin, state = earlier.get(origin.transform, (None, None))
            kept.append(stage.adopted(state) if old_origin == origin else None)
        return kept

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return PreparedChain, (self.layout, self.plan, self.base, self._generators, self._keeps_raw)


class ChainCore(Core, ChainHolder):
    """Holds the chain, and runs it on the frames of the base env's core.

    Args:
        make_parent: Builds a transform's ``parent`` from the base env and the members before it.

    Attributes:
        support: The transforms that a policy needs, such as those that carry its memory. They run
            after the chain, where no edit of it reaches them.
        adapt: Changes each stage, as a profile does in order to time it. Nothing is then compiled.
    """

    prepared: PreparedChain | None

    def __init__(
        self,
        base_env: EnvBase,
        keep_raw: bool,
        make_parent: Callable[[EnvBase, list[Transform]], EnvBase],
    ) -> None:
        self.base_env, self.base = base_env, core_of(base_env)
        super().__init__(self.base.source, (*self.base.inner, self.base))
        self.chain, self.support = Compose(), Compose()
        self.keep_raw = keep_raw
        self.adapt: Adapt | None = None
        self.generators = Generators()
        self._modes: list[tuple[nn.Module, bool]] = []  # Those from before an evaluation.
        self._make_parent = make_parent
        self._parents: dict[nn.Module, EnvBase] = {}

    @uninterrupted
    def set_chain(self, transform: Member | None) -> None:
        if isinstance(transform, ChainView) and env_of(transform) in (self, None):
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
        return self.simulation.clock.steps > 0

    def last_step(self) -> tuple[Frame, Frame]:
        def last_row(core: Core) -> Frame:
            if core.episode is None:
                return {}
            episode = core.episode.at_depth(len(core.inner))
            keys = [*episode.prepared.layout.specs.observation_keys, REWARD]
            return {key: episode.frame[key][(-1,) * len(self.batch)] for key in keys}

        return last_row(self.base), last_row(self)

    def specs_before(self, transform: nn.Module) -> FrameSpecs | None:
        return self.base_specs() if transform is self.chain else None

    def sample_before(self, transform: nn.Module, frames: int) -> Frame:
        members = (member.clone() for member in members_before(self.chain, transform) or [])
        core = ChainCore(self.base_env, False, self._make_parent)
        core.generators = self.generators
        core.set_chain(Compose(*members))
        with keeping_statistics(self.base_env):
            steps = math.ceil(frames / self.batch.numel())
            data = EnvBase(core).rollout(steps, break_when_any_done=False).reshape(-1)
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
        return specs if self.source.can_reset_rows else with_fixed_ends(specs)

    def specs_after_chain(self) -> FrameSpecs:
        """Return the specs without what ``support`` adds."""
        return self.chain.transform_specs(self.base_specs())

    def describe(self) -> PreparedChain:
        inner = self.base.prepare()
        plan = resolve(self.chain, self.base_specs())
        if len(self.support):
            plan = plan.followed_by(resolve(self.support, plan.after))
        truncator = plan.truncator()
        if truncator is not None and not self.source.can_reset_rows:
            raise ValueError(f"Cannot resolve the {truncator.name}. {CANNOT_TRUNCATE}")
        layout = self.layout_after(plan.after)
        return PreparedChain(layout, plan.bind(), inner, self.generators, self.keep_raw, self.adapt)

    def layout_after(self, specs: FrameSpecs) -> Layout:
        base = self.base.layout
        raw = _raw_specs(base, specs) if self.keep_raw else base.raw
        device = base.device
        if device is not None or specs[DONE].device != CPU:
            devices = {spec.device for spec in (*specs.values(), *raw.values())}
            device = devices.pop() if len(devices) == 1 else None
        return replace(base, specs=specs, device=device, raw=raw, has_chains=True)

    def build(self) -> None:
        if self.prepare().operations is None:
            self.base.build()
            self._executor()

    @restoring_modes
    def _executor(self) -> Executor:
        with plain_torch(self.simulation.inference):
            return self.prepare().executor

    # The episode.

    @restoring_modes
    def follow_edit(self, episode: Episode) -> Episode:
        layout, inner, executor = self.layout, self.base.current(), self._executor()
        if not layout.on_tensors:
            return self._rendered_again(episode, inner, executor)
        with self.simulation.checking(layout.all_rows):
            return self._rendered_again(episode, inner, executor)

    def _rendered_again(self, episode: Episode, inner: Episode, executor: Executor) -> Episode:
        old, prepared = episode.prepared, self.prepare()
        assert isinstance(old, PreparedChain)
        before, layout = old.layout.specs, prepared.layout
        states = [*inner.states, *prepared.states_from(old, episode.states)]
        earlier = [*inner.states, *prepared.states_from(old, episode.earlier_states)]
        received: Received = {}
        # The last action can be followed through the new chain only if it means the same there.
        keys = layout.specs.action_keys
        if all(key in before.action_keys and before[key] == layout.specs[key] for key in keys):
            actions = {key: episode.frame[key] for key in keys}
            actions = as_tensors(actions, layout.specs) if layout.on_tensors else actions
            received = executor.inverse(actions, earlier)[1]
        first = rows_where(inner.frame[FIRST])
        frame, states = executor.forward(inner.frame, states, first, received, is_new=False)
        if layout.agents:
            frame = ending_worlds(frame, inner.frame[DONE])
        frames = [*inner.frames, frame]
        return Episode(frame, frames, states, prepared, episode.moment, earlier_states=earlier)

    # What the chain adds to the base env's answers.

    def walk(self) -> Iterator[Core]:
        yield self
        yield from self.base.walk()

    def seed(self, seed: int) -> None:
        self.base.seed(seed)
        # The chains inside this env, or in its first row, get the same seed.
        self.generators.seed(seed, len(self.batch), sum(1 for _ in self.walk()))

    def origin(self) -> Origin:
        return self.base.origin().behind(self.chain, self.support)

    def set_evaluating(self, evaluating: bool) -> None:
        self.base.set_evaluating(evaluating)
        if evaluating:
            self._modes = [(module, module.training) for module in self.chain.modules()]
        for module, was_training in self._modes:
            module.train(was_training and not evaluating)

    def raw_observations(self) -> Frame:
        if not self.keep_raw:
            return self.base.raw_observations()
        frame = self.base.current().frame
        observations = {key: frame[key] for key in self.base.layout.specs.observation_keys}
        return observations | {STEP_INDEX: self.simulation.clock.next_index(frame)}

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        yield from ((f"base_env.{prefix}", holder) for prefix, holder in self.base.state_holders())
        yield "transform.", _ChainState(self.chain)

    def close(self) -> None:
        self.base_env.close()

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_parents": {}, "adapt": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        adopt(self.chain, self)


class _ChainState:
    def __init__(self, chain: Compose) -> None:
        self._chain = chain

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self._chain.state_dict()

    def check_state(self, state: StateDict) -> None:
        state_dict.check(self._chain, state)

    def load_state_dict(self, state: StateDict) -> None:
        self._chain.load_state_dict(state)


def _raw_specs(base: Layout, specs: FrameSpecs) -> dict[Key, TensorSpec]:
    raw = {**base.root_specs, **{key: specs[key] for key in specs.action_keys}}
    raw |= {join(NEXT, key): base.specs[key] for key in base.next_keys}
    return raw | mark_specs(base.specs)
