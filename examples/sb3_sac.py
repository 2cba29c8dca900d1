"""Train Stable-Baselines3's SAC on Pendulum behind a chain, and write both as one ONNX file.

It needs the extras sb3 and onnx.
"""

import argparse

import gymnasium as gym
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from pipeline.bridges import from_sb3, to_sb3
from pipeline.envs import TransformedEnv
from pipeline.train import export_policy
from pipeline.transforms import CatFrames, Compose, VecNorm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--out", default="sac.onnx")
parser.add_argument("--plain", action="store_true", help="train without this library")
options = parser.parse_args()

env = TransformedEnv(gym.make("Pendulum-v1"), Compose(VecNorm(), CatFrames(N=2, dim=-1)))
vec_env = make_vec_env("Pendulum-v1") if options.plain else to_sb3(env)
model = SAC("MlpPolicy", vec_env, learning_rate=1e-3, seed=options.seed).learn(options.steps)

env.transform.freeze()
vec_env.seed(10_000)
print(f"Return: {evaluate_policy(model, vec_env, 100)[0]:.1f}")

chain, policy = from_sb3(model, vec_env)
export_policy(TransformedEnv(gym.make("Pendulum-v1"), chain), options.out, policy=policy)
print(f"Wrote {options.out}.")
