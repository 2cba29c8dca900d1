"""Making a Matplotlib figure for a file, and writing it there."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from pipeline.errors import import_extra
from pipeline.files import write_atomically

__all__: list[str] = []


def check_figure_name(file: str | os.PathLike[str]) -> None:
    if Path(file).suffix not in (".png", ".svg", ".pdf"):
        name = Path(file).name
        raise ValueError(f"The file's name must end in .png, .svg or .pdf, but is {name!r}.")


def new_figure(file: str | os.PathLike[str], inches: tuple[float, float]) -> Any:
    check_figure_name(file)
    module = import_extra("matplotlib.figure", "plot", "Plotting")
    return module.Figure(figsize=inches, dpi=100, layout="constrained")


def save_figure(figure: Any, file: str | os.PathLike[str]) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=Path(file).suffix[1:])
    write_atomically(Path(file), image.getvalue())
