"""Writing a policy and its preprocessing as one file that runs without this library."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from pipeline.errors import import_extra
from pipeline.files import write_atomically
from pipeline.train.deploy.policy import Policy, load_policy, program_of
from pipeline.train.runs.checkpoints import Folder

VERSION = 1
MANIFEST = "policy.json"
Named = dict[str, Tensor]


def export_policy(run: Folder, out: Folder) -> dict[str, Any]:
    """Write what ``load_policy(run)`` computes to a ``.pt2`` or ``.onnx`` file.

    Returns the manifest, which the file holds as well: the name, shape and dtype of each input
    and output. For example, ``export_policy("runs/cartpole", "cartpole.onnx")["inputs"]``.
    """
    out = Path(out)
    if out.suffix not in (".pt2", ".onnx"):
        raise ValueError(f"The file's name must end in .pt2 or .onnx, but is {out.name!r}.")
    if out.suffix == ".onnx":
        for module in "onnx", "onnxscript", "onnxruntime":
            import_extra(module, "onnx", "Export to ONNX")
    step = _NamedStep(load_policy(run))
    inputs = step.example()
    with torch.no_grad():
        outputs = step(inputs)
    manifest = {"version": VERSION, "inputs": _described(inputs), "outputs": _described(outputs)}
    try:
        with _quiet():
            program = torch.export.export(step, (inputs,), strict=False)
            # Stack traces would put the paths of this machine into a file that is handed on.
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            if out.suffix == ".onnx":
                content = _as_onnx(program, inputs, manifest)
            else:
                file = io.BytesIO()
                torch.export.save(program, file, extra_files={MANIFEST: json.dumps(manifest)})
                content = file.getvalue()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ValueError(
            f"The policy cannot be written as {out.suffix}: {reason:.300} A transform's hooks "
            "must be torch operations that this format has, and must not branch on values."
        ) from error
    write_atomically(out, content)
    return manifest


def _as_onnx(program: Any, inputs: Named, manifest: dict[str, Any]) -> bytes:
    names = {f"{side}_names": list(manifest[f"{side}s"]) for side in ("input", "output")}
    exported: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    model = exported.model_proto
    model.metadata_props.add(key=MANIFEST, value=json.dumps(manifest))
    content: bytes = model.SerializeToString()
    # A valid graph can still use an operator in a dtype that no runtime has.
    runtime = import_extra("onnxruntime", "onnx", "Export to ONNX")
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return content


class _NamedStep(nn.Module):
    """A policy's program on the env's own values, as one flat dict in and one out."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.program = program_of(policy)
        specs = self._specs = self.program.specs
        observations = _leaves(policy.observation_space, "observation")
        self._observations = dict(zip(specs.observation_keys, observations))
        self._actions = dict(zip(specs.action_keys, _leaves(policy.action_space, "action")))
        self.eval()

    def example(self) -> Named:
        inputs = {
            name: _shifted(self._specs[key].zero(), start)
            for key, (name, start) in self._observations.items()
        }
        state = {f"state.{i}": value.clone() for i, value in enumerate(self.program.blank_state)}
        return inputs | {"is_first": torch.tensor(True)} | state

    def forward(self, inputs: Named) -> Named:
        frame = {
            k: _shifted(inputs[name], -start) for k, (name, start) in self._observations.items()
        }
        state = [inputs[f"state.{i}"] for i in range(len(self.program.blank_state))]
        actions, state = self.program(frame, inputs["is_first"], state)
        outputs = {name: _shifted(actions[k], start) for k, (name, start) in self._actions.items()}
        return outputs | {f"next_state.{i}": value.clone() for i, value in enumerate(state)}


def _leaves(space: Any, name: str) -> list[tuple[str, np.ndarray]]:
    """Return the dotted name of each part of a space, and the value that it counts from."""
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        return [(name, np.array(getattr(space, "start", 0), np.int64))]
    parts: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [leaf for label, part in parts for leaf in _leaves(part, f"{name}.{label}")]


def _shifted(value: Tensor, offset: np.ndarray) -> Tensor:
    return value + torch.tensor(offset.tolist()) if offset.any() else value


def _described(tensors: Named) -> dict[str, Any]:
    return {
        name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in tensors.items()
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own internals, and about packages that we do not use."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier)
