"""Runs that start from a dataset. A policy that follows the wave has a return of 25."""

import math

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import pipeline.transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.train import Trainer, evaluate, export_policy, load_policy, main, read_metrics
from pipeline.train.deploy.policy import program_of
from pipeline.train.distilling import cloning
from tests.train.test_distilling import SIZES, own_networks, played, taught
from tests.train.test_start_from import balance
from tests.train.test_training_and_deployed import onnx_actions
from tests.train.worlds import Wave, follow_the_wave, small, take_the_hint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def recorded(env_id, teacher, steps):
    def acting(root):
        return root.set("action", teacher(root)["action"].to(env.action_spec.dtype))

    env = GymEnv(env_id)
    env.set_seed(0)
    return env.rollout(steps, acting, break_when_any_done=False)


@pytest.fixture(scope="module")
def waves():
    return recorded("Wave-v0", follow_the_wave, 1000)


def cloned(folder, data, chain=None, env_id="Wave-v0", networks=None, **options):
    config = small(env_id, out=folder, **SIZES | {"steps": 0, "clone_epochs": 100} | options)
    chain = None if chain is None else T.Compose(*chain)
    with Trainer(config, transform=chain, networks=networks, start_from=data) as trainer:
        trainer.train()
    return trainer


def ranges():
    return T.RangeNorm(["phase", "noise"], in_keys_inv=["action"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chain": [ranges(), T.CatFrames(2, -1, ["phase"])]},
        {"chain": [ranges(), T.ActionChunk(4, execute=3)]},
        {"chain": [T.ActionDiscretizer(21)]},
        {"chain": [T.ActionScaling()], "squash": True},
    ],
    ids=["default", "ranges", "chunks", "bins", "squashed"],
)
def test_a_clone_takes_no_env_step_and_acts_as_the_data_does(options, waves, tmp_path):
    before, data = Wave.steps, waves.clone()
    trainer = cloned(tmp_path, data, **options)
    assert Wave.steps == before and (data == waves).all()
    assert played(tmp_path) > 23
    assert 0 < trainer.metrics["clone_loss_held_out"] < 2 * trainer.metrics["clone_loss"]


def test_a_users_networks_learn_as_much_as_from_the_teacher_itself(waves, tmp_path):
    cloned(tmp_path / "clone", waves, [], networks=own_networks)
    taught(tmp_path / "student", networks=own_networks, steps=0)
    clone, student = (played(tmp_path / x, networks=own_networks) for x in ("clone", "student"))
    assert clone == pytest.approx(student, abs=0.5) and student > 22


def test_the_loss_is_the_squared_error_and_held_out_episodes_are_not_learned(tmp_path):
    data = recorded("Wave-v0", lambda root: root.set("action", torch.rand(1) * 2 - 1), 50)
    trainer = cloned(None, data, [T.VecNorm()], clone_epochs=5000)
    errors = (trainer.actor.get_dist(trainer.env.transform(data)).mode - data["action"]).square()
    losses = [trainer.metrics[name] for name in ("clone_loss", "clone_loss_held_out")]
    assert losses == pytest.approx(sorted(errors.view(2, 25).mean(1).tolist()), rel=1e-3)
    assert losses[0] < 0.1 < 0.3 < losses[1]
    assert cloned(None, data[:25], clone_epochs=1).metrics["clone_loss_held_out"] is None


def test_data_too_large_for_one_round_is_learned_part_by_part(waves, tmp_path, monkeypatch):
    monkeypatch.setattr(cloning, "_MOST_ELEMENTS", 300)
    cloned(tmp_path, waves.split(64))
    assert played(tmp_path) > 23


def test_steps_without_order_serve_a_chain_without_history(waves, tmp_path):
    shuffled = waves.rename(None)[torch.randperm(1000)].select("phase", "noise", "action")
    cloned(tmp_path, shuffled)
    assert played(tmp_path) > 23
    with pytest.raises(ValueError, match="memory need episodes"):
        cloned(None, shuffled, memory="gru")


def test_a_loader_that_shuffles_and_a_data_frame_are_datasets(waves):
    rows = torch.randperm(1000).split(100)
    loader = [waves[each].refine_names("time").exclude(("next", "reward")) for each in rows]
    chain = cloned(None, loader, [T.VecNorm(), T.RewardNorm()], clone_epochs=1).env.transform
    assert chain[0].statistics.count("phase") == 1000 + 1000 // 25
    table = pd.DataFrame({"obs": [[0.0, 1, 2, 3]] * 4, "action": 1, "episode": [0, 0, 1, 1]})
    assert cloned(None, table, env_id="CartPole-v1").metrics["clone_loss"] < math.log(2)


def test_an_action_that_its_mask_forbids_is_named():
    def make(n):
        return GymEnv("Taxi-v4", info_keys=["action_mask"], num_envs=n)

    data = TransformedEnv(make(1), T.ActionMask()).rollout(9)
    data["action"][0, 5] = data["action_mask"][0, 5].byte().argmin()
    with pytest.raises(ValueError, match="In row 5 of the data, 'action_mask' forbids"):
        Trainer(small("taxi", steps=0), env=make, start_from=data)


def test_a_clone_with_memory_learns_from_whole_episodes(tmp_path):
    (buffer := ReplayBuffer(800)).extend(recorded("Cue-v0", take_the_hint, 800))
    cloned(tmp_path, buffer, [T.Exclude("hint")], "Cue-v0", memory="gru", clone_epochs=60)
    assert played(tmp_path, "Cue-v0") == 8


def test_chains_inside_the_batch_are_fitted_too(waves, tmp_path):
    def make(n):
        return SerialEnv(n, lambda: TransformedEnv(GymEnv("Wave-v0"), ranges()))

    config = small("waves", out=tmp_path, **SIZES | {"steps": 0, "clone_epochs": 100})
    with Trainer(config, env=make, transform=T.Compose(), start_from=waves) as trainer:
        trainer.train()
    assert played(tmp_path) > 23


@pytest.mark.parametrize("stops", [False, True], ids=["at once", "on resuming"])
def test_ppo_goes_on_with_a_warm_critic(stops, waves, tmp_path):
    options = {"refit_steps": 3000, "initial_std": 0.1}
    trainer = cloned(tmp_path, waves, steps=0 if stops else 400, **options)
    if stops:
        with Trainer.resume(tmp_path, steps=400) as resumed:
            resumed.train()
    first, second = read_metrics(tmp_path)
    assert first["clone_loss"] < 0.01 and first["refit_return_after"] > 23 and played(tmp_path) > 23
    assert "clone_loss" not in second and trainer.step == (0 if stops else 400)
    cold = cloned(None, waves, steps=200, **options | {"refit_steps": 0})
    assert first["loss_critic"] < cold.metrics["loss_critic"] / 2
    before = Wave.steps
    Trainer.resume(tmp_path, steps=600).close()
    assert Wave.steps == before


def test_a_chunk_is_played_alike_in_an_env_by_the_loaded_policy_and_from_a_file(tmp_path):
    data = recorded("Pendulum-v1", lambda root: root.set("action", root["observation"][1:2]), 200)
    chain = [T.RangeNorm(["observation"], in_keys_inv=["action"]), T.ActionChunk(4, 3)]
    trainer = cloned(tmp_path, data, chain, "Pendulum-v1", clone_epochs=20)
    env = TransformedEnv(
        GymEnv("Pendulum-v1", max_episode_steps=5), trainer.env.transform.clone(), keep_raw=True
    )
    live = env.rollout(
        9, lambda x: x.set("action", trainer.actor.get_dist(x).mode), break_when_any_done=False
    )
    raw = env.transform.inv(live["raw"])
    seen, firsts = raw["observation"].numpy(), (raw["index_in_episode"] == 0).flatten().tolist()

    policy, runs, acted = load_policy(tmp_path), [], []
    program_of(policy).actor.body.register_forward_hook(lambda *_: runs.append(len(acted)))
    for observation, is_first in zip(seen, firsts):
        if is_first:
            policy.reset()
        acted.append(policy.act(observation))
    assert runs == [0, 3, 5, 8]
    export_policy(tmp_path, tmp_path / "policy.onnx")
    for actions in acted, onnx_actions(tmp_path / "policy.onnx", seen, firsts):
        np.testing.assert_allclose(actions, raw["action"], atol=1e-5)


def test_a_deployed_policy_takes_the_centre_of_a_random_crop(tmp_path):
    data = GymEnv("Camera-v0").rollout(20, break_when_any_done=False)
    chain = [T.ToTensorImage(), T.RandomCrop(36)]
    trainer = cloned(tmp_path, data, chain, "Camera-v0", clone_epochs=1)
    program = program_of(load_policy(tmp_path))
    image = data["observation"][0]
    seen = program({"observation": image}, torch.tensor(True), program.blank_state)[2]
    assert seen["observation"].equal(image[:, 2:38].permute(2, 0, 1) / 255)
    assert trainer.env.transform[1].training
    export_policy(tmp_path, tmp_path / "policy.onnx")


@pytest.mark.parametrize("form", ["file", "minari"])
def test_the_command_takes_a_file_or_a_minari_id(form, tmp_path, monkeypatch, capsys):
    data = recorded("CartPole-v1", balance, 2000).reshape(4, 500)
    source = tmp_path / "steps.npz"
    columns = {
        "obs": data["observation"].flatten(0, 1).double(),
        "action": data["action"].flatten(),
    }
    np.savez(source, **columns, episode=np.arange(2000) // 500)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    if form == "minari":
        episodes = [
            EpisodeBuffer(
                observations=torch.cat(
                    [row["observation"], row["next", "observation"][-1:]]
                ).numpy(),
                actions=row["action"].numpy(),
                rewards=[1.0] * 500,
                terminations=[False] * 500,
                truncations=[False] * 499 + [True],
            )
            for row in data
        ]
        minari.create_dataset_from_buffers(
            source := "poles/good-v0", episodes, gym.make("CartPole-v1")
        )
    words = ["train", "CartPole-v1", "--steps", "0", "--out", str(tmp_path / "run"), "--start-from"]
    assert main([*words, "poles/absent-v0"]) == 1
    assert "neither a folder nor a Minari dataset" in capsys.readouterr().err
    assert main([*words, str(source), "--clone-epochs", "100"]) == 0
    assert "On held-out episodes it is 0." in capsys.readouterr().out
    with Trainer.resume(tmp_path / "run") as trainer:
        assert min(evaluate(trainer.env, trainer.actor, 3, seed=0)) > 400


def behind_a_scaling(_):
    env = TransformedEnv(GymEnv("Wave-v0"), T.ActionScaling(), keep_raw=True)
    return env.rollout(5)


def with_nan(data):
    data["action"][7] = torch.nan
    return data


MISFITS = {
    "an entry": (
        lambda x: x.exclude("noise", ("next", "noise")),
        "has 'noise', which the data lacks",
    ),
    "a shape": (
        lambda x: x.set("action", x["phase"]),
        r"'action' in shape \(2,\), and the env in \(1,\)",
    ),
    "a NaN": (with_nan, "'action' is not finite: row 7 "),
    "other units": (
        lambda x: x.set("action", 180 * x["action"]),
        "Most values of 'action' lie far outside",
    ),
    "not raw": (behind_a_scaling, 'Give their entry "raw"'),
    "the policy's": (lambda x: behind_a_scaling(x)["raw"], r"Give chain.inv\(data\)"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_data_that_does_not_fit_the_env_is_refused_before_the_folder_is_made(
    misfit, waves, tmp_path
):
    spoil, message = MISFITS[misfit]
    with pytest.raises(ValueError, match=message):
        cloned(tmp_path / "run", spoil(waves.clone()))
    assert not (tmp_path / "run").exists()


def test_options_of_cloning_are_refused_without_a_dataset():
    with pytest.raises(ValueError, match="steps must be at least 1, unless"):
        Trainer(small(steps=0))
    with pytest.raises(ValueError, match="clone_epochs would do nothing"):
        Trainer(small(clone_epochs=3), start_from=balance)
