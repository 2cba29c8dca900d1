"""Writing a policy and its preprocessing as one file that runs without this library."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from pipeline.envs import EnvBase
from pipeline.envs.backends.spaces import Leaf, leaves_of
from pipeline.errors import import_extra
from pipeline.files import write_atomically
from pipeline.keys import ACTION, path
from pipeline.specs import OneHot
from pipeline.train.deploy.deployment import Deployment
from pipeline.train.networks import MakeNetworks
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.transforms import Transform

VERSION = 1
MANIFEST = "policy.json"
Named = dict[str, Tensor]


def export_policy(
    run: Folder | EnvBase,
    out: Folder,
    *,
    networks: MakeNetworks | None = None,
    transform: Transform | None = None,
    policy: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Write a policy and its chain, as they are now, to a ``.pt2`` or ``.onnx`` file.

    Returns the manifest, which the file holds as well: the name, shape and dtype of each input
    and output. For example, ``export_policy("runs/cartpole", "cartpole.onnx")["inputs"]``.

    Args:
        run: The folder of a run, or for a loop of your own the env with its chain.
        networks, transform: For a folder, as for ``load_policy``.
        policy: For an env, the policy that acts in it, as ``rollout`` takes it.
    """
    if (networks or transform is not None) if isinstance(run, EnvBase) else policy is not None:
        raise TypeError("policy goes with an env, and networks and transform with a run's folder.")
    out = Path(out)
    if out.suffix not in (".pt2", ".onnx"):
        raise ValueError(f"The file's name must end in .pt2 or .onnx, but is {out.name!r}.")
    if out.suffix == ".onnx":
        for module in "onnx", "onnxscript", "onnxruntime":
            import_extra(module, "onnx", "Export to ONNX")
    if isinstance(run, EnvBase):
        step = _NamedStep(Deployment.of_env(run, policy))
    else:
        step = _NamedStep(Deployment.of_run(Checkpoint.load(run), networks, transform))
    inputs = step.example()
    try:
        with _quiet(), _deterministic():
            program = torch.export.export(step, (inputs,), strict=False)
            # Stack traces would put the paths of this machine into a file that is handed on.
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            sides = {"inputs": _described(inputs), "outputs": _described(program.module()(inputs))}
            manifest = {"version": VERSION, **sides}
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
            f"The policy cannot be written as {out.suffix}: {reason:.300} The networks and the "
            "transforms' hooks must be torch operations that this format has, and must not branch "
            "on values."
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

    def __init__(self, deployment: Deployment) -> None:
        super().__init__()
        self.program, self._specs = deployment.program, deployment.origin.specs
        self._observations = {_name("observation", x.steps): x for x in deployment.observations}
        self._infos = {_name("info", path(key)): key for key in deployment.info_keys}
        actions = leaves_of(deployment.origin.action_space, ACTION)
        self._actions = {_name("action", leaf.steps): leaf for leaf in actions}
        self.eval()

    def example(self) -> Named:
        specs = self._specs
        inputs = {
            name: self._for_env(x, specs[x.key].zero()) for name, x in self._observations.items()
        }
        inputs |= {name: specs[key].zero() for name, key in self._infos.items()}
        state = {f"state.{i}": value.clone() for i, value in enumerate(self.program.blank_state)}
        return inputs | {"is_first": torch.tensor(True)} | state

    def forward(self, inputs: Named) -> Named:
        frame = {x.key: self._from_env(x, inputs[name]) for name, x in self._observations.items()}
        frame |= {key: inputs[name] for name, key in self._infos.items()}
        state = [inputs[f"state.{i}"] for i in range(len(self.program.blank_state))]
        actions, state = self.program(frame, inputs["is_first"], state)
        outputs = {name: self._for_env(x, actions[x.key]) for name, x in self._actions.items()}
        return outputs | {f"next_state.{i}": value.clone() for i, value in enumerate(state)}

    def _from_env(self, leaf: Leaf, value: Tensor) -> Tensor:
        value, spec = _shifted(value, -leaf.start), self._specs[leaf.key]
        return (value == torch.arange(spec.n)).long() if isinstance(spec, OneHot) else value

    def _for_env(self, leaf: Leaf, value: Tensor) -> Tensor:
        is_one_hot = isinstance(self._specs[leaf.key], OneHot)
        return _shifted(value.argmax(-1) if is_one_hot else value, leaf.start)


def _name(top: str, steps: Sequence[Any]) -> str:
    return ".".join([top, *map(str, steps)])


def _shifted(value: Tensor, offset: np.ndarray) -> Tensor:
    return value + torch.tensor(offset.tolist()) if offset.any() else value


def _described(tensors: Named) -> dict[str, Any]:
    return {
        name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in tensors.items()
    }


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Take the most likely action, from distributions that do not look at their arguments."""
    was_validating = True
    with contextlib.suppress(ValueError):  # Torch has no public way to ask.
        torch.distributions.Bernoulli(probs=2.0)
        was_validating = False
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with torch.no_grad(), set_interaction_type(InteractionType.DETERMINISTIC):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(was_validating)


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
