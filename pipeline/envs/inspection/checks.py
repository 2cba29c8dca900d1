"""Checking that an env's data is what its specs say."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase

from pipeline.envs.base import EnvBase, check_is_env, core_of, keeping_statistics
from pipeline.keys import DONE, NEXT, TERMINATED, TRUNCATED, Key, flatten
from pipeline.specs import TensorSpec


def check_env_specs(env: EnvBase, *, seed: int | None = None, steps: int = 20) -> None:
    """Reset and step ``env`` with random actions, and compare all its data with its specs.

    Statistics in the env are left as they were.

    Raises:
        AssertionError: Naming the key whose presence, shape, dtype, device or values are wrong.
    """
    check_is_env(env)
    with keeping_statistics(env):
        root = env.reset(seed=seed)
        for _ in range(steps):
            check_root(env, root)
            transition, root = env.step_and_maybe_reset(env.rand_action(root))
            check_transition(env, transition)


def check_root(env: EnvBase, root: TensorDictBase) -> None:
    _check(root, core_of(env).layout.root_specs)


def check_transition(env: EnvBase, data: TensorDictBase) -> None:
    """Check one transition, or a rollout of them."""
    _check(data, core_of(env).layout.transition_specs)
    done, either = data[NEXT, DONE], data[NEXT, TERMINATED] | data[NEXT, TRUNCATED]
    if not (done.is_meta or torch.equal(done, either)):
        raise AssertionError('("next", "done") is not "terminated" | "truncated".')


def _check(data: TensorDictBase, specs: Mapping[Key, TensorSpec]) -> None:
    leaves = flatten(data)
    for key in {**leaves, **specs}:
        if key not in leaves or key not in specs:
            raise AssertionError(f"{key!r} is in the {'data' if key in leaves else 'specs'} alone.")
        value, spec = leaves[key], specs[key]
        found = (tuple(value.shape), value.dtype, value.device)
        expected = (tuple(data.batch_size + spec.shape), spec.dtype, spec.device)
        if found != expected:
            raise AssertionError(f"{key!r} has shape, dtype and device {found}, not {expected}.")
        if not spec.is_in(value):
            raise AssertionError(f"{key!r} has values outside its spec {spec}: {value}.")
