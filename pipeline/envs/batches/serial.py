"""A batch of envs that step one after another in this process."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import Rows, as_numpy, cat_frames, stack_frames, take
from pipeline.envs.backends.gym import GymCore, GymWrapper
from pipeline.envs.backends.normalisers import WrapperStatistics
from pipeline.envs.backends.pettingzoo import PettingZooWorld
from pipeline.envs.backends.simulators import Simulator, is_from, one_each, reset_each, step_each
from pipeline.envs.backends.source import SimulatorCore, source_of
from pipeline.envs.backends.tensor_adapters import is_tensor_batch
from pipeline.envs.base import EnvBase, core_of
from pipeline.envs.batches.undo import Undo
from pipeline.envs.chain_core import ChainCore
from pipeline.envs.core import Core, Episode, Options, Prepared, StateHolder
from pipeline.envs.layout import Layout
from pipeline.envs.origin import Origin
from pipeline.errors import NonFiniteError
from pipeline.interrupts import uninterrupted
from pipeline.keys import DONE, REWARD, Frame
from pipeline.specs.spec import fits_numpy
from pipeline.transforms import Compose, ReplaceNonFinite
from pipeline.transforms.base import TransformNode, leaves_of

MakeEnv = Callable[[], Any]


class SerialEnv(EnvBase):
    """``n`` envs as one batch, with a new first batch dimension. Their specs must be equal.

    Args:
        make_env: Returns a new Gymnasium env or env of this library; or a list of ``n`` such
            functions.

    >>> from pipeline.envs import GymEnv
    >>> SerialEnv(3, lambda: GymEnv("CartPole-v1")).rollout(5)["observation"].shape
    torch.Size([3, 5, 4])
    """

    _core: SerialCore

    def __init__(self, n: int, make_env: MakeEnv | Sequence[MakeEnv]) -> None:
        core = SerialCore(factories(n, make_env))
        super().__init__(core.batch, core)

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Call ``fn(chain)`` on the chain of every env in the batch. Episodes go on.

        All envs take the edit, or, if ``fn`` raises or the result does not resolve, none does.
        """
        self._core.edit(fn)

    def __repr__(self) -> str:
        return f"SerialEnv({len(self._core.envs)}, {self._core.envs[0]!r})"


class SerialCore(SimulatorCore):
    """Makes the envs. In a worker, ``first_index`` is their place in the whole batch."""

    _paused: Sequence[TransformNode] = ()  # The transforms that an evaluation has frozen.

    def __init__(self, makers: list[MakeEnv], first_index: int = 0) -> None:
        self.envs: list[EnvBase] = []
        self._indices = range(first_index, first_index + len(makers))
        sources: dict[int, Any] = {}
        try:
            for make in makers:
                source = make()
                if id(source) in sources:
                    raise ValueError("make_env gave the same env twice. It must build a new one.")
                sources[id(source)] = source
                self.envs.append(as_env(source))
            super().__init__((len(makers), *self.envs[0].batch_size))
            self._cores = [core_of(env) for env in self.envs]
            self.prepare()
        except BaseException as error:
            self._blame(error, len(self.envs))
            self.close_simulators()
            raise
        self._simulators = _plain_simulators(self._cores)
        self._attach()

    def edit(self, fn: Callable[[Compose], object]) -> Undo:
        """Make an edit, and return what can still undo it."""
        check_edit(fn)
        return self._all_or_none(
            lambda: self._each(lambda _, env: [*map(fn, _outermost_chains(env))], self.envs)
        )

    @uninterrupted
    def _all_or_none(self, change: Callable[[], object]) -> Undo:
        self.check_open()
        undo = Undo(self.walk())
        try:
            change()
            self.catch_up()
        except BaseException:
            undo.restore()
            raise
        return undo

    def live_chains(self) -> list[list[Compose]]:
        return [[holder.chain for holder in row] for row in _holders(self)]

    def inner_chains(self) -> list[list[Compose]]:
        """Return clones of each env's chains, from the inside out.

        Where envs share statistics, their clones share one copy of those.
        """
        return copy.deepcopy(self.live_chains())

    def set_inner_chains(self, chains: Sequence[Sequence[Compose]]) -> Undo:
        """Give each env a ``shared_copy`` of these, in place of its chains. It is an edit."""
        holders = _holders(self)
        counts, given = [len(row) for row in holders], [len(row) for row in chains]
        if given != counts:
            raise ValueError(f"The envs of the batch have {counts} chains, but got {given}.")
        pairs = [pair for row in zip(holders, chains) for pair in zip(*row)]
        return self._all_or_none(
            lambda: [holder.set_chain(chain.shared_copy()) for holder, chain in pairs]
        )

    def snapshot(self) -> Callable[[], None]:
        """Return an edit that puts the envs' chains and statistics back as they are now."""
        holders = [core for core in self.walk() if isinstance(core, ChainCore)]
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
        self.build()
        if self.is_running:
            self.current()

    def _each(
        self, function: Callable[..., Any], *columns: Iterable[Any], at: Sequence[int] | None = None
    ) -> list[Any]:
        """Return ``function(core, ...)`` for the envs ``at`` these positions, by default all."""
        positions = range(len(self._cores)) if at is None else at
        results = []
        for position, *arguments in zip(positions, *columns):
            try:
                results.append(function(self._cores[position], *arguments))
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
        for core in self._cores:
            self.watch(core)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    @property
    def can_reset_rows(self) -> bool:
        return all(core.can_reset_rows for core in self._cores)

    def describe(self) -> Prepared:
        inner = self._each(lambda core: core.prepare())
        layout = common_layout([each.layout for each in inner], self._indices, self.batch)
        # One entry for each key, which changes if the key's lineage changes in any of the envs.
        lineage = {
            key: (tuple(each.lineage.get(key, ()) for each in inner),) for key in layout.specs
        }
        return Prepared(layout, lineage)

    def build(self) -> None:
        self.prepare()
        if not self._simulators:
            self._each(lambda core: core.build())

    def follow_edit(self, episode: Episode) -> Episode:
        prepared = self.prepare()
        frames = self._each(lambda core: core.current().frame)
        return Episode(stack_frames(frames), prepared, episode.moment)

    def step_simulators(self, actions: Frame, then_reset: bool) -> Frame:
        if not self._simulators:
            rows = (take(actions, (index, ...)) for index in range(len(self._cores)))
            frames = self._each(lambda core, row: core.step(row, False).frame, rows)
            if self.reward_log is not None:
                self.reward_log.append(np.stack(self._each(_own_reward, self._forgiving)))
            return stack_frames(frames)
        results: list[Any] = []
        try:
            return step_each(self._simulators, actions, results)
        except Exception as error:
            self._blame(error, len(results))
            raise

    def reset_simulators(self, rows: Rows | None, options: Options) -> Frame:
        if not self._simulators:
            at, inner = zip(*self._split(rows))
            frames = self._each(lambda core, part: core.reset(part, options), inner, at=at)
            return stack_frames(frames) if rows is None or len(rows) == 1 else cat_frames(frames)
        positions = list(range(len(self._cores))) if rows is None else rows[0].tolist()
        results: list[Any] = []
        try:
            return reset_each([self._simulators[i] for i in positions], options, results)
        except Exception as error:
            self._blame(error, [*positions, len(self._cores)][len(results)])
            raise

    def _split(self, rows: Rows | None) -> list[tuple[int, Rows | None]]:
        """Return each env that has some of these rows, with the rows as it counts them."""
        if rows is None:
            return [(index, None) for index in range(len(self._cores))]
        # Rows are in ascending order, so those of one env lie together.
        indices, starts = np.unique(rows[0], return_index=True)
        return [
            (index, tuple(inner[start:end] for inner in rows[1:]) or None)
            for index, start, end in zip(indices.tolist(), starts, [*starts[1:], None])
        ]

    def check_rows(self, rows: Rows, plain: bool) -> None:
        for index, inner in self._split(rows):
            core = self._cores[index]
            if inner is not None and len(inner[0]) < core.batch.numel():
                core.check_rows(inner, plain)

    def last_raw(self) -> Frame:
        return stack_frames([core.current().raw or {} for core in self._cores])

    def raw_observations(self) -> Frame:
        return stack_frames([core.raw_observations() for core in self._cores])

    def last_info(self) -> list[Any]:
        return [core.last_info() for core in self._cores]

    def origin(self) -> Origin:
        return self._cores[0].origin() if self._simulators else super().origin()

    def inner_cores(self) -> Sequence[Core]:
        return self._cores

    @uninterrupted
    def seed(self, seed: int) -> None:
        for index, core in enumerate(self._cores):
            core.seed(seed + index * core.batch.numel())

    def log_rewards(self, logging: bool) -> None:
        if not all(isinstance(core, GymCore) for core in self._cores):
            self.reward_log = [] if logging else None
            self._forgiving = [logging and _replaces_non_finite(core) for core in self._cores]
            self._each(lambda core: source_of(core).log_rewards(logging))

    def wrapper_statistics(self) -> WrapperStatistics:
        rows = self._each(lambda core: source_of(core).wrapper_statistics())
        return WrapperStatistics.of((), rows)

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        rows = map(statistics.row, range(len(self._cores)))
        self._each(lambda core, row: source_of(core).load_wrapper_statistics(row), rows)

    def set_evaluating(self, evaluating: bool) -> None:
        for node in self._paused:
            node.frozen = False
        self._each(lambda core: core.set_evaluating(evaluating))
        chains = [core.chain for core in self.walk() if isinstance(core, ChainCore)]
        learning = [leaf for chain in chains for leaf in leaves_of(chain) if not leaf.frozen]
        self._paused = [TransformNode(leaf) for leaf in learning] if evaluating else ()
        for node in self._paused:
            node.frozen = True

    def reach_simulators(self, verb: str, name: str, argument: Any) -> Any:
        arguments = one_each(verb, argument, len(self._cores))
        if verb == "set":  # So that a missing attribute is found before any is set.
            self.reach("has", name, None)
        return self._each(lambda core, each: core.reach(verb, name, each), arguments)

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        for index, core in zip(self._indices, self._cores):
            yield from ((f"envs.{index}.{prefix}", chain) for prefix, chain in core.state_holders())

    def copies_episodes(self) -> bool:
        return all(core.copies_episodes() for core in self._cores)

    def close_simulators(self) -> None:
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


def as_env(env: Any) -> EnvBase:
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


def _plain_simulators(cores: list[Core]) -> list[Simulator]:
    """Return the simulators if every env is just one, with equal spaces, and otherwise none."""
    found = [
        core.backend
        for core in cores
        if isinstance(core, GymCore)
        and isinstance(core.backend, Simulator)
        and core.backend.mask_method is None
        and fits_numpy(core.layout.specs[DONE])
    ]
    spaces = [simulator.spaces for simulator in found]
    return found if len(found) == len(cores) and all(pair == spaces[0] for pair in spaces) else []


def _own_reward(core: Core, forgives: bool) -> np.ndarray:
    """Return the reward of the step just taken, from under all the chains of this env."""
    source = source_of(core)
    frame = source.current().frame
    reward = as_numpy(source.reward_log.pop() if source.reward_log else frame[REWARD])
    for value in frame.values() if forgives else ():
        is_finite = np.isfinite(as_numpy(value)).reshape(*source.batch, -1).all(-1, keepdims=True)
        reward = np.where(is_finite, reward, 0)
    return reward


def _replaces_non_finite(core: Core) -> bool:
    plans = (each.prepare().plan for each in core.walk() if isinstance(each, ChainCore))
    return any(isinstance(s.node.transform, ReplaceNonFinite) for plan in plans for s in plan.steps)


def _holders(core: Core) -> list[list[ChainCore]]:
    """Return for each env the cores that hold its chains, from the inside out."""
    if isinstance(core, ChainCore):
        return [[*row, core] for row in _holders(core.base)]
    return [row for inner in core.inner_cores() for row in _holders(inner)] or [[]]


def _outermost_chains(env: EnvBase) -> list[Compose]:
    core = core_of(env)
    if isinstance(core, SerialCore):
        return [chain for inner in core.envs for chain in _outermost_chains(inner)]
    if not isinstance(core, ChainCore):
        raise TypeError(
            f"{env!r} has no chain to edit. Let make_env return a TransformedEnv, which may start "
            "out empty."
        )
    return [core.chain]
