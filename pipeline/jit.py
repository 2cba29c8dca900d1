"""Numba kernels that are compiled, and Numba imported, on first use."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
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
        kernel = numba.njit(cache=True, error_model="numpy")(function)
        _remove_damaged_files(Path(str(kernel.stats.cache_path)), function.__name__)
    except (OSError, RuntimeError):  # A read-only install with no writable cache folder.
        kernel = numba.njit(error_model="numpy")(function)
    return kernel


def _remove_damaged_files(folder: Path, name: str) -> None:
    """A crash or a full disk can leave a cache file cut short, which Numba fails to unpickle."""
    for file in folder.glob(f"*.{name}-*.nb[ic]"):
        if not file.read_bytes().endswith(pickle.STOP):
            file.unlink()


@functools.cache
def _make_callable_from_kernels(function: Callable[..., Any]) -> None:
    from numba.extending import register_jitable

    register_jitable(error_model="numpy")(function)
