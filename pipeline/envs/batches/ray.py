"""A batch of envs on the actors of a Ray cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipeline.envs.batches.actors import Actors
from pipeline.envs.batches.pool import Transport
from pipeline.envs.batches.remote import RemoteBatch
from pipeline.envs.batches.serial import MakeEnv
from pipeline.envs.batches.worker_batch import WorkerBatch


class RayEnv(RemoteBatch):
    """``ParallelEnv`` on Ray actors, for more than one machine. It needs the ``ray`` extra.

    It uses the Ray that this process is connected to, else the one at ``RAY_ADDRESS``, else one
    from ``ray start`` on this machine. Failing those it starts one on loopback, with the dashboard
    and usage statistics off. That one writes nothing to your home folder, and stops with the last
    ``RayEnv``. Every step is a round trip, which ``remote_policy=True`` avoids.

    Every node needs this library and the envs' packages. With ``restart=True``, the envs of a lost
    node start again on another one. This has been tested with two nodes on one machine.

    Args:
        workers: By default as many as the cluster has cores; never more than ``n``.
        actor_options: For Ray's ``options()``. Actors reserve no cores unless you pass
            ``{"num_cpus": 1}``. Without any options, they are spread over the nodes in proportion
            to their cores.

    The other arguments are those of ``ParallelEnv``.
    """

    def __init__(
        self,
        n: int,
        make_env: MakeEnv | Sequence[MakeEnv],
        workers: int | None = None,
        *,
        timeout: float = 60.0,
        restart: bool = False,
        actor_options: Mapping[str, object] | None = None,
    ) -> None:
        def connect() -> tuple[Transport, int]:
            actors = Actors(actor_options or {})
            return actors, actors.cores

        super().__init__(WorkerBatch(n, make_env, workers, timeout, restart, connect))
