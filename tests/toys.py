"""Small real Gymnasium envs whose data can be worked out by hand."""

import gymnasium as gym
import numpy as np
import torch

from pipeline.keys import flatten


class Counting(gym.Env):
    """Observes 1, 2, 3 in its first episode, 11, 12, 13 in its second, and so on.

    The reward is the step's number within the episode. It overwrites one array at every step, and
    gives NaN in place of the observation ``poison``.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, length=2, offset=0, truncates=False, poison=None, action_space=None):
        self.length, self.offset, self.truncates, self.poison = length, offset, truncates, poison
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.episode, self.t, self.actions = -1, 0, []
        self.array = np.zeros(1, np.float32)

    def observe(self):
        value = self.offset + 10 * self.episode + self.t + 1
        self.array[:] = np.nan if value == self.poison else value
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t, self.options = self.episode + 1, 0, options
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.actions.append(action)
        over = self.t >= self.length
        ends = (False, over) if self.truncates else (over, False)
        return self.observe(), float(self.t), *ends, {}


class Sampling(gym.Env):
    """Observes seeded random samples of any space, ends at random, and checks its actions."""

    def __init__(self, observation_space, action_space=None, end_probability=0.2):
        self.observation_space = observation_space
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.end_probability, self.actions, self.observations = end_probability, [], []

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.observations.append(self.observation_space.sample())
        return self.observations[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.actions.append(action)
        terminated, truncated = self.np_random.random(2) < self.end_probability / 2
        return self.observe(), self.np_random.normal(), bool(terminated), bool(truncated), {}


class Opaque(gym.vector.VectorEnv):
    """A vector env of no known class, which is therefore not trusted to reset single rows."""

    def __init__(self, makers, mode=gym.vector.AutoresetMode.NEXT_STEP):
        self.inner = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
        self.num_envs, self.metadata = len(makers), {"autoreset_mode": mode}
        for name in "observation_space", "action_space":
            setattr(self, name, getattr(self.inner, name))
            setattr(self, f"single_{name}", getattr(self.inner, f"single_{name}"))

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        return self.inner.step(actions)


def assert_same(actual, expected, **tolerances):
    """Compare two TensorDicts key by key: exactly, unless given ``rtol`` and ``atol``."""
    assert actual.batch_size == expected.batch_size
    torch.testing.assert_close(
        flatten(actual), flatten(expected), **(tolerances or {"rtol": 0, "atol": 0})
    )
