"""An env without its TensorDicts: its source, its prepared chains, and where it stands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pipeline.engine.node import State
from pipeline.engine.plan import Provenance
from pipeline.envs.layout import Layout, as_tensors
from pipeline.envs.operations import Chain, Operations
from pipeline.envs.origin import Origin
from pipeline.envs.source import Source, Watched
from pipeline.errors import EnvStateError
from pipeline.keys import Frame
from pipeline.transforms.saved.state_dict import another_chain, check_is_mapping, grouped

StateDict = Mapping[str, torch.Tensor]


class Prepared:
    """All that is worked out from an env's chains. An edit replaces it.

    Attributes:
        inner: The same for each env inside this one, from the source outward.
        count: Of the steps in all its chains, each of which has an episode state.
        operations: Those of a step, once there has been one.
    """

    def __init__(self, layout: Layout, provenance: Provenance | None = None) -> None:
        self.layout, self._provenance = layout, provenance or {}
        self.inner: tuple[Prepared, ...] = ()
        self.count = 0
        self.operations: Operations | None = None

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def chains(self) -> list[Chain]:
        """Return the chains of the env, from the inside out, ready to run."""
        return []

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Prepared, (self.layout, self._provenance)


@dataclass(slots=True)
class Episode:
    """Where an env stands. Each step replaces it, and nothing changes it.

    Attributes:
        frames: The source's frame, and the same after each chain. ``frame`` is the last.
        states: The episode state of each step in those chains.
        prepared: What the frames and the states were made with.
        may_be_first: Whether any row may be at the first frame of its episode.
        may_have_ended: Whether any row may be waiting for a reset.
        earlier_states: Those by which the last action was mapped, if an inverse takes its state.
        earlier_layouts: Those of roots from before an edit, which the caller may still hold.
    """

    frame: Frame
    frames: list[Frame]
    states: Sequence[State]
    prepared: Prepared
    moment: object
    may_be_first: bool = True
    may_have_ended: bool = True
    earlier_states: Sequence[State] = ()
    earlier_layouts: tuple[Layout, ...] = ()

    def at_depth(self, depth: int) -> Episode:
        """Return it as the env sees it that has this many chains, which may be one further in."""
        if depth == len(self.prepared.inner):
            return self
        frames, prepared = self.frames[: depth + 1], self.prepared.inner[depth]
        states, first = self.states[: prepared.count], self.may_be_first
        return Episode(
            frames[-1], frames, states, prepared, self.moment, first, True, self.earlier_states
        )


class StateHolder(Protocol):
    """A chain, or something that stands for several, when an env is saved or loaded."""

    def state_dict(self) -> dict[str, torch.Tensor]: ...

    def check_state(self, state: StateDict) -> None: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class Core(Watched):
    """The core of an env without a chain. ``stepper`` moves it.

    Attributes:
        inner: The cores of the envs that this one is around, from the source outward.
        episode: Its own, or that of the env around it which has moved last.
    """

    def __init__(self, source: Source, inner: tuple[Core, ...] = ()) -> None:
        self.inner = inner
        self.source, self.simulation, self.batch = source, source.simulation, source.batch
        self.prepared: Prepared | None = None
        self.episode: Episode | None = None
        self.watch(self.inner[-1] if self.inner else source)

    # The prepared chains.

    def prepare(self) -> Prepared:
        if self.prepared is None:
            self.prepared = self.describe()
        return self.prepared

    def describe(self) -> Prepared:
        layout = self.source.describe()
        is_compiled = self.simulation.compiler is not None
        return Prepared(dataclasses.replace(layout, on_tensors=True) if is_compiled else layout)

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

    def build(self) -> None:
        """Make all that a step needs, so that a faulty chain fails before anything moves."""
        self.prepare()

    def note_edit(self) -> None:
        """Drop what was prepared, here and in every env around this one."""
        self.prepared = None
        super().note_edit()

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
        if episode.prepared is self.prepared:
            return episode
        episode = self.episode = episode.at_depth(len(self.inner))
        if episode.prepared is not self.prepared:
            earlier, layout = episode.earlier_layouts, episode.prepared.layout
            episode = self.episode = dataclasses.replace(
                self.follow_edit(episode),
                earlier_layouts=earlier if layout in earlier else (*earlier, layout),
            )
        return episode

    def follow_edit(self, episode: Episode) -> Episode:
        """Return the episode as the edited chains render it."""
        return self.episode_at(episode.frame)

    def episode_at(self, frame: Frame) -> Episode:
        """Return the episode of an env without a chain, whose source now stands at this frame."""
        frame = as_tensors(frame, self.layout.specs) if self.layout.on_tensors else frame
        return Episode(frame, [frame], (), self.prepare(), self.simulation.moment)

    # What a chain or a batch adds to.

    def walk(self) -> Iterator[Core]:
        """Yield this core and all those inside it that are in this process."""
        yield self

    def seed(self, seed: int) -> None:
        self.source.seed(seed)

    def origin(self) -> Origin:
        return self.source.origin()

    def set_evaluating(self, evaluating: bool) -> None:
        self.source.set_evaluating(evaluating)

    def raw_observations(self) -> Frame:
        """Return the observations and the index that the next step will have in "raw"."""
        raise NotImplementedError

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        """Yield each chain, with the prefix of its entries in the state dict."""
        return iter(())

    # Closing, saving and copying.

    def check_open(self) -> None:
        self.source.check_open()

    def close(self) -> None:
        simulation = self.simulation
        if not simulation.is_closed:
            simulation.is_closed, simulation.moment = True, object()
            self.source.close()
            simulation.raise_faults(wait=True)

    def split_state(self, state: StateDict) -> list[tuple[StateHolder, StateDict]]:
        """Return each holder with its part of a state dict, or raise unless all parts fit."""
        check_is_mapping(state)
        holders = dict(self.state_holders())
        groups = grouped(state, holders)
        if strays := list(groups[None]):
            raise another_chain(f"no chain of this env has a place for {strays[:3]}")
        for prefix, holder in holders.items():
            holder.check_state(groups[prefix])
        return [(holder, groups[prefix]) for prefix, holder in holders.items()]

    def __del__(self) -> None:
        # The envs inside may share this one's episode, which would keep its chain alive.
        if (episode := getattr(self, "episode", None)) is not None:
            for depth, core in enumerate(self.inner):
                if core.episode is not None and core.episode.moment is episode.moment:
                    core.episode = core.episode.at_depth(depth)

    def __getstate__(self) -> dict[str, object]:
        self.simulation.raise_faults(wait=True)
        episode = self.episode and self.episode.at_depth(len(self.inner))
        if episode is not None and not self.source.copies_episodes():
            episode = dataclasses.replace(episode, moment=None)
        return super().__getstate__() | {"episode": episode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.watch(self.inner[-1] if self.inner else self.source)


def _not_running(action: str, has_started: bool) -> EnvStateError:
    if not has_started:
        return EnvStateError(f"The env cannot {action} before its first reset. Call reset().")
    return EnvStateError(
        f"The env cannot {action}, because it has lost track of its episode: a step or reset "
        "failed, an inner env was moved directly, or its simulator was copied without its state. "
        "Call reset()."
    )
