"""Workers as Ray actors. Frames travel in the messages."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any

from pipeline.envs.batches import cluster
from pipeline.envs.batches.pool import CHECK_SECONDS, CLOSE, CLOSE_SECONDS, Lost
from pipeline.envs.batches.worker import Worker
from pipeline.interrupts import allow_interrupts


class _Actor:
    def __init__(self, paths: list[str], home: str | None) -> None:
        sys.path += [entry for entry in paths if entry not in sys.path and os.path.exists(entry)]
        if home is not None:
            os.environ["HOME"] = home
        self._worker = Worker()

    def handle(self, message: bytes) -> tuple[int, bytes]:
        return os.getpid(), self._worker.handle(message)


class Actors:
    shares_memory = False

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._ray, self._is_local = cluster.join()
        # Actors reserve no core by default, so that a second env never waits for the first's.
        self._options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **options}
        # Ray's own spreading may put all actors that reserve nothing on one node.
        self._chooses_nodes = not options
        self._nodes: dict[int, str] = {}
        self._actors: dict[int, Any] = {}
        self._pids: dict[int, int] = {}
        self._stop = weakref.finalize(self, _stop, self._ray, self._actors)

    @property
    def cores(self) -> int:
        return max(int(self._ray.cluster_resources().get("CPU", 1)), 1)

    def start(self, worker: int) -> None:
        options = self._options
        if worker in self._actors:
            self._ray.kill(self._actors.pop(worker))
        if self._chooses_nodes:
            options = options | {"scheduling_strategy": self._place(worker)}
        paths = [os.path.abspath(entry) for entry in sys.path]
        home = os.environ.get("HOME") if self._is_local else None
        self._actors[worker] = self._ray.remote(_Actor).options(**options).remote(paths, home)

    def _place(self, worker: int) -> Any:
        """A successor goes to another node, because Ray takes seconds to notice a lost one."""
        cores = _node_of_each_core(self._ray)
        cores = [node for node in cores if node != self._nodes.get(worker)] or cores
        if not cores:
            return "SPREAD"
        node = self._nodes[worker] = cores[worker % len(cores)]
        # Given a soft affinity, Ray may put an actor that reserves nothing on any node.
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)

    def pid(self, worker: int) -> int:
        return self._pids[worker]

    def memory(self, size: int) -> bytearray:
        return bytearray(size)

    def exchange(
        self, messages: Mapping[int, bytes], timeout: float, patient: bool
    ) -> dict[int, bytes | Lost]:
        ray, deadline = self._ray, time.monotonic() + timeout
        waiting = {self._actors[w].handle.remote(message): w for w, message in messages.items()}
        replies: dict[int, bytes | Lost] = {}
        while waiting:
            ready, _ = ray.wait(list(waiting), timeout=CHECK_SECONDS)
            if not ready and time.monotonic() < deadline:
                allow_interrupts()
                continue
            if not ready:
                late = Lost(f"gave no answer within timeout={timeout} s", timed_out=True)
                return replies | dict.fromkeys(waiting.values(), late)
            worker = waiting.pop(ready[0])
            try:
                self._pids[worker], replies[worker] = ray.get(ready[0])
            except ray.exceptions.RayError as error:
                replies[worker] = Lost(f"died ({' '.join(str(error).split())})")
                if not patient:
                    break
        return replies

    def abandon(self) -> None:
        self._stop.detach()

    def stop(self, gently: bool) -> None:
        if gently and self._stop.alive and self._ray.is_initialized():
            with contextlib.suppress(Exception):
                self.exchange(dict.fromkeys(self._actors, CLOSE), CLOSE_SECONDS, True)
        self._stop()


def _node_of_each_core(ray: Any) -> list[str]:
    """List the cluster's cores with the nodes taking turns."""
    cores = {x["NodeID"]: int(x["Resources"].get("CPU", 0)) for x in ray.nodes() if x["Alive"]}
    turns = sorted((core / count, node) for node, count in cores.items() for core in range(count))
    return [node for _, node in turns]


def _stop(ray: Any, actors: dict[int, Any]) -> None:
    while actors and ray.is_initialized():
        with contextlib.suppress(Exception):  # The cluster that it ran on may be gone.
            ray.kill(actors.popitem()[1])
    cluster.leave()
