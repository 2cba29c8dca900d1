"""Numba kernels that are compiled, and Numba imported, on first use."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from pathlib import Path

from pipeline.arrays.values import Array

HALF = 2  # The item size of float16, which Numba lacks. It is quicker to compare than a dtype.


def _compiled(
    function: Callable[..., object], *callees: Callable[..., object]
) -> Callable[..., Array]:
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


class Kernel:
    """``run`` calls the compiled function, and from the second call on is that function."""

    run: Callable[..., Array]

    def __init__(self, function: Callable[..., object], *callees: Callable[..., object]) -> None:
        def compile_and_run(*arguments: object) -> Array:
            self.run = _compiled(function, *callees)
            return self.run(*arguments)

        self.run = compile_and_run


def _remove_damaged_files(folder: Path, name: str) -> None:
    """A crash or a full disk can leave a cache file cut short, which Numba fails to unpickle."""
    for file in folder.glob(f"*.{name}-*.nb[ic]"):
        if not file.read_bytes().endswith(pickle.STOP):
            file.unlink()


@functools.cache
def _make_callable_from_kernels(function: Callable[..., object]) -> None:
    from numba.extending import register_jitable

    register_jitable(error_model="numpy")(function)
