"""A batched simulator in plain torch, for the examples that train on tensors."""

import math

import gymnasium as gym
import torch

EPISODE = 200


class Pendulums:
    """The physics of Gymnasium's Pendulum-v1, for a whole batch and with no branch on values."""

    single_observation_space = gym.spaces.Box(-8, 8, (3,))
    single_action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.angle, self.speed, self.time = (torch.zeros(num_envs, device=device) for _ in range(3))

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], -1)

    def reset(self, *, seed=None, options=None):
        rows = options["reset_mask"] if options else torch.ones_like(self.time, dtype=torch.bool)
        angle, speed = torch.rand(2, self.num_envs, device=self.device) * 2 - 1
        self.angle = torch.where(rows, angle * math.pi, self.angle)
        self.speed = torch.where(rows, speed, self.speed)
        self.time = torch.where(rows, 0, self.time)
        return self.observe(), {}

    def step(self, action):
        torque = action.squeeze(-1)
        from_top = (self.angle + math.pi) % math.tau - math.pi
        cost = from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        self.speed = (self.speed + (15 * self.angle.sin() + 3 * torque) * 0.05).clamp(-8, 8)
        self.angle = self.angle + self.speed * 0.05
        self.time = self.time + 1
        truncated = self.time >= EPISODE
        return self.observe(), -cost, torch.zeros_like(truncated), truncated, {}
