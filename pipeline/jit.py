"""Numba kernels that are compiled, and Numba imported, on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

__all__: list[str] = []


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``function`` compiled by Numba, cached on disk where there is somewhere to write."""
    import numba

    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # A read-only install with no writable cache folder.
        return numba.njit(error_model="numpy")(function)
