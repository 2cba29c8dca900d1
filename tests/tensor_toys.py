"""Batched simulators in plain torch, whose data can be worked out by hand."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

NEXT_STEP, SAME_STEP, DISABLED = MODES = tuple(AutoresetMode)


class Counters:
    """Row ``i`` has episodes of ``lengths[i]`` steps, and observes 1, 2, 3, then 11, 12, 13, ...

    The reward is the step's number within the episode. It reuses all its buffers, spoils the
    actions that it gets, and gives NaN in place of the observation ``poison`` in its last row.
    """

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    single_action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, mode=DISABLED, lengths=(2, 3), device="cpu", final="final_obs", poison=0):
        self.metadata, self.mode, self.final = {"autoreset_mode": mode}, mode, final
        self.num_envs, self.device = len(lengths), device
        self.lengths = torch.tensor(lengths, device=device)
        self.poison = torch.tensor([0] * (len(lengths) - 1) + [poison], device=device)
        self.t, self.episode = torch.zeros_like(self.lengths), torch.full_like(self.lengths, -1)
        self.observation = torch.zeros(self.num_envs, 1, device=device)
        self.reward = torch.zeros(self.num_envs, device=device)
        self.over = torch.zeros_like(self.lengths, dtype=torch.bool)
        self.last_action = None

    def observe(self):
        value = 10 * self.episode + self.t + 1
        return self.observation.copy_(torch.where(value == self.poison, torch.nan, value)[:, None])

    def restart(self, rows):
        self.episode = self.episode + rows
        self.t = torch.where(rows, 0, self.t)

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get("reset_mask", torch.ones_like(self.over)))
        if not options:
            self.over.fill_(False)
        return self.observe(), {"t": self.t}

    def step(self, action):
        self.last_action = action.clone()
        action.fill_(1)
        self.t = self.t + 1
        if self.mode is NEXT_STEP:
            self.restart(self.over)
        self.reward.copy_(self.t)
        self.over.copy_(self.t >= self.lengths)
        info = {}
        if self.mode is SAME_STEP:
            info = {self.final: self.observe().clone(), "final_info": {"t": self.t}}
            self.restart(self.over)
        info["t"] = self.t
        return self.observe(), self.reward, self.over, torch.zeros_like(self.over), info


class Scripted:
    """Plays what a Gymnasium env with a Dict space observes, whatever the actions are.

    Each row goes through one table of frames, from a place of its own, so it needs no random
    numbers and gives the same on every device, however often it gets an empty reset.
    """

    def __init__(self, env, mode=DISABLED, device="cpu", rows=3, length=23):
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata, self.mode = {"autoreset_mode": mode}, mode
        self.num_envs, self.device = rows, device
        env.reset(seed=0)
        steps = [env.step(env.action_space.sample())[:4] for _ in range(length)]
        self.tables = [self.stacked(column) for column in zip(*steps)]
        self.place = torch.arange(rows, device=device) * 7
        self.over = torch.zeros(rows, dtype=torch.bool, device=device)

    def stacked(self, values):
        if isinstance(values[0], dict):
            return {name: self.stacked([value[name] for value in values]) for name in values[0]}
        return torch.tensor(np.array(values), device=self.device)

    def at(self, table):
        if isinstance(table, dict):
            return {name: self.at(part) for name, part in table.items()}
        return table[self.place % len(table)]

    def reset(self, *, seed=None, options=None):
        self.place = self.place + (options or {}).get("reset_mask", 1)
        self.over = torch.zeros_like(self.over)
        return self.at(self.tables[0]), {}

    def step(self, action):
        self.place = self.place + 1
        observation, reward, terminated, truncated = (self.at(table) for table in self.tables)
        if self.mode is NEXT_STEP:
            terminated, truncated = terminated & ~self.over, truncated & ~self.over
        self.over, info = terminated | truncated, {}
        if self.mode is SAME_STEP:
            self.place = self.place + self.over
            observation, info = self.at(self.tables[0]), {"final_obs": observation}
        return observation, reward, terminated, truncated, info


def on_tensors(env):
    """Make ``env`` use the tensor executor on the CPU, with nothing compiled."""
    return env.compile(backend="eager", disable=True)


def play(env, steps, **options):
    env.set_seed(0)
    return env.rollout(steps, break_when_any_done=False, **options)
