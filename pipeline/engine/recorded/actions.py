"""Telling whose the recorded actions are, and bringing the env's into the policy's units."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.arrays import where
from pipeline.engine.draws import draw_as_deployed
from pipeline.engine.node import Node, defined_hooks, is_fitted, running_leaves
from pipeline.engine.plan import Plan, describe
from pipeline.engine.recorded.checks import check_has_history, check_has_later_steps
from pipeline.engine.recorded.inverses import changes_actions
from pipeline.engine.recorded.routes import Route
from pipeline.engine.recorded.sides import is_one_sided
from pipeline.engine.recorded.specs import last_specs, plan_for
from pipeline.keys import ACTION, CHAIN_ENDS, ENV_ACTION, Frame, Key, flatten, is_under, time_dim
from pipeline.specs import Composite, FrameSpecs
from pipeline.specs.frame import chosen_actions

Whose = Literal["env", "policy"]
Specs = FrameSpecs | Composite | None


def check_whose(actions: object) -> None:
    if not (actions is None or (isinstance(actions, str) and actions in ("env", "policy"))):
        raise ValueError(f'actions must be "env" or "policy", but got {actions!r:.80}.')


def env_rows(
    chain: Node, leaves: Frame, batch: torch.Size, specs: Specs, actions: Whose | None
) -> Tensor | None:
    """Return as ``[*batch, 1]`` the steps whose actions are the env's, or None if none is."""
    check_whose(actions)
    if actions is None and ENV_ACTION in leaves:
        return leaves[ENV_ACTION] if leaves[ENV_ACTION].any() else None
    if actions == "env" or (actions is None and must_be_envs(chain, leaves, len(batch), specs)):
        return torch.ones((*batch, 1), dtype=torch.bool)
    return None


def has_source(keys: Container[Key]) -> bool:
    """Whether steps show whose their actions are. Those under "raw" have a policy's."""
    return ENV_ACTION in keys or CHAIN_ENDS in keys


def fits_actions(leaf: Node) -> bool:
    return is_fitted(leaf) and bool(leaf.declared_keys.in_keys_inv)


def must_be_envs(chain: Node, leaves: Frame, batch_dims: int, specs: Specs) -> bool:
    """Whether actions without ``ENV_ACTION`` are the env's. Raise where that cannot be told."""
    if not _are_no_chunks(chain, leaves, batch_dims, specs):
        check_has_source(chain, leaves)
        return False
    if CHAIN_ENDS in leaves:  # They are a policy's, perhaps from before the chain had chunks.
        _ask_whose(chain, _maps_single_actions)
    return True


def check_has_source(chain: Node, leaves: Frame) -> None:
    """A chain that fits actions is as likely to be given a dataset as the steps of its policy."""
    if not has_source(leaves) and any(is_under(key, ACTION) for key in leaves):
        _ask_whose(chain, fits_actions)


def _maps_single_actions(leaf: Node) -> bool:
    maps = leaf.declared_keys.in_keys_inv or "inverse" in defined_hooks(type(leaf))
    return bool(maps) and not leaf.chunk_length


def _ask_whose(chain: Node, would_map: Callable[[Node], bool]) -> None:
    for place, leaf in running_leaves(chain):
        if would_map(leaf):
            raise ValueError(
                f"The {describe(place, leaf)} maps actions, and the data does not say on which "
                'side of it they are. Pass actions="env" for those that the env got, or '
                'actions="policy" for those that a policy gave this chain.'
            )


def _are_no_chunks(chain: Node, leaves: Frame, batch_dims: int, specs: Specs) -> bool:
    """Whether the chain takes chunks of actions, and the data's shapes show that it has none."""
    chunking = [(place, leaf) for place, leaf in running_leaves(chain) if leaf.chunk_length]
    if not chunking:
        return False
    known = specs if isinstance(specs, FrameSpecs) else last_specs(chain)
    if known is not None and not known.recorded:
        shapes = {key: x.shape[batch_dims:] for key, x in leaves.items()}
        return all(shapes.get(key) == known[key].shape for key in chosen_actions(known))
    place, leaf = chunking[-1]
    actions = {key: x for key, x in leaves.items() if is_under(key, ACTION)}
    for key, x in actions.items():
        is_vector = x.is_floating_point() and x.ndim == batch_dims + 1
        if x.shape[batch_dims:][:1] == (leaf.chunk_length,) and not is_vector:
            raise ValueError(
                f"{key!r} has shape {tuple(x.shape[batch_dims:])}, so it may be a chunk for the "
                f'{describe(place, leaf)} already. Pass actions="policy" if it is, and otherwise '
                'actions="env".'
            )
    return bool(actions)


def plan_that_encodes(chain: Node, leaves: Frame, batch_dims: int, specs: Specs) -> Plan | None:
    """Return the plan for data with the env's actions, or None if those are the policy's too."""
    failure = None
    try:
        if not changes_actions(plan_for(chain, leaves, batch_dims, specs)):
            return None
    except (KeyError, ValueError) as error:
        if is_one_sided(chain, leaves):
            return None
        failure = str(error)
    try:
        plan = plan_for(chain, leaves, batch_dims, specs, env_actions=True)
    except ValueError as error:
        if isinstance(specs, FrameSpecs) or str(error) == failure:
            raise
        raise ValueError(
            f"{error} The data's actions are the env's, and bringing them into the policy's units "
            "may take that env's specs: pass specs=env.base_env.specs."
        ) from None
    if not chosen_actions(plan.before):
        return None
    _check_hides_later_actions(plan)
    return plan


def _check_hides_later_actions(plan: Plan) -> None:
    chunking = next((step for step in plan.steps if step.transform.chunk_length), None)
    if chunking is None:
        return
    for step in plan.steps[plan.steps.index(chunking) + 1 :]:
        if step.writes and not step.received.keys().isdisjoint(step.keys.in_keys or ()):
            raise ValueError(
                f"The {step.name} reads a chunk of recorded actions, which holds those that the "
                f"policy has yet to take. Put it before the {chunking.name}."
            )


def with_policy_actions(plan: Plan, data: TensorDictBase, rows: Tensor, pad: bool) -> Frame:
    """Return the leaves of ``data``, with the actions in these rows as the policy's."""
    leaves, route = flatten(data), Route(plan, draw_as_deployed)
    if route.needs_history or route.steps_ahead:
        cause = next(step for step in plan.steps if step.remembers)
        axis, episodes = time_dim(data, f"The {cause.name}"), route.episodes_in(data)
        episodes.check_in_order()
        if route.needs_history and not pad:
            check_has_history(leaves, axis, cause)
        if route.steps_ahead and not pad:
            check_has_later_steps(episodes, cause)
    return with_taken(plan, leaves, route.taken(data, leaves, 0), rows)


def with_taken(plan: Plan, leaves: Frame, taken: Frame, rows: Tensor) -> Frame:
    """Put what a ``Route`` has found for all steps into those whose actions were the env's."""
    sent, chosen = chosen_actions(plan.before), chosen_actions(plan.after)
    taken = {k: x for k, x in taken.items() if k in chosen or k not in plan.after.action_keys}
    if not rows.all():
        keep_shapes = all(k in sent and plan.before[k].shape == plan.after[k].shape for k in chosen)
        if not keep_shapes or any(leaves[k].dtype != taken[k].dtype for k in chosen):
            raise ValueError(
                f"{ENV_ACTION!r} says that some actions are the policy's, but all have the form of "
                'the env\'s. If they are, pass actions="env".'
            )
        taken |= {key: where(rows, taken[key], leaves[key]) for key in chosen}
    marks = {ENV_ACTION: torch.zeros_like(leaves[ENV_ACTION])} if ENV_ACTION in leaves else {}
    return {key: x for key, x in leaves.items() if key not in sent} | taken | marks
