"""One step of a plan as operations, in which all that the specs decide has been decided."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from pipeline.arrays.checks import deferring_to
from pipeline.arrays.rows import ALL, rows_where
from pipeline.arrays.values import Array, as_array, as_numpy, as_tensor, is_unshared
from pipeline.engine.draws import Draw
from pipeline.engine.guard import Guard, check_hooks
from pipeline.engine.node import State, is_trusted, moments_in, takes_arrays
from pipeline.engine.plan import Step
from pipeline.engine.work import Operation, Run, Work, run_all, runs_of
from pipeline.keys import FIRST, FLAGS, REWARD, Frame, Key
from pipeline.pickles import is_built_in
from pipeline.specs import TensorSpec
from pipeline.specs.spec import fits_numpy, host_zeros


@dataclass
class Stage:
    """The hooks of one transform, ready to run.

    Attributes:
        index: Of its episode state in the work.
        on_tensors: Whether frames hold tensors, which nothing may read.
        inward: What it does to actions on their way to the simulator.
        outward: What it does to a frame.
        takes_arrays: Whether its hooks get NumPy arrays, and so its state holds those.
        guard: Stands around hooks that are a user's, or that need tensors on the host.
    """

    step: Step
    index: int
    draw: Draw
    on_tensors: bool
    allows_arrays: bool = True

    def __post_init__(self) -> None:
        step, transform = self.step, self.step.transform
        check_hooks(step)
        specs = (*step.before.values(), *step.after.values())
        has_arrays = self.allows_arrays and not self.on_tensors and all(map(fits_numpy, specs))
        is_ours, takes_both = is_trusted(transform), takes_arrays(transform)
        self.takes_arrays = has_arrays and (is_ours or takes_both)
        self.guard = None
        if not (is_ours and (has_arrays or self.on_tensors)):
            on_host = not self.on_tensors
            self.guard = Guard(step.name, self.takes_arrays, on_host, takes_both and not is_ours)

        self.inward: list[Operation] = []
        self.outward: list[Operation] = []
        if "inverse" in step.hooks:
            self.inward.append(self._operation(f"inverse of the {step.name}", self._inverse()))
            self.outward.append(Operation("taking the actions", self._taking_actions()))
        if step.hooks - {"inverse"}:
            run = self._hooks() if self.guard is None else self._guarded(self._hooks(), self.guard)
            waits = "learn" in step.hooks and not step.learn_takes_mask
            self.outward.append(self._operation(f"The {step.name}", run, traceable=not waits))
            if REWARD in step.writes:
                self.outward.append(Operation("zeroing the first reward", _zero_first_reward))

    def _operation(self, name: str, run: Run, traceable: bool = True) -> Operation:
        step = self.step
        has_users_parts = not all(is_built_in(type(each)) for each in step.transform.modules())
        inputs = tuple((key, spec.shape, spec.dtype) for key, spec in step.before.items())
        return Operation(
            name,
            run,
            traceable,
            owner=step.transform,
            is_users=self.guard is not None or has_users_parts,
            structure=(step.keys, inputs, step.draws),
        )

    def zeros(self, specs: dict[Key, TensorSpec]) -> Callable[[tuple[int, ...]], Frame]:
        """Return a function from a batch shape to zeros for these entries."""
        if self.on_tensors:
            return lambda batch: {key: spec.zero(batch) for key, spec in specs.items()}
        return lambda batch: {key: host_zeros(spec, batch) for key, spec in specs.items()}

    def adopted(self, state: State) -> State:
        """Return a state from before an edit, in the kind of value that the hooks now take."""
        if state is None:
            return None
        tensors = {name: as_tensor(value) for name, value in state.items()}
        return {name: as_array(x) for name, x in tensors.items()} if self.takes_arrays else tensors

    # Actions.

    def sent(self, actions: Frame, state: State) -> Frame:
        """Return as tensors what its ``inverse`` makes of these, for a stage on the host."""
        work = Work({key: as_array(as_tensor(x)) for key, x in actions.items()}, [])
        work.states = [self.adopted(state)] * (self.index + 1)
        run_all(runs_of(self.inward), work)
        return {key: as_tensor(value) for key, value in work.actions.items()}

    def _inverse(self) -> Run:
        step, index, guard = self.step, self.index, self.guard
        hook = step.transform.inverse
        takes_state, needs_state = step.inverse_takes_state, step.remembers
        received, sent = step.received, step.sent
        kept = [key for key, spec in sent.items() if received.get(key) == spec]
        zeros = self.zeros({key: spec for key, spec in sent.items() if key not in kept})

        def run(work: Work) -> None:
            actions = work.received[index] = work.actions
            state = work.states[index]
            if state is None and needs_state:
                # An edit has added this step since the actions were taken, so it did not map them.
                batch = batch_of(actions, received)
                work.actions = {key: actions[key] for key in kept} | zeros(batch)
            elif guard is None:
                work.actions = hook(actions, state) if takes_state else hook(actions)
            else:
                lent = guard.lend_frame(actions, received)
                more = (guard.lend_state(state),) if takes_state else ()
                result = guard.call(hook, lent.copy(), *more)
                batch = batch_of(actions, received)
                work.actions = guard.keep_frame("inverse", result, sent, batch, lent, actions)

        return run

    def _taking_actions(self) -> Run:
        """Put into the frame the actions as this step got them, with zeros on first frames."""
        index, zeros = self.index, self.zeros(self.step.received)
        dropped = [key for key in self.step.sent if key not in self.step.received]

        def run(work: Work) -> None:
            frame, first, actions = work.frame, work.first, work.received.get(index)
            if actions is None or (first is not None and first.is_all):
                actions = zeros(frame[FIRST].shape[:-1])
            elif first is not None:
                actions = {key: first.zeroed(value) for key, value in actions.items()}
            work.frame = frame = frame | actions
            for key in dropped:
                del frame[key]

        return run

    # Frames.

    def _hooks(self) -> Run:
        """Run ``update``, ``learn`` and ``render``, in that order."""
        step, transform, index = self.step, self.step.transform, self.index
        update = self._update() if "update" in step.hooks else None
        learn = self._learn() if "learn" in step.hooks else None
        render = transform.render if "render" in step.hooks else None
        update_any, is_random = self._update_any(update), bool(step.draws)
        skips_first_frames, on_host = step.reads_only_transition, not self.on_tensors

        def only_render(work: Work) -> None:
            work.frame = render(work.frame, None)  # type: ignore[misc]

        def run(work: Work) -> None:
            frame, state = work.frame, None
            if update is not None:
                if work.first is None and work.is_new and not is_random:
                    state = work.states[index] = update(frame, work.states[index])
                else:
                    state = work.states[index] = update_any(work)
            if learn is not None and work.learns and not transform.frozen:
                rows = work.counted
                if skips_first_frames and work.first is not None and rows is not None:
                    rows = rows.without(work.first)
                if rows is ALL and on_host:
                    learn(frame, state)
                elif rows is not None:
                    rows.visit(learn, frame, state)
            if render is not None:
                work.frame = render(frame, state)

        return only_render if update is None and learn is None else run

    def _update(self) -> Callable[..., State]:
        hook, guard = self.step.transform.update, self.guard
        if guard is None:
            return hook
        return lambda frame, *more: guard.keep_state(hook(frame, *more), frame[FIRST].shape[:-1])

    def _update_any(self, update: Callable[..., State] | None) -> Callable[[Work], State]:
        """Return what gives the new state for any frame: also a first one in some of its rows."""
        step, index, draw, as_arrays = self.step, self.index, self.draw, self.takes_arrays
        is_random, inputs = bool(step.draws), None if self.guard else (*step.reads, FIRST)

        def draws_for(work: Work) -> Array:
            if index in work.draws:
                return work.draws[index]
            draws = draw(step, work.frame[FIRST].shape[:-1])
            return draws.numpy() if as_arrays else draws

        def update_any(work: Work) -> State:
            assert update is not None
            frame, state, first = work.frame, work.states[index], work.first
            if state is not None and not work.is_new:
                return state
            draws = [draws_for(work)] if is_random else []
            if state is None or (first is not None and first.is_all):
                return update(frame, None, *draws)
            earlier, state = state, update(frame, state, *draws)
            if first is None or state is None:
                return state
            picked = {key: first.pick(frame[key]) for key in inputs or frame}
            fresh = update(picked, None, *[first.pick(each) for each in draws]) or {}
            for name, value in state.items():
                if len(state) == 1 and is_unshared(value, (frame, earlier)):
                    value[first.indices] = fresh[name]
                    return state
            return {name: first.put(value, fresh[name]) for name, value in state.items()}

        return update_any

    def _learn(self) -> Callable[..., None]:
        """On the host, ``learn`` is shown only the rows that count. On a device it gets a mask."""
        hook, takes_mask = self.step.transform.learn, self.step.learn_takes_mask
        is_guarded, name, has_warned = self.guard is not None, self.step.name, False

        def with_all_rows(frame: Frame, state: State) -> None:
            hook(frame, state, mask=frame[FIRST] | True)

        def with_mask(frame: Frame, state: State, mask: Tensor) -> None:
            hook(frame, state, mask=mask.to(frame[FIRST].device, copy=is_guarded))

        def after_waiting(frame: Frame, state: State, mask: Tensor) -> None:
            nonlocal has_warned
            if not has_warned:
                has_warned = True
                warnings.warn(
                    f"learn of the {name} takes no mask, so it runs uncompiled on the selected "
                    "rows, and waits for the device. Define learn(frame, state, mask), and pass "
                    "the mask on to statistics.update.",
                    stacklevel=2,
                )
            rows = ALL if mask.is_meta or mask.all() else rows_where(as_numpy(mask))
            if rows is not None:
                with deferring_to(None):
                    rows.visit(hook, frame, state)

        if self.on_tensors:
            return with_mask if takes_mask else after_waiting
        return with_all_rows if takes_mask and is_guarded else hook

    def _guarded(self, hooks: Run, guard: Guard) -> Run:
        step, index = self.step, self.index
        before, after = {**step.before, **step.received}, dict(step.after)
        writes_flags = step.writes_flags
        moments = moments_in(step.transform) if guard.on_host else None

        def run(work: Work) -> None:
            given = work.frame
            lent = guard.lend_frame(given, before)
            work.frame, work.states[index] = lent.copy(), guard.lend_state(work.states[index])
            guard.call(hooks, work)
            result = (
                work.frame | {FIRST: lent[FIRST]} if isinstance(work.frame, dict) else work.frame
            )
            batch = tuple(given[FIRST].shape[:-1])
            work.frame = guard.keep_frame("render", result, after, batch, lent, given)
            changed = [flag for flag in FLAGS if result[flag] is not lent[flag]]
            guard.settle_flags(work.frame, given, changed, writes_flags)

        def run_or_forget(work: Work) -> None:
            assert moments is not None
            restore_statistics = moments.snapshot()
            try:
                run(work)
            except BaseException:
                restore_statistics()
                raise

        return run if moments is None else run_or_forget


def batch_of(actions: Frame, specs: Mapping[Key, TensorSpec]) -> tuple[int, ...]:
    key, value = next(iter(actions.items()))
    return tuple(value.shape[: value.ndim - specs[key].ndim])


def _zero_first_reward(work: Work) -> None:
    if work.first is not None:
        work.frame = work.frame | {REWARD: work.first.zeroed(work.frame[REWARD])}


def with_tensors(stage: Stage) -> Stage:
    """Return a stage whose hooks get tensors also on the host, as a reference for the arrays."""
    return dataclasses.replace(stage, allows_arrays=False)
