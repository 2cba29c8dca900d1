"""Arrays in RAM, or mapped from files."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

__all__: list[str] = []

_CHUNK_BYTES = 1 << 22


def allocate(shape: tuple[int, ...], dtype: np.dtype, directory: Path | None) -> np.ndarray:
    """Return zeros that take no RAM until written; with a directory, in a nameless file there."""
    size = math.prod(shape) * dtype.itemsize
    if directory is None or not size:
        return np.zeros(shape, dtype)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):
            # A full disk is an OSError here. In a sparse file it would be SIGBUS at some write.
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))


def chunks(rows: int, row_bytes: int, most: int | None = None) -> Iterator[slice]:
    """Split ``rows`` into runs that are small enough to copy through RAM."""
    length = max(1, min(_CHUNK_BYTES // max(row_bytes, 1), most or rows))
    return (slice(start, min(start + length, rows)) for start in range(0, rows, length))
