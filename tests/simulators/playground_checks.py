"""The real MuJoCo Playground, on the CPU. ``make test-simulators`` installs it and runs this."""

import jax
import numpy as np
import pytest
import torch
from mujoco_playground import registry, wrapper, wrapper_torch

from pipeline.envs import TensorEnv
from pipeline.train import TrainConfig, Trainer, export_policy, load_policy
from tests.tensor_toys import play

pytestmark = pytest.mark.filterwarnings("error:This VecEnv")


class WithPrivileges(wrapper.Wrapper):
    """Gives the groups that its robots have, whose models would have to be downloaded."""

    def __init__(self, env):
        super().__init__(env)
        get_obs = env._get_obs
        env._get_obs = lambda *x: {"state": get_obs(*x)[:3], "privileged_state": get_obs(*x)}


def cartpoles(n, has_groups, length=4):
    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env = WithPrivileges(env) if has_groups else env
    return wrapper_torch.RSLRLBraxWrapper(env, n, 0, length, 1)


@pytest.mark.parametrize("has_groups", [False, True])
def test_a_rollout_has_the_last_observations_of_episodes_that_would_have_gone_on(has_groups):
    simulator = cartpoles(3, has_groups)
    simulator.reset()  # So that JAX has traced it already.
    env = TensorEnv(simulator)
    data = play(env, 9)
    assert data["next", "truncated"][0, :, 0].nonzero()[:, 0].tolist() == [3, 7]
    assert not data["next", "terminated"].any()

    twin = cartpoles(3, has_groups, length=99)
    twin.key_reset = simulator.key_reset
    for episode in data[:, :4], data[:, 4:8]:
        torch.testing.assert_close(episode["state"][:, 0], twin.reset()["state"])
        for step in episode.unbind(1):
            groups, reward, *_ = twin.step(step["action"].contiguous())
            for name, expected in groups.items():
                torch.testing.assert_close(step["next", name], expected)
            torch.testing.assert_close(step["next", "reward"][:, 0], reward)
    assert isinstance(simulator.key_reset, jax.Array)
    assert not env.reset()["state"].equal(data["state"][:, 0])
    assert play(env, 9)["next", "state"].equal(data["next", "state"])


def test_it_trains_as_it_is_and_deploys_on_its_state_alone(tmp_path):
    options = {"steps": 64, "envs": 4, "eval_every": 64, "eval_episodes": 4, "log_info": ["log"]}
    config = TrainConfig("playground", out=tmp_path, **options)
    with Trainer(config, env=lambda n: cartpoles(n, True)) as trainer:
        metrics = trainer.train()
    assert metrics["episodes"] == 16 and metrics["eval_return"] > 0
    assert any(name.startswith("info/log/reward/") for name in metrics)
    inputs = export_policy(tmp_path, tmp_path / "policy.pt2")["inputs"]
    assert list(inputs) == ["observation.state", "is_first"]
    assert load_policy(tmp_path).act({"state": np.zeros(3)}).shape == (1,)
