"""From the env's actions back to the policy's: by a transform's ``encode``, or by a search."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.arrays.values import CPU, NUMPY, as_array, as_tensor
from pipeline.engine.guard import Guard
from pipeline.engine.node import Node, State, takes_arrays
from pipeline.engine.plan import takes_state
from pipeline.engine.stage import Stage, batch_of
from pipeline.errors import NoWayBackError
from pipeline.keys import Frame, Key
from pipeline.specs import OneHot, TensorSpec
from pipeline.specs.masks import choices_of, is_continuous
from pipeline.specs.spec import fits_numpy

_ENCODES, _INVERTS = {"encode", "encode_for"}, {"inverse", "inverse_for", "inverse_tensor"}
_MOST_CHOICES, _NEWTON_STEPS, _HALVINGS = 4096, 30, 8
_NUDGE = 0.01  # For finite differences. It is large because actions are float32.
_ROUNDING, _TOLERANCE, _LEAST_GAIN, _LEAST_FOUND = 1e-6, 1e-3, 1e-4, 0.99


def encoded(stage: Stage, actions: Frame, state: State) -> Frame:
    """Return as tensors the actions that a stage on the host has to get, to send on these."""
    step = stage.step
    node, specs = step.transform, (*step.before.values(), *step.after.values())
    takes_both = takes_arrays(node)
    guard = Guard(step.name, takes_both and all(map(fits_numpy, specs)), True, takes_both)
    hook = node.encode if has_encode(node) else functools.partial(searched, node)
    given = {key: as_array(as_tensor(actions[key])) for key in step.sent}
    lent, more = guard.lend_frame(given, step.sent), []
    if not has_encode(node) or takes_state(type(node).encode):
        more = [state and {name: guard.lend(x, as_tensor(x).device) for name, x in state.items()}]
    result = guard.call(hook, lent.copy(), *more)
    batch = batch_of(given, step.sent)
    kept = guard.keep_frame("encode", result, step.received, batch, lent, given)
    return {key: as_tensor(value) for key, value in kept.items()}


def has_encode(node: Node) -> bool:
    """Whether a transform with an inverse has one, and no other inverse has been put in since."""
    names = _ENCODES | _INVERTS
    author = next(cls for cls in type(node).__mro__ if not names.isdisjoint(vars(cls)))
    return not _ENCODES.isdisjoint(vars(author))


def searched(node: Node, frame: Frame, state: State) -> Frame:
    """Return the actions whose ``inverse`` is nearest to ``frame``, in the same kind of value."""
    assert node.input_specs is not None
    after = node.transform_specs(node.input_specs)
    specs = {key: after[key] for key in after.action_keys}
    as_given = as_array if any(isinstance(x, NUMPY) for x in frame.values()) else as_tensor

    def for_hook(actions: Frame) -> Frame:
        return {key: as_given(x.to(specs[key].device, copy=True)) for key, x in actions.items()}

    def inverse(actions: Frame) -> Frame:
        more = [state] if takes_state(type(node).inverse) else []
        with np.errstate(all="ignore"):  # The actions are only tried.
            sent = node.inverse(for_hook(actions), *more)
        return {key: as_tensor(sent[key], CPU) for key in frame}

    search = _Search(
        inverse, {k: s.to(CPU) for k, s in specs.items()}, batch_of(frame, node.input_specs)
    )
    found = search.nearest({key: as_tensor(x, CPU) for key, x in frame.items()})
    # What is missed may be out of the policy's reach. What inverse has given cannot be.
    if search.share_found() < 1 and not search.finds_what_it_has_sent():
        raise NoWayBackError(
            f"The {type(node).__name__} has no encode, and the way from the env's actions back to "
            "the policy's cannot be found through its inverse. Define encode(frame, state), which "
            "returns the policy's actions that come nearest."
        )
    return for_hook(found)


class _Search:
    """Tries each choice of each discrete element, and takes Newton's steps on continuous ones."""

    def __init__(
        self,
        inverse: Callable[[Frame], Frame],
        specs: dict[Key, TensorSpec],
        batch: tuple[int, ...],
    ) -> None:
        self._inverse, self._specs, self._batch = inverse, specs, batch
        self._generator = torch.Generator().manual_seed(0)

    def finds_what_it_has_sent(self) -> bool:
        self.nearest(self._inverse(self._drawn(self._batch)))
        return self.share_found() >= _LEAST_FOUND

    def share_found(self, tolerance: float = _TOLERANCE) -> float:
        """Return the share of the rows in which the last search has reached what was wanted."""
        return float(self._is_within(tolerance).double().mean())

    def _is_within(self, tolerance: float) -> Tensor:
        return self._error <= tolerance**2 * self._size

    def nearest(self, wanted: Frame) -> Frame:
        self._wanted = self._vector(wanted)
        self._size = self._wanted.square().sum(-1).nanmean()
        # The env's action itself is the answer for a clip, and for all that is passed on.
        self._best = self._drawn(())
        for key, spec in self._specs.items():
            start = self._best[key] = self._best[key].expand((*self._batch, *spec.shape))
            is_alike = key in wanted and wanted[key].shape == start.shape
            if is_alike and wanted[key].dtype == spec.dtype:
                self._best[key] = spec.project(wanted[key])
        self._error = self._misses(self._best).square().sum(-1).nan_to_num(torch.inf)
        for key, spec in self._specs.items():
            if not is_continuous(spec):
                for other in self._other_choices(key):
                    self._keep_where_better({key: other}, self._error)
        for _ in range(_NEWTON_STEPS):
            if self.share_found(_ROUNDING) == 1:
                break
            earlier = self._error
            self._newton_step()
            if not (self._error < earlier).any():
                break
        return self._best

    def _drawn(self, batch: tuple[int, ...]) -> Frame:
        return {key: s.rand(batch, generator=self._generator) for key, s in self._specs.items()}

    def _vector(self, actions: Frame) -> Tensor:
        """Return them as float64 of shape ``[rows, elements]``."""
        rows = int(np.prod(self._batch))
        return torch.cat([x.reshape(rows, -1).double() for x in actions.values()], -1)

    def _misses(self, changed: Frame) -> Tensor:
        return self._vector(self._inverse(self._best | changed)) - self._wanted

    def _keep_where_better(self, changed: Frame, error_below: Tensor) -> Tensor:
        """Return the rows that have been changed."""
        error = self._misses(changed).square().sum(-1)
        is_better = error < error_below
        for key, value in changed.items():
            rows = is_better.reshape((*self._batch, *[1] * self._specs[key].ndim))
            self._best[key] = value.where(rows, self._best[key])
        self._error = error.where(is_better, self._error)
        return is_better

    def _other_choices(self, key: Key) -> Iterator[Tensor]:
        spec = self._specs[key]
        lows, counts = choices_of(spec)
        if counts.sum() > _MOST_CHOICES:
            return
        for place in np.ndindex(*counts.shape):
            for choice in torch.arange(int(counts[place])) + int(lows[place]):
                other = self._best[key].clone()
                if isinstance(spec, OneHot):
                    other[(..., *place, slice(None))] = functional.one_hot(choice, spec.n).to(other)
                else:
                    other[(..., *place)] = choice.to(other)
                yield other

    def _newton_step(self) -> None:
        specs = {key: spec for key, spec in self._specs.items() if is_continuous(spec)}
        if not specs:
            return

        def as_actions(vector: Tensor) -> Frame:
            parts = vector.split([spec.shape.numel() for spec in specs.values()], -1)
            return {
                key: spec.project(part.reshape((*self._batch, *spec.shape)).to(spec.dtype))
                for (key, spec), part in zip(specs.items(), parts)
            }

        x = self._vector({key: self._best[key] for key in specs})
        misses, reach, slopes = self._misses({}), x.abs().clamp_min(1), []
        for column, unit in enumerate(torch.eye(x.shape[1], dtype=x.dtype)):
            nudge = _NUDGE * reach * unit
            above, below = as_actions(x + nudge), as_actions(x - nudge)
            width = (self._vector(above) - self._vector(below))[:, column, None]
            slopes.append((self._misses(above) - self._misses(below)) / width)
        jacobian = torch.stack(slopes, -1).nan_to_num(0, 0, 0)
        step = (torch.linalg.pinv(jacobian) @ misses.nan_to_num(0, 0, 0)[..., None])[..., 0]
        is_done = self._keep_where_better(as_actions(x - step), self._error / 100)  # As on a line.
        # An inverse that saturates gains a little from ever larger actions. That is not enough.
        is_spent = jacobian.norm(dim=1) * reach < _TOLERANCE * misses.norm(dim=1, keepdim=True)
        step = step.clamp(-reach, reach).masked_fill(is_spent, 0)
        goal = self._error - (self._error / 100).clamp_max(_LEAST_GAIN * self._size)
        for halving in range(_HALVINGS):
            if (is_done := is_done | self._is_within(_TOLERANCE)).all():
                return
            tried = as_actions(x - step / 2**halving)
            is_done = is_done | self._keep_where_better(tried, goal.masked_fill(is_done, 0))
