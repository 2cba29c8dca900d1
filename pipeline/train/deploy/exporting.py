"""Writing a policy and its preprocessing as one file that runs without this library."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tensordict.nn import InteractionType
from torch import Tensor, nn
from torch.export import ExportedProgram

from pipeline import limits
from pipeline.arguments import as_count, check_bool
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
from pipeline.train.deploy.proof import (
    MismatchError,
    Named,
    Step,
    live_trials,
    made_up_episodes,
    prove,
    unvarying_values,
)
from pipeline.train.deploy.variants import FREE_SIZE, for_any_rows, for_rows, in_float32, narrowed
from pipeline.train.live_runs import up_to_date
from pipeline.train.networks import MakeNetworks
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.transforms import Transform
from pipeline.transforms.saved.values import JsonObject

Batch = int | Literal["any"] | None

VERSION = 3
MANIFEST = "policy.json"
_OF_FLOAT32 = (
    " In float32, this happens if an observation varies by far less than its size, and is then "
    "normalised. Subtract its offset in the env, or leave out float32."
)


def export_policy(
    run: Folder | EnvBase,
    out: Folder,
    *,
    networks: MakeNetworks | None = None,
    transform: Transform | None = None,
    policy: Policy | None = None,
    batch: Batch = None,
    float32: bool = False,
    metadata: Mapping[str, object] | None = None,
) -> JsonObject:
    """Write a policy and its chain, as they are now, to a ``.pt2`` or ``.onnx`` file.

    Returns the manifest, which the file holds as well: the name, shape and dtype of each input
    and output. For example, ``export_policy("runs/cartpole", "cartpole.onnx")["inputs"]``.

    The file is first run beside the live policy. If they differ, ``out`` stays as it was.
    ``batch``, ``float32`` and ``metadata`` combine, and work for both kinds of file.

    Args:
        run: The folder of a run, or for a loop of your own the env with its chain.
        networks, transform: For a folder, as for ``load_policy``.
        policy: For an env, the policy that acts in it, as ``rollout`` takes it.
        batch: Serve this many robots or agents in one call, or with ``"any"`` any number. Each
            input and output then has a first dimension, and each row has its own ``is_first``,
            state and ``valid``. With ``"any"``, the manifest has ``"batch"`` for that size.
        float32: Leave no float64 in the file, nor in its inputs and outputs, for runtimes that have
            none. Float32 has about seven digits, which are too few for an observation that varies
            by far less than its size, such as a map coordinate. So the export is refused if
            rounding could move a shifted or normalised value by more than 0.01.
        metadata: Anything that JSON can hold, by name, such as joint names. It becomes the
            manifest's ``"metadata"``.
    """
    if (networks or transform is not None) if isinstance(run, EnvBase) else policy is not None:
        raise TypeError("policy goes with an env, and networks and transform with a run's folder.")
    out = Path(out)
    if out.suffix not in (".pt2", ".onnx"):
        raise ValueError(f"The file's name must end in .pt2 or .onnx, but is {out.name!r}.")
    batch, metadata = _as_batch(batch), _as_json(metadata)
    check_bool("float32", float32)
    if out.suffix == ".onnx":
        for module in "onnx", "onnxscript", "onnxruntime":
            import_extra(module, "onnx", "Export to ONNX")
    if isinstance(run, EnvBase):
        step = _NamedStep(Deployment.of_env(run, up_to_date(run, policy)))
    else:
        step = _NamedStep(Deployment.of_run(Checkpoint.load(run), networks, transform))
    try:
        with _quiet(), _deterministic():
            program, sides = _traced(step, batch, float32)
            manifest = {"version": VERSION, **sides, "metadata": metadata}
            content, written = (_as_onnx if out.suffix == ".onnx" else _as_pt2)(program, manifest)
            trials = live_trials(step, step.example(), step.episodes())
            inputs = [trial.inputs for episode in trials for trial in episode]
            prove(trials, _results(written, narrowed(inputs) if float32 else inputs, batch))
    except MismatchError as error:
        advice = _OF_FLOAT32 if float32 else ""
        raise ValueError(f"The policy was not written as {out.suffix}. {error}{advice}") from error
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


def _as_batch(batch: Batch) -> Batch:
    if isinstance(batch, str) and batch != "any":
        raise ValueError(f'batch must be a number of rows or "any", but got {batch!r}.')
    return batch if batch in (None, "any") else as_count("batch", batch, limit=limits.ROWS)


def _as_json(metadata: Mapping[str, object] | None) -> JsonObject:
    """Return it as a reader of the file will get it."""

    def plain(value: object) -> object:
        if isinstance(value, (np.ndarray, np.generic, Tensor)):
            return value.tolist()
        raise TypeError(f"it has a {type(value).__name__}")

    named = {} if metadata is None else metadata
    if not (isinstance(named, Mapping) and all(isinstance(name, str) for name in named)):
        raise TypeError(f"metadata must map names to values, but got {metadata!r:.80}.")
    try:
        return json.loads(json.dumps(dict(named), default=plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata must be what JSON can hold: {error}.") from None


def _traced(step: _NamedStep, batch: Batch, float32: bool) -> tuple[ExportedProgram, JsonObject]:
    """Return the program, and what the manifest says of its inputs and outputs."""
    inputs = step.example()
    program = torch.export.export(step, (inputs,), strict=False)
    if float32:
        program = in_float32(program, inputs, unvarying_values(step.program))
        inputs = narrowed(inputs)
    sides = {"inputs": inputs, "outputs": program.module()(inputs)}
    if batch == "any":
        program = for_any_rows(program, inputs)
    elif batch is not None:
        program = for_rows(program, inputs, batch)
    # Stack traces would put the paths of this machine into a file that is handed on.
    part: Any
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)
    return program, {side: _described(tensors, batch) for side, tensors in sides.items()}


def _results(written: Step, inputs: list[Named], batch: Batch) -> list[Named]:
    """Return the file's outputs for each of these inputs of one env."""
    if batch is None:
        return [written(each) for each in inputs]
    results: list[Named] = []
    while len(results) < len(inputs):
        size = len(results) + 1 if batch == "any" else batch  # That is 1, 2, 4 and so on.
        rows = [inputs[(len(results) + row) % len(inputs)] for row in range(size)]
        outputs = written({name: torch.stack([each[name] for each in rows]) for name in rows[0]})
        results += [{name: x[row] for name, x in outputs.items()} for row in range(size)]
    return results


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
    if manifest["inputs"]["is_first"]["shape"] == [FREE_SIZE]:
        exported.rename_axes({exported.model.graph.inputs[0].shape[0]: FREE_SIZE})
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
        if isinstance(program.actor, Actor):
            for mask in program.actor.masks.values():
                flags = {key: used[key].float()[None] for key in mask.leaves}
                faults.append(mask.faults(nest(flags, (1,))))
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
    extremes = torch.iinfo(like.dtype)
    return torch.full_like(like, extremes.min or extremes.max)


def _shifted(value: Tensor, offset: np.ndarray) -> Tensor:
    return value + torch.tensor(offset.tolist()) if offset.any() else value


def _described(tensors: Named, batch: Batch) -> dict[str, object]:
    rows = [] if batch is None else [FREE_SIZE if batch == "any" else batch]
    return {
        name: {"shape": [*rows, *value.shape], "dtype": str(value.dtype).removeprefix("torch.")}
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
