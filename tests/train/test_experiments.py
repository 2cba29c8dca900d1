"""Evaluating, logging and tuning while a run goes on."""

import functools
import random

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict.nn import TensorDictModule, TensorDictSequential

import pipeline.transforms as T
from pipeline.envs import ParallelEnv, SerialEnv
from pipeline.train import Trainer, evaluate, load_policy, main, read_metrics
from pipeline.train.evaluation import EndlessEpisodeError
from pipeline.train.runs.checkpoints import Checkpoint
from tests.tensor_toys import SAME_STEP, Counters
from tests.toys import Counting, Opaque
from tests.train import parts
from tests.train.worlds import register, small, train


class Noisy(Counting):
    """Draws its rewards from the global generators."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.random() + np.random.random() + float(torch.rand(())), *rest


class Telling(Counting):
    def step(self, action):
        *rest, _ = super().step(action)
        success = {"is_success": self.episode % 2 == 0} if self.t == self.length else {}
        return *rest, {"cost": self.t, "log": {"height": 7.0}, "name": "text", **success}


register("Noisy-v0", Noisy)


def state(trainer):
    return [each.state_dict() for each in (trainer.actor, trainer.critic, trainer.env.transform)]


@pytest.mark.parametrize(("env_id", "memory"), [("Noisy-v0", None), ("CartPole-v1", "gru")])
def test_evaluating_changes_nothing_in_training(env_id, memory):
    plain, watched = (
        train(env_id, steps=128, memory=memory, **options)
        for options in ({}, {"eval_every": 32, "eval_episodes": 2})
    )
    torch.testing.assert_close(state(watched), state(plain), rtol=0, atol=0)
    assert watched.metrics["returns"] == plain.metrics["returns"]
    assert "eval_return" in watched.metrics and "eval_return" not in plain.metrics


def test_the_best_checkpoint_stays_beside_the_last_also_after_resuming(tmp_path):
    def set_policy(trainer):
        """Play well only between steps 64 and 128."""
        weight = trainer.actor.heads[0].linear.weight
        weight.data.copy_(torch.tensor([[-9.0], [9.0]]) * (1 if 64 <= trainer.step < 128 else -1))

    options = {"hidden_sizes": (), "eval_every": 60, "eval_episodes": 4}
    train("Bandit-v0", T.Compose(), set_policy, out=tmp_path, steps=192, **options)
    with Trainer.resume(tmp_path, steps=256) as trainer:
        trainer.train(set_policy)
    scores = {r["step"]: r["eval_return"] for r in read_metrics(tmp_path) if "eval_return" in r}
    assert scores == {64: 0, 128: 1, 192: 0, 256: 0}
    assert Checkpoint.load(tmp_path / "best").run["step"] == 128
    assert [load_policy(run).act([1.0]) for run in (tmp_path / "best", tmp_path)] == [1, 0]


def test_evaluating_the_trainers_env_changes_nothing_in_training():
    def score(trainer):
        scores.append(evaluate(trainer.env, trainer.actor, 2, seed=0))

    scores = []
    plain, watched = (train(steps=128, callback=callback) for callback in (None, score))
    torch.testing.assert_close(state(watched), state(plain), rtol=0, atol=0)
    assert watched.metrics["episodes"] == plain.metrics["episodes"] and len(scores) == 4


def test_evaluating_between_two_updates_cuts_no_episode_and_sees_what_was_set():
    with Trainer(small("Counting-v0")) as trainer:
        trainer.env.set_attr("length", 20)
        trainer.update()
        assert evaluate(trainer.env, trainer.actor, 2) == [210, 210]
        assert trainer.update()["returns"] == [210, 210]


def test_evaluate_leaves_batch_statistics_and_modes_as_they_were():
    layers = torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    choose = TensorDictModule(lambda x: x.argmax(-1), ["logits"], ["action"])
    logits = TensorDictModule(torch.nn.Sequential(*layers), ["observation"], ["logits"])
    evaluate(parts.cartpoles(2), TensorDictSequential(logits, choose), 2)
    assert layers[0].training and not layers[0].num_batches_tracked


@pytest.mark.parametrize(
    "make",
    [
        lambda n: SerialEnv(n, Telling),
        lambda n: ParallelEnv(n, Telling, workers=1),
        lambda n: gym.vector.SyncVectorEnv([Telling] * n),
        lambda n: Opaque([Telling] * n),
        lambda n: Opaque([Telling] * n, SAME_STEP),
    ],
)
def test_numbers_from_info_are_logged_and_are_no_inputs(make):
    logged = ["cost", "is_success", "log"]
    trainer = train("mine", env=make, log_info=logged, steps=24, rollout_steps=12)
    found = {name: value for name, value in trainer.metrics.items() if "/" in name}
    assert found == {
        "info/cost": 1.5,
        "final_info/cost": 2,
        "info/is_success": 0.5,
        "final_info/is_success": 0.5,
        "info/log/height": 7,
        "final_info/log/height": 7,
    }
    assert trainer.actor.in_keys == ["observation"]


def test_a_tensor_simulators_log_is_averaged():
    class Logging(Counters):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, info | {"log": {"Reward/alive": self.t.float().mean()}}

    metrics = train("mine", env=lambda n: Logging(lengths=[2] * n), log_info=["log", "t"]).metrics
    assert (metrics["info/log/Reward/alive"], metrics["final_info/t"]) == (1.5, 2)


def test_what_a_tensor_simulator_logs_of_the_episodes_that_it_resets_is_averaged():
    class Logging(Counters):
        def reset(self, **arguments):
            length = self.t.max()
            return super().reset(**arguments)[0], {"log": {"length": length}}

    metrics = train("mine", env=lambda n: Logging(lengths=[3] * n), log_info=["log"]).metrics
    assert metrics["info/log/length"] == 3


def test_an_info_that_never_comes_is_reported():
    with pytest.warns(UserWarning, match=r"log_info has \['cots', 'name'\]"):
        train("mine", env=lambda n: SerialEnv(n, Telling), log_info=["cots", "cost", "name"])


def test_numbers_that_a_callback_adds_are_logged(tmp_path):
    def add(trainer):
        if trainer.step:
            trainer.metrics |= {"half": torch.tensor(trainer.step / 2), "level": np.int64(3)}

    train(callback=add, out=tmp_path)
    assert [(row["half"], row["level"]) for row in read_metrics(tmp_path)] == [(16, 3), (32, 3)]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("half")
    assert [(event.step, event.value) for event in events] == [(32, 16), (64, 32)]


@pytest.mark.parametrize(("target", "factor"), [(1e3, 1.5), (1e-12, 1 / 1.5)])
def test_target_kl_adapts_the_rate_at_each_minibatch_and_a_resumed_run_keeps_it(
    target, factor, tmp_path
):
    train("Pendulum-v1", target_kl=target, learning_rate=2e-4, steps=32, out=tmp_path)
    with Trainer.resume(tmp_path, steps=64) as trainer:
        trainer.train()
    # The first of an update's four minibatches meets the policy that collected, and has no KL.
    rates = [row["learning_rate"] for row in read_metrics(tmp_path)]
    assert rates == pytest.approx([2e-4 * factor**3, 2e-4 * factor**6])


def test_clip_value_holds_the_critic_back():
    options = {"steps": 32, "epochs": 30, "learning_rate": 0.01}
    free, loose, held = (
        train("Counting-v0", clip_value=limit, **options).metrics["loss_critic"]
        for limit in (None, 1e6, 1e-3)
    )
    assert free == pytest.approx(loose, rel=1e-3)
    assert held > 2 * free


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_seed_covers_the_global_generators(workers):
    first, again = (train("Noisy-v0", workers=workers).metrics["returns"] for _ in range(2))
    assert first == again != train("Noisy-v0", seed=1).metrics["returns"]
    assert len(set(first)) == len(first)


def test_eval_saves_an_mp4_with_a_frame_for_each_step(tmp_path):
    train(out=tmp_path, env_kwargs={"max_episode_steps": 4})
    assert main(["eval", str(tmp_path), "--episodes", "2", "--mp4", str(tmp_path / "a.mp4")]) == 0
    with av.open(tmp_path / "a.mp4") as film:
        assert [(frame.width, frame.height) for frame in film.decode(video=0)] == [(600, 400)] * 8


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Masked-v0", {"memory": "lstm", "rollout_steps": 4, "minibatch_size": 4}),
        ("Groups-v0", {"squash": True, "activation": "elu", "clip_value": 0.2, "target_kl": 0.01}),
        ("Mixed-v0", {}),
        ("Camera-v0", {}),
        ("CartPole-v1", {"networks": parts.linear_networks}),
    ],
)
def test_the_policy_and_the_loss_each_trace_as_one_graph(env_id, options, monkeypatch):
    graphs, compile = [], torch.compile

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    plain = train(env_id, **options)
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=keep, fullgraph=True))
    traced = train(env_id, compile=True, **options)
    assert len(graphs) == 2
    torch.testing.assert_close(state(traced), state(plain), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("compile", [False, True])
def test_a_parameter_that_is_frozen_on_the_way_stays_as_it_is(compile, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with Trainer(small(compile=compile)) as trainer:
        trainer.update()
        frozen, free = trainer.critic.body[0].requires_grad_(False), trainer.critic.body[1]
        before = frozen.weight.clone(), free.weight.clone()
        trainer.update()
        assert frozen.weight.equal(before[0]) and not free.weight.equal(before[1])


def test_a_compiled_run_learns():
    options = {"steps": 1024, "envs": 4, "learning_rate": 0.01, "hidden_sizes": (8,)}
    with Trainer(small("Bandit-v0", compile=True, **options)) as trainer:
        assert trainer.train()["mean_return"] >= 0.95


def test_evaluations_in_workers_repeat():
    def make(n):
        return ParallelEnv(n, Noisy, workers=1)

    scores = []
    train(env=make, eval_every=32, callback=lambda t: scores.append(t.metrics["eval_return"]))
    assert len(scores) == 2 and scores[0] == scores[1]


@pytest.mark.parametrize("error", [EndlessEpisodeError, OSError])
def test_a_failed_evaluation_loses_no_progress(error, tmp_path, monkeypatch):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr("pipeline.train.evaluator.evaluate", fail)
    with pytest.raises(error) if error is OSError else pytest.warns(match="did not end"):
        train(out=tmp_path, eval_every=64)
    with Trainer.resume(tmp_path) as trainer:
        assert trainer.step == read_metrics(tmp_path)[-1]["step"] == 64


def test_a_callback_can_replace_a_logged_number(tmp_path):
    train(out=tmp_path, eval_every=64, callback=lambda t: t.metrics.update(eval_return=999))
    assert [row["eval_return"] for row in read_metrics(tmp_path)] == [999, 999]
