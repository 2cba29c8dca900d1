"""What a raw step says of itself."""

import pickle

import pytest

from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv
from pipeline.transforms import StepCounter
from tests.toys import Counting, Opaque

INDEX = "index_in_episode"


def indices(env, steps, **options):
    return env.rollout(steps, break_when_any_done=False, **options)["raw", INDEX][..., 0].tolist()


@pytest.mark.parametrize("inside", [False, True])
def test_each_row_counts_the_steps_of_its_own_episode_across_rollouts(inside):
    bases = [lambda n=n: TransformedEnv(Counting(n), keep_raw=inside) for n in (2, 3)]
    env = TransformedEnv(SerialEnv(2, bases), keep_raw=not inside)
    assert indices(env, 4) == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert indices(env, 2, auto_reset=False) == [[0, 1], [1, 2]]
    assert indices(env, 1) == [[0], [0]]


def test_the_step_after_a_filler_is_a_first_one():
    env = TransformedEnv(GymWrapper(Opaque([Counting])), keep_raw=True)
    raw = env.rollout(5, break_when_any_done=False)["raw"]
    assert raw[INDEX][raw["valid"]].tolist() == [0, 1, 0, 1]


def test_the_count_is_true_after_keep_raw_is_turned_on_and_in_a_copy():
    env = TransformedEnv(Counting(9))
    env.rollout(3)
    env.keep_raw = True
    assert indices(env, 2, auto_reset=False) == [3, 4]
    assert indices(pickle.loads(pickle.dumps(env)), 2) == [0, 1]


def test_an_end_that_an_outer_chain_makes_restarts_the_count_and_is_marked():
    env = TransformedEnv(TransformedEnv(Counting(9), keep_raw=True), StepCounter(2))
    raw = env.rollout(3, break_when_any_done=False)["raw"]
    assert raw[INDEX].flatten().tolist() == [0, 1, 0]
    assert raw["ended_by_chain"].tolist() == [[False, False], [False, True], [False, False]]
