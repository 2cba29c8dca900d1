"""Mapping recorded actions from the policy's side of a chain to the env's."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from pipeline.arrays import as_array, as_tensor
from pipeline.engine.host import HostExecutor
from pipeline.engine.modes import restoring_modes
from pipeline.engine.plan import describe, resolve
from pipeline.engine.protocol import Node
from pipeline.engine.recorded_specs import last_specs
from pipeline.errors import MissingKeyError
from pipeline.keys import NEXT, Frame, Key, flatten, is_under, nest_like
from pipeline.specs import FrameSpecs, TensorSpec, Unbounded


@restoring_modes
def run_inverse(chain: Node, data: TensorDictBase, specs: FrameSpecs | None) -> TensorDictBase:
    if not isinstance(data, TensorDictBase) or not isinstance(specs, (FrameSpecs, type(None))):
        raise TypeError("inv takes a TensorDict, and perhaps an env's specs.")
    leaves, specs = flatten(data.clone()), specs or last_specs(chain)
    if specs is not None and not specs.recorded:
        return nest_like(_mapped(chain.detached(), specs, leaves, data.shape), data)
    for position, node in reversed(list(chain.leaves())):
        given: dict[Key, TensorSpec] = {
            key: Unbounded(x.shape[data.ndim :], x.device, x.dtype)
            for key, x in leaves.items()
            if isinstance(x, torch.Tensor)
        }
        try:
            if sent := node.guess_actions(given):
                guessed = FrameSpecs({}, sent, device=next(iter(sent.values())).device)
                leaves = _mapped(node.on_actions_alone(), guessed, leaves, data.shape)
        except ValueError as error:
            raise ValueError(
                f"Without an env, the {describe(position, node.transform)} cannot map actions. "
                f"{error} Pass the base env's specs: inv(data, specs=env.specs)."
            ) from None
    return nest_like(leaves, data)


def _mapped(chain: Node, specs: FrameSpecs, leaves: Frame, batch: torch.Size) -> Frame:
    plan = resolve(chain, specs).bind()
    for step in (step for step in plan.steps if step.remembered_actions):
        raise TypeError(
            f"The {step.name} maps an action by the steps before it. To see what the env got, "
            "put LastAction() first in the chain, and call that on the data with the env's specs."
        )
    actions: Frame = {}
    for key in plan.after.action_keys:
        spec = plan.after[key]
        if key not in leaves and not is_under(key, NEXT):
            raise MissingKeyError(f"The data has no action {key!r}. Its keys are {list(leaves)}.")
        value = spec.zero(batch) if is_under(key, NEXT) else leaves[key]
        if (value.shape, value.dtype) != (batch + spec.shape, spec.dtype):
            raise ValueError(
                f"{key!r} has shape {tuple(value.shape)} and dtype {value.dtype}, which after the "
                f"batch shape {tuple(batch)} does not fit {spec}."
            )
        actions[key] = as_array(value)
    executor = HostExecutor(plan)
    sent = executor.inverse(actions, executor.no_states())[0]
    kept = {key: x for key, x in leaves.items() if key not in actions or is_under(key, NEXT)}
    return kept | {key: as_tensor(x) for key, x in sent.items() if not is_under(key, NEXT)}
