"""Showing a run as it goes: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from rich import progress
from rich.console import Console

_MOST_LINES, _REFIT_LINES = 50, 5


class Progress:
    """Plain lines are spread evenly over the run; on a terminal they stay above the bar."""

    def __init__(self, step: int, total: int, enabled: bool) -> None:
        self._total, self._enabled = total, enabled
        self._next_line, self._unprinted = step, ""
        self._bar: progress.Progress | None = None
        self._refit_task: progress.TaskID | None = None
        self._refit_lines = 0
        if enabled and sys.stdout.isatty():
            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.TimeRemainingColumn(compact=True),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(highlight=False),
                expand=True,
            )
            self._task = self._bar.add_task("", total=total, completed=step, visible=total > 0)

    def __enter__(self) -> Progress:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._unprinted:
            self.say(self._unprinted)
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._enabled = None, False

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.console.print(line, markup=False, emoji=False, soft_wrap=True)
        elif self._enabled:
            print(line, flush=True)

    def show_refit(self, steps: int, budget: int, form: str = "refit {} env steps") -> None:
        """Show how far a refit has come. A second bar stays until ``end_refit``."""
        text = form.format(f"{steps:>9,} of {budget:,}")
        if self._bar is not None:
            if self._refit_task is None:
                self._refit_task = self._bar.add_task("", total=budget)
            self._bar.update(self._refit_task, completed=steps, description=text)
        elif budget and steps * _REFIT_LINES >= budget * (self._refit_lines + 1):
            self._refit_lines = steps * _REFIT_LINES // budget
            self.say(text)

    def end_refit(self) -> None:
        if self._bar is not None and self._refit_task is not None:
            self._bar.remove_task(self._refit_task)
        self._refit_task, self._refit_lines = None, 0

    def show(self, metrics: Mapping[str, Any]) -> None:
        step, mean = metrics["step"], metrics["mean_return"]
        mean, fit = "-" if mean is None else f"{mean:.1f}", metrics["explained_variance"]
        speed = f"{metrics['steps_per_second']:,.0f} steps/s"
        rest = f"KL {metrics['kl']:.4f}  clip {metrics['clip_fraction']:.2f}"
        if self._bar is not None:
            text = f"{speed}  return {mean}  EV {fit:.2f}  {rest}"
            self._bar.update(self._task, completed=step, description=text)
        self._unprinted = (
            f"step {step:>9,}  return {mean:>7}  explained variance {fit:5.2f}  {rest}  {speed}"
        )
        if step >= self._next_line:
            self.say(self._unprinted)
            self._next_line, self._unprinted = step + self._total // _MOST_LINES, ""
