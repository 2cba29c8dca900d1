"""What past releases stored. The files never change, and every later release loads them."""

import copy
import io
import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces

from pipeline.envs import GymEnv, TransformedEnv
from pipeline.keys import flatten, path
from pipeline.specs.spec import effective, mask_key_of
from pipeline.transforms import ActionClip, CatFrames, from_config, to_config
from tests.toys import Sampling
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


def guarded_world():
    """Has two masks, and a group for the critic."""
    observations = spaces.Dict(
        action_mask=spaces.Box(0, 1, (2,), np.float32),
        cell=spaces.Discrete(3),
        critic=spaces.Dict(force=spaces.Box(-1, 1, (1,), np.float32)),
        legal=spaces.Dict(action_mask=spaces.MultiDiscrete([2, 2])),
        position=spaces.Box(-2, 3, (2,), np.float32),
    )
    return Sampling(observations, spaces.Box(-1, 1, (2,), np.float32))


def play_in_guarded_world(chain):
    env = TransformedEnv(guarded_world(), chain)
    env.set_seed(1)
    action = torch.tensor([0, 2])
    data = env.rollout(4, lambda root: root.set("action", action), break_when_any_done=False)
    return {".".join(path(key)): value for key, value in flatten(data["next"]).items()}


def second_chain():
    """After 30 steps. Its default keys took the masks and the critic's group, and it has settings
    that do nothing."""
    return pickle.loads((FIXTURES / "chain_v2.pickle").read_bytes())


def second_chain_from_json():
    chain = from_config(json.loads((FIXTURES / "default_keys_v1.json").read_text()))
    state = safetensors.torch.load_file(FIXTURES / "default_keys_v1_state.safetensors")
    chain.load_state_dict(state)
    return chain


def saved_again(chain):
    chain = chain[:15]  # No JSON holds the function after these.
    again = from_config(json.loads(json.dumps(to_config(chain))))
    again.load_state_dict(chain.state_dict())
    return again


@pytest.mark.parametrize("load", [second_chain, second_chain_from_json])
@pytest.mark.parametrize(
    "again", [lambda chain: chain, lambda chain: pickle.loads(pickle.dumps(chain)), saved_again]
)
def test_a_chain_of_the_second_release_acts_as_it_did(load, again):
    expected = safetensors.torch.load_file(FIXTURES / "chain_v2_rollout.safetensors")
    torch.testing.assert_close(play_in_guarded_world(again(load())), expected)


def test_specs_of_the_second_release_keep_their_agents_masks_and_clips():
    old = pickle.loads((FIXTURES / "specs_v2.pickle").read_bytes())
    assert old["agents"].agent_names == ("agent_0", "agent_1", "agent_2")
    assert old["agents"]["state"].shape == (54,)
    assert mask_key_of(old["masked"]["action"]) == "action_mask"
    assert effective(old["clipped"]["action"]).high == 2
    env = TransformedEnv(GymEnv("Pendulum-v1"), ActionClip())
    assert (old["clipped"], old["observation"]) == (env.specs, env.observation_spec)


def test_the_third_pickles_act_as_those_that_they_were_made_from():
    chain, specs = pickle.loads((FIXTURES / "chain_and_specs_v3.pickle").read_bytes())
    expected = safetensors.torch.load_file(FIXTURES / "chain_v1_rollout.safetensors")
    torch.testing.assert_close(play(chain), expected)
    assert specs == pickle.loads((FIXTURES / "specs_v2.pickle").read_bytes())


@pytest.mark.parametrize("make", [old_chain, second_chain])
def test_a_new_pickle_names_only_the_public_packages(make):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            if module != "pkgutil":
                return super().find_class(module, name)
            return lambda name: named.add(name.partition(":")[0]) or pkgutil.resolve_name(name)

    env = TransformedEnv(Sampler() if make is old_chain else guarded_world(), make())
    env.rollout(2)
    Noting(io.BytesIO(pickle.dumps((env.transform, env.specs, env.observation_spec)))).load()
    ours = {name for name in named if name.startswith("pipeline")}
    assert ours == {"pipeline.transforms", "pipeline.specs"}
