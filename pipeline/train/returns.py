"""Summing raw rewards into the returns of whole episodes."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.envs import EnvBase
from pipeline.envs.base import core_of
from pipeline.envs.transformed import steps_around
from pipeline.keys import DONE, NEXT, RAW, REWARD, VALID, flatten
from pipeline.transforms import ReplaceNonFinite


def replacers_in(env: EnvBase) -> list[ReplaceNonFinite]:
    """Return those that run in the chains around ``env``."""
    transforms = (step.node.transform for step in steps_around(env))
    return [each for each in transforms if isinstance(each, ReplaceNonFinite)]


def rewards_and_ends(env: EnvBase, data: TensorDictBase, forgives: bool) -> Tensor:
    """Return both as one tensor, which reaches the host in one copy. Filler steps have zeros.

    A world of agents has the mean of their rewards, and ends with the last of them.
    With ``forgives``, a step in which the simulator gave NaN or infinity has no reward.
    """
    # "raw" holds the reward before the chain, where no transform can reach it.
    following = data.get(RAW, data)[NEXT]
    reward = following[REWARD]
    for value in flatten(following).values() if forgives else ():
        is_finite = value.isfinite().reshape(*data.shape, -1).all(-1, keepdim=True)
        reward = reward.where(is_finite.to(reward.device), 0)
    done = data[NEXT, DONE].to(reward.device)
    valid = data[VALID].to(reward.device) if VALID in data else torch.ones_like(done)
    if not env.agent_names:
        return torch.stack([reward, done.to(reward)]).where(valid, 0)
    agents = len(env.batch_size) - 1
    return torch.stack([reward.where(valid, 0).mean(agents), done.all(agents).to(reward)])


def count_worlds(env: EnvBase) -> int:
    """Return how many episodes run side by side."""
    return core_of(env).layout.worlds.numel()


class EpisodeReturns:
    """Follows a batch of envs through consecutive rollouts, or single steps."""

    def __init__(self, envs: int) -> None:
        self._sums = np.zeros(envs)

    def add(self, both: Tensor) -> list[tuple[int, float]]:
        """Return the env and the return of each episode that ends, in time order."""
        rewards, ends = both.cpu().numpy().reshape(2, len(self._sums), -1)
        finished: list[tuple[int, float]] = []
        start = 0
        for t in np.flatnonzero(ends.any(0)).tolist():
            self._sums += rewards[:, start : t + 1].sum(1, float)
            envs, start = np.flatnonzero(ends[:, t]), t + 1
            finished += zip(envs.tolist(), self._sums[envs].tolist())
            self._sums[envs] = 0
        self._sums += rewards[:, start:].sum(1, float)
        return finished
