"""What all batches of separate envs have, since those may hold chains of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from pipeline.engine.plan import Provenance
from pipeline.envs.backends.source import SimulatorSource
from pipeline.envs.core import Core, Episode, Prepared, StateHolder
from pipeline.keys import Frame
from pipeline.transforms import Compose

Chains = Sequence[Sequence[Compose]]  # For each env, from the inside out.


class Batch(SimulatorSource):
    """``cores`` are those of its envs that are in this process."""

    cores: Sequence[Core] = ()

    def provenance(self) -> Provenance:
        raise NotImplementedError

    def frame_after_edit(self, frame: Frame) -> Frame:
        """Return the current frame as the envs' chains now render it."""
        raise NotImplementedError

    def raw_observations(self) -> Frame:
        raise NotImplementedError

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        raise NotImplementedError

    def build(self) -> None:
        """Make all that the envs in this process need for a step."""

    def inner_chains(self) -> list[list[Compose]]:
        """Return clones of each env's chains. Where envs share statistics, so do the clones."""
        raise NotImplementedError

    def set_inner_chains(self, chains: Chains) -> object:
        """Give each env a ``shared_copy`` of these, in place of its chains. It is an edit."""
        raise NotImplementedError

    def snapshot(self) -> Callable[[], None]:
        """Return an edit that puts the envs' chains and statistics back as they are now."""
        raise NotImplementedError


class BatchCore(Core):
    source: Batch

    def describe(self) -> Prepared:
        return Prepared(super().describe().layout, self.source.provenance())

    def build(self) -> None:
        self.prepare()
        self.source.build()

    def follow_edit(self, episode: Episode) -> Episode:
        self.prepare()  # Its errors come first, and say which env is at fault.
        return self.episode_at(self.source.frame_after_edit(episode.frame))

    def walk(self) -> Iterator[Core]:
        yield self
        for core in self.source.cores:
            yield from core.walk()

    def raw_observations(self) -> Frame:
        return self.source.raw_observations()

    def state_holders(self) -> Iterator[tuple[str, StateHolder]]:
        return self.source.state_holders()
