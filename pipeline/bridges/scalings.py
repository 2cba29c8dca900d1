"""Following a chain's normalisers to its output, so that they can be undone and applied anew."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline import transforms
from pipeline.arrays.values import as_numpy
from pipeline.engine.plan import Step
from pipeline.keys import REWARD, Frame, Key
from pipeline.specs.spec import host_zeros
from pipeline.transforms import CatFrames, RewardNorm, VecNorm

_MOVERS = (
    transforms.CatTensors,
    transforms.FlattenObservation,
    transforms.PermuteTransform,
    transforms.RenameTransform,
    transforms.SqueezeTransform,
    transforms.UnsqueezeTransform,
)


class Scaling(NamedTuple):
    """How each element of an entry is normalised at one moment."""

    mean: np.ndarray
    deviation: np.ndarray
    limit: np.ndarray

    def applied(self, x: np.ndarray) -> np.ndarray:
        return ((x - self.mean) / self.deviation).clip(-self.limit, self.limit).astype(x.dtype)

    def undone(self, x: np.ndarray) -> np.ndarray:
        return (x * self.deviation + self.mean).astype(x.dtype)


class Scalings:
    """Numbers the elements that normalisers write, and sends the numbers through the later steps.

    The steps have to be ready to run. An element that no normaliser has written has the number 0.

    Attributes:
        keys: The entries in which some element can be undone.
        irreversible: Each entry with each step that learns, and has shaped it in another way.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._sources: list[tuple[Any, Key]] = []
        self._count = 0
        numbers: Frame = {}
        # By key, the steps that learn, and for each whether it can still be undone.
        learners: dict[Key, list[tuple[Step, bool]]] = {}
        for step in steps:
            moves, flows = _only_moves(step), dict(step.flows())
            is_norm = type(step.transform) in (VecNorm, RewardNorm)
            own = [(step, is_norm)] if "learn" in step.hooks else []
            written = {
                key: [(x, ok and moves) for each in read for x, ok in learners.get(each, ())] + own
                for key, read in flows.items()
            }
            new = self._numbered(step) if is_norm else _moved(step, numbers) if moves else {}
            numbers = {k: x for k, x in numbers.items() if k in step.after and k not in flows} | new
            learners = {key: x for key, x in learners.items() if key in step.after} | written
        self._numbers = {key: x.astype(np.int64) for key, x in numbers.items()}
        self.keys = set(numbers)
        self.irreversible = [(key, x) for key in learners for x, ok in learners[key] if not ok]

    def _numbered(self, step: Step) -> Frame:
        numbers = {}
        for key, out in step.keys.pairs:
            shape, first = step.before[key].shape, self._count + 1
            self._count += shape.numel()
            self._sources.append((step.transform, key))
            numbers[out] = np.arange(first, self._count + 1, dtype=np.float32).reshape(shape)
        return numbers

    def now(self) -> dict[Key, Scaling]:
        columns = [np.array([[0], [1], [np.inf]])]
        for norm, key in self._sources:
            centres = isinstance(norm, VecNorm)
            deviation = as_numpy(norm.statistics.deviation(key, norm.eps, centres)).ravel()
            mean = as_numpy(norm.statistics.mean(key)).ravel() * centres
            columns.append(np.stack([mean, deviation, np.full_like(mean, norm.clip or np.inf)]))
        table = np.concatenate(columns, 1)
        return {key: Scaling(*table[:, numbers]) for key, numbers in self._numbers.items()}


def _only_moves(step: Step) -> bool:
    """Whether each element that it writes is one that it has read, and never a padding."""
    transform = step.transform
    stacks = type(transform) is CatFrames and transform.padding == "same"
    return (stacks or type(transform) in _MOVERS) and REWARD not in step.reads


def _moved(step: Step, numbers: Frame) -> Frame:
    transform: Any = step.transform
    frame = {key: host_zeros(spec, ()) for key, spec in step.before.items()} | numbers
    result = transform.render(frame, transform.update(frame, None))
    return {key: result[key] for key, read in step.flows() if not numbers.keys().isdisjoint(read)}
