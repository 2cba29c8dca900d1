"""Following a chain's normalisers to its output, so that they can be undone and applied anew."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline import transforms
from pipeline.arrays.values import as_numpy
from pipeline.engine.node import Node, State, is_learning
from pipeline.engine.plan import Step
from pipeline.envs import EnvBase
from pipeline.envs.base import core_of
from pipeline.envs.transformed import steps_around
from pipeline.keys import REWARD, Frame, Key
from pipeline.specs.spec import host_zeros
from pipeline.transforms import CatFrames, RewardNorm, VecNorm

FREEZE = "Or fit the chain or run it for a while, and freeze() it."
_MOVERS = (
    transforms.CatTensors,
    transforms.FlattenObservation,
    transforms.PermuteTransform,
    transforms.RenameTransform,
    transforms.SqueezeTransform,
    transforms.UnsqueezeTransform,
)
States = dict[Node, State]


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
    """Knows which element of which normaliser each element of the output is.

    It numbers them from 1, and sends the numbers through the later steps.

    Attributes:
        numbers: For each entry that has any such element, their numbers, with 0 for the others.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._norms = steps, [step for step in steps if is_norm(step)]
        self._stuck = _stuck_in(steps)
        written: dict[Node, Frame] = {step.transform: {} for step in self._norms}
        count = 0
        for step in self._norms:
            for key, out in step.keys.pairs:
                shape = step.before[key].shape
                numbers = np.arange(count + 1, count + 1 + shape.numel(), dtype=np.float32)
                written[step.transform][out] = numbers.reshape((1, *shape))
                count += shape.numel()
        self.numbers = {k: x[0].astype(np.int64) for k, x in self.follow(written, 1, {})[0].items()}

    def follow(self, written: Mapping[Node, Frame], rows: int, old: States) -> tuple[Frame, States]:
        """Return where other values would end up, if the normalisers had written those."""
        values: Frame = {}
        states: States = {}
        for step in self._steps:
            transform: Any = step.transform
            new = written.get(transform, {})
            moved = [key for key, read in step.flows() if not values.keys().isdisjoint(read)]
            if moved and _only_moves(step):
                frame = {key: host_zeros(step.before[key], (rows,)) for key in step.reads} | values
                states[transform] = transform.update(frame, old.get(transform))
                result = transform.render(frame, states[transform])
                new = {key: result[key] for key in moved}
            kept = [key for key in values if key in step.after and key not in step.writes]
            values = {key: values[key] for key in kept} | new
        return values, states

    def now(self) -> dict[Key, Scaling]:
        columns = [np.array([[0], [1], [np.inf]])]
        for step in self._norms:
            norm: Any = step.transform
            centres = isinstance(norm, VecNorm)
            for key, _ in step.keys.pairs:
                scale = as_numpy(norm.statistics.deviation(key, norm.eps, centres)).ravel()
                mean = as_numpy(norm.statistics.mean(key)).ravel() if centres else 0 * scale
                columns.append(np.stack([mean, scale, np.full_like(scale, norm.clip or np.inf)]))
        table = np.concatenate(columns, 1)
        return {key: Scaling(*table[:, numbers]) for key, numbers in self.numbers.items()}

    def check_all_can_be_undone(self) -> None:
        for key, steps in self._stuck.items():
            if learning := [step for step in steps if is_learning(step.transform)]:
                raise ValueError(
                    f"The {learning[0].name} is learning, and cannot be undone in {key!r}, so the "
                    "steps in a replay buffer would go stale. Let a VecNorm or a RewardNorm be the "
                    f"last to change those values. {FREEZE}"
                )


def scalings_of(env: EnvBase) -> Scalings:
    core_of(env).build()
    return Scalings(steps_around(env))


def is_norm(step: Step) -> bool:
    return type(step.transform) in (VecNorm, RewardNorm)


def _only_moves(step: Step) -> bool:
    """Whether each element that it writes is one that it has read, and never a padding."""
    transform = step.transform
    stacks = type(transform) is CatFrames and transform.padding == "same"
    return (stacks or type(transform) in _MOVERS) and REWARD not in step.reads


def _stuck_in(steps: Sequence[Step]) -> dict[Key, list[Step]]:
    """Return for each entry the steps that can learn, and have shaped it beyond any undoing."""
    shaped: dict[Key, list[Step]] = {}
    stuck: dict[Key, list[Step]] = {}
    for step in steps:
        own, flows = [step] if "learn" in step.hooks else [], list(step.flows())
        earlier = stuck if _only_moves(step) else shaped
        new = {key: [x for each in read for x in earlier.get(each, ())] for key, read in flows}
        stuck = stuck | {key: x if is_norm(step) else x + own for key, x in new.items()}
        shaped = shaped | {
            key: [x for each in read for x in shaped.get(each, ())] + own for key, read in flows
        }
    return {key: found for key, found in stuck.items() if key in steps[-1].after}
