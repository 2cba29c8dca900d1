"""Value checks that set flags on the device, and the log in which the host finds them later."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import NonFiniteError
from pipeline.keys import Key


class Fault(NamedTuple):
    """What to raise, or to warn of, if a check fails. For ``NonFiniteError``, it has the key."""

    kind: type[Exception]
    message: str
    key: Key = ""

    def error(self, row: tuple[int, ...]) -> Exception:
        if self.kind is NonFiniteError:
            return NonFiniteError(self.key, row, self.message)
        where = f" This happened in row {row[0] if len(row) == 1 else row}." if row else ""
        return self.kind(f"{self.message}{where}")


class Checks:
    """The value checks of one step. Each mask of rows has shape ``[*batch, 1]``.

    Attributes:
        usable: The rows that count, and have failed no check so far. Only they are learned from.
        failures: Each check, with the rows that failed it.
    """

    def __init__(self, usable: Tensor) -> None:
        self.usable = usable
        self.failures: list[tuple[Fault, Tensor]] = []

    def require(self, ok: Tensor, fault: Fault) -> Tensor:
        """Flag each usable row in which ``ok`` is not all true. Return ``ok`` by row."""
        if ok.shape != self.usable.shape:
            ok = ok.reshape(*self.usable.shape[:-1], -1).all(-1, keepdim=True)
        self.reject(without(self.usable, ok.to(self.usable.device)), fault)
        return ok

    def reject(self, rows: Tensor, fault: Fault) -> None:
        """Flag these rows, which may be those of a transform's own samples."""
        rows = rows.to(self.usable.device)
        self.failures.append((fault, rows))
        if rows.shape == self.usable.shape:
            self.usable = without(self.usable, rows)

    def warn(self, rows: Tensor, message: str) -> None:
        self.failures.append((Fault(UserWarning, message), rows))


def without(rows: Tensor, others: Tensor) -> Tensor:
    """``rows & ~others``, in one operation."""
    return rows > others


# Checks are found here, and not passed along, because a user's hook may stand in between.
_thread = threading.local()


def deferred_checks() -> Checks | None:
    """Return the checks of the tensor step that is running. Without one, raise at once."""
    return getattr(_thread, "checks", None)


def running_checks() -> Checks:
    """Return the same checks, for code that runs only inside a tensor step."""
    checks = deferred_checks()
    assert checks is not None
    return checks


@contextlib.contextmanager
def deferring_to(checks: Checks | None) -> Iterator[None]:
    earlier, _thread.checks = deferred_checks(), checks
    try:
        yield
    finally:
        _thread.checks = earlier


class _Entry(NamedTuple):
    faults: list[tuple[Fault, torch.Size]]
    flags: Tensor  # Those of all the checks end to end, on their way to the CPU.
    arrival: torch.Event | None


class FaultLog:
    """The flags of past steps that the host has not looked at yet."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._warned: set[str] = set()

    def add(self, checks: Checks) -> None:
        if checks.failures and not checks.usable.is_meta:
            flags = torch.cat([rows.reshape(-1) for _, rows in checks.failures])
            faults = [(fault, rows.shape[:-1]) for fault, rows in checks.failures]
            self._entries.append(_Entry(faults, *send_to_host(flags)))

    def read(self, wait: bool) -> None:
        """Raise the earliest fault that has arrived or, with ``wait``, that has happened."""
        while self._entries:
            faults, flags, arrival = self._entries[0]
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._entries.popleft()
            if flags.numpy().any():
                self._report(faults, flags)

    def _report(self, faults: list[tuple[Fault, torch.Size]], flags: Tensor) -> None:
        for (fault, batch), rows in zip(faults, flags.split([b.numel() for _, b in faults])):
            if not rows.any() or fault.message in self._warned:
                continue
            if not issubclass(fault.kind, Warning):
                self._entries.clear()  # Later faults may be no more than this one's results.
                raise fault.error(tuple(np.argwhere(rows.numpy().reshape(batch))[0].tolist()))
            self._warned.add(fault.message)
            warnings.warn(fault.message, fault.kind, stacklevel=2)

    def __reduce__(self) -> Any:
        return FaultLog, ()


def send_to_host(flags: Tensor) -> tuple[Tensor, torch.Event | None]:
    """Start copying ``flags`` to the CPU. Return the copy, and the event of its arrival."""
    if flags.is_cpu:
        return flags, None
    copy = flags.to("cpu", non_blocking=True)
    return copy, torch.accelerator.current_stream(flags.device).record_event()
