"""A run's networks and optimiser, kept in step with the edits of its chains."""

from __future__ import annotations

from collections.abc import Callable

from tensordict import TensorDictBase
from torch import nn

from pipeline.envs import TransformedEnv
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.models import carry_memory
from pipeline.models.actor_critic import Actor
from pipeline.models.fit import Fit
from pipeline.train.ppo import PPO
from pipeline.train.ranks import Ranks
from pipeline.train.refits.of_run import Refitter
from pipeline.train.refits.reports import Report
from pipeline.transforms import Compose


class Learner:
    """With a ``refitter`` the networks follow each edit. Without one, they only have to fit it.

    Args:
        after_edit: Is told of each edit that has been followed, and of any refit for it.

    Attributes:
        ppo: A refit replaces it.
    """

    def __init__(
        self,
        env: TransformedEnv,
        ppo: PPO,
        refitter: Refitter | None,
        after_edit: Callable[[Report | None], None],
    ) -> None:
        self.ppo, self._env, self._refitter, self._after_edit = ppo, env, refitter, after_edit
        self._core, self._ranks = chain_core_of(env), ppo.ranks
        self.fit = Fit(self._core.specs_after_chain(), ppo.actor, ppo.critic)
        self._prepared: object = None  # What the env had prepared when edits were last followed.

    def learn(self, rollout: TensorDictBase, learning_rate: float) -> dict[str, float]:
        self._ranks.merge_statistics(_chains_of(self._env))
        self._prepared = self._core.prepare()
        try:
            return self.ppo.update(rollout, self._env.specs, learning_rate)
        finally:
            if self._refitter is not None:
                self._refitter.add(rollout)
                self._refitter.remember(self.ppo)

    def is_edited(self) -> bool:
        if self._core.prepared is None or self._core.prepared is not self._prepared:
            return True
        return self._refitter is not None and self._refitter.sees_edit()

    def follow_edits(self) -> None:
        """Refit the networks, or raise if the chain no longer fits them. All ranks call this."""
        if self._ranks.any(self.is_edited()):
            share_chains(self._env, self._ranks)
            self._follow_edits()

    def follow_edits_alone(self) -> tuple[nn.Module, nn.Module]:
        """Refit if that is due, for a caller on any rank. Return the actor before and after."""
        actor = self.ppo.actor
        if self._refitter is not None and self.is_edited() and self._refitter.is_due():
            if self._ranks.size > 1:
                raise RuntimeError(
                    "The networks have yet to follow an edit, which all ranks must do together. "
                    "Call trainer.save() on each of them first."
                )
            self._follow_edits()
        return actor, self.ppo.actor

    def _follow_edits(self) -> None:
        refit = None
        if self._refitter is not None:
            self.ppo, refit = self._refitter.follow_edit(self.ppo)
        actor, critic, specs = self.ppo.actor, self.ppo.critic, self._core.specs_after_chain()
        if refit is not None:
            self.fit = Fit(specs, actor, critic)
        self.fit.check(specs)
        if isinstance(actor, Actor):
            actor.follow_masks(specs)
        carry_memory(self._env, actor, critic)
        self._prepared = self._core.prepare()
        if self._refitter is not None:
            self._refitter.remember(self.ppo)
        self._after_edit(refit)


def share_chains(env: TransformedEnv, ranks: Ranks) -> None:
    ranks.check_same_chains(_chains_of(env))
    ranks.copy_chains_from_first(_chains_of(env))


def _chains_of(env: TransformedEnv) -> list[Compose]:
    return [layer.transform for layer in layers_of(env)[1]]
