"""Running a chain on recorded transitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase

from pipeline import arrays
from pipeline.arrays import any_true, as_array, as_numpy, as_tensor, take, true_rows
from pipeline.errors import MissingKeyError, NonFiniteError
from pipeline.keys import (
    ACTION,
    ACTION_MASK,
    FIRST,
    FLAGS,
    NEXT,
    RAW,
    REWARD,
    TIME,
    VALID,
    Frame,
    Key,
    flatten,
    is_under,
    join,
    nest,
    path,
    time_dim,
)
from pipeline.specs import Composite, FrameSpecs, TensorSpec, Unbounded
from pipeline.transforms.plan import Plan, bind, resolve
from pipeline.transforms.runner import Received, Runner, States, merge_states
from pipeline.transforms.stage import UPDATE, First

if TYPE_CHECKING:
    from pipeline.transforms.base import Transform

_NOT_OBSERVATIONS = {ACTION, NEXT, RAW, REWARD, VALID, *FLAGS}


def run_recorded(
    chain: Transform,
    data: TensorDictBase,
    specs: FrameSpecs | Composite | None,
    kernels: bool = True,
) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"A chain runs on a TensorDict, but got {type(data).__name__}.")
    leaves = flatten(data)
    encoded = _encoded_actions(chain, leaves)
    if encoded:
        leaves |= {join(NEXT, key): leaves[key] for key in encoded}
        specs = _inferred(leaves, data.batch_dims, None, encoded)
    replay = Replay(plan_for(chain, leaves, data.batch_dims, specs), kernels)
    names = list(data.names)
    needs = replay.plan.lookback()
    truncator = replay.plan.truncator()
    causes = [need.cause for need in needs.values() if need.cause]
    causes += [truncator] if truncator and truncator.transform.history != 0 else []
    lagged = [key for key, need in needs.items() if need.steps and key != REWARD]
    axis = None
    if causes or (lagged and TIME in names):
        axis = time_dim(data, f"The {causes[0].name}" if causes else "The chain")
        if encoded:
            raise ValueError(
                f"A chain with history cannot also overwrite the action {encoded[0]!r}."
            )
    changed = replay.run(replay.inputs(leaves), tuple(data.batch_size), axis)
    # Without the step before, what is computed from its reward or action is known in "next" alone.
    for key in [*(lagged if axis is None else ()), *(join(NEXT, key) for key in encoded)]:
        changed.pop(key, None)
    out = {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in leaves.items()
        if key not in replay.replaced
    }
    out.update({key: as_tensor(value, replay.device_of(key)) for key, value in changed.items()})
    devices = {value.device for value in out.values() if isinstance(value, torch.Tensor)}
    device = data.device if devices == {data.device} else None
    return nest(out, data.batch_size, device, names if any(names) else None)


def _encoded_actions(chain: Transform, leaves: Frame) -> list[Key]:
    """Return the recorded actions that the chain is told to overwrite, as a one-hot, say.

    They run as if they were observations of both the root and "next".
    """
    written = [key for _, leaf in chain._leaves() for key in leaf.out_keys]
    return [key for key in leaves if is_under(key, ACTION) and key in written]


def plan_for(
    chain: Transform, leaves: Frame, batch_dims: int, specs: FrameSpecs | Composite | None
) -> Plan:
    """Resolve ``chain`` for data with these leaves, without disturbing an env that runs it."""
    members = [leaf for _, leaf in chain._leaves()]
    env = members[0]._env() if members else chain._env()
    live = None
    if env is not None:
        env._resolves()
        live = env.base_env.specs if chain is env.transform else members[0].input_specs
    if isinstance(specs, Composite):
        given = {key: spec._unbatched(specs.ndim) for key, spec in specs.items(True, True)}
        specs = _inferred(leaves, batch_dims, given)
    elif specs is not None and not isinstance(specs, FrameSpecs):
        raise TypeError(f"specs must be an env's specs or observation_spec, but got {specs!r}.")
    if specs is not None:
        plan = resolve(chain, specs, commit=False)
        _check_fit(plan, leaves, batch_dims)
    else:
        last = live or chain.input_specs or (members[0].input_specs if members else None)
        try:
            if last is None or last.recorded:
                raise MissingKeyError("There are no specs of an env to go by.")
            plan = resolve(chain, last, commit=False)
            _check_fit(plan, leaves, batch_dims)
        except (KeyError, TypeError, ValueError):
            plan = resolve(chain, _inferred(leaves, batch_dims, None), commit=False)
            _check_fit(plan, leaves, batch_dims)
    if env is not None and any(step.transform.input_specs != step.before for step in plan.steps):
        # A snapshot if other shapes would displace statistics that the env has yet to fill.
        fresh = any(t.statistics and not t.statistics._learned_keys() for t in members)
        return resolve(chain.clone() if fresh else chain.shared_copy(), plan.before)
    bind(chain, plan)
    return plan


def _inferred(
    leaves: Frame, batch_dims: int, given: dict[Key, TensorSpec] | None, encoded: Sequence[Key] = ()
) -> FrameSpecs:
    specs = {
        key: Unbounded(value.shape[batch_dims:], value.device, value.dtype)
        for key, value in leaves.items()
        if isinstance(value, torch.Tensor)
    }
    later = {join(path(key)[1:]) for key in specs if is_under(key, NEXT) and key != NEXT}
    observations = {
        key: spec
        for key, spec in specs.items()
        if path(key)[0] not in _NOT_OBSERVATIONS and (key in later or not later.difference(encoded))
    }
    # What is under "next" alone may be state that the policy carries.
    carried = [
        join(NEXT, k) for k in later if k not in specs and path(k)[0] not in _NOT_OBSERVATIONS
    ]
    actions = {key: spec for key, spec in specs.items() if is_under(key, ACTION) or key in carried}
    observations.update({key: actions.pop(key) for key in encoded})
    device = next((spec.device for spec in specs.values()), None)
    return FrameSpecs(given or observations, actions, device=device, recorded=True)


def _check_fit(plan: Plan, leaves: Frame, batch_dims: int) -> None:
    """Raise unless the data has the observations, and whatever else the chain reads."""
    has_next = any(is_under(key, NEXT) for key in leaves)
    needed: dict[Key, TensorSpec] = {}
    for key in plan.before.observation_keys:
        needed[key] = plan.before[key]
        if has_next:
            needed[join(NEXT, key)] = plan.before[key]
    declared = {key for step in plan.steps for key in step.keys.in_keys or ()}
    actions = {key for step in plan.steps for key in step.received}
    if declared & actions:
        needed.update({key: plan.after[key] for key in plan.after.action_keys})
    if join(NEXT, REWARD) in leaves or (REWARD in declared and has_next):
        needed[NEXT, REWARD] = plan.before[REWARD]
    for flag in FLAGS:
        needed.update({k: plan.before[flag] for k in (flag, (NEXT, flag)) if k in leaves})
    for key, spec in needed.items():
        if key not in leaves:
            raise MissingKeyError(f"The data has no key {key!r}. Its keys are {list(leaves)}.")
        value = leaves[key]
        if (value.shape[batch_dims:], value.dtype, value.device) != (
            spec.shape,
            spec.dtype,
            spec.device,
        ):
            raise ValueError(
                f"{key!r} has shape {tuple(value.shape)} and dtype {value.dtype} on "
                f"{value.device}, which after {batch_dims} batch dimensions does not fit {spec}."
            )


class Replay:
    """Runs a plan on flat transitions, whose keys are those of the data and values are arrays."""

    def __init__(self, plan: Plan, kernels: bool = True) -> None:
        self.plan = plan
        self.runner = Runner(plan, kernels)
        self._root_in = plan.before.observation_keys
        self._root_out = plan.after.observation_keys
        self.replaced = {k for key in self._root_in for k in (key, join(NEXT, key))}
        self._writes_reward = any(REWARD in step.writes for step in plan.steps)
        self._writes_flags = any(flag in step.writes for step in plan.steps for flag in FLAGS)
        actions = {key for step in plan.steps for key in step.received}
        self._reads_actions = any(
            not actions.isdisjoint(step.reads) and stage.run
            for step, stage in zip(plan.steps, self.runner.stages)
        )

    def device_of(self, key: Key) -> torch.device:
        return self.plan.after[join(path(key)[1:]) if is_under(key, NEXT) else key].device

    def inputs(self, leaves: Frame) -> Frame:
        """Return the leaves that the chain needs, as frame values."""
        wanted = {*self.replaced, *self.plan.after.action_keys, (NEXT, REWARD)}
        data = {key: as_array(value) for key, value in leaves.items() if key in wanted}
        flags = [VALID, *FLAGS, *((NEXT, flag) for flag in FLAGS)]
        return data | {key: as_numpy(leaves[key]) for key in flags if key in leaves}

    def run(self, data: Frame, batch: tuple[int, ...], axis: int | None) -> Frame:
        """Return the entries that the chain writes. ``axis`` is time, if the order matters."""
        has_next = any(is_under(key, NEXT) for key in data)
        if axis is None or 0 in batch:
            root, states = self.start(data, batch)
            following = self.advance(data, batch, states)[0] if has_next else None
            out = self.outputs(root, following, data)
            return {key: arrays.copy(value) for key, value in out.items()}
        return self._scan(data, batch, axis, has_next)

    def start(self, step: Frame, batch: tuple[int, ...]) -> tuple[Frame, States]:
        """Run the root of a transition as a first frame."""
        frame = self._frame(step, batch, ())
        frame[FIRST] = np.ones((*batch, 1), bool)
        return self.runner.forward(frame, self.runner.no_states(), True, {}, UPDATE)

    def advance(
        self, step: Frame, batch: tuple[int, ...], states: States, prefix: tuple[str, ...] = (NEXT,)
    ) -> tuple[Frame, States]:
        """Run the ``"next"`` of a transition."""
        frame = self._frame(step, batch, prefix)
        received: Received = {}
        after = self.plan.after
        if self._reads_actions and all(key in step for key in after.action_keys):
            sent, received = self.runner.inverse({key: step[key] for key in after.action_keys})
            frame.update(sent)
        first: First = None
        if prefix and VALID in step and any_true(filler := ~step[VALID]):
            frame[FIRST], first = filler, true_rows(filler) if batch else True
            for key in (REWARD, *self.plan.before.action_keys):
                frame[key] = arrays.put(frame[key], first if batch else ..., 0)
        return self.runner.forward(frame, states, first, received, UPDATE)

    def outputs(self, root: Frame, following: Frame | None, data: Frame) -> Frame:
        out = {key: root[key] for key in self._root_out}
        if following is not None:
            keys = [*self._root_out]
            keys += [REWARD] if self._writes_reward and (NEXT, REWARD) in data else []
            keys += [f for f in FLAGS if self._writes_flags and (NEXT, f) in data]
            out.update({join(NEXT, key): following[key] for key in keys})
        return out

    def _frame(self, step: Frame, batch: tuple[int, ...], prefix: tuple[str, ...]) -> Frame:
        specs = self.plan.before
        frame = {key: step[join(prefix, key)] for key in self._root_in}
        for key in (REWARD, *specs.action_keys, ACTION_MASK):
            if key in specs:
                known = key == REWARD and prefix and (NEXT, REWARD) in step
                frame[key] = step[NEXT, REWARD] if known else specs[key]._zeros(batch)
        unset = frame[FIRST] = np.zeros((*batch, 1), bool)
        frame.update(zip(FLAGS, _flags(step, prefix, unset)))
        return frame

    def _scan(self, data: Frame, batch: tuple[int, ...], axis: int, has_next: bool) -> Frame:
        rows_shape = batch[:axis] + batch[axis + 1 :]
        before_time = (slice(None),) * axis
        out: Frame = {}
        root: Frame = {}
        previous: Frame = {}
        states: States = []
        for t in range(batch[axis]):
            step = take(data, (*before_time, t, ...))
            try:
                if t == 0:
                    root, states = self.start(step, rows_shape)
                else:
                    unset = np.zeros((*rows_shape, 1), bool)
                    starts = _flags(previous, (NEXT,) if has_next else (), unset)[0]
                    if has_next:
                        starts = starts & step[VALID] if VALID in step else starts
                        self._check_continues(previous, step, starts, t)
                    else:
                        root, states = self.advance(step, rows_shape, states, ())
                    if any_true(starts):
                        root, states = self._restart(step, starts, root, states)
                following = None
                if has_next:
                    following, states = self.advance(step, rows_shape, states)
            except NonFiniteError as error:
                row = (*error.row[:axis], t, *error.row[axis:])
                raise NonFiniteError(error.key, row, error.advice) from None
            for key, value in self.outputs(root, following, data).items():
                if t == 0:
                    out[key] = arrays.empty(value, (*batch, *value.shape[len(rows_shape) :]))
                out[key][(*before_time, t)] = value
            root, previous = following or root, step
        return out

    def _restart(
        self, step: Frame, starts: np.ndarray, root: Frame, states: States
    ) -> tuple[Frame, States]:
        if starts.all():
            return self.start(step, starts.shape[:-1])
        rows = true_rows(starts)
        first, fresh = self.start(take(step, rows), rows[0].shape)
        return arrays.merge(root, rows, first), merge_states(states, rows, fresh)

    def _check_continues(self, previous: Frame, step: Frame, starts: np.ndarray, t: int) -> None:
        for key in self._root_in:
            old, new = previous[join(NEXT, key)], step[key]
            differs = as_numpy((old != new) & ((old == old) | (new == new)))
            if (differs.reshape(*starts.shape[:-1], -1) & ~starts).any():
                raise ValueError(
                    f'Along "time", {key!r} at step {t} differs from "next" of step {t - 1}, '
                    "although no episode ends there. A chain with history needs consecutive "
                    'steps: keep them in order, and mark a cut with "done" and "truncated".'
                )


def _flags(step: Frame, prefix: tuple[str, ...], unset: np.ndarray) -> tuple[Any, Any, Any]:
    """Return the three flags. A lone ``done`` counts as a termination."""
    done, terminated, truncated = (step.get(join(prefix, flag)) for flag in FLAGS)
    if done is not None and terminated is not None and truncated is not None:
        return done, terminated, truncated
    if truncated is None:
        truncated = unset if done is None or terminated is None else done & ~terminated
    if terminated is None:
        terminated = unset if done is None else done & ~truncated
    return terminated | truncated, terminated, truncated
