import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack
from torch.testing import assert_close

from pipeline.objectives import (
    GAE,
    n_step_transitions,
    reward_to_go,
    sarsa_transitions,
    trajectory_ids,
)

FUNCTIONS = {
    "n_step": lambda data: n_step_transitions(data, 3, 0.5),
    "reward_to_go": lambda data: reward_to_go(data, 0.5),
    "ids": trajectory_ids,
    "sarsa": lambda data: sarsa_transitions(data, 0.5),
}
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
scripts = st.integers(1, 9).flatmap(
    lambda n: st.lists(st.text("...XTf", min_size=n, max_size=n), min_size=1, max_size=3)
)


def rollout(*script):
    """One string per env: "." goes on, "X" terminates, "T" is truncated, "f" is a filler."""

    def where(marks):
        return torch.tensor([[[mark in marks] for mark in row] for row in script])

    count = torch.arange(1, len(script) * len(script[0]) + 1).reshape(len(script), -1, 1)
    reward = count.float().masked_fill(where("f"), math.nan)
    after = {"camera": {"image": count[..., None].repeat(1, 1, 2, 2)}, "reward": reward}
    after |= {"done": where("XT"), "terminated": where("X"), "truncated": where("T")}
    root = {"action": count[..., 0], "next": after, "raw": {"next": {"reward": 2 * count}}}
    if where("f").any():
        root["valid"] = ~where("f")
    return TensorDict(root, count.shape[:2], names=[None, "time"])


def steps_ahead(script):
    """For each real step: its env, its time, and the times left in its episode."""
    for env, row in enumerate(script):
        for start in range(len(row)):
            times = []
            for t in range(start, len(row)):
                if row[t] != "f":
                    times.append(t)
                if row[t] != ".":
                    break
            if times:
                yield env, start, times


def listed(column):
    return column.flatten().tolist()


def test_n_step_bootstraps_after_truncation_and_the_rollout_but_not_termination():
    steps = n_step_transitions(rollout("..X.Tf.."), 2, gamma=0.5)
    assert listed(steps["next", "reward"]) == [2, 3.5, 3, 6.5, 5, 0, 11, 8]
    assert listed(steps["discount"]) == [0.25, 0, 0, 0.25, 0.5, 0, 0.25, 0.5]
    assert listed(steps["steps_to_next_obs"]) == [2, 2, 1, 2, 1, 0, 2, 1]
    assert listed(steps["next", "camera", "image"][..., 0, 0]) == [2, 3, 3, 5, 5, 6, 8, 8]


@seeded
@given(script=scripts, n_steps=st.integers(1, 12), gamma=st.sampled_from([0.0, 0.9, 1.0]))
def test_n_step_transitions_equal_a_step_by_step_walk(script, n_steps, gamma):
    data = rollout(*script)
    steps = n_step_transitions(data, n_steps, gamma)
    assert steps.names == steps["next"].names == [None, "time"]
    assert (steps["raw"] == data["raw"]).all()
    for env, t, times in steps_ahead(script):
        span, step = times[:n_steps], steps[env, t]
        total = sum(gamma**k * data["next", "reward"][env, u] for k, u in enumerate(span))
        discount = 0 if script[env][span[-1]] == "X" else gamma ** len(span)
        assert_close(step["next", "reward"], total)
        assert step["discount"].item() == pytest.approx(discount)
        assert (step["next"] == data["next"][env, span[-1]]).exclude("reward").all()


@seeded
@given(script=scripts, bootstrap=st.booleans())
def test_reward_to_go_equals_a_step_by_step_sum(script, bootstrap):
    data = rollout(*script)
    reward = data["next", "reward"]
    next_value = (10 * reward).masked_fill(data["next", "terminated"], math.nan)
    expected = torch.zeros_like(reward)
    for env, t, times in steps_ahead(script):
        expected[env, t] = sum(0.9**k * reward[env, u] for k, u in enumerate(times))
        if bootstrap and script[env][times[-1]] != "X":
            expected[env, t] += 0.9 ** len(times) * next_value[env, times[-1]]
    assert_close(reward_to_go(data, 0.9, next_value=next_value if bootstrap else None), expected)


def test_reward_to_go_sums_any_key_and_is_undiscounted_by_default():
    data = rollout("..T.").set(("next", "cost"), torch.ones(1, 4, 1, dtype=torch.int64))
    assert listed(reward_to_go(data, reward_key="cost")) == [3, 2, 1, 1]


@seeded
@given(script=scripts)
def test_steps_share_an_id_exactly_when_they_share_an_episode(script):
    expected = torch.full((len(script), len(script[0]), 1), -1)
    episodes = itertools.groupby(steps_ahead(script), key=lambda step: (step[0], step[2][-1]))
    for number, (_, steps) in enumerate(episodes):
        for env, t, _ in steps:
            expected[env, t] = number
    assert_close(trajectory_ids(rollout(*script)), expected)


def test_sarsa_never_takes_an_action_from_a_filler_or_another_episode():
    steps = sarsa_transitions(rollout(".X.Tf..", "......X"), gamma=0.5)
    assert steps["next", "action"].tolist() == [[2, 2, 4, 4, 5, 7, 7], [9, 10, 11, 12, 13, 14, 14]]
    assert listed(steps["discount"]) == [0.5, 0, 0.5, 0.5, 0, 0.5, 0.5] + [0.5] * 6 + [0]
    assert listed(steps["target_valid"]) == [1, 1, 1, 0, 0, 1, 0] + [1] * 7


def test_sarsa_shifts_every_part_of_a_dict_action():
    data = rollout("..T")
    data["agent", "move"] = {"gear": data["action"], "push": torch.eye(3)[None]}
    move = sarsa_transitions(data, 0.5, action_key=("agent", "move"))["next", "agent", "move"]
    assert move["gear"].tolist() == [[2, 3, 3]]
    assert move["push"].tolist() == [[[0, 1, 0], [0, 0, 1], [0, 0, 1]]]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_layout_of_the_batch_does_not_matter(name):
    function, data = FUNCTIONS[name], rollout(".X.Tf.", "...X..").apply(torch.nan_to_num)
    expected = function(data)
    assert (function(data.permute(1, 0)).transpose(0, 1) == expected).all()
    assert (function(data[None])[0] == expected).all()
    assert (function(data[0]) == expected[0]).all()
    assert (function(lazy_stack(list(data))) == expected).all()
    assert function(data.to("meta")).shape == expected.shape


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_input_is_unchanged(name):
    data = rollout(".X..T.")
    before = data.clone()
    FUNCTIONS[name](data)
    assert (data == before).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_flattened_or_incomplete_data_is_refused(name):
    with pytest.raises(ValueError, match='"time"'):
        FUNCTIONS[name](rollout("..", "..").reshape(-1))
    with pytest.raises(KeyError, match="'next', 'done'"):
        FUNCTIONS[name](rollout("..").exclude(("next", "done")))


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), GAE(0.9, 0.9, None)])
def test_overlapping_n_step_transitions_are_not_taken_for_single_steps(function):
    with pytest.raises(ValueError, match="single steps"):
        function(n_step_transitions(rollout("..."), 2, 0.5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: n_step_transitions(d, 0, 0.9), ValueError, "n_steps must be at least 1"),
        (lambda d: n_step_transitions(d, 0.9, 3), TypeError, "n_steps must be an integer"),
        (lambda d: reward_to_go(d, 2), ValueError, "gamma"),
        (lambda d: reward_to_go(d, next_value=torch.zeros(1, 3)), ValueError, "next_value"),
        (lambda d: sarsa_transitions(d, 0.9, action_key="act"), KeyError, "action_key"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call(rollout("..."))
