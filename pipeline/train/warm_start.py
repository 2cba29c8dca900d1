"""What a run learns before its first update, from a teacher or from a dataset."""

from __future__ import annotations

import functools

from pipeline.engine.recorded.batches import Batches
from pipeline.envs import TransformedEnv
from pipeline.train.distilling.distiller import clone_from, start_from
from pipeline.train.distilling.teachers import Source
from pipeline.train.networks import MakeNetworks
from pipeline.train.ppo import PPO
from pipeline.train.progress import Progress
from pipeline.train.refits.reports import Report
from pipeline.train.spare_envs import SpareEnvs


class WarmStart:
    """Teaches the networks of ``ppo`` in place.

    Attributes:
        has_cold_critic: Whether the actor is a clone, and the critic has yet to learn its returns.
            That takes env steps, so it waits until the run is to go on in the env.
        metrics: Those of cloning.
        reports: Those of distilling.
    """

    def __init__(
        self,
        env: TransformedEnv,
        spare: SpareEnvs,
        ppo: PPO,
        make_networks: MakeNetworks | None,
        has_cold_critic: bool,
    ) -> None:
        self._env, self._spare, self._ppo, self._make_networks = env, spare, ppo, make_networks
        self.has_cold_critic = has_cold_critic
        self.metrics: dict[str, float | None] = {}
        self.reports: list[Report] = []

    def run(self, teacher: Source | Batches | None, has_steps_left: bool, progress: bool) -> PPO:
        """Return the ``PPO`` to go on with. Without a teacher, only the critic is warmed up."""
        ppo = self._ppo
        with Progress(0, 0, progress and not ppo.ranks.rank) as display:
            if isinstance(teacher, Batches):
                self._clone(teacher, display)
            elif teacher is not None:
                self._distil(teacher, display, "Distilled the teacher")
            if self.has_cold_critic and has_steps_left and ppo.config.refit_steps != 0:
                self._distil(None, display, "Warmed up the critic")
        successor = PPO(ppo.actor, ppo.critic, ppo.config, ppo.ranks)
        successor.note_distilled()
        return successor

    def _distil(self, teacher: Source | None, display: Progress, done: str) -> None:
        returns, steps = start_from(
            teacher, self._env, self._spare, self._ppo, self._make_networks, display.show_refit
        )
        self.reports.append(Report(None, False, returns, steps))
        self.has_cold_critic = False
        display.end_refit()
        display.say(f"{done}. {self.reports[-1]}")

    def _clone(self, data: Batches, display: Progress) -> None:
        watch = functools.partial(display.show_refit, form="cloning {} minibatches")
        self.metrics = {"step": 0} | clone_from(data, self._env, self._spare, self._ppo, watch)
        self.has_cold_critic = True
        display.end_refit()
        held_out = self.metrics["clone_loss_held_out"]
        rest = (
            "No episode is left to hold out"
            if held_out is None
            else f"On held-out episodes it is {held_out:.4g}"
        )
        display.say(f"Cloned the data, with a loss of {self.metrics['clone_loss']:.4g}. {rest}.")
