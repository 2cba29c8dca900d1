"""A batch of envs that step one after another in this process."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from pipeline.arguments import as_count
from pipeline.arrays import Rows, cat_frames, stack_frames, take
from pipeline.envs.backends.gym import GymWrapper
from pipeline.envs.backends.simulators import Simulator, one_each, reset_each, step_each
from pipeline.envs.base import EnvBase, Options
from pipeline.envs.batches.undo import Checkpoint
from pipeline.envs.layout import Layout
from pipeline.errors import NonFiniteError
from pipeline.keys import Frame
from pipeline.transforms import Compose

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

    def __init__(self, n: int, make_env: MakeEnv | Sequence[MakeEnv]) -> None:
        self._build(factories(n, make_env), 0)

    def _build(self, makers: list[MakeEnv], first_index: int) -> None:
        """Make the envs. In a worker, ``first_index`` is their place in the whole batch."""
        self._envs: list[EnvBase] = []
        self._indices = range(first_index, first_index + len(makers))
        sources: dict[int, Any] = {}
        try:
            for make in makers:
                source = make()
                if id(source) in sources:
                    raise ValueError("make_env gave the same env twice. It must build a new one.")
                sources[id(source)] = source
                self._envs.append(as_env(source))
            super().__init__((len(makers), *self._envs[0].batch_size))
            self._cached_layout = self._describe()
        except BaseException as error:
            self._blame(error, len(self._envs))
            self._close()
            raise
        self._simulators = _plain_simulators(self._envs)
        self._attach()

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Call ``fn(chain)`` on the chain of every env in the batch. Episodes go on.

        All envs take the edit, or, if ``fn`` raises or the result does not resolve, none does.
        """
        self._edit(fn)

    def _edit(self, fn: Callable[[Compose], object]) -> Checkpoint:
        """Make an edit, and return what can still undo it."""
        self._check_open()
        if not callable(fn):
            raise TypeError(f"fn must be a function that edits a chain, but got {fn!r}.")
        checkpoint = Checkpoint(self)
        try:
            self._each(lambda env: [fn(chain) for chain in _outermost_chains(env)])
            self._sync(keep_going=True)
        except BaseException:
            checkpoint.restore()
            raise
        return checkpoint

    def _each(
        self, function: Callable[..., Any], *columns: Iterable[Any], at: Sequence[int] | None = None
    ) -> list[Any]:
        """Return ``function(env, ...)`` for the envs ``at`` these positions, by default all."""
        positions = range(len(self._envs)) if at is None else at
        results = []
        for position, *arguments in zip(positions, *columns):
            try:
                results.append(function(self._envs[position], *arguments))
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
        for env in self._envs:
            self._depend_on(env)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    @property
    def can_reset_rows(self) -> bool:
        return all(env.can_reset_rows for env in self._envs)

    def _describe(self) -> Layout:
        return common_layout(self._each(lambda env: env._layout), self._indices, self._batch)

    def _prepare(self, keep_going: bool) -> Frame:
        if self._simulators:
            return self._frame
        self._each(lambda env: env._stale and env._sync(keep_going))
        # One entry for each key, which changes if the key's writers change in any of the envs.
        self._writers = {
            key: (tuple(env._writers.get(key, ()) for env in self._envs),)
            for key in self._layout.specs
        }
        return stack_frames([env._frame for env in self._envs]) if keep_going else self._frame

    def _step(self, actions: Frame) -> Frame:
        self._shared.clock += 1
        if not self._simulators:
            rows = (take(actions, (index, ...)) for index in range(len(self._envs)))
            return stack_frames(self._each(EnvBase._advance, rows))
        results: list[Any] = []
        try:
            return step_each(self._simulators, actions, results)
        except Exception as error:
            self._blame(error, len(results))
            raise

    def _reset(self, rows: Rows | None, options: Options) -> Frame:
        self._shared.clock += 1
        if not self._simulators:
            at, inner = zip(*self._split(rows))
            frames = self._each(EnvBase._restart, inner, itertools.repeat(options), at=at)
            return stack_frames(frames) if rows is None or len(rows) == 1 else cat_frames(frames)
        positions = list(range(len(self._envs))) if rows is None else rows[0].tolist()
        results: list[Any] = []
        try:
            return reset_each([self._simulators[i] for i in positions], options, results)
        except Exception as error:
            self._blame(error, [*positions, len(self._envs)][len(results)])
            raise

    def _split(self, rows: Rows | None) -> list[tuple[int, Rows | None]]:
        """Return each env that has some of these rows, with the rows as it counts them."""
        if rows is None:
            return [(index, None) for index in range(len(self._envs))]
        return [
            (index, tuple(inner[rows[0] == index] for inner in rows[1:]) or None)
            for index in np.unique(rows[0]).tolist()
        ]

    def _check_rows(self, rows: Rows, plain: bool) -> None:
        for index, inner in self._split(rows):
            env = self._envs[index]
            if inner is not None and len(inner[0]) < env.batch_size.numel():
                env._check_rows(inner, plain)

    def _raw(self) -> Frame:
        return stack_frames([env._raw() for env in self._envs])

    def _raw_observations(self) -> Frame:
        return stack_frames([env._raw_observations() for env in self._envs])

    def _inner_envs(self) -> list[EnvBase]:
        return self._envs

    def _seed(self, seed: int) -> None:
        for index, env in enumerate(self._envs):
            env._seed(seed + index * env.batch_size.numel())

    def _reach(self, verb: str, name: str, argument: Any) -> Any:
        arguments = one_each(verb, argument, len(self._envs))
        if verb == "set":  # So that a missing attribute is found before any is set.
            self._reach("has", name, None)
        return self._each(lambda env, each: env._reach(verb, name, each), arguments)

    def _state_holders(self) -> Iterator[tuple[str, Any]]:
        for index, env in zip(self._indices, self._envs):
            yield from ((f"envs.{index}.{prefix}", chain) for prefix, chain in env._state_holders())

    def _copies_episodes(self) -> bool:
        return all(env._copies_episodes() for env in self._envs)

    def _close(self) -> None:
        for env in self._envs:
            env.close()

    def __repr__(self) -> str:
        return f"SerialEnv({len(self._envs)}, {self._envs[0]!r})"


def factories(n: int, make_env: MakeEnv | Sequence[MakeEnv]) -> list[MakeEnv]:
    as_count("n", n)
    makers = list(make_env) if isinstance(make_env, (list, tuple)) else [make_env] * n
    if len(makers) != n:
        raise ValueError(f"make_env lists {len(makers)} functions, but n is {n}.")
    for make in makers:
        if not callable(make):
            raise TypeError(f"make_env must be a function that returns an env, but got {make!r}.")
    return makers  # type: ignore[return-value]


def as_env(env: Any) -> EnvBase:
    if isinstance(env, (gym.Env, gym.vector.VectorEnv)):
        return GymWrapper(env)
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected a Gymnasium env or an env of this library, but got {env!r}.")
    return env


def common_layout(layouts: Sequence[Layout], indices: Sequence[int], batch: torch.Size) -> Layout:
    """Return the layout of a batch, given those of the envs at these indices."""
    for index, layout in zip(indices[1:], layouts[1:]):
        difference = layouts[0].difference(layout)
        if difference:
            raise ValueError(
                f"The envs of a batch need equal specs, but in envs {indices[0]} and {index} "
                f"{difference}."
            )
    return dataclasses.replace(layouts[0], batch=batch)


def _plain_simulators(envs: list[EnvBase]) -> list[Simulator]:
    """Return the simulators if every env is just one, with equal spaces, and otherwise none."""
    found = [
        e._backend
        for e in envs
        if isinstance(e, GymWrapper)
        and isinstance(e._backend, Simulator)
        and e._layout.specs["done"]._fits_numpy
    ]
    spaces = [(s.env.observation_space, s.env.action_space) for s in found]
    return found if len(found) == len(envs) and all(pair == spaces[0] for pair in spaces) else []


def _outermost_chains(env: Any) -> list[Compose]:
    if isinstance(env, SerialEnv):
        return [chain for inner in env._envs for chain in _outermost_chains(inner)]
    if not hasattr(env, "transform"):
        raise TypeError(
            f"{env!r} has no chain to edit. Let make_env return a TransformedEnv, which may start "
            "out empty."
        )
    return [env.transform]
