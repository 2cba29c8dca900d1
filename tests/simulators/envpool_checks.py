"""The real EnvPool. ``make test-simulators`` installs it and runs this."""

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch

from pipeline.envs import GymWrapper, TransformedEnv, check_env_specs
from pipeline.train import TrainConfig, Trainer, load_policy
from pipeline.transforms import StepCounter


def pool(name="CartPole-v1", **options):
    return envpool.make_gymnasium(name, num_envs=4, seed=7, **options)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Pong-v5"])
def test_a_rollout_with_partial_resets_equals_stepping_by_hand(name):
    env = TransformedEnv(GymWrapper(pool(name)), StepCounter(15))
    env.rollout(4, break_when_any_done=False)
    assert env.can_reset_rows and "batch_size=(4,)" in repr(env)
    check_env_specs(env)

    env = TransformedEnv(GymWrapper(pool(name)), StepCounter(15))
    env.reset()
    env.reset({"_reset": [False, True, False, True]})
    data = env.rollout(60, break_when_any_done=False, auto_reset=False)
    twin = pool(name)
    observation, count = twin.reset()[0].copy(), np.zeros(4)
    observation[[1, 3]] = twin.reset(np.array([1, 3]))[0]
    for step in data.unbind(1):
        np.testing.assert_array_equal(step["observation"], observation)
        observation, reward, terminated, truncated, _ = twin.step(step["action"].numpy())
        count += 1
        done = terminated | truncated | (count == 15)
        np.testing.assert_array_equal(step["next", "observation"], observation)
        np.testing.assert_array_equal(step["next", "reward"][:, 0], reward)
        np.testing.assert_array_equal(step["next", "done"][:, 0], done)
        if done.any():
            observation, count = observation.copy(), np.where(done, 0, count)
            observation[done] = twin.reset(done.nonzero()[0])[0]
    assert "valid" not in data and data["next", "done"].sum() >= 16


def test_info_keys_follow_a_partial_reset():
    env = GymWrapper(pool(), info_keys=["elapsed_step"])
    env.rollout(2)
    assert env.reset({"_reset": [False, False, True, False]})["elapsed_step"].tolist() == [
        2,
        2,
        0,
        2,
    ]


@pytest.mark.filterwarnings("error:EnvPool")
@pytest.mark.parametrize("wrap", [lambda x: x, gym.wrappers.vector.RecordEpisodeStatistics])
@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v4"])
def test_a_seed_gives_the_episodes_of_a_pool_that_was_made_with_it(name, wrap):
    env = GymWrapper(wrap(pool(name, max_episode_steps=5)))
    for seed in 3, 4, 3:
        env.set_seed(seed)
        data = env.rollout(9)
        twin = envpool.make_gymnasium(name, num_envs=4, seed=seed)
        np.testing.assert_array_equal(data["observation"][:, 0], twin.reset()[0])
        after = twin.step(data["action"][:, 0].numpy())[0]
        np.testing.assert_array_equal(data["next", "observation"][:, 0], after)
        assert data.shape == (4, 5)  # The pool has kept its other settings.


def test_a_seeded_pool_renders_its_own_frames():
    made = pool(render_mode="rgb_array", render_width=600, render_height=400)
    env = GymWrapper(made)
    env.reset(seed=1)
    first = made.render()
    env.rollout(8, lambda root: root.set("action", torch.ones(4).long()), auto_reset=False)
    assert first.shape == (1, 400, 600, 3) and (made.render() != first).any()


def test_the_trainers_seed_decides_the_episodes():
    def returns(seed, made_with):
        def make(n):
            return envpool.make_gymnasium("CartPole-v1", num_envs=n, seed=made_with)

        with Trainer(TrainConfig("pool", seed=seed), env=make) as trainer:
            return trainer.update()["returns"]

    assert returns(0, made_with=1) == returns(0, made_with=2) != returns(1, made_with=1)


def test_an_asynchronous_pool_is_refused():
    with pytest.raises(ValueError, match="without batch_size"):
        GymWrapper(pool(batch_size=2))


def test_the_trainer_learns_on_a_pool_and_the_policy_deploys(tmp_path):
    def make(n):
        return envpool.make_gymnasium("CartPole-v1", num_envs=n, seed=7)

    config = TrainConfig("pool", steps=20_000, eval_every=20_000, out=tmp_path)
    with Trainer(config, env=make) as trainer:
        assert trainer.train()["eval_return"] > 150
    assert load_policy(tmp_path).act([0, 0, 0.1, 1]) == 1
