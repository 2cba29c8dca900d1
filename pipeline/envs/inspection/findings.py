"""Sentences for the likely mistakes that a chain's values show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from pipeline.engine.plan import Step
from pipeline.envs.inspection.tracks import Values
from pipeline.keys import DEFAULT_MASK, REWARD, REWARD_VECTOR, Key, path
from pipeline.specs import Bounded, TensorSpec, Unbounded
from pipeline.specs.spec import extremes_of
from pipeline.transforms.catalogue.values import Clipping

_LARGE, _TINY = 100.0, 1e-3  # For what a network reads or is to predict.
_MOSTLY, _OFTEN = 0.5, 0.2
_SMALLEST_IMAGE = 16
_NO_INPUTS = (DEFAULT_MASK, "episode_reward", REWARD_VECTOR)


class Stage(NamedTuple):
    """``step`` is ``None`` for the base env."""

    name: str
    step: Step | None
    values: dict[Key, Values]

    @property
    def subject(self) -> str:
        return "the base env" if self.step is None else f"the {self.step.name}"


def is_picture(spec: TensorSpec) -> bool:
    return spec.ndim in (2, 3, 4) and sorted(spec.shape)[-2] >= _SMALLEST_IMAGE


def findings(stages: list[Stage], at_random: bool) -> list[str]:
    sentences: list[str] = []
    latest: dict[Key, Values] = {}
    for stage in stages:
        sentences += _of_stage(stage, latest, at_random)
        latest |= stage.values
    last = stages[-1].step
    for key, values in latest.items():
        is_action = key in last.received if last else path(key)[0] == "action"
        if key == REWARD:
            sentences += _of_reward(values)
        elif not is_action and (last is None or key in last.after):
            sentences += _of_input(key, values)
    return sentences


def _of_stage(stage: Stage, earlier: dict[Key, Values], at_random: bool) -> Iterator[str]:
    step = stage.step
    flows = dict(step.flows()) if step else {}
    transform = step and step.transform
    clips = isinstance(transform, Clipping) or getattr(transform, "clip", None) is not None
    for key, values in stage.values.items():
        sources = [earlier[source] for source in flows.get(key, ()) if source in earlier]
        is_action = step is not None and key in step.received
        if values.non_finite and not any(source.non_finite for source in sources):
            yield (
                f"{key!r} from {stage.subject} has NaN or infinity in "
                f"{_elements(values.non_finite)}. Mend that, or put ReplaceNonFinite() after it."
            )
        share = values.at_limit or 0.0
        if clips and is_action and share > _MOSTLY:
            drawn = " These are random actions, with a deviation of 1." if at_random else ""
            yield (
                f"{key!r} is mostly clipped by {stage.subject}: {share:.0%} of its values.{drawn} "
                "Explore less widely, or put ActionScaling() before the clip."
            )
        elif clips and not is_action and share > _OFTEN and not _was_as_narrow(values, sources):
            yield (
                f"{key!r} is clipped by {stage.subject} in {share:.0%} of its values. Widen the "
                "limits, or normalise before them."
            )
        if step is None and path(key)[0] != "action" and _leaves_its_bounds(values):
            yield f"{key!r} leaves the bounds that the base env declares for it, {values.spec}."


def _was_as_narrow(values: Values, sources: list[Values]) -> bool:
    return [(each.min, each.max) for each in sources] == [(values.min, values.max)]


def _leaves_its_bounds(values: Values) -> bool:
    low, high = extremes_of(values.spec) or (-torch.inf, torch.inf)
    return values.min < low or values.max > high


def _of_input(key: Key, values: Values) -> Iterator[str]:
    spec, size = values.spec, max(-values.min, values.max)
    if not isinstance(spec, (Bounded, Unbounded)) or path(key)[-1] in _NO_INPUTS:
        return
    if len(values.constant) == spec.shape.numel():
        yield f"{key!r} never changes, so a policy can learn nothing from it."
        return
    if is_picture(spec):
        if spec.dtype.is_floating_point and size > _LARGE:
            yield f"The float image {key!r} reaches {size:,.0f}. Keep it uint8, or scale it to 1."
        elif spec.dtype.is_floating_point and size < 1.01 / 255:
            yield f"The image {key!r} stays below 1/255, so it may have been scaled down twice."
        return
    if size > _LARGE:
        norm = "VecNorm" if spec.dtype.is_floating_point else f"VecNorm([{key!r}])"
        yield f"The input {key!r} reaches {size:,.0f}, which is large for a network. Add {norm}."
    elif values.std < _TINY and not values.non_finite:
        yield f"The input {key!r} has a deviation of only {values.std:.2g}. Add VecNorm."
    if values.constant and spec.dtype.is_floating_point:
        yield f"{key!r} is constant in {_elements(values.constant)}, which may be unused."


def _of_reward(values: Values) -> Iterator[str]:
    size = max(-values.min, values.max)
    if size == 0:
        yield "The reward is always zero. If it is not just rare, there is nothing to learn from."
    elif size > _LARGE:
        yield f"The reward reaches {size:,.0f}, which is large for a critic. Add RewardNorm."


def _elements(indices: list[int]) -> str:
    noun = "elements" if len(indices) > 1 else "element"
    shown = ", ".join(map(str, indices[:6]))
    more = f" and {len(indices) - 6:,} more" if len(indices) > 6 else ""
    return f"{noun} {shown}{more}"
