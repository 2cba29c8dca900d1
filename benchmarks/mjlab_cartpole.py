"""mjlab's Cartpole on the CPU, learned by the trainer, and by rsl_rl at mjlab's settings for it.

It needs mjlab's environment, which `make test-simulators` builds:

    .venv-mjlab/bin/python -m benchmarks.mjlab_cartpole
"""

import argparse
import contextlib
import dataclasses
import io
import statistics
import time

import mjlab.tasks  # noqa: F401 - registers the tasks
import torch
from matplotlib.figure import Figure
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

from pipeline.train import TrainConfig, Trainer

TASK, ENVS, UPDATES = "Mjlab-Cartpole-Balance", 64, 125


class Recording(ManagerBasedRlEnv):
    """Notes the mean reward of each step, so that both learners are measured in one way."""

    def __init__(self, n, seed, auto_reset):
        config = load_env_cfg(TASK)
        config.scene.num_envs, config.seed, config.auto_reset = n, seed, auto_reset
        super().__init__(config, device="cpu")
        self.rewards = []

    def step(self, action):
        result = super().step(action)
        self.rewards.append(float(result[1].mean()))
        return result


def learn_with_both(seed):
    """Return for each learner its env and the seconds that it took."""
    options, theirs = load_rl_cfg(TASK), Recording(ENVS, seed, auto_reset=True)
    torch.manual_seed(seed)
    peer = MjlabOnPolicyRunner(RslRlVecEnvWrapper(theirs), dataclasses.asdict(options))
    length = options.num_steps_per_env
    config = TrainConfig(
        TASK,
        steps=UPDATES * ENVS * length,
        seed=seed,
        envs=ENVS,
        rollout_steps=length,
        hidden_sizes=options.actor.hidden_dims,
        learning_rate=1e-3,
        entropy_coeff=0,
    )
    ours = Recording(ENVS, seed, auto_reset=False)
    start = time.perf_counter()
    peer.learn(UPDATES)
    middle = time.perf_counter()
    with Trainer(config, env=lambda n: ours) as trainer:
        trainer.train()
    return {"pipeline": (ours, time.perf_counter() - middle), "rsl_rl": (theirs, middle - start)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--out", default="mjlab.png")
    options = parser.parse_args()
    torch.set_num_threads(1)
    curves = {"pipeline": [], "rsl_rl": []}
    for seed in options.seeds:
        with contextlib.redirect_stdout(io.StringIO()):
            results = learn_with_both(seed)
        for name, (env, seconds) in results.items():
            # Only the time limit ends an episode, so all envs end theirs together.
            returns = [
                float(x.sum()) for x in torch.tensor(env.rewards).split(env.max_episode_length)
            ]
            curves[name].append(returns)
            print(
                f"{name}, seed {seed}: {seconds:.0f} s, returns",
                *(f"{x:.1f}" for x in returns),
                flush=True,
            )

    figure = Figure(figsize=(5, 4), dpi=100, layout="constrained")
    axes = figure.subplots()
    for name, runs in curves.items():
        print(f"{name}: mean last return {statistics.fmean(run[-1] for run in runs):.1f}")
        returns = torch.tensor(runs)
        steps = torch.arange(1, returns.shape[1] + 1) * ENVS * env.max_episode_length
        axes.plot(steps, returns.mean(0), marker="o", label=name)
        axes.fill_between(steps, returns.amin(0), returns.amax(0), alpha=0.2)
    axes.set(xlabel="Env steps", title=f"Return on {TASK}")
    axes.legend()
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
