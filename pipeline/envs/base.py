"""The interface of every env."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from pipeline.arrays import Rows, any_true, as_tensor, merge, true_rows
from pipeline.engine.plan import Writers
from pipeline.envs.input_checks import check_carried, check_container, check_new_bounds, reset_mask
from pipeline.envs.layout import Layout
from pipeline.envs.random_actions import random_action
from pipeline.envs.rollout import collect
from pipeline.envs.transitions import replace_root
from pipeline.errors import EnvStateError, MissingKeyError
from pipeline.keys import (
    DONE,
    NEXT,
    RAW,
    VALID,
    Frame,
    Key,
    flatten,
    join,
    path,
)
from pipeline.specs import Composite, FrameSpecs, TensorSpec
from pipeline.transforms import saved_state

E = TypeVar("E", bound="EnvBase")
Options = dict[str, Any] | None


@dataclass(slots=True)
class Shared:
    """What an env has in common with the transformed envs around it.

    Attributes:
        clock: Ticks before a simulator moves. An env whose own time lags behind it has missed a
            step, through an error or a call on an inner env.
        reset_follows: Whether the rows that end in this step will be reset at once.
        generator: Of random actions, once the env has been seeded.
    """

    clock: int = 0
    reset_follows: bool = False
    generator: torch.Generator | None = None


class EnvBase:
    """An env, or a batch of envs, that takes and returns TensorDicts.

    A transition's root holds the observations, the flags ``done``, ``terminated`` and
    ``truncated``, and ``action``. Its ``"next"`` holds the observations and flags after the
    step, and ``reward``. To write an env of your own, write a Gymnasium env and wrap it.
    """

    # Envs talk to one another in frames, through the private methods at the end of this class.
    # Only the outermost env checks its input and builds TensorDicts.

    def __init__(self, batch_size: tuple[int, ...], shared: Shared | None = None) -> None:
        self._batch = torch.Size(batch_size)
        self._shared = Shared() if shared is None else shared
        self._time = -1
        self._frame: Frame = {}
        self._closed = False
        self._cached_layout: Layout | None = None
        self._running: Layout | None = None  # The layout of self._frame.
        self._stale = True  # Whether _sync has to run before the next step.
        self._edited = False  # Whether self._frame is from before an edit.
        self._outdated: list[Layout] = []  # The layouts of roots that the caller may still hold.
        self._writers: Writers = {}
        self._dependents: list[weakref.ref[EnvBase]] = []

    # Specs.

    @property
    def batch_size(self) -> torch.Size:
        return self._batch

    @property
    def device(self) -> torch.device:
        return self._layout.specs[DONE].device

    @property
    def observation_spec(self) -> Composite:
        return self._layout.observation_spec

    @property
    def action_spec(self) -> Any:
        """The spec of the action, which is a ``Composite`` if the action is nested."""
        return self._layout.action_spec

    @property
    def full_action_spec(self) -> Composite:
        """The specs of the actions under their keys."""
        return self._layout.full_action_spec

    @property
    def reward_spec(self) -> TensorSpec:
        return self._layout.reward_spec

    @property
    def done_spec(self) -> Composite:
        return self._layout.done_spec

    @property
    def specs(self) -> FrameSpecs:
        """All specs for one env of the batch, as a chain around this env gets them."""
        return self._layout.specs

    @property
    def can_reset_rows(self) -> bool:
        """Whether one env of the batch can be reset while the others go on."""
        raise NotImplementedError

    # Stepping.

    def set_seed(self, seed: int) -> int:
        """Seed the next reset, and random actions. Env ``i`` of a batch gets ``seed + i``.

        Returns the first seed that was not used.
        """
        self._check_open()
        if not isinstance(seed, (int, np.integer)):
            raise TypeError(f"seed must be an int, but got {seed!r}.")
        if seed < 0:
            raise ValueError(f"seed must not be negative, but got {seed}.")
        self._seed(int(seed))
        self._shared.generator = torch.Generator().manual_seed(int(seed) % 2**64)
        return int(seed) + self._batch.numel()

    def reset(
        self,
        tensordict: TensorDictBase | None = None,
        *,
        seed: int | None = None,
        options: Options = None,
    ) -> TensorDict:
        """Start new episodes and return the root.

        Args:
            tensordict: If it holds a bool ``"_reset"`` of shape ``[*batch, 1]``, only those envs
                are reset.
            seed: As for ``set_seed``.
            options: Passed to Gymnasium's ``reset``.
        """
        self._check_open()
        mask = reset_mask(tensordict, self._batch)
        rows = None if mask is None or mask.all() else mask.nonzero() if mask.ndim else ()
        if rows is not None:
            self._check_running("reset some of its rows")
            if mask is not None and not mask.any():
                return self.observe()
            self._check_rows(rows, seed is None and options is None)
        elif self._stale:
            self._sync(keep_going=False)
        if seed is not None:
            self.set_seed(seed)
        self._restart(rows, options)
        if rows is None:
            self._outdated = []
        return self._layout.emit_root(self._frame)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Step with the action in ``tensordict``, set its ``"next"``, and return it."""
        self._transition(tensordict, False)
        return tensordict

    def _transition(self, tensordict: TensorDictBase, reset_follows: bool) -> None:
        shared = self._shared
        if self._stale or self._time != shared.clock:
            self._check_running("step")
        shared.reset_follows = reset_follows
        layout: Any = self._running
        before = self._frame
        if 1 in before[DONE].tobytes() and not layout.fillers:
            self._refuse_ended()
        if (
            type(tensordict) is not TensorDict
            or tensordict.is_locked
            or tensordict.batch_size != self._batch
        ):
            check_container(tensordict, self._batch)
        outdated = self._outdated
        frame = self._advance(self._read_actions(tensordict))
        if outdated:
            replace_root(tensordict, layout.emit_root(before), layout, outdated)
        tensordict.set(NEXT, layout.emit_next(frame))
        if layout.raw:
            tensordict.set(RAW, layout.emit_raw(self._raw()))
        if layout.fillers:
            tensordict.set(VALID, layout.valid(frame))

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDict]:
        """Step, reset the envs whose episodes ended, and return the transition and next root."""
        self._transition(tensordict, True)
        if 1 in self._frame[DONE].tobytes():
            self._restart_ended()
        layout: Any = self._running
        return tensordict, layout.emit_root(self._frame)

    def observe(self) -> TensorDict:
        """Return the current root through the current chain, without stepping or learning."""
        self._check_running("be observed")
        return self._layout.emit_root(self._frame)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Set a random action in ``tensordict``, by default the current root, and return it."""
        if self._stale or self._time != self._shared.clock:
            self._check_running("draw an action")
        data = self.observe() if tensordict is None else tensordict
        layout, generator = self._layout, self._shared.generator
        for key in layout.action_keys:
            data.set(key, random_action(layout.specs[key], self._frame, generator))
        return data

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Step with a random action."""
        return self.step(self.rand_action(tensordict))

    def rollout(
        self,
        max_steps: int,
        policy: Callable[[TensorDictBase], Any] | None = None,
        *,
        break_when_any_done: bool = True,
        auto_reset: bool = True,
    ) -> TensorDict:
        """Collect transitions of batch shape ``[*batch, T]``, with the last dimension ``"time"``.

        Args:
            policy: Sets the action in a root; random by default. It runs without gradients, and
                samples unless the caller has set an interaction type.
            break_when_any_done: Stop after the first step in which an episode ends. Otherwise,
                reset those envs and go on.
            auto_reset: Reset all envs first. Otherwise go on from where they stand, resetting
                only those that have not started or have ended.
        """
        self._check_open()
        if operator.index(max_steps) < 1:
            raise ValueError(f"max_steps must be at least 1, but got {max_steps}.")
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be a callable on a TensorDict, but got {policy!r}.")
        restart = auto_reset or self._time != self._shared.clock
        if self._stale:
            self._sync(keep_going=not restart)
        if restart:
            self._restart(None, None)
        self._outdated = []
        return collect(
            self, max_steps, self.rand_action if policy is None else policy, break_when_any_done
        )

    # The simulators underneath.

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the simulator. A batch of simulators gives a list of results."""
        self._check_open()
        return self._reach("call", name, (args, kwargs))

    def get_attr(self, name: str) -> Any:
        """Return an attribute of the simulator. A batch of simulators gives a list."""
        self._check_open()
        return self._reach("get", name, None)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute. For a batch, a list or tuple gives one value for each."""
        self._check_open()
        self._reach("set", name, value)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return what the chains in this env have learned. Episodes and simulators are left out."""
        return {
            prefix + name: value
            for prefix, holder in self._state_holders()
            for name, value in holder.state_dict().items()
        }

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Load all of ``state_dict``, or raise and load nothing if it is from other chains."""
        for holder, part in saved_state.split(dict(self._state_holders()), state_dict):
            holder.load_state_dict(part)

    def close(self) -> None:
        """Close the simulators. Specs and statistics can still be read."""
        if not self._closed:
            self._closed = True
            self._shared.clock += 1
            self._close()

    @property
    def is_closed(self) -> bool:
        return self._closed

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            **vars(self),
            "_cached_layout": None,
            "_stale": True,
            "_dependents": [],
        }
        return state if self._copies_episodes() else {**state, "_time": -1}

    # Checks.

    def _check_open(self) -> None:
        if self.is_closed:
            raise EnvStateError("The env is closed. Build a new one.")

    def _check_running(self, action: str) -> None:
        self._check_open()
        if self._time != self._shared.clock:
            if not self._frame:
                raise EnvStateError(
                    f"The env cannot {action} before its first reset. Call reset()."
                )
            raise EnvStateError(
                f"The env cannot {action}, because it has lost track of its episode: a step or "
                "reset failed, an inner env was moved directly, or its simulator was copied "
                "without its state. Call reset()."
            )
        if self._stale:
            self._sync(keep_going=True)

    def _refuse_ended(self) -> NoReturn:
        rows = np.argwhere(self._frame[DONE][..., 0]).squeeze(-1 if len(self._batch) == 1 else ())
        where = f" in rows {rows.tolist()}" if self._batch else ""
        raise EnvStateError(
            f"The episode has ended{where}. Call reset() first, or use step_and_maybe_reset()."
        )

    def _read_actions(self, data: TensorDictBase) -> Frame:
        layout: Any = self._running
        actions = {}
        for key, read in layout.action_readers:
            try:
                value = data[key]
            except KeyError:
                value = self._unwritten(data, key)
            actions[key] = read(value)
        if self._outdated:
            check_new_bounds(actions, layout, self._outdated)
        elif NEXT in data:
            check_carried(data, layout)
        return actions

    def _unwritten(self, data: TensorDictBase, key: Key) -> torch.Tensor:
        """Return carried state that the policy left as it was, or raise for a missing action."""
        if path(key)[0] != NEXT:
            raise MissingKeyError(
                f"The TensorDict has no action {key!r}. Its keys are {list(flatten(data))}."
            )
        name = join(path(key)[1:])
        current = self._frame.get(name, self._frame[key])
        return as_tensor(current)

    # Bookkeeping around what each kind of env implements.

    @property
    def _layout(self) -> Layout:
        layout = self._cached_layout
        if layout is None:
            layout = self._cached_layout = self._describe()
        return layout

    def _resolves(self) -> bool:
        """Resolve the chains if they can be, and say whether they could."""
        try:
            return self._layout is not None
        except (KeyError, TypeError, ValueError):
            return False

    def _changed(self) -> None:
        """Note an edit, here and in every env around this one."""
        self._cached_layout, self._stale, self._edited = None, True, True
        for ref in self._dependents:
            dependent = ref()
            if dependent is not None:
                dependent._changed()

    def _depend_on(self, inner: EnvBase) -> None:
        inner._dependents = [*(ref for ref in inner._dependents if ref()), weakref.ref(self)]

    def _sync(self, keep_going: bool) -> None:
        """Get ready to step after an edit. Unless ``keep_going``, a reset comes next."""
        layout = self._layout
        keep_going = keep_going and self._time == self._shared.clock
        frame = self._prepare(keep_going)
        if not keep_going:
            self._time, self._outdated = -1, []
        elif self._edited and self._running is not None:
            self._frame = frame
            known = self._outdated
            self._outdated = known if self._running in known else [*known, self._running]
        self._running, self._stale, self._edited = layout, False, False

    def _advance(self, actions: Frame) -> Frame:
        frame = self._frame = self._step(actions)
        if self._outdated:  # Here and not in step, which is never called on an inner env.
            self._outdated = []
        self._time = self._shared.clock
        return frame

    def _restart(self, rows: Rows | None, options: Options) -> Frame:
        first = self._reset(rows, options)
        self._frame = first if rows is None else merge(self._frame, rows, first)
        self._time = self._shared.clock
        return first

    def _restart_ended(self) -> None:
        done = self._frame[DONE]
        if any_true(done) and not self._layout.fillers:
            self._restart(true_rows(done) if self._batch else None, None)

    # What each kind of env implements.

    def _describe(self) -> Layout:
        raise NotImplementedError

    def _prepare(self, keep_going: bool) -> Frame:
        """Bring inner envs and chains up to date, and return the current frame through them."""
        return self._frame

    def _step(self, actions: Frame) -> Frame:
        """Return the next frame, which holds the actions too."""
        raise NotImplementedError

    def _reset(self, rows: Rows | None, options: Options) -> Frame:
        """Return the first frame: of the whole batch, or of these rows along one dimension."""
        raise NotImplementedError

    def _check_rows(self, rows: Rows, plain: bool) -> None:
        """Raise if these rows cannot be reset alone. ``plain`` is without a seed or options."""
        if not self.can_reset_rows:
            raise ValueError(
                "This vector env cannot reset some rows and leave the others. Reset all of it, "
                "or use a SerialEnv."
            )

    def _raw(self) -> Frame:
        """Return the entries under "raw" for the step just taken."""
        raise NotImplementedError

    def _raw_observations(self) -> Frame:
        """Return the observations that the next step will have at the root of "raw"."""
        raise NotImplementedError

    def _inner_envs(self) -> list[EnvBase]:
        return []

    def _bar_to_evaluation(self) -> str | None:
        """Name a transform in this env that learns, or that may change the reward."""
        return next(filter(None, (env._bar_to_evaluation() for env in self._inner_envs())), None)

    def _seed(self, seed: int) -> None:
        raise NotImplementedError

    def _reach(self, verb: str, name: str, argument: Any) -> Any:
        raise NotImplementedError

    def _state_holders(self) -> Iterator[tuple[str, Any]]:
        """Yield each chain, with the prefix of its entries in the state dict."""
        return iter(())

    def _copies_episodes(self) -> bool:
        """Whether a pickled copy of the simulators goes on where they stand."""
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError
