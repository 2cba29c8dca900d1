"""Refitting the trainer's networks after each edit of its chain: fold, and if need be distil."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import nn

from pipeline.envs import TransformedEnv
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.models.fit import Fit, have_same_actions
from pipeline.models.networks import build_networks
from pipeline.seeds import keeping_globals
from pipeline.specs import FrameSpecs
from pipeline.train.config import network_options
from pipeline.train.distilling.distiller import Distiller, Returns
from pipeline.train.distilling.playing import Watch
from pipeline.train.distilling.teachers import Teacher
from pipeline.train.networks import MakeNetworks, given_networks
from pipeline.train.ppo import PPO
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.edit import LEAST_STEPS, Edit
from pipeline.train.refits.folding import Fold, fold
from pipeline.train.refits.outputs import Networks
from pipeline.train.refits.raw_steps import raw_steps
from pipeline.train.refits.refusals import FAILURES, refusing, restoring
from pipeline.train.refits.reports import Report
from pipeline.train.refits.window import Window
from pipeline.train.refits.wiring import Wiring
from pipeline.train.setup import try_networks
from pipeline.train.spare_envs import SpareEnvs

_STEPS_FOR_REWARDS = 64  # Few, because a schedule may edit the rewards after every update.
_CLOSE = 1e-3  # A fold that changes less than this, a tenth of a usual update, is not distilled.


class Host(NamedTuple):
    """What a refit needs of the trainer.

    Attributes:
        keeper: Takes the run as it was before the edit. The result is entered if that loses
            something, and left once the new networks are ready.
    """

    watch: Watch
    keeper: Callable[[], AbstractContextManager[None]]
    had_teacher: bool


class Refitter:
    """Keeps a run's latest raw steps, and its chains as the networks know them.

    Args:
        has_learned: Whether the networks have learned from steps that it will never get.
    """

    def __init__(
        self,
        env: TransformedEnv,
        spare: SpareEnvs,
        ppo: PPO,
        make_networks: MakeNetworks | None,
        host: Host,
        has_learned: bool,
    ) -> None:
        self._env, self._spare, self._make_networks, self._host = env, spare, make_networks, host
        self._ranks, self._has_trained = ppo.ranks, has_learned
        self._window, self._lacks_earlier_steps = self._new_window(), has_learned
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

    def follow_edit(self, ppo: PPO) -> tuple[PPO, Report | None]:
        """Return the learner for the edited chains. One that is refused is undone, and raises."""
        chains, report = self._chains, None
        if not self._ranks.any(self.is_due()):
            if len(self._window) and self._ranks.any(chains.have_other_rewards()):
                self._warm_statistics()
            return ppo, None
        is_inside = self._ranks.any(chains.base_is_edited())
        keeps_steps = False
        if self._ranks.any(not self._is_meant_for_new_chain(ppo)):
            try:
                with refusing(chains, (ppo.actor, ppo.critic)), keeping_globals(ppo.device):
                    ppo, report, keeps_steps = self._refitted(ppo, is_inside)
            except BaseException:
                self.remember(ppo)
                raise
        if is_inside or (report is not None and not keeps_steps):
            self._window, self._lacks_earlier_steps = self._new_window(), True
        return ppo, report

    def _warm_statistics(self) -> None:
        steps = self._window.steps_of_all_ranks()[:, -_STEPS_FOR_REWARDS:]
        self._chains.fit_ranges(self._chains.plan_of(self._chains.old), steps)
        self._chains.warm_statistics(steps, steps)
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
        is_default = self._make_networks is None
        return are_replaced or (is_default and have_same_actions(before, core.layout.specs))

    def _refitted(self, ppo: PPO, is_inside: bool) -> tuple[PPO, Report, bool]:
        """Also say whether the actions of the latest steps still mean what they did."""
        keeping, moments = self._host.keeper(), ppo.optimizer.moments_by_parameter()
        is_own_teacher = not self._host.had_teacher
        distiller = Distiller(self._chains, self._spare, ppo, self._host.watch, is_own_teacher)
        steps = self._whole_window(distiller, ppo, is_inside).steps_of_all_ranks()
        returns, keeps_steps = Returns(), False
        if self._is_blank():
            folded = self._for_blank(steps, ppo)
        else:
            edit = Edit.of(self._chains, steps)
            teacher, keeps_steps = self._as_teacher(ppo), edit.translation.is_plain
            folded = self._fold(edit, ppo)
            if folded.loses:
                with keeping:
                    returns = self._distilled(distiller, teacher, edit, folded)
        distiller.finish(self._env)

        actor, critic = folded.networks
        successor = PPO(actor, critic, ppo.config, ppo.ranks)
        successor.adapted_rate, successor.is_distilled = ppo.adapted_rate, ppo.is_distilled
        if distiller.has_distilled:
            successor.note_distilled()
        successor.optimizer.moments["step"].copy_(ppo.optimizer.moments["step"])
        for name, earlier in moments.items():
            every = successor.networks.parameters()
            parts = [folded.changes.moment_of(x, name, earlier).reshape(-1) for x in every]
            successor.optimizer.moments[name].copy_(torch.cat(parts))
        report = Report(folded.refit, folded.loses, returns, distiller.budget.spent)
        return successor, report, keeps_steps

    def _as_teacher(self, ppo: PPO) -> Teacher:
        actor, critic = ppo.actor, ppo.critic
        if self._make_networks is None:  # These are folded in place.
            actor, critic = copy.deepcopy((actor, critic))
        return Teacher(self._chains.old, actor, critic if self._chains.keep_reward() else None)

    def _fold(self, edit: Edit, ppo: PPO) -> Fold:
        """Where no fold can be made, return new networks for a student."""
        networks, max_kl = (ppo.actor, ppo.critic), ppo.config.refit_max_kl
        limit = math.inf if max_kl is None else max_kl
        rebuild = self._make_networks and functools.partial(self._rebuilt, ppo.device)
        try:
            with restoring(networks):
                folded = fold(edit, networks, rebuild)
        except FAILURES:
            if limit < math.inf or ppo.config.refit_steps == 0:
                raise
            specs = edit.plans[1].after
            folded = Fold.afresh(rebuild(specs) if rebuild else self._like(ppo, edit))
        folded.check("refit_max_kl", limit)
        return folded

    def _distilled(
        self, distiller: Distiller, teacher: Teacher, edit: Edit, folded: Fold
    ) -> Returns:
        is_fold = folded.shift < math.inf
        if distiller.budget.total:
            return distiller.teach(teacher, edit, folded.networks, is_fold, folded.error < _CLOSE)
        if not is_fold:
            raise ValueError("The policy has to learn its new actions, but refit_steps is 0.")
        return Returns()

    def _is_blank(self) -> bool:
        """Whether the actor is a default one, as it was drawn."""
        is_new = not self._has_trained and self._make_networks is None
        return is_new and all(x.equal(old) for x, old in self._weights.items())

    def _for_blank(self, steps: Any, ppo: PPO) -> Fold:
        """Such networks have nothing to lose."""
        networks = ppo.actor, ppo.critic
        try:
            with restoring(networks):
                return fold(Edit.of(self._chains, steps), networks)
        except FAILURES:
            specs = chain_core_of(self._env).specs_after_chain()
            return Fold.afresh(build_networks(specs, network_options(ppo.config)))

    def _like(self, ppo: PPO, edit: Edit) -> Networks:
        """Return new default networks with the options of the old."""
        wiring = Wiring(*edit.plans)
        keys = {f"{name}_keys": wiring.inputs_of(x) for name, x in ppo.networks.items()}  # type: ignore[arg-type]
        options = dataclasses.replace(ppo.actor.options, **keys)
        return [each.to(ppo.device) for each in build_networks(edit.plans[1].after, options)]

    def _rebuilt(self, device: torch.device, specs: FrameSpecs) -> list[nn.Module]:
        assert self._make_networks is not None
        networks: Any = given_networks(self._make_networks, specs)
        try_networks(networks[0], networks[1], specs)
        return [each.to(device) for each in networks]

    def _new_window(self) -> Window:
        return Window(self._env.batch_size.numel(), self._ranks)

    def _whole_window(self, distiller: Distiller, ppo: PPO, is_inside: bool) -> Window:
        """Play behind the old chain the episodes that it lacks."""
        window = self._window
        if is_inside:
            distiller.reach_inside(", or pass refit=False")
            window = distiller.new_window()
        if len(window) < LEAST_STEPS or (self._lacks_earlier_steps and not window.is_complete):
            distiller.fill(window, self._chains.old, (ppo.actor, ppo.critic), ppo.explorer)
        return window
