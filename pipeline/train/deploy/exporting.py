"""Writing a policy and its preprocessing as one file that runs without this library."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType
from torch import Tensor, nn
from torch.export import ExportedProgram

from pipeline.arrays import where
from pipeline.engine.modes import interacting
from pipeline.envs import EnvBase
from pipeline.envs.backends.spaces import Leaf, leaves_of
from pipeline.envs.policies import Policy
from pipeline.errors import NumpyOnlyError, import_extra
from pipeline.files import write_atomically
from pipeline.keys import ACTION, Frame, nest, path
from pipeline.models.actor_critic import Actor
from pipeline.specs import OneHot
from pipeline.train.deploy.deployment import Deployment
from pipeline.train.deploy.proof import MismatchError, Named, Step, made_up_episodes, prove
from pipeline.train.live_runs import up_to_date
from pipeline.train.networks import MakeNetworks
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.transforms import Transform
from pipeline.transforms.saved.values import JsonObject

VERSION = 2
MANIFEST = "policy.json"


def export_policy(
    run: Folder | EnvBase,
    out: Folder,
    *,
    networks: MakeNetworks | None = None,
    transform: Transform | None = None,
    policy: Policy | None = None,
) -> JsonObject:
    """Write a policy and its chain, as they are now, to a ``.pt2`` or ``.onnx`` file.

    Returns the manifest, which the file holds as well: the name, shape and dtype of each input
    and output. For example, ``export_policy("runs/cartpole", "cartpole.onnx")["inputs"]``.

    The file is first run beside the live policy. If they differ, ``out`` stays as it was.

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
        step = _NamedStep(Deployment.of_env(run, up_to_date(run, policy)))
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
            content, written = (_as_onnx if out.suffix == ".onnx" else _as_pt2)(program, manifest)
            prove(written, step, inputs, step.episodes())
    except MismatchError as error:
        raise ValueError(f"The policy was not written as {out.suffix}. {error}") from error
    except NumpyOnlyError:
        raise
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


def _as_pt2(program: ExportedProgram, manifest: JsonObject) -> tuple[bytes, Step]:
    """Return the file's content, and a function that runs that content."""
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={MANIFEST: json.dumps(manifest)})
    content = file.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


def _as_onnx(program: ExportedProgram, manifest: JsonObject) -> tuple[bytes, Step]:
    import onnxruntime
    from onnxscript import optimizer

    names: Any = {f"{side}_names": list(manifest[f"{side}s"]) for side in ("input", "output")}
    # The full optimiser takes a constant near 0 or 1 for that number, and so drops a "+ 1e-8".
    exported: Any = torch.onnx.export(program, dynamo=True, verbose=False, optimize=False, **names)
    optimizer.inline(exported.model)
    optimizer.fold_constants(exported.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(exported.model)
    model = exported.model_proto
    model.metadata_props.add(key=MANIFEST, value=json.dumps(manifest))
    content: bytes = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: Named) -> Named:
        outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        return dict(zip(manifest["outputs"], map(torch.from_numpy, outputs)))

    return content, run


class _NamedStep(nn.Module):
    """A policy's program on the env's own values, as one flat dict in and one out."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__()
        self.program, self._specs = deployment.program, deployment.origin.specs
        self._keys = deployment.input_keys
        self._observations = {_name("observation", x.steps): x for x in deployment.observations}
        self._infos = {_name("info", path(key)): key for key in deployment.info_keys}
        actions = leaves_of(deployment.origin.action_space, ACTION)
        self._actions = {_name("action", leaf.steps): leaf for leaf in actions}
        self.eval()

    def example(self) -> Named:
        inputs = self._named({key: self._specs[key].zero() for key in self._keys})
        state = {f"state.{i}": value.clone() for i, value in enumerate(self.program.blank_state)}
        return inputs | {"is_first": torch.tensor(True)} | state

    def episodes(self) -> Iterator[list[Named]]:
        """Yield observations to try a file on. Each episode ends with a NaN, if it can hold one."""
        for frames in made_up_episodes(self.program, self._keys):
            spoilt = {k: x * torch.nan for k, x in frames[-1].items() if x.is_floating_point()}
            yield [self._named(frame) for frame in (*frames, frames[-1] | spoilt)]

    def _named(self, frame: Frame) -> Named:
        inputs = {name: self._for_env(x, frame[x.key]) for name, x in self._observations.items()}
        return inputs | {name: frame[key] for name, key in self._infos.items()}

    def forward(self, inputs: Named) -> Named:
        frame = {x.key: self._from_env(x, inputs[name]) for name, x in self._observations.items()}
        frame |= {key: inputs[name] for name, key in self._infos.items()}
        before = [inputs[f"state.{i}"] for i in range(len(self.program.blank_state))]
        actions, after, used = self.program(frame, inputs["is_first"], before)
        valid, outputs = self._is_valid(frame, used), {}
        for name, leaf in self._actions.items():
            action = self._for_env(leaf, actions[leaf.key])
            outputs[name] = where(valid, action, _no_action(action))
        for i, (old, new) in enumerate(zip(before, after)):
            outputs[f"next_state.{i}"] = where(valid, new, old)
        return outputs | {"valid": valid}

    def _is_valid(self, frame: Frame, used: Frame) -> Tensor:
        """A file cannot raise, so this is false where a loaded policy would."""
        program = self.program
        given = [frame[key] for key in program.input_keys if key not in program.may_be_non_finite]
        faults = [~x.isfinite() for x in given if x.is_floating_point()]
        faults += [x.isnan() for x in used.values() if x.is_floating_point()]
        for mask in program.actor.masks.values() if isinstance(program.actor, Actor) else ():
            faults.append(mask.faults(nest({mask.key: used[mask.key].float()[None]}, (1,))))
        return ~torch.stack([torch.tensor(False), *(each.any() for each in faults)]).any()

    def _from_env(self, leaf: Leaf, value: Tensor) -> Tensor:
        value, spec = _shifted(value, -leaf.start), self._specs[leaf.key]
        return (value == torch.arange(spec.n)).long() if isinstance(spec, OneHot) else value

    def _for_env(self, leaf: Leaf, value: Tensor) -> Tensor:
        is_one_hot = isinstance(self._specs[leaf.key], OneHot)
        return _shifted(value.argmax(-1) if is_one_hot else value, leaf.start)


def _name(top: str, steps: Sequence[Any]) -> str:
    return ".".join([top, *map(str, steps)])


def _no_action(like: Tensor) -> Tensor:
    """Return a value that lies outside the action space, if the dtype has one to spare."""
    if like.dtype == torch.bool:
        return torch.zeros_like(like)
    if like.is_floating_point():
        return torch.full_like(like, torch.nan)
    limits = torch.iinfo(like.dtype)
    return torch.full_like(like, limits.min or limits.max)


def _shifted(value: Tensor, offset: np.ndarray) -> Tensor:
    return value + torch.tensor(offset.tolist()) if offset.any() else value


def _described(tensors: Named) -> dict[str, object]:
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
        with (
            torch.no_grad(),
            interacting(InteractionType.DETERMINISTIC),
        ):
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
