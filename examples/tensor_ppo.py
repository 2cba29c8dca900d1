"""PPO on 4,096 pendulums in plain torch, through a chain that is edited on the way."""

import argparse
import sys

import torch
from gymnasium.vector import AutoresetMode
from pendulums import EPISODE, Pendulums

from pipeline.data import split
from pipeline.envs import TensorEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.objectives import GAE, ClipPPOLoss, explained_variance
from pipeline.transforms import ActionClip, CatFrames, Compose, RewardNorm, RewardSum, VecNorm

ENVS, STEPS, MINIBATCH, GAMMA = 4096, 25, 1024, 0.97
MAX_EPISODES, SWAP_AFTER, GOAL = 15, 1, -250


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
