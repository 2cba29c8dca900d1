"""What all stored formats share: a version, and writes that are whole or absent."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

__all__: list[str] = []

_TOKEN_BYTES = 4


def check_version(what: str, version: int, newest: int) -> None:
    """Refuse something that a later release has stored."""
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}, and this release reads up to {newest}. "
            "Upgrade rl-pipeline. Nothing was loaded."
        )


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces ``file`` once it is whole and on the disk."""
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a directory. Give the name of a file.")
    # The name is random, so that two writers never mix their bytes.
    partial = file.with_name(f"{file.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        leftovers = f"{glob.escape(file.name)}.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"
        for leftover in file.parent.glob(leftovers):  # From writers that were killed.
            _remove(leftover)
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        kept = " The earlier file is intact." if file.is_file() else ""
        raise type(error)(f"Cannot write {file}: {error.strerror or error}.{kept}") from error
    finally:
        _remove(partial)


def write_atomically(file: Path, content: bytes) -> None:
    with replacing(file) as stream:
        stream.write(content)


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
