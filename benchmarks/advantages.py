"""Generalised advantage estimation, from values that are already in the data."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from tensordict import TensorDict
from torchrl.objectives.value import GAE as TorchRLGAE

from benchmarks.timing import OURS, Race
from pipeline.objectives import GAE


def gae(stack):
    envs, steps = 64, 512
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(envs, steps + 1, 1, generator=generator)
    reward = torch.randn(envs, steps, 1, generator=generator)
    done = torch.rand(envs, steps, 1, generator=generator) < 0.02
    following = {"state_value": values[:, 1:].clone(), "reward": reward}
    following |= {"done": done, "terminated": done, "truncated": torch.zeros_like(done)}
    source = {"state_value": values[:, :-1].clone(), "next": following}
    data = TensorDict(source, [envs, steps], names=[None, "time"])

    space = gym.spaces.Discrete(2)
    buffer = RolloutBuffer(steps, space, space, "cpu", gae_lambda=0.95, gamma=0.99, n_envs=envs)
    buffer.values[:], buffer.rewards[:] = values[:, :-1, 0].T, reward[..., 0].T
    buffer.episode_starts[1:] = done[:, :-1, 0].T
    last_done = done[:, -1, 0].numpy()

    ours = GAE(gamma=0.99, lmbda=0.95, value_network=None)
    torchrl = TorchRLGAE(gamma=0.99, lmbda=0.95, value_network=None)
    contenders = {
        OURS: lambda: ours(data),
        "TorchRL": lambda: torchrl(data),
        "SB3": lambda: buffer.compute_returns_and_advantage(values[:, -1], last_done),
    }
    contenders["SB3"]()
    np.testing.assert_allclose(ours(data)["advantage"][..., 0].T, buffer.advantages, atol=1e-4)
    return Race("GAE on 64 x 512 steps", contenders, {"SB3": 5})


RACES = [gae]
