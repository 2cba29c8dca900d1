"""The env that ParallelEnv and RayEnv both are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tensordict import TensorDict, TensorDictBase

from pipeline.arguments import as_count
from pipeline.envs.base import EnvBase
from pipeline.envs.batches.remote_core import RemoteCore
from pipeline.transforms import Compose


class RemoteBatch(EnvBase):
    """A batch whose envs run in workers."""

    _core: RemoteCore

    def __init__(self, core: RemoteCore) -> None:
        super().__init__(core.batch, core)

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker, on the machine that it runs on."""
        pool = self._core.pool
        return [pool.transport.pid(worker) for worker in range(len(pool.slots))]

    def edit_transforms(self, fn: Callable[[Compose], object]) -> None:
        """Call ``fn(chain)`` on the chain of every env, in its worker. Episodes go on.

        All envs take the edit, or, if ``fn`` raises or the result does not resolve, none does.
        Statistics that ``fn`` captures are linked, like those of ``make_env``.
        """
        self._core.edit(fn)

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
        self._core.check_open()
        as_count("max_steps", max_steps)
        if break_when_any_done:
            raise ValueError(
                "With remote_policy=True no worker hears of another's episodes ending. "
                "Pass break_when_any_done=False."
            )
        return self._core.rollout(max_steps, policy, auto_reset)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} owns running workers and cannot be copied. "
            "Build another, and pass state_dict() on."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.batch_size[0]}, workers={len(self._core.pool.slots)})"
