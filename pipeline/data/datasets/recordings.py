"""Recorded steps that are held as columns, as trajectories in this library's layout."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from tensordict import TensorDict

from pipeline.arrays.values import TORCH_DTYPES, as_tensor
from pipeline.data.datasets.columns import Column
from pipeline.data.datasets.tables import Table, opened
from pipeline.engine.recorded.specs import NOT_OBSERVATIONS
from pipeline.errors import MissingKeyError
from pipeline.keys import (
    ACTION,
    DONE,
    ENV_ACTION,
    FLAGS,
    NEXT,
    REWARD,
    STEP_INDEX,
    TERMINATED,
    TIME,
    TRUNCATED,
    Frame,
    Key,
    join,
    nest,
    path,
)

__all__ = ["from_columns"]

_OBSERVATION = "observation"
_USUAL_NAMES = {
    "observations": ("observations", "observation", "obs"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "terminated": ("terminals", "terminal", "terminations", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated"),
    "done": ("dones", "done"),
    "episode": ("episode_index", "episode_id", "episode"),
}
_FRAME_INDEX = "frame_index"


def from_columns(
    columns: Any,
    *,
    observations: str | Iterable[str] | None = None,
    action: str | None = None,
    reward: str | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    done: str | None = None,
    episode: str | None = None,
) -> TensorDict:
    """Return a table of steps as episodes end to end, in batch shape ``[steps]`` named ``"time"``.

    The arguments name columns, and by default those that D4RL, LeRobot and Gymnasium use. Other
    columns, and LeRobot's images and videos, are not read. A group of observations or actions
    stands for its columns, as ``observation`` does for ``observation.state``. One observation
    becomes ``"observation"``, and several keep their names without that prefix. A reward or a flag
    may have ``next.`` before its name, and a ``/`` counts as a dot.

    Episodes end where the id changes or, without ids, where a flag is set. An end that is no
    termination is a truncation. Each step has its ``"index_in_episode"``, and a true
    ``"is_env_action"``.

    The next observation is in the column with ``next_`` or ``next.`` before its name, or else in
    the next row. Then an episode that terminates keeps its last row, which follows itself. The last
    row of any other gives only its observation.

    Args:
        columns: A mapping from names to arrays, a DataFrame, an Arrow table, or the path of an
            ``.npz``, ``.hdf5``, ``.h5`` or ``.parquet`` file or of a folder of Parquet files.
        observations: One name, or several. The default is ``observations``, ``observation`` or
            ``obs``.
        action: The env's actions. The default is ``actions`` or ``action``.
        reward: The rewards, if there are any. The default is ``rewards`` or ``reward``.
        terminated: A flag on an episode's last row. The default is ``terminals``, ``terminal``,
            ``terminations`` or ``terminated``.
        truncated: The same for a time limit. The default is ``timeouts``, ``timeout``,
            ``truncations`` or ``truncated``.
        done: The same for either end. The default is ``dones`` or ``done``. Without
            ``terminated``, each ``done`` that is no truncation is a termination.
        episode: An id for each episode. The default is ``episode_index``, ``episode_id`` or
            ``episode``.

    Raises:
        ValueError: For columns of unequal length, NaN, and episodes whose rows are mixed or whose
            ends cannot be told. It names the column and the row.

    >>> data = from_columns({"obs": [1, 2, 3, 7, 8], "action": [0] * 5, "episode": [0, 0, 0, 1, 1]})
    >>> data["observation"].tolist(), data["next", "observation"].tolist()
    ([1, 2, 7], [2, 3, 8])
    """
    with opened(columns) as table:
        reader = _Reader(table)
        seen = _observation_keys(reader.names("observations", observations))
        actions = reader.names("action", action)
        roots = {key: reader.numbers(name) for key, name in seen.items()}
        frame: Frame = {_action_key(name, actions): reader.numbers(name) for name in actions}
        if name := reader.name("reward", reward):
            frame[NEXT, REWARD] = reader.rewards(name)[:, None]
        later = reader.next_names(seen)
        following = {key: reader.numbers(name) for key, name in later.items()}
        flags = {"terminated": terminated, "truncated": truncated, "done": done}
        ends = _Ends(reader, flags, episode)
        for key, name in later.items():
            ends.follow(seen[key], roots[key], name, following[key])
        if not later:
            ends.check_are_known()
    return _as_steps(roots, following, frame, ends)


class _Reader:
    """Reads checked columns, which all have as many rows as the first."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._first: tuple[str, int] | None = None

    @property
    def rows(self) -> int:
        return 0 if self._first is None else self._first[1]

    def names(self, role: str, given: str | Iterable[str] | None) -> list[str]:
        """Return the columns of a role that can have several. A group stands for its columns."""

        def matching(name: str) -> list[str]:
            below = [each for each in self.table if _dotted(each).startswith(f"{_dotted(name)}.")]
            return [name] if name in self.table else below

        if given is None:
            if found := next(filter(None, map(matching, _USUAL_NAMES[role])), None):
                return found
            raise MissingKeyError(
                f"No column has one of the names {_USUAL_NAMES[role]}, so pass {role}=. The "
                f"columns are {list(self.table)!r:.500}."
            )
        names = [given] if isinstance(given, str) else list(given)
        if not names:
            raise ValueError(f"{role} names no column.")
        return [each for name in names for each in matching(name) or [name]]

    def name(self, role: str, given: str | None) -> str | None:
        """Return the column of a role that has at most one. One under ``next`` comes first."""
        usual = _USUAL_NAMES[role]
        return given or self._first_of([*(f"next.{name}" for name in usual), *usual])

    def next_names(self, seen: dict[Key, str]) -> dict[Key, str]:
        """Return the column of the next observation for each of these, or for none."""
        found = {key: self._first_of(_next_names(name)) for key, name in seen.items()}
        if any(found.values()):
            return {key: name or f"next_{seen[key]}" for key, name in found.items()}
        return {}

    def _first_of(self, names: Iterable[str]) -> str | None:
        known = {_dotted(name): name for name in self.table}
        return next((known[name] for name in names if name in known), None)

    def values(self, name: str) -> np.ndarray:
        if name not in self.table:
            raise MissingKeyError(
                f"There is no column {name!r}. The columns are {list(self.table)!r:.500}."
            )
        values = self.table[name]()
        rows = len(values) if values.ndim else 0
        first, count = self._first = self._first or (name, rows)
        if not count:
            raise ValueError(f"Column {first!r} has no rows.")
        if rows != count:
            raise ValueError(
                f"Column {name!r} has {rows} rows, and column {first!r} has {count}. So row "
                f"{min(rows, count)}, counting from 0, is missing in one of them."
            )
        return values

    def numbers(self, name: str) -> np.ndarray:
        values = self.values(name)
        if (dtype := values.dtype.newbyteorder("=")) not in TORCH_DTYPES:
            cells = values.reshape(len(values), -1)
            kinds = (np.array(cell.tolist()).dtype.kind for cell in cells)
            row = next((row for row, kind in enumerate(kinds) if kind not in "biuf"), 0)
            raise TypeError(
                f"Column {name!r} holds {values[row]!r:.60} in row {row}, counting from 0, and not "
                "numbers. To leave out an observation, name the others."
            )
        if dtype.kind == "f":
            self.refuse(name, ~np.isfinite(values), "holds NaN or infinity")
        return values.astype(dtype, copy=False)

    def scalars(self, name: str) -> np.ndarray:
        return _one_for_each_row(name, self.numbers(name))

    def rewards(self, name: str) -> np.ndarray:
        values = self.scalars(name)
        self.refuse(name, np.abs(values) > np.finfo(np.float32).max, "is too large for float32")
        return values.astype(np.float32)

    def flags(self, name: str) -> np.ndarray:
        values = self.scalars(name)
        self.refuse(name, (values != 0) & (values != 1), "is neither true nor false")
        return values.astype(bool)

    def refuse(self, name: str, wrong: np.ndarray, fault: str, advice: str = "") -> None:
        if wrong.any():
            row = wrong.reshape(len(wrong), -1).any(1).argmax()
            raise ValueError(
                f"Column {name!r} {fault} in row {row}, counting from 0. {advice}".strip()
            )


def _dotted(name: str) -> str:
    return name.replace("/", ".")


def _next_names(name: str) -> list[str]:
    """One that is usual for observations has the others as synonyms."""
    first, dot, rest = _dotted(name).partition(".")
    synonyms = _USUAL_NAMES["observations"] if first in _USUAL_NAMES["observations"] else ()
    return [f"next{link}{each}{dot}{rest}" for each in (first, *synonyms) for link in "_."]


def _one_for_each_row(name: str, values: np.ndarray) -> np.ndarray:
    if values.size != len(values):
        raise ValueError(f"Column {name!r} needs one value in each row, not {values.shape[1:]}.")
    return values.reshape(-1)


class _Ends:
    """Which rows are the last of their episodes, and which of those have terminated."""

    def __init__(self, reader: _Reader, given: dict[str, str | None], episode: str | None) -> None:
        self._reader, ids = reader, reader.name("episode", episode)
        names = {role: name for role in given if (name := reader.name(role, given[role]))}
        by_name = {name: reader.flags(name) for name in names.values()}
        flags = {role: by_name[name] for role, name in names.items()}
        unset = np.zeros(reader.rows, bool)
        by_done = flags.get("done", unset) & ~flags.get("truncated", unset)
        self.terminated = flags.get("terminated", by_done)
        self.last = self._by_id(ids, by_name) if ids else np.any([unset, *flags.values()], 0)
        self._flag_names, self._has_any = list(by_name), bool(ids or self.last.any())
        self._knows_cuts = bool(ids) or "truncated" in flags
        self.last[-1] = True

    def _by_id(self, name: str, flags: dict[str, np.ndarray]) -> np.ndarray:
        reader = self._reader
        ids = Column({name: _one_for_each_row(name, reader.values(name))}, name).ids()[1]
        first = np.diff(ids, prepend=-1) != 0
        again = first.copy()
        again[np.unique(ids, return_index=True)[1]] = False
        advice = "The rows of an episode must lie together and in order, with an id of their own."
        reader.refuse(name, again, "returns to an earlier episode", advice)
        if _FRAME_INDEX in reader.table:
            index = reader.scalars(_FRAME_INDEX).astype(np.int64)
            jumps = ~first & (np.diff(index, prepend=0) != 1)
            reader.refuse(_FRAME_INDEX, jumps, "does not go up by one", advice)
        last = np.roll(first, -1)
        for flag, is_set in flags.items():  # LeRobot's can come on early, and then stay on.
            early = is_set & ~last & ~np.roll(is_set, -1)
            reader.refuse(flag, early, "ends an episode", f"But column {name!r} goes on there.")
        return last

    def check_are_known(self) -> None:
        if not self._has_any:
            flags = self._flag_names
            cause = f"Column {flags[0]!r} is true in no row" if flags else "No column ends episodes"
            raise ValueError(
                f"{cause}, from row 0 to row {len(self.last) - 1}, so it cannot be told where they "
                "end. Pass terminated=, truncated= or episode=, whose column may be all one id."
            )

    def follow(self, name: str, roots: np.ndarray, next_name: str, following: np.ndarray) -> None:
        """End an episode where an observation does not go on, or raise if all ends are known."""
        if roots.shape != following.shape:
            raise ValueError(
                f"Column {name!r} has shape {roots.shape}, and {next_name!r} {following.shape}."
            )
        differs = roots[1:] != following[:-1].astype(roots.dtype, copy=False)
        jumps = np.append(differs.any(tuple(range(1, roots.ndim))), False) & ~self.last
        if self._knows_cuts:
            advice = "No episode ends there, so rows are missing or out of order."
            self._reader.refuse(next_name, jumps, f"differs from the next {name!r}", advice)
        self.last |= jumps


def _without_prefix(name: str, role: str) -> list[str]:
    parts = _dotted(name).split(".")
    return parts[1:] if len(parts) > 1 and parts[0] in _USUAL_NAMES[role] else parts


def _observation_keys(names: list[str]) -> dict[Key, str]:
    if len(names) == 1:
        return {_OBSERVATION: names[0]}
    keys: dict[Key, str] = {}
    for name in names:
        key = join(*_without_prefix(name, "observations"))
        if key in keys or path(key)[0] in NOT_OBSERVATIONS:
            raise ValueError(f"Column {name!r} would be the observation {key!r}, which is taken.")
        keys[key] = name
    return keys


def _action_key(name: str, names: list[str]) -> Key:
    return ACTION if len(names) == 1 else join(ACTION, *_without_prefix(name, "action"))


def _as_steps(roots: Frame, following: Frame, others: Frame, ends: _Ends) -> TensorDict:
    rows, last, terminated = np.arange(len(ends.last)), ends.last, ends.terminated & ends.last
    index = rows - np.maximum.accumulate(np.where(np.roll(last, 1), rows, 0))
    later = rows
    if not following:
        is_cut = last & ~terminated  # What follows such a row is unknown, and would be needed.
        later, last = np.where(last, rows, rows + 1), last | np.roll(is_cut, -1)
        rows = rows[~is_cut]
    if not len(rows):
        raise ValueError("Each episode has only one row, and no next observation.")
    flags = {DONE: last, TERMINATED: terminated, TRUNCATED: last & ~terminated}
    frame = {key: x[rows] for key, x in (roots | others).items()}
    for key, x in (following or roots).items():
        frame[join(NEXT, key)] = x[later[rows]].astype(roots[key].dtype, copy=False)
    frame |= {(NEXT, flag): x[rows, None] for flag, x in flags.items()}
    frame |= {flag: np.zeros((len(rows), 1), bool) for flag in FLAGS}
    frame |= {STEP_INDEX: index[rows, None], ENV_ACTION: np.ones((len(rows), 1), bool)}
    return nest({key: as_tensor(x) for key, x in frame.items()}, [len(rows)], None, [TIME])
