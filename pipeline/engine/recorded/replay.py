"""Stepping a plan through recorded transitions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from pipeline.arrays.rows import ALL, Index, Rows, rows_where
from pipeline.arrays.values import Array, any_true, as_array, as_numpy, as_tensor, copy, empty, take
from pipeline.engine.draws import Draw, draw_globally
from pipeline.engine.executor import Adapt, Executor
from pipeline.engine.node import State
from pipeline.engine.plan import Plan
from pipeline.engine.work import Received
from pipeline.errors import NonFiniteError
from pipeline.keys import (
    ACTION_MASK,
    CHAIN_ENDS,
    DONE,
    ENDINGS,
    FIRST,
    FLAGS,
    NEXT,
    REWARD,
    STEP_INDEX,
    TERMINATED,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    Key,
    is_under,
    join,
    path,
)
from pipeline.specs.spec import host_zeros

States = Sequence[State]


class Replay:
    """Runs a plan on flat transitions, whose keys are those of the data and values are arrays.

    Steps that come without the earlier ones of their episode are run as if it began with them.

    Args:
        learns: Let the transforms that are not frozen learn, as they would in an env.
    """

    def __init__(
        self,
        plan: Plan,
        draw: Draw = draw_globally,
        learns: bool = False,
        adapt: Adapt | None = None,
    ) -> None:
        self.plan, self._learns = plan, learns
        self.executor = Executor(plan, draw=draw, adapt=adapt)
        self._root_in = plan.before.observation_keys
        self._root_out = plan.after.observation_keys
        self.replaced = {k for key in self._root_in for k in (key, join(NEXT, key))}
        self._writes_reward = any(REWARD in step.writes for step in plan.steps)
        self._writes_flags = any(step.writes_flags for step in plan.steps)
        actions = {key for step in plan.steps for key in step.received}
        self._reads_actions = any(
            not actions.isdisjoint(step.reads) and step.hooks - {"inverse"} for step in plan.steps
        )

    def device_of(self, key: Key) -> torch.device:
        return self.plan.after[join(path(key)[1:]) if is_under(key, NEXT) else key].device

    def inputs(self, leaves: Frame) -> Frame:
        """Return the leaves that the chain needs, as frame values."""
        wanted = {*self.replaced, *self.plan.after.action_keys, (NEXT, REWARD)}
        data = {key: as_array(value) for key, value in leaves.items() if key in wanted}
        flags = [VALID, STEP_INDEX, CHAIN_ENDS, *FLAGS, *((NEXT, flag) for flag in FLAGS)]
        return data | {key: as_numpy(leaves[key]) for key in flags if key in leaves}

    def run(self, data: Frame, batch: tuple[int, ...], axis: int | None) -> Frame:
        """Return the entries that the chain writes. ``axis`` is time, if the order matters."""
        has_next = any(is_under(key, NEXT) for key in data)
        if axis is None or 0 in batch:
            root, states = self.start(data, batch)
            following = self.advance(data, batch, states)[0] if has_next else None
            out = self.outputs(root, following, data)
            return {key: copy(value) for key, value in out.items()}
        return self._scan(data, batch, axis, has_next)

    def start(self, step: Frame, batch: tuple[int, ...]) -> tuple[Frame, States]:
        """Run the root of a transition as a first frame."""
        frame = self._frame(step, batch, ())
        frame[FIRST] = np.ones((*batch, 1), bool)
        if self._learns and VALID in step:
            frame[DONE] = frame[TERMINATED] = frame[DONE] | ~step[VALID]
        return self.executor.forward(frame, self.executor.no_states, ALL, {}, learns=self._learns)

    def advance(
        self, step: Frame, batch: tuple[int, ...], states: States, prefix: tuple[str, ...] = (NEXT,)
    ) -> tuple[Frame, States]:
        """Run the ``"next"`` of a transition."""
        frame = self._frame(step, batch, prefix)
        received: Received = {}
        after = self.plan.after
        if self._reads_actions and all(key in step for key in after.action_keys):
            actions = {key: step[key] for key in after.action_keys}
            sent, received = self.executor.inverse(actions, states)
            frame.update(sent)
        first: Rows | None = None
        if prefix and VALID in step and (first := rows_where(fillers := ~step[VALID])):
            frame[FIRST] = fillers
            for key in (REWARD, *self.plan.before.action_keys):
                frame[key] = first.zeroed(frame[key])
        if not (prefix and CHAIN_ENDS in step and any_true(step[CHAIN_ENDS])):
            return self.executor.forward(frame, states, first, received, learns=self._learns)
        # The chain gets the flags as the env gave them. Its episode has ended all the same.
        recorded = {flag: frame[flag] for flag in FLAGS}
        frame |= _without_ends(frame, step[CHAIN_ENDS])
        frame, states = self.executor.forward(frame, states, first, received, learns=self._learns)
        return frame | {flag: _either(frame[flag], x) for flag, x in recorded.items()}, states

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
                frame[key] = step[NEXT, REWARD] if known else host_zeros(specs[key], batch)
        unset = frame[FIRST] = np.zeros((*batch, 1), bool)
        frame.update(zip(FLAGS, _flags(step, prefix, unset)))
        return frame

    def _scan(self, data: Frame, batch: tuple[int, ...], axis: int, has_next: bool) -> Frame:
        rows_shape = batch[:axis] + batch[axis + 1 :]
        before_time = (slice(None),) * axis
        unindexed = {key: value for key, value in data.items() if key != STEP_INDEX}
        out: Frame = {}
        root: Frame = {}
        previous: Frame = {}
        states: States = []
        all_breaks = index_breaks(data, batch, axis)
        for t in range(batch[axis]):
            step = take(unindexed, (*before_time, t, ...))
            try:
                if t == 0:
                    root, states = self.start(step, rows_shape)
                else:
                    unset = np.zeros((*rows_shape, 1), bool)
                    starts = _flags(previous, (NEXT,) if has_next else (), unset)[0]
                    breaks = all_breaks[t]
                    if has_next:
                        jumps = self._jumps(previous, step, rows_shape)
                        if VALID in step:  # A filler's root is new only if its world was reset.
                            starts = starts & np.any([step[VALID], *jumps.values()], 0)
                            breaks = breaks & np.any([previous[VALID], *jumps.values()], 0)
                        starts = starts | breaks
                        _check_continues(jumps, starts, t)
                    else:
                        # The action that led to this root is the one of the step before.
                        led = {k: previous[k] for k in self.plan.after.action_keys if k in previous}
                        root, states = self.advance(step | led, rows_shape, states, ())
                        starts = starts | breaks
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
                    out[key] = empty(value, (*batch, *value.shape[len(rows_shape) :]))
                out[key][(*before_time, t)] = value
            root, previous = following or root, step
        return out

    def _restart(
        self, step: Frame, starts: np.ndarray, root: Frame, states: States
    ) -> tuple[Frame, States]:
        if starts.all():
            return self.start(step, starts.shape[:-1])
        rows = Index(starts)
        try:
            first, fresh = self.start(rows.take(step), rows.indices[0].shape)
        except NonFiniteError as error:
            raise rows.renumbered(error) from None
        root, *merged = rows.merged([root, *states], [first, *fresh])
        return root, merged

    def _jumps(self, previous: Frame, step: Frame, batch: tuple[int, ...]) -> Frame:
        """Return for each observation the rows in which the root is not the "next" before it."""
        jumps = {}
        for key in self._root_in:
            old, new = previous[join(NEXT, key)], step[key]
            differs = as_numpy((old != new) & ((old == old) | (new == new)))
            jumps[key] = differs.reshape(*batch, -1).any(-1, keepdims=True)
        return jumps


def can_follow(earlier: Array, index: Array) -> Array:
    """Whether a step of this index can come after one of the earlier. Either may be unknown."""
    return (index < 0) | ((index > 0) & ((earlier == index - 1) | (earlier < 0)))


def index_breaks(data: Frame, batch: tuple[int, ...], axis: int) -> np.ndarray:
    """Return, with time first, the steps whose indices show that they follow on from no step."""
    unknown = np.full((*batch, 1), UNKNOWN_INDEX)
    index = np.moveaxis(as_numpy(data.get(STEP_INDEX, unknown)), axis, 0)
    return np.concatenate([index[:1] >= 0, ~can_follow(index[:-1], index[1:])])


def _without_ends(frame: Frame, ends: np.ndarray) -> Frame:
    terminated, truncated = (frame[flag] & ~ends[..., i, None] for i, flag in enumerate(ENDINGS))
    return dict(zip(FLAGS, (terminated | truncated, terminated, truncated)))


def _either(flag: Array, recorded: np.ndarray) -> Array:
    return flag | (recorded if type(flag) is np.ndarray else as_tensor(recorded, flag.device))


def _check_continues(jumps: Frame, starts: np.ndarray, t: int) -> None:
    if key := next((key for key, rows in jumps.items() if any_true(rows & ~starts)), None):
        raise ValueError(
            f'Along "time", {key!r} at step {t} differs from "next" of step {t - 1}, '
            "although no episode ends there. A chain with history needs consecutive "
            'steps: keep them in order, and mark a cut with "done" and "truncated".'
        )


def _flags(step: Frame, prefix: tuple[str, ...], unset: np.ndarray) -> tuple[Array, ...]:
    """Return the three flags. A lone ``done`` counts as a termination."""
    done, terminated, truncated = (step.get(join(prefix, flag)) for flag in FLAGS)
    if done is not None and terminated is not None and truncated is not None:
        return done, terminated, truncated
    if truncated is None:
        truncated = unset if done is None or terminated is None else done & ~terminated
    if terminated is None:
        terminated = unset if done is None else done & ~truncated
    return terminated | truncated, terminated, truncated
