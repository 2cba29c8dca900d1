"""The keys, shapes and dtypes that a buffer holds, and the check of new data against them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from pipeline.arrays.values import NUMPY_DTYPES
from pipeline.errors import MissingKeyError
from pipeline.keys import (
    CHAIN_ENDS,
    ENDINGS,
    ENV_ACTION,
    FLAGS,
    NEXT,
    STEP_INDEX,
    UNKNOWN_INDEX,
    VALID,
    Frame,
    Key,
)

__all__: list[str] = []

# NumPy has no bfloat16, so such values are held as their bits.
HELD_AS = NUMPY_DTYPES | {torch.bfloat16: np.dtype(np.int16)}
NEXT_FLAGS = tuple((NEXT, flag) for flag in FLAGS)


class Field(NamedTuple):
    """One entry of one transition."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


Fields = Mapping[Key, Field]

# What each mark holds for a step that came without it.
UNMARKED: dict[Key, torch.Tensor] = {
    STEP_INDEX: torch.tensor([UNKNOWN_INDEX], device="cpu"),
    CHAIN_ENDS: torch.zeros(len(ENDINGS), dtype=torch.bool, device="cpu"),
    ENV_ACTION: torch.tensor([False], device="cpu"),
}
_MARK_FIELDS = {key: Field(tuple(value.shape), value.dtype) for key, value in UNMARKED.items()}


def fields_of(leaves: Frame, batch_dims: int) -> dict[Key, Field]:
    """Return the fields of a first write, or raise if a buffer cannot hold it."""
    if not leaves:
        raise ValueError("The data has no entries, so there is nothing to store.")
    fields = {}
    for key, value in leaves.items():
        _check_tensor(key, value)
        field = fields[key] = Field(tuple(value.shape[batch_dims:]), value.dtype)
        if key in (VALID, *NEXT_FLAGS) and (field.dtype != torch.bool or field.nbytes != 1):
            raise ValueError(
                f"{key!r} must be one bool for each transition, but has dtype {field.dtype} and "
                f"shape {field.shape} after the {batch_dims} batch dimensions."
            )
        if _MARK_FIELDS.get(key, field) != field:
            raise ValueError(
                f"{key!r} is a mark of recorded steps, and must be {_MARK_FIELDS[key]}, but is "
                f"{field}. If the entry is your own, rename it."
            )
    return fields


def with_marks_of(fields: Fields, given: Mapping[Key, object]) -> Fields:
    """Return the fields with those marks that only ``given`` has."""
    new = {key: field for key, field in _MARK_FIELDS.items() if key in given and key not in fields}
    return {**fields, **new} if new else fields


def check_keys(fields: Fields, given: Mapping[Key, object]) -> None:
    missing = [key for key in fields if key not in given and key not in UNMARKED]
    if missing:
        raise MissingKeyError(
            f"The data lacks {missing}. Every write needs the keys of the first: {list(fields)}."
        )
    extra = [key for key in given if key not in fields]
    if extra:
        raise MissingKeyError(
            f"The buffer has no place for {extra}. Every write needs the keys of the first: "
            f"{list(fields)}. Drop the others with data.exclude(...)."
        )


def as_stored(fields: Fields, leaves: Frame, batch: tuple[int, ...]) -> Frame:
    """Return the leaves as NumPy arrays of the fields' dtypes, or raise if they do not fit."""
    check_keys(fields, leaves)
    stored, batch_dims = {}, len(batch)
    for key, (shape, dtype) in fields.items():
        value = leaves[key] if key in leaves else UNMARKED[key].expand(*batch, *shape)
        _check_tensor(key, value)
        if value.shape[batch_dims:] != shape:
            raise ValueError(
                f"The buffer holds {key!r} with shape {shape} for each transition, but got "
                f"{tuple(value.shape[batch_dims:])} after the {batch_dims} batch dimensions."
            )
        if not _is_lossless(value.dtype, dtype):
            raise TypeError(
                f"The buffer holds {key!r} as {dtype}, which cannot hold every {value.dtype}. "
                f"If the loss does not matter, convert it with .to({dtype})."
            )
        value = value.to("cpu", dtype)
        if dtype == torch.bfloat16:
            value = value.detach().view(torch.int16)
        stored[key] = value.numpy(force=True)
    return stored


def _check_tensor(key: Key, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"A buffer holds tensors, but {key!r} is a {type(value).__name__}.")
    if value.is_nested or value.layout != torch.strided or value.dtype not in HELD_AS:
        raise TypeError(
            f"A buffer holds dense tensors of the ordinary dtypes, but {key!r} is sparse, ragged "
            f"or of another dtype ({value.dtype})."
        )


def _is_lossless(given: torch.dtype, held: torch.dtype) -> bool:
    if given == held or given == torch.bool:
        return True
    if held == torch.bfloat16:
        return given.itemsize == 1
    source = np.dtype(np.float32) if given == torch.bfloat16 else NUMPY_DTYPES[given]
    target = NUMPY_DTYPES[held]
    # NumPy calls int64 to float64 safe, although it rounds.
    rounds = source.kind in "iu" and source.itemsize == 8 and target.kind in "fc"
    return bool(np.can_cast(source, target)) and not rounds
