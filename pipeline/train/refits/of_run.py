"""Refitting the trainer's networks after each edit of its chain."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from pipeline.arrays.values import cat_frames
from pipeline.engine.node import moments_in, running_leaves, set_frozen
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.keys import DONE, flatten, nest
from pipeline.models import carry_memory
from pipeline.models.fit import Fit
from pipeline.specs import FrameSpecs
from pipeline.train.networks import MakeNetworks, given_networks
from pipeline.train.ppo import PPO
from pipeline.train.ranks import Ranks
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.choice import LEAST_STEPS
from pipeline.train.refits.inner_chains import are_alike, empty_chains_in
from pipeline.train.refits.raw_steps import raw_steps, sample_size
from pipeline.train.refits.refitting import Refit, RefitError, carry_over
from pipeline.train.refits.window import Window
from pipeline.train.setup import fill_lazy_layers
from pipeline.train.spare_envs import SpareEnvs

_STEPS_FOR_REWARDS = 64  # Few, because a schedule may edit the rewards after every update.
_LEAST_ROWS_OF_A_RANK = 64


class Refitter:
    """Keeps a run's latest raw steps, and its chains as the networks know them.

    Args:
        is_resumed: Whether the networks have learned from steps that it will never get.
    """

    def __init__(
        self,
        env: TransformedEnv,
        spare: SpareEnvs,
        ppo: PPO,
        make_networks: MakeNetworks | None,
        is_resumed: bool,
    ) -> None:
        self._env, self._spare, self._make_networks = env, spare, make_networks
        self._ranks, self._has_trained = ppo.ranks, is_resumed
        self._window, self._lacks_earlier_steps = self._new_window(), is_resumed
        self.remember(ppo)

    def remember(self, ppo: PPO) -> None:
        """Take the networks to suit the chains as they are now."""
        self._chains = Chains(self._env)
        self._weights = {x: x.detach().clone() for x in ppo.actor.parameters() if x.requires_grad}

    def add(self, rollout: TensorDictBase) -> None:
        self._window.add(raw_steps(rollout, self._env.specs))
        self._has_trained = True

    def sees_edit(self) -> bool:
        """Whether the chains have changed in a way that tells no env."""
        return self._chains.have_other_tensors()

    def is_due(self) -> bool:
        """Whether observations or actions may have another meaning than the networks know."""
        return self._chains.base_is_edited() or not self._chains.mean_the_same()

    def follow_edit(self, ppo: PPO) -> tuple[PPO, Refit | None]:
        """Return the learner for the edited chains. One that is refused is undone, and raises."""
        chains = self._chains
        if not self._ranks.any(self.is_due()):
            if len(self._window) and self._ranks.any(chains.have_other_rewards()):
                self._warm_statistics()
            return ppo, None
        is_inside, refit = self._ranks.any(chains.base_is_edited()), None
        if self._ranks.any(not self._is_meant_for_new_chain(ppo)):
            try:
                ppo, refit = self._refitted(ppo, is_inside)
            except BaseException:
                chains.undo()
                self.remember(ppo)
                raise
        if is_inside:
            self._window, self._lacks_earlier_steps = self._new_window(), True
        return ppo, refit

    def _warm_statistics(self) -> None:
        steps = self._window.steps()[:, -_STEPS_FOR_REWARDS:]
        self._chains.warm_statistics(_from_all_ranks(steps, self._ranks))
        self._note_equal_statistics()

    def _note_equal_statistics(self) -> None:
        self._ranks.note_equal_statistics(layer.transform for layer in layers_of(self._env)[1])

    def _is_meant_for_new_chain(self, ppo: PPO) -> bool:
        """So are networks that have learned nothing, and weights that came along with a chain's."""
        core, before = chain_core_of(self._env), self._chains.specs_before_edit
        if not core.resolves() or core.layout.specs.observation_keys != before.observation_keys:
            return False
        if not Fit(before, ppo.actor, ppo.critic).holds_for(core.layout.specs):
            return False
        are_replaced = not any(x.equal(old) for x, old in self._weights.items())
        if self._has_trained:
            return are_replaced and self._chains.have_same_settings()
        return are_replaced or self._make_networks is None

    def _refitted(self, ppo: PPO, is_inside: bool) -> tuple[PPO, Refit]:
        inner = self._chains.inner
        new_rows = inner.new() if is_inside else []
        if not is_inside:
            window = self._whole_window(ppo)
        elif new_rows and not self._ranks.any(not (are_alike(inner.old) and are_alike(new_rows))):
            bare = empty_chains_in(self._spare.like_trained(ppo.config.envs))
            self._chains.reach_inside(new_rows[0], chain_core_of(TransformedEnv(bare)).base_specs())
            window = self._filled(self._new_window(), bare, ppo)
        else:
            raise RefitError(
                "The envs of the batch have different chains or statistics, so no one refit suits "
                "them all. Put that chain around the batch, or pass refit=False."
            )
        steps = _from_all_ranks(window.steps(), self._ranks)
        moments = ppo.optimizer.moments_by_parameter()
        rebuild = self._make_networks and functools.partial(self._rebuilt, ppo.device)
        limit = ("refit_max_kl", math.inf if self._is_blank() else ppo.config.refit_max_kl)
        (actor, critic), changes, refit = carry_over(
            self._chains, steps, (ppo.actor, ppo.critic), limit, rebuild
        )
        if new_rows:
            inner.load(new_rows[0])
        self._note_equal_statistics()
        successor = PPO(actor, critic, ppo.config, ppo.ranks)
        successor.adapted_rate = ppo.adapted_rate
        successor.optimizer.moments["step"].copy_(ppo.optimizer.moments["step"])
        for name, earlier in moments.items():
            parts = [changes.moment_of(x, name, earlier) for x in successor.networks.parameters()]
            successor.optimizer.moments[name].copy_(torch.cat([x.reshape(-1) for x in parts]))
        return successor, refit

    def _is_blank(self) -> bool:
        """Whether the actor is a default one, as it was drawn."""
        is_new = not self._has_trained and self._make_networks is None
        return is_new and all(x.equal(old) for x, old in self._weights.items())

    def _rebuilt(self, device: torch.device, specs: FrameSpecs) -> list[nn.Module]:
        assert self._make_networks is not None
        networks: Any = given_networks(self._make_networks, specs)
        fill_lazy_layers(networks[0], networks[1], specs)
        return [each.to(device) for each in networks]

    def _new_window(self) -> Window:
        return Window(self._env.batch_size.numel(), self._ranks)

    def _whole_window(self, ppo: PPO) -> Window:
        window = self._window
        if len(window) < LEAST_STEPS or (self._lacks_earlier_steps and not window.is_complete):
            self._filled(window, layers_of(self._env)[0], ppo)
        return window

    def _filled(self, window: Window, bare: EnvBase, ppo: PPO) -> Window:
        """Play whole episodes behind the old chain. They count for nothing else."""
        chain = self._chains.old.shared_copy()
        for _, leaf in running_leaves(chain):
            if (moments := moments_in(leaf)) is None or moments.learned_keys():
                set_frozen(leaf, True)
        env = TransformedEnv(bare, chain, keep_raw=True)
        carry_memory(env, ppo.actor, ppo.critic)
        env.reset(seed=int(torch.randint(2**30, ())))
        length = max(sample_size(bare.specs) // env.batch_size.numel(), 2 * LEAST_STEPS)
        while True:
            steps = env.rollout(
                length, ppo.explorer(env), break_when_any_done=False, auto_reset=False
            )
            window.add(raw_steps(steps, env.specs))
            if window.is_complete:
                return window


def _from_all_ranks(steps: TensorDict, ranks: Ranks) -> TensorDict:
    """Return the same steps on each rank, so that all make the same fit."""
    if ranks.size == 1:
        return steps
    own = flatten(steps[: max(len(steps) // ranks.size, _LEAST_ROWS_OF_A_RANK)])
    joined = cat_frames(ranks.gather({key: x.to("cpu", copy=True) for key, x in own.items()}))
    return nest({key: x.to(own[key].device) for key, x in joined.items()}, joined[DONE].shape[:2])
