"""PPO on CartPole, written out, with explained variance and a swap of a transform on the way."""

import argparse
import sys
from collections import deque

import gymnasium as gym
import torch
from rich.progress import Progress
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn

from pipeline.data import split
from pipeline.envs import SerialEnv, TransformedEnv
from pipeline.objectives import GAE, ClipPPOLoss
from pipeline.transforms import CatFrames, Compose, Exclude, Rename, RewardNorm, RewardSum, VecNorm

ENVS, STEPS, EPOCHS, MINIBATCH, GAMMA = 16, 128, 8, 256, 0.98
MAX_UPDATES, SWAP_AT, GOAL = 120, 8, 475

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
seed = parser.parse_args().seed
torch.set_num_threads(1)
torch.manual_seed(seed)

key = ("some", "obs")
chain = Compose(
    Rename(in_keys=["observation"], out_keys=[key]),
    VecNorm(in_keys=[key]),
    CatFrames(N=4, dim=-1, in_keys=[key], out_keys=["stacked"]),
    Exclude(key),
    RewardSum(),
    RewardNorm(GAMMA, clip=10),
)
env = TransformedEnv(SerialEnv(ENVS, lambda: gym.make("CartPole-v1")), chain)
env.set_seed(seed)


def network(outputs, out_key):
    inputs = env.observation_spec["stacked"].shape[-1]
    layers = [
        nn.Linear(inputs, 64),
        nn.Tanh(),
        nn.Linear(64, 64),
        nn.Tanh(),
        nn.Linear(64, outputs),
    ]
    return TensorDictModule(nn.Sequential(*layers), ["stacked"], [out_key])


sampler = ProbabilisticTensorDictModule(
    ["logits"], ["action"], distribution_class=torch.distributions.Categorical, return_log_prob=True
)
actor = ProbabilisticTensorDictSequential(network(env.action_spec.n, "logits"), sampler)
critic = network(1, "state_value")
gae = GAE(gamma=GAMMA, lmbda=0.9, value_network=critic)
ppo = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_coeff=0.001)
optimiser = torch.optim.Adam(ppo.parameters(), lr=1e-3, fused=True)

returns = deque(maxlen=20)
with env, Progress() as progress:
    task = progress.add_task(f"Mean return, up to {GOAL}", total=GOAL)
    for update in range(1, MAX_UPDATES + 1):
        if update == SWAP_AT:
            chain[2] = CatFrames(
                N=4, dim=-1, in_keys=[key], out_keys=["stacked"], padding="constant"
            )
            progress.console.print("Swapped CatFrames for one that pads with zeros.")

        data = gae(env.rollout(STEPS, actor, break_when_any_done=False, auto_reset=False))
        returns.extend(data["next", "episode_reward"][data["next", "done"]].tolist())
        samples = data.exclude("next").reshape(-1)
        for _ in range(EPOCHS):
            for minibatch in split(samples[torch.randperm(len(samples))], MINIBATCH):
                out = ppo(minibatch)
                optimiser.zero_grad()
                (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(ppo.parameters(), 0.5)
                optimiser.step()

        mean_return = sum(returns) / len(returns)
        progress.update(task, completed=mean_return)
        progress.console.print(
            f"steps {update * ENVS * STEPS:>7,}  return {mean_return:5.1f}  "
            f"explained variance {out['explained_variance']:5.2f}"
        )
        if mean_return >= GOAL:
            break
    else:
        sys.exit(f"The mean return did not reach {GOAL}.")
print(f"Reached a mean return of {mean_return:.1f} over the last {len(returns)} episodes.")
