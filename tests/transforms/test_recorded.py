import math

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv
from pipeline.keys import flatten
from pipeline.transforms import (
    ActionScaling,
    CatFrames,
    Compose,
    FiniteTensorDictCheck,
    LastAction,
    ObservationNorm,
    OneHotEncode,
    Rename,
    RewardClipping,
    RewardScaling,
    RewardSum,
    StepCounter,
    VecNorm,
)
from tests.toys import Counting, Sampling, assert_same

KEY = "observation"


def recording(steps=4):
    return GymWrapper(Counting()).rollout(steps, break_when_any_done=False)


def batch_recording():
    env = SerialEnv(2, [Counting, lambda: Counting(3, offset=100)])
    return env.rollout(4, break_when_any_done=False)


def in_time(**entries):
    return TensorDict(entries, [len(next(iter(entries.values())))], names=["time"])


def test_both_the_root_and_next_are_transformed():
    data = Compose(CatFrames(3, -1), RewardScaling(0, 10))(recording())
    assert data[KEY].tolist() == [[1, 1, 1], [1, 1, 2], [11, 11, 11], [11, 11, 12]]
    assert data["next", KEY].tolist() == [[1, 1, 2], [1, 2, 3], [11, 11, 12], [11, 12, 13]]
    assert data["next", "reward"].flatten().tolist() == [10, 20, 10, 20]
    assert data.names == ["time"]


@pytest.mark.parametrize("make", [Compose, lambda: Rename(KEY, "x"), lambda: CatFrames(1, -1)])
def test_the_result_shares_no_memory_with_the_input(make):
    data = recording()
    before = data.clone()
    for value in flatten(make()(data)).values():
        value.fill_(1)
    assert_same(data, before)


def test_other_entries_pass_through():
    data = recording().set("advantage", torch.arange(4.0)).set("note", "text")
    out = ObservationNorm(0, 2)(data)
    assert out["advantage"].tolist() == [0, 1, 2, 3] and out["note"] == "text"


def test_time_may_be_any_dimension():
    out = CatFrames(2, -1)(batch_recording().permute(1, 0))
    assert out[KEY][:, 1].tolist() == [[101, 101], [101, 102], [102, 103], [111, 111]]


def test_step_zero_of_data_without_an_index_is_taken_as_a_first_frame():
    data = recording().exclude("index_in_episode")
    assert CatFrames(2, -1)(data[1:])[KEY][0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "spoil", [lambda data: data.reshape(-1), lambda data: data[[0, 1], [3, 1]], lambda d: d[0, 0]]
)
@pytest.mark.parametrize("make", [lambda: CatFrames(2, -1), RewardSum, StepCounter, LastAction])
def test_history_asks_for_a_time_dimension(make, spoil):
    with pytest.raises(ValueError, match='dimension named "time"'):
        make()(spoil(batch_recording()))


def test_steps_out_of_order_are_noticed():
    shuffled = recording()[[0, 3, 2]].refine_names("time")
    with pytest.raises(ValueError, match="at step 1 differs"):
        CatFrames(2, -1)(shuffled)


def test_a_chain_without_history_takes_samples_in_any_shape():
    samples = batch_recording()[[1, 0], [2, 1]]
    assert ObservationNorm(0, 2)(samples)["next", KEY].tolist() == [[208], [6]]
    assert ObservationNorm(0, 2)(samples[:0])[KEY].shape == (0, 1)


def test_it_neither_learns_nor_disturbs_the_live_env():
    env = TransformedEnv(Counting(5), Compose(CatFrames(2, -1), norm := VecNorm(KEY, "n")))
    env.rollout(1)
    env.transform(batch_recording())
    assert norm.statistics.count(KEY) == 2
    assert env.rand_step()["next", KEY].tolist() == [2, 3]


def test_data_of_another_shape_leaves_the_live_env_as_it_was():
    env = TransformedEnv(Counting(5), Compose(VecNorm(KEY, "n").freeze(), CatFrames(2, -1, KEY)))
    env.rollout(1)
    other = GymEnv("CartPole-v1").rollout(2)
    with pytest.raises(ValueError, match="has seen no"):
        env.transform(other)
    assert env.transform[1](other)[KEY].shape == (2, 8)
    assert env.rand_step()["next", KEY].tolist() == [2, 3]


def test_an_empty_nested_chain_of_an_env_returns_the_data():
    env, data = TransformedEnv(Counting(), Compose(Compose())), recording()
    assert_same(env.transform[0](data), data.exclude("index_in_episode"))


def test_specs_come_from_the_argument_or_the_last_env_or_the_data():
    base = SerialEnv(2, lambda: Sampling(gym.spaces.Discrete(5)))
    data = base.rollout(1)
    with pytest.raises(ValueError, match="Pass num_classes"):
        OneHotEncode()(data)
    for specs in base.specs, base.observation_spec:
        assert OneHotEncode()(data, specs)[KEY].shape == (2, 1, 5)
    env = TransformedEnv(base, OneHotEncode())
    assert env.transform(data)[KEY].shape == (2, 1, 5)


def test_actions_stay_as_they_are():
    base = GymEnv("Pendulum-v1")
    data = base.rollout(3)
    for specs in None, base.specs:
        assert torch.equal(ActionScaling()(data, specs)["action"], data["action"])


def test_an_action_behind_an_inverse_needs_the_env_specs():
    base = GymEnv("Pendulum-v1")
    data = base.rollout(2, lambda data: data.set("action", torch.tensor([0.5])))
    chain = Compose(LastAction(), ActionScaling())
    with pytest.raises(ValueError, match="specs="):
        chain(data)
    assert chain(data, base.specs)["last_action"].tolist() == [[0], [1]]


def test_recorded_actions_can_be_encoded():
    data = recording(2).set("action", torch.tensor([1, 0]))
    out = OneHotEncode("action", num_classes=2)(data)
    assert out["action"].tolist() == [[0, 1], [1, 0]] and ("next", "action") not in out.keys(True)


def test_without_next_the_last_action_is_that_of_the_step_before():
    done = torch.tensor([[False], [False], [True], [False]])
    data = in_time(x=torch.ones(4, 1), action=torch.tensor([1, 2, 3, 4]), done=done)
    assert LastAction()(data)["last_action"].tolist() == [0, 1, 2, 0]


def test_a_lone_observation_passes_through_reward_transforms():
    chain = Compose(ObservationNorm(0, 2), RewardClipping(-1, 1))
    assert chain(TensorDict(x=torch.ones(1))).to_dict() == {"x": torch.tensor([2.0])}


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (RewardSum, in_time(x=torch.ones(3, 1))),
        (RewardSum, recording().exclude(("next", "reward"))),
    ],
)
def test_a_reward_that_is_not_under_next_is_an_error(make, data):
    with pytest.raises(KeyError, match=r"\('next', 'reward'\)"):
        make()(data)


def test_bfloat16_data_is_stacked_in_its_own_dtype():
    out = CatFrames(2, -1)(in_time(x=torch.tensor([[1], [2]], dtype=torch.bfloat16)))["x"]
    assert out.dtype == torch.bfloat16 and out.tolist() == [[1, 1], [1, 2]]


def test_a_nan_after_a_partial_reset_is_named_by_its_row_and_step():
    data = batch_recording()
    data[KEY][1, 3] = math.nan
    with pytest.raises(ValueError, match=r"row \(1, 3\)"):
        Compose(FiniteTensorDictCheck(), CatFrames(2, -1))(data)


def test_data_that_does_not_fit_is_refused():
    with pytest.raises(TypeError, match="runs on a TensorDict"):
        VecNorm()({"x": torch.ones(1)})
    with pytest.raises(TypeError, match="specs must be"):
        VecNorm()(recording(), specs="CartPole-v1")
    with pytest.raises(ValueError, match="does not fit"):
        VecNorm()(recording(), GymEnv("CartPole-v1").specs)
    with pytest.raises(KeyError, match="no key 'pixels'"):
        VecNorm("pixels")(recording())
