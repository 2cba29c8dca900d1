"""A setting takes effect, or is refused."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline.envs import TransformedEnv
from pipeline.specs import Unbounded
from pipeline.transforms import (
    ActionDiscretizer,
    ActionScaling,
    AddNoise,
    CatFrames,
    CatTensors,
    ClipTransform,
    Compose,
    Exclude,
    ObservationNorm,
    Rename,
    RewardNorm,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    UnaryTransform,
    VecNorm,
    from_config,
    to_config,
)
from tests.toys import Counting


@pytest.mark.parametrize(
    ("make", "missing"),
    [
        (lambda: CatFrames(2, -1, padding_value=7), 'padding="constant"'),
        (lambda: Rename([], [], ["action"], ["move"], create_copy=True), "in_keys"),
        (lambda: UnaryTransform(fn=abs, inv_fn=abs), "in_keys_inv"),
    ],
)
def test_a_setting_that_would_do_nothing_names_what_it_needs(make, missing):
    with pytest.raises(ValueError, match=f"has no effect without {missing}"):
        TransformedEnv(Counting(), make()).reset()


def test_only_an_old_chain_file_may_hold_a_setting_that_does_nothing():
    entries = [{"type": "CatFrames", "N": 2, "dim": -1, "padding_value": 7}]
    old = from_config({"version": 2, "transforms": entries})
    assert TransformedEnv(Counting(), old).reset()["observation"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="padding_value has no effect"):
        from_config({"version": 3, "transforms": entries})


KEY = "observation"


def running(transform, simulator=None):
    env = TransformedEnv(simulator or Counting(length=9), transform)
    env.rollout(1)
    return env


@pytest.mark.parametrize(
    "change",
    [
        lambda: VecNorm(KEY).in_keys.append("x"),
        lambda: VecNorm(KEY).out_keys.__setitem__(0, "x"),
        lambda: ActionScaling("action").in_keys_inv.clear(),
        lambda: Compose(VecNorm(KEY)).in_keys.pop(),
        lambda: Exclude("x").keys.extend(["y"]),
        lambda: ClipTransform(high=[[1.0, 2.0]]).high[0].__setitem__(0, 3),
        lambda: ActionDiscretizer([2, 3]).clone().num_intervals.reverse(),
        lambda: TensorDictPrimer(x=Unbounded(1), default_value={"x": 1}).default_value.update(x=2),
    ],
)
def test_a_change_inside_a_list_or_a_dict_is_refused(change):
    with pytest.raises(TypeError, match="cannot be changed in place. Assign"):
        change()


def test_keys_can_be_extended_by_assignment():
    env = running(Compose(StepCounter(), RewardSum(), norm := VecNorm(KEY), gone := Exclude()))
    norm.in_keys += ["step_count"]
    gone.keys += ["episode_reward"]
    data = env.rollout(2)
    assert data["step_count"].dtype == torch.float32 and "episode_reward" not in data


@pytest.mark.parametrize(
    ("transform", "name"), [(CatTensors(), "out_keys"), (StepCounter(), "in_keys")]
)
def test_keys_that_a_transform_works_out_cannot_be_assigned(transform, name):
    with pytest.raises(AttributeError, match=f"works out its own {name}"):
        setattr(transform, name, ["x"])


WRITES = [
    lambda x: x.__setitem__(0, 0.5),
    lambda x: x.copy_(torch.tensor([0.5])),
    lambda x: x[0].mul_(0).add_(0.5),
    lambda x: x.data.fill_(0.5),
    lambda x: torch.mul(torch.ones(1, dtype=x.dtype), 0.5, out=x),
    lambda x: torch.nn.init.constant_(x, 0.5),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("again", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    ("make", "name", "expected", "high"),
    [
        (lambda: ClipTransform(high=torch.tensor([9.0])), "high", 0.5, 0.5),
        (lambda: ClipTransform(high=np.array([9.0])), "high", 0.5, 0.5),
        (lambda: ObservationNorm([0.0], [1.0]), "scale", 1, 5),
    ],
)
def test_a_write_into_a_tensor_setting_is_an_edit(make, name, expected, high, again, write):
    simulator, transform = Counting(length=9), again(make())
    simulator.observation_space = gym.spaces.Box(0, 10, (1,))
    env = running(transform, simulator)
    revision = transform.revisions.settings
    assert (getattr(transform, name) * 2).mul_(2) and transform.revisions.settings == revision
    write(getattr(transform, name))
    assert transform.revisions.settings > revision
    assert (env.observe()[KEY], env.observation_spec[KEY].high) == (expected, high)


def test_a_write_into_a_shared_buffer_reaches_the_specs_of_each_copy():
    simulator, norm = Counting(), ObservationNorm([0.0], [1.0])
    simulator.observation_space = gym.spaces.Box(0, 10, (1,))
    env = running(norm.shared_copy(), simulator)
    norm.loc[0] = 5
    assert (env.observe()[KEY], env.observation_spec[KEY].high) == (7, 15)


def test_a_write_into_the_deviation_of_noise_applies():
    env = running(noise := AddNoise(torch.ones(1)))
    noise.std.zero_()
    assert env.rand_step()["next", KEY] == 3


def test_a_setting_is_no_alias_of_what_was_given_and_its_arrays_are_read_only():
    given = np.array([9.0])
    env = running(clip := ClipTransform(low=torch.zeros(1), high=given))
    given[0] = 1
    env.empty_cache()
    assert env.observe()[KEY] == 2
    with pytest.raises(ValueError, match="read-only"):
        clip.low.numpy()[0] = 1


@pytest.mark.parametrize(
    "write",
    [
        *(lambda loc, write=write: write(loc[KEY]) for write in WRITES),
        lambda loc: loc.zero_(),
        lambda loc: loc.set(KEY, torch.zeros(1)),
    ],
)
def test_a_write_into_the_moments_of_a_norm_is_refused(write):
    norm = running(VecNorm()).transform[0]
    with pytest.raises((TypeError, RuntimeError), match="snapshots|locked"):
        write(norm.loc)
    assert norm.loc[KEY].clone().add_(1) == 2.5


@pytest.mark.parametrize("compiled", [False, True])
def test_decay_can_be_assigned_and_keeps_what_has_been_learned(compiled):
    chain = Compose(VecNorm(), RewardNorm(), CatFrames(2, -1))
    env = TransformedEnv(Counting(length=9), chain)
    (env.compile(backend="eager") if compiled else env).rollout(1)
    chain[0].decay = chain[1].decay = 0.5
    assert env.observe()[KEY].tolist() == [0, 1]  # The history goes on.
    env.rand_step()
    chain[0].decay = 0.25
    env.rand_step()
    assert chain[0].statistics.count(KEY) == (2 * 0.5 + 1) * 0.25 + 1
    assert chain[1].statistics.count("reward") == (0.5 + 1) * 0.5 + 1
    assert from_config(to_config(chain))[0].decay == 0.25
    chain[0].decay = 2
    with pytest.raises(ValueError, match="decay must be"):
        env.rand_step()


def test_casting_a_chain_does_not_round_a_fixed_norm():
    norm = ObservationNorm(1e9 + 1, 1, standard_normal=True)
    data = TensorDict(x=torch.tensor([1e9 + 3], dtype=torch.float64))
    assert Compose(norm).float()(data)["x"] == 2
