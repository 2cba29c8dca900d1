"""The log in which the host finds, a little later, what the value checks of a device flagged."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.arrays.checks import Checks, Fault, error_of, first_row


class _Entry(NamedTuple):
    faults: list[tuple[Fault, torch.Size]]
    flags: Tensor  # Those of all the checks end to end, on their way to the CPU.
    arrival: torch.Event | None


class FaultLog:
    """The flags of past steps that the host has not looked at yet."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()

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
                self._entries.clear()  # Later faults may be no more than this one's results.
                parts = zip(faults, flags.split([batch.numel() for _, batch in faults]))
                (fault, batch), rows = next(part for part in parts if part[1].any())
                raise error_of(fault, first_row(rows.reshape(*batch, 1), 1))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FaultLog, ()


def send_to_host(flags: Tensor) -> tuple[Tensor, torch.Event | None]:
    """Start copying ``flags`` to the CPU. Return the copy, and the event of its arrival."""
    if flags.is_cpu:
        return flags, None
    copy = flags.to("cpu", non_blocking=True)
    return copy, torch.accelerator.current_stream(flags.device).record_event()
