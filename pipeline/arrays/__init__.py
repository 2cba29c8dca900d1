"""Functions that take NumPy arrays and tensors alike, for transforms with ``arrays = True``.

None writes into an argument. Those that are hot in a step run as Numba kernels on arrays.
"""

from pipeline.arrays.checks import Fault, check_finite, checked_indices, require
from pipeline.arrays.functions import (
    Constant,
    between,
    cast,
    cat,
    full_like,
    library_of,
    moved,
    permuted,
    where,
    zeros_like,
)
from pipeline.arrays.histories import add_discounted, push_frame
from pipeline.arrays.images import Resampler, channels_first, cropped, gray

__all__ = [
    "Constant",
    "Fault",
    "Resampler",
    "add_discounted",
    "between",
    "cast",
    "cat",
    "channels_first",
    "check_finite",
    "checked_indices",
    "cropped",
    "full_like",
    "gray",
    "library_of",
    "moved",
    "permuted",
    "push_frame",
    "require",
    "where",
    "zeros_like",
]
