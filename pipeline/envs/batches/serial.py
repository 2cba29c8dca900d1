"""A batch of envs that step one after another in this process."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays.rows import ALL, Index, Rows
from pipeline.arrays.values import as_numpy, cat_frames, stack_frames, take
from pipeline.engine.node import set_frozen
from pipeline.engine.plan import Provenance
from pipeline.envs import stepper
from pipeline.envs.backends.adapters.tensor_simulators import is_tensor_batch
from pipeline.envs.backends.attributes import Simulator, is_from, one_each
from pipeline.envs.backends.gym import GymWrapper
from pipeline.envs.backends.normalisers import WrapperStatistics
from pipeline.envs.backends.pettingzoo import PettingZooWorld
from pipeline.envs.backends.single import SingleSource, reset_each, step_each
from pipeline.envs.backends.source import OneSimulator, source_of
from pipeline.envs.base import EnvBase, core_of
from pipeline.envs.batches.batch import Batch, BatchCore, Chains
from pipeline.envs.batches.undo import Undo
from pipeline.envs.chain_core import ChainCore
from pipeline.envs.core import Core, StateHolder
from pipeline.envs.infos import Infos
from pipeline.envs.layout import Layout
from pipeline.envs.origin import Origin, common_origin
from pipeline.envs.source import Options
from pipeline.errors import NonFiniteError
from pipeline.interrupts import uninterrupted
from pipeline.keys import DONE, REWARD, Frame
from pipeline.specs.spec import fits_numpy
from pipeline.transforms import Compose, ReplaceNonFinite, Transform
from pipeline.transforms.base import leaves_of

R = TypeVar("R")
MakeEnv = Callable[[], object]


class SerialEnv(EnvBase):
    """``n`` envs as one batch, with a new first batch dimension. Their specs must be equal.

    Args:
        make_env: Returns a new Gymnasium env or env of this library; or a list of ``n`` such
            functions.

    >>> from pipeline.envs import GymEnv
    >>> SerialEnv(3, lambda: GymEnv("CartPole-v1")).rollout(5)["observation"].shape
    torch.Size([3, 5, 4])
    """

    def __init__(self, n: int, make_env: MakeEnv | Sequence[MakeEnv]) -> None:
        self._batch = SerialBatch(factories(n, make_env))
        super().__init__(BatchCore(self._batch))

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Call ``fn(chain)`` on the chain of every env in the batch. Episodes go on.

        All envs take the edit, or, if ``fn`` raises or the result does not resolve, none does.
        """
        self._batch.edit(fn)

    def __repr__(self) -> str:
        return f"SerialEnv({len(self._batch.envs)}, {self._batch.envs[0]!r})"


class SerialBatch(Batch):
    """Makes the envs. In a worker, ``first_index`` is their place in the whole batch."""

    _paused: Sequence[Transform] = ()  # The transforms that an evaluation has frozen.

    def __init__(self, makers: list[MakeEnv], first_index: int = 0) -> None:
        self.envs: list[EnvBase] = []
        self._indices = range(first_index, first_index + len(makers))
        sources: dict[int, object] = {}
        try:
            for make in makers:
                source = make()
                if id(source) in sources:
                    raise ValueError("make_env gave the same env twice. It must build a new one.")
                sources[id(source)] = source
                self.envs.append(as_env(source))
            super().__init__((len(makers), *self.envs[0].batch_size))
            self.cores = [core_of(env) for env in self.envs]
            self.describe()
        except BaseException as error:
            self._blame(error, len(self.envs))
            self.close()
            raise
        self.can_reset_rows = all(core.source.can_reset_rows for core in self.cores)
        self._simulators = _plain_simulators(self.cores)
        self._attach()

    def edit(self, fn: Callable[[Compose], object]) -> Callable[[], None]:
        """Make an edit, and return what can still undo it."""
        check_edit(fn)

        def edit_one(_: Core, env: EnvBase) -> None:
            for chain in _outermost_chains(env):
                fn(chain)

        return self._all_or_none(lambda: self._each(edit_one, self.envs))

    @uninterrupted
    def _all_or_none(self, change: Callable[[], object]) -> Callable[[], None]:
        self.check_open()
        before = Undo(self._walk())

        def undo() -> None:
            before.restore()
            self.note_edit()

        try:
            change()
            self.catch_up()
        except BaseException:
            undo()
            raise
        return undo

    def _walk(self) -> Iterator[Core]:
        return (each for core in self.cores for each in core.walk())

    def _holders(self) -> list[list[ChainCore]]:
        return [row for core in self.cores for row in _holders(core)]

    def live_chains(self) -> list[list[Compose]]:
        return [[holder.chain for holder in row] for row in self._holders()]

    def inner_chains(self) -> list[list[Compose]]:
        return copy.deepcopy(self.live_chains())

    def set_inner_chains(self, chains: Chains) -> Callable[[], None]:
        holders = self._holders()
        counts, given = [len(row) for row in holders], [len(row) for row in chains]
        if given != counts:
            raise ValueError(f"The envs of the batch have {counts} chains, but got {given}.")

        def assign() -> None:
            for own, new in zip(holders, chains):
                for holder, chain in zip(own, new):
                    holder.set_chain(chain.shared_copy())

        return self._all_or_none(assign)

    def snapshot(self) -> Callable[[], None]:
        holders = [core for core in self._walk() if isinstance(core, ChainCore)]
        undo = Undo(holders)

        def restore() -> None:
            latest = [holder.episode for holder in holders]
            undo.restore()
            for holder, episode in zip(holders, latest):
                if not holder.is_running:  # The simulators have moved on.
                    holder.episode = episode
                holder.note_edit()

        def edit() -> None:
            self._all_or_none(restore)

        return edit

    def catch_up(self) -> None:
        """Follow all edits now, so that any error comes now."""
        self.describe()
        self.build()
        self._each(lambda core: core.is_running and core.current())

    def _each(
        self,
        function: Callable[..., R],
        *columns: Iterable[object],
        at: Sequence[int] | None = None,
    ) -> list[R]:
        """Return ``function(core, ...)`` for the envs ``at`` these positions, by default all."""
        positions = range(len(self.cores)) if at is None else at
        results = []
        for position, *arguments in zip(positions, *columns):
            try:
                results.append(function(self.cores[position], *arguments))
            except Exception as error:
                self._blame(error, position)
                raise
        return results

    def _blame(self, error: BaseException, position: int) -> None:
        """Mark an error with the index of the env that raised it."""
        if position < len(self._indices):
            index = vars(error)["env_index"] = self._indices[position]
            if isinstance(error, NonFiniteError):
                error.row = (index, *error.row)
            elif hasattr(error, "add_note"):
                error.add_note(f"Raised in env {index} of the batch.")

    def _attach(self) -> None:
        for core in self.cores:
            self.watch(core)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def describe(self) -> Layout:
        return common_layout(self._each(lambda core: core.layout), self._indices, self.batch)

    def provenance(self) -> Provenance:
        """It has one entry for each key, which changes if the key's does in any of the envs."""
        inner = [core.prepare() for core in self.cores]
        keys = inner[0].layout.specs
        return {key: (tuple(each.provenance.get(key, ()) for each in inner),) for key in keys}

    def build(self) -> None:
        if not self._simulators:
            self._each(lambda core: core.build())

    def frame_after_edit(self, frame: Frame) -> Frame:
        return frame if self._simulators else stack_frames(self._each(lambda c: c.current().frame))

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        if not self._simulators:
            rows = (take(actions, (index, ...)) for index in range(len(self.cores)))
            works = self._each(
                lambda core, row: stepper.step(core, core.current(), row, False), rows
            )
            self._raw = [work.raw or {} for work in works]
            if self.reward_log is not None:
                self.reward_log.append(np.stack(self._each(own_reward, self._forgiving)))
            return stack_frames([work.frame for work in works])
        results: list[object] = []
        try:
            return step_each(self._simulators, actions, results)
        except Exception as error:
            self._blame(error, len(results))
            raise

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        positions = self._positions(rows)
        if not self._simulators:
            parts = [self._part(rows, position) for position in positions]
            frames = self._each(
                lambda core, part: stepper.reset(core, part, options), parts, at=positions
            )
            return stack_frames(frames) if parts[0].is_all else cat_frames(frames)
        results: list[object] = []
        try:
            return reset_each([self._simulators[i] for i in positions], options, results)
        except Exception as error:
            self._blame(error, [*positions, len(self.cores)][len(results)])
            raise

    def _positions(self, rows: Rows) -> Sequence[int]:
        """Return the envs that have some of these rows."""
        if rows.indices is None:
            return range(len(self.cores))
        return list(dict.fromkeys(rows.indices[0].tolist()))

    def _part(self, rows: Rows, position: int) -> Rows:
        """Return the rows as one of those envs counts them."""
        return ALL if rows.is_all or len(self.batch) == 1 else Index(rows.flags[position])

    def check_rows(self, rows: Rows, is_plain: bool, before: Frame) -> None:
        for position in self._positions(rows):
            core, part = self.cores[position], self._part(rows, position)
            if not (part.is_all or part.flags.all()):
                core.source.check_rows(part, is_plain, core.current().frames[0])

    def last_raw(self) -> Frame:
        return stack_frames(self._raw)

    def raw_observations(self) -> Frame:
        return stack_frames([core.raw_observations() for core in self.cores])

    def last_info(self) -> Infos:
        return [core.source.last_info() for core in self.cores]

    def origin(self) -> Origin:
        cores = self.cores[:1] if self._simulators else self.cores  # Plain ones are all alike.
        return common_origin([core.origin() for core in cores])

    @uninterrupted
    def seed(self, seed: int) -> None:
        for index, core in enumerate(self.cores):
            core.seed(seed + index * core.batch.numel())

    def log_rewards(self, logging: bool) -> None:
        if not all(_is_bare_simulator(core) for core in self.cores):
            self.reward_log = [] if logging else None
            self._forgiving = [logging and replaces_non_finite(core) for core in self.cores]
            self._each(lambda core: source_of(core).log_rewards(logging))

    def wrapper_statistics(self) -> WrapperStatistics:
        rows = self._each(lambda core: source_of(core).wrapper_statistics())
        return WrapperStatistics.of((), rows)

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        rows = map(statistics.row, range(len(self.cores)))
        self._each(lambda core, row: source_of(core).load_wrapper_statistics(row), rows)

    def set_evaluating(self, evaluating: bool) -> None:
        for leaf in self._paused:
            set_frozen(leaf, False)
        self._each(lambda core: core.set_evaluating(evaluating))
        chains = [core.chain for core in self._walk() if isinstance(core, ChainCore)]
        learning = [leaf for chain in chains for leaf in leaves_of(chain) if not leaf.frozen]
        self._paused = learning if evaluating else ()
        for leaf in self._paused:
            set_frozen(leaf, True)

    def reach_simulators(self, verb: str, name: str, argument: object) -> object:
        arguments = one_each(verb, argument, len(self.cores))
        if verb == "set":  # So that a missing attribute is found before any is set.
            self.reach("has", name, None)
        return self._each(lambda core, each: core.source.reach(verb, name, each), arguments)

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        for index, core in zip(self._indices, self.cores):
            yield from ((f"envs.{index}.{prefix}", chain) for prefix, chain in core.state_holders())

    def copies_episodes(self) -> bool:
        return all(core.source.copies_episodes() for core in self.cores)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def factories(n: int, make_env: MakeEnv | Sequence[MakeEnv]) -> list[MakeEnv]:
    as_count("n", n, limit=limits.SEPARATE_ENVS)
    makers = list(make_env) if isinstance(make_env, (list, tuple)) else [make_env] * n
    if len(makers) != n:
        raise ValueError(f"make_env lists {len(makers)} functions, but n is {n}.")
    for make in makers:
        if not callable(make):
            raise TypeError(f"make_env must be a function that returns an env, but got {make!r}.")
    return makers  # type: ignore[return-value]


def check_edit(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function that edits a chain, but got {fn!r}.")


def as_env(env: Simulator) -> EnvBase:
    if is_from("pettingzoo", env):
        return PettingZooWorld(env)
    if (
        isinstance(env, (gym.Env, gym.vector.VectorEnv))
        or is_tensor_batch(env)
        or is_from("gym", env)
    ):
        return GymWrapper(env)  # It refuses the last two kinds, and says what to do.
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected a Gymnasium env or an env of this library, but got {env!r}.")
    return env


def common_layout(layouts: Sequence[Layout], indices: Sequence[int], batch: torch.Size) -> Layout:
    """Return the layout of a batch, given those of the envs at these indices."""
    if any(layout.on_tensors for layout in layouts):
        raise ValueError(
            "A batch of envs runs on the host, so it cannot hold a compiled env, or a TensorEnv on "
            "a device. Use that env as it is, or compile a chain around the batch."
        )
    for index, layout in zip(indices[1:], layouts[1:]):
        difference = layouts[0].difference(layout)
        if difference:
            raise ValueError(
                f"The envs of a batch need equal specs, but in envs {indices[0]} and {index} "
                f"{difference}."
            )
    has_chains = any(layout.has_chains for layout in layouts)
    return dataclasses.replace(layouts[0], batch=batch, has_chains=has_chains)


def _is_bare_simulator(core: Core) -> bool:
    return not core.inner and isinstance(core.source, OneSimulator)


def _plain_simulators(cores: Sequence[Core]) -> list[SingleSource]:
    """Return the simulators if every env is just one, with equal spaces, and otherwise none."""
    found = [
        core.source
        for core in cores
        if not core.inner
        and isinstance(core.source, SingleSource)
        and core.source.reader.mask_method is None
        and fits_numpy(core.layout.specs[DONE])
    ]
    spaces = [source.reader.spaces for source in found]
    return found if len(found) == len(cores) and all(pair == spaces[0] for pair in spaces) else []


def own_reward(core: Core, forgives: bool) -> np.ndarray:
    """Return the reward of the step just taken, from under all the chains of this env."""
    source = source_of(core)
    frame = core.current().frames[0]
    reward = as_numpy(source.reward_log.pop() if source.reward_log else frame[REWARD])
    if not forgives:
        return reward
    for value in frame.values():
        is_finite = np.isfinite(as_numpy(value)).reshape(*source.batch, -1).all(-1, keepdims=True)
        reward = np.where(is_finite, reward, 0)
    return reward


def replaces_non_finite(core: Core) -> bool:
    plans = (each.prepare().plan for each in core.walk() if isinstance(each, ChainCore))
    return any(isinstance(s.transform, ReplaceNonFinite) for plan in plans for s in plan.steps)


def _holders(core: Core) -> list[list[ChainCore]]:
    """Return for each env the cores that hold its chains, from the inside out."""
    if isinstance(core, ChainCore):
        return [[*row, core] for row in _holders(core.base)]
    members = core.source.cores if isinstance(core.source, Batch) else ()
    return [row for inner in members for row in _holders(inner)] or [[]]


def _outermost_chains(env: EnvBase) -> list[Compose]:
    core = core_of(env)
    if not core.inner and isinstance(core.source, SerialBatch):
        return [chain for inner in core.source.envs for chain in _outermost_chains(inner)]
    if not isinstance(core, ChainCore):
        raise TypeError(
            f"{env!r} has no chain to edit. Let make_env return a TransformedEnv, which may start "
            "out empty."
        )
    return [core.chain]
