"""Refitting the trainer's networks after each edit of its chain."""

from __future__ import annotations

import functools
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from pipeline.arrays import cat_frames
from pipeline.envs import TransformedEnv
from pipeline.envs.transformed import layers_of
from pipeline.keys import DONE, flatten, nest
from pipeline.models import carry_memory
from pipeline.specs import FrameSpecs
from pipeline.train.networks import MakeNetworks, given_networks
from pipeline.train.ppo import PPO
from pipeline.train.ranks import Ranks
from pipeline.train.refits.chains import Chains
from pipeline.train.refits.raw_steps import Window, raw_steps
from pipeline.train.refits.refitting import LEAST_STEPS, Refit, carry_over
from pipeline.train.setup import fill_lazy_layers
from pipeline.transforms.base import TransformNode


class Refitter:
    """Keeps a run's latest raw steps, and its chains as the networks know them."""

    def __init__(self, env: TransformedEnv, make_networks: MakeNetworks | None) -> None:
        self._env, self._make_networks = env, make_networks
        self.remember_chains()
        self._window = Window(self._chains.base_specs, env.batch_size.numel())

    def remember_chains(self) -> None:
        self._chains = Chains(layers_of(self._env)[1])

    def add(self, rollout: TensorDictBase) -> None:
        self._window.add(raw_steps(rollout, self._env.specs))
        self.remember_chains()

    def follow_edit(self, ppo: PPO) -> tuple[PPO, Refit | None]:
        """Return the learner for the edited chains. One that is refused is undone, and raises."""
        self._chains.check_base()
        if self._chains.mean_the_same():
            return ppo, None
        if self._window.steps is None or self._window.steps.shape[1] < LEAST_STEPS:
            self._window.add(self._steps_of_old_chain(ppo))
        assert self._window.steps is not None
        steps = _from_all_ranks(self._window.steps, ppo.ranks)
        moments = ppo.optimizer.moments_by_parameter()
        rebuild = self._make_networks and functools.partial(self._rebuilt, ppo.device)
        limit = ("refit_max_kl", ppo.config.refit_max_kl)
        (actor, critic), changes, refit = carry_over(
            self._chains, steps, (ppo.actor, ppo.critic), limit, rebuild
        )
        ppo.ranks.note_equal_statistics(layer.transform for layer in layers_of(self._env)[1])
        successor = PPO(actor, critic, ppo.config, ppo.ranks)
        successor.adapted_rate = ppo.adapted_rate
        successor.optimizer.moments["step"].copy_(ppo.optimizer.moments["step"])
        for name, earlier in moments.items():
            parts = [changes.moment_of(x, name, earlier) for x in successor.networks.parameters()]
            successor.optimizer.moments[name].copy_(torch.cat([x.reshape(-1) for x in parts]))
        return successor, refit

    def _rebuilt(self, device: torch.device, specs: FrameSpecs) -> Any:
        assert self._make_networks is not None
        networks = given_networks(self._make_networks, specs)
        fill_lazy_layers(*networks, specs)
        return [each.to(device) for each in networks]

    def _steps_of_old_chain(self, ppo: PPO) -> TensorDict:
        """Collect steps that count for nothing else, for an edit that comes before any others."""
        chain = self._chains.old.shared_copy()
        for _, node in TransformNode(chain).leaves():
            node.frozen = node.frozen or node.moments is None or bool(node.moments.learned_keys())
        env = TransformedEnv(layers_of(self._env)[0], chain, keep_raw=True)
        carry_memory(env, ppo.actor, ppo.critic)
        env.set_seed(int(torch.randint(2**30, ())))
        policy = ppo.explorer(env)
        rollout = env.rollout(self._window.shape[1], policy, break_when_any_done=False)
        return raw_steps(rollout, env.specs)


def _from_all_ranks(steps: TensorDict, ranks: Ranks) -> TensorDict:
    """Return the same steps on each rank, so that all make the same fit."""
    if ranks.size == 1:
        return steps
    own = flatten(steps[: max(1, len(steps) // ranks.size)])
    joined = cat_frames(ranks.gather({key: x.to("cpu", copy=True) for key, x in own.items()}))
    return nest({key: x.to(own[key].device) for key, x in joined.items()}, joined[DONE].shape[:2])
