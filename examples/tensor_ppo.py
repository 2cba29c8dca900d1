"""PPO on 4,096 pendulums in plain torch, through a chain that is edited on the way."""

import argparse
import math
import sys

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode

from pipeline.data import split
from pipeline.envs import TensorEnv, TransformedEnv
from pipeline.objectives import GAE, ClipPPOLoss, explained_variance
from pipeline.train import make_actor_critic
from pipeline.transforms import ActionClip, CatFrames, Compose, RewardNorm, RewardSum, VecNorm

ENVS, STEPS, MINIBATCH, GAMMA = 4096, 25, 1024, 0.97
EPISODE, MAX_EPISODES, SWAP_AFTER, GOAL = 200, 15, 1, -250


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


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()
torch.manual_seed(arguments.seed)

simulator = TensorEnv(Pendulums(ENVS, arguments.device), autoreset_mode=AutoresetMode.DISABLED)
chain = Compose(
    ActionClip(), VecNorm(), CatFrames(N=2, dim=-1), RewardSum(), RewardNorm(GAMMA, clip=10)
)
env = TransformedEnv(simulator, chain).compile(simulator=True)

actor, critic = make_actor_critic(env, initial_std=2.0)
gae = GAE(gamma=GAMMA, lmbda=0.95, value_network=critic)
ppo = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_bonus=False)
optimiser = torch.optim.Adam(ppo.parameters(), lr=1e-3, fused=True)


def update():
    """Collect a rollout, learn from it, and return it."""
    data = gae(env.rollout(STEPS, actor, break_when_any_done=False, auto_reset=False))
    samples = data.exclude("next").reshape(-1)
    for minibatch in split(samples[torch.randperm(len(samples), device=env.device)], MINIBATCH):
        out = ppo(minibatch)
        optimiser.zero_grad()
        (out["loss_objective"] + out["loss_critic"]).backward()
        torch.nn.utils.clip_grad_norm_(ppo.parameters(), 0.5)
        optimiser.step()
    return data


print(f"Training on {env.device}. On a GPU, the first step compiles the chain.", flush=True)
for episode in range(1, MAX_EPISODES + 1):
    data = torch.cat([update() for _ in range(EPISODE // STEPS)], 1)
    explained = explained_variance(data["state_value"], data["value_target"])
    mean_return = data["next", "episode_reward"][:, -1].mean().item()
    print(
        f"steps {episode * EPISODE * ENVS:>9,}  return {mean_return:7.1f}  "
        f"explained variance {explained:6.3f}",
        flush=True,
    )
    if episode == SWAP_AFTER:
        chain[2] = CatFrames(N=2, dim=-1, padding="constant")
        print("Swapped CatFrames for one that pads with zeros.", flush=True)
    elif mean_return >= GOAL:
        break
else:
    sys.exit(f"The mean return did not reach {GOAL}.")
print(f"Reached a mean return of {mean_return:.1f} over {ENVS:,} episodes.")
