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

    A worker is a fresh interpreter, whatever multiprocessing's start method, so a script needs no
    ``__main__`` guard. It takes a few seconds to import torch. Gymnasium ids mean there what they
    mean in this process. Each worker keeps to one thread. It polls for 0.2 ms after a reply, and
    then sleeps and uses no CPU. ``worker_pids`` lists the workers. They need Linux or macOS, and
    have been tested on Linux.

    Frames pass through shared memory, with one message to each worker for a step and its resets.
    A second is needed only when an outer chain ends an episode. Data from workers must be on the
    CPU, so put a ``DeviceCastTransform`` in the outer chain.

    ``rollout(..., break_when_any_done=False, remote_policy=True)`` sends each worker a copy of the
    policy, and brings back whole trajectories. The policy sees only that worker's envs, linked
    statistics merge once at the end, and the chain has to be inside the envs. Workers report their
    steps about once a second, so faults are noticed and handled as in any step. A lost worker
    takes its last unreported steps with it.

    Args:
        make_env: As for ``SerialEnv``. Lambdas and closures work.
        workers: By default as many as there are usable cores; never more than ``n``.
        timeout: The seconds after which a worker that does not answer counts as stuck.
        restart: Replace a dead or stuck worker, with a warning. Otherwise the env closes and raises
            a ``WorkerError``. The new worker takes over the chains, their statistics, those of
            Gymnasium's normalising wrappers, and the values from ``set_attr``. Each lost episode
            ends with a truncated step, which repeats the last observation and has no reward.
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
