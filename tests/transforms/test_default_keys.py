"""Default keys leave alone what other code reads by name, unless an earlier release stored them."""

import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces

from pipeline.envs import GymEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.specs import Unbounded
from pipeline.transforms import (
    ActionMask,
    CatFrames,
    CatTensors,
    Compose,
    OneHotEncode,
    RewardSum,
    TensorDictPrimer,
    VecNorm,
    from_config,
    to_config,
)
from tests.toys import Sampling
from tests.transforms.test_old_pickles import (
    FIXTURES,
    guarded_world,
    play_in_guarded_world,
    second_chain,
)

JOINED = "observation_vector"


def numbers(size):
    return spaces.Box(-1, 1, (size,), np.float32)


def world(mask="action_mask", **more):
    """Allows only the last of three actions."""
    allowed = np.array([0, 0, 1], np.float32)
    entries = {mask: spaces.Box(allowed, allowed), "position": numbers(2), **more}
    return Sampling(spaces.Dict(entries), spaces.Discrete(3))


def test_the_actor_behind_a_default_chain_keeps_to_the_mask_and_reads_nothing_privileged():
    simulator = world(speed=numbers(1), critic=spaces.Dict(force=numbers(4)))
    env = TransformedEnv(simulator, Compose(VecNorm(), CatTensors()))
    actor, critic = make_actor_critic(env)
    data = env.rollout(30, actor, break_when_any_done=False)
    assert simulator.actions == [2] * 30
    assert data[JOINED].shape == (30, 3)
    assert set(actor.in_keys) == {"action_mask", JOINED}
    assert ("critic", "force") in critic.in_keys


def test_a_mask_that_an_action_mask_names_is_spared_live_and_on_recorded_data():
    def chain():
        return Compose(ActionMask(mask_key="legal"), CatFrames(2, -1), CatTensors())

    live = TransformedEnv(world("legal"), chain(), keep_raw=True).rollout(5)
    assert live["legal"][0].tolist() == [0, 0, 1] and live[JOINED].shape[-1] == 4
    assert torch.equal(chain()(live["raw"])[JOINED], live[JOINED])


def test_the_return_so_far_and_a_policys_memory_stay_as_they_are():
    primer = TensorDictPrimer(hidden=Unbounded(1), default_value=7)
    env = TransformedEnv(
        GymEnv("CartPole-v1"), Compose(RewardSum(), primer, VecNorm(), CatTensors())
    )
    data = env.rollout(4)
    assert data["next", "episode_reward"].flatten().tolist() == [1, 2, 3, 4]
    assert data["hidden"].flatten().tolist() == [7] * 4
    assert data[JOINED].shape == (4, 4)


def test_a_nested_mask_is_not_encoded():
    specs = TransformedEnv(guarded_world(), OneHotEncode()).observation_spec
    assert (specs["cell"].shape, specs["legal", "action_mask"].shape) == ((3,), (2,))


def test_an_old_state_dict_brings_its_default_keys_to_a_chain_that_is_built_today():
    config = json.loads((FIXTURES / "default_keys_v1.json").read_text())
    chain = from_config(config)
    chain[8:12] = VecNorm(decay=0.9), OneHotEncode(), CatTensors(), VecNorm(clip=5.0)
    env = TransformedEnv(guarded_world(), chain)
    assert env.observation_spec[JOINED].shape == (7,)
    chain.load_state_dict(
        safetensors.torch.load_file(FIXTURES / "default_keys_v1_state.safetensors")
    )
    expected = safetensors.torch.load_file(FIXTURES / "chain_v2_rollout.safetensors")
    torch.testing.assert_close(play_in_guarded_world(chain.clone()), expected)


@pytest.mark.parametrize(
    "again",
    [lambda chain: pickle.loads(pickle.dumps(chain)), lambda c: from_config(to_config(c))],
)
def test_old_and_new_default_keys_in_one_chain_are_stored_as_they_are(again):
    chain = again(Compose(VecNorm(), second_chain()[10].clone()))
    data = TransformedEnv(world(), chain).reset()
    assert data[JOINED].tolist() == [0, 0, 1, 0, 0]


def test_the_files_that_first_told_old_default_keys_from_new_ones_load():
    chain = from_config(json.loads((FIXTURES / "default_keys_v3.json").read_text()))
    built = Compose(VecNorm(), CatTensors())
    built.load_state_dict(
        safetensors.torch.load_file(FIXTURES / "default_keys_v2_state.safetensors")
    )
    for each in chain, built:
        assert TransformedEnv(world(), each).reset()[JOINED].tolist() == [0, 0, 1, 0, 0]
