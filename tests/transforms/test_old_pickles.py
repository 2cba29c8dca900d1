"""Pickles of the first release. The files never change, and every later release loads them."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pipeline.envs import TransformedEnv
from pipeline.keys import flatten, path
from pipeline.transforms import CatFrames
from tests.transforms.chains import Sampler

FIXTURES = Path(__file__).with_name("fixtures")
ANGLE = ("arm", "angle")


def old_chain():
    """Every built-in transform, after 20 steps. The VecNorm at position 7 is frozen."""
    return pickle.loads((FIXTURES / "chain_v1.pickle").read_bytes())


def play(chain):
    action = {"gear": torch.tensor(1), "push": torch.tensor([0.5, -2]), "turn": torch.tensor([2])}
    env = TransformedEnv(Sampler(), chain)
    env.set_seed(1)
    data = env.rollout(6, lambda root: root.update({"action": action}), break_when_any_done=False)
    return {".".join(path(key)): value for key, value in flatten(data).items()}


@pytest.mark.parametrize(
    "again", [lambda chain: chain, copy.deepcopy, lambda chain: pickle.loads(pickle.dumps(chain))]
)
def test_an_old_chain_gives_the_rollout_that_it_gave_then(again):
    expected = safetensors.torch.load_file(FIXTURES / "chain_v1_rollout.safetensors")
    torch.testing.assert_close(play(again(old_chain())), expected)


def test_an_old_chains_frozen_member_stays_frozen_and_the_others_learn():
    chain = old_chain()
    learning, frozen = chain[6].statistics.mean("position"), chain[7].statistics.mean(ANGLE)
    play(chain)
    assert chain[7].frozen and chain[7].statistics.mean(ANGLE).equal(frozen)
    assert not chain[6].statistics.mean("position").equal(learning)


def test_an_old_chain_loads_a_state_dict_and_takes_edits():
    trained, chain = old_chain(), old_chain()
    play(trained)
    chain.load_state_dict(trained.state_dict())
    torch.testing.assert_close(chain.state_dict(), trained.state_dict())
    env = TransformedEnv(Sampler(), chain)
    env.reset()
    chain[8][0] = CatFrames(3, -1, ["position"])
    chain[8][0].N = 4
    assert env.observe()["position"].shape == (8,)
