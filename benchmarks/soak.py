"""Long runs with random edits, some invalid: `python -m benchmarks.soak [NAME ...]`.

The serial and the parallel env each take a million steps and ten thousand edits. An edit costs far
more on a compiled env or with a refit, so those get fewer. It fails if data ever leaves its specs,
if a refused edit changes anything, or if memory grows.
"""

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import random
import sys
import warnings

import gymnasium as gym
import psutil
import torch

from benchmarks.tensors import Linear
from pipeline import transforms as T
from pipeline.envs import ParallelEnv, SerialEnv, TensorEnv, TransformedEnv
from pipeline.envs.inspection.checks import check_root, check_transition
from pipeline.keys import flatten
from pipeline.models import make_actor_critic
from pipeline.train import refit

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
    lambda key, other: T.AddNoise(0.1, [key], bias_std=0.1),
    lambda key, other: T.Delay((0, 2), [key]),
    lambda key, other: T.TrainingOnly(T.Delay(1, in_keys_inv=["action"])),
    lambda key, other: T.ActionSmoothing(0.5),
    lambda key, other: T.StickyAction(0.2),
    lambda key, other: T.TerminateTransform(lambda data: data[key][..., :1] > 0.99),
    lambda key, other: T.RandomTruncationTransform(5, 40, prob=0.5),
    lambda key, other: T.LineariseRewards({"reward": 0.5}),
    lambda key, other: T.ReplaceNonFinite(),
    lambda key, other: T.TargetReturn(10.0),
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


def megabytes():
    """Return the resident memory of this process and its workers."""
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(process.memory_info().rss for process in family) / 1e6


def has_inner_chains(env):
    return not isinstance(env.base_env, TensorEnv)


def try_edit(env, seed):
    """Edit the outer chain or the inner ones. Return whether the edit was accepted."""
    before, members = flatten(env.observe()), list(env.transform)
    is_outer = seed % 2 or not has_inner_chains(env)
    try:
        if is_outer:
            edit(env.transform, seed)
            env.observe()
        else:
            env.edit_transforms(lambda chain: edit(chain, seed))
    except (IndexError, KeyError, TypeError, ValueError):
        if list(env.transform) != members:
            env.transform[:] = members
        after = flatten(env.observe())
        assert {k: v.shape for k, v in after.items()} == {k: v.shape for k, v in before.items()}
        if not is_outer:
            torch.testing.assert_close(after, before, rtol=0, atol=0)
        return False
    # An inner edit may be fine for the inner chains and still not suit the outer one.
    while True:
        try:
            env.observe()
            return True
        except (KeyError, TypeError, ValueError):
            env.transform.pop()


def is_due_for_clearing(env, seed):
    widths = [spec.shape.numel() for spec in env.observation_spec.values(True, True)]
    return seed % 50 == 0 or max(widths, default=0) > WIDEST_ENTRY


def edited_steps(env, length):
    """Yield whether each edit was accepted, after taking some steps with its result."""
    with env:
        env.reset(seed=0)
        for seed in itertools.count():
            accepted = try_edit(env, seed)
            if is_due_for_clearing(env, seed):
                env.transform.clear()
                if has_inner_chains(env):
                    env.edit_transforms(lambda chain: chain.clear())
            check_root(env, env.observe())
            check_transition(env, env.rollout(length, break_when_any_done=False, auto_reset=False))
            yield accepted


def refitted_steps():
    """The same, with networks that follow each edit. They start afresh with the chain."""
    env = TransformedEnv(SerialEnv(4, pendulum), keep_raw=True)
    env.reset(seed=0)
    for seed in itertools.count():
        if is_due_for_clearing(env, seed):
            env.transform.clear()
            actor, critic = make_actor_critic(env, hidden_sizes=(8,))
        data = env.rollout(50, actor, break_when_any_done=False, auto_reset=False)
        assert data["action"].isfinite().all()
        members, weights = list(env.transform), copy.deepcopy(actor.state_dict())
        try:
            refit(env, functools.partial(edit, seed=seed), data, actor, critic)
        except (IndexError, KeyError, TypeError, ValueError):
            assert list(env.transform) == members
            torch.testing.assert_close(actor.state_dict(), weights, rtol=0, atol=0)
            yield False
        else:
            yield True


def pendulum():
    return TransformedEnv(gym.make("Pendulum-v1", max_episode_steps=70))


def compiled_env():
    return TransformedEnv(TensorEnv(Linear("cpu", rows=4))).compile(simulator=True, backend="eager")


SOAKS = {
    "serial": (10_000, lambda: edited_steps(TransformedEnv(SerialEnv(4, pendulum)), 25)),
    "parallel": (10_000, lambda: edited_steps(TransformedEnv(ParallelEnv(4, pendulum)), 25)),
    "refits": (1_000, refitted_steps),
    "compiled": (500, lambda: edited_steps(compiled_env(), 25)),
}


def soak(name, share):
    """Return whether memory stayed level from the second fifth on."""
    edits, start = SOAKS[name]
    fifth, accepted, marks = max(int(edits * share) // 5, 1), 0, []
    with contextlib.closing(start()) as results:
        for _ in range(5):
            accepted += sum(itertools.islice(results, fifth))
            marks.append(megabytes())
    print(f"{name}: {accepted} of {5 * fifth} edits accepted")
    print("  MB after each fifth:", ", ".join(f"{mark:.1f}" for mark in marks), flush=True)
    return marks[-1] - marks[1] < GROWTH_LIMIT_MB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(SOAKS)}; by default all")
    parser.add_argument("--share", type=float, default=1.0, help="of the edits, for a shorter run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    grown = {name for name in options.names or SOAKS if not soak(name, options.share)}
    sys.exit(f"Memory grew by more than {GROWTH_LIMIT_MB} MB in {sorted(grown)}." if grown else 0)
