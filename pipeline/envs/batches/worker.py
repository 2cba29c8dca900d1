"""What a worker does, whether it is a local process or a Ray actor."""

from __future__ import annotations

import contextlib
import pickle
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from pipeline.arrays.rows import ALL, Index
from pipeline.arrays.values import as_numpy
from pipeline.engine.modes import interacting
from pipeline.engine.plan import Provenance
from pipeline.envs import stepper
from pipeline.envs.backends.normalisers import WrapperStatistics
from pipeline.envs.base import EnvBase
from pipeline.envs.batches import blocks
from pipeline.envs.batches.batch import BatchCore
from pipeline.envs.batches.blocks import Blocks
from pipeline.envs.batches.links import WorkerLinks
from pipeline.envs.batches.lost_steps import lost_envs
from pipeline.envs.batches.registry import as_registered, load_registry
from pipeline.envs.batches.serial import SerialBatch
from pipeline.envs.chain_core import ChainCore
from pipeline.envs.core import Core
from pipeline.envs.info_sums import Totals
from pipeline.envs.layout import Layout
from pipeline.envs.rollout import collect
from pipeline.envs.source import Options
from pipeline.keys import REWARD, Frame, Key, flatten
from pipeline.seeds import seed_globals
from pipeline.transforms import Statistics, Transform
from pipeline.transforms.base import leaves_of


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
    links: list[str]
    chains: bytes | None  # For a restart.
    rewritten: list[Key]  # The keys whose provenance has changed.


@dataclass
class RolloutPart:
    """Some steps of a rollout, and where the envs stand after them."""

    leaves: Frame
    steps: int
    frame: Frame
    raw_root: Frame


@dataclass
class _Snapshot:
    restorers: list[Callable[[], None]]
    statistics: list[Statistics | None]  # They stay linked, also while no chain uses them.


class Worker:
    """Runs some envs of a batch. Each public method is a request that the parent can make.

    Args:
        memory: Returns shared memory of a given size. Without it, frames travel in the replies.
    """

    _batch: SerialBatch  # These are set by the first request, which is build.
    _core: Core
    _env: EnvBase

    def __init__(self, memory: Callable[[int], Any] | None = None) -> None:
        torch.set_num_threads(1)
        self._memory = memory
        self._links = WorkerLinks()
        self._blocks: Blocks | None = None
        self._undo: Callable[[], None] | None = None
        self._snapshots: dict[int, _Snapshot] = {}
        self._restartable = self._seeds_globals = self._sends_statistics = False
        self._provenance: Provenance = {}

    def handle(self, message: bytes) -> bytes:
        method, arguments, totals = pickle.loads(message)
        result: Any
        # What is learned stays in this worker while an edit can be undone, and during a rollout,
        # whose parts have lengths that differ from run to run.
        is_part = method == "rollout_part"
        try:
            if totals and self._undo is None and not is_part:
                self._links.renew(totals, self._transforms)
            result = getattr(self, method)(*arguments)
        except Exception as error:
            result = _failure(error)
        learned = self._links.learned() if self._undo is None and not is_part else {}
        statistics = self._batch.wrapper_statistics() if self._sends_statistics else None
        return pickle.dumps((result, learned, statistics), -1)

    def build(
        self,
        makers: bytes,
        first_index: int,
        registry: dict[str, bytes],
        restartable: bool,
        chains: bytes | None,
        seed: int | None,
    ) -> Description:
        self._seeds_globals = seed is not None
        if seed is not None:
            seed_globals(seed + first_index)
        specs = load_registry(registry)
        self._restartable = restartable
        self._batch = SerialBatch(
            [as_registered(make, specs) for make in self._links.loads(makers)], first_index
        )
        core = self._core = BatchCore(self._batch)
        self._env = EnvBase(core)
        if chains is not None:
            for holder, chain in zip(self._chain_cores(), self._links.loads(chains)):
                holder.set_chain(chain)
        core.build()
        self._sends_statistics = restartable and any(self._batch.wrapper_statistics())
        return self._describe()

    def share(self, layout: Layout, rows: slice) -> None:
        if self._memory is not None:
            self._blocks = blocks.rows_of(blocks.allocate(layout, self._memory), rows)

    def seed(self, seed: int) -> None:
        if self._seeds_globals:
            seed_globals(seed)
        self._core.seed(seed)

    def step(self, actions: Frame | None, then_reset: bool) -> dict[str, Frame | None]:
        if actions is None:
            assert self._blocks is not None
            actions = blocks.read(self._blocks["actions"])
        stepped = stepper.step(self._core, self._core.current("step"), actions, then_reset)
        frames = {"next": stepped.following}
        if stepped.raw:
            frames["raw"] = stepped.raw
        if self._batch.reward_log:
            frames["own_reward"] = {REWARD: self._batch.reward_log.pop()}
        if stepped.resetting is not None:
            frames["current"] = self._core.current().frame
        return self._deliver(frames)

    def reset(self, mask: np.ndarray | None, options: Options) -> dict[str, Frame | None]:
        rows = Index(mask[..., None]) if mask is not None and self._core.is_running else ALL
        stepper.reset(self._core, rows, options)
        return self._deliver({"current": self._core.current().frame})

    def current(self) -> dict[str, Frame | None]:
        if not self._core.is_running:  # This worker has replaced one that died.
            stepper.reset(self._core)
        return self._deliver({"current": self._core.current().frame})

    def check_rows(self, mask: np.ndarray, plain: bool) -> None:
        self._batch.check_rows(Index(mask[..., None]), plain, self._core.current().frame)

    def start_rollout(self, policy: bytes, seed: int, interaction: Any) -> None:
        torch.manual_seed(seed)
        self._policy, self._interaction = pickle.loads(policy), interaction

    def rollout_part(self, steps: int, seconds: float) -> RolloutPart:
        """Collect up to ``steps`` steps, and stop after the first that ends later than this."""
        deadline = time.monotonic() + seconds
        return self._collect(self._core, steps, lambda: time.monotonic() > deadline)

    def end_lost_episodes(self, frame: Frame, raw_root: Frame) -> RolloutPart:
        """Take the last step for the worker that this one replaces, and begin new episodes."""
        stepper.reset(self._core)
        return self._collect(lost_envs(self._core.layout, frame, raw_root), 1)

    def _collect(
        self, core: Core, steps: int, is_late: Callable[[], bool] | None = None
    ) -> RolloutPart:
        policy = EnvBase(core).rand_action if self._policy is None else self._policy
        with interacting(self._interaction):
            data = collect(core, steps, policy, False, is_late)
        leaves = {key: as_numpy(value) for key, value in flatten(data).items()}
        raw_root = self._core.raw_observations() if self._core.layout.raw else {}
        return RolloutPart(leaves, data.shape[-1], self._core.current().frame, raw_root)

    def end_rollout(self) -> None:
        self._policy = None

    def reach(self, verb: str, name: str, argument: bytes) -> bytes:
        return cloudpickle.dumps(self._batch.reach(verb, name, pickle.loads(argument)))

    def set_attributes(self, attributes: bytes) -> None:
        for name, values in pickle.loads(attributes).items():
            self._batch.reach("set", name, values)

    def log_rewards(self, logging: bool) -> None:
        self._batch.log_rewards(logging)

    def wrapper_statistics(self) -> WrapperStatistics:
        return self._batch.wrapper_statistics()

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        self._batch.load_wrapper_statistics(statistics)

    def last_info(self) -> bytes:
        return cloudpickle.dumps(_picklable(self._batch.last_info()))

    def sum_info(self, names: Sequence[str]) -> Totals:
        return self._batch.sum_info(names)

    def origin(self) -> bytes:
        return cloudpickle.dumps(self._core.origin())

    def set_evaluating(self, evaluating: bool) -> None:
        self._core.set_evaluating(evaluating)

    def state(self) -> bytes:
        return pickle.dumps(self._env.state_dict())

    def check_state(self, state: bytes) -> None:
        self._core.split_state(pickle.loads(state))

    def load_state(self, state: bytes) -> Description:
        self._env.load_state_dict(pickle.loads(state))
        self._batch.catch_up()
        return self._describe()

    def inner_chains(self) -> bytes:
        return self._links.dumps(self._batch.live_chains(), links_all=False)

    def snapshot(self, number: int, still_needed: list[int]) -> None:
        self._snapshots = {n: each for n, each in self._snapshots.items() if n in still_needed}
        statistics = [transform.statistics for transform in self._transforms()]
        restorers = [self._batch.snapshot(), self._links.snapshot()]
        self._snapshots[number] = _Snapshot(restorers, statistics)

    def restore(self, number: int) -> bool:
        """Return false if the snapshot was taken by a worker that this one has replaced."""
        if number not in self._snapshots:
            return False
        for restore in self._snapshots[number].restorers:
            restore()
        return True

    def try_edit(self, method: str, argument: bytes) -> Layout:
        self._undo = getattr(self._batch, method)(self._links.loads(argument))
        try:
            if self._restartable:
                cloudpickle.dumps(self._chains())
        except BaseException:
            self.end_edit(False)
            raise
        return self._core.layout

    def end_edit(self, keep: bool) -> Description:
        undo, self._undo = self._undo, None
        if undo is not None and not keep:
            undo()
        return self._describe()

    def close(self) -> None:
        self._sends_statistics = False
        if hasattr(self, "_env"):
            self._env.close()

    def _deliver(self, frames: dict[str, Any]) -> dict[str, Frame | None]:
        if self._restartable and self._core.layout.raw:
            frames["raw_root"] = self._core.raw_observations()
        if self._blocks is None:
            return frames
        for name, frame in frames.items():
            blocks.write(self._blocks[name], frame)
        return dict.fromkeys(frames)

    def _describe(self) -> Description:
        prepared, earlier = self._core.prepare(), self._provenance
        self._provenance = prepared.provenance
        restorable = [each for snapshot in self._snapshots.values() for each in snapshot.statistics]
        self._links.keep([*(transform.statistics for transform in self._transforms()), *restorable])
        return Description(
            prepared.layout,
            self._batch.can_reset_rows,
            chains=self._links.dumps(self._chains()) if self._restartable else None,
            links=self._links.names,  # After the chains, whose pickling may add some.
            rewritten=[key for key, value in self._provenance.items() if earlier.get(key) != value],
        )

    def _chain_cores(self) -> list[ChainCore]:
        return [core for core in self._core.walk() if isinstance(core, ChainCore)]

    def _chains(self) -> list[Transform]:
        return [core.chain for core in self._chain_cores()]

    def _transforms(self) -> list[Transform]:
        return [leaf for chain in self._chains() for leaf in leaves_of(chain)]


def _picklable(info: Any) -> Any:
    """Return infos without the entries that cannot leave this process, and warn of those."""
    if isinstance(info, list):
        return [_picklable(each) for each in info]
    kept = {}
    for name, value in (info or {}).items():
        try:
            cloudpickle.dumps(value)
            kept[name] = value
        except (pickle.PicklingError, TypeError):
            warnings.warn(f"The info entry {name!r} cannot be sent from a worker.", stacklevel=2)
    return kept


def _failure(error: Exception) -> Failure:
    kinds = []
    for kind in type(error).__mro__[:-3]:
        with contextlib.suppress(Exception):
            kinds.append(cloudpickle.dumps(kind))
    text = "".join(traceback.format_exception(error))
    return Failure(vars(error).get("env_index"), f"{type(error).__name__}: {error}", text, kinds)
