"""Saving what an env renders as a GIF or an MP4."""

from __future__ import annotations

import io
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase

from pipeline.envs import EnvBase
from pipeline.envs.policies import Policy
from pipeline.errors import import_extra, missing_extra
from pipeline.files import write_atomically
from pipeline.train.networks import act

_SHORTEST_FRAME_MS = 20  # Browsers play shorter frames far too slowly.


class _Gif:
    most_frames = 1000

    def __init__(self, rate: float) -> None:
        self._pillow = import_extra("PIL.Image", "render", "Saving a GIF")
        self._duration = max(1000 / rate, _SHORTEST_FRAME_MS)
        self._frames: list[Any] = []

    def add(self, pixels: np.ndarray) -> None:
        image = self._pillow.fromarray(pixels)
        self._frames.append(image.quantize(method=self._pillow.Quantize.FASTOCTREE))

    def content(self) -> bytes:
        file, (first, *others) = io.BytesIO(), self._frames
        first.save(
            file, "GIF", save_all=True, append_images=others, duration=self._duration, loop=0
        )
        return file.getvalue()


class _Mp4:
    most_frames = 100_000

    def __init__(self, rate: float) -> None:
        self._av, self._file = import_extra("av", "video", "Saving an MP4"), io.BytesIO()
        self._container = self._av.open(self._file, "w", format="mp4")
        self._stream = self._container.add_stream("h264", Fraction(rate).limit_denominator(1001))
        self._is_first = True

    def add(self, pixels: np.ndarray) -> None:
        if self._is_first:  # H.264 takes only even sides.
            self._stream.height, self._stream.width = (n + n % 2 for n in pixels.shape[:2])
            self._is_first = False
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def content(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()


class Recorder:
    """A policy that renders its env, or the first of a batch, before each action.

    Args:
        files: By suffix, ``".gif"`` or ``".mp4"``.
    """

    def __init__(self, env: EnvBase, actor: Policy, files: dict[str, Path]) -> None:
        for suffix, file in files.items():
            if file.suffix != suffix:
                raise ValueError(f"The file's name must end in {suffix}, but is {file.name!r}.")
        metadata = env.get_attr("metadata")
        rate = (metadata[0] if isinstance(metadata, (list, tuple)) else metadata).get("render_fps")
        self._env, self._actor, self._count = env, actor, 0
        self._films: dict[Path, _Gif | _Mp4] = {
            file: (_Gif if suffix == ".gif" else _Mp4)(rate or 30) for suffix, file in files.items()
        }

    def __call__(self, root: TensorDictBase) -> object:
        if films := [film for film in self._films.values() if self._count < film.most_frames]:
            pixels = self._render()
            for film in films:
                film.add(pixels)
        self._count += 1
        return act(self._actor, root)

    def _render(self) -> np.ndarray:
        try:
            pixels = self._env.call("render")
        except gym.error.DependencyNotInstalled as error:
            raise missing_extra("render", "Rendering") from error
        if isinstance(pixels, (list, tuple)) or np.ndim(pixels) == 4:
            pixels = pixels[0]
        if pixels is None:
            raise ValueError("This env does not render to images, so it cannot make a GIF or MP4.")
        return pixels.cpu().numpy() if isinstance(pixels, torch.Tensor) else pixels

    def save(self) -> None:
        for file, film in self._films.items():
            write_atomically(file, film.content())
