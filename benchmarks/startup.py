"""What importing the library and taking a first step add to the start of a process."""

import statistics
import subprocess
import sys

SCRIPT = """
from time import perf_counter as now
start = now()
import gymnasium, tensordict, torch
theirs = now()
import pipeline.envs, pipeline.transforms
ours = now()
from benchmarks.steppers import main_chain
env = pipeline.envs.TransformedEnv(pipeline.envs.GymEnv("CartPole-v1"), main_chain())
env.rand_step(env.reset())
print(theirs - start, ours - theirs, now() - ours)
"""
PARTS = {
    "torch, tensordict and gymnasium": None,
    "then pipeline.envs and transforms": 0.2,
    "then building and a first step": 1.0,
}


def startup():
    # The first process fills the caches of bytecode and kernels.
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=300) for _ in range(8)]
    print("\nStarting a process")
    for (name, most), texts in zip(PARTS.items(), zip(*map(bytes.split, runs[1:]))):
        seconds = statistics.median(map(float, texts))
        verdict = most and f"   target {most} s: {'met' if seconds <= most else 'MISSED'}"
        print(f"  {name:<36}{seconds:6.2f} s{verdict or ''}", flush=True)
