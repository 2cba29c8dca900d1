"""What all stored formats share: a version, and writes that are whole or absent."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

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
def replacing(file: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces ``file`` once it is whole and on the disk.

    The new file has the permissions of the one that it replaces. A ``private`` one is for its
    owner alone, whatever those were. Of several writers at once, the last to finish wins.
    """
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a directory. Give the name of a file.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(file)
        earlier = file.stat() if file.exists() else None
        with _partial(file, 0o600 if private or earlier else 0o666) as (partial, stream):
            if earlier and not private:
                _copy_permissions(earlier, stream.fileno())
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if sys.platform == "win32":  # It renames no open file. Elsewhere the lock must last.
                stream.close()
            partial.replace(file)
    except OSError as error:
        kept = " The earlier file is intact." if file.is_file() else ""
        raise type(error)(f"Cannot write {file}: {error.strerror or error}.{kept}") from error


def write_atomically(file: Path, content: bytes, *, private: bool = False) -> None:
    with replacing(file, private=private) as stream:
        stream.write(content)


@contextlib.contextmanager
def _partial(file: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield a new file beside ``file``, with a lock that tells others that its writer lives."""
    while True:
        # The name is random, so that two writers never mix their bytes.
        partial = file.with_name(f"{file.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as stream:
                # Until it is locked, another writer can take it for a leftover.
                if _claim(stream) and partial.exists():
                    yield partial, stream
                    return
        finally:
            _remove(partial)


def _claim(stream: BinaryIO) -> bool:
    """Lock a file until it is closed, and say whether no one else holds it."""
    try:
        if sys.platform != "win32":  # There, an open file cannot be removed anyway.
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error is from a file system without locks.
        return not isinstance(error, BlockingIOError)
    return True


def _remove_leftovers(file: Path) -> None:
    """Remove the partial files of writers that were killed, whose locks the system has freed."""
    names = f"{glob.escape(file.name)}.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"
    for partial in file.parent.glob(names):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if sys.platform != "win32":
                fcntl.flock(held.enter_context(partial.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


def _copy_permissions(earlier: os.stat_result, descriptor: int) -> None:
    if sys.platform == "win32":
        return
    mode = stat.S_IMODE(earlier.st_mode)
    try:
        os.fchown(descriptor, -1, earlier.st_gid)
    except OSError:  # What one group was allowed must not pass to another.
        mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
