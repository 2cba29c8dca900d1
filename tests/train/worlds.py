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
GROUPS = spaces.Dict(policy=spaces.Box(-1, 1, (2,)), critic=spaces.Box(-1, 1, (3,)))
FLAGS = spaces.Box(0, 1, (3,), np.int8)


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


class Masked(gym.Env):
    """Allows a random half of its choices, and counts the actions that were not allowed.

    A joint mask has a flag for each combination. Any other has the flags of each element in turn.
    """

    def __init__(self, counts=(4,), joint=False, key="action_mask"):
        self.counts, self.joint, self.key = counts, joint, key
        is_single = len(counts) == 1
        self.action_space = spaces.Discrete(*counts) if is_single else spaces.MultiDiscrete(counts)
        flags = spaces.Box(0, 1, counts if joint else (sum(counts),), np.int8)
        self.observation_space = spaces.Dict({**GROUPS, key: flags})
        self.actions, self.forbidden = [], 0

    def places(self, action):
        """Return the index of the flags that have to be set for an action."""
        choices = np.atleast_1d(action)
        return tuple(choices) if self.joint else choices + np.cumsum([0, *self.counts[:-1]])

    def observe(self):
        draw = self.np_random
        self.mask = draw.integers(2, size=self.observation_space[self.key].shape, dtype=np.int8)
        self.mask[self.places(draw.integers(self.counts))] = 1
        groups = {name: draw.uniform(-1, 1, x.shape).astype(x.dtype) for name, x in GROUPS.items()}
        return {**groups, self.key: self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.actions.append(action)
        self.forbidden += not self.mask[self.places(action)].all()
        return self.observe(), self.np_random.normal(), self.np_random.random() < 0.2, False, {}


class Range(gym.Env):
    """One step, with an action from 15 to 30. The best is 22."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(15, 30, (1,))

    def __init__(self):
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.actions.append(action)
        return np.zeros(1, np.float32), -abs(float(action[0]) - 22), True, False, {}


class Wave(gym.Env):
    """The action is to follow a sine, whose phase shows. It ends after 25 steps."""

    observation_space = spaces.Dict(phase=spaces.Box(-1, 1, (2,)), noise=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Box(-2, 2, (1,))
    steps = 0  # Of all instances.

    def observe(self):
        noise = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"phase": np.float32([np.sin(self.phase), np.cos(self.phase)]), "noise": noise}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.phase, self.time = self.np_random.uniform(0, 7), 0
        return self.observe(), {}

    def step(self, action):
        reward = 1 - abs(float(action[0]) - np.sin(self.phase))
        self.phase, self.time, Wave.steps = self.phase + 0.7, self.time + 1, Wave.steps + 1
        return self.observe(), reward, False, self.time == 25, {}


def follow_the_wave(root):
    return root.set("action", root["phase"][..., :1])


class Cue(gym.Env):
    """Each of 8 steps pays for naming the cue. It flashes in the first, and the hint keeps it."""

    observation_space = spaces.Dict(flash=spaces.Box(-1, 1, (1,)), hint=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(2)

    def observe(self):
        hint = np.float32([2 * self.cue - 1])
        return {"flash": hint * (self.time == 0), "hint": hint}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action == self.cue), self.time == 8, False, {}


def take_the_hint(root):
    return root.set("action", root["hint"][..., 0] > 0)


def register(name, make):
    if name not in gym.registry:
        gym.register(name, make, disable_env_checker=True)


register("Counting-v0", Counting)
register("Wave-v0", Wave)
register("Cue-v0", Cue)
register("Bandit-v0", Bandit)
register("Masked-v0", Masked)
register("Range-v0", Range)
register("Mixed-v0", lambda: Sampling(MIXED_OBSERVATIONS, MIXED_ACTIONS))
register("Camera-v0", lambda: Sampling(spaces.Box(0, 255, (36, 40, 3), np.uint8)))
register("Stack-v0", lambda: Sampling(spaces.Box(0, 255, (1, 3, 36, 36), np.uint8)))
register("Groups-v0", lambda: Sampling(GROUPS, spaces.Box(15, 30, (1,))))
register("Fares-v0", lambda: gym.wrappers.NormalizeReward(gym.make("Taxi-v4").unwrapped))
register("Flags-v0", lambda: Sampling(spaces.Dict(action_mask=FLAGS), spaces.Discrete(3)))


def small(env_id="CartPole-v1", **options):
    """A run of two updates, each of 32 steps."""
    sizes = {"steps": 64, "envs": 2, "rollout_steps": 16, "minibatch_size": 16, "epochs": 2}
    return TrainConfig(env_id, **sizes | options)


def train(env_id="CartPole-v1", transform=None, callback=None, env=None, networks=None, **options):
    config = small(env_id, **options)
    with Trainer(config, transform=transform, env=env, networks=networks) as trainer:
        trainer.train(callback)
    return trainer
