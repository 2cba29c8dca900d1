"""Reading, replacing and restoring the chains inside a batch."""

import os
import signal

import pytest

import pipeline.transforms as T
from pipeline.envs import ParallelEnv, SerialEnv, TransformedEnv
from pipeline.envs.base import core_of
from tests.toys import Counting


def maker(norm):
    return lambda: TransformedEnv(
        TransformedEnv(Counting(100)),
        T.Compose(norm.shared_copy(), T.CatFrames(2, -1, "observation")),
    )


def go_on(env, steps):
    return env.rollout(steps, auto_reset=False)


def counted(norm):
    return norm.statistics.count("observation")


@pytest.mark.parametrize("make", [SerialEnv, lambda n, make: ParallelEnv(n, make, workers=2)])
def test_inner_chains_can_be_read_restored_and_replaced_while_episodes_go_on(make):
    norm = T.VecNorm("observation", "z")
    with make(3, maker(norm)) as env:
        core = core_of(env).source
        env.rollout(2)
        chains, restore = core.inner_chains(), core.snapshot()
        assert [[len(chain) for chain in row] for row in chains] == [[0, 2]] * 3
        assert chains[0][1][0].statistics is chains[2][1][0].statistics is not norm.statistics

        env.edit_transforms(lambda chain: chain.clear())
        restore()
        assert env.observe()["observation"].tolist() == [[2, 3]] * 3

        go_on(env, 1)
        env.edit_transforms(lambda chain: chain.pop(0))
        go_on(env, 1)
        restore()
        assert env.observe()["observation"].tolist() == [[4, 5]] * 3 and counted(norm) == 9
        assert "z" in go_on(env, 1) and counted(norm) == 12

        chains[1][1].pop()
        with pytest.raises(ValueError, match="equal specs"):
            core.set_inner_chains(chains)
        core.set_inner_chains([chains[1]] * 3)
        assert go_on(env, 1)["next", "observation"].tolist() == [[[7]]] * 3
        assert counted(chains[1][1][0]) == counted(norm) == 12


def test_a_snapshot_outlives_the_worker_that_took_it():
    norm = T.VecNorm("observation", "z")
    with ParallelEnv(2, maker(norm), workers=1, restart=True) as env:
        env.rollout(2)
        restore = core_of(env).source.snapshot()
        env.edit_transforms(lambda chain: chain.clear())
        os.kill(env.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="restarted"):
            restore()
        before = counted(norm)
        assert env.reset()["observation"].shape == (2, 2) and counted(norm) == before + 2


SHARED = T.VecNorm("observation")


def make_from_a_global(length=100, *, offset=0):
    return TransformedEnv(Counting(length, offset), shared_copy())


def shared_copy():
    return SHARED.shared_copy()


def test_a_function_of_an_imported_module_takes_its_global_statistics_along():
    with ParallelEnv(2, make_from_a_global, workers=1) as env:
        env.rollout(2)
    assert counted(SHARED) == 2 * 3
