"""Asking workers, and dealing with those that raise, die or hang."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.envs.backends.normalisers import WrapperStatistics
from pipeline.envs.batches.links import ParentLinks
from pipeline.envs.batches.registry import dump_registry
from pipeline.envs.batches.serial import MakeEnv
from pipeline.envs.batches.worker import Description, Failure
from pipeline.errors import WorkerError
from pipeline.interrupts import uninterrupted
from pipeline.seeds import seed_for_workers

# Starting a worker imports torch, which a short timeout for steps must not cut off.
_START_SECONDS = 300.0
CHECK_SECONDS = 0.1  # How often a waiting parent looks for Ctrl-C, and for a worker that has died.
CLOSE, CLOSE_SECONDS = pickle.dumps(("close", (), None)), 5.0


@dataclass
class Lost:
    """In place of the reply of a worker that died or hung."""

    reason: str
    timed_out: bool = False


class Transport(Protocol):
    """Carries messages to numbered workers."""

    shares_memory: bool

    def start(self, worker: int) -> None:
        """Start a worker, in place of any that had this number."""

    def exchange(
        self, messages: Mapping[int, bytes], timeout: float, patient: bool
    ) -> dict[int, bytes | Lost]:
        """Send one message to each, and return the replies; unless ``patient``, up to a loss.

        It allows interrupts only while it waits. The replies are then dropped.
        """

    def memory(self, size: int) -> Any:
        """Return the parent's buffer for the blocks."""

    def pid(self, worker: int) -> int: ...

    def stop(self, gently: bool) -> None: ...

    def abandon(self) -> None:
        """In a forked child, let go of the parent's workers without disturbing them."""


@dataclass
class WorkerSlot:
    """A worker's share of the batch, and what its successor would need."""

    rows: slice
    makers: bytes
    captured: list[str]
    links: list[str] = field(default_factory=list)
    chains: bytes | None = None
    statistics: WrapperStatistics | None = None

    @property
    def indices(self) -> range:
        return range(self.rows.start, self.rows.stop)

    def __str__(self) -> str:
        first, last = self.rows.start, self.rows.stop - 1
        return f"env {first}" if first == last else f"envs {first} to {last}"


class Pool:
    """Workers that keep their statistics in step with the parent's at every request."""

    def __init__(
        self,
        transport: Transport,
        makers: Sequence[MakeEnv],
        workers: int,
        timeout: float,
        restart: bool,
    ) -> None:
        self.transport, self.timeout, self.restart = transport, timeout, restart
        self.links = ParentLinks()
        self.slots: list[WorkerSlot] = []
        self.failure: str | None = None
        self.replaced: set[int] = set()  # Rebuilt workers whose episodes have yet to be ended.
        # The requests that a successor gets, by method.
        self.setup: dict[str, Callable[[WorkerSlot], tuple[Any, ...]]] = {}
        edges = [math.ceil(worker * len(makers) / workers) for worker in range(workers + 1)]
        for start, stop in itertools.pairwise(edges):
            rows = slice(start, stop)
            self.slots.append(WorkerSlot(rows, *self.links.dumps(list(makers[rows]))))
        self._registry, self._seed = dump_registry(), seed_for_workers()

    def start(self) -> list[Description]:
        for worker in range(len(self.slots)):
            self.transport.start(worker)
        return self._build(range(len(self.slots)))

    def _build(self, workers: Sequence[int]) -> list[Description]:
        requests = {}
        for worker in workers:
            slot = self.slots[worker]
            slot.links = [*slot.captured, *slot.links]
            requests[worker] = (
                slot.makers,
                slot.rows.start,
                self._registry,
                self.restart,
                slot.chains,
                self._seed,
            )
        replies = self.ask("build", requests, max(self.timeout, _START_SECONDS), recover=False)
        return self.note(replies)

    def note(self, descriptions: Mapping[int, Description]) -> list[Description]:
        for worker, description in descriptions.items():
            slot = self.slots[worker]
            slot.links, slot.chains = description.links, description.chains
        self.links.keep({name for slot in self.slots for name in (*slot.captured, *slot.links)})
        return list(descriptions.values())

    def to_all(self, *arguments: object) -> dict[int, tuple[object, ...]]:
        """Return requests for ``ask`` that give every worker the same arguments."""
        return dict.fromkeys(range(len(self.slots)), arguments)

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self.ask(method, self.to_all(*arguments))

    @uninterrupted
    def ask(
        self,
        method: str,
        requests: Mapping[int, tuple[Any, ...]],
        timeout: float | None = None,
        *,
        recover: bool = True,
        repeat: bool = True,
    ) -> dict[int, Any]:
        """Return each worker's result, in order.

        With ``restart``, a lost worker is rebuilt and, if ``repeat``, asked once more. Otherwise
        its result is left out.
        """
        messages = {}
        for worker, arguments in requests.items():
            links = self.slots[worker].links
            messages[worker] = pickle.dumps(
                (method, arguments, links and self.links.totals(links)), -1
            )
        recover = recover and self.restart
        replies = self.transport.exchange(messages, timeout or self.timeout, recover)
        results: dict[int, Any] = {}
        trouble: dict[int, Any] = {}
        for worker in requests:
            reply = replies.get(worker)
            if type(reply) is bytes:
                result, learned, self.slots[worker].statistics = pickle.loads(reply)
                if learned:
                    self.links.absorb(learned)
                (trouble if type(result) is Failure else results)[worker] = result
            elif reply is not None:
                trouble[worker] = reply
        if not trouble:
            return results
        lost = {worker: why for worker, why in trouble.items() if isinstance(why, Lost)}
        for worker, why in lost.items():
            if recover:
                self._rebuild(worker, why)
            else:
                self._give_up(worker, why)
        for worker, why in trouble.items():
            if isinstance(why, Failure):
                raise _error_for(why, self.slots[worker])
        if repeat:
            results |= self.ask(method, {w: requests[w] for w in lost}, timeout, recover=False)
        return dict(sorted(results.items()))

    def _rebuild(self, worker: int, why: Lost) -> None:
        slot = self.slots[worker]
        statistics = slot.statistics
        try:
            self.transport.start(worker)
            self._build([worker])
            if statistics is not None:
                self.ask("load_wrapper_statistics", {worker: (statistics,)}, recover=False)
            for method, arguments in self.setup.items():
                self.ask(method, {worker: arguments(slot)}, _START_SECONDS, recover=False)
        except BaseException:
            self.failure = self.failure or f"The worker of {slot} could not be restarted."
            self.transport.stop(gently=False)
            raise
        self.replaced.add(worker)
        warnings.warn(
            f"The worker of {slot} {why.reason} and was restarted. Its episodes end as truncated.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _give_up(self, worker: int, why: Lost) -> None:
        self.failure = f"The worker of {self.slots[worker]} {why.reason}."
        self.transport.stop(gently=False)
        advice = "" if self.restart else " With restart=True it would have been rebuilt."
        message = f"{self.failure} The env is now closed.{advice}"
        raise _worker_error(message, TimeoutError if why.timed_out else RuntimeError)


def _error_for(failure: Failure, slot: WorkerSlot) -> WorkerError:
    where = f"env {failure.env_index}" if failure.env_index is not None else f"the worker of {slot}"
    message = f"In {where}: {failure.summary}\n\nThe worker's traceback:\n{failure.traceback}"
    for kind in failure.kinds:
        with contextlib.suppress(Exception):
            return _worker_error(message, pickle.loads(kind))
    return WorkerError(message)


def _worker_error(message: str, kind: type) -> WorkerError:
    bases = (WorkerError,) if issubclass(WorkerError, kind) else (WorkerError, kind)
    cls: Any = type("WorkerError", bases, {"__module__": WorkerError.__module__})
    # Its own __init__ may need arguments that only the worker has.
    error: WorkerError = kind.__new__(cls)  # type: ignore[call-overload]
    error.args = (message,)
    return error
