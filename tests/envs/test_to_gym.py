import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv, to_gymnasium
from pipeline.transforms import CatFrames, Compose, InitTracker, Rename, StepCounter, VecNorm
from tests.toys import Counting, Sampling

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


@pytest.mark.slow
def test_stable_baselines3_learns_cartpole_through_it():
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    env = to_gymnasium(TransformedEnv(GymEnv("CartPole-v1"), Compose(VecNorm(), CatFrames(2, -1))))
    model = PPO(
        "MlpPolicy", env, n_steps=512, batch_size=128, learning_rate=1e-3, seed=0, device="cpu"
    )
    mean, _ = evaluate_policy(model.learn(6000), env, 3, warn=False)
    assert mean > 100  # A random policy gets about 22.


@pytest.mark.parametrize("compiled", [False, True])
def test_writing_into_an_observation_changes_no_history(compiled):
    env = TransformedEnv(Counting(length=9), CatFrames(2, -1))
    wrapped = to_gymnasium(env.compile(backend="eager") if compiled else env)
    wrapped.reset()[0][:] = -1
    observation, reward, terminated, truncated, _ = wrapped.step(0)
    assert observation.tolist() == [1, 2]
    assert [type(each) for each in (reward, terminated, truncated)] == [float, bool, bool]
    observation[:] = -1
    assert wrapped.step(0)[0].tolist() == [2, 3]


def test_a_bad_action_and_a_step_after_the_end_are_refused():
    wrapped = to_gymnasium(GymEnv("CartPole-v1", max_episode_steps=1))
    wrapped.reset(seed=0)
    with pytest.raises(ValueError, match="'action' is 2, which is outside"):
        wrapped.step(2)
    assert wrapped.step(1)[3]
    with pytest.raises(RuntimeError, match="The episode has ended"):
        wrapped.step(1)


class Overriding(TransformedEnv):
    def reset(self, *args, **kwargs):
        return super().reset(*args, **kwargs).apply(lambda x: x.fill_(1))

    def step(self, data):
        return super().step(data).set_(("next", "reward"), data["action"][..., None] + 5.0)

    def step_and_maybe_reset(self, data):
        data, root = super().step_and_maybe_reset(data)
        data["next", "reward"] += 10
        return data, root.set("observation", -root["observation"].abs())


def test_a_subclass_is_driven_through_its_own_methods():
    env = to_gymnasium(Overriding(GymEnv("CartPole-v1")))
    assert env.reset()[0].tolist() == env.reset(seed=0)[0].tolist() == [1] * 4
    assert [env.step(action)[1] for action in (0, 1)] == [5, 6]


def test_a_subclass_with_a_batch_is_driven_through_its_own_methods():
    env = to_gymnasium(Overriding(SerialEnv(2, lambda: GymEnv("CartPole-v1", max_episode_steps=1))))
    assert (env.reset(seed=0)[0] == 1).all()
    for _ in range(2):
        observation, reward, _, truncated, info = env.step(np.array([0, 1]))
        assert (observation < 0).all() and reward.tolist() == [11, 11] and truncated.all()
        assert [np.sign(final[1]) for final in info["final_obs"]] == [-1, 1]
        assert info["final_info"] == {}


def test_wrapper_attributes_reach_the_simulator():
    env = TransformedEnv(GymEnv("CartPole-v1"))
    wrapped = gym.wrappers.TimeLimit(to_gymnasium(env), 5)
    assert wrapped.set_wrapper_attr("gravity", 1.6)
    assert env.get_attr("gravity") == wrapped.get_wrapper_attr("gravity") == 1.6
    assert wrapped.has_wrapper_attr("gravity") and not wrapped.has_wrapper_attr("gravty")
    assert not wrapped.set_wrapper_attr("gravty", 1.6, force=False)
    assert wrapped.get_wrapper_attr("observation_space") is wrapped.observation_space


def test_a_vector_env_reaches_its_simulators_by_row():
    wrapped = to_gymnasium(SerialEnv(2, lambda: GymEnv("CartPole-v1")))
    wrapped.set_attr("gravity", [1.6, 3.7])
    assert wrapped.get_attr("gravity") == wrapped.call("get_wrapper_attr", "gravity") == (1.6, 3.7)
    assert to_gymnasium(GymEnv("CartPole-v1", num_envs=2)).get_attr("gravity") == (9.8, 9.8)
