"""Training a pendulum under delay, smoothing and growing noise, and deploying it as an ONNX file.

The delay and the noise imitate the real device, so they run only in training. The smoothing is a
part of the controller, so it is deployed.
"""

import argparse
import json
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime

from pipeline import transforms as T
from pipeline.train import TrainConfig, Trainer, export_policy, load_policy

GREATEST_NOISE = 0.05


def train(folder: Path, steps: int) -> None:
    noise = T.AddNoise(0.0)
    chain = T.Compose(
        T.TrainingOnly(T.Compose(T.Delay((0, 1), in_keys_inv=["action"]), noise)),
        T.ActionSmoothing(0.7),
        T.ActionClip(),
        T.VecNorm(clip=10),
        T.CatFrames(2, dim=-1),
        T.RewardNorm(clip=10),
    )

    def raise_the_noise(trainer: Trainer) -> None:
        noise.std = GREATEST_NOISE * min(2 * trainer.step / steps, 1)

    config = TrainConfig(
        "Pendulum-v1", steps=steps, out=folder, gamma=0.95, learning_rate=0.002, rollout_steps=64
    )
    with Trainer(config, transform=chain) as trainer:
        print(f"Return in training: {trainer.train(raise_the_noise)['mean_return']:.0f}")


def compare_deployments(folder: Path, episodes: int = 10) -> None:
    """Let the ONNX file drive Gymnasium's own env, and show `load_policy` the same observations."""
    export_policy(folder, folder / "policy.onnx")
    session, policy = onnxruntime.InferenceSession(folder / "policy.onnx"), load_policy(folder)
    manifest = json.loads(session.get_modelmeta().custom_metadata_map["policy.json"])
    inputs = {name: np.zeros(x["shape"], x["dtype"]) for name, x in manifest["inputs"].items()}
    env, total, difference = gym.make("Pendulum-v1"), 0.0, 0.0
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for t in range(env.spec.max_episode_steps):
            inputs |= {"observation": observation, "is_first": np.array(t == 0)}
            outputs = dict(zip(manifest["outputs"], session.run(None, inputs)))
            inputs |= {n: outputs[f"next_{n}"] for n in inputs if n.startswith("state.")}
            difference = max(difference, abs(outputs["action"] - policy.act(observation)).max())
            observation, reward, *_ = env.step(outputs["action"])
            total += reward
    print(f"Return of the ONNX file: {total / episodes:.0f}")
    print(f"Its actions differ from those of load_policy by at most {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80_000, help="env steps to train for")
    parser.add_argument("--out", type=Path, help="a new folder, to keep the run and the file in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.out or Path(temporary)
        train(folder, options.steps)
        compare_deployments(folder)


if __name__ == "__main__":
    main()
