"""Drawing learning curves."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.figures import check_figure_name, new_figure, save_figure
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.train.runs.metrics import read_metrics
from pipeline.transforms.saved.values import encode

_PANELS = {"mean_return": "Return", "explained_variance": "Explained variance"}
_INCIDENTAL = {"seed", "workers", "ray", "device", "threads", "checkpoint_seconds", "compile"}
_INCIDENTAL |= {"eval_every", "eval_episodes", "log_info", "out", "chain", "chain_at"}
_MOST_EDIT_LINES = 12
Metrics = list[dict[str, Any]]


class Group(NamedTuple):
    """``edits`` are the steps at which the chain changed."""

    label: str
    runs: list[Metrics]
    edits: list[int]


def plot_runs(runs: Folder | Iterable[Folder], out: Folder) -> None:
    """Draw return and explained variance against steps, to a ``.png``, ``.svg`` or ``.pdf``.

    Runs that differ only in their seed become one line for their mean, in a band from the lowest
    to the highest. Dashed lines mark the edits of the chain. Where one lost something, a ring and a
    dot mark the returns before and after it.

    For example, ``plot_runs(["runs/seed0", "runs/seed1"], "curves.png")``.
    """
    check_figure_name(out)
    groups = group_runs([runs] if isinstance(runs, (str, os.PathLike)) else runs)
    figure = new_figure(out, (10, 4))
    panels = figure.subplots(1, 2)
    for axes, (name, title) in zip(panels, _PANELS.items()):
        for group in groups:
            steps, values = aligned(group.runs, name)
            (line,) = axes.plot(steps, values.mean(0), marker="o" if len(steps) == 1 else "")
            axes.fill_between(
                steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, lw=0
            )
            if group.edits:
                _mark_edits(axes, group.edits, line.get_color())
            if name == "mean_return":
                _mark_refits(axes, group.runs, line.get_color())
        axes.set(xlabel="Env steps", title=title)
        axes.locator_params(axis="x", nbins=6)  # More labels of six digits would overlap.
        axes.grid(alpha=0.3)
    # Labels are users' text: no "$" starts a formula, and no "_" hides one.
    legend = panels[0].legend(panels[0].get_lines(), [""] * len(groups))
    for text, group in zip(legend.get_texts(), groups):
        text.set(text=group.label, parse_math=False)
    panels[1].set_ylim(max(panels[1].get_ylim()[0], -1), 1.05)
    save_figure(figure, out)


def _mark_edits(axes: Any, steps: list[int], colour: Any) -> None:
    """Draw a line for each edit, or for the many of a schedule a tick."""
    are_few = len(steps) <= _MOST_EDIT_LINES
    height = 1 if are_few else 0.03
    on_x = axes.get_xaxis_transform()
    axes.vlines(steps, 0, height, transform=on_x, colors=colour, linestyles="dashed", gid="edits")
    if are_few:
        for step in steps:
            axes.text(step, 0.98, " edit", transform=on_x, color=colour, va="top", fontsize=9)


def _mark_refits(axes: Any, runs: list[Metrics], colour: Any) -> None:
    """Draw a ring at the return before each refit that measured it, and a dot at that after."""
    for name, size, filling in ("before", 70, "none"), ("after", 16, colour):
        steps, values = aligned(runs, f"refit_return_{name}")
        if len(steps):
            style = {"s": size, "facecolors": filling, "edgecolors": colour, "zorder": 3}
            axes.scatter(steps, values.mean(0), gid=f"refit_return_{name}", **style)


def group_runs(runs: Iterable[Folder]) -> list[Group]:
    """Return each set of runs that had the same options and chains."""
    groups: dict[str, list[tuple[str, str, list[int], Metrics]]] = {}
    for run in runs:
        rows, checkpoint = read_metrics(run), Checkpoint.load(run)
        saved = checkpoint.run
        if not rows:
            raise ValueError(f"The run in {run} has not finished an update yet.")
        options = vars(checkpoint.config(saved["config"]["env_id"]))
        options = {name: value for name, value in options.items() if name not in _INCIDENTAL}
        edits = [step for step, _ in saved["chains"][1:]]
        member = (options["env_id"], Path(run).resolve().name, edits, rows)
        recipe = [
            encode(options, keep_tuples=True),
            saved["chains"],
            saved.get("had_teacher", False),
        ]
        groups.setdefault(json.dumps(recipe, sort_keys=True), []).append(member)
    if not groups:
        raise ValueError("Give at least one run to plot.")
    env_ids = [members[0][0] for members in groups.values()]
    labelled = []
    for members in groups.values():
        env_id, folder, edits, _ = members[0]
        label = env_id if env_ids.count(env_id) == 1 else f"{env_id}, {folder}"
        count = f" ({len(members)} runs)" if len(members) > 1 else ""
        labelled.append(Group(label + count, [rows for *_, rows in members], edits))
    return labelled


def aligned(runs: list[Metrics], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which every run has this metric, and its values as ``[run, step]``."""
    series = [
        {row["step"]: row[name] for row in rows if row.get(name) is not None} for rows in runs
    ]
    steps = sorted(set(series[0]).intersection(*series[1:]))
    return np.array(steps), np.array([[values[step] for step in steps] for values in series], float)
