import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv, to_gymnasium
from pipeline.transforms import CatFrames, Compose, InitTracker, Rename, StepCounter, VecNorm
from tests.toys import Sampling

NESTED = spaces.Dict(
    a=spaces.MultiDiscrete([2, 3]), b=spaces.Dict(c=spaces.MultiBinary(2), d=spaces.Discrete(3))
)
ENVS = {
    "stacked": lambda: TransformedEnv(GymEnv("CartPole-v1"), CatFrames(2, -1)),
    "several keys": lambda: TransformedEnv(
        GymEnv("Pendulum-v1"), Compose(VecNorm().freeze(), StepCounter(9), InitTracker())
    ),
    "one-hot": lambda: GymEnv("FrozenLake-v1", categorical_action_encoding=False),
    "nested": lambda: GymWrapper(Sampling(NESTED, NESTED, end_probability=0)),
    "rendered": lambda: GymEnv("CartPole-v1", render_mode="rgb_array"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_it_passes_gymnasiums_checker(make, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = to_gymnasium(make())
    assert isinstance(env, gym.Env)
    check_env(env)


def test_spaces_come_back_as_they_went_in():
    env = to_gymnasium(ENVS["nested"]())
    assert env.observation_space == env.action_space == NESTED


def test_spaces_follow_edits():
    ours = TransformedEnv(GymEnv("CartPole-v1"), Rename("observation", [("a", "b")]))
    env = to_gymnasium(ours)
    env.reset(seed=0)
    assert env.observation_space == gym.make("CartPole-v1").observation_space
    ours.transform.extend([CatFrames(4, -1), StepCounter()])
    assert env.observation_space["a"]["b"].shape == (16,)
    assert env.step(0)[0] in env.observation_space


@pytest.mark.parametrize("native", [False, True])
def test_a_batch_steps_like_gymnasiums_own_vector_env(native):
    if native:
        ours, peer = GymEnv("CartPole-v1", num_envs=3), gym.make_vec("CartPole-v1", 3)
    else:
        makers = [lambda: gym.make("CartPole-v1")] * 3
        ours = SerialEnv(3, makers)
        peer = gym.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    env, ends = to_gymnasium(ours), 0
    assert env.metadata["autoreset_mode"] == peer.metadata["autoreset_mode"]
    assert (env.observation_space, env.action_space) == (peer.observation_space, peer.action_space)
    assert np.array_equal(env.reset(seed=0)[0], peer.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(2, size=(60, 3)):
        (*got, info), (*expected, peer_info) = env.step(action), peer.step(action)
        assert all(map(np.array_equal, got, expected))
        assert all(map(np.array_equal, info.get("final_obs", ()), peer_info.get("final_obs", ())))
        assert ("final_obs" in info) == ("final_obs" in peer_info)
        ends += got[2].sum()
    assert ends > 3


def test_stable_baselines3_learns_cartpole_through_it():
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    env = to_gymnasium(TransformedEnv(GymEnv("CartPole-v1"), Compose(VecNorm(), CatFrames(2, -1))))
    model = PPO(
        "MlpPolicy", env, n_steps=512, batch_size=128, learning_rate=1e-3, seed=0, device="cpu"
    )
    mean, _ = evaluate_policy(model.learn(6000), env, 3, warn=False)
    assert mean > 100  # A random policy gets about 22.
