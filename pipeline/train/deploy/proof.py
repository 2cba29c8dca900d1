"""Running a written file beside the live policy. With no simulator, the episodes are made up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.keys import Frame, Key
from pipeline.specs import TensorSpec
from pipeline.specs.spec import bounds_of
from pipeline.train.deploy.program import Program
from pipeline.transforms import RangeNorm, VecNorm
from pipeline.transforms.base import leaves_of

Named = dict[str, Tensor]
Step = Callable[[Named], Named]

_LENGTH = 32
_WIDTHS = (1.0, 0.1, 3.0)  # Of the episodes, in standard deviations.
_WIDEST_RANGE = 1e6  # Wider bounds only stand for "any number".
# Two runtimes round differently. These are shares of an output's range, and of its size.
_OF_RANGE, _OF_SIZE = 1e-3, 1e-4
_DIFFERS = (
    "The file differs from the live policy. Its output {!r} has {} in place of {}. The networks "
    "and the transforms' hooks must draw no random numbers, and keep no state in Python. If they "
    "do neither, try the other of .pt2 and .onnx."
)


class MismatchError(ValueError):
    """The file does not compute what the live policy does."""


def made_up_episodes(program: Program, keys: list[Key]) -> Iterator[list[Frame]]:
    """Yield episodes of observations, like those of training wherever a normaliser knows them."""
    generator = torch.Generator().manual_seed(0)
    norms = _norms(program)

    def column(key: Key, width: float, is_positive: bool) -> Tensor:
        spec = program.specs[key]
        values = spec.rand((_LENGTH,), generator=generator)
        is_kept = torch.rand(values.shape, generator=generator) < 0.75
        if key in program.mask_keys:
            return is_kept.to(spec.dtype)
        if not spec.dtype.is_floating_point:
            return values
        noise = width * torch.randn(values.shape, generator=generator)
        low, high = _bounds(spec)
        values = torch.where(high - low > _WIDEST_RANGE, noise, values)
        if is_positive:  # As a root or a logarithm needs them.
            return _within(spec, values.abs())
        for norm in norms:
            known = norm.statistics
            if key in norm.in_keys and known.mean(key).shape == spec.shape:
                return _within(spec, known.mean(key) + known.var(key).sqrt() * noise)
        return _within(spec, values * is_kept)  # Zeros are where a division goes wrong.

    for width in _WIDTHS:
        for is_positive in False, True:
            columns = {key: column(key, width, is_positive) for key in keys}
            yield [{key: x[t].clone() for key, x in columns.items()} for t in range(_LENGTH)]


def unvarying_values(program: Program) -> Tensor:
    """Return the values that a ``VecNorm`` has seen without any change."""
    values = [torch.zeros(0, dtype=torch.float64)]
    for norm in _norms(program):
        for key in norm.in_keys:
            mean, var = norm.statistics.mean(key), norm.statistics.var(key)
            values.append(mean[var.sqrt() <= 1e-12 * mean.abs()])
    return torch.cat(values)


def _norms(program: Program) -> list[VecNorm | RangeNorm]:
    return [each for each in leaves_of(program.chain) if isinstance(each, (VecNorm, RangeNorm))]


def _bounds(spec: TensorSpec) -> tuple[Tensor, Tensor]:
    low, high = bounds_of(spec) or (torch.tensor(-torch.inf), torch.tensor(torch.inf))
    return low.double(), high.double()


def _within(spec: TensorSpec, values: Tensor) -> Tensor:
    return values.double().clamp(*_bounds(spec)).to(spec.dtype)


class Trial(NamedTuple):
    """One step of the live policy."""

    inputs: Named
    outputs: Named


def live_trials(live: Step, blank: Named, episodes: Iterator[list[Named]]) -> list[list[Trial]]:
    """Return the steps of each episode. Their inputs have the state that the policy had reached."""
    inputs, trials, failure = blank, [], "It gives NaN."
    for episode in episodes:
        steps: list[Trial] = []
        for observations in episode:
            inputs = inputs | observations | {"is_first": torch.tensor(not steps)}
            try:
                outputs = live(inputs)
            except (IndexError, RuntimeError, ValueError) as error:
                failure = str(error)  # Not all that a space allows has to suit the policy.
                continue
            steps.append(Trial(inputs, outputs))
            inputs = inputs | {n: outputs[f"next_{n}"] for n in blank if n.startswith("state.")}
        trials += [steps] if steps else []
    if not any(step.outputs["valid"] for steps in trials for step in steps):
        raise MismatchError(f"The live policy fails for all the inputs tried. {failure}")
    return trials


def prove(trials: list[list[Trial]], written: Iterable[Named]) -> None:
    """Raise unless the file's outputs, for all these steps in turn, are the same up to rounding.

    Both have got the live policy's state at each step, so that rounding does not add up. Where two
    choices tie, rounding may pick either, so one step in all is allowed to differ in that way.
    """
    results, differences = iter(written), []
    for steps in trials:
        differences += _differences([x.outputs for x in steps], [next(results) for _ in steps])
    if len(differences) > 1:
        raise MismatchError(differences[0])


def _differences(expected: Sequence[Named], actual: Sequence[Named]) -> list[str]:
    """Describe each step of an episode in which some output differs."""
    found: dict[int, str] = {}
    for name in sorted(expected[0], key=lambda name: name != "valid"):
        live, written = (torch.stack([x[name] for x in side]) for side in (expected, actual))
        live, written = live.reshape(len(live), -1), written.reshape(len(live), -1)
        for step, element in _first_in_each_row(~_agree(name, live, written)):
            was, now = live[step, element].item(), written[step, element].item()
            found.setdefault(step, _DIFFERS.format(name, now, was))
            if name == "valid":  # No tie explains that.
                raise MismatchError(found[step])
    return list(found.values())


def _first_in_each_row(flags: Tensor) -> list[tuple[int, int]]:
    return [(row, int(each.nonzero()[0])) for row, each in enumerate(flags) if each.any()]


def _agree(name: str, live: Tensor, written: Tensor) -> Tensor:
    """Compare two ``[steps, elements]`` tables."""
    if not (live.is_floating_point() and live.numel()):
        is_image = live.dtype == torch.uint8 and name.startswith("next_state.")
        return (live.int() - written.int()).abs() <= 1 if is_image else live == written
    finite = live.double().nan_to_num(0, 0, 0)
    of_size = max(_OF_SIZE, 8 * torch.finfo(live.dtype).eps)
    allowed = _OF_RANGE * (finite.amax(0) - finite.amin(0)) + of_size * finite.abs().max()
    are_same = (live == written) | (live.isnan() & written.isnan())
    return are_same | ((live.double() - written.double()).abs() <= allowed)
