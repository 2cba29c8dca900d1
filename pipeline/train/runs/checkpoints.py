"""A run's checkpoint: one safetensors file with JSON in its header, so one rename replaces it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from pipeline.files import check_version, write_atomically
from pipeline.keys import Key, as_key
from pipeline.train.config import TrainConfig
from pipeline.train.simulators import without_module
from pipeline.transforms import Compose, from_config
from pipeline.transforms.config_values import decode, encode

VERSION = 2
FILE_NAME = "checkpoint.safetensors"
_EXACT = ("config", "recent_returns")  # These come back as they were, whatever JSON lacks.
Folder = str | os.PathLike[str]


@dataclass
class Checkpoint:
    """The JSON part of a run's state, its tensors by dotted name, and if loaded their checksum."""

    run: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    digest: str | None = None

    def save(self, folder: Path) -> str:
        """Write the file, and return its checksum."""
        run = self.run | {name: encode(self.run[name], keep_tuples=True) for name in _EXACT}
        text = json.dumps(run, allow_nan=False)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        header = {"version": str(VERSION), "run": text, "sha256": _digest(text, tensors)}
        write_atomically(folder / FILE_NAME, safetensors.torch.save(tensors, header))
        return header["sha256"]

    @classmethod
    def load(cls, folder: Folder) -> Checkpoint:
        file = Path(folder) / FILE_NAME
        if not file.is_file():
            raise FileNotFoundError(f"{folder} is not the folder of a run: it has no {FILE_NAME}.")
        # One read, because a running trainer may replace the file at any moment.
        content = file.read_bytes()
        with _blaming(file):
            length = int.from_bytes(content[:8], "little")
            header = json.loads(content[8 : 8 + length])["__metadata__"]
            version = int(header["version"])
        check_version(f"The checkpoint {file}", version, VERSION)
        with _blaming(file):
            tensors = safetensors.torch.load(content)
            if _digest(header["run"], tensors) != header["sha256"]:
                raise ValueError("its checksum does not match")
            run = json.loads(header["run"])
            run = (
                _from_version_1(run) if version == 1 else run | {n: decode(run[n]) for n in _EXACT}
            )
            return cls(run, tensors, header["sha256"])

    def config(self, env_id: str | None = None) -> TrainConfig:
        """Return the run's options. Only an ``env_id`` from the caller may name a module."""
        options = self.run["config"]
        return TrainConfig(**options | {"env_id": env_id or without_module(options["env_id"])})

    def chain(self) -> Compose:
        """Return the chain as last edited, with its statistics."""
        chain = from_config(self.run["chain"])
        chain.load_state_dict(self.under("chain."))
        return chain

    def in_keys(self) -> list[Key]:
        return [as_key(tuple(key)) for key in self.run["in_keys"]]

    def under(self, prefix: str) -> dict[str, torch.Tensor]:
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}


def _from_version_1(run: dict[str, Any]) -> dict[str, Any]:
    """It has no record of earlier chains, and ``None`` for a return that was not finite."""
    returns = [math.nan if value is None else value for value in run["recent_returns"]]
    return run | {"recent_returns": returns, "chains": [[0, chain_digest(run["chain"])]]}


def chain_digest(config: dict[str, Any]) -> str:
    """Return a short name for a chain's settings, which is the same in every release."""
    text = json.dumps(config["transforms"], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def saved_digest(folder: Path) -> str | None:
    """Return the checksum that the checkpoint in ``folder`` states, if there is one to read."""
    try:
        with safetensors.safe_open(folder / FILE_NAME, "pt") as file:
            return (file.metadata() or {}).get("sha256")
    except (OSError, safetensors.SafetensorError):
        return None


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The checkpoint {file} is damaged ({error!s:.80}). Restore it from a copy."
        ) from error


def _digest(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
