"""Observations of any kind as one vector of features."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pipeline.arrays import has_channels_last
from pipeline.keys import Key
from pipeline.specs import Categorical, MultiCategorical, TensorSpec

L = TypeVar("L", nn.Linear, nn.Conv2d)

_SMALLEST_IMAGE = 36  # Below this, the three convolutions leave nothing.
_IMAGE_FEATURES = 512
LAST_GAIN = 0.01  # Small last weights make the first policy the same in every state.


class Input(NamedTuple):
    """All that the networks assume of one observation. Equal inputs are interchangeable."""

    kind: str
    shape: tuple[int, ...]
    classes: int = 0

    @classmethod
    def of(cls, spec: TensorSpec, stacks_are_images: bool = True) -> Input:
        shape = tuple(spec.shape)
        if isinstance(spec, Categorical) and spec.dtype != torch.bool:
            return cls("choices", shape, spec.n)
        if isinstance(spec, MultiCategorical):
            return cls("choices", shape, int(spec.to("cpu").nvec.max()))
        if is_image(spec) and (stacks_are_images or len(shape) < 4):
            return cls("uint8 image" if spec.dtype == torch.uint8 else "image", shape)
        return cls("numbers", shape)

    def __str__(self) -> str:
        return f"{self.kind}{f' from {self.classes}' * bool(self.classes)} of shape {self.shape}"


def is_image(spec: TensorSpec) -> bool:
    shape = tuple(spec.shape)
    if len(shape) == 2:
        return spec.dtype == torch.uint8 and min(shape) >= _SMALLEST_IMAGE
    return len(shape) in (3, 4) and min(_as_chw(shape)[1:]) >= _SMALLEST_IMAGE


def _as_chw(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape with channels first. Those of stacked frames lie end to end."""
    if has_channels_last(shape):
        shape = (*shape[:-3], shape[-1], *shape[-3:-1])
    return (math.prod(shape[:-2]), *shape[-2:])


def orthogonal(layer: L, gain: float = math.sqrt(2)) -> L:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Encoder(nn.Module):
    """Flattens numbers, makes one-hots of choices, and runs images through the DQN network."""

    def __init__(self, inputs: Mapping[Key, Input]) -> None:
        super().__init__()
        self.inputs = dict(inputs)
        self.has_images = any("image" in each.kind for each in inputs.values())
        parts = [(_Image if "image" in i.kind else _Flat)(i) for i in self.inputs.values()]
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)
        first, *others = self.inputs.values()
        self.is_vector = not others and first.kind == "numbers" and len(first.shape) == 1

    def with_inputs(self, inputs: Mapping[Key, Input]) -> Encoder:
        """Return an encoder in which images, by key or else in order, keep these convolutions."""
        encoder, own = Encoder(inputs), self._images()
        spare = [part for key, part in own.items() if key not in inputs]
        for key, part in encoder._images().items():
            if key in own or spare:
                part.layers = (own[key] if key in own else spare.pop(0)).layers
        return encoder

    def _images(self) -> dict[Key, _Image]:
        return {key: x for key, x in zip(self.inputs, self.parts) if isinstance(x, _Image)}

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        if self.is_vector:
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
        if has_channels_last(shape):
            x = x.movedim(-1, -3)
        x = x.reshape(-1, *self.chw).float()
        return self.layers(x / 255 if kind == "uint8 image" else x).reshape(*batch, self.width)
