import copy
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv
from pipeline.transforms import Compose, DTypeCastTransform, Rename, RewardNorm, VecNorm
from tests.toys import Counting, Opaque, Sampling, assert_same

KEY = "observation"


def counted(norm, steps=2, **options):
    """Return an env in which ``norm`` has seen 1, 2 and 3."""
    env = TransformedEnv(Counting(**options), norm)
    env.rollout(steps)
    return env


def plain(*transforms):
    """Return a chain in which a bfloat16 entry keeps the transforms off their kernels."""
    return Compose(DTypeCastTransform(torch.float32, torch.bfloat16, KEY, "half"), *transforms)


paths = pytest.mark.parametrize("chain", [Compose, plain], ids=["kernel", "torch"])


@paths
def test_each_frame_is_counted_before_it_is_normalised(chain):
    env = TransformedEnv(Counting(), chain(norm := VecNorm(KEY)))
    data = env.rollout(2)
    assert data[KEY][0].item() == 0
    assert data["next", KEY].flatten().tolist() == pytest.approx([1, 1 / math.sqrt(2 / 3)])
    assert (norm.loc[KEY].item(), norm.scale[KEY].item()) == pytest.approx((2, math.sqrt(2 / 3)))


@paths
@pytest.mark.parametrize(
    "make",
    [lambda makers: SerialEnv(2, makers), lambda makers: GymWrapper(Opaque(makers))],
    ids=["partial resets", "fillers"],
)
def test_moments_are_those_of_every_observation_counted_once(chain, make):
    space = gym.spaces.Box(-5, 5, (2, 3), np.float32)
    simulators = [Sampling(space), Sampling(space)]
    env = TransformedEnv(make([lambda s=s: s for s in simulators]), chain(norm := VecNorm(KEY)))
    env.set_seed(0)
    assert env.rollout(30, break_when_any_done=False)["next", "done"].any()
    seen = np.float64([x for simulator in simulators for x in simulator.observations])
    assert norm.statistics.count(KEY) == len(seen)
    np.testing.assert_allclose(norm.statistics.mean(KEY), seen.mean(0), rtol=1e-12)
    np.testing.assert_allclose(norm.statistics.var(KEY), seen.var(0), rtol=1e-12)


@pytest.mark.parametrize("offset", [100, 1e9])
def test_a_large_offset_leaves_a_deviation_of_one(offset):
    space = gym.spaces.Box(offset - 3**0.5, offset + 3**0.5, (1,), np.float64)
    env = TransformedEnv(Sampling(space, end_probability=0), VecNorm())
    env.set_seed(0)
    assert env.rollout(400)[KEY][100:].std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16])
def test_any_number_comes_out_as_float32(dtype):
    simulator = Sampling(gym.spaces.Box(0, 200, (2,), dtype), end_probability=0)
    env = TransformedEnv(simulator, VecNorm(KEY))
    env.set_seed(0)
    last, seen = env.rollout(5)["next", KEY][-1], np.float64(simulator.observations)
    assert last.dtype == env.observation_spec[KEY].dtype == torch.float32
    np.testing.assert_allclose(last, (seen[-1] - seen.mean(0)) / seen.std(0), rtol=1e-6)


def test_by_default_it_takes_the_float_observations():
    space = gym.spaces.Dict(
        a=gym.spaces.Box(0, 1), b=gym.spaces.Discrete(2), c=gym.spaces.Box(0, 1)
    )
    env = TransformedEnv(Sampling(space), VecNorm())
    assert sorted(env.transform[0].loc.keys()) == ["a", "c"]


@paths
def test_decay_weighs_older_frames_less(chain):
    counted(chain(norm := VecNorm(KEY, decay=0.5)))
    # Weights 1/4, 1/2 and 1.
    assert norm.statistics.mean(KEY).item() == pytest.approx(17 / 7)
    assert norm.statistics.var(KEY).item() == pytest.approx(26 / 49)


@paths
def test_clip_limits_values_and_spec(chain):
    env = TransformedEnv(Counting(), chain(VecNorm(KEY, clip=1.1)))
    assert env.rollout(2)["next", KEY].flatten().tolist() == pytest.approx([1, 1.1])
    assert env.observation_spec[KEY].high.item() == pytest.approx(1.1)


def test_it_agrees_with_gymnasium():
    peer = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    peer.obs_rms.count = 1e-12  # Gymnasium starts from a made-up sample of weight 1e-4.
    peer.reset(seed=0)
    env = TransformedEnv(GymEnv("Pendulum-v1"), VecNorm())
    env.set_seed(0)
    data = env.rollout(50)
    expected = [peer.step(action.numpy())[0] for action in data["action"]]
    np.testing.assert_allclose(data["next", KEY][10:], expected[10:], atol=1e-3)


@paths
def test_the_zero_reward_of_a_first_frame_is_not_counted(chain):
    env = TransformedEnv(Counting(), chain(norm := VecNorm([KEY, "reward"])))
    env.rollout(4, break_when_any_done=False)
    assert (norm.statistics.count(KEY), norm.statistics.count("reward")) == (6, 4)
    assert norm.statistics.mean("reward").item() == 1.5


@paths
@pytest.mark.parametrize("poison", [102, 111], ids=["in a step", "in a partial reset"])
def test_a_nan_is_named_by_key_and_row_and_is_not_learned(chain, poison):
    makers = [lambda: Counting(5), lambda: Counting(1, offset=100, poison=poison)]
    norm = VecNorm(["reward", KEY])
    env = TransformedEnv(SerialEnv(2, makers), chain(norm))
    data = env.rand_action(env.reset())
    with pytest.raises(ValueError, match="'observation' is not finite: row 1"):
        env.step_and_maybe_reset(data)
    counts = norm.statistics.count(KEY), norm.statistics.count("reward")
    assert counts == ((2, 0) if poison == 102 else (4, 2))
    assert env.reset()[KEY].isfinite().all()


@pytest.mark.parametrize(
    "duplicate",
    [VecNorm.clone, copy.deepcopy, lambda norm: pickle.loads(pickle.dumps(norm))],
)
def test_a_snapshot_learns_by_itself(duplicate):
    counted(norm := VecNorm())
    counted(twin := duplicate(norm), offset=6)
    assert (norm.loc[KEY].item(), twin.loc[KEY].item()) == (2, 5)


@pytest.mark.parametrize("duplicate", [Compose.frozen_copy, lambda c: c.shared_copy(frozen=True)])
def test_evaluation_leaves_the_training_statistics_alone(duplicate):
    env = counted(norm := VecNorm())
    data = TransformedEnv(Counting(offset=2), duplicate(env.transform)).rollout(2)
    assert data[KEY].flatten().tolist() == pytest.approx([1.5**0.5, 2 * 1.5**0.5])
    assert norm.statistics.count(KEY) == 3 and not norm.frozen


def test_a_shared_copy_follows_the_original_and_a_frozen_copy_does_not():
    env = TransformedEnv(Counting(), VecNorm())
    shared, snapshot = env.transform.shared_copy(frozen=True), env.transform.frozen_copy()
    first, second = TransformedEnv(Counting(), shared), TransformedEnv(Counting(), snapshot)
    first.reset()
    env.rollout(2)
    assert first.reset()[KEY].item() == pytest.approx(9 * 1.5**0.5)
    assert second.reset()[KEY].item() == 1


def test_shared_copies_learn_together():
    counted(norm := VecNorm())
    counted(norm.shared_copy(), offset=6)
    assert norm.loc[KEY].item() == 5


def test_only_freeze_stops_learning():
    env = counted(norm := VecNorm())
    for change, count in (Compose.eval, 4), (Compose.freeze, 4), (Compose.train, 4):
        change(env.transform)
        env.reset()
        assert norm.statistics.count(KEY) == count
    assert env.transform.frozen and not env.transform.unfreeze().frozen and not Compose().frozen
    env.reset()
    assert norm.statistics.count(KEY) == 5


def test_casting_the_module_leaves_the_statistics_in_float64():
    counted(norm := VecNorm(), offset=1e6, steps=1)
    assert norm.half().loc[KEY].item() == 1e6 + 1.5


def test_statistics_that_no_longer_fit_are_kept_until_reset_stats():
    env = counted(norm := VecNorm())
    env.insert_transform(0, Rename(KEY, "other"))
    with pytest.raises(ValueError, match=r"reset_stats\(\)"):
        env.reset()
    assert norm.statistics.count(KEY) == 3
    norm.reset_stats()
    assert env.reset()["other"].item() == 0


def test_a_fixed_norm_gives_what_the_frozen_one_gives():
    env = TransformedEnv(
        GymEnv("Pendulum-v1"), norm := VecNorm([KEY, "reward"], ["a", "b"], clip=1)
    )
    env.rollout(20)
    data = GymEnv("Pendulum-v1").rollout(5)
    assert_same(norm.to_observation_norm()(data), norm(data), rtol=1e-6, atol=1e-6)
    with pytest.raises(RuntimeError, match="no statistics yet"):
        VecNorm().to_observation_norm()


@paths
def test_rewards_are_divided_by_the_deviation_of_returns_that_restart(chain):
    env = TransformedEnv(Counting(), chain(RewardNorm(0.5, clip=10)))
    rewards = env.rollout(4, break_when_any_done=False)["next", "reward"].flatten()
    returns = [1, 2.5, 1, 2.5]
    expected = [1, 2 / np.std(returns[:2]), 1 / np.std(returns[:3]), 2 / np.std(returns)]
    assert rewards.tolist() == pytest.approx(expected)


def test_reward_norm_agrees_with_gymnasium_within_an_episode():
    peer = gym.wrappers.NormalizeReward(gym.make("Pendulum-v1"), gamma=0.9)
    peer.reset(seed=0)
    env = TransformedEnv(GymEnv("Pendulum-v1"), RewardNorm(0.9))
    env.set_seed(0)
    data = env.rollout(50)
    expected = [peer.step(action.numpy())[1] for action in data["action"]]
    np.testing.assert_allclose(data["next", "reward"][10:, 0], expected[10:], rtol=1e-3)


@paths
@pytest.mark.parametrize(("spread", "expected"), [(0, [1, 1]), (0.001, [9.99, 10.01])])
def test_first_rewards_that_hardly_differ_are_not_divided_by_nothing(chain, spread, expected):
    def paying(reward):
        return lambda: GymWrapper(gym.wrappers.TransformReward(Counting(), lambda _: reward))

    batch = SerialEnv(2, [paying(3 * (1 - spread)), paying(3 * (1 + spread))])
    rewards = TransformedEnv(batch, chain(RewardNorm())).rollout(1)["next", "reward"]
    assert rewards.flatten().tolist() == pytest.approx(expected)
