"""Observations of any kind as one vector of features."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pipeline.keys import Key
from pipeline.specs import Categorical, MultiCategorical, TensorSpec

L = TypeVar("L", nn.Linear, nn.Conv2d)

_SMALLEST_IMAGE = 36  # Below this, the three convolutions leave nothing.
_IMAGE_FEATURES = 512


class Input(NamedTuple):
    """All that the networks assume of one observation. Equal inputs are interchangeable."""

    kind: str
    shape: tuple[int, ...]
    classes: int = 0

    @classmethod
    def of(cls, spec: TensorSpec) -> Input:
        shape = tuple(spec.shape)
        if isinstance(spec, Categorical) and spec.dtype != torch.bool:
            return cls("choices", shape, spec.n)
        if isinstance(spec, MultiCategorical):
            return cls("choices", shape, int(spec.to("cpu").nvec.max()))
        if is_image(spec):
            return cls("uint8 image" if spec.dtype == torch.uint8 else "image", shape)
        return cls("numbers", shape)

    def __str__(self) -> str:
        return f"{self.kind}{f' from {self.classes}' * bool(self.classes)} of shape {self.shape}"


def is_image(spec: TensorSpec) -> bool:
    shape = tuple(spec.shape)
    if len(shape) == 2:
        return spec.dtype == torch.uint8 and min(shape) >= _SMALLEST_IMAGE
    return len(shape) == 3 and min(_as_chw(shape)[1:]) >= _SMALLEST_IMAGE


def _as_chw(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 2:
        return (1, *shape)
    return (shape[2], *shape[:2]) if shape[2] < min(shape[:2]) else shape


def orthogonal(layer: L, gain: float = math.sqrt(2)) -> L:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Encoder(nn.Module):
    """Flattens numbers, makes one-hots of choices, and runs images through the DQN network."""

    def __init__(self, specs: Mapping[Key, TensorSpec]) -> None:
        super().__init__()
        self.inputs = {key: Input.of(spec) for key, spec in specs.items()}
        parts = [(_Image if "image" in i.kind else _Flat)(i) for i in self.inputs.values()]
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)
        first, *others = self.inputs.values()
        self._is_vector = not others and first.kind == "numbers" and len(first.shape) == 1

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        if self._is_vector:
            return observations[0].float()
        return torch.cat([part(x) for part, x in zip(self.parts, observations)], -1)


class _Flat(nn.Module):
    def __init__(self, given: Input) -> None:
        super().__init__()
        self.dims, self.classes = len(given.shape), given.classes
        self.width = math.prod(given.shape) * max(given.classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        batch = x.shape[: x.ndim - self.dims]
        if self.classes:
            x = x.unsqueeze(-1) == torch.arange(self.classes, device=x.device)
        return x.float().reshape(*batch, self.width)


class _Image(nn.Module):
    width = _IMAGE_FEATURES

    def __init__(self, given: Input) -> None:
        super().__init__()
        self.given, self.chw = given, _as_chw(given.shape)
        self.layers = nn.Sequential()
        channels, *sides = self.chw
        for filters, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            self.layers.extend(
                [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()]
            )
            channels, sides = filters, [(side - kernel) // stride + 1 for side in sides]
        dense = orthogonal(nn.Linear(channels * math.prod(sides), self.width))
        self.layers.extend([nn.Flatten(), dense, nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        kind, shape, _ = self.given
        batch = x.shape[: x.ndim - len(shape)]
        if len(shape) == 3 and shape != self.chw:
            x = x.movedim(-1, -3)
        x = x.reshape(-1, *self.chw).float()
        return self.layers(x / 255 if kind == "uint8 image" else x).reshape(*batch, self.width)
