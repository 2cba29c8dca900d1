"""Registered envs and small runs for the tests of the trainer."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pipeline.train import TrainConfig, Trainer
from tests.toys import Counting, Sampling

MIXED_OBSERVATIONS = spaces.Dict(
    {
        "position": spaces.Box(-5, 5, (3,), np.float64),
        "gear": spaces.Discrete(3, start=-1),
        "panel": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4], start=[1, 0])]),
    }
)
MIXED_ACTIONS = spaces.Dict(
    {
        "turn": spaces.Discrete(3, start=-1),
        "push": spaces.Box(-0.001, 0.002, (2,)),
        "keys": spaces.MultiDiscrete([2, 3], start=[5, 0]),
        "lamps": spaces.MultiBinary(2),
    }
)


class Bandit(gym.Env):
    """One step. The best action, worth 1, is the observation's sign; if continuous, half of it."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign], np.float32), {}

    def step(self, action):
        if self.continuous:
            reward = 1 - abs(float(action[0]) - self.sign / 2)
        else:
            reward = float(action == (self.sign > 0))
        return np.zeros(1, np.float32), reward, True, False, {}


def register(name, make):
    if name not in gym.registry:
        gym.register(name, make, disable_env_checker=True)


register("Counting-v0", Counting)
register("Bandit-v0", Bandit)
register("Mixed-v0", lambda: Sampling(MIXED_OBSERVATIONS, MIXED_ACTIONS))
register("Camera-v0", lambda: Sampling(spaces.Box(0, 255, (36, 40, 3), np.uint8)))


def small(env_id="CartPole-v1", **options):
    """A run of two updates, each of 32 steps."""
    sizes = {"steps": 64, "envs": 2, "rollout_steps": 16, "minibatch_size": 16, "epochs": 2}
    return TrainConfig(env_id, **sizes | options)


def train(env_id="CartPole-v1", transform=None, callback=None, **options):
    with Trainer(small(env_id, **options), transform=transform) as trainer:
        trainer.train(callback)
    return trainer
