"""A run's folder, which one trainer at a time may write."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import filelock

from pipeline.interrupts import uninterrupted
from pipeline.train.runs import checkpoints, metrics
from pipeline.train.runs.checkpoints import Checkpoint, saved_digest

_LOCK_NAME = ".lock"
_BEST = "best"
_LOCK_SECONDS = 0.2  # Whoever asks whether a run is locked holds the lock for a moment.


class RunFolder:
    """Saves checkpoints, but never over one that another trainer has written.

    Args:
        digest: That of the checkpoint which the trainer goes on from, or ``None`` for a new run.
    """

    def __init__(self, path: Path, digest: str | None) -> None:
        self.path, self._digest = path, digest
        self._lock: filelock.BaseFileLock | None = None
        self._best_until: int | None = None
        if digest is None:
            self._check_unchanged()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system frees the lock of a process that is killed."""
        if self._lock is not None:
            yield
            return
        lock = filelock.FileLock(self.path / _LOCK_NAME, timeout=_LOCK_SECONDS)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"Another trainer is running in {self.path}. Stop it first, or copy the folder."
            ) from None
        except OSError as error:
            raise type(error)(f"Cannot write {self.path}: {error.strerror}.") from error
        try:
            self._lock = lock
            self._check_unchanged()
            yield
        finally:
            self._lock = None
            lock.release()

    @uninterrupted
    def save(self, checkpoint: Checkpoint) -> None:
        with self.locked():
            self._set_outdated_best_aside()
            self._digest = checkpoint.save(self.path)

    @uninterrupted
    def save_as_best(self, checkpoint: Checkpoint) -> None:
        with self.locked():
            if self._best_until is not None:  # So that the two never differ by that edit.
                self.save(checkpoint)
            checkpoint.save(self.path / _BEST)

    def outdate_best(self, step: int) -> None:
        """Have the next save, which is the first to hold this step's edit, rename ``best``."""
        self._best_until = self._best_until or step

    def _set_outdated_best_aside(self) -> None:
        if self._best_until is not None and (self.path / _BEST).exists():
            (self.path / _BEST).rename(self._free_place(f"{_BEST}-before-{self._best_until}"))
        self._best_until = None

    @uninterrupted
    def keep_before_edit(self, checkpoint: Checkpoint) -> None:
        """Write a run of its own, with the metrics so far."""
        place = self._free_place(f"before-{checkpoint.run['step']}")
        checkpoint.save(place)
        metrics.copy_metrics(self.path, place, checkpoint.run["step"])

    def _free_place(self, name: str) -> Path:
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        return next(self.path / each for each in names if not (self.path / each).exists())

    def best_return(self) -> float:
        """Return the ``eval_return`` of the best checkpoint, which may be newer than the last."""
        if not (self.path / _BEST / checkpoints.FILE_NAME).exists():
            return -math.inf
        best = Checkpoint.load(self.path / _BEST).run["metrics"].get("eval_return")
        return -math.inf if best is None else best

    def _check_unchanged(self) -> None:
        names = (checkpoints.FILE_NAME, metrics.FILE_NAME, Path(_BEST, checkpoints.FILE_NAME))
        if self._digest is None and any((self.path / name).exists() for name in names):
            raise FileExistsError(
                f"{self.path} holds a run already. Resume it, or choose another folder."
            )
        if saved_digest(self.path) not in (None, self._digest):
            raise FileExistsError(
                f"Another trainer has saved in {self.path} since this one read it. Resume the run "
                "again, to go on from there."
            )


def is_locked(run: Path) -> bool:
    """Whether a trainer is running in this folder."""
    try:
        if (run / _LOCK_NAME).exists():
            with filelock.FileLock(run / _LOCK_NAME, timeout=0):
                return False
    except filelock.Timeout:
        return True
    return False
