"""What a run says and logs of a refit, or of its start from a teacher."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from pipeline.train.distilling.distiller import Returns
from pipeline.train.refits.folding import Refit


class Report(NamedTuple):
    """``fold`` is None for a start from a teacher, and ``steps`` counts all env steps."""

    fold: Refit | None
    loses: bool
    returns: Returns
    steps: int

    def add_to(self, metrics: dict[str, Any]) -> None:
        """Several refits in one update count as one, which lost as much as the worst."""
        if self.fold is not None:
            for name, figure in self.fold._asdict().items():
                earlier = metrics.get(f"refit_{name}", 0.0)  # A saved infinity is None.
                metrics[f"refit_{name}"] = math.inf if earlier is None else max(earlier, figure)
        if self.returns.teacher is not None:
            metrics.setdefault("refit_return_before", self.returns.teacher)
        if self.returns.kept is not None:
            metrics["refit_return_after"] = self.returns.kept
        metrics["refit_steps"] = metrics.get("refit_steps", 0) + self.steps

    def __str__(self) -> str:
        returns = self.returns
        sentences = [] if self.fold is None else [f"{self.fold}."]
        if self.fold is not None and self.fold.kl == math.inf and returns.fold is None:
            sentences = ["No fold can follow the edit."]
        means = [f"{x:,.1f} for the {who}" for who, x in returns._asdict().items() if x is not None]
        if means:
            sentences += [f"The return is {', '.join(means)}."]
        if returns.fold is not None and returns.student is not None:
            sentences += [f"The {'fold' if returns.keeps_fold else 'student'} is kept."]
        if self.steps:
            sentences += [f"That took {self.steps:,} env steps."]
        return " ".join(sentences)
