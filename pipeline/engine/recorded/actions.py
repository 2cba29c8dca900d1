"""Mapping recorded actions from the policy's side of a chain to the env's."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import as_array, as_tensor
from pipeline.engine.executor import Executor
from pipeline.engine.modes import restoring_modes
from pipeline.engine.node import Node, declare_keys, detached, running_leaves
from pipeline.engine.plan import Plan, Step, describe, resolve
from pipeline.engine.recorded.specs import last_specs
from pipeline.errors import MissingKeyError
from pipeline.keys import DONE, ENV_ACTION, NEXT, Frame, Key, flatten, is_under, nest_like
from pipeline.specs import Bounded, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.frame import chosen_actions


@restoring_modes
def run_inverse(chain: Node, data: TensorDictBase, specs: FrameSpecs | None) -> TensorDictBase:
    if not isinstance(data, TensorDictBase) or not isinstance(specs, (FrameSpecs, type(None))):
        raise TypeError("inv takes a TensorDict, and perhaps an env's specs.")
    leaves, specs = flatten(data.clone()), specs or last_specs(chain)
    if has_env_actions(leaves):
        raise ValueError(
            "The data says that its actions are the env's already. If you have put the policy's "
            f"in their place, pass data.exclude({ENV_ACTION!r})."
        )
    if specs is not None and not specs.recorded:
        return nest_like(_mapped(detached(chain), specs, leaves, data.shape), data)
    for position, node in reversed(list(running_leaves(chain))):
        given: dict[Key, TensorSpec] = {
            key: Unbounded(x.shape[data.ndim :], x.device, x.dtype)
            for key, x in leaves.items()
            if isinstance(x, torch.Tensor)
        }
        try:
            if sent := node.guess_env_actions(given):
                guessed = FrameSpecs({}, sent, device=next(iter(sent.values())).device)
                leaves = _mapped(_on_actions_alone(node), guessed, leaves, data.shape)
        except ValueError as error:
            raise ValueError(
                f"Without an env, the {describe(position, node)} cannot map actions. "
                f"{error} Pass the base env's specs: inv(data, specs=env.specs)."
            ) from None
    return nest_like(leaves, data)


def _on_actions_alone(node: Node) -> Node:
    copy = detached(node)
    declare_keys(copy, node.declared_keys._replace(in_keys=(), out_keys=()))
    return copy


def has_env_actions(leaves: Frame) -> bool:
    return ENV_ACTION in leaves and bool(leaves[ENV_ACTION].any())


def first_to_change_actions(plan: Plan) -> Step | None:
    """Return the first step after which a valid action of the env's means something else."""
    for step in plan.steps:
        named = step.keys.in_keys_inv or step.transform.declared_keys.in_keys_inv
        may_map = chosen_actions(step.before) and (named or "inverse" in step.hooks)
        if may_map and not _passes_on_valid_actions(step):
            return step
    return None


def check_keeps_env_actions(changing: Step | None) -> None:
    if changing is not None:
        raise ValueError(
            f"The data's actions are the env's, and the {changing.name} gives the policy others. "
            "Use a chain without it on this data. If you have brought the actions into the "
            f"policy's units, or do not use them, pass data.exclude({ENV_ACTION!r})."
        )


def _passes_on_valid_actions(step: Step) -> bool:
    specs, batch = step.before, torch.Size([16])
    if specs.recorded:  # The bounds are unknown. Any that are not -1 and 1 will show a scaling.
        sent = {
            key: Bounded(-3, 5, spec.shape, spec.device, spec.dtype)
            if spec.dtype.is_floating_point
            else spec
            for key, spec in step.sent.items()
        }
        seen = {key: specs[key] for key in specs.observation_keys}
        specs = FrameSpecs(seen, sent, device=specs[DONE].device)
    generator = torch.Generator().manual_seed(0)
    valid: Frame = {
        key: specs[key].rand(batch, generator=generator) for key in chosen_actions(specs)
    }
    try:
        mapped = _mapped(detached(step.transform), specs, valid, batch)
    except (KeyError, TypeError, ValueError):
        return False
    return all(key in mapped and mapped[key].equal(value) for key, value in valid.items())


def _mapped(chain: Node, specs: FrameSpecs, leaves: Frame, batch: torch.Size) -> Frame:
    plan = resolve(chain, specs).bind()
    if step := next((step for step in plan.steps if step.remembers), None):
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
    executor = Executor(plan)
    sent = executor.inverse(actions, executor.no_states)[0]
    kept = {key: x for key, x in leaves.items() if key not in actions or is_under(key, NEXT)}
    return kept | {key: as_tensor(x) for key, x in sent.items() if not is_under(key, NEXT)}
