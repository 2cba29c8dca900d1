"""Envs and data as they come from users and from other libraries."""

import importlib
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict import TensorDict, lazy_stack

from pipeline import transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import (
    GymEnv,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    TensorEnv,
    TransformedEnv,
    atari,
    to_gymnasium,
)
from pipeline.specs import Categorical
from pipeline.train import TrainConfig, Trainer, load_policy
from tests.tensor_toys import SAME_STEP, Counters, on_tensors, play
from tests.toys import Counting, Opaque, Sampling, assert_same

BATCHES = {
    "serial": lambda makers, **options: SerialEnv(
        2, [lambda m=m: GymWrapper(m(), **options) for m in makers]
    ),
    **{
        mode.name: lambda makers, mode=mode, **options: GymWrapper(
            SyncVectorEnv(makers, autoreset_mode=mode), **options
        )
        for mode in AutoresetMode
    },
}


def with_strings():
    steps = GymEnv("CartPole-v1").rollout(2).unbind(0)
    return torch.stack(
        [step.clone().set_non_tensor("note", note) for step, note in zip(steps, "ab")]
    )


def test_a_string_that_differs_by_step_is_kept_or_refused_by_key():
    assert list(T.RewardClipping(-1, 1)(with_strings())["note"]) == ["a", "b"]
    with pytest.raises(TypeError, match="'note'"):
        ReplayBuffer(9).extend(with_strings())
    env = SerialEnv(2, Counting)
    with pytest.raises(TypeError, match="'note'"):
        env.rollout(1, lambda root: env.rand_action(root).set("note", with_strings().get("note")))


def test_a_key_that_only_some_steps_have_is_refused():
    data = lazy_stack([TensorDict(x=torch.ones(1), y=torch.ones(1)), TensorDict(x=torch.ones(1))])
    for use in T.VecNorm(), ReplayBuffer(9).extend:
        with pytest.raises(ValueError, match="Only some .* have 'y'"):
            use(data)


def test_stepping_one_tensordict_again_renews_its_root():
    env = GymWrapper(Counting(length=99))
    data = env.rand_action(env.reset()).set("mine", torch.tensor(5))
    for _ in range(10):
        env.step(data)
    assert (data["observation"], data["next", "observation"], data["mine"]) == (10, 11, 5)


class Reporting(Counting):
    def reset(self, **options):
        return super().reset(**options)[0], {"level": self.episode, "share": 1}

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"share": 0.5} | ({"is_success": np.bool_(True)} if results[2] else {})


def test_info_comes_through_to_gymnasium():
    env = to_gymnasium(TransformedEnv(Reporting(), T.VecNorm()))
    assert env.reset()[1] == {"level": 0, "share": 1}
    assert [env.step(0)[4] for _ in range(2)] == [
        {"share": 0.5},
        {"share": 0.5, "is_success": True},
    ]


@pytest.mark.parametrize("kind", [*BATCHES, "workers"])
def test_info_comes_through_a_batch_as_from_a_vector_env(kind):
    makers = [Reporting, lambda: Reporting(length=9)]
    batch = ParallelEnv(2, makers, 1) if kind == "workers" else BATCHES[kind](makers)
    env = to_gymnasium(TransformedEnv(batch, T.VecNorm()))
    assert env.reset()[1]["level"].tolist() == [0, 0]
    assert env.step(np.zeros(2, int))[4].keys() == {"share", "_share"}
    info = env.step(np.zeros(2, int))[4]
    env.close()
    assert (
        info["final_info"]["is_success"].tolist() == info["_final_info"].tolist() == [True, False]
    )
    assert (info["level"][0], info["_level"].tolist()) == (1, [True, False])
    if kind != "SAME_STEP":  # There, Gymnasium has made an int of the second row's share.
        assert info["share"].tolist() == [1, 0.5]


def test_info_comes_through_from_a_tensor_simulator():
    env = to_gymnasium(TensorEnv(Counters(SAME_STEP)))
    env.reset()
    info = [env.step(np.zeros((2, 1), np.float32))[4] for _ in range(2)][1]
    assert (info["t"].tolist(), info["final_info"]["t"].tolist()) == ([0, 2], [2, 0])


def test_a_vector_env_that_declares_no_mode_has_to_be_given_one():
    def undeclared():
        env = Opaque(
            [lambda: gym.wrappers.TransformObservation(Counting(), np.copy, None)], SAME_STEP
        )
        env.metadata = {}
        return env

    with pytest.raises(ValueError, match="Pass autoreset_mode"):
        GymWrapper(undeclared())
    with pytest.raises(ValueError, match='autoreset_mode="same_step"'):
        play(GymWrapper(undeclared(), autoreset_mode="next_step"), 3)
    data = play(GymWrapper(undeclared(), autoreset_mode=AutoresetMode.SAME_STEP), 3)
    assert data["next", "observation"].flatten().tolist() == [2, 3, 12]
    assert data["next", "reward"].flatten().tolist() == [1, 2, 1]


def test_an_async_env_without_shared_memory_gives_true_steps():
    makers = [Counting, lambda: Counting(length=3)]
    with GymWrapper(AsyncVectorEnv(makers, shared_memory=False)) as env:
        for _ in range(2):  # The second begins with a full reset of an episode that has ended.
            data = play(env, 6)
            assert data["next", "reward"][..., 0].tolist() == [[1, 2] * 3, [1, 2, 3] * 2]
            assert torch.equal(data["next", "observation"], data["observation"] + 1)


def test_an_id_that_was_registered_again_means_the_same_in_workers(tmp_path, monkeypatch):
    plugin = "import gymnasium as gym\ngym.register('Plug-v0', 'tests.toys:Counting')\n"
    (tmp_path / "plug.py").write_text(plugin)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(gym.registry, "Plug-v0", None)
    del gym.registry["Plug-v0"]
    importlib.import_module("plug")
    for name in "Plug-v0", "CartPole-v1":
        again = gym.envs.registration.EnvSpec(name, "tests.toys:Counting", kwargs={"offset": 50})
        monkeypatch.setitem(gym.registry, name, again)
    makers = [
        lambda name=name: gym.make(name, disable_env_checker=True)
        for name in ("plug:Plug-v0", "Plug-v0", "CartPole-v1")
    ]
    with ParallelEnv(3, makers, workers=1) as env:
        assert env.reset()["observation"].flatten().tolist() == [51] * 3
    del sys.modules["plug"]


def test_the_atari_preset_takes_any_id_for_ales_vector_env():
    old = atari("PongNoFrameskip-v4", num_envs=2)
    new = atari("ALE/Pong-v5", num_envs=2, repeat_action_probability=0.0)
    assert_same(play(old, 20), play(new, 20))


def test_a_torchrl_transform_is_refused_by_name():
    torchrl = pytest.importorskip("torchrl.envs")

    class Mine(torchrl.RewardSum):
        pass

    for transform in torchrl.StepCounter(), Mine():
        with pytest.raises(TypeError, match="is from TorchRL"):
            T.Compose(transform)


class Boxed(Counting):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, np.array([reward]), np.array([terminated]), truncated, info


def test_a_reward_in_an_array_works_beside_plain_ones_and_with_frame_skip():
    assert (
        play(SerialEnv(2, [Boxed, Counting]), 3)["next", "reward"][..., 0].tolist()
        == [[1, 2, 1]] * 2
    )
    assert play(GymWrapper(Boxed(4), frame_skip=2), 2)["next", "reward"].tolist() == [[3], [7]]


@pytest.mark.parametrize("kind", BATCHES)
def test_a_numpy_bool_in_info_works_in_every_batch(kind):
    keys = {"is_success": Categorical(2, dtype=torch.bool)}
    data = play(BATCHES[kind]([Reporting, lambda: Reporting(3)], info_keys=keys), 3)
    assert data["next", "is_success"].int().tolist() == [[0, 1, 0], [0, 0, 1]]


class Overflowing(Counting):
    def __init__(self, shown=20):
        super().__init__()
        self.observation_space, self.shown = spaces.Dict(total=spaces.Discrete(19)), shown

    def observe(self):
        return {"total": self.shown if self.t == 2 else 0}


class OverflowingTensors(Counters):
    single_observation_space = spaces.MultiDiscrete([13])


@pytest.mark.parametrize("shown", [19, -1])
@pytest.mark.parametrize("kind", BATCHES)
def test_a_choice_outside_its_space_is_refused_by_key(kind, shown):
    with pytest.raises(ValueError, match="'total' a value outside the space"):
        play(BATCHES[kind]([lambda: Overflowing(0), lambda: Overflowing(shown)]), 2)
    with pytest.raises(ValueError, match="'total' a value outside the space"):
        play(GymWrapper(Overflowing(shown), categorical_action_encoding=False), 2)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_tensor_simulators_choice_outside_its_space_is_refused_too(mode):
    for wrap in lambda env: env, on_tensors:
        with pytest.raises(ValueError, match="'observation' is outside the space.*row 0"):
            play(wrap(TensorEnv(OverflowingTensors(mode))), 5)


class OldStep(Counting):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class OldReset(Counting):
    observation_space = spaces.Box(0, 1, (2,))

    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32)  # It would unpack, into two numbers.


class OldSeeding(Counting):
    def reset(self):
        return self.observe()


@pytest.mark.parametrize("old", [OldStep, OldReset, OldSeeding])
def test_the_old_gym_api_is_named_with_the_way_over(old):
    for wrap in (
        GymWrapper,
        lambda env: GymWrapper(env, frame_skip=2),
        lambda env: SerialEnv(1, lambda: env),
    ):
        with pytest.raises((TypeError, ValueError), match="old Gym API.*shimmy"):
            wrap(old()).rollout(1)


def worded():
    entries = {"image": spaces.Box(0, 1, (2,)), "mission": spaces.Text(9)}
    return Sampling(spaces.Dict(**entries, agent=spaces.Dict(entries)))


def test_observation_keys_leave_out_what_no_tensor_holds(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="'mission'.*observation_keys="):
        GymWrapper(worded())
    with pytest.raises(KeyError, match=r"observation_keys.*\['imgae'\]"):
        GymWrapper(worded(), observation_keys=["imgae"])
    for env in worded(), SyncVectorEnv([worded] * 2, autoreset_mode=SAME_STEP):
        wrapped = GymWrapper(env, observation_keys=["image", ("agent", "image")])
        assert set(wrapped.specs.observation_keys) == {"image", ("agent", "image")}
        assert play(wrapped, 20)["next", "agent", "image"].shape[-1] == 2
    monkeypatch.setitem(
        gym.registry, "Worded-v0", gym.envs.registration.EnvSpec("Worded-v0", worded)
    )
    options = {"env_kwargs": {"observation_keys": ["image"]}, "out": tmp_path}
    with Trainer(TrainConfig("Worded-v0", steps=16, envs=2, **options)) as trainer:
        trainer.train()
    assert load_policy(tmp_path).act(worded().reset()[0]) in (0, 1)
