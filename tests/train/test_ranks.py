"""One policy trained by two real processes on loopback."""

import signal
from pathlib import Path

import pytest
import torch
from retry.api import retry_call

from benchmarks.loopback_ranks import started_ranks
from pipeline.train import Trainer, read_metrics
from pipeline.train.ranks import Ranks
from pipeline.transforms import ModuleTransform
from tests.train import on_two_ranks

ROOT = Path(__file__).parents[2]


def test_two_ranks_train_one_policy(tmp_path):
    with started_ranks(2, ["-m", "tests.train.on_two_ranks", tmp_path], cwd=ROOT) as ranks:
        (shown, errors), (hidden, more) = (rank.communicate(timeout=300) for rank in ranks)
        assert [rank.returncode for rank in ranks] == [0, 0], errors + more
    assert "Refitted the networks at step 128" in shown and not hidden
    assert "Waiting for a Trainer on the ranks [1]. To train on this rank alone, pass" in errors
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")

    # An update on two halves of a rollout is that of one process on the whole.
    whole = on_two_ranks.update(Ranks(), slice(None))
    assert whole[0]["learning_rate"] < 0.002
    torch.testing.assert_close(first["update"], whole, rtol=1e-4, atol=1e-5)

    assert first["refits"] == second["refits"] and first["refits"]["refit_return_after"] > 22
    assert first["started"] == second["started"] and 1300 < first["started"] <= 1500
    assert (tmp_path / "taught/before-64").is_dir()

    for name in "update", "states", "taught":
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
    assert first["metrics"] == second["metrics"] and len(first["states"]) == 4
    assert not any(map(torch.equal, first["observations"], second["observations"]))
    # The first VecNorm came with 10 frames, and four envs have each had 64 steps in 8 episodes.
    # The later one learned from the raw steps of all four in the refit, and then went on.
    assert first["counts"] == [10 + 4 * (64 + 8), 4 * (32 + 4) + 4 * (32 + 4)]
    rows = read_metrics(tmp_path / "run")
    assert [(row["step"], row["episodes"]) for row in rows] == [
        (64 * n, 8 * n) for n in (1, 2, 3, 4)
    ]

    given = ModuleTransform(torch.nn.Linear(3, 3))
    with Trainer.resume(tmp_path / "run", steps=288, transform=given) as trainer:
        torch.testing.assert_close(on_two_ranks.state_of(trainer), first["states"][-1])
        assert trainer.train()["step"] == 288


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_a_run_resumes_on_two_ranks_and_a_signal_to_one_ends_both(number, tmp_path):
    config = on_two_ranks.TrainConfig("CartPole-v1", 32, out=tmp_path, **on_two_ranks.SMALL)
    with Trainer(config) as trainer:
        trainer.train()

    def wait_for_updates():
        assert len(read_metrics(tmp_path)) >= 3

    words = ["-m", "pipeline", "train", "--resume", tmp_path, "--steps", 10**9]
    with started_ranks(2, words) as (first, second):
        retry_call(wait_for_updates, exceptions=AssertionError, tries=1200, delay=0.1)
        second.send_signal(number)
        (shown, errors), (hidden, _) = (rank.communicate(timeout=30) for rank in (first, second))
    steps = [row["step"] for row in read_metrics(tmp_path)]
    assert steps[:3] == [32, 96, 160] and "on 2 ranks" in shown and not hidden
    with Trainer.resume(tmp_path) as trainer:
        if number == signal.SIGINT:
            assert (first.returncode, second.returncode, trainer.step) == (130, 130, steps[-1])
        else:
            assert first.returncode == 1 and "Another rank has stopped" in errors
            assert trainer.step in steps
