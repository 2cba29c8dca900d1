"""Drawing the values of each stage."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.arrays.values import has_channels_last
from pipeline.envs.inspection.findings import is_picture
from pipeline.envs.inspection.tracks import Values
from pipeline.figures import new_figure, save_figure
from pipeline.keys import Key, path
from pipeline.limits import check_limit

_MOST_FRAMES, _COLUMNS, _MOST_ROWS = 8, 5, 200


def plot_values(stages: Mapping[str, Mapping[Key, Values]], file: str | os.PathLike[str]) -> None:
    rows = []
    for stage, entries in stages.items():
        panels = []
        for key, values in entries.items():
            title = f"{stage}\n{'/'.join(path(key))}"
            panels.append((title, _histogram, values))
            if is_picture(values.spec):
                panels.append((title, _frames, values))
        rows += [panels[start : start + _COLUMNS] for start in range(0, len(panels), _COLUMNS)]
    check_limit("The number of rows in the plot", len(rows), _MOST_ROWS)
    columns = max(map(len, rows))
    figure = new_figure(file, (3 * columns, 2.2 * len(rows)))
    for row, panels in enumerate(rows):
        for column, (title, draw, values) in enumerate(panels):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1)
            axes.set_title(title, fontsize=9, parse_math=False)
            draw(axes, values)
    save_figure(figure, file)


def _histogram(axes: Any, values: Values) -> None:
    margin = max(1e-9 * abs(values.mean), 0.5 * (values.min == values.max))
    if len(values.sample):
        axes.hist(values.sample.numpy(), 40, range=(values.min - margin, values.max + margin))
    axes.set_yticks([])


def _frames(axes: Any, values: Values) -> None:
    spread = (values.max - values.min) or 1.0
    image = ((_side_by_side(values.last) - values.min) / spread).clip(0, 1)
    axes.imshow(np.nan_to_num(image), cmap="gray", vmin=0, vmax=1)
    axes.axis("off")


def _side_by_side(image: Tensor) -> np.ndarray:
    """Return a stack of grey or colour frames as one picture, with any colours last."""
    if has_channels_last(image.shape):
        image = image.movedim(-1, -3)
    colours = 3 if image.ndim > 2 and image.shape[-3] % 3 == 0 else 1
    frames = image.double().reshape(-1, colours, *image.shape[-2:])[-_MOST_FRAMES:]
    return np.concatenate(list(frames.movedim(1, -1).squeeze(-1).numpy()), axis=1)
