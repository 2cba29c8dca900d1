"""Given the same steps and weights, an update moves them as Stable-Baselines3's does."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from examples.hidden_velocity import PENDULUM
from pipeline.train import TrainConfig, Trainer
from pipeline.train.collector import Collector
from pipeline.transforms import ActionScaling, Compose, RewardNorm, StepCounter, VecNorm

ENVS, STEPS, UPDATES = 3, 16, 3
SETTINGS = {"learning_rate": 1e-3, "gamma": 0.9}


class Playback(gym.Env):
    """Gives the steps of one row of a rollout, whatever the actions."""

    def __init__(self, row):
        self.row, self.t = row, 0
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, row["observation"].shape[1:])
        self.action_space = gym.spaces.Box(-1, 1, row["action"].shape[1:])

    def reset(self, seed=None, options=None):
        return self.row["observation"][min(self.t, len(self.row) - 1)].numpy(), {}

    def step(self, action):
        after, self.t = self.row["next"][self.t], self.t + 1
        outcome = [after[name].item() for name in ("reward", "terminated", "truncated")]
        return after["observation"].numpy(), *outcome, {}


def paired_parameters(trainer, policy):
    actor, critic = trainer.actor, trainer.critic
    modules = [
        (actor.body, policy.mlp_extractor.policy_net),
        (actor.heads[0].linear, policy.action_net),
        (critic.body[:-1], policy.mlp_extractor.value_net),
        (critic.body[-1], policy.value_net),
    ]
    if actor.memory is not None:
        modules += [(actor.memory, policy.lstm_actor), (critic.memory, policy.lstm_critic)]
    pairs = [(actor.heads[0].log_std, policy.log_std)]
    for ours, theirs in modules:
        pairs += zip(ours.parameters(), theirs.parameters(), strict=True)
    assert len(pairs) == len(list(policy.parameters()))
    return pairs


def peer_for(rollout, memory):
    envs = DummyVecEnv([lambda row=row: Playback(row) for row in rollout])
    options = {"n_steps": STEPS, "batch_size": ENVS * STEPS, "n_epochs": 4, "ent_coef": 0.01}
    options["device"] = "cpu"  # SB3 would take a GPU if there is one.
    if memory is None:
        return PPO("MlpPolicy", envs, **options, **SETTINGS)
    layers = {"lstm_hidden_size": 64}
    return RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=layers, **options, **SETTINGS)


@pytest.mark.parametrize(("env_id", "memory"), [("Hopper-v5", None), (PENDULUM, "lstm")])
def test_updates_give_the_weights_that_the_peers_give(env_id, memory, monkeypatch):
    rollouts, collect = [], Collector.collect
    monkeypatch.setattr(
        Collector, "collect", lambda *given: rollouts.append(collect(*given)) or rollouts[-1]
    )
    sizes = {"envs": ENVS, "rollout_steps": STEPS, "minibatch_size": ENVS * STEPS, "epochs": 4}
    options = {"memory": memory, "entropy_coeff": 0.01, "anneal": False, **sizes, **SETTINGS}
    config = TrainConfig(env_id, actor_keys=["observation"], critic_keys=["observation"], **options)
    chain = Compose(ActionScaling(), VecNorm(), RewardNorm(), StepCounter(20))
    with Trainer(config, transform=chain) as trainer:
        first = {
            x: x.detach().clone()
            for x in [*trainer.actor.parameters(), *trainer.critic.parameters()]
        }
        for _ in range(UPDATES):
            trainer.update()
    rollout = torch.cat(rollouts, 1)
    assert rollout["next", "truncated"].any()
    assert memory or rollout["next", "terminated"].any()

    peer, actions = peer_for(rollout, memory), iter(rollout["action"].unbind(1))
    pairs = paired_parameters(trainer, peer.policy)
    for ours, theirs in pairs:
        theirs.data.copy_(first[ours])
    peer.policy.action_dist.sample = lambda: next(actions)
    # sb3-contrib cuts a minibatch's sequences at a random step, and lets no gradient cross that.
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)
    peer.learn(UPDATES * ENVS * STEPS)
    for ours, theirs in pairs:
        assert (ours - first[ours]).abs().max() > 1e-4
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)
