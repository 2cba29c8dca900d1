"""Where a step saves a copy, the caller still shares memory with nothing."""

import functools
import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv
from tests.toys import Counting, Sampling

WIDE = functools.partial(Sampling, gym.spaces.Box(-1, 1, (3000,), np.float32))
CHAINS = {
    "none": T.Compose,
    "stacked": lambda: T.CatFrames(2, -1),
    "copied": lambda: T.Compose(
        T.VecNorm(), T.RenameTransform(["observation"], ["copy"], create_copy=True)
    ),
    "late": lambda: T.Compose(T.VecNorm(), T.Delay(1), T.TimeMaxPool(T=2)),
}


def vector_env(mode):
    return GymWrapper(gym.vector.SyncVectorEnv([WIDE] * 4, autoreset_mode=mode))


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("keep_raw", [False, True])
@pytest.mark.parametrize(
    "base",
    [
        lambda: SerialEnv(4, WIDE),
        *(functools.partial(vector_env, m) for m in gym.vector.AutoresetMode),
    ],
)
def test_overwriting_large_results_changes_no_other_result(base, chain, keep_raw):
    envs = [TransformedEnv(base(), CHAINS[chain](), keep_raw=keep_raw) for _ in range(2)]
    roots = [env.reset(seed=0) for env in envs]
    for _ in range(15):
        actions = torch.zeros(4, dtype=torch.int64)
        results = [
            env.step_and_maybe_reset(x.set("action", actions)) for env, x in zip(envs, roots)
        ]
        (spoilt, root), (clean, clean_root) = results
        for key, value in spoilt.exclude("action").items(True, True):
            assert value.equal(clean[key]), key
            value.fill_(1)
        assert (root == clean_root).all()
        roots = [root, clean_root]


def test_a_policy_that_writes_into_the_flags_of_a_root_spoils_no_later_root():
    seen = []

    def policy(root):
        seen.append(root["done"].item())
        root["done"].fill_(True)
        return root.set("action", torch.tensor(0))

    data = TransformedEnv(Counting(9), T.VecNorm()).rollout(3, policy)
    assert seen == data["done"].flatten().tolist() == [False] * 3


def test_an_inner_env_goes_on_where_a_dropped_one_stood_and_lets_its_chain_go():
    inner = TransformedEnv(Counting(9), T.CatFrames(2, -1))
    outer = TransformedEnv(inner, T.VecNorm())
    outer.rollout(2)
    norm = weakref.ref(outer.transform[0])
    del outer
    gc.collect()
    gc.collect()
    assert norm() is None
    assert inner.observe()["observation"].tolist() == [2, 3]
