"""The global random generators of Python, NumPy and torch, as one."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__: list[str] = []

_for_workers: ContextVar[int | None] = ContextVar("seed_for_workers", default=None)


def seed_globals(seed: int) -> None:
    # The other two would draw the same bits from equal numbers, so each gets a seed of its own.
    random.seed(f"python {seed}")
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    torch.manual_seed(seed)


@contextlib.contextmanager
def seeding_workers(seed: int) -> Iterator[None]:
    """Workers that start meanwhile seed their generators, now and whenever their env is seeded."""
    token = _for_workers.set(seed)
    try:
        yield
    finally:
        _for_workers.reset(token)


def seed_for_workers() -> int | None:
    return _for_workers.get()


def global_states(device: torch.device) -> dict[str, Tensor]:
    """Return the states of the generators, with torch's for the CPU and for ``device``."""
    _, python_words, python_spare = random.getstate()
    numpy_state: Any = np.random.get_state()
    numbers = {
        "python": [*python_words, python_spare is not None, python_spare or 0],
        "numpy": [*numpy_state[1].tolist(), *numpy_state[2:]],
    }
    states = {name: torch.tensor(values, dtype=torch.float64) for name, values in numbers.items()}
    states["cpu"] = torch.get_rng_state()
    return states | device_states(device)


def device_states(device: torch.device) -> dict[str, Tensor]:
    """Return by the device's type the state of its generator, unless it is the CPU."""
    if device.type in ("cpu", "meta"):
        return {}
    return {device.type: torch.get_device_module(device).get_rng_state(device)}


def set_device_states(states: Mapping[str, Tensor], device: torch.device) -> None:
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def set_global_states(states: Mapping[str, Tensor], device: torch.device) -> None:
    """Restore those of ``global_states`` that are given."""
    torch.set_rng_state(states["cpu"])
    set_device_states(states, device)
    if "python" in states:
        *words, has_spare, spare = states["python"].tolist()
        random.setstate((3, tuple(map(int, words)), spare if has_spare else None))
    if "numpy" in states:
        *words, position, has_spare, spare = states["numpy"].tolist()
        key = np.array(words, np.uint32)
        np.random.set_state(("MT19937", key, int(position), int(has_spare), spare))


@contextlib.contextmanager
def keeping_globals(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever is drawn meanwhile."""
    states = global_states(device)
    try:
        yield
    finally:
        set_global_states(states, device)
