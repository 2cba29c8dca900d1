"""Measuring a policy's raw returns."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn

from pipeline.arguments import as_count
from pipeline.engine.modes import restoring_modes
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.core import Simulation
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.models import carry_memory
from pipeline.train.networks import act
from pipeline.train.returns import EpisodeReturns, count_worlds, replacers_in, rewards_and_ends
from pipeline.transforms import Compose

being_trained: ContextVar[Simulation | None] = ContextVar("being_trained", default=None)


class EndlessEpisodeError(RuntimeError):
    pass


@restoring_modes
def evaluate(
    env: EnvBase,
    policy: Callable[[TensorDictBase], Any],
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    max_steps: int = 100_000,
) -> list[float]:
    """Return the returns of whole episodes, summed before the chains around ``env`` change them.

    All chains run in evaluation mode, without ``TrainingOnly``, and learn nothing meanwhile. One
    inside a batch must be frozen and leave the reward alone. Each env of a batch plays its own
    share of the episodes, so short ones are not favoured. The return of a world of agents is the
    mean of theirs. Afterwards ``env`` needs a reset.

    Args:
        deterministic: Take the most likely actions. Otherwise sample them.
        max_steps: Raise if an episode lasts longer than this.

    >>> from pipeline.envs import GymEnv
    >>> push_left = lambda root: root.set("action", torch.tensor(0))
    >>> evaluate(GymEnv("MountainCar-v0"), push_left, episodes=2)
    [-200.0, -200.0]
    """
    episodes, max_steps = as_count("episodes", episodes), as_count("max_steps", max_steps)
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an env of this library, but got {env!r}. Use GymWrapper.")
    if not callable(policy):
        raise TypeError(
            f"policy must be a callable on a TensorDict, such as trainer.actor, but got {policy!r}."
        )
    if core_of(env).simulation is being_trained.get():
        warnings.warn(
            "evaluate ends every running episode of the env that is being trained on. Set "
            "eval_every in TrainConfig, which evaluates on separate envs.",
            stacklevel=3,
        )
    frozen, rows = frozen_like(env, layers_of(env)[0]), count_worlds(env)
    if isinstance(policy, nn.Module):
        carry_memory(frozen, policy)
    forgives = bool(replacers_in(frozen))
    owed = [len(range(row, episodes, rows)) for row in range(rows)]
    lengths, sums, returns = [0] * rows, EpisodeReturns(rows), []
    mode = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
    with torch.no_grad(), set_interaction_type(mode), _evaluating(frozen.base_env):
        root = frozen.reset(seed=seed)
        while any(owed):
            transition, root = frozen.step_and_maybe_reset(act(policy, root))
            lengths = [length + bool(left) for length, left in zip(lengths, owed)]
            for row, value in sums.add(rewards_and_ends(frozen, transition, forgives)):
                lengths[row] = 0
                if owed[row]:
                    owed[row] -= 1
                    returns.append(value)
            if max(lengths) >= max_steps:
                raise EndlessEpisodeError(
                    f"An episode has not ended after {max_steps} steps. Make the env with "
                    "max_episode_steps, or VMAS's max_steps (--env-kwargs on the command line), "
                    "or pass evaluate a higher max_steps."
                )
    return returns


@contextlib.contextmanager
def _evaluating(bare: EnvBase) -> Iterator[None]:
    core_of(bare).set_evaluating(True)
    try:
        yield
    finally:
        core_of(bare).set_evaluating(False)


def frozen_like(env: EnvBase, bare: EnvBase) -> TransformedEnv:
    """Return ``bare`` behind the chains around ``env``, frozen and in evaluation mode."""
    if reason := core_of(bare).why_evaluation_would_be_wrong():
        raise ValueError(
            f"evaluate gives raw returns and learns nothing, but inside the batch {reason}. "
            "Evaluate one env, or put that transform in a chain around the batch."
        )
    cores = [chain_core_of(layer) for layer in layers_of(env)[1]]
    chains = [chain for core in cores for chain in (core.chain, core.support) if len(chain)]
    copies = (chain.shared_copy(frozen=True).eval() for chain in chains)
    return TransformedEnv(bare, Compose(*copies), keep_raw=True)
