"""Collecting consecutive rollouts, with the returns of their episodes and the infos to log."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType

from pipeline.engine.faults import send_to_host
from pipeline.engine.modes import interacting
from pipeline.envs import TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.info_sums import Totals, summed
from pipeline.envs.rollout import Policy
from pipeline.envs.transformed import layers_of
from pipeline.train.ranks import Ranks
from pipeline.train.returns import (
    EpisodeReturns,
    count_worlds,
    logging_rewards,
    replacers_in,
    rewards_and_ends,
)


class Collector:
    """Goes on from where it left ``env``, unless something else has moved it since."""

    def __init__(self, env: TransformedEnv, log_info: Sequence[str], ranks: Ranks) -> None:
        self._ranks = ranks
        self._env, self._log_info, self._unseen = env, log_info, set(log_info)
        self._returns = EpisodeReturns(count_worlds(env))
        self._left_at: object = None
        self._layers = layers_of(env)[1]

    def collect(self, length: int, policy: Policy) -> TensorDict:
        env, core = self._env, core_of(self._env)
        for layer in self._layers:  # "raw" is to come from under all the chains.
            if layer.keep_raw != (layer is self._layers[0]):
                layer.keep_raw = not layer.keep_raw
        # After a reset or an evaluation from outside, the sums so far belong to lost episodes.
        restart = core.simulation.moment is not self._left_at
        if restart:
            # Drawn and not counted, so that no two seeds, and no two sittings, share an env.
            env.set_seed(int(torch.randint(2**30, ())))
            self._returns = EpisodeReturns(count_worlds(env))
            self._info_totals()
        replacers = replacers_in(env)
        earlier = [each.replaced.clone() for each in replacers]
        with interacting(InteractionType.RANDOM), logging_rewards(env):
            rollout = env.rollout(length, policy, break_when_any_done=False, auto_reset=restart)
            rewards = rewards_and_ends(env, rollout, forgives=bool(replacers))
        self._left_at, self._ended_at = None, core.simulation.moment
        counts = [each.replaced - old.to(each.replaced) for each, old in zip(replacers, earlier)]
        self._replaced = [send_to_host(count)[0] for count in counts]  # They arrive before these:
        self._rewards = send_to_host(rewards)
        return rollout

    def outcome(self) -> tuple[list[float], dict[str, object]]:
        """Return the returns of the episodes that ended in the last rollout, and its metrics.

        Both are over all ranks. Call it once for each rollout.
        """
        rewards, arrival = self._rewards
        if arrival is not None:
            arrival.synchronize()  # After an update, it has long arrived.
        self._left_at = self._ended_at
        returns = [value for _, value in self._returns.add(rewards)]
        own = returns, sum(map(int, self._replaced)), self._info_totals()
        by_rank, replaced, totals = zip(*self._ranks.gather(own))
        # In turns, so that the latest returns are not those of one rank.
        returns = [x for turn in itertools.zip_longest(*by_rank) for x in turn if x is not None]
        metrics = {"non_finite": sum(replaced)} if self._replaced else {}
        return returns, metrics | self._means(summed(totals))

    def _info_totals(self) -> Totals:
        """Return the sums of the logged infos since the last call."""
        return core_of(self._env).source.sum_info(self._log_info) if self._log_info else {}

    def _means(self, totals: Totals) -> dict[str, float]:
        seen = [f"{name.partition('/')[2]}/" for name, (_, count) in totals.items() if count]
        self._unseen -= {n for n in self._unseen if any(s.startswith(f"{n}/") for s in seen)}
        return {name: amount / count for name, (amount, count) in totals.items() if count}

    def warn_of_unseen_info(self) -> None:
        if self._unseen:
            names = sorted(self._unseen)
            warnings.warn(f"log_info has {names}, but no info had such numbers.", stacklevel=3)
            self._unseen = set()
