import json
import math
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline.transforms as T
from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv
from pipeline.train import TrainConfig, Trainer, evaluate, load_policy, read_metrics
from pipeline.train.runs import plotting
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.plotting import aligned, group_runs
from tests.toys import Counting, Opaque
from tests.train.worlds import small, train

FIXTURES = Path(__file__).parent / "fixtures"


def equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def chain_file(file, *transforms):
    file.write_text(json.dumps(T.to_config(T.Compose(*transforms))))
    return file


@pytest.mark.parametrize("continuous", [False, True])
def test_it_learns_to_act_on_the_observation(continuous):
    options = {"steps": 2048, "envs": 8, "minibatch_size": 64, "epochs": 4, "learning_rate": 3e-3}
    with Trainer(small("Bandit-v0", env_kwargs={"continuous": continuous}, **options)) as trainer:
        trainer.train()
        assert min(evaluate(trainer.env, trainer.actor, 16, seed=0)) > 0.85


def test_a_seed_fixes_the_run_with_or_without_workers():
    first, parallel, other = (
        train(**o).actor.state_dict() for o in ({}, {"workers": 2}, {"seed": 1})
    )
    equal(parallel, first)
    assert not other["body.0.weight"].equal(first["body.0.weight"])


def test_atari_trains_on_four_stacked_frames():
    trainer = train("ALE/Pong-v5", steps=8, envs=1, epochs=1)
    assert trainer.actor.in_keys == ["observation"]
    assert trainer.env.observation_spec["observation"].shape == (1, 4, 84, 84)
    assert math.isfinite(trainer.metrics["loss_critic"])


def test_returns_stay_raw_whatever_the_chain_does(tmp_path):
    def meddle(trainer):
        trainer.env.transform = T.Compose(T.SignTransform("reward"), T.RewardSum())

    chain = T.Compose(T.RewardScaling(0, 100), T.RewardSum(), T.VecNorm())
    # Episodes of 5 steps pay 1 + 2 + 3 + 4 + 5, and straddle the rollouts of 16.
    train("Counting-v0", chain, meddle, out=tmp_path, env_kwargs={"length": 5}, steps=80)
    rows = read_metrics(tmp_path)
    assert [row["returns"] for row in rows] == [[15.0] * 6, [15.0] * 6, [15.0] * 4]
    assert [(row["step"], row["episodes"]) for row in rows] == [(32, 6), (64, 12), (80, 16)]


def test_a_callback_that_moves_the_env_leaves_no_mixed_return():
    trainer = train("Counting-v0", callback=lambda t: t.env.reset(), env_kwargs={"length": 5})
    assert trainer.metrics["returns"] == [15.0] * 6


def test_the_target_needs_twenty_episodes():
    trainer = train("Counting-v0", env_kwargs={"length": 4}, steps=640, target_return=10)
    assert (trainer.reached_target, trainer.step, trainer.metrics["episodes"]) == (True, 96, 24)


def test_resuming_restores_everything_with_the_chain_as_last_edited(tmp_path):
    def edit(trainer):
        trainer.env.transform.append(T.RewardClipping(-1, trainer.step))

    first = train(callback=edit, out=tmp_path, learning_rate=0.5)
    generator = torch.get_rng_state()
    torch.manual_seed(99)
    with Trainer.resume(tmp_path, steps=128) as second:
        assert [member.clamp_max for member in second.env.transform[2:]] == [32, 64]
        equal(torch.get_rng_state(), generator)
        equal(second.env.state_dict(), first.env.state_dict())
        equal(second.actor.state_dict(), first.actor.state_dict())
        equal(second.critic.state_dict(), first.critic.state_dict())
        equal(*(t._learner.ppo.optimizer.moments for t in (second, first)))
        second.train()
    assert [row["learning_rate"] for row in read_metrics(tmp_path)] == [0.5, 0.25, 0.25, 0.125]
    assert not second.actor.body[0].weight.equal(first.actor.body[0].weight)


def test_metrics_from_beyond_the_checkpoint_are_dropped_on_resuming(tmp_path):
    file = tmp_path / "checkpoint.safetensors"
    copies = []
    train(callback=lambda _: copies.append(file.read_bytes()), out=tmp_path, checkpoint_seconds=0)
    file.write_bytes(copies[1])
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"version": 1, "st')
    with Trainer.resume(tmp_path) as trainer:
        assert trainer.step == 32
        trainer.train()
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows] == [32, 64]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("kl")
    assert [(e.step, e.value) for e in events] == [
        (r["step"], pytest.approx(r["kl"])) for r in rows
    ]


def test_a_planned_edit_outlives_its_file_and_keeps_statistics(tmp_path):
    file = chain_file(tmp_path / "c.json", T.VecNorm(), T.RewardClipping(0, 1))
    config = small("Counting-v0", out=tmp_path, chain_at={32: file}, env_kwargs={"length": 99})
    with Trainer(config, transform=T.VecNorm()) as trainer:
        trainer.save()
    file.unlink()
    lengths = []
    with Trainer.resume(tmp_path) as trainer:
        assert len(trainer.env.transform) == 1
        trainer.train(lambda t: lengths.append(len(t.env.transform)))
    assert lengths == [2, 2]
    assert trainer.env.transform[0].statistics.count("observation") == 2 + 64


def test_a_planned_edit_that_cannot_fit_fails_before_training(tmp_path):
    file = chain_file(tmp_path / "c.json", T.CatFrames(2, -1))
    with pytest.raises(ValueError, match=r"for step 32.*shape \(4,\).*shape \(8,\)"):
        Trainer(small(chain_at={32: file}, refit=False))


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (T.CatFrames(2, -1), r"no longer fits the networks.*\(3,\).*\(6,\)"),
        (T.Rename(["observation"], ["x"]), "no longer fits the networks.*nothing there"),
        (T.ActionDiscretizer(3), "no longer fits the networks: they write"),
    ],
)
def test_without_refitting_a_bad_edit_is_named_and_loses_no_work(tmp_path, member, message):
    config = small("Pendulum-v1", out=tmp_path, refit=False)
    with Trainer(config, transform=T.Compose()) as trainer:
        with pytest.raises((TypeError, ValueError), match=message):
            trainer.train(lambda t: t.env.transform.append(member))
        saved = Checkpoint.load(tmp_path)
        assert (saved.run["step"], len(saved.chain())) == (32, 0)
        trainer.env.transform.pop()
        assert trainer.train()["step"] == 64


def test_a_nan_loss_names_its_cause_and_changes_no_weight(tmp_path):
    config = small("Counting-v0", out=tmp_path, env_kwargs={"poison": 93}, checkpoint_seconds=0)
    with Trainer(config, transform=T.Compose()) as trainer:
        with pytest.raises(FloatingPointError, match="NaN or infinity for 'observation'"):
            # Only a truncated episode's last observation reaches the loss.
            trainer.train(lambda t: t.env.set_attr("truncates", True))
        saved = Checkpoint.load(tmp_path)
        assert saved.run["step"] == trainer.step == 32
        equal(saved.under("actor."), dict(trainer.actor.state_dict()))
        assert all(tensor.isfinite().all() for tensor in saved.tensors.values())


def test_a_run_is_never_overwritten(tmp_path):
    late = Trainer(small(out=tmp_path, seed=1))
    train(out=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for start in late.train, lambda: Trainer(small(out=tmp_path)):
        with pytest.raises(FileExistsError, match="holds a run already"):
            start()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "is damaged"),
        (lambda b: b[:-9], "is damaged"),
        (lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], "checksum"),
        (lambda b: b.replace(b"CartPole", b"CartPale"), "checksum"),
        (lambda b: b.replace(b'"version":"1"', b'"version":"9"'), "version 9.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, damage, message):
    good = (FIXTURES / "run_v1" / "checkpoint.safetensors").read_bytes()
    (tmp_path / "checkpoint.safetensors").write_bytes(damage(good))
    for load in Trainer.resume, load_policy:
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def test_a_checkpoint_cannot_make_gymnasium_import_a_module(tmp_path):
    saved = Checkpoint.load(FIXTURES / "run_v1")
    saved.run["config"]["env_id"] = "this:CartPole-v1"
    saved.save(tmp_path)
    Trainer.resume(tmp_path).close()
    assert "this" not in sys.modules


def test_a_version_1_run_resumes(tmp_path):
    run = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    with Trainer.resume(run, steps=96) as trainer:
        trainer.train()
    assert [row["step"] for row in read_metrics(run)] == [32, 64, 96]


@pytest.mark.parametrize(
    "options",
    [{"steps": -1}, {"gamma": 1.5}, {"learning_rate": 0}, {"seed": -1}, {"hidden_sizes": [0]}],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TrainConfig("CartPole-v1", **options)


def test_runs_that_differ_in_seed_alone_share_a_curve(tmp_path):
    for name, seed, length in ("a", 0, 2), ("b", 1, 2), ("c", 0, 3):
        train("Counting-v0", out=tmp_path / name, seed=seed, env_kwargs={"length": length})
    groups = {group.label: group.runs for group in group_runs(sorted(tmp_path.iterdir()))}
    assert list(groups) == ["Counting-v0, a (2 runs)", "Counting-v0, c"]
    steps, values = aligned([rows for group in groups.values() for rows in group], "mean_return")
    assert (steps.tolist(), values.tolist()) == ([32, 64], [[3, 3], [3, 3], [6, 6]])


@pytest.mark.parametrize("last", [200_000, 400_000, 800_000, 2_000_000])
def test_the_step_labels_of_a_curve_do_not_overlap(tmp_path, monkeypatch, last):
    rows = [{"step": step, "mean_return": -30, "explained_variance": 0} for step in (0, last)]
    figures = []
    monkeypatch.setattr(plotting, "group_runs", lambda runs: [plotting.Group("a", [rows], [])])
    monkeypatch.setattr(plotting, "save_figure", lambda figure, out: figures.append(figure))
    plotting.plot_runs(tmp_path, "curves.png")
    figures[0].draw_without_rendering()
    for axes in figures[0].axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert len(boxes) > 3 and all(a.x1 + 4 < b.x0 for a, b in pairwise(boxes))


def stay(root):
    return root.set("action", torch.zeros(root.batch_size, dtype=torch.int64))


def test_evaluation_is_raw_under_nested_chains_and_teaches_them_nothing():
    inner = TransformedEnv(Counting(length=3), T.Compose(T.RewardScaling(0, 9), T.VecNorm()))
    env = TransformedEnv(inner, T.RewardNorm())
    env.rollout(3)
    before = env.state_dict()
    assert evaluate(env, stay, 2) == [6.0, 6.0]
    equal(env.state_dict(), before)
    env.rollout(3)
    assert inner.transform[1].statistics.count("observation") == 8


@pytest.mark.parametrize("batch", [lambda m: SerialEnv(2, m), lambda m: GymWrapper(Opaque(m))])
def test_evaluation_does_not_favour_short_episodes(batch):
    env = batch([lambda: Counting(length=1), lambda: Counting(length=9)])
    assert sorted(evaluate(env, stay, 5)) == [1, 1, 1, 45, 45]


def test_an_endless_episode_ends_the_evaluation():
    with pytest.raises(RuntimeError, match="not ended after 50 steps"):
        evaluate(GymWrapper(gym.make("CliffWalking-v1")), stay, 1, max_steps=50)


def test_evaluation_is_raw_under_chains_inside_a_batch_and_teaches_them_nothing():
    env = SerialEnv(2, lambda: TransformedEnv(Counting(), T.Compose(T.VecNorm(), T.RewardNorm())))
    env.rollout(2)
    before = env.state_dict()
    assert evaluate(env, stay, 2) == [3, 3]
    equal(env.state_dict(), before)
