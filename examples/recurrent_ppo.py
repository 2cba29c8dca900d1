"""PPO with memory, in a loop of its own, on a CartPole that shows no velocities."""

import argparse
import sys
from collections import deque

import gymnasium as gym
import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn

from pipeline.envs import SerialEnv, TransformedEnv
from pipeline.models import GRUModule, carry_memory
from pipeline.objectives import GAE, ClipPPOLoss
from pipeline.train import export_policy
from pipeline.transforms import Compose, RewardNorm, RewardSum, UnaryTransform, VecNorm

ENVS, STEPS, EPOCHS, ROWS_PER_MINIBATCH, WIDTH, GAMMA = 32, 32, 8, 16, 32, 0.98
MAX_UPDATES, GOAL = 200, 200

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", help="Export the policy, with its chain, to this .pt2 or .onnx file.")
options = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(options.seed)

chain = Compose(
    UnaryTransform(["observation"], fn=lambda x: x[..., ::2]),  # Position and angle.
    VecNorm(["observation"]),
    RewardSum(),
    RewardNorm(GAMMA, clip=10),
)
env = TransformedEnv(SerialEnv(ENVS, lambda: gym.make("CartPole-v1")), chain)
env.set_seed(options.seed)


def network(name, outputs, out_key):
    memory = GRUModule(2, WIDTH, out_key=f"{name}_features", state_key=f"{name}_state")
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))
    return memory, TensorDictModule(layers, [memory.out_key], [out_key])


sampler = ProbabilisticTensorDictModule(
    ["logits"], ["action"], distribution_class=torch.distributions.Categorical, return_log_prob=True
)
actor = ProbabilisticTensorDictSequential(*network("actor", env.action_spec.n, "logits"), sampler)
critic = TensorDictSequential(*network("critic", 1, "state_value"))
carry_memory(env, actor, critic)  # The env now holds both states, and clears them on a reset.
both = TensorDictSequential(actor, critic)  # The critic's memory has to move on as well.

gae = GAE(gamma=GAMMA, lmbda=0.9, value_network=critic)
ppo = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_coeff=0.001)
optimiser = torch.optim.Adam(ppo.parameters(), lr=5e-3, fused=True)

returns = deque(maxlen=20)
with env:
    for update in range(1, MAX_UPDATES + 1):
        data = gae(env.rollout(STEPS, both, break_when_any_done=False, auto_reset=False))
        returns.extend(data["next", "episode_reward"][data["next", "done"]].tolist())
        for _ in range(EPOCHS):
            # Whole rows keep the dimension "time", along which the gradients flow.
            for rows in torch.randperm(ENVS).split(ROWS_PER_MINIBATCH):
                out = ppo(data[rows])
                optimiser.zero_grad()
                (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(ppo.parameters(), 0.5)
                optimiser.step()

        mean_return = sum(returns) / len(returns)
        print(f"steps {update * ENVS * STEPS:>7,}  return {mean_return:5.1f}", flush=True)
        if mean_return >= GOAL:
            break
    else:
        sys.exit(f"The mean return did not reach {GOAL}.")
    print(f"Reached a mean return of {mean_return:.1f}. Without memory it stays near 45.")
    if options.out:
        print("Exported, with the inputs", *export_policy(env, options.out, policy=actor)["inputs"])
