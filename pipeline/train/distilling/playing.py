"""Env steps that are not training: playing behind a frozen chain, and counting those steps."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from torch import nn

from pipeline.engine.modes import interacting
from pipeline.engine.node import moments_in, running_leaves, set_frozen
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.policies import Policy
from pipeline.models import carry_memory
from pipeline.train.evaluation import EndlessEpisodeError, returns_in
from pipeline.train.ranks import Ranks
from pipeline.train.returns import count_worlds
from pipeline.transforms import Compose

Watch = Callable[[int, int], None]  # Gets the steps so far and the budget, on all ranks at once.
_MOST_EPISODES, _SHARE_FOR_A_RETURN, _LEAST_PATIENCE = 32, 0.1, 2000


class Budget:
    """The env steps of one refit, summed over the worlds of all ranks."""

    def __init__(self, total: int, ranks: Ranks, watch: Watch) -> None:
        self.total, self.spent, self.ranks, self._watch = total, 0, ranks, watch

    def spend(self, own_steps: int) -> None:
        """All ranks call this together, which gives the caller a chance to stop them."""
        self.spent += int(self.ranks.sum(torch.tensor(own_steps)))
        self._watch(self.spent, self.total)


class Player:
    """Plays consecutive rollouts from a reset, behind a chain that learns nothing more."""

    def __init__(
        self, bare: EnvBase, chain: Compose, networks: Sequence[nn.Module], budget: Budget
    ) -> None:
        chain = chain.shared_copy()
        for _, leaf in running_leaves(chain):
            if (moments := moments_in(leaf)) is None or moments.learned_keys():
                set_frozen(leaf, True)
        self.env, self._budget = TransformedEnv(bare, chain, keep_raw=True), budget
        carry_memory(self.env, *networks)
        self.env.reset(seed=int(torch.randint(2**30, ())))

    def play(self, length: int, policy: Policy) -> TensorDict:
        with interacting(InteractionType.RANDOM):
            steps = self.env.rollout(length, policy, break_when_any_done=False, auto_reset=False)
        self._budget.spend(length * count_worlds(self.env))
        return steps


class Judge:
    """Gives each policy the same episodes, as many as the first plays in a tenth of the budget.

    Attributes:
        cost: The env steps that the last policy took.
    """

    def __init__(self, bare: EnvBase, budget: Budget) -> None:
        self._bare, self._budget, self._rows = bare, budget, count_worlds(bare)
        self._seeds = torch.randint(2**30, (_MOST_EPISODES,)).tolist()
        self.cost = 0

    def mean_return(self, chain: Compose, policy: Policy) -> float | None:
        """Return that of the most likely actions, or None if an episode outlasts the budget."""
        budget, rows, clock = self._budget, self._rows, core_of(self._bare).simulation.clock
        env = TransformedEnv(self._bare, chain.shared_copy(frozen=True).eval(), keep_raw=True)
        patience = max(budget.total // (rows * budget.ranks.size), _LEAST_PATIENCE)
        returns: list[float] = []
        is_first, before = not self.cost, budget.spent
        for played, seed in enumerate(self._seeds, 1):
            started = clock.steps
            try:
                own = returns_in(env, policy, rows, seed, deterministic=True, max_steps=patience)
            except EndlessEpisodeError:
                own = []
            budget.spend((clock.steps - started) * rows)
            self.cost = budget.spent - before
            if not all(by_rank := budget.ranks.gather(own)):
                self._seeds, self.cost = [], 0
                break
            returns += [value for each in by_rank for value in each]
            is_dear = self.cost * (played + 1) / played > _SHARE_FOR_A_RETURN * budget.total
            if is_first and (is_dear or len(returns) >= _MOST_EPISODES):
                self._seeds = self._seeds[:played]
                break
        return statistics.fmean(returns) if self._seeds else None
