"""The source under ParallelEnv and RayEnv."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np
import torch

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays.rows import Rows
from pipeline.arrays.values import all_true, take
from pipeline.engine.plan import Provenance
from pipeline.envs.backends.attributes import ByRow, one_each
from pipeline.envs.backends.normalisers import WrapperStatistics
from pipeline.envs.batches import blocks
from pipeline.envs.batches.batch import Batch, Chains
from pipeline.envs.batches.lost_steps import last_step
from pipeline.envs.batches.pool import Pool, Transport
from pipeline.envs.batches.remote_rollout import collect_in_workers
from pipeline.envs.batches.serial import MakeEnv, check_edit, common_layout, factories
from pipeline.envs.batches.worker import Description
from pipeline.envs.core import StateDict, StateHolder
from pipeline.envs.info_sums import Totals, summed
from pipeline.envs.infos import Infos
from pipeline.envs.layout import Layout
from pipeline.envs.origin import Origin, common_origin
from pipeline.envs.source import Options
from pipeline.errors import EnvStateError
from pipeline.forks import ForkAware
from pipeline.interrupts import uninterrupted
from pipeline.keys import DONE, REWARD, STEP_INDEX, Frame
from pipeline.transforms import Compose


class WorkerBatch(Batch, ForkAware):
    """A batch whose envs run in workers, each of which holds a ``SerialEnv`` of its share."""

    def __init__(
        self,
        n: int,
        make_env: MakeEnv | Sequence[MakeEnv],
        workers: int | None,
        timeout: float,
        restart: bool,
        connect: Callable[[], tuple[Transport, int]],
    ) -> None:
        makers = factories(n, make_env)
        if workers is not None:
            limits.check_limit("workers", min(as_count("workers", workers), n), limits.WORKERS)
        if not 0 < timeout < math.inf:
            raise ValueError(
                f"timeout must be a finite number of seconds above 0, but got {timeout}."
            )
        transport, cores = connect()
        try:
            self.pool = Pool(transport, makers, min(n, workers or cores), timeout, restart)
            descriptions = self.pool.start()
            super().__init__((n, *descriptions[0].layout.batch[1:]))
            self.can_reset_rows = all(each.can_reset_rows for each in descriptions)
            if restart and not self.can_reset_rows:
                raise ValueError("restart=True needs envs that can be reset one at a time.")
            self._revisions = itertools.count()
            self._fresh = np.zeros(self.batch, bool)  # Rows that workers have reset already.
            self._raw_root: Frame = {}
            self._statistics = WrapperStatistics()
            self._snapshots: WeakValueDictionary[int, Callable[[], None]] = WeakValueDictionary()
            self._provenance: Provenance = {}
            self._adopt(descriptions)
        except BaseException:
            transport.stop(gently=False)
            raise
        self.watch_for_forks()

    def after_fork_in_child(self) -> None:
        self.pool.failure = self.pool.failure or "Its workers belong to the parent of this process."
        self.simulation.moment = object()
        self.pool.transport.abandon()

    @property
    def is_closed(self) -> bool:
        return self.simulation.is_closed or self.pool.failure is not None

    def edit(self, fn: Callable[[Compose], object]) -> None:
        check_edit(fn)
        data = self.pool.links.dumps(fn)
        self._all_or_none("edit", [data] * len(self.pool.slots))

    def _linked_chains(self) -> list[list[Compose]]:
        """Return copies of the envs' chains, on the linked statistics themselves."""
        self.check_open()
        replies = self.pool.ask_all("inner_chains").values()
        return [row for reply in replies for row in self.pool.links.loads(reply)]

    def inner_chains(self) -> list[list[Compose]]:
        return copy.deepcopy(self._linked_chains())

    def set_inner_chains(self, chains: Chains) -> None:
        each, rest = divmod(len(chains), self.batch[0])  # An env may be a batch itself.
        if rest:
            raise ValueError(f"The batch has {self.batch[0]} envs, but got {len(chains)} rows.")
        shares = (chains[s.rows.start * each : s.rows.stop * each] for s in self.pool.slots)
        self._all_or_none("set_inner_chains", [self.pool.links.dumps(share) for share in shares])

    def snapshot(self) -> Callable[[], None]:
        self.check_open()
        pool, number, holder = self.pool, next(self._revisions), _RemoteState(self)
        pool.ask_all("snapshot", number, list(self._snapshots))
        # A worker that is lost takes its snapshots with it.
        chains, state = (self._linked_chains(), holder.state_dict()) if pool.restart else ([], {})

        @uninterrupted
        def restore() -> None:
            self.check_open()
            if all(pool.ask_all("restore", number).values()):
                self._adopt(pool.note(pool.ask_all("end_edit", True)))
            else:
                self.set_inner_chains(chains)
                holder.load_state_dict(state)

        self._snapshots[number] = restore
        return restore

    @uninterrupted
    def _all_or_none(self, method: str, arguments: Sequence[tuple[bytes, list[str]]]) -> None:
        """Let each worker's batch make an edit, given its pickled argument and the links in it."""
        self.check_open()
        pool = self.pool
        for slot, (_, names) in zip(pool.slots, arguments):
            slot.links = [*slot.links, *names]
        requests = {worker: (method, data) for worker, (data, _) in enumerate(arguments)}
        # A worker that is lost from here on is rebuilt with the old chain, and has to catch up.
        pool.setup["try_edit"] = lambda slot: requests[pool.slots.index(slot)]
        try:
            layout = self._common(list(pool.ask("try_edit", requests, repeat=False).values()))
            blocks.allocate(layout, bytearray)
        except BaseException:
            del pool.setup["try_edit"]
            if not self.is_closed:
                pool.note(pool.ask_all("end_edit", False))
            raise
        try:
            descriptions = pool.note(pool.ask_all("end_edit", True))
        finally:
            del pool.setup["try_edit"]
        self._adopt(descriptions)

    def collect(self, before: Frame, steps: int, policy: bytes) -> tuple[Frame, Frame]:
        """Let each worker collect with its own copy of the policy. Also return the last frame."""
        workers, simulation = len(self.pool.slots), self.simulation
        seeds = torch.randint(2**62, (workers,), generator=simulation.generator).tolist()
        frame, raw_root = blocks.read(before), blocks.read(self._raw_root)
        simulation.moment = object()
        leaves = collect_in_workers(self.pool, steps, policy, seeds, frame, raw_root)
        self._raw_root = raw_root
        if self._remote_layout.marks:
            simulation.clock.go_on_at(leaves[STEP_INDEX][..., -1, :].numpy() + 1)
        return leaves, frame

    def check_open(self) -> None:
        if self.pool.failure is not None:
            raise EnvStateError(f"The env is closed. {self.pool.failure} Build a new one.")
        super().check_open()

    def _common(self, layouts: list[Layout]) -> Layout:
        starts = [slot.rows.start for slot in self.pool.slots]
        inner = [dataclasses.replace(each, batch=each.batch[1:]) for each in layouts]
        return common_layout(inner or [self._remote_layout], starts, self.batch)

    def _adopt(self, descriptions: list[Description]) -> None:
        """Follow the workers' chains after they were built or changed."""
        pool = self.pool
        layout = self._remote_layout = self._common([each.layout for each in descriptions])
        self._blocks = blocks.allocate(layout, pool.transport.memory)
        self._shares = [blocks.rows_of(self._blocks, slot.rows) for slot in pool.slots]
        pool.setup["share"] = lambda slot: (layout, slot.rows)
        pool.ask("share", {worker: (layout, slot.rows) for worker, slot in enumerate(pool.slots)})
        rewritten = {key for each in descriptions for key in each.rewritten}
        self._provenance = {
            **self._provenance,
            **dict.fromkeys(rewritten, (next(self._revisions),)),
        }
        self.note_edit()

    def frame_after_edit(self, frame: Frame) -> Frame:
        self._receive(self.pool.ask_all("current"))
        return blocks.read(self._blocks["current"])

    def _receive(self, replies: Mapping[int, Mapping[str, Frame | None]]) -> None:
        if not self.pool.transport.shares_memory:
            for worker, frames in replies.items():
                for name, frame in frames.items():
                    blocks.write(self._shares[worker][name], frame or {})
        if self.pool.restart and self._remote_layout.raw:
            # A private copy, because a worker may die in the middle of writing its share.
            root = self._blocks["raw_root"]
            whole = len(replies) == len(self._shares)
            self._raw_root = blocks.read(root if whole else self._raw_root or root)
            for worker in replies:
                rows = self.pool.slots[worker].rows
                blocks.write(take(self._raw_root, (rows,)), self._shares[worker]["raw_root"])

    def describe(self) -> Layout:
        return self._remote_layout

    def provenance(self) -> Provenance:
        return self._provenance

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        pool = self.pool
        if pool.transport.shares_memory:
            blocks.write(self._blocks["actions"], actions)
            requests = pool.to_all(None, then_reset)
        else:
            requests = {w: (take(actions, (s.rows,)), then_reset) for w, s in enumerate(pool.slots)}
        for worker in pool.replaced:
            del requests[worker]
        replies = pool.ask("step", requests, repeat=False)
        while pool.replaced:
            self._truncate(pool.replaced.pop(), before, actions)
        self._receive(replies)
        frame = blocks.read(self._blocks["next"])
        if self.reward_log is not None:
            self.reward_log.append(self._own_reward(replies, frame))
        for worker, frames in replies.items():
            if "current" in frames:
                rows = pool.slots[worker].rows
                self._fresh[rows] = self._remote_layout.ended(frame[DONE][rows])[..., 0]
        return frame

    def _own_reward(
        self, replies: Mapping[int, Mapping[str, Frame | None]], frame: Frame
    ) -> np.ndarray:
        """A worker without chains sends none, and neither does one that was lost."""
        reward: np.ndarray = frame[REWARD].copy()
        for worker, frames in replies.items():
            if "own_reward" in frames:
                reward[self.pool.slots[worker].rows] = self._shares[worker]["own_reward"][REWARD]
        return reward

    def _truncate(self, worker: int, before: Frame, actions: Frame) -> None:
        rows, share = (self.pool.slots[worker].rows,), self._shares[worker]
        parts = (take(frame, rows) for frame in (before, self._raw_root, actions))
        frame, raw = last_step(self._remote_layout, *parts)
        blocks.write(share["next"], frame)
        blocks.write(share["raw"], raw)

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        pool = self.pool
        if rows.is_all:
            self._fresh[...] = False
            self._receive(pool.ask_all("reset", None, options))
            pool.replaced.clear()
            pool.setup.pop("seed", None)
            return blocks.read(self._blocks["current"])
        if not all_true(self._fresh[rows.indices]):
            requests = self._by_worker(rows, ~self._fresh, options)
            self._receive(pool.ask("reset", requests))
        self._fresh[...] = False
        return rows.take(self._blocks["current"])

    def _by_worker(
        self, rows: Rows, among: np.ndarray | bool, *more: object
    ) -> dict[int, tuple[object, ...]]:
        mask = rows.flags[..., 0] & among
        shares = {worker: mask[slot.rows] for worker, slot in enumerate(self.pool.slots)}
        return {worker: (share, *more) for worker, share in shares.items() if share.any()}

    def check_rows(self, rows: Rows, is_plain: bool, before: Frame) -> None:
        if not self.can_reset_rows:
            self.pool.ask("check_rows", self._by_worker(rows, True, is_plain))

    def last_info(self) -> Infos:
        replies = self.pool.ask_all("last_info").values()
        return [info for reply in replies for info in pickle.loads(reply)]

    def sum_info(self, names: Sequence[str]) -> Totals:
        return summed(self.pool.ask_all("sum_info", names).values())

    def origin(self) -> Origin:
        self.check_open()
        return common_origin([pickle.loads(each) for each in self.pool.ask_all("origin").values()])

    def last_raw(self) -> Frame:
        return blocks.read(self._blocks["raw"])

    def set_evaluating(self, evaluating: bool) -> None:
        self._switch("set_evaluating", evaluating)

    def log_rewards(self, logging: bool) -> None:
        self.reward_log = [] if logging and self._remote_layout.has_chains else None
        if self._remote_layout.has_chains:
            self._switch("log_rewards", logging)

    def _switch(self, method: str, is_on: bool) -> None:
        """Switch something in all workers, and in those that will replace them."""
        self.pool.setup.pop(method, None)
        if not self.is_closed:
            self.pool.ask_all(method, is_on)
        if is_on:
            self.pool.setup[method] = lambda slot: (True,)

    def wrapper_statistics(self) -> WrapperStatistics:
        """Once the workers are gone, return those that they last gave."""
        if not self.is_closed:
            parts = zip(self.pool.slots, self.pool.ask_all("wrapper_statistics").values())
            rows = [part.row(i) for slot, part in parts for i in range(len(slot.indices))]
            self._statistics = WrapperStatistics.of((), rows)
        return self._statistics

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        shares = ([statistics.row(i) for i in slot.indices] for slot in self.pool.slots)
        requests = {worker: (WrapperStatistics.of((), rows),) for worker, rows in enumerate(shares)}
        self.pool.ask("load_wrapper_statistics", requests)
        self._statistics = statistics

    @uninterrupted
    def seed(self, seed: int) -> None:
        pool, each = self.pool, self.batch[1:].numel()
        pool.setup["seed"] = lambda slot: (seed + slot.rows.start * each,)
        pool.ask("seed", {w: pool.setup["seed"](slot) for w, slot in enumerate(pool.slots)})

    def reach(self, verb: str, name: str, argument: object) -> object:
        result = super().reach(verb, name, argument)
        if verb == "set":
            by_row = {each: one_each(verb, x, self.batch[0]) for each, x in self.attributes.items()}
            self.pool.setup["set_attributes"] = lambda slot: (
                cloudpickle.dumps({each: values[slot.rows] for each, values in by_row.items()}),
            )
        return result

    def reach_simulators(self, verb: str, name: str, argument: object) -> object:
        arguments = one_each(verb, argument, self.batch[0])
        if verb == "set":  # So that a missing attribute is found before any is set.
            self.pool.ask_all("reach", "has", name, pickle.dumps(None))
        requests = {
            worker: (verb, name, cloudpickle.dumps(ByRow(arguments[slot.rows])))
            for worker, slot in enumerate(self.pool.slots)
        }
        replies = self.pool.ask("reach", requests).values()
        return [result for reply in replies for result in pickle.loads(reply)]

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        yield "envs.", _RemoteState(self)

    def copies_episodes(self) -> bool:
        return False

    def close(self) -> None:
        self._blocks, self._shares = {}, []
        self.pool.transport.stop(gently=True)


class _RemoteState:
    """Stands for the chains in the workers when a state dict is saved or loaded."""

    def __init__(self, batch: WorkerBatch) -> None:
        self._batch, self.pool = batch, batch.pool

    def state_dict(self) -> dict[str, torch.Tensor]:
        if not self._batch.describe().has_chains:
            return {}
        self._batch.check_open()
        parts = map(pickle.loads, self.pool.ask_all("state").values())
        return {name.removeprefix("envs."): value for part in parts for name, value in part.items()}

    def check_state(self, state: StateDict) -> None:
        self._batch.check_open()
        self.pool.ask("check_state", self._requests(state))

    @uninterrupted
    def load_state_dict(self, state: StateDict) -> None:
        self._batch._adopt(self.pool.note(self.pool.ask("load_state", self._requests(state))))

    def _requests(self, state: StateDict) -> dict[int, tuple[bytes]]:
        slots = self.pool.slots
        owners = {str(i): worker for worker, slot in enumerate(slots) for i in slot.indices}
        parts: list[dict[str, torch.Tensor]] = [{} for _ in slots]
        for name, value in state.items():
            # An entry that fits no env goes to the first worker, which refuses it.
            parts[owners.get(name.partition(".")[0], 0)][f"envs.{name}"] = value
        return {worker: (pickle.dumps(part),) for worker, part in enumerate(parts)}
