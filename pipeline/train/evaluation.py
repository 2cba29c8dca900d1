"""Measuring a policy's raw returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type

from pipeline.arguments import as_count
from pipeline.engine.modes import restoring_modes
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.base import core_of
from pipeline.train.returns import EpisodeReturns
from pipeline.transforms import Compose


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

    Those chains learn nothing meanwhile. A chain inside a batch must be frozen and leave the reward
    alone. Each env of a batch plays its own share of the episodes, so short ones are not favoured.
    Afterwards ``env`` needs a reset.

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
    chain = Compose()
    while isinstance(env, TransformedEnv):
        chain.insert(0, env.transform.shared_copy(frozen=True))
        env = env.base_env
    if reason := core_of(env).why_evaluation_would_be_wrong():
        raise ValueError(
            f"evaluate gives raw returns and learns nothing, but inside the batch {reason}. "
            "Evaluate one env, or put that transform in a chain around the batch."
        )
    frozen, rows = TransformedEnv(env, chain, keep_raw=True), env.batch_size.numel()
    owed = [len(range(row, episodes, rows)) for row in range(rows)]
    lengths, sums, returns = [0] * rows, EpisodeReturns(rows), []
    mode = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
    with torch.no_grad(), set_interaction_type(mode):
        root = frozen.reset(seed=seed)
        while any(owed):
            acted = policy(root)
            transition, root = frozen.step_and_maybe_reset(root if acted is None else acted)
            lengths = [length + bool(left) for length, left in zip(lengths, owed)]
            for row, value in sums.add(transition):
                lengths[row] = 0
                if owed[row]:
                    owed[row] -= 1
                    returns.append(value)
            if max(lengths) >= max_steps:
                raise RuntimeError(
                    f"An episode has not ended after {max_steps} steps. Make the env with "
                    "max_episode_steps (--env-kwargs on the command line), or pass evaluate a "
                    "higher max_steps."
                )
    return returns
