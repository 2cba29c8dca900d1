import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, check_env_specs
from pipeline.specs import Categorical, OneHot, Unbounded
from tests.toys import Counting, Sampling, assert_same

SPACES = [
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(-np.inf, np.inf, (2, 3), np.float16),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Box(0, 60000, (2,), np.uint16),
    spaces.Box(-5, 5, (2,), np.int32),
    spaces.Box(0, 1, (3,), bool),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
    spaces.MultiBinary([2, 3]),
    spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=spaces.Box(0, 1, (2,)))]),
    spaces.Dict(
        a=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(4, start=2)]), b=spaces.Box(0, 1, ())
    ),
]


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_every_fixed_space_works_as_observation_and_action(space, one_hot):
    def make():
        return Sampling(space, space)

    settings = {"categorical_action_encoding": not one_hot}
    check_env_specs(GymWrapper(make(), **settings), seed=0)
    batches = [
        SerialEnv(2, lambda: GymWrapper(make(), **settings)),
        GymWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP), **settings),
    ]
    for env in batches:
        check_env_specs(env, seed=0)
    assert_same(*(env.rollout(15, break_when_any_done=False) for env in batches))
    assert data_equivalence(*(env.get_attr("observations") for env in batches))


def test_keys_follow_the_nesting_of_the_space():
    env = GymWrapper(Sampling(SPACES[-1], SPACES[-2]))
    root = env.reset(seed=0)
    seen = env.get_attr("observations")[-1]
    assert root["a", "0"].tolist() == seen["a"][0].tolist()
    assert root["a", "1"] == seen["a"][1] - 2
    assert env.action_spec.keys(True, True) == ["0", ("1", "a")]
    assert ("observation", "2") in GymEnv("Blackjack-v1").observation_spec


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_shifted_discrete_receives_its_own_numbers(one_hot):
    simulator = Counting(9, action_space=spaces.Discrete(3, start=-1))
    env = GymWrapper(simulator, categorical_action_encoding=not one_hot)
    assert env.action_spec == (OneHot(3, dtype=torch.int64) if one_hot else Categorical(3))
    root = env.reset()
    for action in torch.eye(3) if one_hot else torch.arange(3):
        env.step(root.set("action", action))
    assert simulator.actions == [-1, 0, 1]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(3),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_without_a_fixed_shape_is_named_with_its_key(space):
    with pytest.raises(TypeError, match=rf"{type(space).__name__} space.*\('outer', 'odd'\)"):
        GymWrapper(Sampling(spaces.Dict(outer=spaces.Dict(odd=space))))


@pytest.mark.parametrize("name", ["reward", "done", "next", "action"])
def test_an_observation_cannot_take_a_reserved_name(name):
    with pytest.raises(ValueError, match=name):
        GymWrapper(Sampling(spaces.Dict({name: spaces.Discrete(2)})))


def test_a_simulator_that_breaks_its_space_is_refused():
    simulator = Counting()
    simulator.observation_space = spaces.Box(0, 9, (2,))
    with pytest.raises(ValueError, match=r"'observation' with shape \(1,\).*\(2,\)"):
        GymWrapper(simulator).reset()


def newest(*families):
    found = [s for s in gym.registry.values() if any(f in str(s.entry_point) for f in families)]
    return sorted({spec.name: spec.id for spec in sorted(found, key=lambda s: s.version)}.values())


@pytest.mark.parametrize(
    "id", [*newest("classic_control", "toy_text", "envs.mujoco"), "ALE/Pong-v5"]
)
@pytest.mark.parametrize("num_envs", [None, 2])
def test_gymnasiums_own_envs_fit_their_specs(id, num_envs):
    with GymEnv(id, num_envs=num_envs) as env:
        check_env_specs(env, seed=0)
        assert env.batch_size == ((2,) if num_envs else ())


@pytest.mark.parametrize("num_envs", [None, 2])
def test_an_info_entry_that_is_an_int_at_reset_keeps_its_fractions(num_envs):
    env = GymEnv("FrozenLake-v1", info_keys=["prob"], num_envs=num_envs)
    data = env.rollout(30, break_when_any_done=False)
    assert (data["prob"][..., 0] == 1).all()
    torch.testing.assert_close(data["next", "prob"], torch.full_like(data["prob"], 1 / 3))


class Reporting(Counting):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": {"total": self.t / 2}} if self.t == self.length else {}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_info_entry_is_zero_where_it_is_missing(mode):
    makers, keys = [lambda: Reporting(1), lambda: Reporting(3)], {("cost", "total"): Unbounded(())}
    if mode is None:
        env = SerialEnv(
            2, [lambda make=make: GymWrapper(make(), info_keys=keys) for make in makers]
        )
    else:
        env = GymWrapper(SyncVectorEnv(makers, autoreset_mode=mode), info_keys=keys)
    data = env.rollout(4, break_when_any_done=False)
    assert data["next", "cost", "total"].tolist() == [[0.5] * 4, [0, 0, 1.5, 0]]
    assert not data["cost", "total"].any()


def test_an_info_entry_that_is_unknown_or_would_be_rounded_is_refused():
    with pytest.raises(KeyError, match="no 'cost'.*give its spec"):
        GymWrapper(Reporting(), info_keys="cost")
    env = GymWrapper(Reporting(1), info_keys={("cost", "total"): Unbounded((), dtype=torch.int64)})
    with pytest.raises(ValueError, match="0.5.*int64"):
        env.rollout(1)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_pixels_are_the_rendered_frame(num_envs, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    peer = gym.make("CartPole-v1", render_mode="rgb_array")
    peer.reset(seed=0)
    with GymEnv("CartPole-v1", from_pixels=True, num_envs=num_envs) as env:
        pixels = env.reset(seed=0)["pixels"]
        assert np.array_equal(pixels[0] if num_envs else pixels, peer.render())
        check_env_specs(env, steps=2)


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    data = GymWrapper(Counting(5), frame_skip=3).rollout(9)
    assert data["next", "reward"].flatten().tolist() == [1 + 2 + 3, 4 + 5]
    assert GymEnv("CartPole-v1", num_envs=2, frame_skip=2).rollout(1)[
        "next", "reward"
    ].tolist() == [[[2]], [[2]]]


def test_frame_skip_replaces_the_skip_of_an_atari_env():
    data = GymEnv("ALE/Pong-v5", frame_skip=2, info_keys="episode_frame_number").rollout(2)
    assert data["next", "episode_frame_number"].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("id", "module", "extra"),
    [("ALE/Pong-v5", "ale_py", "atari"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_a_missing_extra_is_named(id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=rf"rl-pipeline\[{extra}\]"):
        GymEnv(id)
