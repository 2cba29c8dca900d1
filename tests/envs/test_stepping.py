import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_interaction_type,
)

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv, check_env_specs, step_mdp
from pipeline.errors import EnvStateError
from pipeline.keys import flatten
from pipeline.transforms import CatFrames, Compose, VecNorm
from tests.toys import Counting, assert_same


def act(env, value=0):
    return env.observe().set("action", torch.full(env.batch_size, value))


def chain():
    return Compose(VecNorm(), CatFrames(3, -1))


ENVS = {
    "single": lambda: GymEnv("CartPole-v1"),
    "transformed": lambda: TransformedEnv(GymEnv("CartPole-v1"), chain(), keep_raw=True),
    "serial": lambda: TransformedEnv(SerialEnv(3, lambda: gym.make("CartPole-v1")), chain()),
    "chains inside": lambda: SerialEnv(2, ENVS["transformed"]),
    "two batch dimensions": lambda: TransformedEnv(SerialEnv(2, ENVS["serial"]), VecNorm()),
    "native": lambda: TransformedEnv(GymEnv("CartPole-v1", num_envs=3), chain(), keep_raw=True),
    "natives in a batch": lambda: SerialEnv(2, lambda: gym.make_vec("CartPole-v1", 2)),
    "on a named device": lambda: TransformedEnv(GymEnv("CartPole-v1", "cpu"), chain()),
}
every_env = pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)


def test_a_rollout_repeats_what_gymnasium_gives():
    env, peer = GymEnv("CartPole-v1"), gym.make("CartPole-v1")
    env.set_seed(3)
    data = env.rollout(80, break_when_any_done=False)
    assert data.names == ["time"]
    assert data["next", "done"].sum() >= 2
    observation, _ = peer.reset(seed=3)
    for step in data.unbind(0):
        assert step["observation"].tolist() == observation.tolist()
        observation, reward, terminated, truncated, _ = peer.step(step["action"].item())
        assert step["next", "observation"].tolist() == observation.tolist()
        assert step["next", "reward"].tolist() == [reward]
        assert step["next", "terminated"].tolist() == [terminated]
        assert not step["done"]
        if terminated or truncated:
            observation, _ = peer.reset()


@every_env
def test_data_fits_the_specs(make):
    env = make()
    check_env_specs(env, seed=0, steps=40)
    data = env.rollout(7, break_when_any_done=False)
    assert data.batch_size == (*env.batch_size, 7)
    assert env.observation_spec.is_in(data[..., 0]["next"])
    assert env.done_spec["truncated"].shape == env.reward_spec.shape == (*env.batch_size, 1)


@every_env
def test_stepping_by_hand_equals_a_rollout(make):
    env, twin = make(), make()
    env.set_seed(1)
    data = env.rollout(45, break_when_any_done=False)
    root, steps = twin.reset(seed=1), []
    for t in range(45):
        transition, root = twin.step_and_maybe_reset(root.set("action", data[..., t]["action"]))
        steps.append(transition)
    assert_same(torch.stack(steps, len(env.batch_size)), data)


@every_env
def test_two_short_rollouts_equal_one_long_one(make):
    env, twin = make(), make()
    env.set_seed(2), twin.set_seed(2)
    parts = [twin.rollout(n, break_when_any_done=False, auto_reset=False) for n in [1, 9] * 5]
    assert_same(torch.cat(parts, -1), env.rollout(50, break_when_any_done=False))


@every_env
def test_writing_into_returned_data_changes_nothing_else(make):
    env, twin = make(), make()
    twin.set_seed(0)
    expected = twin.rollout(40, break_when_any_done=False)
    root, kept = env.reset(seed=0), []
    for t in range(40):
        root["action"] = expected[..., t]["action"].clone()
        transition, spoiled = env.step_and_maybe_reset(root)
        for value in flatten(spoiled).values():
            value.fill_(1)
        kept.append(transition.clone())
        for value in flatten(transition).values():
            value.fill_(1)
        root = env.observe()
    assert_same(torch.stack(kept, len(env.batch_size)), expected)


@every_env
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("steps", [0, 27])
def test_a_copy_goes_on_like_the_original(make, duplicate, steps):
    env = make()
    env.set_seed(4)
    if steps:
        env.rollout(steps, break_when_any_done=False)
    twin = duplicate(env)
    results = [e.rollout(30, break_when_any_done=False, auto_reset=False) for e in (env, twin)]
    assert_same(*results)


def test_a_copied_mujoco_env_asks_for_a_reset_because_its_simulator_starts_anew():
    env = TransformedEnv(GymEnv("InvertedPendulum-v5"), VecNorm())
    env.reset()
    with pytest.raises(EnvStateError, match="reset"):
        copy.deepcopy(env).rand_step()


def test_each_step_keeps_its_own_values_when_the_env_reuses_one_array():
    data = GymWrapper(Counting(3)).rollout(9)
    assert data["observation"].flatten().tolist() == [1, 2, 3]
    assert data["next", "observation"].flatten().tolist() == [2, 3, 4]


def test_a_rollout_that_stops_early_grows_past_its_first_storage():
    data = SerialEnv(2, [lambda: Counting(700), lambda: Counting(900)]).rollout(10**12)
    assert data["observation"][1].flatten().tolist() == list(range(1, 701))
    assert data["observation"].is_contiguous()


def test_one_seed_gives_env_i_the_seed_plus_i():
    env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
    assert env.set_seed(7) == 11
    expected = [gym.make("CartPole-v1").reset(seed=7 + i)[0].tolist() for i in range(4)]
    assert env.reset()["observation"].tolist() == expected
    assert env.reset()["observation"].tolist() != expected


def test_a_partial_reset_leaves_the_other_rows_alone():
    makers = [lambda: Counting(5), lambda: Counting(5, offset=100)]
    env = TransformedEnv(
        SerialEnv(2, makers),
        Compose(norm := VecNorm(out_keys="z"), CatFrames(3, -1, "observation")),
    )
    env.reset()
    env.step(act(env))
    root = env.reset(TensorDict(_reset=torch.tensor([[True], [False]])), options={"level": 2})
    assert root["observation"].tolist() == [[11, 11, 11], [101, 101, 102]]
    assert norm.statistics.count("observation") == 5
    assert env.get_attr("options") == [{"level": 2}, None]
    assert_same(env.observe(), root)


@pytest.mark.parametrize(
    ("interaction", "choices"), [(None, {0, 1}), (InteractionType.MODE, {0})], ids=str
)
def test_a_policy_samples_unless_the_caller_says_otherwise(interaction, choices):
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 2)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(layer, ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
    )
    with set_interaction_type(interaction):
        data = GymEnv("CartPole-v1").rollout(50, actor, break_when_any_done=False)
    assert set(data["action"].tolist()) == choices
    torch.testing.assert_close(data["action_log_prob"], torch.full((50,), 0.5).log())
    assert not data["logits"].requires_grad


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (lambda td: td, KeyError, "no action 'action'"),
        (lambda td: torch.tensor(0), TypeError, "TensorDictModule"),
        (
            lambda td: td.update({"action": 0, "next": {"memory": 1.0}}),
            ValueError,
            "TensorDictPrimer",
        ),
        (
            lambda td: td.update({"action": 0, "x": torch.ones(int(td["observation"]))}),
            ValueError,
            "'x'.*step 1",
        ),
    ],
)
def test_a_policy_that_would_lose_data_is_refused(policy, error, message):
    with pytest.raises(error, match=message):
        GymWrapper(Counting(5)).rollout(3, policy)


@pytest.mark.parametrize(
    ("id", "action", "error", "message"),
    [
        ("CartPole-v1", torch.zeros(2, 1, dtype=torch.long), ValueError, r"shape \(2,\).*\(2, 1\)"),
        ("CartPole-v1", torch.tensor([0, 2]), ValueError, "outside its spec"),
        ("CartPole-v1", torch.tensor([0, -1]), ValueError, "outside its spec"),
        ("CartPole-v1", torch.tensor([0.5, 1.0]), TypeError, "integers"),
        ("Pendulum-v1", torch.zeros(2), ValueError, r"shape \(2, 1\)"),
        ("Pendulum-v1", torch.tensor([[0.0], [torch.nan]]), ValueError, "NaN"),
    ],
)
def test_a_bad_action_is_refused_before_anything_moves(id, action, error, message):
    env, twin = (TransformedEnv(SerialEnv(2, lambda: gym.make(id)), VecNorm()) for _ in range(2))
    root = env.reset(seed=0)
    twin.reset(seed=0)
    with pytest.raises(error, match=message):
        env.step(root.set("action", action))
    assert_same(env.rand_step(), twin.rand_step())


def test_an_action_may_have_another_width_or_a_gradient():
    env = GymWrapper(Counting(action_space=gym.spaces.Box(-1, 1, (1,))))
    env.step(env.reset().set("action", torch.tensor([0.5], dtype=torch.float64)))
    env.step(env.reset().set("action", torch.tensor([0.25], requires_grad=True)))
    assert [(a.item(), a.dtype) for a in env.get_attr("actions")] == [
        (0.5, np.float32),
        (0.25, np.float32),
    ]


@every_env
def test_a_step_before_the_first_reset_or_after_close_is_refused(make):
    with make() as env:
        action = env.full_action_spec.zero()
        with pytest.raises(EnvStateError, match="before its first reset"):
            env.step(action)
        env.reset()
        env.step(action)
    for use in env.reset, env.observe, lambda: env.step(action), lambda: env.rollout(1):
        with pytest.raises(EnvStateError, match="closed"):
            use()
    env.close()


def test_a_step_after_the_end_names_the_rows():
    env = SerialEnv(2, [lambda: Counting(5), lambda: Counting(1)])
    env.reset()
    done = env.step(act(env))["next", "done"]
    with pytest.raises(EnvStateError, match=r"ended in rows \[1\]"):
        env.step(act(env))
    env.reset(TensorDict(_reset=done))
    assert env.step(act(env))["next", "observation"].tolist() == [[3], [12]]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("poison", [102, 111])
def test_a_nan_names_its_key_and_row_and_leaves_the_statistics(inside, poison):
    norm = VecNorm(["observation"])
    makers = [lambda: Counting(9), lambda: Counting(1, offset=100, poison=poison)]
    if inside:
        env = SerialEnv(2, [lambda m=m: TransformedEnv(m(), norm.shared_copy()) for m in makers])
    else:
        env = TransformedEnv(SerialEnv(2, makers), norm)
    env.reset()
    with pytest.raises(ValueError, match="'observation'.*row 1"):
        env.step_and_maybe_reset(act(env))
    seen = {102: [1, 101, 2] if inside else [1, 101], 111: [1, 101, 2, 102]}[poison]
    assert norm.loc["observation"].item() == pytest.approx(np.mean(seen))
    with pytest.raises(EnvStateError, match="reset"):
        env.rand_step()
    assert env.reset()["observation"].isfinite().all()


def test_moving_the_base_env_directly_is_noticed():
    env = TransformedEnv(GymEnv("CartPole-v1"), CatFrames(2, -1))
    env.reset()
    env.base_env.rand_step()
    with pytest.raises(EnvStateError, match="inner env was moved"):
        env.rand_step()


def test_attributes_and_methods_are_reached_through_chains_and_batches():
    env = TransformedEnv(SerialEnv(2, lambda: TransformedEnv(GymEnv("CartPole-v1"))))
    env.set_attr("gravity", [1.0, 2.0])
    assert [simulator.gravity for simulator in env.get_attr("unwrapped")] == [1.0, 2.0]
    env.set_attr("gravity", 3.0)
    assert env.call("get_wrapper_attr", "gravity") == [3.0, 3.0]
    with pytest.raises(AttributeError, match="gravty"):
        env.set_attr("gravty", 1.0)
    with pytest.raises(ValueError, match="each of the 2 envs"):
        env.set_attr("gravity", [1.0])


def test_a_batch_refuses_envs_that_differ_or_are_one_object():
    with pytest.raises(
        ValueError, match=r"envs 0 and 1 'action' is Categorical\(n=2.*Categorical\(n=3"
    ):
        SerialEnv(2, [Counting, lambda: Counting(action_space=gym.spaces.Discrete(3))])
    one = Counting()
    with pytest.raises(ValueError, match="same env twice"):
        SerialEnv(2, lambda: one)


def test_step_mdp_gives_the_next_root_and_leaves_the_transition():
    env = TransformedEnv(Counting(5), keep_raw=True)
    transition = env.rand_step(env.reset().set("mine", torch.ones(1)))
    before = transition.clone()
    root = step_mdp(transition)
    assert_same(root.exclude("mine"), env.observe())
    assert "mine" in root
    assert "mine" not in step_mdp(transition, keep_other=False)
    assert {"action", "reward"} <= set(
        step_mdp(transition, exclude_action=False, exclude_reward=False).keys()
    )
    assert_same(transition, before)


def test_check_env_specs_names_a_key_that_breaks_its_bounds():
    liar = Counting()
    liar.observation_space = gym.spaces.Box(0, 2, (1,))
    with pytest.raises(AssertionError, match="'observation'.*outside"):
        check_env_specs(GymWrapper(liar))
