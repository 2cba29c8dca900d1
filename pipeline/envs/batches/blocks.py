"""The arrays through which frames pass between the parent and its workers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.arrays.values import NUMPY_DTYPES
from pipeline.envs.layout import Layout
from pipeline.keys import FLAGS, NEXT, REWARD, STEP_INDEX, VALID, Frame, join
from pipeline.specs.spec import fits_numpy

# "actions" go out. "next" and "raw" come back from a step, and "current" from a reset.
# "raw_root" holds the current raw observations, from which a dead worker's last step is made up.
# "own_reward" is the simulators' reward, from under the chains in the workers.
Blocks = dict[str, Frame]

_ALIGNMENT = 64


def allocate(layout: Layout, memory: Callable[[int], Any]) -> Blocks:
    """Lay the blocks of a whole batch out in the buffer that ``memory(size)`` returns."""
    specs = layout.specs
    roots = {key: spec for key, spec in layout.raw.items() if _is_raw_root(key, layout)}
    contents: dict[str, Any] = {
        "actions": {key: specs[key] for key in specs.action_keys},
        "next": specs,
        "current": specs,
        "raw": layout.raw,
        "raw_root": roots,
        "own_reward": {REWARD: specs[REWARD]},
    }
    places, size = [], 0
    for name, entries in contents.items():
        for key, spec in entries.items():
            if not fits_numpy(spec):
                raise ValueError(
                    f"Data from workers must be on the CPU, in a dtype that NumPy has, but {key!r} "
                    f"is {spec}. Cast it in a chain around the batch."
                )
            shape, dtype = (*layout.batch, *spec.shape), NUMPY_DTYPES[spec.dtype]
            places.append((name, key, shape, dtype, size))
            size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    buffer = memory(size)
    blocks: Blocks = {name: {} for name in contents}
    for name, key, shape, dtype, offset in places:
        blocks[name][key] = np.ndarray(shape, dtype, buffer, offset)
    return blocks


def _is_raw_root(key: Any, layout: Layout) -> bool:
    return key == STEP_INDEX or (key not in (*FLAGS, VALID) and join(NEXT, key) in layout.raw)


def rows_of(blocks: Blocks, rows: slice) -> Blocks:
    return {name: {key: a[rows] for key, a in block.items()} for name, block in blocks.items()}


def write(block: Frame, frame: Frame) -> None:
    for key, array in block.items():
        array[...] = frame[key]


def read(block: Frame) -> Frame:
    return {key: array.copy() for key, array in block.items()}
