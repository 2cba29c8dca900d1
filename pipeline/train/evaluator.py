"""Evaluating a policy while it trains, without changing its training, and keeping the best one."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from pipeline.engine.plan import Provenance
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.transformed import chain_core_of
from pipeline.keys import Key
from pipeline.models.fit import keys_read
from pipeline.seeds import keeping_globals, seed_globals
from pipeline.train.defaults import ResolvedConfig
from pipeline.train.evaluation import evaluate, frozen_like
from pipeline.train.refits.reports import Report
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.folder import RunFolder
from pipeline.train.spare_envs import SpareEnvs


class _Inputs(NamedTuple):
    """The entries under the chain that reach an actor, and the transforms on their way."""

    sources: set[Key]
    provenance: Provenance

    @classmethod
    def of(cls, env: TransformedEnv, actor: nn.Module) -> _Inputs:
        core = chain_core_of(env)
        prepared, keys = core.prepare(), keys_read(actor, core.specs_after_chain())
        sources = prepared.plan.sources()
        return cls(
            {source for key in keys for source in sources[key] if source in prepared.plan.before},
            {key: prepared.provenance.get(key, ()) for key in keys},
        )


class Evaluator:
    """Every evaluation has the same seed, which training never has.

    Attributes:
        best_is_outdated: Whether none has been made since an edit took inputs from the actor.
    """

    def __init__(
        self,
        env: TransformedEnv,
        actor: nn.Module,
        spare: SpareEnvs,
        config: ResolvedConfig,
        folder: RunFolder | None,
    ) -> None:
        self._env, self._spare, self._config, self._folder = env, spare, config, folder
        self._best = folder.best_return() if folder else -math.inf
        self._inputs, self.best_is_outdated = _Inputs.of(env, actor), False
        self._bare()  # If they cannot be made, that shows now.

    def _bare(self) -> EnvBase:
        return self._spare.like_trained(min(self._config.envs, self._config.eval_episodes))

    def mean_return(self, actor: nn.Module) -> float:
        """Evaluate a copy of ``actor`` behind the chains of the run."""
        frozen, seed = frozen_like(self._env, self._bare()), self._spare.seed
        with keeping_globals(torch.device(self._config.device)):
            seed_globals(seed)
            returns = evaluate(frozen, copy.deepcopy(actor), self._config.eval_episodes, seed=seed)
        return statistics.fmean(returns)

    def keep_if_best(self, score: float, checkpoint: Callable[[], Checkpoint]) -> None:
        self.best_is_outdated = False
        if score > self._best and self._folder is not None:
            self._folder.save_as_best(checkpoint())
            self._best = score

    def follow_edit(self, actor: nn.Module, refit: Report | None, step: int) -> None:
        """Set the best policy aside if it read something that the actor may now be denied."""
        old, new = self._inputs, _Inputs.of(self._env, actor)
        self._inputs = new
        loses = old.provenance != new.provenance if refit is None else refit.loses
        if step and (loses or old.sources - new.sources):
            self._best, self.best_is_outdated = -math.inf, True
            if self._folder is not None:
                self._folder.outdate_best(step)
