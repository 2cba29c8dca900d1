"""Showing what a chain does, and where its time goes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pipeline.arguments import as_count
from pipeline.engine.plan import resolve
from pipeline.keys import ACTION_MASK, FIRST, FLAGS
from pipeline.specs import FrameSpecs

if TYPE_CHECKING:
    from pipeline.envs.transformed import TransformedEnv


def describe(env: TransformedEnv) -> str:
    """Return each stage, with the entries that it adds (+), changes (~) or removes (-)."""
    lines = ["TransformedEnv", *(f"  {line}" for line in repr(env.base_env).splitlines())]
    try:
        env._layout  # noqa: B018 - binds default keys, which the transforms' own reprs show
        plan = resolve(env.transform, env.base_env.specs, commit=False)
    except (KeyError, TypeError, ValueError) as error:
        lines += [f"  [{_label(at)}] {_one_line(leaf)}" for at, leaf in env.transform._leaves()]
        return "\n".join([*lines, f"  Not resolved: {error}"])
    if not hasattr(env.base_env, "transform"):
        lines += [f"      + {key!r}: {plan.before[key]}" for key in _shown(plan.before)]
    for step in plan.steps:
        lines.append(f"  [{_label(step.position)}] {_one_line(step.transform)}")
        before, after = step.before, step.after
        lines += [f"      - {key!r}" for key in _shown(before) if key not in after]
        for key in _shown(after):
            if key not in before:
                lines.append(f"      + {key!r}: {after[key]}")
            elif before[key] != after[key] or key in (step.declared_writes or ()):
                lines.append(f"      ~ {key!r}: {after[key]}")
    return "\n".join(lines)


def _shown(specs: FrameSpecs) -> list[Any]:
    return [key for key in specs if key not in (FIRST, ACTION_MASK, *FLAGS)]


def _label(position: tuple[int, ...]) -> str:
    return ".".join(map(str, position))


def _one_line(transform: Any) -> str:
    return f"{type(transform).__name__}({transform.extra_repr()})"


class Profile(dict[str, float]):
    """Seconds per step by stage."""

    def __repr__(self) -> str:
        total, width = sum(self.values()), max(map(len, self))
        rows = [*self.items(), ("total", total)]
        return "\n".join(f"{n:<{width}} {s * 1e6:9.1f} µs {s / total:5.0%}" for n, s in rows)


def profile(env: TransformedEnv, steps: int) -> Profile:
    as_count("steps", steps)
    chains: list[Any] = [env]
    while hasattr(chains[0].base_env, "transform"):
        chains.insert(0, chains[0].base_env)
    base = chains[0].base_env
    seconds = Profile({"base env": 0.0})

    def timed(name: str, function: Callable[..., Any] | None) -> Any:
        seconds.setdefault(name, 0.0)

        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)  # type: ignore[misc]
            seconds[name] += time.perf_counter() - start
            return result

        return function and call

    learned = {name: value.clone() for name, value in env.state_dict().items()}
    try:
        env.rollout(2, break_when_any_done=False)  # Loads the kernels.
        for depth, chain in enumerate(chains):
            runner, inner = chain._runner, "base_env." * (len(chains) - 1 - depth)
            names = [
                f"{inner}[{_label(s.position)}] {type(s.transform).__name__}"
                for s in runner.plan.steps
            ]
            runner.use(
                [
                    stage._replace(
                        run=timed(name, stage.run), inverse=timed(name, stage.inverse), render=None
                    )
                    for name, stage in zip(names, runner.stages)
                ]
            )
        base._step, base._reset = timed("base env", base._step), timed("base env", base._reset)
        root, total = env.observe(), 0.0
        for _ in range(steps):
            env.rand_action(root)
            start = time.perf_counter()
            root = env.step_and_maybe_reset(root)[1]
            total += time.perf_counter() - start
        seconds["checks and TensorDicts"] = total - sum(seconds.values())
    finally:
        for name in "_step", "_reset":
            vars(base).pop(name, None)
        # Loading counts as an edit, so the chains are rebuilt without their timers.
        env.load_state_dict(learned)
    return Profile({name: value / steps for name, value in seconds.items()})
