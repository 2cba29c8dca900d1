"""Plain callables on a TensorDict as transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

from pipeline.arrays.values import CPU
from pipeline.engine.node import State
from pipeline.keys import (
    ACTION_MASK,
    DONE,
    FIRST,
    FLAGS,
    NEXT,
    REWARD,
    Frame,
    Key,
    flatten,
    is_under,
    nest,
)
from pipeline.specs import FrameSpecs, Unbounded
from pipeline.transforms.base import Transform
from pipeline.transforms.probe import probe

# One made-up frame can hide a change, as doubling a zero in place does.
_TRIALS = 8


class FunctionTransform(Transform):
    """What a chain makes of a callable that takes a TensorDict and returns or changes it.

    It counts as reading and writing every key. Its specs are inferred from calls on made-up
    frames when the chain resolves.

    Attributes:
        needs_reward: Whether in those calls it failed, or gave other results, without the reward.
    """

    needs_reward = True

    def __init__(self, function: Callable[..., Any]) -> None:
        if type(function).__module__.startswith("torch.nn."):
            raise TypeError(
                f"A {type(function).__name__} takes tensors, and a callable in a chain gets a "
                "TensorDict. Use ModuleTransform(module, in_keys, out_keys)."
            )
        super().__init__()
        self.function = function

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        def trial(batch: tuple[int, ...], generator: torch.Generator) -> FrameSpecs:
            after, looks_back, needs_reward = specs, False, False
            for _ in range(_TRIALS):
                frame = {key: spec.rand(batch, generator=generator) for key, spec in specs.items()}
                after = self._with_changes(after, frame)
                looks_back = looks_back or self._observes_transition(specs, frame, generator)
                needs_reward = needs_reward or self._needs_reward(frame)
            vars(self).update(history=int(looks_back), needs_reward=needs_reward)
            return after

        return probe(trial)

    def _with_changes(self, specs: FrameSpecs, frame: Frame) -> FrameSpecs:
        """Return ``specs`` with what the callable adds to, changes in or takes from ``frame``."""
        given = {key: value.clone() for key, value in frame.items()}
        out = self.render(dict(given), None)
        if not all(key in out for key in specs.action_keys):
            raise ValueError("A callable cannot remove an action. Use Rename to rename one.")
        specs = specs.without(*(key for key in specs if key not in out))
        for key, value in out.items():
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"The callable gave {value!r} for {key!r}, not a tensor.")
            same = key in frame and value.dtype == frame[key].dtype and _equal(value, frame[key])
            if not (same and (value is given[key] or key in specs.action_keys)):
                shape = value.shape[frame[DONE].ndim - 1 :]
                specs = specs.with_entry(key, Unbounded(shape, value.device, value.dtype))
        return specs

    def _observes_transition(
        self, specs: FrameSpecs, frame: Frame, generator: torch.Generator
    ) -> bool:
        """Whether observations depend on the reward or action, which a lone root does not hold."""
        inputs = [REWARD, *specs.action_keys]
        zeroed = {**frame, **{key: torch.zeros_like(frame[key]) for key in inputs}}
        batch = frame[DONE].shape[:-1]
        # The largest of several draws, so that a discrete action differs from zero.
        varied = dict(frame)
        for key in inputs:
            drawn = specs[key].to(CPU).rand((16, *batch), generator=generator)
            varied[key] = drawn[drawn.reshape(16, -1).double().sum(1).argmax()].to(
                specs[key].device
            )
        return self._observes_a_difference(zeroed, varied, ignored=inputs)

    def _needs_reward(self, frame: Frame) -> bool:
        lacking = {key: value for key, value in frame.items() if key != REWARD}
        try:
            return self._observes_a_difference(frame, lacking, ignored=[REWARD])
        except Exception:
            return True

    def _observes_a_difference(self, *frames: Frame, ignored: list[Key]) -> bool:
        outputs = []
        for frame in frames:
            with torch.random.fork_rng(devices=[]):
                outputs.append(self.render({key: v.clone() for key, v in frame.items()}, None))
        return any(
            not _equal(value.nan_to_num(), outputs[1][key].nan_to_num())
            for key, value in outputs[0].items()
            if key not in ignored and key not in FLAGS
        )

    def render(self, frame: Frame, state: State) -> Frame:
        hidden = {
            k: frame.pop(k) for k in list(frame) if k in (FIRST, ACTION_MASK) or is_under(k, NEXT)
        }
        data = nest(frame, frame[DONE].shape[:-1])
        result = self.function(data)
        if result is not None and not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The callable must return a TensorDict or None, but gave {type(result).__name__}. "
                "For a function of one tensor, use UnaryTransform."
            )
        return flatten(data if result is None else result) | hidden

    def extra_repr(self) -> str:
        return str(getattr(self.function, "__name__", ""))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape if a.is_meta else a.equal(b)
