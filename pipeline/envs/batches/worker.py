"""What a worker does, whether it is a local process or a Ray actor."""

from __future__ import annotations

import contextlib
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import set_interaction_type

from pipeline.arrays import any_true, as_numpy
from pipeline.envs.base import EnvBase, Options
from pipeline.envs.batches import blocks
from pipeline.envs.batches.blocks import Blocks
from pipeline.envs.batches.links import WorkerLinks
from pipeline.envs.batches.serial import SerialEnv
from pipeline.envs.batches.undo import Checkpoint
from pipeline.envs.layout import Layout
from pipeline.keys import DONE, Frame, Key, flatten
from pipeline.transforms import Transform, saved_state


@dataclass
class Failure:
    """An exception in a worker."""

    env_index: int | None
    summary: str
    traceback: str
    kinds: list[bytes]  # Its class and base classes, each pickled if it can be.


@dataclass
class Description:
    """What the parent has to know after a worker was built or edited."""

    layout: Layout
    can_reset_rows: bool
    has_chains: bool
    links: list[str]
    chains: bytes | None  # For a restart.
    rewritten: list[Key]  # The keys whose writers have changed.


class Worker:
    """Runs some envs of a batch. Each public method is a request that the parent can make.

    Args:
        memory: Returns shared memory of a given size. Without it, frames travel in the replies.
    """

    def __init__(self, memory: Callable[[int], Any] | None = None) -> None:
        torch.set_num_threads(1)
        self._memory = memory
        self._links = WorkerLinks()
        self._blocks: Blocks | None = None
        self._undo: Checkpoint | None = None
        self._restartable = False
        self._writers: Any = {}
        self._env: SerialEnv = object.__new__(SerialEnv)

    def handle(self, message: bytes) -> bytes:
        method, arguments, totals = pickle.loads(message)
        result: Any
        try:
            # While an edit can still be undone, its effect on statistics stays in this worker.
            if totals and self._undo is None:
                self._links.renew(totals, self._transforms)
            result = getattr(self, method)(*arguments)
        except Exception as error:
            result = _failure(error)
        return pickle.dumps((result, self._links.learned() if self._undo is None else {}), -1)

    def build(
        self,
        makers: bytes,
        first_index: int,
        registry: dict[str, bytes],
        restartable: bool,
        chains: bytes | None,
    ) -> Description:
        warnings.filterwarnings("ignore", ".*Overriding environment")  # When a plugin is imported.
        for name in registry.keys() - gym.registry.keys():
            with contextlib.suppress(Exception):  # Gymnasium names the id if it turns out needed.
                gym.registry[name] = pickle.loads(registry[name])
        self._restartable = restartable
        self._env._build(self._links.loads(makers), first_index)
        if chains is not None:
            for env, chain in zip(self._transformed(), self._links.loads(chains)):
                env.transform = chain
        self._env._sync(keep_going=False)
        return self._describe()

    def share(self, layout: Layout, rows: slice) -> None:
        if self._memory is not None:
            self._blocks = blocks.rows_of(blocks.allocate(layout, self._memory), rows)

    def seed(self, seed: int) -> None:
        self._env._seed(seed)

    def step(self, actions: Frame | None, reset_follows: bool) -> dict[str, Frame | None]:
        env = self._env
        if actions is None:
            assert self._blocks is not None
            actions = blocks.read(self._blocks["actions"])
        frames = {"next": env._advance(actions)}
        if env._layout.raw:
            frames["raw"] = env._raw()
        if reset_follows and any_true(env._frame[DONE]) and not env._layout.fillers:
            env._restart_ended()
            frames["current"] = env._frame
        return self._deliver(frames)

    def reset(self, mask: np.ndarray | None, options: Options) -> dict[str, Frame | None]:
        env = self._env
        running = env._time == env._shared.clock
        env._restart(mask.nonzero() if running and mask is not None else None, options)
        return self._deliver({"current": env._frame})

    def current(self) -> dict[str, Frame | None]:
        if self._env._time != self._env._shared.clock:  # This worker has replaced one that died.
            self._env._restart(None, None)
        return self._deliver({"current": self._env._frame})

    def check_rows(self, mask: np.ndarray, plain: bool) -> None:
        self._env._check_rows(mask.nonzero(), plain)

    def rollout(
        self, steps: int, policy: bytes, auto_reset: bool, seed: int, interaction: Any
    ) -> dict[Key, np.ndarray]:
        torch.manual_seed(seed)
        with set_interaction_type(interaction):
            data = self._env.rollout(
                steps, pickle.loads(policy), break_when_any_done=False, auto_reset=auto_reset
            )
        return {key: as_numpy(value) for key, value in flatten(data).items()}

    def reach(self, verb: str, name: str, argument: bytes) -> bytes:
        return cloudpickle.dumps(self._env._reach(verb, name, pickle.loads(argument)))

    def bar_to_evaluation(self) -> str | None:
        return self._env._bar_to_evaluation()

    def state(self) -> bytes:
        return pickle.dumps(self._env.state_dict())

    def check_state(self, state: bytes) -> None:
        saved_state.split(dict(self._env._state_holders()), pickle.loads(state))

    def load_state(self, state: bytes) -> Description:
        self._env.load_state_dict(pickle.loads(state))
        self._env._sync(keep_going=True)
        return self._describe()

    def try_edit(self, fn: bytes) -> Layout:
        self._undo = self._env._edit(self._links.loads(fn))
        try:
            if self._restartable:
                cloudpickle.dumps([env.transform for env in self._transformed()])
        except BaseException:
            self.end_edit(False)
            raise
        return self._env._layout

    def end_edit(self, keep: bool) -> Description:
        undo, self._undo = self._undo, None
        if undo is not None and not keep:
            undo.restore()
        return self._describe()

    def close(self) -> None:
        if hasattr(self._env, "_closed"):
            self._env.close()

    def _deliver(self, frames: dict[str, Any]) -> dict[str, Frame | None]:
        if self._restartable and self._env._layout.raw:
            frames["raw_root"] = self._env._raw_observations()
        if self._blocks is None:
            return frames
        for name, frame in frames.items():
            blocks.write(self._blocks[name], frame)
        return dict.fromkeys(frames)

    def _describe(self) -> Description:
        env, earlier = self._env, self._writers
        self._writers, env._outdated = env._writers, []
        self._links.keep(self._transforms())
        chains = None
        if self._restartable:
            chains = self._links.dumps([env.transform for env in self._transformed()])
        rewritten = [key for key, value in env._writers.items() if earlier.get(key) != value]
        return Description(
            env._layout,
            env.can_reset_rows,
            bool(self._transformed()),
            self._links.names,
            chains,
            rewritten,
        )

    def _transformed(self) -> list[Any]:
        return [env for env in _nested(self._env) if hasattr(env, "transform")]

    def _transforms(self) -> list[Transform]:
        return [leaf for env in self._transformed() for _, leaf in env.transform._leaves()]


def _nested(env: EnvBase) -> Iterator[EnvBase]:
    yield env
    for inner in env._inner_envs():
        yield from _nested(inner)


def _failure(error: Exception) -> Failure:
    kinds = []
    for kind in type(error).__mro__[:-3]:
        with contextlib.suppress(Exception):
            kinds.append(cloudpickle.dumps(kind))
    text = "".join(traceback.format_exception(error))
    return Failure(vars(error).get("env_index"), f"{type(error).__name__}: {error}", text, kinds)
