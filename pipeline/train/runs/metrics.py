"""A run's metrics: one JSON line for each update, and the same as TensorBoard events."""

from __future__ import annotations

import importlib.util
import io
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import import_extra
from pipeline.files import check_version, write_atomically
from pipeline.train.runs.checkpoints import Folder, file_in

VERSION = 1
FILE_NAME = "metrics.jsonl"


def read_metrics(run: Folder) -> list[dict[str, Any]]:
    """Return one dict for each update of the run in this folder, also while it trains.

    For example, ``read_metrics("runs/cartpole")[-1]["mean_return"]``.
    """
    file = file_in(run, FILE_NAME)
    lines = file.read_bytes().split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            _check_types(row)
        except (KeyError, TypeError, ValueError):
            # A last line without its end was cut short by a kill or a full disk.
            if number == len(lines) or not line.strip():
                continue
            raise ValueError(f"Line {number} of {file} is damaged. Mend or remove it.") from None
        check_version(str(file), row["version"], VERSION)
        rows.append(row)
    return rows


def _check_types(row: dict[str, Any]) -> None:
    if type(row["version"]) is not int or type(row["step"]) is not int:
        raise TypeError
    for name in "mean_return", "explained_variance":
        if row["version"] <= VERSION and not isinstance(row.get(name), (int, float, type(None))):
            raise TypeError


def copy_metrics(source: Path, target: Path, step: int) -> None:
    """Give the folder ``target`` the metrics that ``source`` has up to this step."""
    rows = read_metrics(source) if (source / FILE_NAME).exists() else []
    write_atomically(target / FILE_NAME, b"".join(_line(x) for x in rows if x["step"] <= step))


class MetricsLog:
    """Appends to a run's metrics, after dropping any from beyond the step that it goes on from."""

    def __init__(self, folder: Path, step: int) -> None:
        self._file = folder / FILE_NAME
        copy_metrics(folder, folder, step)
        lines = self._file.read_bytes().splitlines(keepends=True)
        self._row = json.loads(lines[-1]) if lines else {}
        self._row_start = sum(map(len, lines[:-1]))
        self._events: Path | None = None
        if importlib.util.find_spec("tensorboard"):
            self._events = folder / f"events.out.tfevents.{time.time_ns()}"
            self._add_event(file_version="brain.Event:2")
            # A session's start makes TensorBoard drop the later steps of earlier sessions.
            self._add_event(step=step + 1, session_log={"status": "START"})

    def write(self, metrics: Mapping[str, Any]) -> None:
        self._row = as_json(metrics)
        self._row_start = self._file.stat().st_size
        _append(self._file, _line({"version": VERSION, **self._row}))
        self._add_numbers(self._row)

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Add to the last line those of ``metrics`` that it lacks, and numbers that differ."""
        added = {
            name: value
            for name, value in as_json(metrics).items()
            if name not in self._row
            or (
                name != "step"
                and isinstance(value, (int, float, type(None)))
                and value != self._row[name]
            )
        }
        if added and self._row:
            self._row |= added
            _append(self._file, _line({"version": VERSION, **self._row}), self._row_start)
            self._add_numbers(added)

    def _add_numbers(self, row: Mapping[str, Any]) -> None:
        numbers = {n: v for n, v in row.items() if isinstance(v, (int, float)) and n != "step"}
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._add_event(step=self._row["step"], summary={"value": values})

    def _add_event(self, **fields: Any) -> None:
        # TensorBoard's own writer works on a thread, where a full disk could not be reported.
        if self._events is not None:
            protos, records = (
                import_extra(f"tensorboard.{module}", "tensorboard", "Writing events")
                for module in ("compat.proto.event_pb2", "summary.writer.record_writer")
            )
            event, record = protos.Event(wall_time=time.time(), **fields), io.BytesIO()
            records.RecordWriter(record).write(event.SerializeToString())
            _append(self._events, record.getvalue())


def as_json(metrics: Mapping[str, Any]) -> dict[str, object]:
    """Return plain values: numbers for tensors and arrays, and ``None`` for what is not finite."""

    def plain(value: Any) -> object:
        if not hasattr(value, "tolist"):
            return str(value)
        return value.item() if math.prod(value.shape) == 1 else value.tolist()

    own = {str(name): value for name, value in metrics.items() if name != "version"}
    return json.loads(json.dumps(own, default=plain), parse_constant=lambda name: None)


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _append(file: Path, content: bytes, at: int | None = None) -> None:
    try:
        with file.open("ab") as stream:
            if at is not None:
                stream.truncate(at)
            stream.write(content)
    except OSError as error:
        reason = f"Cannot write {file}: {error.strerror}. The last checkpoint is intact."
        raise OSError(reason) from error
