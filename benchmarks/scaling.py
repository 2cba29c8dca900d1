"""Steps per second against the number of envs: `python -m benchmarks.scaling [FILE.png]`."""

import sys
import warnings

import gymnasium as gym
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.steppers import (
    cartpole,
    gymnasium_cartpole,
    main_chain,
    random_choices,
    sb3_chain,
    tensordict_stepper,
    torchrl_cartpoles,
    vector_stepper,
)
from benchmarks.timing import Race, medians
from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv

COUNTS = [4**power for power in range(7)]


def steps_per_second(count):
    actions = random_choices((count,))

    def ours(batch):
        return tensordict_stepper(TransformedEnv(batch, main_chain()), actions)

    def theirs(env):
        return vector_stepper(env, actions)

    contenders = {
        "pipeline, native vector env": ours(GymWrapper(gym.make_vec("CartPole-v1", count))),
        "pipeline, SerialEnv": ours(SerialEnv(count, cartpole)),
        "SB3": theirs(sb3_chain(DummyVecEnv([cartpole] * count))),
        "Gymnasium": theirs(gym.vector.SyncVectorEnv([gymnasium_cartpole] * count)),
        "TorchRL": tensordict_stepper(torchrl_cartpoles(count), actions),
        "bare native vector env": theirs(gym.make_vec("CartPole-v1", count)),
    }
    for step in contenders.values():
        for _ in range(20):  # Until episodes end at their usual rate.
            step()
    race = Race("", contenders, units=count, turns=7, seconds_per_turn=0.1)
    return {name: 1 / seconds for name, seconds in medians(race).items()}


def main(file="scaling.png"):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rates = []
    for count in COUNTS:
        rates.append(steps_per_second(count))
        print(f"{count:>5} envs:", ", ".join(f"{n} {r:,.0f}" for n, r in rates[-1].items()))
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in rates[0]:
        axes.loglog(COUNTS, [rate[name] for rate in rates], ":" if "bare" in name else "o-")
    axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="CartPoles", ylabel="Env steps per second", title="The main chain, one thread")
    axes.grid(alpha=0.3)
    axes.legend(list(rates[0]))
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
