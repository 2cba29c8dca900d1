"""Choosing rows of a batch. It is the one thing that has a host form and a device form.

On the host, work is done for the chosen rows alone. On a device, where nothing may be read and
shapes are fixed, it is done for all rows, and the chosen ones are kept. ``None`` stands for no row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from numpy import ndarray

from pipeline.arrays.functions import where, zeros_like
from pipeline.arrays.values import Array, Indices, any_true, put
from pipeline.errors import HookError, NonFiniteError
from pipeline.keys import Frame


class Rows:
    """All rows. Its two subclasses are some of them.

    Attributes:
        flags: For some rows, true in those, with shape ``[*batch, 1]``.
        indices: For some rows on the host, their indices.
    """

    is_all = True
    flags: Array = None
    indices: Indices | None = None

    def pick(self, value: Array) -> Array:
        """Return what to work on for these rows."""
        return value

    def put(self, value: Array, part: Array) -> Array:
        """Return ``value`` with, in these rows, ``part``, which has come from picked values."""
        return part

    def zeroed(self, value: Array) -> Array:
        return zeros_like(value)

    def among_picked(self) -> Rows:
        """Return these rows as they lie in picked values."""
        return ALL

    def visit(self, learn: Callable[..., None], frame: Frame, state: Frame | None) -> None:
        """Show ``learn`` these rows."""
        learn(frame, state)

    def renumbered(self, error: NonFiniteError) -> NonFiniteError:
        """Return an error about picked values with the number that its row has in the batch."""
        return error

    def take(self, frame: Frame) -> Frame:
        return {key: self.pick(value) for key, value in frame.items()}

    def without(self, others: Rows | None) -> Rows | None:
        if others is None:
            return self
        if others.is_all:
            return None
        return rows_where(~others.flags if self.is_all else self.flags > self._beside(others.flags))

    def _beside(self, flags: Array) -> Array:
        return flags

    def merged(self, frames: Sequence[Frame | None], parts: Sequence[Frame | None]) -> list[Frame]:
        """Return each frame with its part in these rows, or ``None`` for ``None``.

        A frame history is both episode state and output, and is large. Such a value is put once.
        """
        known: list[tuple[Array, Array, Array]] = []

        def once(value: Array, part: Array) -> Array:
            for known_value, known_part, result in known:
                if known_value is value and known_part is part:
                    return result
            known.append((value, part, self.put(value, part)))
            return known[-1][2]

        return [
            frame and part and {key: once(value, part[key]) for key, value in frame.items()}  # type: ignore[misc]
            for frame, part in zip(frames, parts)
        ]


ALL = Rows()


class Index(Rows):
    """Some rows on the host, at least one."""

    is_all = False
    indices: Indices

    def __init__(self, flags: ndarray) -> None:
        self.flags = flags
        self.indices = (flags.ravel() if flags.ndim == 2 else flags[..., 0]).nonzero()

    def pick(self, value: Array) -> Array:
        if len(self.indices) == 1 and type(value) is ndarray:
            return value.take(self.indices[0], 0)  # It is several times faster than [].
        return value[self.indices]

    def put(self, value: Array, part: Array) -> Array:
        return put(value, self.indices, part)

    def zeroed(self, value: Array) -> Array:
        return put(value, self.indices, 0)

    def visit(self, learn: Callable[..., None], frame: Frame, state: Frame | None) -> None:
        try:
            learn(self.take(frame), state and self.take(state))
        except NonFiniteError as error:
            raise self.renumbered(error) from None

    def renumbered(self, error: NonFiniteError) -> NonFiniteError:
        row = tuple(int(index[error.row[0]]) for index in self.indices) if error.row else ()
        return NonFiniteError(error.key, row, error.advice)


@dataclass
class Mask(Rows):
    """Some rows on a device, which may be none of them or all."""

    is_all = False
    flags: torch.Tensor

    def put(self, value: Array, part: Array) -> Array:
        if part.shape != value.shape:
            raise HookError(
                "On a device or compiled, a transform's episode state must keep its shape, but one "
                f"has gone from {tuple(part.shape)} to {tuple(value.shape)}."
            )
        return where(self.flags, part, value)

    def zeroed(self, value: Array) -> Array:
        return where(self.flags, value.new_zeros(()), value)

    def among_picked(self) -> Rows:
        return self

    def visit(self, learn: Callable[..., None], frame: Frame, state: Frame | None) -> None:
        learn(frame, state, mask=self.flags)

    def _beside(self, flags: Array) -> Array:
        return flags.to(self.flags.device)


def rows_where(flags: Array) -> Rows | None:
    """Return the rows in which a flag of shape ``[*batch, 1]`` is set. A tensor is not read."""
    if type(flags) is not ndarray:
        return Mask(flags)
    if not any_true(flags):
        return None
    return Index(flags) if flags.ndim > 1 else ALL
