"""Stored steps as transitions: as they are, or as a chain would have given them live."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch

from pipeline.arrays.values import as_array, as_tensor, copy
from pipeline.data.buffer.fields import Fields
from pipeline.data.buffer.sampling import walk
from pipeline.data.buffer.storage import Storage
from pipeline.engine.draws import draw_as_deployed, draw_from
from pipeline.engine.node import Node, running_leaves
from pipeline.engine.plan import Plan, Step, describe
from pipeline.engine.recorded.actions import Specs, must_be_envs, plan_that_encodes, with_taken
from pipeline.engine.recorded.checks import check_has_learned
from pipeline.engine.recorded.episodes import has_next
from pipeline.engine.recorded.replay import Replay, States
from pipeline.engine.recorded.routes import Route
from pipeline.engine.recorded.sides import is_one_sided
from pipeline.engine.recorded.specs import plan_for
from pipeline.engine.recorded.transitions import run_recorded
from pipeline.engine.recorded.windows import skipping_ahead
from pipeline.keys import (
    ACTION,
    CHAIN_ENDS,
    ENV_ACTION,
    NEXT,
    RAW,
    REWARD,
    STEP_INDEX,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    Key,
    flatten,
    is_under,
    join,
    nest,
)
from pipeline.specs.frame import chosen_actions
from pipeline.transforms import Transform
from pipeline.transforms.base import leaves_of

__all__: list[str] = []


class Reader:
    """Reads steps as they were stored.

    Attributes:
        history: How many earlier steps it takes to read one.
        generator: Of the chain's random numbers. It is to be set before each read.
    """

    history = 0
    generator: np.random.Generator

    def is_current(self, chain: Transform | None) -> bool:
        return chain is None

    def check_read(self, storage: Storage) -> None:
        """Raise if the chain, as it is now, would give a wrong result."""

    def _draw(self, step: Step, batch: Sequence[int]) -> torch.Tensor:
        return draw_from(self.generator, step, batch)

    def read(self, storage: Storage, slots: np.ndarray) -> Frame:
        """Return the transitions in these slots. No two values share memory."""
        return storage.values(slots)

    def read_along(self, storage: Storage, path: np.ndarray) -> Iterator[Frame]:
        """Yield the transitions of ``path[0]``, and at least ``"next"`` of each later row."""
        yield storage.values(path[0])
        keys = [key for key in storage.fields if is_under(key, NEXT)]
        for slots in path[1:]:
            yield storage.values(slots, keys)


class ChainReader(Reader):
    """Runs a chain over each step and the window of steps before it."""

    def __init__(
        self, chain: Transform, fields: Fields, plan: Plan, env_actions: bool = False
    ) -> None:
        self.history = _history(plan, env_actions)
        self._replay = Replay(plan, draw=self._draw, adapt=skipping_ahead)
        self._observations = plan.before.observation_keys
        self._has_next = has_next(fields)
        if self.history and not self._has_next:
            raise ValueError('A chain with history needs whole transitions, with "next".')
        actions = plan.after.action_keys if self._replay.reads_actions else ()
        self._effects = [key for key in ((NEXT, REWARD), *actions) if key in fields]
        self._chain, self._stamp = chain, _stamp(chain)
        # The plan may be of a snapshot, which would not follow the statistics.
        self._linked = all(
            step.transform.statistics is leaf.statistics
            for step, leaf in zip(plan.steps, _running(chain))
        )

    def is_current(self, chain: Transform | None) -> bool:
        return chain is self._chain and self._linked and self._stamp == _stamp(self._chain)

    def check_read(self, storage: Storage) -> None:
        check_has_learned(self._replay.plan, storage.fields)

    def _values(self, storage: Storage, slots: np.ndarray, keys: list[Key]) -> Frame:
        return storage.values(slots, keys)

    def read(self, storage: Storage, slots: np.ndarray) -> Frame:
        return next(self.read_along(storage, slots[None]))

    def read_along(self, storage: Storage, path: np.ndarray) -> Iterator[Frame]:
        replay, batch = self._replay, path.shape[1:]
        root, states = self._roots(storage, path[0])
        dropped = {*replay.replaced, CHAIN_ENDS}
        keys = [key for key in storage.fields if key != STEP_INDEX]
        for slots in path:
            step, following = self._values(storage, slots, keys), None
            if self._has_next:
                following, states = replay.advance(step, batch, states)
            kept = {key: value for key, value in step.items() if key not in dropped}
            yield _unshared(kept | replay.outputs(root, following, step))

    def _roots(self, storage: Storage, slots: np.ndarray) -> tuple[Frame, States]:
        replay, batch = self._replay, slots.shape
        window = walk(storage.previous, slots, self.history + 1)[::-1]
        root, states = replay.start(storage.values(window[0], self._observations), batch)
        for earlier, later in itertools.pairwise(window):
            seen = storage.values(later, self._observations)
            step = self._values(storage, earlier, self._effects)
            step.update({join(NEXT, key): value for key, value in seen.items()})
            # A window that reaches its episode's start repeats that step. Run as a filler, the
            # repeat makes it a first frame again.
            step[VALID] = (earlier != later)[:, None]
            root, states = replay.advance(step, batch, states)
        return root, states


class EncodingReader(ChainReader):
    """Also brings the stored actions that are the env's into the policy's units."""

    def __init__(self, chain: Transform, fields: Fields, plan: Plan) -> None:
        super().__init__(chain, fields, plan, env_actions=True)
        self._route, self._sent = Route(plan, draw_as_deployed), chosen_actions(plan.before)
        self._behind = _history_of_actions(plan)
        self.history += self._behind
        self._effects = [key for key in self._effects if key not in chosen_actions(plan.after)]
        if self._replay.reads_actions:
            self._effects += self._sent

    def _values(self, storage: Storage, slots: np.ndarray, keys: list[Key]) -> Frame:
        values = storage.values(slots, keys)
        if self._sent[0] not in values:
            return values
        marks = storage.columns.get(ENV_ACTION)
        rows = np.ones((len(slots), 1), bool) if marks is None else marks[slots]
        given = {key: as_tensor(x) for key, x in values.items()}
        result = with_taken(self._replay.plan, given, self._taken(storage, slots), as_tensor(rows))
        return {key: as_array(x) for key, x in result.items()}

    def _taken(self, storage: Storage, slots: np.ndarray) -> Frame:
        """Encode the part of each step's episode around it. The parts lie end to end."""
        route = self._route
        if not (route.needs_history or route.has_chunks):
            sent = {key: as_tensor(x) for key, x in storage.values(slots, self._sent).items()}
            return route.taken(nest({}, slots.shape), sent, 0)
        behind = walk(storage.previous, slots, self._behind + 1)[::-1]
        ahead = walk(storage.following, slots, route.steps_ahead + 1)
        around = np.concatenate([behind, ahead[1:]]).T
        is_new = np.diff(around, prepend=-1) != 0  # A walk repeats its last step.
        places = is_new.cumsum().reshape(around.shape) - 1
        index = np.full((places[-1, -1] + 1, 1), UNKNOWN_INDEX)
        index[places[:, 0]] = 0
        steps = storage.values(around[is_new], None if route.needs_history else self._sent)
        leaves = {key: as_tensor(x) for key, x in (steps | {STEP_INDEX: index}).items()}
        taken = route.taken(nest(leaves, [len(index)]), leaves, 0)
        return {key: x[as_tensor(places[:, self._behind])] for key, x in taken.items()}


class LoneReader(Reader):
    """Runs a chain that can take only lone transitions, because of what it ``does``."""

    def __init__(self, chain: Transform, fields: Fields, specs: Specs, does: str) -> None:
        self._chain, self._stamp, self._specs = chain, _stamp(chain), specs
        for position, leaf in running_leaves(chain):
            if leaf.history != 0:
                raise ValueError(
                    f"A chain that {does} cannot have history, but the "
                    f"{describe(position, leaf)} has."
                )
        chain(nest(_example(fields), (0,)), specs)

    def is_current(self, chain: Transform | None) -> bool:
        return chain is self._chain and self._stamp == _stamp(self._chain)

    def read(self, storage: Storage, slots: np.ndarray) -> Frame:
        stored = {key: as_tensor(value) for key, value in storage.values(slots).items()}
        data = nest(stored, slots.shape)
        out = flatten(run_recorded(self._chain, data, self._specs, draw=self._draw, is_raw=True))
        return {key: as_array(value) for key, value in out.items()}

    def read_along(self, storage: Storage, path: np.ndarray) -> Iterator[Frame]:
        return (self.read(storage, slots) for slots in path)


def reader_for(
    chain: Transform | None, fields: Fields, specs: Specs, has_env_actions: bool
) -> Reader:
    """Return the reader of these fields, or raise if the chain cannot run on stored steps."""
    if chain is None:
        return Reader()
    if any(is_under(key, RAW) for key in fields):
        raise ValueError(
            'The data has a "raw" entry, so it has been through a chain already. Give data["raw"] '
            "to a buffer with a transform."
        )
    written = (key for leaf in leaves_of(chain) for key in leaf.out_keys)
    if any(is_under(key, ACTION) and key in fields for key in written):
        return LoneReader(chain, fields, specs, "overwrites the action")
    example = _example(fields)
    if ENV_ACTION not in fields:
        has_env_actions = must_be_envs(chain, example, 1, specs)
    if has_env_actions and (plan := plan_that_encodes(chain, example, 1, specs)):
        return EncodingReader(chain, fields, plan)
    try:
        return ChainReader(chain, fields, plan_for(chain, example, 1, specs))
    except (KeyError, ValueError):
        if not is_one_sided(chain, example):
            raise
    does = 'reads an entry at the root alone, or under "next" alone,'
    return LoneReader(chain, fields, specs, does)


def _example(fields: Fields) -> Frame:
    return {key: torch.empty((0, *shape), dtype=dtype) for key, (shape, dtype) in fields.items()}


def _running(chain: Transform) -> list[Node]:
    return [node for _, node in running_leaves(chain)]


def _stamp(chain: Transform) -> list[object]:
    """Return something that compares equal until the chain is edited or resolved otherwise."""
    return [(leaf, leaf.revisions, leaf.input_specs, leaf.training) for leaf in _running(chain)]


def _history(plan: Plan, env_actions: bool) -> int:
    needs = plan.lookback(env_actions)
    for key, need in needs.items():
        if need.steps == math.inf:
            assert need.cause is not None
            _refuse_unbounded(need.cause, f"makes {key!r} depend on the whole episode")
    truncator = plan.truncator()
    if truncator is not None and truncator.history != 0:
        _refuse_unbounded(truncator, "ends episodes by what came earlier in them")
    lengths = [need.steps for need in needs.values()]
    for index, step in enumerate(plan.steps):
        if step.writes_flags:  # Its condition may read what a later step removes.
            seen = plan.until(index).lookback(env_actions)
            lengths += [need.steps for need in seen.values() if need.steps < math.inf]
    return int(max(lengths))


def _history_of_actions(plan: Plan) -> int:
    """Return on how many earlier steps the encoding of an action depends."""
    total = 0.0
    for index, step in enumerate(plan.steps):
        if step.remembers and not step.transform.chunk_length:
            needs = plan.until(index).lookback(env_actions=True)
            total += max((needs[k].steps for k in step.steering_keys if k in needs), default=0)
            if step.history is None or total == math.inf:
                raise ValueError(
                    "A buffer rebuilds each sample from a bounded window of steps, but the "
                    f"{step.name} maps an action by the whole episode. Store the data with "
                    'chain(data)["action"] as its action, and pass actions="policy".'
                )
            total += step.history
    return int(total)


def _refuse_unbounded(step: Step, reason: str) -> NoReturn:
    raise ValueError(
        f"A buffer rebuilds each sample from a bounded window of steps, but the {step.name} "
        f"{reason}. Move it into an inner env, so that its output is stored: "
        f"TransformedEnv(TransformedEnv(base, {type(step.transform).__name__}(...)), chain, "
        "keep_raw=True). If it needs only the last few frames, set its history."
    )


def _unshared(frame: Frame) -> Frame:
    """Copy the values that may be views or repeats of others, or part of the chain's own memory."""
    seen = set()
    for key, value in frame.items():
        if type(value) is not np.ndarray or value.base is not None or id(value) in seen:
            frame[key] = copy(value)
        seen.add(id(value))
    return frame
