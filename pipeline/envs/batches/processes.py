"""Workers as local processes, with pipes for messages and shared memory for frames.

A worker is a fresh interpreter, so it inherits no threads or locks and does not run the user's
script again. The shared memory has no name, so the system frees it with the last process.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from typing import Any

from pipeline.envs.batches.pool import CHECK_SECONDS, CLOSE, CLOSE_SECONDS, Lost
from pipeline.envs.batches.worker import Worker
from pipeline.interrupts import allow_interrupts, uninterrupted

# Importing torch is quicker without the garbage collector, which would find little to free.
_BOOT = """
import gc, json, sys
sys.path[:] = json.loads(sys.argv[1])
gc.disable()
from pipeline.envs.batches.processes import serve
gc.freeze()
gc.enable()
serve(*map(int, sys.argv[2:]))
"""
_THREAD_LIMITS = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
_THREAD_LIMITS["OPENCV_FOR_THREADS_NUM"] = "1"
_AWAKE_SECONDS = 200e-6


class _Channel:
    """Messages over two pipes, each led by its length."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self.outgoing = incoming, outgoing
        self._received = bytearray()

    def send(self, message: bytes, deadline: float) -> None:
        data: Any = len(message).to_bytes(8, "little") + message
        while True:
            try:
                sent = os.write(self.outgoing, data)
            except BlockingIOError:
                sent = 0
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            poller = select.poll()
            poller.register(self.outgoing, select.POLLOUT)
            if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise TimeoutError

    def receive(self) -> bytes | None:
        """Read once, and return a message if that completes it. Only one is ever in flight."""
        chunk = os.read(self.incoming, 1 << 16)
        if not chunk:
            raise EOFError
        if not self._received and len(chunk) == 8 + int.from_bytes(chunk[:8], "little"):
            return chunk[8:]
        self._received += chunk
        if len(self._received) < 8 + int.from_bytes(self._received[:8], "little"):
            return None
        message, self._received = bytes(self._received[8:]), bytearray()
        return message


class _Child:
    def __init__(self, memory: int) -> None:
        (requests, send), (receive, replies), (lifeline, self.lifeline) = (
            os.pipe() for _ in range(3)
        )
        os.set_blocking(send, False)
        self.channel, self.busy = _Channel(receive, send), False
        inherited = (requests, replies, lifeline, memory)
        paths = json.dumps([os.path.abspath(entry) for entry in sys.path])
        try:
            # In a session of its own, it leaves Ctrl-C to the parent.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, paths, *map(str, inherited)],
                stdin=subprocess.DEVNULL,
                env=os.environ | _THREAD_LIMITS,
                pass_fds=inherited,
                start_new_session=True,
            )
        finally:
            for descriptor in inherited[:3]:
                os.close(descriptor)

    def death(self) -> Lost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        code, pid = self.process.returncode, self.process.pid
        if code is not None and code < 0:
            return Lost(f"(pid {pid}) died, killed by signal {-code} ({signal.strsignal(-code)})")
        return Lost(f"(pid {pid}) died with exit code {code}")

    def kill(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(CLOSE_SECONDS)
        self.close_pipes()

    def close_pipes(self) -> None:
        for descriptor in self.channel.incoming, self.channel.outgoing, self.lifeline:
            os.close(descriptor)


class Processes:
    shares_memory = True

    def __init__(self) -> None:
        if os.name != "posix":
            raise NotImplementedError("ParallelEnv needs Linux or macOS. Use SerialEnv or RayEnv.")
        self._memory = _nameless_file()
        self._children: dict[int, _Child] = {}
        self._pids: dict[int, int] = {}
        self._stop = weakref.finalize(self, _stop, self._children, self._memory)

    @uninterrupted
    def start(self, worker: int) -> None:
        self._discard(worker)
        child = self._children[worker] = _Child(self._memory)
        self._pids[worker] = child.process.pid

    def _discard(self, worker: int) -> None:
        if worker in self._children:
            self._children.pop(worker).kill()

    def pid(self, worker: int) -> int:
        return self._pids[worker]

    def memory(self, size: int) -> mmap.mmap:
        if os.fstat(self._memory).st_size < size:
            os.ftruncate(self._memory, size)
        return mmap.mmap(self._memory, size)

    def exchange(
        self, messages: Mapping[int, bytes], timeout: float, patient: bool
    ) -> dict[int, bytes | Lost]:
        replies: dict[int, bytes | Lost] = {}
        # After Ctrl-C, some workers still owe a reply that nobody wants.
        owing = [worker for worker in messages if self._children[worker].busy]
        if owing:
            late = self._wait(owing, timeout, patient)
            replies = {worker: reply for worker, reply in late.items() if isinstance(reply, Lost)}
            if replies and not patient:
                return replies
        waiting, deadline = [], time.monotonic() + timeout
        for worker, message in messages.items():
            child = self._children[worker]
            if worker not in replies:
                try:
                    child.busy = True
                    child.channel.send(message, deadline)
                    waiting.append(worker)
                except TimeoutError:
                    replies[worker] = _timed_out(child, timeout)
                except OSError:
                    replies[worker] = child.death()
        if replies and not patient:
            return replies
        return replies | self._wait(waiting, timeout, patient)

    def _wait(self, workers: list[int], timeout: float, patient: bool) -> dict[int, bytes | Lost]:
        replies: dict[int, bytes | Lost] = {}
        waiting = {self._children[worker].channel.incoming: worker for worker in workers}
        poller, deadline = select.poll(), time.monotonic() + timeout
        for pipe in waiting:
            poller.register(pipe, select.POLLIN)
        while waiting:
            events = _poll(poller, min(timeout, CHECK_SECONDS) * 1000)
            if not events:
                allow_interrupts()
            # A dead worker's pipe stays open if its own children hold it, so look at each.
            for pipe in [pipe for pipe, _ in events] or list(waiting):
                child = self._children[waiting[pipe]]
                reply = _read(child) if events else _check(child, timeout, deadline)
                if reply is not None:
                    replies[waiting.pop(pipe)] = reply
                    poller.unregister(pipe)
                    if not patient and type(reply) is Lost:
                        return replies
        return replies

    def abandon(self) -> None:
        # An open lifeline would keep the workers alive after their parent has been killed.
        if self._stop.detach():
            os.close(self._memory)
        while self._children:
            self._children.popitem()[1].close_pipes()

    @uninterrupted
    def stop(self, gently: bool) -> None:
        if not gently:
            for worker in list(self._children):
                self._discard(worker)
        self._stop()


def _poll(poller: Any, milliseconds: float | None) -> list[tuple[int, int]]:
    """Wait for a pipe. Waking a core costs more than a light step, so stay awake at first."""
    end = time.perf_counter() + _AWAKE_SECONDS
    while not (events := poller.poll(0)):
        if time.perf_counter() > end:
            return poller.poll(milliseconds)
        os.sched_yield()
    return events


def _read(child: _Child) -> bytes | Lost | None:
    try:
        message = child.channel.receive()
    except (EOFError, OSError):
        return child.death()
    child.busy = message is None
    return message


def _check(child: _Child, timeout: float, deadline: float) -> Lost | None:
    if child.process.poll() is not None:
        return child.death()
    return _timed_out(child, timeout) if time.monotonic() >= deadline else None


def _timed_out(child: _Child, timeout: float) -> Lost:
    return Lost(f"(pid {child.process.pid}) gave no answer within timeout={timeout} s", True)


def _stop(children: dict[int, _Child], memory: int) -> None:
    """Let idle workers close their envs, then end whatever is left."""
    deadline = time.monotonic() + CLOSE_SECONDS
    idle = [child for child in children.values() if not child.busy]
    try:
        for child in idle:
            with contextlib.suppress(OSError):
                child.channel.send(CLOSE, deadline)
        for child in idle:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(deadline - time.monotonic(), 0))
    finally:
        while children:
            children.popitem()[1].kill()
        os.close(memory)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("pipeline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def serve(requests: int, replies: int, lifeline: int, memory: int) -> None:
    """The main function of a worker process."""
    import fcntl

    for descriptor in requests, replies, lifeline, memory:
        os.set_inheritable(descriptor, False)
    # When the parent dies its end of the lifeline closes, and the system sends SIGIO. On Linux
    # that ends the worker even inside a stuck simulator, with no thread to watch for it.
    signal.signal(
        signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else lambda *_: os._exit(1)
    )
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):  # It died while this process was starting.
        return
    channel, worker = _Channel(requests, replies), Worker(lambda size: mmap.mmap(memory, size))
    poller.unregister(lifeline)
    poller.register(requests, select.POLLIN)
    message = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while message != CLOSE:
            _poll(poller, None)
            message = channel.receive()
            if message is not None:
                channel.send(worker.handle(message), time.monotonic() + CLOSE_SECONDS)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Unloading torch would take most of a second.
