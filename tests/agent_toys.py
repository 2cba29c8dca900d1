"""A PettingZoo env whose agents come and go on a schedule."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv

# By agent, the steps of a world's episode at which it joins and leaves.
SHIFTS = {"early": (0, 2), "whole": (0, 4), "late": (1, 4)}


class Shifts(ParallelEnv):
    """Agent ``i`` observes ``100 * (i + 1) + 10 * episode + t``, and gets the reward ``i + 1``.

    Leaving at the world's last step is a truncation. With ``masks``, only the action ``t % 3`` is
    allowed, and none once an agent has left.
    """

    metadata: ClassVar = {"name": "shifts"}
    state_space = gym.spaces.Box(0, 99, (2,), np.float32)

    def __init__(self, shifts=SHIFTS, masks=None):
        self.shifts, self.masks, self.possible_agents = shifts, masks, list(shifts)
        self.length, self.episode = max(end for _, end in shifts.values()), -1

    def observation_space(self, agent):
        space = gym.spaces.Box(100, 999, (1,), np.float32)
        if self.masks == "observation":
            return gym.spaces.Dict(observation=space, action_mask=gym.spaces.MultiBinary(3))
        return space

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def state(self):
        return np.array([self.episode, self.t], np.float32)

    def observe(self, agents):
        observations, infos = {}, {}
        for agent in agents:
            index, left = self.possible_agents.index(agent), agent not in self.agents
            value = np.array([100 * (index + 1) + 10 * (self.episode % 10) + self.t], np.float32)
            mask = {"action_mask": ((np.arange(3) == self.t % 3) & (not left)).astype(np.int8)}
            in_observation = self.masks == "observation"
            observations[agent] = {"observation": value, **mask} if in_observation else value
            infos[agent] = {"t": self.t} | (mask if self.masks == "info" else {})
        return observations, infos

    def present(self):
        return [agent for agent, (start, end) in self.shifts.items() if start <= self.t < end]

    def reset(self, seed=None, options=None):
        self.t, self.episode = 0, self.episode + 1 if seed is None else 0
        self.agents = self.present()
        return self.observe(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert not self.masks or set(actions.values()) == {self.t % 3}
        self.t += 1
        self.agents = self.present()
        seen = [agent for agent in self.possible_agents if agent in {*actions, *self.agents}]
        observations, infos = self.observe(seen)
        is_over = self.t == self.length
        rewards = {agent: self.possible_agents.index(agent) + 1.0 for agent in seen}
        terminations = {agent: agent not in self.agents and not is_over for agent in seen}
        return observations, rewards, terminations, dict.fromkeys(seen, is_over), infos
