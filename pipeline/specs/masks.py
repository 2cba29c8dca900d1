"""How the flags of an action mask line up with the choices of an action."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.keys import DEFAULT_MASK, Key, path
from pipeline.specs.discrete import Binary, MultiCategorical, OneHot
from pipeline.specs.spec import TensorSpec, bounds_of

__all__: list[str] = []

MASK_NAMES = (DEFAULT_MASK, "action_masks")


def has_mask_name(key: Key) -> bool:
    return any(name in MASK_NAMES for name in path(key))


def is_continuous(action: TensorSpec) -> bool:
    return action.dtype.is_floating_point and not isinstance(action, (Binary, OneHot))


def choices_of(action: TensorSpec) -> tuple[Tensor, Tensor]:
    """Return the lowest value of each element of a discrete action, and how many values it has."""
    if isinstance(action, OneHot):
        return torch.zeros(action.shape[:-1]), torch.full(action.shape[:-1], action.n)
    low, high = bounds_of(action) or (torch.tensor(0), torch.tensor(math.inf))
    return low.double(), high.double() - low.double() + 1


@dataclass(frozen=True)
class MaskFormat:
    """Reads a mask as a table, with one row for each decision that is made on its own.

    Attributes:
        shape: That of the mask.
        elements: The shape of the action, without the dimension of a one-hot.
        counts: How many choices each element has.
        is_joint: Whether there is a flag for each combination of choices, and so a single row.
            Otherwise there is a flag for each choice, and a row for each element.
    """

    shape: tuple[int, ...]
    elements: tuple[int, ...]
    counts: tuple[int, ...]
    is_joint: bool

    @classmethod
    def of(cls, action: TensorSpec, mask: TensorSpec) -> MaskFormat:
        if is_continuous(action) or bounds_of(action) is None:
            raise ValueError(f"A mask needs a discrete action, but got {action}.")
        per_element, shape = choices_of(action)[1].long(), tuple(mask.shape)
        elements, counts = tuple(per_element.shape), tuple(per_element.flatten().tolist())
        by_choice: list[tuple[int, ...]] = [(sum(counts),)]
        if len(set(counts)) == 1:
            by_choice.insert(0, (*elements, counts[0]))
        if shape not in (*by_choice, counts):
            shapes = " or ".join(map(str, dict.fromkeys([*by_choice, counts])))
            raise ValueError(f"The mask needs shape {shapes}, but has {shape}.")
        # For two elements of two choices, (2, 2) could be either. It is joint if it is an nvec.
        is_joint = shape == counts and (
            shape not in by_choice or isinstance(action, MultiCategorical)
        )
        return cls(shape, elements, counts, is_joint and len(counts) > 1)

    @classmethod
    def of_parts(cls, action: TensorSpec, parts: Sequence[TensorSpec]) -> MaskFormat:
        """Return the format of one mask for each element, once they are joined end to end."""
        shapes = [tuple(part.shape) for part in parts]
        needed = [(count,) for count in choices_of(action)[1].long().flatten().tolist()]
        if shapes != needed:
            raise ValueError(f"The parts of the mask need the shapes {needed}, but have {shapes}.")
        return cls.of(action, Binary(sum(count for (count,) in needed)))

    def table(self, mask: Tensor) -> Tensor:
        """Return what is allowed, as bool ``[*batch, rows, choices]``."""
        batch = mask.shape[: mask.ndim - len(self.shape)]
        flags, widest = (mask != 0).reshape(*batch, math.prod(self.shape)), max(self.counts)
        if self.is_joint:
            return flags.unsqueeze(-2)
        if min(self.counts) == widest:
            return flags.reshape(*batch, len(self.counts), widest)
        rows = flags.split(list(self.counts), -1)
        return torch.stack([functional.pad(row, (0, widest - row.shape[-1])) for row in rows], -2)

    def as_elements(self, columns: Tensor) -> Tensor:
        """Return each element's choice, given the chosen column of each row of the table."""
        if self.is_joint:
            columns = torch.cat([columns // step % n for step, n in self._strides()], -1)
        return columns.reshape(columns.shape[:-1] + self.elements)

    def as_columns(self, choices: Tensor) -> Tensor:
        """The inverse of ``as_elements``."""
        batch = choices.shape[: choices.ndim - len(self.elements)]
        flat = choices.reshape(*batch, len(self.counts))
        if not self.is_joint:
            return flat
        terms = [flat[..., i] * step for i, (step, _) in enumerate(self._strides())]
        return torch.stack(terms, -1).sum(-1, keepdim=True)

    def _strides(self) -> list[tuple[int, int]]:
        return [(math.prod(self.counts[i + 1 :]), n) for i, n in enumerate(self.counts)]
