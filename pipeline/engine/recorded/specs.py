"""Choosing the specs that a chain resolves against on recorded data."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from pipeline.engine.node import Node, detached, env_of, running_leaves
from pipeline.engine.plan import Plan, resolve
from pipeline.engine.recorded.episodes import has_next
from pipeline.errors import MissingKeyError
from pipeline.keys import (
    ACTION,
    FLAGS,
    MARKS,
    NEXT,
    RAW,
    REWARD,
    VALID,
    Frame,
    Key,
    is_under,
    join,
    path,
    without_next,
)
from pipeline.specs import Composite, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.composite import specs_of_one
from pipeline.specs.frame import chosen_actions

NOT_OBSERVATIONS = {ACTION, NEXT, RAW, REWARD, VALID, *FLAGS, *MARKS}


def last_specs(chain: Node) -> FrameSpecs | None:
    """Return the specs that reach ``chain`` in its env, or else those that it last ran with."""
    first = next((leaf for _, leaf in running_leaves(chain)), None)
    env, live = env_of(chain), None
    if env is not None and first is not None:
        env.resolves()
        live = env.specs_before(chain) or first.input_specs
    return live or chain.input_specs or (None if first is None else first.input_specs)


def float_dtypes(
    chain: Node, leaves: Frame, batch_dims: int, specs: FrameSpecs | Composite | None
) -> dict[Key, torch.dtype]:
    """Return the env's dtypes for a dataset's floats, which are often stored in another width."""
    known = specs if isinstance(specs, FrameSpecs) else last_specs(chain)
    if known is None or known.recorded:
        return {}
    entries = (*known.observation_keys, *chosen_actions(known), REWARD)
    wanted = {key: known[entry] for entry in entries for key in (entry, join(NEXT, entry))}
    return {
        key: spec.dtype
        for key, spec in wanted.items()
        if isinstance(x := leaves.get(key), torch.Tensor)
        and x.shape[batch_dims:] == spec.shape
        and x.is_floating_point()
        and spec.dtype.is_floating_point
    }


def in_dtypes(leaves: Frame, dtypes: dict[Key, torch.dtype]) -> Frame:
    return leaves | {key: leaves[key].to(dtype) for key, dtype in dtypes.items() if key in leaves}


def plan_for(
    chain: Node,
    leaves: Frame,
    batch_dims: int,
    specs: FrameSpecs | Composite | None,
    env_actions: bool = False,
) -> Plan:
    """Resolve ``chain`` for data with these leaves, without disturbing an env that runs it.

    Args:
        env_actions: Whether the data's actions are the env's, and so can stand for its specs.
    """
    env, last, given = env_of(chain), last_specs(chain), None
    if isinstance(specs, Composite):
        given, specs = specs_of_one(specs), None
    elif specs is not None and not isinstance(specs, FrameSpecs):
        raise TypeError(f"specs must be an env's specs or observation_spec, but got {specs!r}.")

    def fitted(specs: FrameSpecs) -> Plan:
        plan = resolve(chain, specs)
        check_fit(plan, leaves, batch_dims, env_actions)
        return plan

    plan = None
    if specs is None and given is None and last is not None and not last.recorded:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            plan = fitted(last)
    is_guess = env_actions and plan is None and specs is None  # The chain is not to remember that.
    plan = plan or fitted(specs or inferred_specs(leaves, batch_dims, given, (), not env_actions))
    _check_actions_known(plan)
    is_new = any(step.transform.input_specs != step.before for step in plan.steps)
    if is_guess or (env is not None and is_new):
        plan = resolve(detached(chain), plan.before)
    return plan.bind()


def inferred_specs(
    leaves: Frame,
    batch_dims: int,
    given: dict[Key, TensorSpec] | None,
    encoded: Sequence[Key] = (),
    recorded: bool = True,
) -> FrameSpecs:
    specs = {
        key: Unbounded(value.shape[batch_dims:], value.device, value.dtype)
        for key, value in leaves.items()
        if isinstance(value, torch.Tensor)
    }
    later = {without_next(key) for key in specs if is_under(key, NEXT) and key != NEXT}
    observations = {
        key: spec
        for key, spec in specs.items()
        if path(key)[0] not in NOT_OBSERVATIONS and (key in later or not later.difference(encoded))
    }
    # What is under "next" alone may be state that the policy carries.
    carried = [
        join(NEXT, k) for k in later if k not in specs and path(k)[0] not in NOT_OBSERVATIONS
    ]
    actions = {key: spec for key, spec in specs.items() if is_under(key, ACTION) or key in carried}
    observations.update({key: actions.pop(key) for key in encoded})
    device = next((spec.device for spec in specs.values()), None)
    return FrameSpecs(given or observations, actions, device=device, recorded=recorded)


def _check_actions_known(plan: Plan) -> None:
    """Raise if a step reads the action behind an inverse, which needs the env's action spec."""
    if not plan.before.recorded:
        return
    reader = None
    for step in plan.steps:
        if reader is not None and step.keys.in_keys_inv:
            raise ValueError(
                f"The {reader.name} reads the action after the {step.name} has mapped it, which "
                "takes the env's action spec. Pass the base env's: chain(data, specs=env.specs)."
            )
        actions = chosen_actions(step.before)
        if not set(actions).isdisjoint(step.keys.in_keys or ()):
            reader = step


def check_fit(plan: Plan, leaves: Frame, batch_dims: int, env_actions: bool) -> None:
    """Raise unless the data has the observations, and whatever else the chain reads."""
    is_whole = has_next(leaves)
    needed: dict[Key, TensorSpec] = {}
    for key in plan.before.observation_keys:
        needed[key] = plan.before[key]
        if is_whole:
            needed[join(NEXT, key)] = plan.before[key]
    declared = {key for step in plan.steps for key in step.keys.in_keys or ()}
    actions = {key for step in plan.steps for key in step.received}
    if env_actions:
        needed.update({key: plan.before[key] for key in chosen_actions(plan.before)})
    elif declared & actions:
        needed.update({key: plan.after[key] for key in plan.after.action_keys})
    if join(NEXT, REWARD) in leaves or (REWARD in declared and is_whole):
        needed[NEXT, REWARD] = plan.before[REWARD]
    for flag in FLAGS:
        needed.update({k: plan.before[flag] for k in (flag, (NEXT, flag)) if k in leaves})
    for key, spec in needed.items():
        if key not in leaves:
            raise MissingKeyError(f"The data has no key {key!r}. Its keys are {list(leaves)}.")
        value = leaves[key]
        if key == (NEXT, REWARD) and value.shape[batch_dims:] in ((), (1,)):
            value = value.new_empty((*[0] * batch_dims, 1), dtype=spec.dtype)  # A replay casts it.
        found = value.shape[batch_dims:], value.dtype, value.device
        if found != (spec.shape, spec.dtype, spec.device):
            raise ValueError(
                f"{key!r} has shape {tuple(value.shape)} and dtype {value.dtype} on "
                f"{value.device}, which after {batch_dims} batch dimensions does not fit {spec}."
            )
