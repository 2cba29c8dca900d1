"""Stepping a plan through recorded transitions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from pipeline.arrays import cast
from pipeline.arrays.rows import ALL, Rows, rows_where
from pipeline.arrays.values import Array, any_true, as_array, as_numpy, as_tensor, copy, empty, take
from pipeline.engine.draws import Draw, draw_globally
from pipeline.engine.executor import Adapt, Executor
from pipeline.engine.node import State
from pipeline.engine.plan import Plan
from pipeline.engine.recorded.episodes import Episodes, has_next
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
    VALID,
    Frame,
    Key,
    join,
    without_next,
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
        self.reads_actions = plan.reads_actions

    def device_of(self, key: Key) -> torch.device:
        return self.plan.after[without_next(key)].device

    def inputs(self, leaves: Frame) -> Frame:
        """Return the leaves that the chain needs, as frame values."""
        wanted = {*self.replaced, *self.plan.after.action_keys, (NEXT, REWARD)}
        data = {key: as_array(value) for key, value in leaves.items() if key in wanted}
        flags = [VALID, STEP_INDEX, CHAIN_ENDS, *FLAGS, *((NEXT, flag) for flag in FLAGS)]
        return data | {key: as_numpy(leaves[key]) for key in flags if key in leaves}

    def run(self, data: Frame, batch: tuple[int, ...], axis: int | None) -> Frame:
        """Return the entries that the chain writes. ``axis`` is time, if the order matters."""
        if axis is None or 0 in batch:
            root, states = self.start(data, batch)
            following = self.advance(data, batch, states)[0] if has_next(data) else None
            out = self.outputs(root, following, data)
            return {key: copy(value) for key, value in out.items()}
        return self._scan(data, batch, axis)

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
        if self.reads_actions and all(key in step for key in after.action_keys):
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
            if self._writes_reward and (NEXT, REWARD) in data:
                keys.append(REWARD)
            if self._writes_flags:
                keys += [flag for flag in FLAGS if (NEXT, flag) in data]
            out.update({join(NEXT, key): following[key] for key in keys})
            if REWARD in keys:
                out[NEXT, REWARD] = following[REWARD].reshape(data[NEXT, REWARD].shape)
        return out

    def _frame(self, step: Frame, batch: tuple[int, ...], prefix: tuple[str, ...]) -> Frame:
        specs = self.plan.before
        frame = {key: step[join(prefix, key)] for key in self._root_in}
        for key in (REWARD, *specs.action_keys, ACTION_MASK):
            if key in specs:
                known = key == REWARD and prefix and (NEXT, REWARD) in step
                frame[key] = _reward(step, batch) if known else host_zeros(specs[key], batch)
        unset = frame[FIRST] = np.zeros((*batch, 1), bool)
        frame.update(zip(FLAGS, _flags(step, prefix, unset)))
        return frame

    def _scan(self, data: Frame, batch: tuple[int, ...], axis: int) -> Frame:
        """All episodes run side by side, so the loop is only as long as the longest."""
        episodes = Episodes(data, batch, axis, self._root_in)
        episodes.check_in_order()
        is_whole = has_next(data)
        unindexed = {key: value for key, value in data.items() if key != STEP_INDEX}
        out: Frame = {}
        root: Frame = {}
        led: Frame = {}  # Without "next", the actions that have led to the roots.
        states: States = []
        rows = (0,)
        for t, place in enumerate(episodes.turns()):
            step, following = take(unindexed, place), None
            if t and place[0].shape != rows:
                going = (slice(len(place[0])),)
                root, led, *states = (each and take(each, going) for each in (root, led, *states))  # type: ignore[assignment]
            rows = place[0].shape
            try:
                if not t:
                    root, states = self.start(step, rows)
                elif not is_whole:
                    root, states = self.advance(step | led, rows, states, ())
                if is_whole:
                    following, states = self.advance(step, rows, states)
            except NonFiniteError as error:
                row = tuple(int(each[error.row[0]]) for each in place) if error.row else ()
                raise NonFiniteError(error.key, row, error.advice) from None
            for key, value in self.outputs(root, following, step).items():
                if not t:
                    out[key] = empty(value, (*batch, *value.shape[1:]))
                out[key][place] = value
            root = following or root
            led = {key: step[key] for key in self.plan.after.action_keys if key in step}
        return out


def _reward(step: Frame, batch: tuple[int, ...]) -> Array:
    """Data from elsewhere may have another dtype, and lack the last dimension."""
    return cast(step[NEXT, REWARD], torch.float32).reshape((*batch, 1))


def _without_ends(frame: Frame, ends: np.ndarray) -> Frame:
    terminated, truncated = (frame[flag] & ~ends[..., i, None] for i, flag in enumerate(ENDINGS))
    return dict(zip(FLAGS, (terminated | truncated, terminated, truncated)))


def _either(flag: Array, recorded: np.ndarray) -> Array:
    return flag | (recorded if type(flag) is np.ndarray else as_tensor(recorded, flag.device))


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
