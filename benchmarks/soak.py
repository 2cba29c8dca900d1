"""A million steps with ten thousand random edits, some invalid, on a serial and a parallel env.

Run it with `python -m benchmarks.soak`. It fails if data ever leaves its specs, if a refused edit
changes anything, or if memory grows.
"""

import argparse
import gc
import random
import sys

import gymnasium as gym
import psutil
import torch

from pipeline import transforms as T
from pipeline.envs import ParallelEnv, SerialEnv, TransformedEnv
from pipeline.envs.checks import check_root, check_transition
from pipeline.keys import flatten

KEYS = ["observation", "a", ("b", "c")]
LONGEST_CHAIN, WIDEST_ENTRY, GROWTH_LIMIT_MB = 6, 512, 5

MAKERS = [
    lambda key, other: T.VecNorm([key], [other]),
    lambda key, other: T.CatFrames(2, -1, [key], [other]),
    lambda key, other: T.TimeMaxPool([key], T=3),
    lambda key, other: T.Rename([key], [other]),
    lambda key, other: T.Rename([key], [other], create_copy=True),
    lambda key, other: T.Exclude(key),
    lambda key, other: T.CatTensors([key, other], key),
    lambda key, other: T.ClipTransform([key], low=-1, high=1),
    lambda key, other: T.UnaryTransform([key], [other], fn=torch.tanh),
    lambda key, other: T.Compose(T.ObservationNorm(1, 2, [key]), T.SignTransform([other])),
    lambda key, other: T.StepCounter(30),
    lambda key, other: T.RewardNorm(clip=10),
    lambda key, other: T.RewardSum(),
    lambda key, other: T.InitTracker(),
    lambda key, other: T.LastAction(),
    lambda key, other: T.ActionScaling(),
    lambda key, other: T.ActionClip(),
    lambda key, other: T.ActionDiscretizer(3),
    lambda key, other: T.Exclude("done"),
    lambda key, other: lambda data: data.set(other, data[key] / 2),
]


def edit(chain, seed):
    """Make the same random edit for the same seed. Nothing ensures that it is valid."""
    rng = random.Random(seed)
    new = rng.choice(MAKERS)(rng.choice(KEYS), rng.choice(KEYS))
    here, there = (rng.randint(0, len(chain)) for _ in range(2))
    kind = rng.randrange(8) if len(chain) < LONGEST_CHAIN else 0
    if kind < 2:
        chain.pop(here)
    elif kind == 2:
        chain[here] = new
    elif kind == 3:
        chain[here], chain[there] = chain[there], chain[here]
    elif kind == 4:
        chain.reset_stats()
    else:
        chain.insert(here, new)


def megabytes(env):
    gc.collect()
    pids = [None, *getattr(env.base_env, "worker_pids", ())]
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6


def try_edit(env, seed):
    """Edit the outer chain or the inner ones. Return whether the edit was accepted."""
    before, members = flatten(env.observe()), list(env.transform)
    try:
        if seed % 2:
            edit(env.transform, seed)
            env.observe()
        else:
            env.edit_transforms(lambda chain: edit(chain, seed))
    except (IndexError, KeyError, TypeError, ValueError):
        if list(env.transform) != members:
            env.transform[:] = members
        after = flatten(env.observe())
        assert {k: v.shape for k, v in after.items()} == {k: v.shape for k, v in before.items()}
        if not seed % 2:
            torch.testing.assert_close(after, before, rtol=0, atol=0)
        return False
    # An inner edit may be fine for the inner chains and still not suit the outer one.
    while True:
        try:
            env.observe()
            return True
        except (KeyError, TypeError, ValueError):
            env.transform.pop()


def soak(name, batch, steps, edits):
    accepted, marks = 0, []
    with TransformedEnv(batch) as env:
        env.reset(seed=0)
        for seed in range(edits):
            accepted += try_edit(env, seed)
            widths = [spec.shape.numel() for spec in env.observation_spec.values(True, True)]
            if seed % 50 == 0 or max(widths, default=0) > WIDEST_ENTRY:
                env.transform.clear()
                env.edit_transforms(lambda chain: chain.clear())
            check_root(env, env.observe())
            length = steps // edits // batch.batch_size.numel()
            check_transition(env, env.rollout(length, break_when_any_done=False, auto_reset=False))
            if (seed + 1) % (edits // 5) == 0:
                marks.append(megabytes(env))
    shown = ", ".join(f"{mark:.1f}" for mark in marks)
    print(f"{name}: {accepted} of {edits} edits accepted; MB after each fifth: {shown}", flush=True)
    return marks[-1] - marks[1] < GROWTH_LIMIT_MB


def make():
    return TransformedEnv(gym.make("Pendulum-v1", max_episode_steps=70))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="summed over a batch of four")
    parser.add_argument("--edits", type=int, default=10_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    flat = [
        soak(kind.__name__, kind(4, make), options.steps, options.edits)
        for kind in (SerialEnv, ParallelEnv)
    ]
    sys.exit(0 if all(flat) else f"Memory grew by more than {GROWTH_LIMIT_MB} MB.")
