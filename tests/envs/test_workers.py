"""What ParallelEnv and RayEnv have in common. Starting workers is slow, so tests share envs."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline.envs import GymEnv, ParallelEnv, RayEnv, SerialEnv, TransformedEnv, check_env_specs
from pipeline.envs.batches import cluster
from pipeline.errors import EnvStateError, WorkerError
from pipeline.transforms import (
    CatFrames,
    Compose,
    Exclude,
    Rename,
    RewardNorm,
    RewardSum,
    StepCounter,
    VecNorm,
)
from tests.toys import Counting, assert_same

KEY = ("some", "obs")


class Faulty(gym.Wrapper):
    fault = None

    def step(self, action):
        fault, self.fault = self.fault, None
        if fault == "raise":
            raise ZeroDivisionError("a simulator bug")
        if fault == "hang":
            time.sleep(600)
        return super().step(action)

    def threads(self):
        return torch.get_num_threads()


@pytest.fixture(scope="module", params=[ParallelEnv, RayEnv])
def kind(request, tmp_path_factory):
    if request.param is ParallelEnv:
        yield ParallelEnv
        return
    import ray

    with cluster.on_loopback(tmp_path_factory.mktemp("home")):
        ray.init("local", include_dashboard=False, num_cpus=2, object_store_memory=100_000_000)
    assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
    yield RayEnv
    assert ray.is_initialized(), "an env stopped a cluster that it had only joined"
    ray.shutdown()


def cartpole():
    chain = Compose(VecNorm(), CatFrames(2, -1))
    return TransformedEnv(Faulty(gym.make("CartPole-v1")), chain, keep_raw=True)


@pytest.fixture(scope="module")
def workers(kind):
    with kind(5, cartpole, workers=2) as env:
        yield env


@pytest.fixture
def pair(workers):
    """The shared env as it was built, and a SerialEnv like it."""

    def restore(chain):
        chain[:] = [VecNorm(), CatFrames(2, -1)]

    workers.edit_transforms(restore)
    serial = SerialEnv(5, cartpole)
    workers.set_seed(1), serial.set_seed(1)
    return workers, serial


def go_on(env, steps=30):
    return env.rollout(steps, break_when_any_done=False, auto_reset=False)


def test_it_gives_the_data_and_state_of_a_serial_env(pair):
    outer = [
        TransformedEnv(env, Compose(StepCounter(17), CatFrames(2, -1, "observation")))
        for env in pair
    ]
    assert_same(*(go_on(env, 60) for env in outer))
    assert_same(*(env.step_and_maybe_reset(env.rand_action(env.reset()))[1] for env in outer))
    mask = TensorDict(_reset=torch.tensor([0, 1, 0, 1, 1]).bool())
    assert_same(*(env.reset(mask, options={"low": 0.01, "high": 0.02}) for env in outer))
    assert_same(*(env.rollout(50) for env in outer))
    torch.testing.assert_close(*(env.state_dict() for env in outer))
    check_env_specs(outer[0])


def test_a_state_dict_loads_into_the_workers_whole_or_not_at_all(pair):
    env, serial = pair
    go_on(serial)
    state = serial.state_dict()
    with pytest.raises(ValueError, match="another chain"):
        env.load_state_dict({name: value for name, value in state.items() if "envs.4" not in name})
    assert not any("statistics" in name for name in env.state_dict())
    env.load_state_dict(state)
    assert_same(env.reset(seed=2), serial.reset(seed=2))


def test_simulators_are_reached_in_their_workers(workers):
    workers.set_attr("tau", [0.02, 0.03, 0.04, 0.05, 0.06])
    assert workers.get_attr("tau") == [0.02, 0.03, 0.04, 0.05, 0.06]
    workers.set_attr("tau", 0.02)
    assert workers.call("threads") == [1] * 5
    assert len({os.getpid(), *workers.worker_pids}) == 3
    with pytest.raises(AttributeError, match="absent"):
        workers.set_attr("absent", 1)


def test_an_edit_reaches_running_workers_and_the_outer_chain_follows(pair):
    pids = pair[0].worker_pids
    outer = [TransformedEnv(env, CatFrames(3, -1, "observation")) for env in pair]
    assert_same(*(go_on(env, 5) for env in outer))
    for edit in lambda chain: chain.append(RewardSum()), lambda chain: chain.pop(1):
        for env in pair:
            env.edit_transforms(edit)
        assert_same(*(go_on(env, 5) for env in outer))
    assert outer[0].observation_spec["observation"].shape == (5, 12)
    assert pair[0].worker_pids == pids


def test_an_edit_that_one_worker_refuses_is_taken_by_none(pair):
    env, serial = pair
    assert_same(env.reset(), serial.reset())
    assert_same(go_on(env), go_on(serial))
    last = env.worker_pids[1]

    def fails_in_one(chain):
        chain.reset_stats()
        chain.append(Exclude("absent") if os.getpid() == last else RewardSum())

    def differs(chain):
        chain[1].N = 3 if os.getpid() == last else 4

    with pytest.raises(KeyError, match="env 3.*absent"):
        env.edit_transforms(fails_in_one)
    with pytest.raises(ValueError, match=r"envs 0 and 3 'observation' is .*\(16,\).*\(12,\)"):
        env.edit_transforms(differs)
    assert_same(go_on(env), go_on(serial))


def test_an_error_in_a_worker_names_the_env_and_shows_its_traceback(pair):
    env = pair[0]
    env.reset()
    env.set_attr("fault", [None, None, None, None, "raise"])
    with pytest.raises(ZeroDivisionError, match=r"(?s)env 4.*a simulator bug.*in step") as caught:
        env.rand_step()
    assert isinstance(caught.value, WorkerError)
    assert go_on(env).batch_size == (5, 30)


def test_a_policy_can_run_in_the_workers(pair):
    def policy(data):
        return data.update(
            {"action": (data["observation"][..., -1] > 0).long(), "note": data["done"]}
        )

    env, serial = pair
    settings = {"policy": policy, "break_when_any_done": False}
    assert_same(env.rollout(40, **settings, remote_policy=True), serial.rollout(40, **settings))
    assert_same(*(each.rollout(9, **settings, auto_reset=False) for each in pair))
    with pytest.raises(ValueError, match="break_when_any_done=False"):
        env.rollout(5, policy, remote_policy=True)


def observations(data):
    """Every observation of a rollout from a reset, once each."""
    raw = data["raw"]
    starts = torch.cat([torch.ones_like(raw["done"][:, :1]), raw["next", "done"][:, :-1]], 1)
    return torch.cat([raw["observation"][starts[..., 0]], raw["next", "observation"].flatten(0, 1)])


def discounted_returns(data, gamma):
    returns = []
    for rewards, ends in zip(data["raw", "next", "reward"].tolist(), data["next", "done"]):
        total = 0.0
        for (reward,), end in zip(rewards, ends):
            returns.append(total := total * gamma + reward)
            total = 0.0 if end else total
    return returns


@pytest.mark.parametrize("count", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_captured_statistics_hold_the_moments_of_all_workers(kind, count):
    if kind is RayEnv and count == 5:
        pytest.skip("five workers are covered on ParallelEnv, which shares this logic")
    norm, rewards = VecNorm([KEY]), RewardNorm(0.9)

    def make():
        chain = Compose(Rename("observation", [KEY]), norm.shared_copy(), rewards.shared_copy())
        return TransformedEnv(GymEnv("CartPole-v1"), chain, keep_raw=True)

    with kind(5, make, workers=count) as env:
        data = [env.rollout(60, break_when_any_done=False, remote_policy=r) for r in (False, True)]
        seen = torch.cat([observations(part) for part in data]).double()
        exact = {"rtol": 1e-12, "atol": 1e-14}
        assert norm.statistics.count(KEY) == len(seen)
        torch.testing.assert_close(norm.loc[KEY], seen.mean(0), **exact)
        torch.testing.assert_close(norm.scale[KEY], (seen.var(0, False) + 1e-8).sqrt(), **exact)
        returns = [value for part in data for value in discounted_returns(part, 0.9)]
        assert rewards.scale["reward"].item() == pytest.approx(
            (np.var(returns) + 1e-8) ** 0.5, 1e-12
        )

        saved = norm.state_dict()
        norm.freeze()
        frozen = go_on(env)
        assert norm.statistics.count(KEY) == len(seen)
        expected = (frozen["raw", "next", "observation"] - norm.loc[KEY]) / norm.scale[KEY]
        torch.testing.assert_close(frozen["next", KEY], expected.float())

        norm.unfreeze().reset_stats()
        env.reset()
        assert norm.statistics.count(KEY) == 5
        norm.load_state_dict(saved)
        env.reset()
        assert norm.statistics.count(KEY) == len(seen) + 5

        env.edit_transforms(lambda chain: chain.insert(1, CatFrames(2, -1)).reset_stats())
        env.reset()
        assert (norm.loc[KEY].shape, norm.statistics.count(KEY)) == ((8,), 5)


@pytest.mark.slow
def test_a_lost_worker_is_rebuilt_with_its_chain_and_statistics(kind):
    norm = VecNorm("observation", "z")

    def make():
        chain = Compose(norm.shared_copy(), VecNorm("observation", "own"))
        return TransformedEnv(Faulty(Counting(100)), chain, keep_raw=True)

    with kind(2, make, workers=2, restart=True, timeout=3) as env:
        env.edit_transforms(lambda chain: chain.append(CatFrames(2, -1, "observation")))
        go_on(env, 2)
        old = env.worker_pids
        os.kill(old[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="env 1.*restarted"):
            data = go_on(env, 2)
        assert data["next", "truncated"][..., 0].tolist() == [[False, False], [True, False]]
        assert data["next", "observation"].tolist() == [[[3, 4], [4, 5]], [[2, 3], [1, 2]]]
        assert data["raw", "next", "observation"][1].tolist() == [[3], [2]]
        assert env.worker_pids[0] == old[0] and env.worker_pids[1] != old[1]
        assert norm.loc["observation"].item() == pytest.approx(
            np.mean([1, 2, 3, 4, 5, 1, 2, 3, 1, 2])
        )
        own = np.array([1, 2, 3, 1, 2])
        assert data["next", "own"][1, 1].item() == pytest.approx((2 - own.mean()) / own.std())

        env.set_attr("fault", ["hang", None])
        with pytest.warns(RuntimeWarning, match="env 0.*timeout=3"):
            assert env.rand_step()["next", "truncated"].tolist() == [[True], [False]]


def test_a_killed_worker_raises_although_another_is_stuck(kind):
    env = kind(2, lambda: Faulty(Counting()), workers=2, timeout=30)
    env.reset()
    env.set_attr("fault", ["hang", None])
    os.kill(env.worker_pids[1], signal.SIGKILL)
    with pytest.raises(WorkerError, match="env 1.*died"):
        env.rand_step()
    with pytest.raises(EnvStateError, match="closed.*died"):
        env.reset()
    env.close()
