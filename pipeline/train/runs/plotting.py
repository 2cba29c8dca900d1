"""Drawing learning curves."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import import_extra
from pipeline.files import write_atomically
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.train.runs.metrics import read_metrics
from pipeline.transforms.config_values import encode

_PANELS = {"mean_return": "Return", "explained_variance": "Explained variance"}
_INCIDENTAL = ("seed", "workers", "device", "threads", "checkpoint_seconds")
Metrics = list[dict[str, Any]]


def plot_runs(runs: Folder | Iterable[Folder], out: Folder) -> None:
    """Draw return and explained variance against steps, to a ``.png``, ``.svg`` or ``.pdf``.

    Runs that differ only in their seed become one line for their mean, in a band from the lowest
    to the highest. For example, ``plot_runs(["runs/seed0", "runs/seed1"], "curves.png")``.
    """
    out = Path(out)
    if out.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"The file's name must end in .png, .svg or .pdf, but is {out.name!r}.")
    groups = group_runs([runs] if isinstance(runs, (str, os.PathLike)) else runs)
    figure = import_extra("matplotlib.figure", "plot", "Plotting").Figure(
        figsize=(10, 4), dpi=100, layout="constrained"
    )
    panels = figure.subplots(1, 2)
    for axes, (name, title) in zip(panels, _PANELS.items()):
        for _, group in groups:
            steps, values = aligned(group, name)
            (line,) = axes.plot(steps, values.mean(0), marker="o" * (len(steps) == 1))
            axes.fill_between(
                steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, lw=0
            )
        axes.set(xlabel="Env steps", title=title)
        axes.grid(alpha=0.3)
    # Labels are users' text: no "$" starts a formula, and no "_" hides one.
    legend = panels[0].legend(panels[0].get_lines(), [""] * len(groups))
    for text, (label, _) in zip(legend.get_texts(), groups):
        text.set(text=label, parse_math=False)
    panels[1].set_ylim(max(panels[1].get_ylim()[0], -1), 1.05)
    image = io.BytesIO()
    figure.savefig(image, format=out.suffix[1:])
    write_atomically(out, image.getvalue())


def group_runs(runs: Iterable[Folder]) -> list[tuple[str, list[Metrics]]]:
    """Return a label and the metrics of each set of runs that had the same options and chains."""
    groups: dict[str, list[tuple[str, str, Metrics]]] = {}
    for run in runs:
        rows, saved = read_metrics(run), Checkpoint.load(run).run
        if not rows:
            raise ValueError(f"The run in {run} has not finished an update yet.")
        options = {name: v for name, v in saved["config"].items() if name not in _INCIDENTAL}
        member = (options["env_id"], Path(run).resolve().name, rows)
        recipe = json.dumps([encode(options, keep_tuples=True), saved["chains"]], sort_keys=True)
        groups.setdefault(recipe, []).append(member)
    if not groups:
        raise ValueError("Give at least one run to plot.")
    env_ids = [members[0][0] for members in groups.values()]
    labelled = []
    for members in groups.values():
        env_id, folder, _ = members[0]
        label = env_id if env_ids.count(env_id) == 1 else f"{env_id}, {folder}"
        count = f" ({len(members)} runs)" if len(members) > 1 else ""
        labelled.append((label + count, [rows for _, _, rows in members]))
    return labelled


def aligned(runs: list[Metrics], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which every run has this metric, and its values as ``[run, step]``."""
    series = [
        {row["step"]: row[name] for row in rows if row.get(name) is not None} for rows in runs
    ]
    steps = sorted(set(series[0]).intersection(*series[1:]))
    return np.array(steps), np.array([[values[step] for step in steps] for values in series], float)
