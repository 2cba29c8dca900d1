"""A batch of envs that step at the same time, in worker processes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pipeline.envs.batches.pool import Transport
from pipeline.envs.batches.processes import Processes
from pipeline.envs.batches.remote import RemoteBatch
from pipeline.envs.batches.serial import MakeEnv
from pipeline.envs.batches.worker_batch import WorkerBatch


class ParallelEnv(RemoteBatch):
    """``n`` envs in worker processes, with the interface and the data of a ``SerialEnv``.

    Statistics that ``make_env`` captures stay linked to the originals in this process, which
    hold the moments of all workers' observations.

    Args:
        make_env: As for ``SerialEnv``. Lambdas and closures work.
        workers: By default as many as there are usable cores; never more than ``n``.
        timeout: The seconds after which a worker that does not answer counts as stuck.
        restart: Rebuild a dead or stuck worker, with a warning, and end its episodes as
            truncated. Otherwise the env closes and raises a ``WorkerError``.
    """

    def __init__(
        self,
        n: int,
        make_env: MakeEnv | Sequence[MakeEnv],
        workers: int | None = None,
        *,
        timeout: float = 60.0,
        restart: bool = False,
    ) -> None:
        super().__init__(WorkerBatch(n, make_env, workers, timeout, restart, _connect))


def _connect() -> tuple[Transport, int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Processes(), cores or 1
