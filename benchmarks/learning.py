"""The learning results: `python -m benchmarks.learning [NAME ...]`.

Each run is the `train` command, in a process of its own, so its wall time includes the start-up.
A run that has finished is not repeated, and one that was stopped goes on.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SEEDS = (3, 4, 5)  # The settings were chosen on seeds 0 to 2.
EPISODES = 100


class Work(NamedTuple):
    """``in_training`` takes the last episodes of training, as CleanRL does, and no new ones."""

    env_id: str
    goal: float
    options: str = ""
    module: str | None = None
    in_training: bool = False
    seeds: tuple[int, ...] = SEEDS

    @property
    def imports(self):
        return ["--import", self.module] if self.module else []


HIDDEN = "examples.hidden_velocity"
PENDULUM = """--steps 100000 --memory gru --activation relu --initial-std 1 --gamma 0.9 --squash
    --rollout-steps 32 --minibatch-size 128 --learning-rate 0.001 --entropy-coeff 0.01"""
DOOR_KEY = """--env-kwargs '{"observation_keys": ["image", "direction"]}'
    --learning-rate 0.0005 --entropy-coeff 0.01"""
TAXI = """--env-kwargs '{"info_keys": ["action_mask"]}' --steps 400000 --entropy-coeff 0.02"""
CARTPOLE = "--memory lstm --learning-rate 0.001 --gamma 0.98 --lmbda 0.8"
SPREAD = "--steps 200000 --gamma 0.95 --learning-rate 0.001 --entropy-coeff 0.01"
SUITES = {
    "cartpole": [Work("CartPole-v1", 475)],
    "memory": [
        Work("CartPoleNoVel-v1", 475, CARTPOLE, HIDDEN),
        Work("PendulumNoVel-v1", -250, PENDULUM, HIDDEN),
    ],
    "minigrid": [Work("MiniGrid-DoorKey-5x5-v0", 0.95, DOOR_KEY, "minigrid")],
    "taxi": [Work("Taxi-v4", 7, TAXI)],
    "spread": [Work("mpe/simple_spread-v4", -20, SPREAD, "mpe2")],
    "mujoco": [  # The goals are CleanRL's published means after a million steps.
        Work("Walker2d-v4", 2288, in_training=True),
        Work("Hopper-v4", 2383, in_training=True, seeds=tuple(range(3, 13))),  # It varies most.
        Work("HalfCheetah-v4", 1443, in_training=True),
    ],
}


def pipeline(*words):
    command = [sys.executable, "-m", "pipeline", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * 3600)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def train(work, seed, folder, steps):
    """Return the wall time, which is unknown for a run that took more than one sitting."""
    record = folder / "seconds.json"
    if not record.exists():
        start = time.perf_counter()
        if resumed := (folder / "checkpoint.safetensors").exists():
            pipeline("train", "--resume", folder, *work.imports)
        else:
            options = [*shlex.split(work.options), *(["--steps", steps] if steps else [])]
            pipeline("train", work.env_id, "--seed", seed, "--out", folder, *options, *work.imports)
        record.write_text(json.dumps(float("nan") if resumed else time.perf_counter() - start))
        print(f"Finished {folder}", file=sys.stderr, flush=True)
    return json.loads(record.read_text())


def score(work, folder):
    if work.in_training:
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return statistics.fmean([value for row in rows for value in row["returns"]][-EPISODES:])
    options = ["--episodes", EPISODES, "--seed", 1000, "--json", *work.imports]
    return json.loads(pipeline("eval", folder, *options).splitlines()[-1])["mean_return"]


def forbidden_taxi_actions(folder):
    """Count them for the deployed policy, in Gymnasium's own env."""
    import gymnasium as gym

    from pipeline.train import load_policy

    env, policy, forbidden, steps = gym.make("Taxi-v4"), load_policy(folder), 0, 0
    for seed in range(1000):
        (observation, info), done = env.reset(seed=seed), False
        policy.reset()
        while not done:
            action = policy.act(observation, info)
            forbidden, steps = forbidden + (not info["action_mask"][action]), steps + 1
            observation, _, terminated, truncated, info = env.step(action)
            done = terminated or truncated
    return f"{folder}: {forbidden} forbidden actions in {steps:,}"


def random_spread():
    import mpe2  # noqa: F401 - registers its envs
    import pettingzoo

    from pipeline.envs import PettingZooEnv
    from pipeline.train import evaluate

    env = PettingZooEnv(10, lambda: pettingzoo.make("parallel", "mpe/simple_spread-v4"))

    def policy(root):
        return root.set("action", env.action_spec.rand())

    returns = evaluate(env, policy, 1000, seed=1000)
    return f"Random actions: {statistics.fmean(returns):.1f} +/- {statistics.stdev(returns):.1f}"


def table_row(work, scores, seconds):
    mean = statistics.fmean(scores)
    returns = " / ".join(f"{each:,.4g}" for each in scores)
    times = " / ".join(f"{each:.1f}" for each in seconds)
    verdict = "met" if mean >= work.goal else "MISSED"
    return f"| {work.env_id} | {returns} | {mean:,.4g} | {times} | {work.goal:,}: {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(SUITES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--steps", type=int, help="shorten the runs, to try the script")
    options = parser.parse_args()
    for name in set(options.names) - set(SUITES):
        parser.error(f"{name} is not one of {list(SUITES)}")
    out = options.out / f"{options.steps}-steps" if options.steps else options.out
    for name in options.names or SUITES:
        works = SUITES[name]
        runs = [
            (work, seed, out / f"{Path(work.env_id).name}-{seed}")
            for work in works
            for seed in work.seeds
        ]
        with ThreadPoolExecutor(options.jobs) as pool:
            seconds = list(pool.map(lambda run: train(*run, options.steps), runs))
            scores = list(pool.map(lambda run: score(run[0], run[2]), runs))
        print("\n| Env | Return by seed | Mean | Seconds by seed | Goal |\n" + "| --- " * 5 + "|")
        for work in works:
            own = [index for index, run in enumerate(runs) if run[0] is work]
            print(table_row(work, [scores[i] for i in own], [seconds[i] for i in own]))
        if name == "taxi":
            print(*(forbidden_taxi_actions(run[2]) for run in runs), sep="\n")
        if name == "spread":
            print(random_spread())
        print("\n" + pipeline("plot", *(run[2] for run in runs), "--out", out / f"{name}.png"))


if __name__ == "__main__":
    main()
