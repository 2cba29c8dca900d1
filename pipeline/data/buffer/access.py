"""Who may use a buffer when: its threads in turn, and its forked children only for true data."""

from __future__ import annotations

import mmap
import threading
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from pipeline.forks import ForkAware

__all__: list[str] = []


class Access(ForkAware):
    """A buffer's lock, and what it has to know in a copy of its process.

    A forked child gets its own copy of all that is in RAM, but shares the files of a buffer that
    is ``mapped``. So it may not write those, and may read them only until the parent does.
    """

    def __init__(self, mapped: bool) -> None:
        self.lock = threading.RLock()
        self._is_child = False
        self._writes, self._forks = 0, 0
        self._parents_writes = np.frombuffer(mmap.mmap(-1, 8), np.int64) if mapped else None
        self._fork_numbers: list[int] = []  # Of the forks since the last draw, each in its parent.
        self._worker_seed: int | None = None
        self.watch_for_forks()

    def note_write(self) -> None:
        if self._parents_writes is None:
            return
        if self._is_child:
            raise RuntimeError(
                "A forked process cannot write to a buffer with a scratch_dir, whose files are its "
                "parent's too. Give it a buffer of its own, or save and load one."
            )
        self._writes += 1
        self._parents_writes[0] = self._writes

    def check_read(self) -> None:
        """Raise if what has just been read may be a mixture of two processes' data."""
        if self._parents_writes is not None and self._parents_writes[0] != self._writes:
            raise RuntimeError(
                "This buffer has a scratch_dir, and its parent process has written to it since the "
                "fork. Start the workers again after writing, or sample in a thread."
            )

    def own_generator(self, generator: np.random.Generator) -> np.random.Generator:
        """Return ``generator``, or in a new copy of its process one that no other copy has."""
        worker, entropy = get_worker_info(), self._fork_numbers
        if worker is not None and worker.seed != self._worker_seed:
            self._worker_seed, entropy = worker.seed, [*entropy, worker.seed]
        if not entropy:
            return generator
        self._fork_numbers = []
        return np.random.default_rng([int(generator.integers(2**63)), *entropy])

    def before_fork(self) -> None:
        self.lock.acquire()
        self._forks += 1

    def after_fork_in_parent(self) -> None:
        self.lock.release()

    def after_fork_in_child(self) -> None:
        self.lock, self._is_child = threading.RLock(), True
        self._fork_numbers = [*self._fork_numbers, self._forks]

    def __reduce__(self) -> Any:
        return Access, (False,)  # A pickled copy holds its arrays in RAM.
