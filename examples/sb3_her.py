"""Train Stable-Baselines3's SAC with hindsight in a maze, behind a chain that normalises goals.

It needs the extra sb3, and gymnasium-robotics.
"""

import argparse

import gymnasium as gym
import gymnasium_robotics
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from pipeline.bridges import to_sb3
from pipeline.envs import TransformedEnv
from pipeline.transforms import VecNorm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--plain", action="store_true", help="train without this library")
options = parser.parse_args()

gym.register_envs(gymnasium_robotics)
env = TransformedEnv(gym.make("PointMaze_UMaze-v3"), VecNorm(clip=10))
vec_env = make_vec_env("PointMaze_UMaze-v3") if options.plain else to_sb3(env)
model = SAC(
    "MultiInputPolicy",
    vec_env,
    learning_rate=1e-3,
    learning_starts=1000,
    gamma=0.95,
    replay_buffer_class=HerReplayBuffer,
    policy_kwargs={"net_arch": [64, 64]},
    seed=options.seed,
).learn(options.steps)

env.transform.freeze()
vec_env.seed(10_000)
print(f"Return: {evaluate_policy(model, vec_env, 100)[0]:.1f}")
