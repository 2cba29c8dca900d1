"""Evaluating a policy while it trains, without changing anything in its training."""

from __future__ import annotations

import copy
import statistics
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase

from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.transformed import layers_of
from pipeline.seeds import keeping_globals, seed_globals, seeding_workers
from pipeline.train.defaults import ResolvedConfig
from pipeline.train.evaluation import evaluate, frozen_like
from pipeline.train.networks import act
from pipeline.train.runs.saved_chains import chain_to_config, chains_in, take_over_chains
from pipeline.train.setup import closing_on_error
from pipeline.train.simulators import EnvMaker


class Evaluator:
    """Holds envs of its own. Every evaluation has the same seed, which training never has."""

    def __init__(self, maker: EnvMaker, config: ResolvedConfig) -> None:
        self._episodes, self._device = config.eval_episodes, torch.device(config.device)
        self._seed = 2**30 + config.seed % 2**29
        with keeping_globals(self._device), seeding_workers(self._seed):
            self._made = maker.batch(min(config.envs, config.eval_episodes))
        self._bare = layers_of(self._made)[0]
        with closing_on_error(self._made):
            frozen_like(self._bare, self._bare)  # What cannot be evaluated is refused now.

    def mean_return(self, env: TransformedEnv, actor: Any) -> float:
        """Evaluate a copy of ``actor`` behind the chains of ``env``."""
        self._follow_chains_inside(layers_of(env)[0])
        frozen, actor = frozen_like(env, self._bare), copy.deepcopy(actor).eval()

        def policy(root: TensorDictBase) -> TensorDictBase:
            return act(actor, root.to(self._device))

        with keeping_globals(self._device):
            seed_globals(self._seed)
            return statistics.fmean(evaluate(frozen, policy, self._episodes, seed=self._seed))

    def _follow_chains_inside(self, trained: EnvBase) -> None:
        config = chain_to_config(chains_in(trained))
        if not take_over_chains(self._bare, config, trained.state_dict()):
            warnings.warn(
                "The chains inside the batch have been edited, but evaluation has them as the "
                "factory builds them. Put what you edit in a chain around the batch.",
                stacklevel=5,
            )

    def close(self) -> None:
        self._made.close()
