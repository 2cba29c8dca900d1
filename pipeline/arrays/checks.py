"""Checks of values, which raise at once on the host, and in a step on a device set flags."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays.functions import cast, library_of
from pipeline.arrays.rows import Mask, Rows
from pipeline.arrays.values import Array, all_true, as_numpy, can_read
from pipeline.errors import HookError, NonFiniteError
from pipeline.keys import Key


class Fault(NamedTuple):
    """What to raise, or to warn of, if a check fails, and the key that it is about."""

    kind: type[Exception]
    message: str
    key: Key = ""


def error_of(fault: Fault, row: tuple[int, ...]) -> Exception:
    if fault.kind is NonFiniteError:
        return NonFiniteError(fault.key, row, fault.message)
    where = f" This happened in row {row[0] if len(row) == 1 else row}." if row else ""
    message = f"{fault.message}{where}"
    return HookError(message, fault.key) if fault.kind is HookError else fault.kind(message)


class Checks:
    """The value checks of one step on tensors. Each mask of rows has shape ``[*batch, 1]``.

    Attributes:
        counted: The rows that count, and have failed no check so far. Only they are learned from.
        failures: Each check, with the rows that failed it.
    """

    counted: Rows | None
    failures: list[tuple[Fault, Tensor]]

    def start(self, rows: Tensor) -> None:
        self.counted, self.failures = Mask(rows), []

    @property
    def usable(self) -> Tensor:
        assert self.counted is not None
        return self.counted.flags

    def require(self, ok: Tensor, fault: Fault) -> Tensor:
        """Flag each usable row in which ``ok`` is not all true. Return ``ok`` by row."""
        usable = self.usable
        if ok.shape != usable.shape:
            ok = ok.reshape(*usable.shape[:-1], -1).all(-1, keepdim=True)
        self.reject(usable > ok.to(usable.device), fault)
        return ok

    def reject(self, rows: Tensor, fault: Fault) -> None:
        """Flag these rows, which may be those of a transform's own samples."""
        rows = rows.to(self.usable.device)
        self.failures.append((fault, rows))
        if rows.shape == self.usable.shape:
            self.counted = Mask(self.usable > rows)


# Checks are found here, and not passed along, because a user's hook may stand in between.
_thread = threading.local()


def deferred_checks() -> Checks | None:
    """Return the checks of the tensor step that is running. Without one, raise at once."""
    return getattr(_thread, "checks", None)


@contextlib.contextmanager
def deferring_to(checks: Checks | None) -> Iterator[None]:
    earlier, _thread.checks = deferred_checks(), checks
    try:
        yield
    finally:
        _thread.checks = earlier


def require(ok: Array, fault: Fault, dims: int = 1) -> None:
    """Raise unless all of ``ok`` is true. In a step on a device, the error comes a little later.

    Args:
        ok: Bool, with the batch dimensions and then ``dims`` more.
    """
    if isinstance(ok, Tensor):
        if (checks := deferred_checks()) is not None:
            checks.require(ok, fault)
            return
        if not can_read(ok):
            return
    if not all_true(ok := as_numpy(ok)):
        raise error_of(fault, first_row(~ok, dims))


def first_row(flags: Array, dims: int) -> tuple[int, ...]:
    """Return the batch index of the first flag that is set, without the last ``dims`` numbers."""
    return tuple(np.argwhere(as_numpy(flags))[0].tolist()[: flags.ndim - dims])


def check_finite(key: Key, x: Array, dims: int, advice: str) -> None:
    """Raise a ``NonFiniteError`` for NaN or infinity in an entry that has ``dims`` dimensions."""
    require(library_of(x).isfinite(x), Fault(NonFiniteError, advice, key), dims)


def checked_indices(x: Array, count: int, taker: str) -> Array:
    """Return ``x`` as int64, and raise an ``IndexError`` unless it is from 0 to ``count - 1``."""
    indices, rule = cast(x, torch.int64), f"{taker} takes integers from 0 to {count - 1}"
    if isinstance(x, Tensor) and (checks := deferred_checks()) is not None:
        inside = indices.clamp(0, count - 1)
        checks.require(inside == indices, Fault(IndexError, f"{rule}, but got another."))
        return inside
    if 0 not in x.shape and (not isinstance(x, Tensor) or can_read(x)):
        low, high = int(indices.min()), int(indices.max())
        if low < 0 or high >= count:
            raise IndexError(f"{rule}, but got {low if low < 0 else high}.")
    return indices
