"""A run loses nothing on its way through a checkpoint, and shows no secret to other users."""

import json
import os
import stat

import gymnasium as gym
import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import SerialEnv
from pipeline.train import TrainConfig, Trainer, load_policy, main
from pipeline.train.runs.checkpoints import FILE_NAME, Checkpoint
from tests.toys import Counting, Sampling
from tests.train.worlds import register, small, train

register("Token-v0", lambda token: Counting())
register("Items-v0", lambda: Sampling(gym.spaces.Discrete(4096)))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_values_from_set_attr_reach_evaluations_and_a_resumed_run(workers, tmp_path, capsys):
    def lengthen(trainer):
        trainer.env.set_attr("length", [3, 4])

    options = {"eval_every": 64, "eval_episodes": 2, "workers": workers}
    trainer = train("Counting-v0", callback=lengthen, out=tmp_path, **options)
    assert trainer.metrics["eval_return"] == (6 + 10) / 2
    with Trainer.resume(tmp_path, steps=96) as resumed:
        assert set(resumed.train()["returns"]) == {6, 10}
    assert main(["eval", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 6


def normalised(n):
    return SerialEnv(n, lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))


def test_a_resumed_run_has_the_statistics_of_gymnasiums_wrappers(tmp_path):
    with Trainer(small(out=tmp_path, eval_every=32), env=normalised) as trainer:
        trainer.train()
        before = [(x.count, x.mean.tolist()) for x in trainer.env.get_attr("obs_rms")]
    with Trainer.resume(tmp_path, env=normalised) as resumed:
        assert [(x.count, x.mean.tolist()) for x in resumed.env.get_attr("obs_rms")] == before
    assert all(32 < count < 40 for count, _ in before)


def test_a_clean_close_saves_the_updates_since_the_last_save(tmp_path):
    with Trainer(small(out=tmp_path)) as trainer:
        trainer.update()
    saved = Checkpoint.load(tmp_path)
    torch.testing.assert_close(saved.under("actor."), dict(trainer.actor.state_dict()))
    assert saved.run["step"] == 32


def test_a_block_that_ends_in_an_error_leaves_the_checkpoint_alone(tmp_path):
    with pytest.raises(ZeroDivisionError), Trainer(small(out=tmp_path)) as trainer:
        trainer.save()
        trainer.update()
        raise ZeroDivisionError
    assert Checkpoint.load(tmp_path).run["step"] == 0


def test_closing_saves_the_updates_before_an_edit_that_it_refuses(tmp_path):
    trainer = Trainer(small("Pendulum-v1", out=tmp_path, refit_max_kl=1), transform=T.Compose())
    trainer.update()
    trainer.env.transform.append(T.ActionDiscretizer(3))
    with pytest.raises(ValueError, match="was refused"):
        trainer.close()
    saved = Checkpoint.load(tmp_path)
    assert (saved.run["step"], len(saved.chain()), trainer.env.is_closed) == (32, 0, True)


def test_a_token_is_only_in_files_that_its_owner_alone_can_read(tmp_path):
    earlier = os.umask(0o022)
    try:
        train("Token-v0", env_kwargs={"token": "hunter2"}, eval_every=32, out=tmp_path / "a")
        train(out=tmp_path / "b")
    finally:
        os.umask(earlier)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    modes = {stat.S_IMODE(f.stat().st_mode) for f in files if b"hunter2" in f.read_bytes()}
    assert modes == {0o600}
    assert stat.S_IMODE((tmp_path / "b" / FILE_NAME).stat().st_mode) == 0o644


def test_no_message_shows_a_token(capsys, tmp_path):
    words = ["train", "CartPole-v1", "--out", str(tmp_path), "--traceback", "--env-kwargs"]
    assert main([*words, '{"token": "hunter2"}']) and main([*words, '["hunter2"]'])
    config = TrainConfig("CartPole-v1", env_kwargs={"token": "hunter2"})
    said = capsys.readouterr().err + repr(config)
    assert "'token'" in said and "hunter2" not in said


def test_a_large_table_is_kept_as_a_tensor(tmp_path):
    table = torch.randn(4096, 16)
    trainer = train("Items-v0", T.Embed(table, ["observation"]), out=tmp_path)
    assert int.from_bytes((tmp_path / FILE_NAME).read_bytes()[:8], "little") < 20_000
    with Trainer.resume(tmp_path) as resumed:
        assert resumed.env.transform[0].table.equal(table)
        assert resumed._edits.past == trainer._edits.past
    assert load_policy(tmp_path).act(7) in (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_episodes": 3}, "eval_episodes would do nothing without eval_every"),
        ({"refit": False, "refit_max_kl": 1}, "refit_max_kl would do nothing without refit"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        TrainConfig("CartPole-v1", **options)
