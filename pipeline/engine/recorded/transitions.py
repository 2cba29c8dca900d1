"""Running a chain on recorded transitions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import as_tensor
from pipeline.engine.draws import Draw, draw_globally
from pipeline.engine.executor import Adapt
from pipeline.engine.modes import restoring_modes
from pipeline.engine.node import Node, running_leaves
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.actions import Whose, env_rows, plan_that_encodes, with_policy_actions
from pipeline.engine.recorded.checks import check_has_history, check_has_learned, check_has_reward
from pipeline.engine.recorded.inverses import changes_actions
from pipeline.engine.recorded.raw_or_not import check_is_not_from_its_env, note_call
from pipeline.engine.recorded.replay import Replay
from pipeline.engine.recorded.sides import is_one_sided, run_by_sides
from pipeline.engine.recorded.specs import float_dtypes, in_dtypes, inferred_specs, plan_for
from pipeline.keys import (
    ACTION,
    CHAIN_ENDS,
    DONE,
    NEXT,
    REWARD,
    STEP_INDEX,
    TIME,
    Frame,
    Key,
    flatten,
    is_under,
    join,
    nest_like,
    time_dim,
)
from pipeline.specs import Composite, FrameSpecs


@restoring_modes
def run_recorded(
    chain: Node,
    data: TensorDictBase,
    specs: FrameSpecs | Composite | None,
    *,
    actions: Whose | None = None,
    pad: bool = False,
    draw: Draw = draw_globally,
    is_raw: bool = False,
    adapt: Adapt | None = None,
) -> TensorDictBase:
    """As ``Transform.forward``. With ``is_raw``, the caller knows that the steps are raw."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"A chain runs on a TensorDict, but got {type(data).__name__}.")
    leaves = flatten(data)
    if specs is None and not is_raw:
        check_is_not_from_its_env(chain, leaves, data.batch_size)
    rows = env_rows(chain, leaves, data.batch_size, specs, actions)
    if rows is not None:
        leaves = in_dtypes(leaves, float_dtypes(chain, leaves, data.ndim, specs))
    runner = chain
    if rows is not None and (plan := plan_that_encodes(chain, leaves, data.ndim, specs)):
        leaves = with_policy_actions(plan, nest_like(leaves, data), rows, pad)
        runner, specs, rows = plan.chain, plan.before, None

    def run(node: Node, given: Frame) -> tuple[Frame, Plan]:
        return _run(node, given, data, specs, pad, replay)

    def replay(plan: Plan) -> Replay:
        if rows is not None and changes_actions(plan):
            raise ValueError(
                "A chain that names one side of a transition cannot also map the env's actions."
            )
        return Replay(plan, draw, adapt=adapt)

    try:
        out = run(runner, leaves)[0]
    except (KeyError, ValueError):
        if specs is not None or not is_one_sided(chain, leaves):
            raise
        out = None
    if out is None:
        axis = data.names.index(TIME) if TIME in data.names else None
        out = run_by_sides(chain, leaves, axis, run)
    note_call(chain, leaves, out, data.batch_size)
    return nest_like({k: x for k, x in out.items() if k not in (STEP_INDEX, CHAIN_ENDS)}, data)


def _run(
    chain: Node,
    leaves: Frame,
    data: TensorDictBase,
    specs: FrameSpecs | Composite | None,
    pad: bool,
    make_replay: Callable[[Plan], Replay],
) -> tuple[Frame, Plan]:
    """Return the transformed leaves, which have the batch dimensions of ``data``, and the plan."""
    encoded = _encoded_actions(chain, leaves)
    if encoded:
        leaves = leaves | {join(NEXT, key): leaves[key] for key in encoded}
        specs = inferred_specs(leaves, data.batch_dims, None, encoded)
    replay = make_replay(plan_for(chain, leaves, data.batch_dims, specs))
    needs = replay.plan.lookback()
    truncator = replay.plan.truncator()
    causes = [need.cause for need in needs.values() if need.cause]
    if truncator and truncator.history != 0:
        causes.append(truncator)
    lagged = [key for key, need in needs.items() if need.steps and key != REWARD]
    is_random = any(step.draws for step in replay.plan.steps)
    axis = None
    if causes or ((lagged or is_random) and TIME in data.names):
        axis = time_dim(data, f"The {causes[0].name}" if causes else "The chain")
        if encoded:
            raise ValueError(
                f"A chain with history cannot also overwrite the action {encoded[0]!r}."
            )
    check_has_reward(replay.plan, leaves, in_order=axis is not None)
    if axis is not None and (causes or lagged) and not pad:
        check_has_history(leaves, axis, causes[0] if causes else None)
    if 0 not in data.batch_size:
        check_has_learned(replay.plan, leaves)
    changed = replay.run(replay.inputs(leaves), tuple(data.batch_size), axis)
    # Without the step before, what is computed from its reward or action is known in "next" alone.
    if axis is None:
        for key in lagged:
            changed.pop(key, None)
    for key in encoded:
        changed.pop(join(NEXT, key), None)
    out = {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in leaves.items()
        if key not in replay.replaced
    }
    out.update({key: as_tensor(value, replay.device_of(key)) for key, value in changed.items()})
    if (NEXT, DONE) in changed:  # The flags are now this chain's, for any that runs after it.
        out.pop(CHAIN_ENDS, None)
    return out, replay.plan


def _encoded_actions(chain: Node, leaves: Frame) -> list[Key]:
    """Return the recorded actions that the chain is told to overwrite, as a one-hot, say.

    They run as if they were observations of both the root and "next".
    """
    written = [key for _, leaf in running_leaves(chain) for key in leaf.bound_keys.writes or ()]
    return [key for key in leaves if is_under(key, ACTION) and key in written]
