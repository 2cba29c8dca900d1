"""Train rsl_rl's PPO on 4,096 pendulums in plain torch, behind a chain.

It needs the extra rsl-rl.
"""

import argparse

import torch
from pendulums import EPISODE, Pendulums
from rsl_rl.runners import OnPolicyRunner

from pipeline.bridges import to_rsl_rl
from pipeline.envs import TensorEnv, TransformedEnv
from pipeline.transforms import CatFrames, Compose, VecNorm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--iterations", type=int, default=120)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--plain", action="store_true", help="let rsl_rl normalise, without a chain")
options = parser.parse_args()
torch.manual_seed(options.seed)

chain = Compose() if options.plain else Compose(VecNorm(), CatFrames(N=2, dim=-1))
env = TransformedEnv(TensorEnv(Pendulums(4096, options.device), autoreset_mode="disabled"), chain)
vec_env = to_rsl_rl(env)

model = {"class_name": "MLPModel", "hidden_dims": [64, 64], "obs_normalization": options.plain}
config = {
    "num_steps_per_env": 25,
    "obs_groups": {"actor": ["observation"], "critic": ["observation"]},
    "algorithm": {"class_name": "PPO", "gamma": 0.95, "num_mini_batches": 16},
    "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": model,
}
runner = OnPolicyRunner(vec_env, config, device=options.device)
runner.learn(options.iterations)

chain.freeze()
rewards = env.rollout(EPISODE, vec_env.policy_of(runner))["next", "reward"]
print(f"Return: {rewards.sum(1).mean():.1f}")
