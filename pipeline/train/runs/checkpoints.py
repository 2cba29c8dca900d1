"""A run's checkpoint: one safetensors file with JSON in its header, so one rename replaces it."""

from __future__ import annotations

import contextlib
import hashlib
import json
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

VERSION = 1
FILE_NAME = "checkpoint.safetensors"
Folder = str | os.PathLike[str]


@dataclass
class Checkpoint:
    """The JSON part of a run's state, and its tensors by dotted name."""

    run: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    def save(self, folder: Path) -> None:
        text = json.dumps(self.run, allow_nan=False)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        header = {"version": str(VERSION), "run": text, "sha256": _digest(text, tensors)}
        write_atomically(folder / FILE_NAME, safetensors.torch.save(tensors, header))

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
            return cls(json.loads(header["run"]), tensors)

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
