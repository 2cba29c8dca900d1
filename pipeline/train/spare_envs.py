"""Envs like those of a run, for steps that must not disturb its training."""

from __future__ import annotations

import contextlib

import torch

from pipeline.envs import EnvBase
from pipeline.envs.backends.source import source_of
from pipeline.envs.base import core_of
from pipeline.envs.transformed import layers_of
from pipeline.seeds import keeping_globals, seeding_workers
from pipeline.train.defaults import ResolvedConfig
from pipeline.train.refits.inner_chains import rows_of, set_rows
from pipeline.train.returns import count_worlds
from pipeline.train.simulators import EnvMaker


class SpareEnvs:
    """Makes them when they are first needed, and keeps them.

    Args:
        trained: The run's batch, without the chains around it.

    Attributes:
        seed: One that training never has.
    """

    def __init__(self, maker: EnvMaker, config: ResolvedConfig, trained: EnvBase) -> None:
        self._maker, self._device, self.trained = maker, torch.device(config.device), trained
        self.seed = 2**30 + config.seed % 2**29
        self._made: dict[int, EnvBase] = {}

    def like_trained(self, n: int) -> EnvBase:
        """Return ``n`` envs with the attributes and the inner chains that the run's have now.

        If there can be no others, these are the run's own, which then starts new episodes.
        """
        if source_of(core_of(self.trained)).is_only_one:
            return self.trained
        if n not in self._made:
            with keeping_globals(self._device), seeding_workers(self.seed):
                self._made[n] = self._maker.batch(n)
                self._made[n].set_seed(self.seed)
        bare = layers_of(self._made[n])[0]
        if rows := rows_of(self.trained):
            set_rows(bare, rows[: len(rows) * n // count_worlds(self.trained)])
        state = source_of(core_of(self.trained)).simulator_state()
        source_of(core_of(bare)).load_simulator_state(state)
        return bare

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for env in self._made.values():
                stack.callback(env.close)
