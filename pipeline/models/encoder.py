"""Observations of any kind as one vector of features."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pipeline.arrays.values import can_read_freely, has_channels_last
from pipeline.keys import Key
from pipeline.specs import Categorical, MultiCategorical, TensorSpec
from pipeline.specs.spec import extremes_of

L = TypeVar("L", nn.Linear, nn.Conv2d)

_SMALLEST_IMAGE = 36  # Below this, the three convolutions leave nothing.
_IMAGE_FEATURES = 512
_LARGEST_UNSCALED, _BRIGHTEST = 16, 2**16  # An upper bound between these is that of raw pixels.
LAST_GAIN = 0.01  # Small last weights make the first policy the same in every state.


class Input(NamedTuple):
    """All that the networks assume of one observation. Equal inputs are interchangeable."""

    kind: str
    shape: tuple[int, ...]
    classes: int = 0
    white: float | None = 1.0  # What an image is divided by. None if its bounds do not say.

    @classmethod
    def of(cls, spec: TensorSpec, stacks_are_images: bool = True) -> Input:
        shape = tuple(spec.shape)
        if isinstance(spec, Categorical) and spec.dtype != torch.bool:
            return cls("choices", shape, spec.n)
        if isinstance(spec, MultiCategorical):
            return cls("choices", shape, int(spec.to("cpu").nvec.max()))
        if is_image(spec) and (stacks_are_images or len(shape) < 4):
            return cls(
                "uint8 image" if spec.dtype == torch.uint8 else "image", shape, 0, _white(spec)
            )
        return cls("numbers", shape)

    def __str__(self) -> str:
        kind = f"{self.kind} from {self.classes}" if self.classes else self.kind
        if self.kind == "image":
            kind += f" up to {self.white:g}" if self.white else " without bounds"
        return f"{kind} of shape {self.shape}"


def is_image(spec: TensorSpec) -> bool:
    shape = tuple(spec.shape)
    if len(shape) == 2:
        return spec.dtype == torch.uint8 and min(shape) >= _SMALLEST_IMAGE
    return len(shape) in (3, 4) and min(_as_chw(shape)[1:]) >= _SMALLEST_IMAGE


def _white(image: TensorSpec) -> float | None:
    if image.dtype == torch.uint8:
        return 255.0
    low, high = extremes_of(image) or (-math.inf, math.inf)
    if high > _BRIGHTEST:
        return None
    # Bounds on both sides of zero are those of a normaliser's clip.
    return float(high) if high > _LARGEST_UNSCALED and -low < high else 1.0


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
                part.take_over(own[key] if key in own else spare.pop(0))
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
    divisor: Tensor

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
        self.register_buffer("divisor", torch.tensor(given.white or 1.0))
        self.is_checked = given.white is not None
        self.register_load_state_dict_pre_hook(_keep_trained_scale)

    def take_over(self, other: _Image) -> None:
        """Take the layers of ``other``, and give them values of the size that they know."""
        self.layers, self.is_checked = other.layers, True
        new, old = self.given.white, other.given.white
        is_alike = None in (new, old) and self.given.kind == other.given.kind
        self.divisor = other.divisor * (1 if is_alike else (new or 1) / (old or 1))

    def forward(self, x: Tensor) -> Tensor:
        shape = self.given.shape
        batch = x.shape[: x.ndim - len(shape)]
        if not self.is_checked and can_read_freely(x) and x.any():
            self._check_size(x)
        if has_channels_last(shape):
            x = x.movedim(-1, -3)
        x = x.reshape(-1, *self.chw).float()
        return self.layers(x / self.divisor).reshape(*batch, self.width)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "is_checked" not in state:
            self.register_buffer("divisor", _earlier_divisor(self))
            self.is_checked = True

    def _check_size(self, x: Tensor) -> None:
        if x.min() >= 0 and x.max() > _LARGEST_UNSCALED:
            raise ValueError(
                f"An image has values up to {x.max():g}, and its spec has no upper bound to scale "
                "it by. Give it one, as ClipTransform(low=0, high=255) does."
            )
        self.is_checked = True


def _earlier_divisor(image: _Image) -> Tensor:
    """Networks that were saved without a divisor scaled uint8 images alone."""
    return torch.tensor(255.0 if image.given.kind == "uint8 image" else 1.0)


def _keep_trained_scale(image: _Image, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}layers.0.weight" in state:
        state.setdefault(f"{prefix}divisor", _earlier_divisor(image))
        image.is_checked = True
