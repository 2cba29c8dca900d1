"""Saving an episode as a GIF."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import gymnasium as gym
from tensordict import TensorDictBase

from pipeline.envs import EnvBase
from pipeline.errors import import_extra, missing_extra
from pipeline.files import write_atomically

_MOST_FRAMES = 1000
_SHORTEST_FRAME_MS = 20  # Browsers play shorter frames far too slowly.


class Recorder:
    """A policy that renders its env before each of its first 1,000 actions."""

    def __init__(self, env: EnvBase, policy: Any, file: Path) -> None:
        if file.suffix != ".gif":
            raise ValueError(f"The file's name must end in .gif, but is {file.name!r}.")
        self._pillow = import_extra("PIL.Image", "render", "Saving a GIF")
        self._env, self._policy, self._file = env, policy, file
        self._frames: list[Any] = []

    def __call__(self, root: TensorDictBase) -> Any:
        if len(self._frames) < _MOST_FRAMES:
            try:
                pixels = self._env.call("render")
            except gym.error.DependencyNotInstalled as error:
                raise missing_extra("render", "Saving a GIF") from error
            if pixels is None:
                raise ValueError("This env does not render to images, so it cannot make a GIF.")
            image = self._pillow.fromarray(pixels)
            self._frames.append(image.quantize(method=self._pillow.Quantize.FASTOCTREE))
        return self._policy(root)

    def save(self) -> None:
        rate = self._env.get_attr("metadata").get("render_fps") or 30
        duration, gif = max(1000 / rate, _SHORTEST_FRAME_MS), io.BytesIO()
        first, *others = self._frames
        first.save(gif, "GIF", save_all=True, append_images=others, duration=duration, loop=0)
        write_atomically(self._file, gif.getvalue())
