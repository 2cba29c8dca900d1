"""Measuring a policy's raw returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from tensordict.nn import InteractionType
from torch import nn

from pipeline.arguments import as_count
from pipeline.engine.modes import evaluating, interacting, restoring_modes
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.base import check_is_env, core_of
from pipeline.envs.policies import Policy
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.models import carry_memory
from pipeline.train.live_runs import undisturbing, up_to_date
from pipeline.train.networks import act, acting_on, device_of
from pipeline.train.returns import (
    EpisodeReturns,
    count_worlds,
    logging_rewards,
    replacers_in,
    rewards_and_ends,
)
from pipeline.transforms import Compose


class EndlessEpisodeError(RuntimeError):
    pass


@restoring_modes
def evaluate(
    env: EnvBase,
    policy: Policy,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    max_steps: int = 100_000,
) -> list[float]:
    """Return the returns of whole episodes, summed before any chain changes them.

    All chains run in evaluation mode, without ``TrainingOnly``, and learn nothing meanwhile. So
    does a policy that is a module. Each env of a batch plays its own share of the episodes, so
    short ones are not favoured. The return of a world of agents is the mean of theirs. Afterwards
    ``env`` needs a reset, unless it is being trained on: then separate envs like it play.

    Args:
        deterministic: Take the most likely actions. Otherwise sample them.
        max_steps: Raise if an episode lasts longer than this.

    >>> from pipeline.envs import GymEnv
    >>> push_left = lambda root: root.set("action", torch.tensor(0))
    >>> evaluate(GymEnv("MountainCar-v0"), push_left, episodes=2)
    [-200.0, -200.0]
    """
    episodes, max_steps = as_count("episodes", episodes), as_count("max_steps", max_steps)
    check_is_env(env)
    if not callable(policy):
        raise TypeError(
            f"policy must be a callable on a TensorDict, such as trainer.actor, but got {policy!r}."
        )
    policy = up_to_date(env, policy)
    frozen = frozen_like(env, undisturbing(env))
    return returns_in(frozen, policy, episodes, seed, deterministic, max_steps)


def returns_in(
    frozen: TransformedEnv,
    policy: Policy,
    episodes: int,
    seed: int | None,
    deterministic: bool,
    max_steps: int,
) -> list[float]:
    """As ``evaluate``, in an env that is ready for it and keeps raw steps."""
    rows = count_worlds(frozen)
    networks = [policy] if isinstance(policy, nn.Module) else []
    if networks:
        carry_memory(frozen, *networks)
    policy = acting_on(device_of(policy), policy, frozen)
    forgives = bool(replacers_in(frozen))
    owed = [len(range(row, episodes, rows)) for row in range(rows)]
    lengths, sums, returns = [0] * rows, EpisodeReturns(rows), []
    mode = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
    with torch.no_grad(), interacting(mode), evaluating(networks), _evaluating(frozen):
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
def _evaluating(frozen: TransformedEnv) -> Iterator[None]:
    core = core_of(frozen.base_env)
    core.set_evaluating(True)
    try:
        with logging_rewards(frozen):
            yield
    finally:
        core.set_evaluating(False)


def frozen_like(env: EnvBase, bare: EnvBase) -> TransformedEnv:
    """Return ``bare`` behind the chains around ``env``, frozen and in evaluation mode."""
    cores = [chain_core_of(layer) for layer in layers_of(env)[1]]
    chains = [chain for core in cores for chain in (core.chain, core.support) if len(chain)]
    copies = (chain.shared_copy(frozen=True).eval() for chain in chains)
    return TransformedEnv(bare, Compose(*copies), keep_raw=True)
