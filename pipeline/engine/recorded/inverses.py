"""Mapping recorded actions from the policy's side of a chain to the env's."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from pipeline.engine.draws import draw_globally
from pipeline.engine.executor import Executor
from pipeline.engine.modes import restoring_modes
from pipeline.engine.node import Node, declare_keys, detached, running_leaves
from pipeline.engine.plan import Plan, Step, describe, resolve
from pipeline.engine.recorded.checks import check_has_history, check_is_fitted
from pipeline.engine.recorded.routes import Route, pad_key, with_carried
from pipeline.engine.recorded.specs import last_specs
from pipeline.errors import MissingKeyError
from pipeline.keys import (
    CHAIN_ENDS,
    DONE,
    ENV_ACTION,
    NEXT,
    Frame,
    Key,
    Keys,
    flatten,
    is_under,
    nest,
    nest_like,
    time_dim,
)
from pipeline.specs import Bounded, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.frame import chosen_actions


@restoring_modes
def run_inverse(chain: Node, data: TensorDictBase, specs: FrameSpecs | None) -> TensorDictBase:
    if not isinstance(data, TensorDictBase) or not isinstance(specs, (FrameSpecs, type(None))):
        raise TypeError("inv takes a TensorDict, and perhaps an env's specs.")
    given, specs = flatten(data), specs or last_specs(chain)
    if specs is not None and not specs.recorded:
        result = _mapped(detached(chain), specs, data.clone())
    else:
        result = _mapped_without_specs(chain, data.clone())
    if ENV_ACTION not in given and CHAIN_ENDS not in given:
        return result
    tensors = {key: x for key, x in flatten(result).items() if isinstance(x, torch.Tensor)}
    were_envs = ENV_ACTION in given and given[ENV_ACTION].any()
    if were_envs and not all(_is_same(x, given.get(k)) for k, x in tensors.items()):
        raise ValueError(
            "The data says that its actions are the env's already. If you have put the policy's "
            f"in their place, pass data.exclude({ENV_ACTION!r})."
        )
    mark = given[ENV_ACTION if ENV_ACTION in given else CHAIN_ENDS]
    return result.set(ENV_ACTION, mark.new_ones(*data.shape, 1))


def _is_same(x: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and x.shape == other.shape and bool(((x == other) | (x != x)).all())


def _mapped_without_specs(chain: Node, data: TensorDictBase) -> TensorDictBase:
    for position, node in reversed(list(running_leaves(chain))):
        given: dict[Key, TensorSpec] = {
            key: Unbounded(x.shape[data.ndim :], x.device, x.dtype)
            for key, x in flatten(data).items()
            if isinstance(x, torch.Tensor)
        }
        try:
            if sent := node.guess_env_actions(given):
                data = _mapped(
                    _on_actions_alone(node, node.declared_keys), _specs_of_actions(sent), data
                )
        except ValueError as error:
            raise ValueError(
                f"Without an env, the {describe(position, node)} cannot map actions. "
                f"{error} Pass the base env's specs: inv(data, specs=env.specs)."
            ) from None
    return data


def _on_actions_alone(node: Node, keys: Keys) -> Node:
    copy = detached(node)
    declare_keys(copy, keys._replace(in_keys=(), out_keys=()))
    return copy


def _specs_of_actions(actions: dict[Key, TensorSpec]) -> FrameSpecs:
    return FrameSpecs({}, actions, device=next(iter(actions.values())).device)


def changes_actions(plan: Plan) -> bool:
    """Whether a valid action of the env's means something else to the policy."""
    for step in plan.steps:
        named = step.keys.in_keys_inv or step.transform.declared_keys.in_keys_inv
        may_map = chosen_actions(step.before) and (named or "inverse" in step.hooks)
        if may_map and not _passes_on_valid_actions(step):
            return True
    return False


def _passes_on_valid_actions(step: Step) -> bool:
    if step.transform.statistics is not None:  # What it does today may not last.
        return False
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
        mapped = flatten(_mapped(detached(step.transform), specs, nest(valid, batch)))
    except (KeyError, TypeError, ValueError):
        return False
    return all(key in mapped and mapped[key].equal(value) for key, value in valid.items())


def _mapped(chain: Node, specs: FrameSpecs, data: TensorDictBase) -> TensorDictBase:
    plan, leaves = resolve(chain, specs).bind(), flatten(data)
    check_is_fitted(plan)
    chosen = chosen_actions(plan.after)
    for key in chosen:
        if key not in leaves:
            raise MissingKeyError(f"The data has no action {key!r}. Its keys are {list(leaves)}.")
        value, spec = leaves[key], plan.after[key]
        if (value.shape, value.dtype) != (data.shape + spec.shape, spec.dtype):
            raise ValueError(
                f"{key!r} has shape {tuple(value.shape)} and dtype {value.dtype}, which after the "
                f"batch shape {tuple(data.shape)} does not fit {spec}."
            )
    actions = {key: leaves.pop(key) for key in chosen}
    for stage in reversed([stage for stage in Executor(plan).stages if stage.inward]):
        step, actions = stage.step, with_carried(actions, stage.step.after)
        chunks = step.keys.action_pairs if step.transform.chunk_length else ()
        # A dataset's chunks overlap, so the first action of each is that of its step.
        are_padded = [leaves.pop(pad_key(chunk), None) is not None for _, chunk in chunks]
        if chunks and (all(are_padded) or step.history == 0):
            firsts = {key: actions.pop(chunk).select(data.ndim, 0) for key, chunk in chunks}
            actions |= firsts
        elif step.remembers:
            actions = _played(step, actions, data)
        else:
            actions = stage.sent(actions, None)
    return nest_like(leaves | {k: x for k, x in actions.items() if not is_under(k, NEXT)}, data)


def _played(step: Step, actions: Frame, data: TensorDictBase) -> Frame:
    """Return what a step sends on that remembers the actions before."""
    if step.steering_keys or step.draws:
        raise TypeError(
            f"The {step.name} maps an action by observations or by chance. To see what the env "
            "got, put LastAction() first in the chain, and call that on the data with the env's "
            "specs."
        )
    axis = time_dim(data, f"The {step.name}")
    check_has_history(flatten(data), axis, step)
    plan = resolve(
        _on_actions_alone(step.transform, step.keys), _specs_of_actions(step.sent)
    ).bind()
    return Route(plan, draw_globally).passage(data, actions, 1).levels[0]
