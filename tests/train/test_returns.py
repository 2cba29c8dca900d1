"""Reported returns are the simulators' own, whatever chains sit inside the batch."""

import gymnasium as gym
import numpy as np
import pytest

import pipeline.transforms as T
from pipeline.envs import ParallelEnv, PettingZooEnv, SerialEnv, TransformedEnv
from pipeline.envs.base import core_of
from pipeline.train import Trainer, evaluate
from tests.agent_toys import Shifts
from tests.toys import Counting
from tests.train.worlds import small


def preset():
    chain = T.Compose(T.VecNorm(), T.RewardNorm(), T.RewardClipping(-0.1, 0.1))
    return TransformedEnv(Counting(3), chain)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: SerialEnv(n, preset),
        lambda n: TransformedEnv(SerialEnv(n, preset), T.RewardClipping(0, 0.01)),
        lambda n: ParallelEnv(n, preset, workers=1),
    ],
)
def test_returns_come_from_under_the_chains_inside_a_batch(make):
    with Trainer(small("mine"), env=make) as trainer:
        assert set(trainer.update()["returns"]) == {1 + 2 + 3}
        trainer.env.transform.append(T.StepCounter(2, step_count_key="unread"))
        assert trainer.update()["returns"][-1] == 1 + 2


def test_a_reward_that_an_inner_chain_replaces_counts_as_none():
    def make():
        simulator = gym.wrappers.TransformReward(Counting(3), lambda x: np.nan if x == 2 else x)
        return TransformedEnv(simulator, T.ReplaceNonFinite(["reward"]))

    with Trainer(small("mine"), env=lambda n: SerialEnv(n, make)) as trainer:
        assert set(trainer.update()["returns"]) == {1}  # It also truncates the episode.


def test_agents_that_never_join_do_not_dilute_a_return():
    shifts = {"one": (0, 3), "two": (1, 3), "never": (0, 0), "nor": (0, 0)}
    make = lambda n: PettingZooEnv(n, lambda: Shifts(shifts))  # noqa: E731
    with Trainer(small("mine"), env=make) as trainer:
        assert set(trainer.update()["returns"]) == {(3 * 1 + 2 * 2) / 2}
        assert evaluate(make(2), trainer.actor, 2) == [3.5, 3.5]


def test_chains_inside_a_batch_learn_nothing_while_it_is_evaluating():
    norm, frozen = T.VecNorm(), T.VecNorm().freeze()
    env = SerialEnv(1, lambda: TransformedEnv(Counting(3), T.Compose(norm, frozen)))
    env.rollout(2)
    core_of(env).set_evaluating(True)
    env.rollout(2)
    assert norm.statistics.count("observation") == 3
    core_of(env).set_evaluating(False)
    assert frozen.frozen and not norm.frozen
