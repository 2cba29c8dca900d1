"""The saved form of a replay buffer, which docs/formats.md describes."""

from __future__ import annotations

import contextlib
import errno
import json
import operator
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.buffer import archives
from pipeline.data.buffer.fields import HELD_AS, Field
from pipeline.data.buffer.priorities import MAX_PRIORITY, Priorities
from pipeline.data.buffer.storage import MISSING, Storage
from pipeline.data.buffer.streams import Streams
from pipeline.files import check_version
from pipeline.keys import as_key, path

__all__: list[str] = []

FORMAT, VERSION = "pipeline.ReplayBuffer", 2
SETTINGS = ("capacity", "actions", "alpha", "beta", "n_step", "gamma")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in HELD_AS}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# What zipfile, json and NumPy raise on bytes that are not what they expect.
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, SyntaxError)
_MISFIT = (LookupError, TypeError, ValueError, OverflowError, RuntimeError)


class Contents(NamedTuple):
    """All of a buffer that its file holds.

    Attributes:
        settings: The constructor's arguments that ``SETTINGS`` names.
        directory: Where the data is mapped from, if it is.
    """

    settings: dict[str, Any]
    directory: Path | None
    generator: np.random.Generator
    streams: Streams | None
    priorities: Priorities | None


def save(contents: Contents, file: Path, check: Callable[[], None]) -> None:
    """Write a file. ``check`` is called once all has been read, and stops that by raising."""
    streams, priorities = contents.streams, contents.priorities
    fields = {} if streams is None else streams.storage.fields
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": contents.settings,
        "mapped": contents.directory is not None,
        "count": 0 if streams is None else streams.storage.count,
        "fields": [
            {"key": path(key), "shape": shape, "dtype": _DTYPE_NAMES[dtype]}
            for key, (shape, dtype) in fields.items()
        ],
        "generator": contents.generator.bit_generator.state,
    }
    if priorities is not None:
        header |= {"highest_priority": priorities.highest, "parked_for": priorities.parked_for}
    with archives.writing(file, header) as archive:
        if streams is None:
            return
        storage, size = streams.storage, len(streams.storage)
        archives.write_rows(archive, "previous", storage.previous[:size])
        archives.write_rows(archive, "heads", streams.heads)
        following = storage.following[:size]
        for index, key in enumerate(fields):
            if key in storage.shared:
                tails = ~following[following < 0]
                archives.write_rows(archive, f"field{index}", storage.tails[key], tails)
            else:
                archives.write_rows(archive, f"field{index}", storage.columns[key][:size])
        if priorities is not None:
            archives.write_rows(archive, "priorities", priorities.values[:size])
            archives.write_rows(archive, "parked", priorities.parked(size))
        check()


def load(
    file: Path, directory: Path | None, empty: Callable[[dict[str, Any]], Contents]
) -> Contents:
    """Read a file. ``empty`` checks the saved settings, and gives the contents to fill."""
    with file.open("rb") as stream:
        with _blaming(file):
            archive = zipfile.ZipFile(stream)
            header = json.loads(archive.read(archives.HEADER))
            _require(header["format"] == FORMAT, f"its format is {header['format']!r}")
            version = operator.index(header["version"])
        check_version(str(file), version, VERSION)
        with _blaming(file):
            directory = directory or (file.parent.absolute() if header["mapped"] else None)
            settings = header["settings"] | ({"actions": None} if version == 1 else {})
            contents = empty({name: settings[name] for name in SETTINGS})
            contents.generator.bit_generator.state = header["generator"]
            streams = None
            if header["fields"]:
                streams = _read_streams(archive, header, contents.settings["capacity"], directory)
                if contents.priorities is not None:
                    _read_priorities(archive, header, contents.priorities, len(streams.storage))
    return contents._replace(directory=directory, streams=streams)


def _read_streams(
    archive: zipfile.ZipFile, header: dict[str, Any], capacity: int, directory: Path | None
) -> Streams:
    fields = {
        as_key(tuple(field["key"])): Field(tuple(field["shape"]), _DTYPES[field["dtype"]])
        for field in header["fields"]
    }
    storage, count = Storage(fields, capacity, directory), header["count"]
    _require(type(count) is int and 0 <= count < 2**62, "the count of steps is not a count")
    size = min(count, capacity)
    previous = archives.read_into(archive, "previous", np.zeros(size, np.int64))
    # The kernels follow links without checking them.
    _require(_within(previous, MISSING, size) and _distinct(previous), "its links are broken")
    tails = storage.restore(count, previous)
    linked = np.flatnonzero(previous >= 0)
    forward = storage.numbers(previous[linked]) < storage.numbers(linked)
    _require(forward.all(), "its links run against time")
    for index, key in enumerate(fields):
        table = storage.tails[key][:tails] if key in storage.shared else storage.columns[key][:size]
        archives.read_into(archive, f"field{index}", table)
    streams = Streams(storage)
    heads = streams.heads = archives.read_integers(archive, "heads")
    _require(_within(heads, MISSING, count) and _distinct(heads), "its streams are broken")
    ends = storage.following[heads[heads >= storage.oldest] % storage.capacity] < 0
    _require(ends.all(), "its streams are broken")
    return streams


def _read_priorities(
    archive: zipfile.ZipFile, header: dict[str, Any], priorities: Priorities, size: int
) -> None:
    values = archives.read_into(archive, "priorities", np.zeros(size))
    parked, highest = archives.read_integers(archive, "parked"), float(header["highest_priority"])
    sound = ((values >= 0) & (values <= highest)).all() and 0 < highest <= MAX_PRIORITY
    _require(sound and _within(parked, 0, size), "its priorities are out of range")
    priorities.set(np.arange(size), values)
    priorities.park(parked)
    priorities.highest, priorities.parked_for = highest, int(header["parked_for"])


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *_MISFIT, OSError) as error:
        # A damaged offset makes zipfile seek outside the file. Other system errors are real.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise ValueError(
            f"{file} is not a whole file from ReplayBuffer.save: it is cut short, damaged or of "
            f"another kind ({error})."
        ) from error


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _within(values: np.ndarray, low: int, end: int) -> bool:
    return bool(((values >= low) & (values < end)).all())


def _distinct(links: np.ndarray) -> bool:
    return bool(np.diff(np.sort(links[links >= 0])).all())
