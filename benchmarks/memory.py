"""Memory over a long run, and the peak of a rollout against the size of its result."""

import gc
import tracemalloc

import psutil

from benchmarks.steppers import KEY, cartpole, main_chain, random_choices, tensordict_stepper
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.transforms import CatFrames


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def long_run():
    env = TransformedEnv(GymEnv("CartPole-v1"), main_chain())
    step = tensordict_stepper(env, random_choices())
    print("\nResident memory over a million steps and ten thousand edits")
    for edit in range(1, 10_001):
        env.transform[2] = CatFrames(N=2 + edit % 3, dim=-1, in_keys=[KEY], out_keys=["stacked"])
        for _ in range(100):
            step()
        if edit in (100, 1000, 5000, 10_000):
            print(f"  after {edit * 100:>9,} steps {resident_megabytes():9.1f} MB", flush=True)


def rollout_peaks():
    envs = {
        "one CartPole, 20,000 steps": (TransformedEnv(GymEnv("CartPole-v1"), main_chain()), 20_000),
        "64 CartPoles, 1,000 steps": (TransformedEnv(SerialEnv(64, cartpole), main_chain()), 1000),
        "Pong frames, 500 steps": (GymEnv("ALE/Pong-v5"), 500),
    }
    print("\nPeak allocation of a rollout over the size of its result (target: below 1.5)")
    for name, (env, steps) in envs.items():
        env.rollout(50, break_when_any_done=False)
        tracemalloc.start()  # Rollouts are stored in NumPy arrays, which it traces.
        data = env.rollout(steps, break_when_any_done=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {name:<28}{peak / data.bytes():6.2f}", flush=True)


def main():
    long_run()
    rollout_peaks()
