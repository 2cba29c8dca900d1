"""Runs that start from a teacher."""

import statistics

import gymnasium as gym
import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type

import pipeline.transforms as T
from pipeline.envs import GymEnv, PettingZooEnv, SerialEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.train import TrainConfig, Trainer, evaluate, load_policy, main, read_metrics
from pipeline.train.runs.plotting import group_runs
from tests.agent_toys import Shifts
from tests.train.test_distilling import SIZES, own_networks, played, taught
from tests.train.worlds import Wave, follow_the_wave, small, take_the_hint, train


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    chain = [T.ActionScaling(), T.ActionClip(), T.Exclude("noise"), T.LastAction(), T.VecNorm()]
    return taught(tmp_path_factory.mktemp("teacher"), chain)


def files_in(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


def balance(root):
    return root.set("action", root["observation"] @ torch.tensor([0.1, 0.3, 3, 1]) > 0)


def test_ppo_goes_on_from_a_controller_with_a_warm_critic_and_does_not_unlearn_it():
    config = TrainConfig("CartPole-v1", steps=4096, refit_steps=20_000)
    with Trainer(config, start_from=balance) as trainer:
        assert evaluate(trainer.env, trainer.actor, 4, seed=0) == [500] * 4
        first = dict(trainer.update())
        trainer.train()
        assert evaluate(trainer.env, trainer.actor, 4, seed=0) == [500] * 4
    assert first["refit_return_before"] == first["refit_return_after"] == 500
    assert 19_000 < first["refit_steps"] <= 20_000 and first["step"] == 1024
    assert first["kl"] < 0.03 and first["entropy"] > 0.05
    with Trainer(config) as cold:
        assert first["loss_critic"] < cold.update()["loss_critic"] / 4


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_sizes": (32, 32, 32), "squash": True},
        {"chain": [T.ActionDiscretizer(21), T.CatFrames(2, -1, ["phase"])]},
        {"networks": own_networks},
    ],
    ids=["other sizes", "another chain", "a user's networks"],
)
def test_another_run_teaches_and_is_left_untouched(options, teacher, tmp_path):
    files, before = files_in(teacher), Wave.steps
    taught(tmp_path, teacher=teacher, **options)
    assert read_metrics(tmp_path)[0]["refit_steps"] == Wave.steps - before - 200 <= 4000
    assert played(tmp_path, networks=options.get("networks")) > 22
    assert files_in(teacher) == files


def test_a_teacher_with_parts_of_its_own_comes_as_a_loaded_policy(tmp_path):
    first = taught(tmp_path / "first", networks=own_networks)
    with pytest.raises(ValueError, match=r"start_from=load_policy\(run, networks="):
        Trainer(small("Wave-v0"), start_from=first)
    taught(tmp_path / "second", teacher=load_policy(first, networks=own_networks))
    assert played(tmp_path / "second") > 23


def waves_with(*keys, **others):
    def make():
        env = gym.wrappers.FilterObservation(Wave(), list(keys))
        space = gym.spaces.Dict({**env.observation_space, **others})
        return gym.wrappers.TransformObservation(env, lambda x: space.sample() | x, space)

    return lambda n: SerialEnv(n, make)


def test_the_env_may_have_more_entries_than_the_teacher_knows_and_lack_those_it_ignores(teacher):
    make = waves_with("phase", extra=gym.spaces.Box(-1, 1, (2,)))
    config = small("waves", refit_steps=4000, **SIZES)
    with Trainer(config, env=make, start_from=teacher) as trainer:
        assert statistics.fmean(evaluate(trainer.env, trainer.actor)) > 23


def test_chains_inside_the_batch_keep_the_statistics_of_each_run(tmp_path):
    def make(n):
        def one():
            norm = T.ObservationNorm(shift, 3, ["phase"])
            return TransformedEnv(GymEnv("Wave-v0"), norm)

        return SerialEnv(n, one)

    def controller(root):
        return root.set("action", (root["phase"][..., :1] - 1) / 3)

    for shift, name, source in (1, "first", controller), (-2, "second", tmp_path / "first"):  # noqa: B007
        config = small("waves", refit_steps=4000, out=tmp_path / name, **SIZES)
        with Trainer(config, env=make, transform=T.Compose(), start_from=source) as trainer:
            trainer.save()
        assert played(tmp_path / name) > 23


@pytest.mark.parametrize(
    "options",
    [pytest.param({"memory": "gru"}, marks=pytest.mark.slow), {"critic_keys": ["state"]}],
    ids=str,
)
def test_agents_that_come_and_go_learn_from_a_function_of_their_whole_batch(options):
    shapes = set()

    def by_index(root):
        shapes.add(tuple(root.shape))
        return root.set("action", torch.arange(3).expand(root.shape))

    def make(n):
        return PettingZooEnv(n, Shifts, state=True)

    config = small("shifts", refit_steps=600, envs=5, **options)
    with Trainer(config, env=make, start_from=by_index) as trainer:
        trainer.env.transform.append(T.Delay(1, ["observation"], ["action"]))
        assert trainer.update()["refit_return_after"] == trainer.metrics["refit_return_before"]
        with set_interaction_type(InteractionType.DETERMINISTIC):
            data = trainer.env.rollout(8, trainer.actor, break_when_any_done=False)
    # Behind the lag, the choice at an agent's last step never reaches the env, and has no teacher.
    arrives = (data["valid"] & ~data["next", "done"])[..., 0]
    assert arrives.sum() == 5 * 2 * (1 + 3 + 2)
    assert (data["action"] == torch.arange(3)[:, None])[arrives].all()
    assert shapes == {(5, 3), (4, 3)}


MISFITS = {
    "an entry": (waves_with("noise"), "reads 'phase', which the env lacks"),
    "a shape": (
        waves_with("noise", phase=gym.spaces.Box(-1, 1, (3,))),
        r"reads 'phase' as numbers of shape \(2,\), but the env has numbers of shape \(3,\)",
    ),
    "the actions": (
        lambda n: SerialEnv(n, lambda: gym.wrappers.RescaleAction(Wave(), -1, 1)),
        "The teacher writes .*low=-2.* but the env takes .*low=-1",
    ),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_run_that_does_not_fit_is_refused_before_the_folder_is_made(name, teacher, tmp_path):
    make, message = MISFITS[name]
    with pytest.raises(ValueError, match=message):
        Trainer(small("waves", out=tmp_path / "run"), env=make, start_from=teacher)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (take_the_hint, KeyError, "an entry that the env lacks: .*hint"),
        (lambda root: root, ValueError, "must set 'action'"),
        (lambda root: root["phase"], ValueError, "must set 'action'"),
        (lambda root: root.set("action", root["phase"]), ValueError, r"takes \(2, 1\)"),
        (lambda root: root.set("action", root["noise"] * torch.nan), ValueError, "not in Bounded"),
        (make_actor_critic(GymEnv("Wave-v0"))[0], TypeError, "cannot teach without its chain"),
        (3, TypeError, "start_from takes the folder of a run"),
        ("nowhere", FileNotFoundError, "not the folder of a run"),
    ],
)
def test_a_bad_teacher_is_refused_before_the_folder_is_made(source, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Trainer(small("Wave-v0", out=tmp_path / "run"), start_from=source)
    assert not list(tmp_path.iterdir())


def test_the_command_shows_the_distilling_and_a_plot_keeps_such_runs_apart(
    teacher, tmp_path, capsys
):
    words = ["train", "Wave-v0", "--steps", "64", "--envs", "2", "--refit-steps", "1000", "--out"]
    assert main([*words, f"{tmp_path}/a", "--start-from", str(teacher)]) == 0
    shown = capsys.readouterr().out
    assert " of 1,000 env steps" in shown and "Distilled the teacher. The return is 24." in shown
    assert main([*words, f"{tmp_path}/b"]) == 0
    assert len(group_runs([tmp_path / "a", tmp_path / "b"])) == 2
    assert main(["train", "--resume", f"{tmp_path}/a", "--start-from", str(teacher)]) == 2


def test_a_teacher_needs_no_refitting_of_later_edits():
    config = small("Wave-v0", refit=False, refit_steps=300)
    with Trainer(config, start_from=follow_the_wave) as trainer:
        assert trainer.train()["step"] == 64
    with pytest.raises(ValueError, match="refit_steps would do nothing without refit"):
        train(refit=False, refit_steps=300)
