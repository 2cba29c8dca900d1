import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers

from pipeline.envs import GymEnv, atari, check_env_specs, mujoco


def test_atari_equals_gymnasiums_recipe_and_reports_the_raw_return():
    env = atari("ALE/SpaceInvaders-v5", keep_raw=True)
    peer = wrappers.AtariPreprocessing(gym.make("ALE/SpaceInvaders-v5", frameskip=1))
    peer = wrappers.FrameStackObservation(peer, 4)
    env.set_seed(0)
    data = env.rollout(150)
    assert np.array_equal(data["observation"][0], peer.reset(seed=0)[0])
    observations, rewards, *_ = zip(*(peer.step(action) for action in data["action"].tolist()))
    assert data["observation"].dtype == torch.uint8
    assert np.array_equal(data["next", "observation"], observations)
    assert max(rewards) > 1
    assert data["next", "reward"].flatten().tolist() == np.sign(rewards).tolist()
    assert data["next", "episode_reward"].flatten().tolist() == np.cumsum(rewards).tolist()
    assert data["raw", "observation"].shape[1:] == (1, 84, 84)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_atari_skips_four_frames_once(num_envs):
    with atari(
        "ALE/Pong-v5", 3, num_envs=num_envs, max_num_frames_per_episode=40, noop_max=0
    ) as env:
        check_env_specs(env, steps=2)
        assert env.observation_spec["observation"].shape == (*env.batch_size, 3, 84, 84)
        assert env.rollout(99).shape[-1] == 10


def test_a_lost_life_ends_the_episode_and_not_the_game():
    env = atari("ALE/Breakout-v5", end_of_life=True)
    env.set_seed(0)
    last = env.rollout(500, lambda data: data.set("action", torch.tensor(1)))[-1]
    assert last["next", "terminated"]
    assert env.reset()["observation"][0].equal(last["next", "observation"][-1])
    assert env.get_attr("ale").lives() == 4


def test_a_time_limit_counts_steps_and_not_frames():
    assert atari("ALE/Pong-v5", max_episode_steps=12).rollout(99).shape == (12,)


def test_atari_refuses_what_ales_vector_env_would_get_wrong():
    with pytest.raises(ValueError, match="new game after each lost life"):
        atari("ALE/Breakout-v5", end_of_life=True, num_envs=2)
    with pytest.raises(ValueError, match="no info for an episode's last step"):
        GymEnv("ALE/Pong-v5", num_envs=2, autoreset_mode="SameStep", info_keys=["lives"])


def test_atari_refuses_another_kind_of_env():
    with pytest.raises(ValueError, match="not an Atari env"):
        atari("CartPole-v1")


def test_mujoco_matches_gymnasiums_wrappers_and_reports_the_raw_return():
    env = mujoco("HalfCheetah-v5")
    recorded = wrappers.RecordEpisodeStatistics(wrappers.ClipAction(gym.make("HalfCheetah-v5")))
    peer = wrappers.NormalizeReward(wrappers.NormalizeObservation(recorded), 0.99)
    env.set_seed(0), peer.reset(seed=0)
    data = env.rollout(300)
    assert data["action"].abs().max() > 1
    observations, rewards, *_ = zip(*(peer.step(action) for action in data["action"].numpy()))
    # Gymnasium starts its moments from a prior, whose weight fades.
    np.testing.assert_allclose(data["next", "observation"][100:], observations[100:], atol=1e-2)
    np.testing.assert_allclose(data["next", "reward"][100:, 0], rewards[100:], rtol=1e-3)
    assert data["next", "episode_reward"][-1].item() == pytest.approx(
        recorded.episode_returns, rel=1e-5
    )
    assert data["next", "reward"].abs().max() <= 10
