"""Numba kernels that are compiled, and Numba imported, on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

__all__: list[str] = []


@functools.cache
def compiled(function: Callable[..., Any], *callees: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``function`` compiled by Numba, cached on disk where there is somewhere to write.

    ``callees`` are the functions that it calls. They belong in its own file, which is the only
    one whose changes renew the cache.
    """
    import numba

    for callee in callees:
        _make_callable_from_kernels(callee)
    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # A read-only install with no writable cache folder.
        return numba.njit(error_model="numpy")(function)


@functools.cache
def _make_callable_from_kernels(function: Callable[..., Any]) -> None:
    from numba.extending import register_jitable

    register_jitable(error_model="numpy")(function)
