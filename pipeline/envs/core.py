"""An env without its TensorDicts. Envs talk to one another through their cores, in frames."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from pipeline.arrays import Rows, merge_each, put
from pipeline.engine.compiler import Compiler
from pipeline.engine.draws import Generators
from pipeline.engine.faults import Checks, FaultLog, deferring_to
from pipeline.engine.modes import plain_torch
from pipeline.engine.plan import Lineage
from pipeline.engine.protocol import State
from pipeline.engine.tensor import TensorExecutor
from pipeline.envs.layout import Layout
from pipeline.envs.origin import Origin, common_origin
from pipeline.envs.raw_marks import StepClock
from pipeline.envs.tally import InfoTally, Totals
from pipeline.errors import EnvStateError
from pipeline.keys import Frame
from pipeline.transforms.state_format import another_chain, check_is_mapping, grouped

Options = dict[str, Any] | None


@dataclass(slots=True)
class Simulation:
    """What an env has in common with the transformed envs around it.

    Attributes:
        moment: A new object each time that the simulators are about to move. An episode with
            another one has missed a step, through an error or a call on an inner env.
        generator: Of random actions, once the env has been seeded.
        faults: What the value checks of tensor steps have flagged.
        compiler: Set by ``compile``.
        inference: The inference mode in which tensor steps run, whatever the caller's is.
    """

    moment: object = field(default_factory=object)
    generator: torch.Generator | None = None
    faults: FaultLog = field(default_factory=FaultLog)
    compiler: Compiler | None = None
    inference: bool = False

    @contextlib.contextmanager
    def checking(self, rows: torch.Tensor) -> Iterator[Checks]:
        """Run tensor code whose value checks, on these rows, are to be read without waiting."""
        checks = Checks(rows)
        with plain_torch(self.inference), deferring_to(checks):
            yield checks
            self.faults.add(checks)
        self.raise_faults(wait=False)

    def raise_faults(self, wait: bool) -> None:
        """Raise what a step has flagged. Its results were wrong, so the episodes are lost."""
        try:
            self.faults.read(wait)
        except Exception:
            self.moment = object()
            raise


class Driver(Protocol):
    """Moves the simulators in a tensor step. Frames and masks have all rows of the batch."""

    def step(self, actions: Frame, before: Frame) -> Frame: ...

    def reset(self, rows: torch.Tensor | None, options: Options, before: Frame) -> Frame:
        """Return a frame that is a first frame in these rows, or in all."""

    def reset_ended(self, rows: torch.Tensor, before: Frame) -> Frame:
        """``reset``, for rows whose episodes the simulators have ended themselves."""

    def awaits_seed(self) -> bool:
        """Whether a reset of the rows that end would pass a seed on."""


class TensorSteps(Protocol):
    """Steps and resets an env whose frames hold tensors, together with the envs inside it."""

    def step(self, core: Core, actions: Frame, then_reset: bool) -> Episode: ...

    def reset(self, core: Core, rows: torch.Tensor | None, options: Options) -> None: ...


class Prepared:
    """All that is worked out from an env's chains. An edit replaces it."""

    def __init__(self, layout: Layout, lineage: Lineage | None = None) -> None:
        self.layout, self._lineage = layout, lineage or {}
        self.tensor_steps: TensorSteps | None = None  # Made on first use.
        self.remembers_actions = False

    def __reduce__(self) -> Any:
        return Prepared, (self.layout, self._lineage)

    @property
    def lineage(self) -> Lineage:
        return self._lineage


@dataclass(slots=True)
class Episode:
    """Where an env stands. Each step replaces it, and nothing changes it.

    Attributes:
        prepared: What the frame and the states were made with.
        states: The episode state of each transform.
        raw: The entries under ``"raw"`` of the step that led here, if the env keeps them.
        earlier_layouts: Those of roots from before an edit, which the caller may still hold.
        earlier_states: Those by which the last action was mapped, if an inverse takes its state.
    """

    frame: Frame
    prepared: Prepared
    moment: object
    states: Sequence[State] = ()
    raw: Frame | None = None
    earlier_layouts: tuple[Layout, ...] = ()
    earlier_states: Sequence[State] = ()


class StateHolder(Protocol):
    """A chain, or something that stands for several, when an env is saved or loaded."""

    def state_dict(self) -> dict[str, torch.Tensor]: ...

    def check_state(self, state: Mapping[str, Any]) -> None: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Core:
    """An env's two values, ``prepared`` and ``episode``, and what each kind of env implements."""

    def __init__(self, batch: Sequence[int], simulation: Simulation | None = None) -> None:
        self.batch = torch.Size(batch)
        self.simulation = simulation or Simulation()
        self.prepared: Prepared | None = None
        self.episode: Episode | None = None
        self.clock = StepClock(self.batch)
        self._outer: list[weakref.ref[Core]] = []
        self._closed = False

    # The prepared chain.

    def prepare(self) -> Prepared:
        if self.prepared is None:
            self.prepared = self.describe()
        return self.prepared

    @property
    def layout(self) -> Layout:
        return self.prepare().layout

    def resolves(self) -> bool:
        """Resolve the chains if they can be, and say whether they could."""
        try:
            self.prepare()
        except (KeyError, TypeError, ValueError):
            return False
        return True

    def note_edit(self) -> None:
        """Drop what was prepared, here and in every env around this one."""
        self.prepared = None
        for ref in self._outer:
            if (outer := ref()) is not None:
                outer.note_edit()

    def watch(self, inner: Core) -> None:
        """Count each edit of ``inner`` as an edit of this env too."""
        inner._outer = [*(ref for ref in inner._outer if ref()), weakref.ref(self)]

    # The episode.

    @property
    def is_running(self) -> bool:
        return self.episode is not None and self.episode.moment is self.simulation.moment

    def current(self, action: str = "go on") -> Episode:
        """Return the episode, brought up to date with any edits. ``action`` is for the error."""
        episode = self.episode
        if episode is None or episode.moment is not self.simulation.moment:
            self.check_open()
            raise _not_running(action, has_started=episode is not None)
        if episode.prepared is not self.prepared:
            earlier, layout = episode.earlier_layouts, episode.prepared.layout
            episode = self.episode = dataclasses.replace(
                self.follow_edit(episode),
                earlier_layouts=earlier if layout in earlier else (*earlier, layout),
            )
        return episode

    def after_reset(self, rows: Rows | None, first: Frame, states: Sequence[State] = ()) -> Episode:
        """Return the episode with this first frame and these states in these rows, or in all."""
        old, moment = self.episode, self.simulation.moment
        if rows is None or old is None:
            return Episode(first, self.prepare(), moment, states)
        frame, *states = merge_each(
            [old.frame, *old.states], [first, *states], lambda value, part: put(value, rows, part)
        )
        earlier = old.earlier_layouts, old.earlier_states
        return Episode(frame, old.prepared, moment, states, None, *earlier)

    # Closing, saving and copying.

    @property
    def is_closed(self) -> bool:
        return self._closed

    def check_open(self) -> None:
        if self.is_closed:
            raise EnvStateError("The env is closed. Build a new one.")

    def close(self) -> None:
        if not self._closed:
            self._closed, self.simulation.moment = True, object()
            self.close_simulators()
            self.simulation.raise_faults(wait=True)

    def split_state(self, state: Mapping[str, Any]) -> list[tuple[StateHolder, dict[str, Any]]]:
        """Return each holder with its part of a state dict, or raise unless all parts fit."""
        check_is_mapping(state)
        holders = dict(self.state_holders())
        groups = grouped(state, holders)
        strays = list(groups[None])
        if strays:
            raise another_chain(f"no chain of this env has a place for {strays[:3]}")
        parts = []
        for prefix, holder in holders.items():
            part = groups[prefix]
            holder.check_state(part)
            parts.append((holder, part))
        return parts

    def walk(self) -> Iterator[Core]:
        """Yield this core and all those inside it that are in this process."""
        yield self
        for inner in self.inner_cores():
            yield from inner.walk()

    def __getstate__(self) -> dict[str, Any]:
        self.simulation.raise_faults(wait=True)
        episode = self.episode
        if episode is not None and not self.copies_episodes():
            episode = dataclasses.replace(episode, moment=None)
        return {**vars(self), "episode": episode, "_outer": []}

    # What each kind of env implements.

    @property
    def can_reset_rows(self) -> bool:
        raise NotImplementedError

    def describe(self) -> Prepared:
        raise NotImplementedError

    def build(self) -> None:
        """Make all that a step needs, so that a faulty chain fails before anything moves."""
        self.prepare()

    def follow_edit(self, episode: Episode) -> Episode:
        """Return the episode as the edited chains render it."""
        return Episode(episode.frame, self.prepare(), episode.moment)

    def step(self, actions: Frame, then_reset: bool) -> Episode:
        """Replace the episode by the next one, whose frame holds the actions too, and return it.

        ``then_reset`` announces that the rows which end will be reset at once.
        """
        raise NotImplementedError

    def reset(self, rows: Rows | None, options: Options) -> Frame:
        """Start episodes in these rows or in all, and return the first frames of those alone."""
        raise NotImplementedError

    def check_rows(self, rows: Rows, plain: bool) -> None:
        """Raise if these rows cannot be reset alone. ``plain`` is without a seed or options."""
        if not self.can_reset_rows:
            raise ValueError(
                "This vector env cannot reset some rows and leave the others. Reset all of it, "
                "or use a SerialEnv."
            )

    def raw_observations(self) -> Frame:
        """Return the observations and the index that the next step will have in "raw"."""
        raise NotImplementedError

    def last_info(self) -> Any:
        """Return the info of the last step or reset; for a batch of envs, a list of theirs."""
        return {}

    def origin(self) -> Origin:
        return common_origin([inner.origin() for inner in self.inner_cores()])

    def inner_cores(self) -> Sequence[Core]:
        return ()

    def innermost(self) -> Source:
        """Return the core that moves the simulators, or the batch of envs, for this one."""
        raise NotImplementedError

    def set_evaluating(self, evaluating: bool) -> None:
        """Put the chains in this env into evaluation mode, or back into the modes that they had."""
        for inner in self.inner_cores():
            inner.set_evaluating(evaluating)

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def reach(self, verb: str, name: str, argument: Any) -> Any:
        """Look for ("has"), call, get or set an attribute of the simulators."""
        raise NotImplementedError

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        """Yield each chain, with the prefix of its entries in the state dict."""
        return iter(())

    def copies_episodes(self) -> bool:
        """Whether a pickled copy of the simulators goes on where they stand."""
        raise NotImplementedError

    def close_simulators(self) -> None:
        raise NotImplementedError


class Wrapper(Core):
    """The core of an env that runs a chain on the frames of another, its ``base``."""

    base: Core
    generators: Generators

    def innermost(self) -> Source:
        return self.base.innermost()

    def last_info(self) -> Any:
        return self.base.last_info()

    def tensor_executor(self) -> TensorExecutor:
        raise NotImplementedError

    def raw_entries(self, before: Frame, actions: Frame, inner: Episode, frame: Frame) -> Frame:
        """Return "raw" for the base env's step from the frame ``before`` to ``inner``."""
        raise NotImplementedError


class Source(Core):
    """The core of an env that moves simulators, or a batch of envs, itself.

    Attributes:
        driver: Set if the simulators take and give tensors.
        tally: Gets the info of each step, once ``tally_info`` has been called.
    """

    driver: Driver | None = None
    tally: InfoTally | None = None

    def innermost(self) -> Source:
        return self

    def tally_info(self, names: Sequence[str]) -> Totals:
        """Sum these entries of the infos from now on, and return the sums since the last call."""
        earlier, self.tally = self.tally, InfoTally(names)
        return {} if earlier is None else earlier.totals()

    def step(self, actions: Frame, then_reset: bool) -> Episode:
        assert self.episode is not None
        prepared = self.episode.prepared
        moment = self.simulation.moment = object()
        frame = self.step_simulators(actions, then_reset)
        if self.tally is not None:
            self.tally.add(self.last_info(), frame)
        raw = self.last_raw() if prepared.layout.raw else None
        episode = self.episode = Episode(frame, prepared, moment, (), raw)
        return episode

    def reset(self, rows: Rows | None, options: Options) -> Frame:
        self.simulation.moment = object()
        first = self.reset_simulators(rows, options)
        self.episode = self.after_reset(rows, first)
        return first

    def step_simulators(self, actions: Frame, then_reset: bool) -> Frame:
        raise NotImplementedError

    def reset_simulators(self, rows: Rows | None, options: Options) -> Frame:
        raise NotImplementedError

    def last_raw(self) -> Frame:
        """Return the entries under "raw" of the step just taken, from the envs of a batch."""
        raise NotImplementedError


def _not_running(action: str, has_started: bool) -> EnvStateError:
    if not has_started:
        return EnvStateError(f"The env cannot {action} before its first reset. Call reset().")
    return EnvStateError(
        f"The env cannot {action}, because it has lost track of its episode: a step or reset "
        "failed, an inner env was moved directly, or its simulator was copied without its state. "
        "Call reset()."
    )


CANNOT_TRUNCATE = (
    "It ends episodes, but this vector env cannot reset single rows. Set the time limit with "
    "max_episode_steps when making the env, or use a SerialEnv, or a tensor simulator whose "
    "autoreset mode is DISABLED."
)
CLEARED_DONE = "A transform cleared the done flags, but the base env's episode has ended."
