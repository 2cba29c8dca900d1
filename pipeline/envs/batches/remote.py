"""The env that ParallelEnv and RayEnv both are."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import cloudpickle
from tensordict import TensorDict

from pipeline.arguments import as_count
from pipeline.envs import stepper
from pipeline.envs.base import EnvBase
from pipeline.envs.batches.batch import BatchCore
from pipeline.envs.batches.worker_batch import WorkerBatch
from pipeline.envs.conversions import as_arrays
from pipeline.envs.policies import Policy
from pipeline.keys import TIME, nest
from pipeline.transforms import Compose


class RemoteBatch(EnvBase):
    """A batch whose envs run in workers."""

    def __init__(self, batch: WorkerBatch) -> None:
        self._batch = batch
        super().__init__(BatchCore(batch))

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker, on the machine that it runs on."""
        pool = self._batch.pool
        return [pool.transport.pid(worker) for worker in range(len(pool.slots))]

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Call ``fn(chain)`` on the chain of every env, in its worker. Episodes go on.

        All envs take the edit, or, if ``fn`` raises or the result does not resolve, none does.
        Statistics that ``fn`` captures are linked, like those of ``make_env``.
        """
        self._batch.edit(fn)

    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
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
        self._core.check_open()
        as_count("max_steps", max_steps)
        if break_when_any_done:
            raise ValueError(
                "With remote_policy=True no worker hears of another's episodes ending. "
                "Pass break_when_any_done=False."
            )
        core, pickled = self._core, cloudpickle.dumps(policy)
        if auto_reset or not core.is_running:
            stepper.reset(core)
        stepper.reset_ended(core)
        before = core.current()
        leaves, frame = self._batch.collect(as_arrays(before.frame), max_steps, pickled)
        core.episode = core.episode_at(frame)
        names = [None] * len(core.batch) + [TIME]
        return nest(leaves, (*core.batch, max_steps), core.layout.device, names)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} owns running workers and cannot be copied. "
            "Build another, and pass state_dict() on."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.batch_size[0]}, workers={len(self._batch.pool.slots)})"
