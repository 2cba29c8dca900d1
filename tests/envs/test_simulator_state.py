"""The values from set_attr and the statistics of Gymnasium's wrappers, from one env to another."""

import json
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from pipeline.envs import GymWrapper, ParallelEnv, SerialEnv, TensorEnv, TransformedEnv
from pipeline.envs.backends.source import source_of
from pipeline.envs.base import core_of
from pipeline.train.runs.saved_simulators import simulators_from_config, simulators_to_config
from tests.toys import Counting


def normalised():
    return NormalizeReward(NormalizeObservation(Counting(100)))


def around_a_vector_env(n):
    inner = SyncVectorEnv([lambda: Counting(100)] * n)
    return vector.NormalizeReward(vector.NormalizeObservation(inner))


BATCHES = {
    "serial": lambda n: SerialEnv(n, normalised),
    "chains": lambda n: SerialEnv(n, lambda: TransformedEnv(normalised())),
    "sync": lambda n: GymWrapper(SyncVectorEnv([normalised] * n)),
    "async": lambda n: GymWrapper(AsyncVectorEnv([normalised] * n)),
    "vector wrappers": lambda n: GymWrapper(around_a_vector_env(n)),
    "tensors": lambda n: TensorEnv(vector.NumpyToTorch(around_a_vector_env(n))),
}


def source(env):
    return source_of(core_of(env))


def carry_over(old, new):
    config, tensors = simulators_to_config(source(old).simulator_state())
    source(new).load_simulator_state(
        simulators_from_config(json.loads(json.dumps(config)), tensors)
    )


def standardised(value, seen):
    return pytest.approx((value - np.mean(seen)) / np.std(seen), abs=2e-3)


@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("kind", BATCHES)
def test_a_new_env_goes_on_with_the_wrappers_statistics_except_in_evaluation(kind, rows):
    with BATCHES[kind](3) as old, BATCHES[kind](rows) as new:
        old.rollout(3)  # It sees 1 to 4, and the discounted returns 1, 2.99 and 5.9601.
        carry_over(old, new)
        core_of(new).set_evaluating(True)
        following = new.rollout(2)["next"][-1, -1]
        assert following["observation"].item() == standardised(3, [1, 2, 3, 4])
        assert following["reward"].item() == pytest.approx(2 / np.std([1, 2.99, 5.9601]), 1e-3)
        assert source(new).wrapper_statistics().row(0) == source(old).wrapper_statistics().row(0)
        core_of(new).set_evaluating(False)
        assert new.reset()["observation"][0].item() > 1.4  # It sees 11, and learns from it.
        assert source(new).wrapper_statistics() != source(old).wrapper_statistics()


@pytest.mark.parametrize("kind", ["serial", "chains", "sync"])
@pytest.mark.parametrize(("rows", "offsets"), [(2, [5, 6]), (4, [5, 6, 7, 5])])
def test_a_new_env_gets_the_last_values_of_set_attr_with_their_types(kind, rows, offsets):
    value = {"gains": np.ones(3, np.float32), 1: (torch.ones(2), np.int8(3), float("inf"), None)}
    with BATCHES[kind](3) as old, BATCHES[kind](rows) as new:
        old.set_attr("offset", 1)
        old.set_attr("offset", [5, 6, 7])
        old.set_attr("poison", value)
        carry_over(old, new)
        assert new.get_attr("offset") == offsets
        assert repr(new.get_attr("poison")) == repr([value] * rows)


def test_a_simulator_that_holds_all_rows_gets_its_share_of_a_value_by_row():
    old, new = (GymWrapper(gym.make_vec("CartPole-v1", n)) for n in (4, 2))
    old.set_attr("steps", np.arange(4))
    old.set_attr("low", np.zeros(4))
    carry_over(old, new)
    assert new.get_attr("steps").tolist() == [0, 1] and new.get_attr("low").shape == (4,)


def test_a_value_that_no_file_can_hold_has_to_be_set_again():
    old, new = SerialEnv(2, Counting), SerialEnv(2, Counting)
    old.set_attr("poison", lambda: 1)
    with pytest.raises(ValueError, match="'poison' a function.*env="):
        carry_over(old, new)
    new.set_attr("poison", print)
    carry_over(old, new)
    assert new.get_attr("poison") == [print, print]


def test_statistics_are_refused_by_an_env_with_other_wrappers():
    with pytest.raises(ValueError, match="2 of Gymnasium's normalising wrappers.*has 0"):
        carry_over(SerialEnv(2, normalised), SerialEnv(2, Counting))


def test_workers_take_and_give_the_state_and_pass_it_on_to_their_successors():
    old, new = SerialEnv(2, normalised), SerialEnv(2, normalised)
    old.set_attr("length", [50, 60])
    old.rollout(2)
    with ParallelEnv(2, normalised, workers=1, restart=True) as env:
        carry_over(old, env)
        env.rollout(1)
        os.kill(env.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="restarted"):
            assert env.get_attr("length") == [50, 60]
        carry_over(env, new)
    assert new.get_attr("length") == [50, 60]
    assert new.reset()["observation"][1].item() == standardised(1, [1, 2, 3, 1, 2, 1])
