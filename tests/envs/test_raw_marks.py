"""What a raw step says of itself."""

import pickle

import pytest
import torch

from pipeline.envs import GymWrapper, ParallelEnv, SerialEnv, TransformedEnv, step_mdp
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


def own_indices(env, steps, **options):
    data = env.rollout(steps, break_when_any_done=False, auto_reset=False, **options)
    return data[INDEX][..., 0].tolist()


def test_an_env_without_chains_counts_its_steps_however_they_are_taken():
    env = SerialEnv(2, [lambda: Counting(2), lambda: Counting(9)])
    TransformedEnv(env).rollout(3, break_when_any_done=False)
    assert own_indices(env, 2) == [[1, 0], [3, 4]]
    root = env.reset(env.observe().set("_reset", torch.tensor([[True], [False]])))
    assert env.rand_step(root)[INDEX].tolist() == [[0], [5]]
    assert INDEX not in step_mdp(root)


def test_the_count_goes_on_through_a_rollout_in_the_workers():
    with ParallelEnv(2, [lambda: Counting(2), lambda: Counting(9)], workers=1) as env:
        assert own_indices(env, 1) == [[0], [0]]
        assert own_indices(env, 2, remote_policy=True) == [[1, 0], [1, 2]]
        assert own_indices(env, 2) == [[1, 0], [3, 4]]


def test_steps_that_any_chain_has_seen_have_no_index_of_their_own():
    for env in (
        TransformedEnv(Counting()),
        SerialEnv(2, [Counting, lambda: TransformedEnv(Counting())]),
    ):
        assert INDEX not in env.rollout(1) and INDEX not in env.rand_step(env.reset())
