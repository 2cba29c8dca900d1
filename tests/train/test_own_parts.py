"""The trainer with a user's own envs, networks and chain."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensordict import nn as tdnn

import pipeline.transforms as T
from pipeline.envs import ParallelEnv, SerialEnv, TensorEnv, TransformedEnv
from pipeline.train import Trainer, export_policy, load_policy, main, read_metrics
from tests.tensor_toys import MODES, Counters, on_tensors
from tests.toys import Counting, Opaque
from tests.train import parts
from tests.train.replays import acts, sharpen, taped
from tests.train.worlds import small, train


def counting():
    return Counting(length=3, action_space=gym.spaces.Box(-1, 1, (1,)))


BATCHES = {
    "ours": lambda n: SerialEnv(n, counting),
    "behind a chain": lambda n: TransformedEnv(SerialEnv(n, counting), T.RewardScaling(0, 9)),
    "in a worker": lambda n: ParallelEnv(n, counting, workers=1),
    "Gymnasium's": lambda n: gym.vector.SyncVectorEnv([counting] * n),
    "with filler steps": lambda n: Opaque([counting] * n),
    "on tensors": lambda n: on_tensors(TransformedEnv(TensorEnv(Counters(lengths=[3] * n)))),
    **{mode.value: lambda n, mode=mode: Counters(mode, [3] * n) for mode in MODES},
}


@pytest.mark.parametrize("name", BATCHES)
def test_any_batch_trains_resumes_and_deploys_with_raw_returns(name, tmp_path):
    train("my robot", env=BATCHES[name], out=tmp_path, eval_every=64, eval_episodes=2)
    with Trainer.resume(tmp_path, steps=96, env=BATCHES[name]) as trainer:
        trainer.train()
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows] == [32, 64, 96]
    assert {value for row in rows for value in row["returns"]} == {6} == {rows[1]["eval_return"]}
    assert load_policy(tmp_path).act([1.0]).shape == (1,)


def test_an_id_with_only_a_vector_entry_point_trains(tmp_path, capsys):
    if "OnlyVector-v0" not in gym.registry:
        native = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
        gym.register("OnlyVector-v0", vector_entry_point=native)
    assert train("OnlyVector-v0", out=tmp_path).metrics["episodes"] > 0
    assert main(["eval", str(tmp_path), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2


def test_a_chain_that_comes_with_the_env_is_deployed_with_its_statistics(tmp_path):
    def make(n):
        return TransformedEnv(parts.cartpoles(n), T.Compose(T.VecNorm(), T.CatFrames(2, -1)))

    trainer = train("mine", T.CatFrames(2, -1), sharpen, env=make, out=tmp_path)
    chains = trainer.env.base_env.transform, trainer.env.transform
    whole = T.Compose(*(chain.frozen_copy() for chain in chains))
    *inputs, actions = taped(gym.make("CartPole-v1"), whole, trainer.actor)
    assert acts(load_policy(tmp_path), *inputs) == list(actions)
    with Trainer.resume(tmp_path, env=make) as resumed:
        torch.testing.assert_close(resumed.env.state_dict(), trainer.env.state_dict())


def test_own_networks_get_the_specs_of_one_env_after_the_chain_and_learn():
    seen = []

    def make(specs):
        seen.append(specs["observation"].shape)
        return parts.linear_networks(specs)

    options = {"steps": 3072, "envs": 8, "learning_rate": 0.05}
    trainer = train("Bandit-v0", T.CatFrames(3, -1), networks=make, **options)
    assert seen == [(3,)]
    assert trainer.metrics["mean_return"] >= 0.95


def flatten_as_cudnn_does(layer, _):
    """It puts the parameters into a buffer of its own, in another order."""
    parameters = [layer.bias, layer.weight]
    vector = torch.nn.utils.parameters_to_vector(parameters).detach()
    torch.nn.utils.vector_to_parameters(vector, parameters)


def clamp_by_assignment(layer, _):
    layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)


def clamp_in_place(layer, _):
    layer.weight.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize(
    ("moving", "staying"),
    [(flatten_as_cudnn_does, lambda *_: None), (clamp_by_assignment, clamp_in_place)],
)
def test_a_layer_that_moves_its_parameters_at_each_call_learns_as_any_other(moving, staying):
    def weights_after_training(hook):
        def networks(specs):
            actor, critic = parts.linear_networks(specs)
            critic.module.register_forward_pre_hook(hook)
            return actor, critic

        trainer = train(networks=networks)
        return [*trainer.actor.parameters(), *trainer.critic.parameters()]

    torch.testing.assert_close(weights_after_training(moving), weights_after_training(staying))


@pytest.mark.slow
def test_a_layer_that_moves_its_parameters_learns_the_same_with_compile():
    def weights_after_training(**options):
        def networks(specs):
            actor, critic = parts.linear_networks(specs)
            critic.module.register_forward_pre_hook(clamp_by_assignment)
            return actor, critic

        return list(train(networks=networks, steps=32, **options).critic.parameters())

    with pytest.warns(UserWarning, match="The loss runs uncompiled"):
        compiled = weights_after_training(compile=True)
    torch.testing.assert_close(compiled, weights_after_training())


def test_torchrls_actor_and_lazy_layers_train_and_deploy(tmp_path):
    from torchrl.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal

    def make(specs):
        body = torch.nn.Sequential(MLP(out_features=2, num_cells=[8]), NormalParamExtractor())
        actor = ProbabilisticActor(
            tdnn.TensorDictModule(body, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=TanhNormal,
            return_log_prob=True,
        )
        return actor, tdnn.TensorDictModule(MLP(out_features=1), ["observation"], ["state_value"])

    trainer = train("Pendulum-v1", networks=make, out=tmp_path)
    *inputs, actions = taped(gym.make("Pendulum-v1"), trainer.env.transform, trainer.actor, 5)
    chosen = acts(load_policy(tmp_path, networks=make), *inputs)
    torch.testing.assert_close(chosen, list(actions))
    outputs = export_policy(tmp_path, tmp_path / "a.pt2", networks=make)["outputs"]
    assert list(outputs) == ["action", "valid"]


def test_loading_names_the_argument_that_is_missing(tmp_path):
    given = {"env": parts.cartpoles, "networks": parts.linear_networks}
    given["transform"] = parts.encoding_chain()
    train("mine", out=tmp_path, **given)
    for missing in given:
        others = {name: part for name, part in given.items() if name != missing}
        with pytest.raises(ValueError, match=f"Give it again, as {missing}="):
            Trainer.resume(tmp_path, **others)
        if others.pop("env", None):
            with pytest.raises(ValueError, match=f"Give it again, as {missing}="):
                load_policy(tmp_path, **others)
            with pytest.raises(ValueError, match=f"Give it again, as {missing}="):
                export_policy(tmp_path, tmp_path / "policy.pt2", **others)


def test_a_given_encoder_gets_the_weights_that_the_run_had(tmp_path):
    trainer = train(transform=parts.encoding_chain(), callback=sharpen, out=tmp_path)
    *inputs, actions = taped(gym.make("CartPole-v1"), trainer.env.transform, trainer.actor)
    assert acts(load_policy(tmp_path, transform=parts.encoding_chain()), *inputs) == list(actions)
    other = parts.encoding_chain()
    other[0] = T.UnaryTransform(["observation"], ["observation"], fn=torch.sinh)
    with pytest.raises(ValueError, match="holds 1 of .*asinh.* has .*'sinh'"):
        load_policy(tmp_path, transform=other)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"env": lambda n: gym.make("CartPole-v1")}, ValueError, "SerialEnv"),
        ({"env": lambda n: parts.cartpoles(n + 1)}, ValueError, "batch of 2 envs"),
        ({"env": parts.cartpoles(2)}, TypeError, "env must be a function"),
        ({"env": parts.cartpoles, "workers": 1}, ValueError, "workers cannot split"),
        ({"networks": lambda specs: None}, TypeError, "an actor and a critic"),
        ({"networks": torch.nn.Linear(1, 1)}, TypeError, "networks must be a function"),
        ({"networks": parts.linear_networks, "memory": "gru"}, ValueError, "memory is an option"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        train(**given)


@pytest.mark.parametrize("name", ["actor", "critic", "env"])
def test_replacing_a_part_of_a_trainer_is_refused(name):
    with Trainer(small()) as trainer, pytest.raises(AttributeError, match="cannot be replaced"):
        setattr(trainer, name, torch.nn.Linear(1, 1))


def test_every_command_takes_the_parts_by_name(tmp_path, capsys):
    names = {"env-factory": "cartpoles", "networks": "recurrent_networks"}
    names["transform"] = "encoding_chain"
    given = [f"--{option}={parts.__name__}:{name}" for option, name in names.items()]
    run, sizes = tmp_path / "run", ["--envs", 2, "--rollout-steps", 16, "--epochs", 1]
    for words in (
        ["train", "--steps", 32, "--out", run, *sizes],
        ["train", "--resume", run, "--steps", 64],
        ["eval", run, "--episodes", 1, "--gif", tmp_path / "a.gif"],
        ["export", run, "--out", tmp_path / "a.pt2"],
        ["plot", run, "--out", tmp_path / "a.png"],
        ["inspect", "--steps", 5],
    ):
        assert main([*map(str, words), *given, "--import", "json"]) == 0, capsys.readouterr().err
    assert main(["eval", str(run)]) == 1
    assert "--env-factory MODULE:NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--import", "no_such_module"], "cannot import 'no_such_module'"),
        (["--import", "my/envs.py"], "a module's name"),
        (["--networks", "json"], "MODULE:NAME"),
        (["--networks", "json:nets"], "has no 'nets'"),
        (["--env-factory", "math:pi"], "needs a function"),
    ],
)
def test_a_wrong_name_is_explained(words, message, capsys):
    assert main(["inspect", "CartPole-v1", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_module_in_the_current_folder_registers_an_env_for_the_workers(tmp_path):
    entry = "gymnasium.envs.classic_control:CartPoleEnv"
    (tmp_path / "mine.py").write_text(f"import gymnasium\ngymnasium.register('Mine-v0', '{entry}')")
    command = [Path(sys.executable).with_name("pipeline"), "train", "Mine-v0", "--import", "mine"]
    command += ["--steps", "32", "--envs", "2", "--workers", "1", "--out", "run"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert read_metrics(tmp_path / "run")[-1]["step"] == 32


def clipping(n, high=1.0):
    return TransformedEnv(parts.cartpoles(n), T.ClipTransform(high=high))


@pytest.mark.parametrize(
    "edit", [lambda c: setattr(c[0], "high", 2.0), lambda c: c.append(T.VecNorm())]
)
def test_a_factory_that_would_undo_an_edit_of_its_chain_is_refused(edit, tmp_path, capsys):
    train(env=clipping, out=tmp_path, steps=32, callback=lambda t: edit(t.env.base_env.transform))
    with pytest.raises(ValueError, match="builds other transforms.*ClipTransform"):
        Trainer.resume(tmp_path, steps=64, env=clipping)

    def edited(n):
        env = clipping(n)
        edit(env.transform)
        return env

    with Trainer.resume(tmp_path, steps=64, env=edited) as trainer:
        assert trainer.train()["step"] == 64


def test_evaluation_gets_the_weights_of_the_chains_inside_the_batch(tmp_path):
    seen = []

    def make(n):
        shift = float(len(seen))
        seen.append(SerialEnv(n, lambda: TransformedEnv(counting(), T.ObservationNorm(shift, 1))))
        return seen[-1]

    train(env=make, out=tmp_path, eval_every=32, eval_episodes=1)
    assert seen[1].state_dict()["envs.0.transform.0.loc"] == 0

    def edit(trainer):
        trainer.env.edit_transforms(lambda chain: setattr(chain[0], "clip", 1.0))

    train(env=make, eval_every=32, eval_episodes=1, callback=edit, refit=False)
    assert seen[3].observation_spec["observation"].high.max() == 1


def test_a_factory_that_gives_one_env_twice_is_refused():
    simulator = Counters()
    with pytest.raises(ValueError, match="same env twice"):
        train(env=lambda n: simulator, envs=2, eval_every=32)


def test_replaced_layers_never_reach_the_checkpoint_and_frozen_ones_stay_frozen(tmp_path):
    def change(trainer):
        trainer.critic.requires_grad_(False)
        if trainer.step == 64:
            trainer.actor.body = torch.nn.Linear(4, 64)

    with pytest.raises(ValueError, match="would not load"):
        train(out=tmp_path, callback=change)
    with Trainer.resume(tmp_path) as trainer:
        assert trainer.step == 64
        assert not any(each.requires_grad for each in trainer.critic.parameters())


def test_a_function_deploys_unless_it_uses_the_reward(tmp_path):
    def double(data):
        return data.set("observation", 2 * data["observation"])

    def add_reward(data):
        return data.set("observation", data["observation"] + data.get("reward", 0))

    for function in double, add_reward:
        train(transform=function, out=tmp_path / function.__name__)
    export_policy(tmp_path / "double", tmp_path / "policy.pt2", transform=double)
    with pytest.raises(ValueError, match="depends on the reward"):
        load_policy(tmp_path / "add_reward", transform=add_reward)
