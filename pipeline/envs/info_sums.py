"""Summing numbers from the simulators' infos as they step, without waiting for a device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from pipeline.arrays import library_of
from pipeline.arrays.values import NUMPY, Array, as_numpy, as_tensor
from pipeline.envs.infos import Infos, as_numbers
from pipeline.keys import DONE, FIRST, Frame

Totals = dict[str, tuple[float, float]]  # By name, a sum and how many numbers are in it.


class InfoSums:
    """Sums each number as ``info/NAME``, and those of episodes' last steps as ``final_info/NAME``.

    Args:
        names: Entries, or dicts of them, with ``/`` between the levels.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._totals: dict[str, tuple[Array, Array]] = {}

    def add(self, info: Infos, frame: Frame) -> None:
        """Count the info of the step that led to ``frame``. Filler steps do not count."""
        self._add_rows(info, ~frame[FIRST][..., 0], frame[DONE][..., 0])

    def _add_rows(self, info: Infos, rows: Array, ended: Array) -> None:
        if isinstance(info, list):
            for each in zip(info, rows, ended):
                self._add_rows(*each)
            return
        if rows.ndim and "final_info" in (info or {}):  # The simulator has reset those rows.
            self._add_entries(info["final_info"], rows & ended, ended)
            rows = rows & ~ended
        self._add_entries(info, rows, ended)

    def _add_entries(self, info: Infos, rows: Array, ended: Array) -> None:
        for name, value, present in self._numbers(info, ""):
            shape = tuple(getattr(value, "shape", ()))
            if isinstance(rows, torch.Tensor) and shape:
                value = torch.as_tensor(value, device=rows.device)
            elif isinstance(value, torch.Tensor) and not isinstance(rows, torch.Tensor):
                value = value.cpu().numpy()
            if shape in (rows.shape, (*rows.shape, 1)):
                if present is not None:
                    is_tensor = isinstance(rows, torch.Tensor)
                    present = as_tensor(present, rows.device) if is_tensor else as_numpy(present)
                counted = rows if present is None else rows & present
                self._add_where(f"info/{name}", value, counted)
                self._add_where(f"final_info/{name}", value, counted & ended)
            else:
                self._add_summary(name, value)

    def add_summaries(self, info: Infos) -> None:
        """Count an info whose numbers are not by row, such as means for the log."""
        for name, value, _ in self._numbers(info, ""):
            self._add_summary(name, value)

    def _add_summary(self, name: str, value: Array) -> None:
        shape = tuple(getattr(value, "shape", ()))
        if 0 not in shape:
            self._add_to(f"info/{name}", (value * 1.0).mean() if shape else value, 1)

    def _add_where(self, name: str, value: Array, rows: Array) -> None:
        library = library_of(rows)
        values = library.where(rows, library.reshape(value, rows.shape), 0.0)
        self._add_to(name, values.sum(), rows.sum())

    def _add_to(self, name: str, amount: Array, count: Array) -> None:
        earlier = self._totals.get(name, (0.0, 0))
        self._totals[name] = earlier[0] + amount, earlier[1] + count

    def _numbers(self, info: Infos, prefix: str) -> Iterator[tuple[str, Array, Array]]:
        """Yield each wanted number with its name, and a vector env's mask of the rows with it."""
        if not isinstance(info, Mapping):
            return
        for label, value in info.items():
            name = f"{prefix}{label}"
            is_wanted = any(f"{name}/".startswith(f"{each}/") for each in self._names)
            if isinstance(value, Mapping):
                if is_wanted or any(each.startswith(f"{name}/") for each in self._names):
                    yield from self._numbers(value, f"{name}/")
            elif is_wanted and not (str(label).startswith("_") and label[1:] in info):
                value = value.detach() if isinstance(value, torch.Tensor) else as_numbers(value)
                if _is_numeric(value):
                    yield name, value, info.get(f"_{label}")

    def totals(self) -> Totals:
        return {name: (float(amount), float(n)) for name, (amount, n) in self._totals.items()}


def _is_numeric(value: object) -> bool:
    if isinstance(value, NUMPY):
        return value.dtype.kind in "biuf"
    return isinstance(value, (int, float, torch.Tensor))


def summed(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (amount, count) in part.items():
            earlier = totals.get(name, (0.0, 0.0))
            totals[name] = earlier[0] + amount, earlier[1] + count
    return totals
