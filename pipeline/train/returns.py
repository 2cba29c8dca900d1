"""Summing raw rewards into the returns of whole episodes."""

from __future__ import annotations

import numpy as np
from tensordict import TensorDictBase


class EpisodeReturns:
    """Follows a batch of envs through consecutive rollouts, or single steps."""

    def __init__(self, envs: int) -> None:
        self._sums = np.zeros(envs)

    def add(self, data: TensorDictBase) -> list[tuple[int, float]]:
        """Return the env and the return of each episode that ends in ``data``, in time order."""
        # "raw" holds the reward before the chain, where no transform can reach it.
        rewards, ends, valid = (
            None if entry is None else entry.cpu().numpy().reshape(len(self._sums), -1)
            for entry in (
                data.get("raw", data)["next", "reward"],
                data["next", "done"],
                data.get("valid", None),
            )
        )
        assert rewards is not None
        assert ends is not None
        if valid is not None:
            rewards, ends = np.where(valid, rewards, 0), ends & valid
        finished, starts = [], np.zeros(len(self._sums), int)
        for t, env in np.argwhere(ends.T).tolist():
            total = self._sums[env] + rewards[env, starts[env] : t + 1].sum(dtype=float)
            finished.append((env, float(total)))
            self._sums[env], starts[env] = 0, t + 1
        self._sums += rewards.sum(1, float, where=np.arange(rewards.shape[1]) >= starts[:, None])
        return finished
