"""Sums over time stop where one rollout is joined to another."""

import pytest
import torch

from pipeline.envs import GymWrapper, TransformedEnv
from pipeline.objectives import (
    GAE,
    generalized_advantage_estimate,
    n_step_transitions,
    reward_to_go,
    trajectory_ids,
)
from tests.toys import Counting

KEY = "observation"


def advantages(data):
    data["state_value"], data["next", "state_value"] = (
        torch.full((len(data), 1), value) for value in (0.0, 8.0)
    )
    return GAE(0.5, 1.0, None)(data)["advantage"].flatten().tolist()


def test_each_of_two_joined_rollouts_bootstraps_at_its_own_end():
    env = GymWrapper(Counting(9))
    joined = torch.cat([env.rollout(2), env.rollout(2)])
    assert advantages(joined) == [5 + 6 / 2, 6] * 2
    assert reward_to_go(joined).flatten().tolist() == [3, 2] * 2
    assert trajectory_ids(joined).flatten().tolist() == [0, 0, 1, 1]
    assert n_step_transitions(joined, 3, 1.0)["next", "reward"].flatten().tolist() == [3, 2] * 2


def test_a_rollout_that_goes_on_from_another_has_no_seam():
    env = GymWrapper(Counting(9))
    joined = torch.cat([env.rollout(1), env.rollout(2, auto_reset=False)])
    assert reward_to_go(joined).flatten().tolist() == [6, 5, 3]


def test_the_index_shows_a_seam_that_the_observations_hide():
    env = TransformedEnv(Counting(9), lambda data: data.set(KEY, data[KEY] * 0), keep_raw=True)
    assert advantages(torch.cat([env.rollout(1), env.rollout(1)])) == [5, 5]


def test_entries_that_were_made_for_each_side_apart_make_no_seam():
    data = GymWrapper(Counting(9)).rollout(4)
    data["crop"], data["next", "crop"] = torch.arange(8.0).reshape(2, 4, 1)
    data["cost"], data["next", "cost"] = torch.zeros(4), torch.tensor([0.0, 1, 0, 0])
    data["next", KEY][1] *= 1 + 1e-6
    assert reward_to_go(data).flatten().tolist() == [10, 9, 7, 4]


def test_plain_tensors_that_do_not_show_their_time_dimension_ask_for_it():
    zero, no = torch.zeros(2, 3), torch.zeros(2, 3, dtype=torch.bool)
    arguments = 1.0, 1.0, zero, zero, zero + 1, no, no
    with pytest.raises(ValueError, match="time_dim"):
        generalized_advantage_estimate(*arguments)
    assert generalized_advantage_estimate(*arguments, time_dim=1)[0].tolist() == [[3, 2, 1]] * 2
