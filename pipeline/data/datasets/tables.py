"""Named columns, from memory or from a file, each read when it is asked for."""

from __future__ import annotations

import contextlib
import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.errors import import_extra

__all__: list[str] = []

Table = dict[str, Callable[[], np.ndarray]]
SUFFIXES = (".npz", ".hdf5", ".h5", ".parquet")


def is_table(source: object) -> bool:
    """Whether it is a mapping, a DataFrame or an Arrow table."""
    return hasattr(source, "keys") or _is_arrow(source)


def _is_arrow(source: object) -> bool:
    return hasattr(source, "schema") and hasattr(source, "column")


def is_table_path(path: Path) -> bool:
    """Whether it names a file of columns, or a folder of Parquet files."""
    return any(path.glob("**/*.parquet")) if path.is_dir() else path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Table]:
    if not isinstance(source, (str, os.PathLike)):
        yield _in_memory(source)
        return
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if not is_table_path(path):
        raise ValueError(
            f"{path} is neither a file with a suffix in {SUFFIXES} nor a folder of Parquet files."
        )
    with contextlib.ExitStack() as stack:
        try:
            table = _in_file(path, stack)
        except (EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"Cannot read {path} as what its name says: {error}") from error
        yield table


def _in_file(path: Path, stack: contextlib.ExitStack) -> Table:
    if path.is_dir() or path.suffix.lower() == ".parquet":
        parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
        folder = path / "data" if (path / "data").is_dir() else path  # LeRobot has "meta" beside.
        files = parquet.ParquetDataset(folder)
        return _from_arrow(files.schema, lambda name: files.read([name])[name])
    if path.suffix.lower() == ".npz":
        return _in_memory(np.lib.npyio.NpzFile(stack.enter_context(path.open("rb"))))
    return _in_memory(stack.enter_context(import_extra("h5py", "hdf5", "Reading HDF5").File(path)))


def _in_memory(source: Any, prefix: str = "") -> Table:
    """The columns of a nested mapping, or of a group, get names such as ``"outer/inner"``."""
    if _is_arrow(source):
        return _from_arrow(source.schema, source.column)
    if not is_table(source):
        raise TypeError(
            "The columns must be a mapping, a DataFrame, an Arrow table or the path of a file, but "
            f"got a {type(source).__name__}."
        )
    table: Table = {}
    is_nested = not (isinstance(source, np.lib.npyio.NpzFile) or hasattr(source, "columns"))
    for name in source.keys():  # noqa: SIM118
        if is_nested and hasattr(source[name], "keys") and not hasattr(source[name], "__array__"):
            table |= _in_memory(source[name], f"{prefix}{name}/")
        else:
            table[f"{prefix}{name}"] = functools.partial(_read, source, name, f"{prefix}{name}")
    return table


def _read(source: Any, key: str, name: str) -> np.ndarray:
    try:
        column = source[key]
        if isinstance(column, torch.Tensor):
            return column.numpy(force=True)
        values = np.asanyarray(column) if hasattr(column, "__array__") else list(column)
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"Column {name!r} cannot be read: {error}") from error
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = np.ma.getmaskarray(values).reshape(len(values), -1).any(1).argmax()
        raise _missing_value(name, int(row))
    if isinstance(values, np.ndarray) and (values.dtype != object or not values.ndim):
        return np.asarray(values)
    shapes = [np.shape(cell) for cell in values]
    _check_alike(name, np.array([shape == shapes[0] for shape in shapes]))
    return np.array(list(values))


def _missing_value(name: str, row: int) -> ValueError:
    return ValueError(f"Column {name!r} has a missing value in row {row}, counting from 0.")


def _check_alike(name: str, is_like_first: np.ndarray) -> None:
    if not is_like_first.all():
        raise ValueError(
            f"Column {name!r} has another shape in row {is_like_first.argmin()}, counting from 0, "
            "than in its first."
        )


def _from_arrow(schema: Any, column: Callable[[str], Any]) -> Table:
    def read(name: str) -> np.ndarray:
        compute = import_extra("pyarrow.compute", "parquet", "Reading an Arrow table")
        values = column(name)
        rows, shape = len(values), list[int]()
        while rows:
            if isinstance(values.type, import_extra("pyarrow", "parquet", "").BaseExtensionType):
                values = values.combine_chunks().storage
            if values.null_count:
                row = compute.index(values.is_null(), True).as_py() // int(np.prod(shape))
                raise _missing_value(name, row)
            if not hasattr(values.type, "value_field"):
                break
            lengths = np.asarray(compute.list_value_length(values))
            _check_alike(name, (lengths == lengths[0]).reshape(rows, -1).all(1))
            values, shape = compute.list_flatten(values), [*shape, int(lengths[0])]
        return np.asarray(values).reshape(rows, *shape)

    return {each.name: functools.partial(read, each.name) for each in schema if not _is_media(each)}


def _is_media(field: Any) -> bool:
    """LeRobot holds an image or a frame of a video as a struct, with the path of its file."""
    return "path" in getattr(field.type, "names", ())
