"""Record a trained Hopper into Minari, clone it through a chain, and run the clone from ONNX.

It needs the extras mujoco, minari and onnx. Without --teacher, it first trains one.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
from minari.data_collector import EpisodeBuffer

from pipeline.train import TrainConfig, Trainer, export_policy, load_policy
from pipeline.transforms import ActionChunk, CatFrames, Compose, RangeNorm

ENV_ID, DATASET = "Hopper-v5", "hopper/recorded-v0"
DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}


class OnnxPolicy:
    """It needs nothing of this library."""

    def __init__(self, file):
        self.session = onnxruntime.InferenceSession(file)
        self.names = [each.name for each in self.session.get_outputs()]
        states = [each for each in self.session.get_inputs() if each.name.startswith("state.")]
        self.state = {each.name: np.zeros(each.shape, DTYPES[each.type]) for each in states}

    def reset(self):
        self.is_first = True

    def act(self, observation):
        inputs = {"observation": observation, "is_first": np.array(self.is_first), **self.state}
        outputs = dict(zip(self.names, self.session.run(None, inputs)))
        self.state = {name: outputs[f"next_{name}"] for name in self.state}
        self.is_first = False
        return outputs["action"]


def play(env, policy, seed):
    """One episode of a plain Gymnasium loop."""
    observations, steps, done = [env.reset(seed=seed)[0]], [], False
    policy.reset()
    while not done:
        action = policy.act(observations[-1])
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
        done = terminated or truncated
    names = ("actions", "rewards", "terminations", "truncations")
    columns = dict(zip(names, map(np.array, zip(*steps))))
    return EpisodeBuffer(observations=np.array(observations), **columns)


def mean_return(env, policy, episodes):
    seeds = range(10_000, 10_000 + episodes)  # None of them was recorded.
    return statistics.fmean(play(env, policy, seed).rewards.sum() for seed in seeds)


def main(options, folder):
    if options.teacher is None:
        config = TrainConfig(ENV_ID, options.teacher_steps, options.seed, folder / "teacher")
        with Trainer(config) as trainer:
            trainer.train(progress=True)
    env, teacher = gym.make(ENV_ID), load_policy(options.teacher or folder / "teacher")
    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    episodes = [play(env, teacher, seed) for seed in range(options.episodes)]
    warnings.filterwarnings("ignore", module="minari")  # It asks for an author and the like.
    minari.create_dataset_from_buffers(DATASET, episodes, env)
    best = mean_return(env, teacher, options.episodes)
    print(f"Return of the teacher: {best:.0f}")

    chunks = {"single actions": [], "chunks of four": [ActionChunk(4)]}
    for name, more in chunks.items():
        norm = RangeNorm(["observation"], in_keys_inv=["action"])
        chain = Compose(norm, CatFrames(N=2, dim=-1), *more)
        config = TrainConfig(ENV_ID, 0, options.seed, folder / name, hidden_sizes=(256, 256))
        with Trainer(config, transform=chain, start_from=DATASET) as trainer:
            loss = trainer.train()["clone_loss_held_out"]
        export_policy(folder / name, folder / f"{name}.onnx")
        earned = mean_return(env, OnnxPolicy(folder / f"{name}.onnx"), options.episodes)
        print(f"Return with {name}: {earned:.0f}, or {earned / best:.1%}; held-out loss {loss:.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", type=Path, help="the folder of a run on Hopper-v5")
    parser.add_argument("--teacher-steps", type=int, default=1_000_000)
    parser.add_argument("--episodes", type=int, default=100, help="to record, and to evaluate")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
