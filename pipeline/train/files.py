"""Writing a file so that a reader sees all of the old one or all of the new one."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def write_atomically(file: Path, content: bytes) -> None:
    # The name is fixed, so that what a killed process leaves behind is reused and never piles up.
    partial = file.with_name(f".{file.name}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        kept = " The earlier file is intact." if file.is_file() else ""
        raise OSError(f"Cannot write {file}: {error.strerror}.{kept}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
