"""The env that ParallelEnv and RayEnv both are."""

from __future__ import annotations

import dataclasses
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn.probabilistic import interaction_type

from pipeline.arguments import as_count
from pipeline.arrays import Rows, take
from pipeline.envs.backends.simulators import one_each
from pipeline.envs.base import EnvBase, Options
from pipeline.envs.batches import blocks
from pipeline.envs.batches.pool import Pool, Transport
from pipeline.envs.batches.serial import MakeEnv, common_layout, factories
from pipeline.envs.batches.worker import Description
from pipeline.envs.layout import Layout
from pipeline.errors import EnvStateError
from pipeline.keys import DONE, FIRST, NEXT, REWARD, TERMINATED, TIME, TRUNCATED, Frame, join, nest
from pipeline.transforms import Compose


class RemoteBatch(EnvBase):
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
            as_count("workers", workers)
        if not 0 < timeout < math.inf:
            raise ValueError(
                f"timeout must be a finite number of seconds above 0, but got {timeout}."
            )
        transport, cores = connect()
        try:
            self._pool = Pool(transport, makers, min(n, workers or cores), timeout, restart)
            descriptions = self._pool.start()
            super().__init__((n, *descriptions[0].layout.batch[1:]))
            self._rows_reset = all(each.can_reset_rows for each in descriptions)
            if restart and not self._rows_reset:
                raise ValueError("restart=True needs envs that can be reset one at a time.")
            self._revisions = itertools.count()
            self._fresh = np.zeros(self._batch, bool)  # Rows that workers have reset already.
            self._raw_root: Frame = {}
            self._adopt(descriptions)
        except BaseException:
            transport.stop(gently=False)
            raise

    @property
    def worker_pids(self) -> list[int]:
        return [self._pool.transport.pid(worker) for worker in range(len(self._pool.seats))]

    @property
    def can_reset_rows(self) -> bool:
        return self._rows_reset

    @property
    def is_closed(self) -> bool:
        return self._closed or self._pool.failure is not None

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Call ``fn(chain)`` on the chain of every env, in its worker. Episodes go on.

        All envs take the edit, or, if ``fn`` raises or the result does not resolve, none does.
        Statistics that ``fn`` captures are linked, like those of ``make_env``.
        """
        self._check_open()
        if not callable(fn):
            raise TypeError(f"fn must be a function that edits a chain, but got {fn!r}.")
        pool = self._pool
        data, names = pool.links.dumps(fn)
        for seat in pool.seats:
            seat.links = [*seat.links, *names]
        # A worker that is lost from here on is rebuilt with the old chain, and has to catch up.
        pool.setup["try_edit"] = lambda seat: (data,)
        try:
            layout = self._common(
                list(pool.ask("try_edit", self._to_all(data), repeat=False).values())
            )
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

    def rollout(
        self,
        max_steps: int,
        policy: Callable[[TensorDictBase], Any] | None = None,
        *,
        break_when_any_done: bool = True,
        auto_reset: bool = True,
        remote_policy: bool = False,
    ) -> TensorDict:
        """As for any env, with one more argument.

        Args:
            remote_policy: Send a copy of the policy to each worker, which collects its envs'
                whole trajectories with no message at each step. The policy then sees that
                worker's share of the batch, and linked statistics are merged once, at the end.
                It needs ``break_when_any_done=False``.
        """
        if not remote_policy:
            return super().rollout(
                max_steps, policy, break_when_any_done=break_when_any_done, auto_reset=auto_reset
            )
        self._check_open()
        as_count("max_steps", max_steps)
        if break_when_any_done:
            raise ValueError(
                "With remote_policy=True no worker hears of another's episodes ending. "
                "Pass break_when_any_done=False."
            )
        pool, data = self._pool, cloudpickle.dumps(policy)
        restart = auto_reset or self._time != self._shared.clock
        seeds = torch.randint(2**62, (len(pool.seats),), generator=self._shared.generator).tolist()
        requests = {
            worker: (max_steps, data, restart or worker in pool.replaced, seed, interaction_type())
            for worker, seed in enumerate(seeds)
        }
        self._sync(keep_going=False)
        self._shared.clock += 1
        parts = list(pool.ask("rollout", requests, pool.timeout * max_steps).values())
        self._frame = self._current()
        self._time = self._shared.clock
        pool.replaced.clear()
        pool.setup.pop("seed", None)
        leaves = {
            k: torch.from_numpy(np.concatenate([p.pop(k) for p in parts])) for k in list(parts[0])
        }
        names = [None] * len(self._batch) + [TIME]
        return nest(leaves, (*self._batch, max_steps), self._layout.device, names)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} owns running workers and cannot be copied. "
            "Build another, and pass state_dict() on."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._batch[0]}, workers={len(self._pool.seats)})"

    def _check_open(self) -> None:
        if self._pool.failure is not None:
            raise EnvStateError(f"The env is closed. {self._pool.failure} Build a new one.")
        super()._check_open()

    def _to_all(self, *arguments: Any) -> dict[int, tuple[Any, ...]]:
        return dict.fromkeys(range(len(self._pool.seats)), arguments)

    def _common(self, layouts: list[Layout]) -> Layout:
        starts = [seat.rows.start for seat in self._pool.seats]
        inner = [dataclasses.replace(each, batch=each.batch[1:]) for each in layouts]
        return common_layout(inner or [self._remote_layout], starts, self._batch)

    def _adopt(self, descriptions: list[Description]) -> None:
        """Follow the workers' chains after they were built or changed."""
        pool = self._pool
        layout = self._remote_layout = self._common([each.layout for each in descriptions])
        self._blocks = blocks.allocate(layout, pool.transport.memory)
        self._shares = [blocks.rows_of(self._blocks, seat.rows) for seat in pool.seats]
        pool.setup["share"] = lambda seat: (layout, seat.rows)
        pool.ask("share", {worker: (layout, seat.rows) for worker, seat in enumerate(pool.seats)})
        self._has_chains = any(each.has_chains for each in descriptions)
        rewritten = {key for each in descriptions for key in each.rewritten}
        self._writers = {**self._writers, **dict.fromkeys(rewritten, (next(self._revisions),))}
        self._edited_frame = self._current() if self._time == self._shared.clock else {}
        self._changed()

    def _current(self) -> Frame:
        self._receive(self._pool.ask_all("current"))
        return blocks.read(self._blocks["current"])

    def _receive(self, replies: Mapping[int, Mapping[str, Frame | None]]) -> None:
        if not self._pool.transport.shares_memory:
            for worker, frames in replies.items():
                for name, frame in frames.items():
                    blocks.write(self._shares[worker][name], frame or {})
        if self._pool.restart and self._remote_layout.raw:
            # A private copy, because a worker may die in the middle of writing its share.
            root = self._blocks["raw_root"]
            whole = len(replies) == len(self._shares)
            self._raw_root = blocks.read(root if whole else self._raw_root or root)
            for worker in replies:
                rows = self._pool.seats[worker].rows
                blocks.write(take(self._raw_root, (rows,)), self._shares[worker]["raw_root"])

    def _describe(self) -> Layout:
        return self._remote_layout

    def _prepare(self, keep_going: bool) -> Frame:
        return self._edited_frame

    def _step(self, actions: Frame) -> Frame:
        pool, reset_follows = self._pool, self._shared.reset_follows
        self._shared.clock += 1
        if pool.transport.shares_memory:
            blocks.write(self._blocks["actions"], actions)
            requests = self._to_all(None, reset_follows)
        else:
            requests = {
                w: (take(actions, (s.rows,)), reset_follows) for w, s in enumerate(pool.seats)
            }
        for worker in pool.replaced:
            del requests[worker]
        replies = pool.ask("step", requests, repeat=False)
        while pool.replaced:
            self._truncate(pool.replaced.pop(), actions)
        self._receive(replies)
        frame = blocks.read(self._blocks["next"])
        for worker, frames in replies.items():
            if "current" in frames:
                rows = pool.seats[worker].rows
                self._fresh[rows] = frame[DONE][rows, ..., 0]
        return frame

    def _truncate(self, worker: int, actions: Frame) -> None:
        """Make up a lost worker's last step: the same observations, no reward, truncated."""
        rows, share = (self._pool.seats[worker].rows,), self._shares[worker]
        end: Frame = {REWARD: 0, DONE: True, TERMINATED: False, TRUNCATED: True}
        taken = take(actions, rows)
        blocks.write(share["next"], {**take(self._frame, rows), **taken, **end, FIRST: False})
        if share["raw"]:
            root = take(self._raw_root, rows)
            following = {join(NEXT, key): value for key, value in (root | end).items()}
            blocks.write(share["raw"], dict.fromkeys(share["raw"], 0) | root | taken | following)

    def _reset(self, rows: Rows | None, options: Options) -> Frame:
        pool = self._pool
        self._shared.clock += 1
        if rows is None:
            self._fresh[...] = False
            self._receive(pool.ask_all("reset", None, options))
            pool.replaced.clear()
            pool.setup.pop("seed", None)
            return blocks.read(self._blocks["current"])
        if 0 in self._fresh[rows].tobytes():
            requests = self._by_worker(rows, ~self._fresh, options)
            self._receive(pool.ask("reset", requests))
        self._fresh[...] = False
        return take(self._blocks["current"], rows)

    def _by_worker(self, rows: Rows, among: Any, *more: Any) -> dict[int, tuple[Any, ...]]:
        mask = np.zeros(self._batch, bool)
        mask[rows] = True
        mask &= among
        shares = {worker: mask[seat.rows] for worker, seat in enumerate(self._pool.seats)}
        return {worker: (share, *more) for worker, share in shares.items() if share.any()}

    def _check_rows(self, rows: Rows, plain: bool) -> None:
        if not self._rows_reset:
            self._pool.ask("check_rows", self._by_worker(rows, True, plain))

    def _raw(self) -> Frame:
        return blocks.read(self._blocks["raw"])

    def _bar_to_evaluation(self) -> str | None:
        self._check_open()
        return next(filter(None, self._pool.ask_all("bar_to_evaluation").values()), None)

    def _seed(self, seed: int) -> None:
        pool, each = self._pool, self._batch[1:].numel()
        pool.setup["seed"] = lambda seat: (seed + seat.rows.start * each,)
        pool.ask("seed", {w: pool.setup["seed"](seat) for w, seat in enumerate(pool.seats)})

    def _reach(self, verb: str, name: str, argument: Any) -> Any:
        arguments = one_each(verb, argument, self._batch[0])
        if verb == "set":  # So that a missing attribute is found before any is set.
            self._pool.ask_all("reach", "has", name, pickle.dumps(None))
        requests = {
            worker: (
                verb,
                name,
                cloudpickle.dumps(list(arguments[seat.rows]) if verb == "set" else argument),
            )
            for worker, seat in enumerate(self._pool.seats)
        }
        return [
            x for reply in self._pool.ask("reach", requests).values() for x in pickle.loads(reply)
        ]

    def _state_holders(self) -> Iterator[tuple[str, Any]]:
        yield "envs.", _RemoteState(self)

    def _copies_episodes(self) -> bool:
        return False

    def _close(self) -> None:
        self._blocks, self._shares = {}, []
        self._pool.transport.stop(gently=True)


class _RemoteState:
    """Stands for the chains in the workers when a state dict is saved or loaded."""

    def __init__(self, env: RemoteBatch) -> None:
        self._env, self._pool = env, env._pool

    def state_dict(self) -> dict[str, torch.Tensor]:
        if not self._env._has_chains:
            return {}
        self._env._check_open()
        parts = map(pickle.loads, self._pool.ask_all("state").values())
        return {name.removeprefix("envs."): value for part in parts for name, value in part.items()}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        self._env._check_open()
        self._pool.ask("check_state", self._requests(state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._env._adopt(self._pool.note(self._pool.ask("load_state", self._requests(state))))

    def _requests(self, state: Mapping[str, Any]) -> dict[int, tuple[bytes]]:
        seats = self._pool.seats
        owners = {
            str(i): w
            for w, seat in enumerate(seats)
            for i in range(seat.rows.start, seat.rows.stop)
        }
        parts: list[dict[str, Any]] = [{} for _ in seats]
        for name, value in state.items():
            # An entry that fits no env goes to the first worker, which refuses it.
            parts[owners.get(name.partition(".")[0], 0)][f"envs.{name}"] = value
        return {worker: (pickle.dumps(part),) for worker, part in enumerate(parts)}
