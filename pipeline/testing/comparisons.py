"""Finding the key at which data departs from its specs, or from other data."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase

from pipeline.keys import Key, flatten
from pipeline.specs import TensorSpec


class Mismatch(Exception):
    """What a check found, at ``key`` if one key is to blame."""

    def __init__(self, message: str, key: Key | None = None) -> None:
        super().__init__(message)
        self.key = key


def expect_specs(data: TensorDictBase, specs: Mapping[Key, TensorSpec]) -> None:
    leaves = flatten(data)
    for key, spec in specs.items():
        value = leaves[key]
        if not spec.is_in(value):
            values = value.double()
            raise Mismatch(
                f"Its spec is {spec}, but its values reach from {values.min():.6g} to "
                f"{values.max():.6g}.",
                key,
            )


def expect_equal(ours: TensorDictBase, theirs: TensorDictBase, how: str) -> None:
    """Raise unless both have the same entries, up to the rounding of floats."""
    left, right = flatten(ours), flatten(theirs)
    for key in left | right:
        a, b = left.get(key), right.get(key)
        if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            found = ["absent" if x is None else f"{x.dtype} {tuple(x.shape)}" for x in (a, b)]
            raise Mismatch(f"It differs {how}: {found[0]} against {found[1]}.", key)
        if a.is_floating_point():
            tolerance = max(1e-5, 2 * torch.finfo(a.dtype).eps)
            differs = ~torch.isclose(a, b, tolerance, tolerance, equal_nan=True)
        else:
            differs = a != b
        if differs.any():
            index = tuple(differs.nonzero()[0].tolist())
            raise Mismatch(
                f"It differs {how}: {a[index].item():.6g} against {b[index].item():.6g} at index "
                f"{index}.",
                key,
            )
