"""A source whose kind of value is not that of its env's frames."""

from __future__ import annotations

from typing import Protocol

from pipeline.arrays.checks import deferring_to
from pipeline.arrays.rows import Mask, Rows, rows_where
from pipeline.arrays.values import as_array, as_numpy, as_tensor
from pipeline.envs.layout import Layout, as_tensors
from pipeline.envs.source import Options, Source
from pipeline.keys import Frame


class Mover(Protocol):
    """The calls by which a source is moved."""

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame: ...

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame: ...

    def reset_ended(self, rows: Rows, before: Frame) -> Frame: ...


def in_kind_of(layout: Layout, source: Source) -> Mover:
    if layout.on_tensors == source.takes_tensors:
        return source
    return (_AsTensors if layout.on_tensors else _AsArrays)(source, layout)


class _Converted:
    def __init__(self, source: Source, layout: Layout) -> None:
        self._source, self._layout = source, layout

    def _tensors(self, frame: Frame) -> Frame:
        return as_tensors(frame, self._layout.specs)

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        raise NotImplementedError

    def reset_ended(self, rows: Rows, before: Frame) -> Frame:
        return self.reset(rows, None, before)


class _AsArrays(_Converted):
    """A tensor simulator on the CPU, where the chain runs on arrays that share its memory."""

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        with self._source.simulation.checking(self._layout.all_rows):
            frame = self._source.step(self._tensors(actions), self._tensors(before), then_reset)
        return as_arrays(frame)

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        flags = self._layout.all_rows if rows.is_all else as_tensor(rows.flags)
        with self._source.simulation.checking(flags):
            chosen = rows if rows.is_all else Mask(flags)
            frame = self._source.reset(chosen, options, self._tensors(before))
        return rows.take(as_arrays(frame))


class _AsTensors(_Converted):
    """An env on the host, under ``compile``. Its own checks still raise at once."""

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        with deferring_to(None):
            return self._tensors(self._source.step(as_arrays(actions), as_arrays(before), False))

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        chosen = rows if rows.is_all else rows_where(as_numpy(rows.flags))
        if chosen is None:
            return before
        with deferring_to(None):
            first = self._tensors(self._source.reset(chosen, options, as_arrays(before)))
        return first if chosen.is_all else chosen.merged([before], [first])[0]


def as_arrays(frame: Frame) -> Frame:
    return {key: as_array(as_tensor(value).cpu()) for key, value in frame.items()}
