"""Handing a new chain to a run in its folder."""

import contextlib
import json
import threading

import pytest
from retry.api import retry_call

import pipeline.transforms as T
from pipeline.train import Trainer, edit_run, main, read_metrics
from pipeline.train.runs.checkpoints import Checkpoint
from tests.train.test_edits_in_runs import chain_file
from tests.train.worlds import small, train


class Enough(Exception):
    pass


@contextlib.contextmanager
def running(run, **options):
    """Train in a thread for as long as the block lasts."""
    began, stop = threading.Event(), threading.Event()

    def watch(trainer):
        began.set()
        if stop.is_set():
            raise Enough

    def work():
        config = small("Wave-v0", out=run, steps=10**9, **options)
        with contextlib.suppress(Enough), Trainer(config) as trainer:
            trainer.train(watch)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert began.wait(60)
        yield thread
    finally:
        stop.set()
        thread.join()


def test_the_command_says_when_the_chain_was_applied_and_saved(tmp_path, capsys):
    file, run = chain_file(tmp_path, T.ActionDiscretizer(5), T.VecNorm()), tmp_path / "run"
    with running(run, refit_steps=500):
        assert main(["edit", str(run), str(file)]) == 0
        saved = Checkpoint.load(run)
    step, shown = saved.run["chains"][-1][0], capsys.readouterr().out
    assert isinstance(saved.chain()[0], T.ActionDiscretizer) and (run / f"before-{step}").is_dir()
    assert f"Edited the running chain at step {step:,}: swapped ActionClip" in shown
    assert "for the student" in shown and not list((run / "requests").iterdir())
    assert [row["step"] for row in read_metrics(run) if "refit_steps" in row] == [step]


BAD_FILES = {
    "[{": "not valid JSON",
    '[{"type": "Nonsense"}]': "Nonsense",
    '[{"type": "VecNorm", "in_keys": ["absent"]}]': "There is no key 'absent'",
    '[{"type": "ExcludeTransform", "keys": ["phase"]}]': "refit_max_kl|no longer fits",
}


@pytest.mark.parametrize("options", [{"refit_max_kl": 0}, {"refit": False}], ids=str)
def test_a_bad_file_is_refused_with_the_reason_and_the_run_goes_on(options, tmp_path):
    file, run = tmp_path / "bad.json", tmp_path / "run"
    with running(run, **options) as thread:
        chain = Checkpoint.load(run).run["chain"]
        for content, reason in BAD_FILES.items():
            file.write_text(content)
            with pytest.raises(ValueError, match=f"goes on without .*bad.json.*({reason})"):
                edit_run(run, file)
        with pytest.raises(FileNotFoundError, match="Cannot read the chain"):
            edit_run(run, tmp_path / "absent.json")
        file.write_text(json.dumps(chain), "utf-16")
        assert "kept every transform" in edit_run(run, file) and thread.is_alive()
    assert len(Checkpoint.load(run).run["chains"]) == 1


def test_a_run_that_is_not_training_is_pointed_to_resuming(tmp_path, capsys):
    file, run = chain_file(tmp_path, T.CatFrames(2, -1)), tmp_path / "run"
    assert main(["edit", str(run), str(file)]) == 1
    assert "not the folder of a run" in capsys.readouterr().err and not run.exists()
    train(out=run)
    assert main(["edit", str(run), str(file)]) == 1
    assert "pass it to train --resume as --chain" in capsys.readouterr().err
    assert main(["train", "--resume", str(run), "--chain", str(file), "--steps", "96"]) == 0
    assert "Refitted the networks at step 64" in capsys.readouterr().out
    assert [type(each) for each in Checkpoint.load(run).chain()] == [T.CatFrames]


def test_a_request_to_a_run_that_stops_first_is_withdrawn(tmp_path):
    file, run, errors = chain_file(tmp_path, T.VecNorm()), tmp_path / "run", []

    def ask():
        with pytest.raises(RuntimeError, match="stopped before it had made the edit") as error:
            edit_run(run, file)
        errors.append(error)

    def ask_and_stop(trainer):
        thread.start()
        retry_call(lambda: next((run / "requests").glob("*.chain")), tries=200, delay=0.05)
        raise Enough

    thread = threading.Thread(target=ask)
    with pytest.raises(Enough):
        train(out=run, callback=ask_and_stop)
    thread.join()
    assert errors and not list((run / "requests").iterdir())


def test_a_chain_that_is_refused_on_resuming_leaves_the_run_as_it_was(tmp_path):
    file, run = chain_file(tmp_path, T.VecNorm(["absent"])), tmp_path / "run"
    train(out=run)
    before = Checkpoint.load(run).digest
    for refit in [], ["--no-refit"]:
        assert main(["train", "--resume", str(run), "--chain", str(file), *refit]) == 1
    assert Checkpoint.load(run).digest == before
