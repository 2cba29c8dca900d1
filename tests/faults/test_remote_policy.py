"""The table of faults holds when the policy runs in the workers."""

import os
import signal
import time

import pytest
import torch

from pipeline.envs import ParallelEnv, SerialEnv, TransformedEnv
from pipeline.envs.batches import remote_rollout
from pipeline.transforms import CatFrames, Compose, VecNorm
from tests.toys import Counting, assert_same


class Fragile(Counting):
    fault = None

    def step(self, action):
        if self.fault and self.t == 2:
            os.kill(os.getpid(), signal.SIGKILL) if self.fault == "die" else time.sleep(600)
        return super().step(action)


def make():
    return TransformedEnv(Fragile(length=99), CatFrames(2, -1), keep_raw=True)


def policy(root):
    return root.set("action", root["observation"][..., -1].long() % 2).set(
        "seen", root["observation"]
    )


def remotely(env, steps, **options):
    return env.rollout(steps, policy, break_when_any_done=False, remote_policy=True, **options)


@pytest.mark.slow
def test_a_lost_workers_episode_ends_with_a_truncated_step(monkeypatch):
    monkeypatch.setattr(remote_rollout, "_PART_SECONDS", 0)
    with ParallelEnv(2, make, workers=2, restart=True) as env:
        env.set_attr("fault", ["die", None])
        with pytest.warns(RuntimeWarning, match="env 0.*restarted"):
            during = remotely(env, 5)
        assert env.get_attr("fault") == ["die", None]  # The new worker has it too.
        env.set_attr("fault", None)
        os.kill(env.worker_pids[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="env 1.*restarted"):
            between = remotely(env, 2, auto_reset=False)
        after = env.rand_step()
    assert during["observation"][..., -1].tolist() == [[1, 2, 3, 1, 2], [1, 2, 3, 4, 5]]
    assert during["next", "truncated"][..., 0].int().tolist() == [[0, 0, 1, 0, 0], [0] * 5]
    assert during["raw", "next", "observation"][0, :, 0].tolist() == [2, 3, 3, 2, 3]
    assert during["next", "reward"][0, :, 0].tolist() == [1, 2, 0, 1, 2]
    assert between["next", "observation"][1].tolist() == [[5, 6], [1, 2]]
    assert between["next", "done"][..., 0].int().tolist() == [[0, 0], [1, 0]]
    assert after["next", "observation"].tolist() == [[5, 6], [2, 3]]
    for data in during, between:
        assert torch.equal(data["seen"], data["observation"])


def test_a_hang_is_noticed_after_one_timeout_however_long_the_rollout():
    with ParallelEnv(1, make, timeout=1) as env:
        env.set_attr("fault", "hang")
        with pytest.raises(TimeoutError, match=r"no answer within timeout=1\.5 s"):
            remotely(env, 100_000)


def test_parts_of_any_length_give_the_same_data_and_statistics(monkeypatch):
    def normalised(norm):
        return lambda: TransformedEnv(Counting(3), Compose(norm.shared_copy(), CatFrames(2, -1)))

    norms = VecNorm(), VecNorm()
    expected = SerialEnv(2, normalised(norms[0])).rollout(9, policy, break_when_any_done=False)
    with ParallelEnv(2, normalised(norms[1]), workers=1) as env:
        monkeypatch.setattr(remote_rollout, "_PART_SECONDS", 0)
        assert_same(remotely(env, 9), expected)
    torch.testing.assert_close(norms[0].state_dict(), norms[1].state_dict())
