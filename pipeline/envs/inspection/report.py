"""Showing what a chain does, and where its time goes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from pipeline.arguments import as_count
from pipeline.engine.node import Position, running_leaves
from pipeline.engine.plan import Step
from pipeline.engine.stage import Stage
from pipeline.envs.base import EnvBase, keeping_statistics
from pipeline.envs.chain_core import ChainCore
from pipeline.keys import ACTION_MASK, FIRST, FLAGS, Key
from pipeline.specs import FrameSpecs

R = TypeVar("R")


def describe(core: ChainCore) -> str:
    """Return each stage, with the entries that it adds (+), changes (~) or removes (-)."""
    lines = ["TransformedEnv", *(f"  {line}" for line in repr(core.base_env).splitlines())]
    try:
        plan = core.prepare().plan
    except (KeyError, TypeError, ValueError) as error:
        for position, leaf in running_leaves(core.chain):
            lines.append(f"  [{_label(position)}] {_one_line(leaf)}")
        return "\n".join([*lines, f"  Not resolved: {error}"])
    if not isinstance(core.base, ChainCore):
        lines += [f"      + {key!r}: {plan.before[key]}" for key in shown_keys(plan.before)]
    for step in plan.steps:
        lines.append(f"  [{_label(step.position)}] {_one_line(step.transform)}")
        before, after = step.before, step.after
        lines += [f"      - {key!r}" for key in shown_keys(before) if key not in after]
        for key in shown_keys(after):
            if key not in before:
                lines.append(f"      + {key!r}: {after[key]}")
            elif before[key] != after[key] or key in (step.keys.writes or ()):
                lines.append(f"      ~ {key!r}: {after[key]}")
    return "\n".join(lines)


def shown_keys(specs: FrameSpecs) -> list[Key]:
    return [key for key in specs if key not in (FIRST, ACTION_MASK, *FLAGS)]


def _label(position: Position) -> str:
    return ".".join(map(str, position)) or "for the policy"


def _one_line(transform: nn.Module) -> str:
    return f"{type(transform).__name__}({transform.extra_repr()})"


class Profile(dict[str, float]):
    """Seconds per step by stage."""

    def __repr__(self) -> str:
        total, width = sum(self.values()), max(map(len, self))
        rows = [*self.items(), ("total", total)]
        return "\n".join(f"{n:<{width}} {s * 1e6:9.1f} µs {s / total:5.0%}" for n, s in rows)


def profile(env: EnvBase, core: ChainCore, steps: int) -> Profile:
    as_count("steps", steps)
    chains = [each for each in (*core.inner, core) if isinstance(each, ChainCore)]
    seconds, device = Profile({"base env": 0.0}), env.device

    def timed(name: str, function: Callable[..., R]) -> Callable[..., R]:
        def call(*args: object) -> R:
            start = time.perf_counter()
            result = function(*args)
            _wait_for(device)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    def time_stage(prefix: str, stage: Stage) -> Stage:
        name = _row_name(prefix, stage.step)
        stage.inward, stage.outward = (
            [each._replace(run=timed(name, each.run)) for each in operations]
            for operations in (stage.inward, stage.outward)
        )
        return stage

    source = core.source
    with keeping_statistics(env):
        try:
            for prefix, chain in _with_prefixes(chains):
                for step in chain.prepare().plan.steps:
                    seconds[_row_name(prefix, step)] = 0.0
                chain.adapt = functools.partial(time_stage, prefix)
                chain.note_edit()
            for name in "step", "reset":
                setattr(source, name, timed("base env", getattr(source, name)))
            env.rollout(2, break_when_any_done=False)  # Loads the kernels.
            root = env.reset()
            seconds.update(dict.fromkeys(seconds, 0.0))
            total = 0.0
            for _ in range(steps):
                env.rand_action(root)
                start = time.perf_counter()
                root = env.step_and_maybe_reset(root)[1]
                _wait_for(device)
                total += time.perf_counter() - start
        finally:
            for chain in chains:
                chain.adapt = None
                chain.note_edit()
            for name in "step", "reset":
                vars(source).pop(name, None)
    seconds["checks and TensorDicts"] = total - sum(seconds.values())
    return Profile({name: value / steps for name, value in seconds.items()})


def _wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def _with_prefixes(chains: list[ChainCore]) -> list[tuple[str, ChainCore]]:
    """Pair nested chains, given from the inside out, with their paths from the outermost env."""
    return [("base_env." * (len(chains) - depth), chain) for depth, chain in enumerate(chains, 1)]


def _row_name(prefix: str, step: Step) -> str:
    return f"{prefix}[{_label(step.position)}] {type(step.transform).__name__}"


def steps_by_name(chains: list[ChainCore]) -> dict[str, Step]:
    """Return the steps of nested chains, which are given from the inside out."""
    named: dict[str, Step] = {}
    for prefix, chain in _with_prefixes(chains):
        for step in chain.prepare().plan.steps:
            name = _row_name(prefix, step)
            named[f"{name} {len(named)}" if name in named else name] = step
    return named
