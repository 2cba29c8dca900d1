"""Pickles of the first release. The file never changes, and every later release loads it."""

import pickle
from pathlib import Path

import torch

from pipeline import specs as S
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import ActionMask

OLD = pickle.loads(Path(__file__).with_name("specs_v1.pickle").read_bytes())


def test_an_old_composite_equals_one_built_today():
    entries = {
        ("arm", "angle"): S.Bounded(-1, [1.0, 2.0], (3, 2)),
        "cell": S.Categorical(4, (3,)),
        "dice": S.MultiCategorical([2, 3], (3, 2)),
        "bits": S.Binary(2, (3, 2)),
        "hot": S.OneHot(3, (3, 3)),
        "free": S.Unbounded((3, 1), dtype=torch.float64),
    }
    assert OLD["composite"] == S.Composite(entries, shape=(3,))
    assert OLD["composite"].is_in(OLD["composite"].rand())


def test_an_envs_old_specs_equal_those_of_today():
    env = TransformedEnv(GymEnv("Taxi-v4", info_keys=["action_mask"]), ActionMask())
    assert OLD["frame"] == env.specs
