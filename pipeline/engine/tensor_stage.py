"""One step of a plan as functions of tensors, which have fixed shapes and read no value."""

from __future__ import annotations

import warnings
from typing import Literal

import torch
from torch import Tensor

from pipeline.engine.faults import Fault, deferred_checks, deferring_to, running_checks, without
from pipeline.engine.guard import (
    HookError,
    changed_done_alone,
    changed_flag,
    check_frame,
    check_hooks,
    check_state,
)
from pipeline.engine.host_stage import learn_without
from pipeline.engine.plan import Step
from pipeline.engine.protocol import State
from pipeline.keys import DONE, FIRST, FLAGS, REWARD, TERMINATED, TRUNCATED, Frame

# Which rows of a frame begin an episode: none (None), all (True), or those of a mask.
FirstRows = Tensor | Literal[True] | None


class TensorStage:
    """The hooks of one transform. Those of a user get copies, and are held to their specs."""

    def __init__(self, step: Step) -> None:
        kernel = step.node.tensor_kernel()
        self.step, self.name, self.node = step, step.name, step.node
        self.hooks = step.node.hooks() if kernel is None else kernel
        self.guarded = kernel is None
        check_hooks(step, self.hooks)
        # Worked out now, because comparing specs reads tensors, which tracing cannot follow.
        self.takes_mask = step.node.learn_takes_mask
        self.writes_flags = step.writes_flags
        self._inverse = step.inverse_from(self.hooks)
        self._writes_reward = REWARD in step.writes
        self._skips_first_frames = step.reads_only_transition
        self._sent, self._received, self._after = step.sent, step.received, dict(step.after)
        self._has_warned = False

    def inverse(self, actions: Frame, state: State) -> Frame:
        assert self._inverse is not None
        if not self.guarded:
            return self._inverse(dict(actions), state)
        sent = self._inverse(_copies(actions), state)
        check_frame(self.name, "inverse", sent, self._sent, self.step.batch_of(actions))
        return _copies(sent)

    def with_actions(self, frame: Frame, actions: Frame | None, first: FirstRows) -> Frame:
        """Return ``frame`` with the actions as this step got them, and zeros on first frames."""
        if actions is None or first is True:
            batch = frame[FIRST].shape[:-1]
            actions = {key: spec.zero(batch) for key, spec in self._received.items()}
        elif first is not None:
            actions = {key: zeroed(first, value) for key, value in actions.items()}
        return {key: value for key, value in frame.items() if key not in self._sent} | actions

    def update(self, frame: Frame, state: State, first: FirstRows, draws: Tensor | None) -> State:
        if state is None or first is True:
            return self._update(frame, None, draws)
        later = self._update(frame, state, draws)
        if first is None or later is None:
            return later
        return choose(first, self._update(frame, None, draws) or {}, later)

    def _update(self, frame: Frame, state: State, draws: Tensor | None) -> State:
        assert self.hooks.update is not None
        more = () if draws is None else (draws,)
        if not self.guarded:
            return self.hooks.update(dict(frame), state, *more)
        state = self.hooks.update(_copies(frame), state, *more)
        check_state(self.name, state, frame[FIRST].shape[:-1])
        return state

    def learn(self, frame: Frame, state: State, first: FirstRows) -> None:
        """Learn from the rows that the running step's checks hold usable."""
        checks = running_checks()
        assert self.hooks.learn is not None
        if self.node.frozen or (self._skips_first_frames and first is True):
            return
        mask = checks.usable
        if self._skips_first_frames and isinstance(first, Tensor):
            mask = without(mask, first)
        if self.takes_mask:
            mask = mask.to(frame[FIRST].device)
            if self.guarded:
                frame, mask = _copies(frame), mask.clone()
            self.hooks.learn(frame, state, mask=mask)
        else:
            self._learn_from_rows(frame, state, mask)

    def _learn_from_rows(self, frame: Frame, state: State, mask: Tensor) -> None:
        assert self.hooks.learn is not None
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"learn of the {self.name} takes no mask, so it runs uncompiled on the selected "
                "rows, and waits for the device. Define learn(frame, state, mask), and pass the "
                "mask on to statistics.update.",
                stacklevel=2,
            )
        with deferring_to(None):
            if mask.is_meta:
                self.hooks.learn(_copies(frame), state)
            else:
                learn_without(~mask, self.hooks.learn, _copies(frame), state)

    def render(self, frame: Frame, state: State, first: FirstRows) -> Frame:
        assert self.hooks.render is not None
        if self.guarded:
            frame = self._render_guarded(frame, state)
        else:
            frame = self.hooks.render(dict(frame), state)
        if self._writes_reward and first is not None:
            reward = frame[REWARD]
            frame[REWARD] = torch.zeros_like(reward) if first is True else zeroed(first, reward)
        return frame

    def _render_guarded(self, frame: Frame, state: State) -> Frame:
        assert self.hooks.render is not None
        given = _copies(frame)
        result = self.hooks.render(dict(given), state)
        if isinstance(result, dict):
            result = result | {FIRST: given[FIRST]}
        check_frame(self.name, "render", result, self._after, frame[FIRST].shape[:-1])
        # A new value is copied, because the transform may hold on to it.
        out = {k: v if k in given and v is given[k] else v.clone() for k, v in result.items()}
        out[FIRST] = frame[FIRST].to(self._after[FIRST].device)
        if self.writes_flags:
            done, either = out[DONE], out[TERMINATED] | out[TRUNCATED]
            _require((done == either) | (done == frame[DONE]), changed_done_alone(self.name))
            out[DONE] = either
        for flag in () if self.writes_flags else FLAGS:
            kept = frame[flag].to(out[flag].device)
            if result[flag] is not given[flag]:
                _require(result[flag] == kept, changed_flag(self.name, flag))
            out[flag] = kept
        return out


def _require(ok: Tensor, message: str) -> None:
    checks = deferred_checks()
    if checks is not None:  # A deployed policy has no flags to check.
        checks.require(ok, Fault(HookError, message))


def _copies(frame: Frame) -> Frame:
    return {key: value.clone() for key, value in frame.items()}


def choose(rows: Tensor, chosen: Frame, others: Frame) -> Frame:
    """Return ``others`` with the values of ``chosen`` in the rows of a ``[*batch, 1]`` mask."""
    return {key: where(rows, chosen[key], value) for key, value in others.items()}


def where(rows: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    if chosen.ndim and chosen.shape != others.shape:
        raise HookError(
            "On a device or compiled, a transform's episode state must keep its shape, but one "
            f"has gone from {tuple(chosen.shape)} to {tuple(others.shape)}."
        )
    rows = _spread(rows, others)
    # ONNX Runtime has no Where for bools and short integers.
    if torch.compiler.is_exporting() and others.dtype in (torch.bool, torch.int8, torch.int16):
        return torch.where(rows, chosen.int(), others.int()).to(others.dtype)
    return torch.where(rows, chosen, others).contiguous()


def zeroed(rows: Tensor, value: Tensor) -> Tensor:
    return where(rows, value.new_zeros(()), value)


def _spread(rows: Tensor, value: Tensor) -> Tensor:
    """Return a mask of rows in a shape that broadcasts against ``value``."""
    if rows.ndim != value.ndim:
        batch = rows.shape[:-1]
        rows = rows.reshape((*batch, *[1] * (value.ndim - len(batch))))
    return rows.to(value.device)
