import gc
import weakref

import gymnasium as gym
import pytest
import torch

from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.envs.base import core_of
from pipeline.transforms import (
    ActionScaling,
    CatFrames,
    Compose,
    Exclude,
    LastAction,
    ObservationNorm,
    Rename,
    RewardSum,
    StepCounter,
    VecNorm,
)
from tests.toys import Counting, assert_same

KEY = ("some", "obs")


def stepped(env, steps=3):
    root = env.reset()
    for _ in range(steps):
        root = env.step_and_maybe_reset(env.rand_action(root))[1]
    return root


def main_env():
    stack = CatFrames(N=4, dim=-1, in_keys=[KEY], out_keys=["stacked"])
    chain = Compose(Rename(["observation"], [KEY]), VecNorm([KEY]), stack, Exclude(KEY))
    return TransformedEnv(GymEnv("CartPole-v1"), chain)


def test_swapping_a_transform_changes_the_spec_and_the_current_root():
    env = main_env()
    env.rollout(200, break_when_any_done=False)
    assert env.observation_spec is env.observation_spec
    count = env.transform[1].statistics.count(KEY)
    env.transform[2] = CatFrames(N=2, dim=-1, in_keys=[KEY], out_keys=["stacked"])
    assert env.observation_spec["stacked"].shape == env.observe()["stacked"].shape == (8,)
    assert env.transform[1].statistics.count(KEY) == count


def test_the_first_step_after_an_edit_replaces_observations_and_keeps_the_policys_keys():
    env = TransformedEnv(Counting(9), Rename("observation", [KEY]))
    root = stepped(env).update({"action": 0, "log_prob": -1.0})
    env.transform[:] = [CatFrames(3, -1)]
    data = env.step(root)
    assert data["observation"].tolist() == [4, 4, 4]
    assert data["next", "observation"].tolist() == [4, 4, 5]
    assert set(data.keys()) == {
        "observation",
        "action",
        "log_prob",
        "next",
        "done",
        "terminated",
        "truncated",
    }


def test_an_action_from_before_an_edit_is_checked_against_the_new_spec():
    env = TransformedEnv(Counting(9, action_space=gym.spaces.Box(-5, 5, (1,))))
    root = stepped(env).set("action", torch.tensor([3.0]))
    env.append_transform(ActionScaling())
    with pytest.raises(ValueError, match="outside its spec"):
        env.step(root)
    env.step(root.set("action", torch.tensor([0.5])))
    assert env.get_attr("actions")[-1].tolist() == [2.5]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda env: env.append_transform(RewardSum()), [2, 3, 4]),
        (lambda env: env.insert_transform(0, StepCounter()), [2, 3, 4]),
        (lambda env: env.transform.append(env.transform.pop()), [2, 3, 4]),
        (lambda env: env.base_env.append_transform(RewardSum()), [2, 3, 4]),
        (lambda env: env.empty_cache(), [2, 3, 4]),
        (lambda env: env.insert_transform(0, ObservationNorm(0, 2)), [8, 8, 8]),
        (lambda env: env.base_env.append_transform(ObservationNorm(0, 2)), [8, 8, 8]),
        (lambda env: env.insert_transform(0, lambda data: data), [4, 4, 4]),
        (lambda env: env.transform.append(env.transform.pop().clone()), [4, 4, 4]),
        (lambda env: setattr(env.transform[0], "N", 2), [4, 4]),
    ],
)
def test_history_survives_just_the_edits_that_leave_its_inputs_alone(edit, expected):
    env = TransformedEnv(TransformedEnv(Counting(9)), CatFrames(3, -1, "observation"))
    stepped(env)
    edit(env)
    assert env.observe()["observation"].tolist() == expected
    assert env.rand_step()["next", "observation"].tolist()[:-1] == expected[1:]


def test_a_new_last_action_shows_the_action_just_taken():
    env = TransformedEnv(Counting(9))
    env.step(env.reset().set("action", torch.tensor(1)))
    assert env.append_transform(LastAction()).observe()["last_action"] == 1


def test_a_chain_that_does_not_resolve_loses_nothing():
    env = TransformedEnv(Counting(9), CatFrames(3, -1))
    root = stepped(env)
    env.append_transform(VecNorm(["absent"]))
    for use in env.observe, env.reset, env.rand_step, lambda: env.observation_spec:
        with pytest.raises(KeyError, match=r"VecNorm at position 1.*'absent'.*\['observation'"):
            use()
    assert "Not resolved" in repr(env)
    env.transform.pop()
    assert_same(env.observe(), root)


def test_statistics_that_no_longer_fit_are_not_dropped_silently():
    env = TransformedEnv(Counting(9), norm := VecNorm())
    stepped(env)
    env.insert_transform(0, CatFrames(2, -1))
    with pytest.raises(ValueError, match=r"reset_stats\(\)"):
        env.observe()
    assert norm.loc["observation"].tolist() == [2.5]
    norm.reset_stats()
    env.rand_step()
    assert norm.loc["observation"].tolist() == [4, 5]


def test_an_edit_during_a_rollout_that_changes_the_specs_is_refused():
    env = TransformedEnv(Counting(9))

    def policy(data):
        env.append_transform(CatFrames(2, -1))
        return data.set("action", torch.tensor(0))

    with pytest.raises(ValueError, match="during a rollout"):
        env.rollout(3, policy)


def test_a_replaced_chain_is_free_and_a_slice_can_take_its_place():
    env = main_env()
    old = env.transform
    env.transform = old[:2]
    assert env.transform is old and env.observation_spec[KEY].shape == (4,)
    env.transform = None
    assert "observation" in env.observation_spec
    assert KEY in TransformedEnv(GymEnv("CartPole-v1"), old).reset()


def test_an_env_lets_go_of_the_transforms_that_were_removed():
    env = main_env()
    stepped(env)
    gone = weakref.ref(env.transform[2])
    env.transform[2] = CatFrames(2, -1, [KEY], "stacked")
    env.rand_step()
    gc.collect()
    assert gone() is None


def test_an_evaluation_env_follows_the_statistics_without_changing_them():
    env = main_env()
    evaluation = TransformedEnv(GymEnv("CartPole-v1"), env.transform.shared_copy(frozen=True))
    env.rollout(30, break_when_any_done=False)
    norm = env.transform[1]
    before = norm.loc[KEY]
    first = torch.tensor(gym.make("CartPole-v1").reset(seed=0)[0])
    expected = ((first - before) / norm.scale[KEY]).float().repeat(4)
    torch.testing.assert_close(evaluation.reset(seed=0)["stacked"], expected)
    evaluation.rollout(20)
    assert norm.loc[KEY].equal(before)


def test_the_state_of_nested_and_batched_chains_loads_whole_or_not_at_all():
    def make(*last):
        inner = SerialEnv(2, lambda: TransformedEnv(GymEnv("CartPole-v1"), VecNorm()))
        return TransformedEnv(inner, Compose(*last))

    source, target, other = make(VecNorm()), make(VecNorm()), make(CatFrames(2, -1), VecNorm())
    source.rollout(20, break_when_any_done=False)
    target.load_state_dict(source.state_dict())
    assert_same(target.reset(seed=0), source.reset(seed=0))
    before = other.state_dict()
    with pytest.raises(ValueError, match="another chain"):
        other.load_state_dict(source.state_dict())
    torch.testing.assert_close(other.state_dict(), before)


def test_edit_transforms_reaches_every_inner_chain_or_none():
    def make():
        return TransformedEnv(
            Counting(9), Compose(VecNorm(out_keys="z"), CatFrames(2, -1, "observation"))
        )

    env = TransformedEnv(SerialEnv(3, make), CatFrames(2, -1, "observation"))
    root, state, calls = stepped(env), env.state_dict(), []

    def fail_last(chain):
        chain.reset_stats()
        chain[1].N = 5
        chain.pop(0)
        calls.append(chain)
        if len(calls) == 3:
            raise RuntimeError("not this one")

    with pytest.raises(RuntimeError, match="not this one"):
        env.edit_transforms(fail_last)
    with pytest.raises(KeyError, match="absent"):
        env.edit_transforms(lambda chain: chain.append(Exclude("absent")))
    assert_same(env.observe(), root)
    torch.testing.assert_close(env.state_dict(), state)

    env.edit_transforms(lambda chain: chain.append(RewardSum()))
    assert env.rand_step()["next", "observation"].tolist() == [[3, 4, 4, 5]] * 3
    env.edit_transforms(lambda chain: chain.pop(1))
    assert env.observe()["observation"].tolist() == [[5, 5]] * 3


def test_printing_shows_what_each_stage_adds_changes_and_removes():
    lines = [line.strip() for line in str(main_env()).splitlines()]
    stages = [line for line in lines if line.startswith("[")]
    assert [line.split("(")[0] for line in stages] == [
        "[0] RenameTransform",
        "[1] VecNorm",
        "[2] CatFrames",
        "[3] ExcludeTransform",
    ]
    after = [lines[lines.index(stage) + 1] for stage in stages]
    assert after == [
        "- 'observation'",
        "~ ('some', 'obs'): Unbounded(shape=(4,), dtype=float32)",
        "+ 'stacked': Unbounded(shape=(16,), dtype=float32)",
        "- ('some', 'obs')",
    ]


def test_a_profile_covers_every_stage_and_leaves_the_statistics():
    env = TransformedEnv(main_env(), RewardSum())
    env.rollout(5)
    state = env.state_dict()
    seconds = env.profile(20)
    assert list(seconds)[:3] == ["base env", "base_env.[0] RenameTransform", "base_env.[1] VecNorm"]
    assert "[0] RewardSum" in seconds and min(seconds.values()) > 0
    torch.testing.assert_close(env.state_dict(), state)


@pytest.mark.parametrize(
    ("limit", "counts"), [(6, [5, 6]), (8, [5, 6, 7, 8]), (5, [5]), (2, [2])], ids=str
)
def test_a_step_counter_keeps_its_count_when_the_limit_changes(limit, counts):
    env = TransformedEnv(Counting(100), StepCounter(6))
    env.rollout(4)
    env.transform[0].max_steps = limit
    assert not env.observe()["done"] and env.observation_spec.is_in(env.observe())
    data = env.rollout(50, auto_reset=False)
    assert data["next", "step_count"].flatten().tolist() == counts


def test_assigning_a_setting_its_own_value_keeps_the_history():
    env = TransformedEnv(Counting(100), CatFrames(3, -1))
    env.rollout(2)
    env.transform[0].N = 3
    assert env.observe()["observation"].tolist() == [1, 2, 3]


def test_an_inner_env_lets_go_of_the_specs_from_before_its_edits():
    inner = TransformedEnv(Counting(100), CatFrames(1, -1))
    env, specs = TransformedEnv(inner), []
    for count in range(2, 8):
        inner.transform[0].N = count
        env.rollout(1, auto_reset=False)
        specs.append(weakref.ref(core_of(inner).layout))
    gc.collect()
    assert [ref() is not None for ref in specs] == [False] * 5 + [True]
