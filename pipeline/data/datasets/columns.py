"""The columns of an interaction log as checked arrays of ids, rewards and times."""

from __future__ import annotations

import contextlib
import datetime
import numbers
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.errors import MissingKeyError

__all__: list[str] = []

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d\d:)")
_MICROSECOND = datetime.timedelta(microseconds=1)
_EPOCHS = {
    False: datetime.datetime(1970, 1, 1),
    True: datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc),
}


class Column:
    """One column of a DataFrame or a mapping, with no value missing."""

    def __init__(self, log: Any, name: str) -> None:
        if not hasattr(log, "keys"):
            raise TypeError(
                "The log must be a pandas DataFrame or a mapping from column names to columns, "
                f"but got {type(log).__name__}."
            )
        names = list(log.keys())
        if name not in names:
            raise MissingKeyError(f"The log has no column {name!r}. Its columns are {names}.")
        source = log[name]
        if getattr(getattr(source, "dtype", None), "tz", None) is not None:
            # UTC instants, where pandas would give one object for each row.
            source = np.asarray(source, source.dtype.base)
        # NumPy would turn the list [1, "a"] into strings, and round large integers among floats.
        dtype = None if hasattr(source, "__array__") else object
        self.name, self.values = name, np.asarray(source, dtype)
        if self.values.ndim != 1:
            raise ValueError(
                f"Column {name!r} must hold one value for each event, but has shape "
                f"{self.values.shape}."
            )
        if self.values.dtype.kind in "ST":
            self.values = self.values.astype(object)
        if np.ma.isMaskedArray(source):
            self._refuse_missing(np.ma.getmaskarray(source))
        self._refuse_missing(_missing(self.values))

    def ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct ids in order, and each row's position among them."""
        values, advice = self.values, "Ids must be all integers or all strings."
        if values.dtype.kind in "OU" and isinstance(values[0], str):
            self._require((str,), advice)
            return _distinct_objects(values)
        values = self._numbers(advice)
        if values.dtype.kind == "f":
            self._refuse(values != np.floor(values), advice)
            self._refuse(
                ~(np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)),
                f"As {values.dtype}, ids this large may have merged. Load them as integers.",
            )
            values = values.astype(np.int64)
        return _distinct_objects(values) if values.dtype == object else _distinct_integers(values)

    def rewards(self) -> np.ndarray:
        values = self._numbers("Rewards must be numbers.")
        with np.errstate(over="ignore"):
            rewards = values.astype(np.float32)
        self._refuse(~np.isfinite(rewards), "Rewards must be finite as float32.")
        return rewards

    def times(self) -> np.ndarray:
        """Return values that sort as the moments do."""
        values = self.values
        if values.dtype.kind in "Mm":
            return values.astype(np.int64)
        if isinstance(values[0], (str, datetime.date, np.datetime64)):
            return self._instants()
        values = self._numbers("Times must be all numbers or all dates.")
        if values.dtype.kind == "f":
            self._refuse(np.isinf(values), "Times must be finite.")
            if values.itemsize < 8:
                self._refuse(
                    np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1),
                    f"As {values.dtype}, times this large have lost their order. Load them as "
                    "integers or float64.",
                )
        return values

    def _instants(self) -> np.ndarray:
        if all(isinstance(value, np.datetime64) for value in self.values):
            return np.array(self.values.tolist(), "datetime64").astype(np.int64)
        moments = [_moment(value) for value in self.values.tolist()]
        self._refuse(
            np.array([moment is None for moment in moments]),
            'It cannot be ordered safely: only dates and ISO 8601 text such as "2024-01-31 09:30" '
            "can. Convert the column to numbers, or with pandas.to_datetime(column, format=...).",
        )
        zoned = np.array([moment.utcoffset() is not None for moment in moments])
        self._refuse(
            zoned != zoned[0], "Times with and without a time zone cannot be ordered together."
        )
        epoch = _EPOCHS[bool(zoned[0])]
        return np.array([(moment - epoch) // _MICROSECOND for moment in moments])

    def _numbers(self, advice: str) -> np.ndarray:
        """Return a numeric array, or one of Python ints where int64 is too small for them."""
        values = self.values
        if values.dtype.kind in "biuf":
            return values
        if values.dtype != object:
            raise TypeError(self._message(0, advice))
        kinds = self._require((numbers.Real, np.bool_), advice)
        if not all(issubclass(kind, numbers.Integral) for kind in kinds):
            return values.astype(np.float64)
        try:
            return values.astype(np.int64)
        except OverflowError:
            return values

    def _require(self, allowed: tuple[type, ...], advice: str) -> set[type]:
        kinds = set(map(type, self.values)) if self.values.dtype == object else set()
        if not all(issubclass(kind, allowed) for kind in kinds):
            wrong = _where(lambda value: not isinstance(value, allowed), self.values)
            raise TypeError(self._message(int(wrong.argmax()), advice))
        return kinds

    def _refuse(self, wrong: np.ndarray, advice: str) -> None:
        if wrong.any():
            raise ValueError(self._message(int(wrong.argmax()), advice))

    def _refuse_missing(self, missing: np.ndarray) -> None:
        if missing.any():
            raise ValueError(
                f"Column {self.name!r} has a missing value in row {missing.argmax()}, counting "
                f"from 0, and {missing.sum()} in all. Drop or fill those rows."
            )

    def _message(self, row: int, advice: str) -> str:
        value = self.values[row]
        shown = value.item() if isinstance(value, (np.number, np.str_)) else value
        return f"Column {self.name!r} holds {shown!r} in row {row}, counting from 0. {advice}"


def _where(test: Callable[[object], bool], values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(test, values), bool, len(values))


def _missing(values: np.ndarray) -> np.ndarray:
    kind = values.dtype.kind
    if kind in "fMm":
        return np.isnan(values)
    if kind == "U" or (kind == "O" and set(map(type, values)) <= {str, int}):
        return values == ""
    return _where(_is_missing, values) if kind == "O" else np.zeros(0, bool)


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no truth value.
        return True
    except ValueError:  # An array in a cell is wrong, and is reported as such later.
        return False


def _moment(value: Any) -> Any:
    """Return the value as a datetime, or ``None`` if it is not one beyond doubt."""
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime.combine(value, datetime.time())
    if isinstance(value, str) and _ISO_DATE.match(value):
        with contextlib.suppress(ValueError):
            # Python 3.10 does not read "Z".
            return datetime.datetime.fromisoformat(value.replace("Z", "+00:00"))
    return None


def _distinct_objects(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Hashing every row and sorting the few distinct ones beats sorting every row.
    rows = values.tolist()
    positions = {value: position for position, value in enumerate(sorted(set(rows)))}
    indices = np.fromiter(map(positions.__getitem__, rows), np.int64, len(rows))
    return np.array(list(positions), object), indices


def _distinct_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = int(values.min()), int(values.max())
    if high - low > 4 * len(values) or high >= 2**63:
        ids, indices = np.unique(values, return_inverse=True)
        return ids, indices.astype(np.int64, copy=False)
    # Ids in a narrow range need no sort.
    offsets = np.subtract(values, low, dtype=np.int64, casting="unsafe")
    seen = np.zeros(high - low + 1, bool)
    seen[offsets] = True
    return np.flatnonzero(seen) + low, (np.cumsum(seen, dtype=np.int64) - 1)[offsets]
