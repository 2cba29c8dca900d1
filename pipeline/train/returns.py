"""Summing the simulators' own rewards into the returns of whole episodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.envs import EnvBase
from pipeline.envs.backends.source import source_of
from pipeline.envs.base import core_of
from pipeline.envs.transformed import steps_around
from pipeline.keys import DONE, NEXT, RAW, REWARD, VALID, flatten
from pipeline.transforms import ReplaceNonFinite


def replacers_in(env: EnvBase) -> list[ReplaceNonFinite]:
    """Return those that run in the chains around ``env``."""
    transforms = (step.transform for step in steps_around(env))
    return [each for each in transforms if isinstance(each, ReplaceNonFinite)]


@contextlib.contextmanager
def logging_rewards(env: EnvBase) -> Iterator[None]:
    """Let ``rewards_and_ends`` see past the chains inside a batch, for the steps meanwhile."""
    source = source_of(core_of(env))
    try:
        source.log_rewards(True)
        yield
    finally:
        source.log_rewards(False)


def rewards_and_ends(env: EnvBase, data: TensorDictBase, forgives: bool) -> Tensor:
    """Return the rewards, the ends, and who took part, as ``[3, worlds, agents, T]``.

    One tensor reaches the host in one copy. ``data`` has all steps since the last call. With
    ``forgives``, a step in which the simulator gave NaN or infinity has no reward.
    """
    # "raw" holds the reward before the chains around the batch.
    following = data.get(RAW, data)[NEXT]
    reward = following[REWARD]
    if log := source_of(core_of(env)).reward_log:
        reward = torch.from_numpy(np.stack(log, -2)).reshape(reward.shape)
        log.clear()
    if forgives:
        for value in flatten(following).values():
            is_finite = value.isfinite().reshape(*data.shape, -1).all(-1, keepdim=True)
            reward = reward.where(is_finite.to(reward.device), 0)
    done = data[NEXT, DONE].to(reward.device)
    has_absences = core_of(env).layout.has_absences
    present = data[VALID].to(reward.device) if has_absences else torch.ones_like(done)
    parts = [reward.where(present, 0), done.to(reward), present.to(reward)]
    return torch.stack(parts).reshape(3, count_worlds(env), len(env.agent_names) or 1, -1)


def count_worlds(env: EnvBase) -> int:
    """Return how many episodes run side by side."""
    return core_of(env).layout.worlds.numel()


class EpisodeReturns:
    """Follows a batch of envs through consecutive rollouts, or single steps.

    A world ends with the last of its agents, and has the mean return of those that took part.
    """

    def __init__(self, envs: int) -> None:
        self._sums = np.zeros(envs)
        self._took_part = np.zeros((envs, 1), bool)

    def add(self, steps: Tensor) -> list[tuple[int, float]]:
        """Return the env and the return of each episode that ends, in time order."""
        rewards, done, present = steps.cpu().numpy()
        ends, start = done.all(1), 0
        finished: list[tuple[int, float]] = []
        for t in np.flatnonzero(ends.any(0)).tolist():
            self._count(rewards[..., start : t + 1], present[..., start : t + 1])
            envs, start = np.flatnonzero(ends[:, t]), t + 1
            returns = self._sums[envs] / self._took_part[envs].sum(1)
            finished += zip(envs.tolist(), returns.tolist())
            self._sums[envs] = self._took_part[envs] = 0
        self._count(rewards[..., start:], present[..., start:])
        return finished

    def _count(self, rewards: np.ndarray, present: np.ndarray) -> None:
        self._sums += rewards.sum((1, 2), float)
        self._took_part = self._took_part | present.any(2)
