"""Handing a chain to a run that is training, through files in its folder."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from pipeline.files import write_atomically
from pipeline.train.chain_files import read_chain_bytes
from pipeline.train.runs.checkpoints import FILE_NAME, Folder, file_in
from pipeline.train.runs.folder import is_locked

_FOLDER, _ASKED, _ANSWERED = "requests", ".chain", ".answer"
_PAUSE_SECONDS = 0.1


class Request(NamedTuple):
    """A chain file's content, as it waits in a run's folder. It stays until it is answered."""

    file: Path
    content: bytes

    def answer(self, is_applied: bool, text: str) -> None:
        if self.file.exists():  # Otherwise no one waits any more.
            content = json.dumps({"is_applied": is_applied, "text": text}).encode()
            write_atomically(self.file.with_suffix(_ANSWERED), content)
            self.file.unlink(missing_ok=True)


def oldest_request(run: Path) -> Request | None:
    for file in sorted((run / _FOLDER).glob(f"*{_ASKED}")):
        try:
            return Request(file, file.read_bytes())
        except OSError:  # It has just been withdrawn, or is not ours to read.
            continue
    return None


def edit_run(run: Folder, chain: Folder) -> str:
    """Have the run that is training in this folder change to a JSON chain, and say what it did.

    It waits until the run has made the edit, refitted its networks and saved.

    Raises:
        ValueError: With the reason, if the run refuses the chain. It then goes on without it.
        RuntimeError: If no trainer is running there, or if it stops before it answers.
    """
    run, content = Path(run), read_chain_bytes(Path(chain))
    advice = "To make the edit on resuming, pass it to train --resume as --chain."
    if not is_locked(run):
        file_in(run, FILE_NAME)  # A wrong folder gets its own error.
        raise RuntimeError(f"No trainer is running in {run}. {advice}")
    asked = run / _FOLDER / f"{time.time_ns()}-{os.getpid()}{_ASKED}"
    answered = asked.with_suffix(_ANSWERED)
    try:
        write_atomically(asked, content)
        while not answered.exists() and is_locked(run):
            time.sleep(_PAUSE_SECONDS)
        if not answered.exists():
            raise RuntimeError(f"The run in {run} stopped before it had made the edit. {advice}")
        answer = json.loads(answered.read_bytes())
    finally:
        asked.unlink(missing_ok=True)
        answered.unlink(missing_ok=True)
    if not answer["is_applied"]:
        raise ValueError(f"The run goes on without {chain}. {answer['text']}")
    return answer["text"]
