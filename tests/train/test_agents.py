"""One policy for all agents: training, evaluating and deploying."""

import copy
import json

import mpe2  # noqa: F401 - registers its envs
import numpy as np
import pettingzoo
import pytest
import torch
from tensordict.nn import TensorDictModule

import pipeline.transforms as T
from pipeline.envs import PettingZooEnv
from pipeline.models import make_actor_critic
from pipeline.train import TrainConfig, Trainer, export_policy, load_policy, main, read_metrics
from pipeline.train.ppo import PPO
from tests.agent_toys import Shifts

SMALL = {"envs": 2, "rollout_steps": 8, "epochs": 1, "hidden_sizes": (8,)}


@pytest.mark.parametrize(
    "options", [{}, {"memory": "gru"}, {"critic_keys": ["state"]}, {"refit": True}], ids=str
)
def test_steps_and_returns_are_those_of_worlds(options, tmp_path):
    def make(n):
        return PettingZooEnv(n, lambda: Shifts(masks="info"), state=True)

    def stack_frames(trainer):
        if options.get("refit") and trainer.step == 16:
            trainer.env.transform.append(T.CatFrames(2, -1, ["observation"]))

    config = TrainConfig(
        "shifts", steps=32, eval_every=16, log_info=["t"], out=tmp_path, **SMALL | options
    )
    with Trainer(config, env=make) as trainer:
        trainer.train(stack_frames)
        assert "state" not in trainer.actor.in_keys
        assert ("state" in trainer.critic.in_keys) == ("critic_keys" in options)
    first, last = read_metrics(tmp_path)
    mean_return = pytest.approx((2 * 1 + 4 * 2 + 3 * 3) / 3)
    assert (last["step"], last["episodes"], last["eval_return"]) == (32, 8, mean_return)
    assert last["returns"] == [mean_return] * 4
    assert last["final_info/t"] == pytest.approx((2 + 4 + 4) / 3)
    assert first.get("refit_kl", 0) < 1e-9 and ("refit_kl" in first) == ("refit" in options)


@pytest.mark.parametrize("env_id", ["vmas/navigation", "mpe/simple_spread-v4"])
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_central_critic_runs_once_for_a_world_and_learns_the_same(env_id, noise, monkeypatch):
    def rows_and_weights():
        kwargs = {"n_agents": 3} if "vmas" in env_id else {}
        config = TrainConfig(env_id, critic_keys=["state"], env_kwargs=kwargs, **SMALL)
        chain, rows = T.Compose(T.VecNorm(), *[T.AddNoise(noise, ["state"])] * bool(noise)), []
        with Trainer(config, transform=chain) as trainer:
            trainer.critic.body.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
            trainer.update()
        return rows[-1], [*trainer.actor.parameters(), *trainer.critic.parameters()]

    rows, weights = rows_and_weights()
    monkeypatch.setattr(PPO, "_agents_with_one_value", lambda *_: 1)
    all_rows, expected = rows_and_weights()
    assert (rows, all_rows) == (48 if noise else 16, 48)  # Each agent gets noise of its own.
    torch.testing.assert_close(weights, expected)


def test_a_central_critic_with_batch_normalisation_takes_a_minibatch_of_one_world():
    class OverAllRows(torch.nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.flatten(0, -2)).view_as(x)

    def networks(specs):
        (width,) = specs["state"].shape
        layers = torch.nn.Sequential(OverAllRows(width), torch.nn.Linear(width, 1))
        return make_actor_critic(specs)[0], TensorDictModule(layers, ["state"], ["state_value"])

    sizes = {"envs": 2, "rollout_steps": 4, "epochs": 1, "minibatch_size": 4}
    config = TrainConfig("mpe/simple_spread-v4", env_kwargs={"state": True}, **sizes)
    with Trainer(config, networks=networks) as trainer:
        assert trainer.update()["loss_critic"] > 0


def test_joining_the_observations_keeps_the_state_from_the_actor():
    config = TrainConfig("mpe/simple_spread-v4", critic_keys=["state"], **SMALL)
    with Trainer(config, transform=T.CatTensors()) as trainer:
        assert trainer.env.specs["observation_vector"].shape == (18,)
        assert trainer.actor.in_keys == ["observation_vector"]
    with pytest.raises(ValueError, match="PettingZoo has 'mpe/simple_spread-v4'"):
        Trainer(TrainConfig("mpe/simple_spread-v3"))


def test_one_deployed_policy_serves_each_agent_without_the_state(tmp_path):
    kwargs = {"agent_id": True, "continuous_actions": True}
    config = TrainConfig(
        "mpe/simple_spread-v4", 16, out=tmp_path, env_kwargs=kwargs, critic_keys=["state"], **SMALL
    )
    chain = T.Compose(T.ActionClip(), T.VecNorm(), T.CatFrames(2, -1, ["observation"]))
    with Trainer(config, transform=chain) as trainer:
        trainer.train()
        trainer.env.transform.freeze()
        trainer.env.set_seed(0)
        live = trainer.env.rollout(
            5, lambda root: root.set("action", trainer.actor.get_dist(root).mode)
        )
    manifest = export_policy(tmp_path, tmp_path / "policy.pt2")
    assert list(manifest["inputs"])[:3] == ["observation", "info.agent_id", "is_first"]

    world = pettingzoo.make("parallel", config.env_id, continuous_actions=True)
    (seen, _), policy = world.reset(seed=0), load_policy(tmp_path)
    policies = {agent: copy.deepcopy(policy) for agent in world.agents}
    ids = dict(zip(world.agents, np.eye(3)))
    for step in live[0].unbind(-1):
        actions = {x: policies[x].act(seen[x], {"agent_id": ids[x]}) for x in world.agents}
        torch.testing.assert_close(torch.tensor(np.array([*actions.values()])), step["action"])
        seen = world.step(actions)[0]
    with pytest.raises(ValueError, match="lacks 'agent_id'"):
        policy.act(seen["agent_0"], {})


@pytest.mark.parametrize(
    "words",
    [
        ["mpe/simple_spread-v4", "--workers", "1", "--env-kwargs", '{"max_cycles": 4}'],
        ["vmas/navigation", "--env-kwargs", '{"max_steps": 4, "n_agents": 2}'],
    ],
    ids=["pettingzoo", "vmas"],
)
def test_the_command_line_trains_resumes_and_evaluates_mappo(words, tmp_path, capsys):
    run = str(tmp_path)
    small = ["--envs", "2", "--rollout-steps", "8", "--steps", "16", "--critic-keys", "state"]
    assert main(["train", *words, *small, "--out", run]) == 0
    assert main(["train", "--resume", run, "--steps", "32", "--workers", "0"]) == 0
    assert [(row["step"], row["episodes"]) for row in read_metrics(run)] == [(16, 4), (32, 8)]
    assert main(["eval", run, "--episodes", "3", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out.splitlines()[-1])["returns"]) == 3
