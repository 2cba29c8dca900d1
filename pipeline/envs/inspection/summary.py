"""Running copies of an env's transforms with a probe after each, and showing what they saw."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import cast

import torch
from tensordict.nn import InteractionType

from pipeline.engine.modes import interacting
from pipeline.engine.node import State
from pipeline.engine.plan import Step
from pipeline.envs.base import EnvBase, keeping_statistics
from pipeline.envs.inspection.findings import Stage, findings
from pipeline.envs.inspection.plot import plot_values
from pipeline.envs.inspection.report import shown_keys
from pipeline.envs.inspection.tracks import Track, Values
from pipeline.envs.policies import Policy
from pipeline.errors import NonFiniteError
from pipeline.keys import FIRST, NEXT, REWARD, Frame, Key, is_under, path
from pipeline.specs import FrameSpecs
from pipeline.transforms import TrainingOnly, Transform

_COLUMNS = ("", "min", "max", "mean", "std", "at limit", "constant", "not finite")


class Summary(dict[str, dict[Key, Values]]):
    """By stage, the ``Values`` of each entry that it writes. It prints as a table.

    Attributes:
        findings: A sentence for each likely mistake.
    """

    findings: list[str]

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw histograms stage by stage, and frames of images, to a .png, .svg or .pdf file."""
        plot_values(self, file)

    def __repr__(self) -> str:
        rows: list[Sequence[str]] = [_COLUMNS]
        for stage, entries in self.items():
            rows += [[stage], *(_cells(key, values) for key, values in entries.items())]
        first, *others = (max(map(len, column)) for column in zip(*(r for r in rows if r[1:])))
        lines = [
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, "", *(self.findings or ["No likely mistake was found."])])


def _cells(key: Key, values: Values) -> list[str]:
    figures = (values.min, values.max, values.mean, values.std)
    share = "-" if values.at_limit is None else f"{values.at_limit:.1%}"
    size = values.spec.shape.numel()
    counts = (f"{len(x)} of {size}" if x else "-" for x in (values.constant, values.non_finite))
    return [f"  {'/'.join(path(key))}", *(f"{figure:.4g}" for figure in figures), share, *counts]


class _Probe(Transform):
    """Tracks all entries as it learns, since that hook runs once for each frame that counts."""

    def __init__(self, specs: FrameSpecs, keys: list[Key], steps: int) -> None:
        super().__init__(None, ())
        self.tracks = {key: Track(specs[key], steps) for key in keys}
        self._of_steps = {REWARD, *specs.action_keys}  # These mean nothing on a first frame.

    def learn(self, frame: Frame, state: State) -> None:
        is_step = ~frame[FIRST][..., 0]
        for key, track in self.tracks.items():
            track.add(frame[key][is_step] if key in self._of_steps else frame[key])


def summarize(
    bare: EnvBase,
    steps_by_name: dict[str, Step],
    transformed: Callable[[EnvBase, list[Transform]], EnvBase],
    steps: int,
    policy: Policy | None,
) -> Summary:
    """``transformed(bare, members)`` builds an env around ``bare``."""
    if bare.device.type == "meta":
        raise ValueError("An env on the meta device has no values to summarize.")
    probes: dict[str, tuple[Step | None, _Probe]] = {
        "base env": (None, _Probe(bare.specs, _shown(bare.specs), steps))
    }
    members: list[Transform] = [probes["base env"][1]]
    for name, step in steps_by_name.items():
        transform = step.transform
        if not isinstance(transform, TrainingOnly):  # Its members are steps of their own.
            probe = _Probe(step.after, [k for k in _shown(step.after) if _sets(step, k)], steps)
            probes[name] = step, probe
            members += [cast(Transform, transform).clone(), probe]
    with keeping_statistics(bare), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "learn of the _Probe")
        _run(transformed(bare, members), steps, policy)
    stages = []
    for name, (source, probe) in probes.items():
        values = {key: v for key, track in probe.tracks.items() if (v := track.values())}
        stages.append(Stage(name, source, values))
    summary = Summary({stage.name: stage.values for stage in stages if stage.values})
    summary.findings = findings(stages, policy is None)
    return summary


def _shown(specs: FrameSpecs) -> list[Key]:
    return [key for key in shown_keys(specs) if not is_under(key, NEXT)]


def _sets(step: Step, key: Key) -> bool:
    """Whether a step writes an entry, or maps an action."""
    if key not in step.received:
        return key in step.writes
    mapped = (*(step.keys.in_keys_inv or ()), *step.remembered_actions)
    return key in mapped or step.sent.get(key) != step.received[key]


@torch.no_grad()
def _run(env: EnvBase, steps: int, policy: Policy | None) -> None:
    root = None
    with interacting(InteractionType.RANDOM):
        for _ in range(steps):
            try:
                root = env.reset() if root is None else root
                acted = (policy or env.rand_action)(root)
                root = env.step_and_maybe_reset(root if acted is None else acted)[1]
            except NonFiniteError:  # An earlier probe has seen it.
                root = None
