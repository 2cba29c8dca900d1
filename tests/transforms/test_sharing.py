"""Statistics merged between processes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.arrays.moments import TOTAL
from pipeline.engine.statistics import moments_of
from pipeline.envs import TransformedEnv
from pipeline.transforms import Statistics, VecNorm, sharing
from tests.toys import Counting

RANK = """
import datetime, os, sys
import torch
from pipeline.envs import TransformedEnv
from pipeline.transforms import Compose, VecNorm
from tests.toys import Counting

rank, folder = int(sys.argv[1]), sys.argv[2]
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
torch.distributed.init_process_group(
    "gloo", f"file://{folder}/store", datetime.timedelta(seconds=200), world_size=2, rank=rank
)
env = TransformedEnv(Counting(100, offset=1000 * rank), Compose(VecNorm()))
states = []
for steps in 3 + rank, 0, 5 * rank:
    if steps:
        env.rollout(steps, auto_reset=False)
    env.transform.all_reduce()
    states.append(env.transform.state_dict())
torch.save(states, f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_all_reduce_counts_each_sample_once_however_often_it_is_called(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, rank, tmp_path], cwd=Path(__file__).parents[2]
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for state, last in zip(first, (1005, 1005, 1010)):
        seen = np.array([1, 2, 3, 4, *range(1001, last + 1)])
        moments = [state[f"0.statistics.0.{name}"].item() for name in ("count", "mean", "m2")]
        assert moments == pytest.approx([len(seen), seen.mean(), seen.var() * len(seen)], 1e-12)


def test_all_reduce_without_a_process_group_says_so():
    with pytest.raises(RuntimeError, match="init_process_group"):
        TransformedEnv(Counting(), VecNorm()).transform.all_reduce()


@pytest.mark.parametrize("decay", [1.0, 0.9])
def test_samples_learned_elsewhere_merge_as_if_they_had_been_learned_here(decay):
    here, elsewhere, alone = every = [Statistics(decay) for _ in range(3)]
    for statistics in every:
        moments_of(statistics).allocate("x", torch.Size([3]))
    batches = 100 + torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0))
    for index, batch in enumerate(batches):
        alone.update({"x": batch})
        (here if index < 2 else elsewhere).update({"x": batch})
        if index % 2:
            sharing.add(moments_of(here), sharing.take_unsent(moments_of(elsewhere)))
    torch.testing.assert_close(
        moments_of(here).tables["x"][TOTAL],
        moments_of(alone).tables["x"][TOTAL],
        rtol=1e-12,
        atol=0,
    )


@pytest.mark.parametrize("size", [1, 3, 64, 70])
@pytest.mark.parametrize("rows", [1, 2, 21, 22, 200])
def test_the_kernel_gives_numpys_moments_for_any_batch_and_width(rows, size):
    statistics, samples = Statistics(), np.random.default_rng(0).normal(100, 1, (rows, size))
    moments_of(statistics).allocate("x", torch.Size([size]))
    moments_of(statistics).add({"x": samples}, {}, decay=1.0)
    np.testing.assert_allclose(statistics.mean("x"), samples.mean(0), rtol=1e-13)
    np.testing.assert_allclose(statistics.var("x"), samples.var(0), rtol=1e-11)
