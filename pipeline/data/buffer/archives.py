"""A zip file of a JSON header and NumPy arrays, written atomically and read in small pieces."""

from __future__ import annotations

import contextlib
import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from pipeline.data.buffer.allocation import chunks
from pipeline.files import replacing

__all__: list[str] = []

HEADER = "header.json"


@contextlib.contextmanager
def writing(path: Path, header: dict[str, Any]) -> Iterator[zipfile.ZipFile]:
    """Yield an archive that replaces ``path`` once it is whole and on the disk."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(HEADER, json.dumps(header))
        yield archive


def write_rows(
    archive: zipfile.ZipFile, name: str, table: np.ndarray, rows: np.ndarray | None = None
) -> None:
    """Write ``table``, or these rows of it, as a little-endian ``.npy`` member."""
    count, dtype = len(table if rows is None else rows), table.dtype.newbyteorder("<")
    header = {"descr": dtype.str, "fortran_order": False, "shape": (count, *table.shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        for chunk in _pieces(table, count):
            piece = table[chunk if rows is None else rows[chunk]]
            member.write(piece.astype(dtype, copy=False).tobytes())


def read_into(archive: zipfile.ZipFile, name: str, table: np.ndarray) -> np.ndarray:
    """Fill ``table`` from a member, which must have its shape and dtype, and return it."""
    dtype = table.dtype.newbyteorder("<")
    with archive.open(f"{name}.npy") as member:
        if _read_header(member) != (table.shape, False, dtype):
            raise ValueError(f"{name} does not have shape {table.shape} and dtype {dtype}")
        for chunk in _pieces(table, len(table)):
            piece = table[chunk]
            piece[...] = np.frombuffer(member.read(piece.nbytes), dtype).reshape(piece.shape)
        # Reading to the end makes zipfile compare the checksum.
        if member.read(1):
            raise ValueError(f"{name} is longer than its shape")
    return table


def read_integers(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Return a member that is an int64 vector of any length."""
    with archive.open(f"{name}.npy") as member:
        shape = _read_header(member)[0]
    return read_into(archive, name, np.zeros(shape[0], np.int64))


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy.read_magic(member)
    return npy.read_array_header_1_0(member)


def _pieces(table: np.ndarray, count: int) -> Iterable[slice]:
    return chunks(count, math.prod(table.shape[1:]) * table.itemsize)
