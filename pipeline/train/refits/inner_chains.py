"""The chains inside a batch of envs, which a refit follows as a part of the whole chain."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from pipeline.engine.plan import resolve
from pipeline.envs import EnvBase
from pipeline.envs.base import core_of
from pipeline.envs.batches.remote_core import RemoteCore
from pipeline.envs.batches.serial import SerialCore
from pipeline.envs.origin import have_equal_state
from pipeline.keys import FLAGS, REWARD
from pipeline.specs import FrameSpecs
from pipeline.transforms import Compose
from pipeline.transforms.base import TransformNode, leaves_of

Row = Sequence[Compose]  # The chains of one env, from the inside out.


def batch_core_of(bare: EnvBase) -> SerialCore | RemoteCore | None:
    """Return the core of a batch of separate envs, which is the kind that can hold chains."""
    core = core_of(bare)
    return core if isinstance(core, (SerialCore, RemoteCore)) else None


def rows_of(bare: EnvBase) -> list[Row]:
    """Return copies of each env's chains, if it is a batch that has any."""
    core = batch_core_of(bare)
    rows = [] if core is None else core.inner_chains()
    return list(rows) if any(rows) else []


def set_rows(bare: EnvBase, rows: list[Row]) -> None:
    core = batch_core_of(bare)
    assert core is not None
    core.set_inner_chains(rows)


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
        core = batch_core_of(bare)
        self._restore = core.snapshot() if core and self.old else None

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
            now.lineage.get(key) != then.lineage.get(key) for key in keys
        ):
            return False
        specs = core.origin().specs
        old, new = ([_shaping(row, specs) for row in rows] for rows in (self.old, self.new()))
        return all(
            _action_maps(one) == _action_maps(other) and have_equal_state(one, other)
            for one, other in zip(old, new)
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


def _shaping(row: Row, specs: FrameSpecs) -> Compose:
    """Return copies of the transforms that map actions or write observations."""
    whole = Compose(*(chain.clone() for chain in row))
    steps = resolve(TransformNode(whole), specs).steps
    used = {
        step.node.transform
        for step in steps
        if step.node.hooks().inverse or set(step.writes) - {REWARD, *FLAGS}
    }
    return Compose(*(leaf.clone() for leaf in leaves_of(whole) if leaf in used))


def _action_maps(chain: Compose) -> list[str]:
    """A lineage covers only the settings that make observations."""
    return [repr(member) for member in chain if TransformNode(member).hooks().inverse]


def are_alike(rows: Sequence[Row]) -> bool:
    first, text = rows[0], repr(rows[0])
    return all(repr(row) == text and all(map(have_equal_state, row, first)) for row in rows[1:])
