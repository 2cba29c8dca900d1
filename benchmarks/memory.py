"""Memory over a long run, at the peak of a rollout, and in a buffer of Atari steps."""

import gc
import tracemalloc

import psutil

from benchmarks.steppers import KEY, cartpole, main_chain, random_choices, tensordict_stepper
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv, atari
from pipeline.transforms import CatFrames

ROLLOUT = 1000


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def memory_of_a_long_run():
    env = TransformedEnv(GymEnv("CartPole-v1"), main_chain())
    step = tensordict_stepper(env, random_choices())
    print("\nResident memory over a million steps and ten thousand edits")
    for edit in range(1, 10_001):
        env.transform[2] = CatFrames(N=2 + edit % 3, dim=-1, in_keys=[KEY], out_keys=["stacked"])
        for _ in range(100):
            step()
        if edit in (100, 1000, 5000, 10_000):
            print(f"  after {edit * 100:>9,} steps {resident_megabytes():9.1f} MB", flush=True)


def memory_of_rollouts():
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


def memory_of_a_buffer(steps=100_000):
    with atari("ALE/Breakout-v5", keep_raw=True) as env:
        env.set_seed(0)
        # Random play ends a game of Breakout often, and each end costs one more frame.
        raw = env.rollout(ROLLOUT, break_when_any_done=False)["raw"]

        def fill(count):
            buffer = ReplayBuffer(count, env.transform)
            for _ in range(count // ROLLOUT):
                buffer.extend(raw)
            assert buffer.sample(32)["observation"].shape == (32, 4, 84, 84)
            return buffer

        warm = fill(ROLLOUT)  # Loads the kernels, whose memory is not the buffer's.
        gc.collect()
        process = psutil.Process()
        before = process.memory_info().rss
        tracemalloc.start()
        buffer = fill(steps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        resident = process.memory_info().rss - before
    frames = steps * warm[0]["observation"][0].nbytes
    print(f"\n{steps:,} Atari steps, against {frames / 1e6:,.0f} MB of frames (target: 1.15x)")
    for name, size in ("arrays", buffer.nbytes), ("resident", resident), ("peak allocated", peak):
        print(f"  {name:<22}{size / 1e6:12,.1f} MB   {size / frames:6.3f}x", flush=True)


REPORTS = [memory_of_a_long_run, memory_of_rollouts, memory_of_a_buffer]
