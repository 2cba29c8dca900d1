"""The chains inside a batch of envs, which a refit follows as a part of the whole chain."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from pipeline.engine.plan import resolve
from pipeline.envs import EnvBase
from pipeline.envs.base import core_of
from pipeline.envs.batches.batch import Batch
from pipeline.envs.origin import have_equal_state
from pipeline.keys import FLAGS, REWARD
from pipeline.specs import FrameSpecs
from pipeline.transforms import Compose
from pipeline.transforms.base import leaves_of

Row = Sequence[Compose]  # The chains of one env, from the inside out.


def _batch_of(bare: EnvBase) -> Batch | None:
    """Return the source of a batch of separate envs, which is the kind that can hold chains."""
    source = core_of(bare).source
    return source if isinstance(source, Batch) else None


def rows_of(bare: EnvBase) -> list[Row]:
    """Return copies of each env's chains, if it is a batch that has any."""
    batch = _batch_of(bare)
    rows = [] if batch is None else batch.inner_chains()
    return list(rows) if any(rows) else []


def set_rows(bare: EnvBase, rows: list[Row]) -> None:
    batch = _batch_of(bare)
    assert batch is not None
    batch.set_inner_chains(rows)


def empty_chains_in(bare: EnvBase) -> EnvBase:
    set_rows(bare, [[Compose() for _ in row] for row in rows_of(bare)])
    return bare


class InnerChains:
    """Those of the env under all other chains, as they are now.

    Attributes:
        old: Copies of them, for each env.
    """

    def __init__(self, bare: EnvBase) -> None:
        self._bare, self._prepared = bare, core_of(bare).prepare()
        self.old = rows_of(bare)
        self._state = bare.state_dict() if self.old else {}
        self._state = {name: value.clone() for name, value in self._state.items()}
        batch = _batch_of(bare)
        self._restore = batch.snapshot() if batch and self.old else None

    def undo(self) -> None:
        if self._restore is not None and self.have_changed():
            self._restore()

    def have_changed(self) -> bool:
        """Whether there has been an edit, or a change of statistics that all envs share."""
        if not self.old or self._bare.is_closed:
            return False
        if core_of(self._bare).prepared is not self._prepared:
            return True
        now = self._bare.state_dict()
        is_same = now.keys() == self._state.keys() and all(
            value.equal(self._state[name]) for name, value in now.items()
        )
        return not is_same and are_alike(self.old)

    def mean_the_same(self) -> bool:
        """Whether observations and actions pass through them as they did."""
        if not self.have_changed():
            return True
        core = core_of(self._bare)
        if not core.resolves():
            return False
        now, then = core.prepare(), self._prepared
        keys = then.layout.specs.observation_keys
        if keys != now.layout.specs.observation_keys or any(
            now.provenance.get(key) != then.provenance.get(key) for key in keys
        ):
            return False
        specs = core.origin().specs
        old, new = ([_shaping(row, specs) for row in rows] for rows in (self.old, self.new()))
        return all(
            maps == other_maps and have_equal_state(one, other)
            for (one, maps), (other, other_maps) in zip(old, new)
        )

    def new(self) -> list[Row]:
        return rows_of(self._bare)

    def load(self, row: Row) -> None:
        """Give the chains of every env the state of these."""
        state = self._bare.state_dict()
        pattern = re.compile(r"((?:envs\.\d+\.|base_env\.)+transform\.)_header")
        prefixes = [found[1] for name in state if (found := pattern.fullmatch(name))]
        for prefix, chain in zip(prefixes, itertools.cycle(row)):
            state |= chain.state_dict(prefix=prefix)
        self._bare.load_state_dict(state)


def _shaping(row: Row, specs: FrameSpecs) -> tuple[Compose, list[str]]:
    """Return copies of the transforms that map actions or write observations.

    Also describe the first kind, since a provenance covers only what makes observations.
    """
    whole = Compose(*(chain.clone() for chain in row))
    steps = resolve(whole, specs).steps
    used = {
        step.transform
        for step in steps
        if "inverse" in step.hooks or set(step.writes) - {REWARD, *FLAGS}
    }
    maps = [repr(step.transform) for step in steps if "inverse" in step.hooks]
    return Compose(*(leaf.clone() for leaf in leaves_of(whole) if leaf in used)), maps


def are_alike(rows: Sequence[Row]) -> bool:
    first, text = rows[0], repr(rows[0])
    return all(repr(row) == text and all(map(have_equal_state, row, first)) for row in rows[1:])
