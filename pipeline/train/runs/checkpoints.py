"""A run's checkpoint: one safetensors file with JSON in its header, so one rename replaces it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from pipeline.arrays.values import CPU
from pipeline.envs import EnvBase
from pipeline.envs.backends.source import source_of
from pipeline.envs.base import core_of
from pipeline.envs.origin import Origin
from pipeline.files import check_version, write_atomically
from pipeline.models.networks import build_networks
from pipeline.seeds import keeping_globals
from pipeline.specs import FrameSpecs
from pipeline.train.config import TrainConfig, network_options
from pipeline.train.networks import MakeNetworks, given_networks
from pipeline.train.runs.old_checkpoints import UPGRADES
from pipeline.train.runs.saved_chains import chains_from_configs, take_over_chains
from pipeline.train.runs.saved_simulators import simulators_from_config
from pipeline.train.runs.space_config import origin_to_config
from pipeline.train.simulators import without_module
from pipeline.transforms import Compose
from pipeline.transforms.compose import Member
from pipeline.transforms.saved.values import (
    STORED,
    JsonObject,
    StoredTensor,
    decode,
    encode,
    stored_in,
)

VERSION = 5
FILE_NAME = "checkpoint.safetensors"
_EXACT = ("config", "recent_returns")  # These come back as they were, whatever JSON lacks.
_SETTINGS = "settings."
Folder = str | os.PathLike[str]


@dataclass
class Checkpoint:
    """The JSON part of a run's state, its tensors by dotted name, and if loaded their checksum."""

    run: JsonObject
    tensors: dict[str, torch.Tensor]
    digest: str | None = None

    def save(self, folder: Path) -> str:
        """Write the file, and return its checksum."""
        run = self.run | {name: encode(self.run[name], keep_tuples=True) for name in _EXACT}
        text = json.dumps(run, allow_nan=False)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        tensors |= {f"{_SETTINGS}{each[STORED]}": each.tensor for each in stored_in(run)}
        header = {"version": str(VERSION), "run": text, "sha256": _digest(text, tensors)}
        # What was passed to the env, or set in it, can be a password or a token.
        attributes = (self.run["simulators"] or {}).get("attributes")
        private = bool(self.run["config"]["env_kwargs"] or attributes)
        content = safetensors.torch.save(tensors, header)
        write_atomically(folder / FILE_NAME, content, private=private)
        return header["sha256"]

    @classmethod
    def load(cls, folder: Folder) -> Checkpoint:
        file = file_in(folder, FILE_NAME)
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

            def with_tensor(entry: JsonObject) -> JsonObject:
                is_stored = version > 3 and entry.keys() == {STORED}
                return StoredTensor(tensors[f"{_SETTINGS}{entry[STORED]}"]) if is_stored else entry

            run = json.loads(header["run"], object_hook=with_tensor)
            if version > 1:
                run |= {name: decode(run[name]) for name in _EXACT}
            for upgrade in UPGRADES[version - 1 :]:
                run = upgrade(run)
            return cls(run, tensors, header["sha256"])

    def config(self, env_id: str | None = None) -> TrainConfig:
        """Return the run's options. Only an ``env_id`` from the caller may name a module."""
        options = self.run["config"]
        return TrainConfig(**options | {"env_id": env_id or without_module(options["env_id"])})

    def check_env_factory(self, factory: object) -> None:
        if self.run["has_env_factory"] and factory is None:
            raise ValueError(
                "The run's envs came from a factory. Give it again, as env= or as "
                "--env-factory MODULE:NAME."
            )

    def check_spaces(self, origin: Origin) -> None:
        now: JsonObject = origin_to_config(origin)
        # A wrapper's clip_actions is missing from the checkpoints of releases before 0.3.0.
        unbounded = now["action_space"] | {"low": encode(-math.inf), "high": encode(math.inf)}
        if self.run["action_space"] == unbounded:
            now["action_space"] = unbounded
        for name in "observation_space", "action_space":
            if now[name] != self.run[name]:
                env_id = self.run["config"]["env_id"]
                raise ValueError(f"The {name} of {env_id} has changed since the run.")

    def chain(self, given: Member | None = None) -> Compose:
        """Return the chain as last edited, with its statistics.

        Args:
            given: A chain with those members that no file can hold.
        """
        return self._chains(["chain"], given)[0]

    def whole_chain(self, given: Member | None = None) -> Compose:
        """Return the chains that came with the env, and then the run's own."""
        if not self.run["env_chain"]["transforms"]:
            return self.chain(given)
        return Compose(*self._chains(["env_chain", "chain"], given))

    def _chains(self, names: list[str], given: Member | None) -> list[Compose]:
        configs = [self.run[name] for name in names]
        chains = chains_from_configs(configs, given)
        for name, chain in zip(names, chains):
            if len(chain):
                chain.load_state_dict(self.under(f"{name}."))
        return chains

    def restore_env(self, env: EnvBase) -> None:
        """Give a new env, of any size, what the run's had learned and what had been set in it."""
        saved = self.run["env_chain"]
        if self.run["has_env_factory"] and not take_over_chains(env, saved, self.under("env.")):
            raise ValueError(
                "The env factory builds other transforms than the run had at its end. Make it "
                f"build these: {json.dumps(saved['transforms']):.600}"
            )
        if (simulators := self.run["simulators"]) is not None:
            state = simulators_from_config(simulators, self.tensors)
            source_of(core_of(env)).load_simulator_state(state)

    def networks(self, specs: FrameSpecs, make: MakeNetworks | None) -> tuple[nn.Module, nn.Module]:
        """Return the actor and the critic with their weights, given the specs after the chain."""
        saved = self.run["networks"]
        if saved is None and make is None:
            raise ValueError(
                "The run's networks came from a function. Give it again, as networks= or as "
                "--networks MODULE:NAME."
            )
        if saved is not None and make is not None:
            raise ValueError("The run has the default networks, so leave out networks.")
        # The first weights are thrown away, so drawing them must not move the caller's generator.
        networks: tuple[nn.Module, nn.Module]
        with keeping_globals(CPU):
            if make is None:
                keys = {n: [tuple(key) for key in saved[n]] for n in ("actor_keys", "critic_keys")}
                options = replace(network_options(self.config()), **saved | keys)
                networks = build_networks(specs, options)
            else:
                networks = given_networks(make, specs)
        for name, network in zip(("actor", "critic"), networks):
            try:
                network.load_state_dict(self.under(f"{name}."))
            except RuntimeError as error:
                reason = " ".join(str(error).split())
                raise ValueError(
                    f"The {name} does not fit the run's weights. {reason:.400}"
                ) from None
        return networks

    def under(self, prefix: str) -> dict[str, torch.Tensor]:
        return {n.removeprefix(prefix): x for n, x in self.tensors.items() if n.startswith(prefix)}


def file_in(run: Folder, name: str) -> Path:
    """Return the path of a file that every run has, or raise if it is missing."""
    file = Path(run) / name
    if not file.is_file():
        raise FileNotFoundError(f"{run} is not the folder of a run: it has no {name}.")
    return file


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
