"""Our envs under rsl_rl's runners."""

import numpy as np
import pytest
import torch
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner

import pipeline.transforms as T
from pipeline.bridges import to_rsl_rl
from pipeline.envs import GymEnv, TensorEnv, TransformedEnv
from pipeline.train import export_policy
from tests.devices import cpu_and_gpu, not_waiting
from tests.tensor_toys import DISABLED, SAME_STEP, Counters
from tests.train.test_training_and_deployed import onnx_actions


class Logging(Counters):
    max_episode_length = 3

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.cfg, self.episode_length_buf = {"task": "count"}, self.t.clone()

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"log": {"/reward": self.reward.mean()}}

    def reset(self, **options):
        return super().reset(**options)[0], {"log": {"/episodes": self.episode.sum()}}


def groups():
    return T.Compose(
        T.VecNorm(["observation"], ["critic"]), T.CatFrames(2, -1, ["observation"], ["policy"])
    )


@cpu_and_gpu()
@pytest.mark.parametrize("mode", [DISABLED, SAME_STEP])
def test_a_step_gives_groups_time_outs_last_observations_and_logs(mode, device):
    chain = groups()
    chain.extend([T.StepCounter(3)] if mode is DISABLED else [])
    env = to_rsl_rl(TransformedEnv(TensorEnv(Logging(mode, (2, 9), device)), chain))
    assert env.get_observations()["policy"].tolist() == [[1, 1]] * 2 and env.cfg["task"] == "count"
    actions = torch.zeros(env.num_envs, env.num_actions, device=device)
    env.step(actions)
    with not_waiting() if device != "cpu" else torch.inference_mode():
        (seen, rewards, dones, extras), third = env.step(actions), env.step(actions)
    assert (seen["policy"].tolist(), rewards.tolist()) == ([[11, 11], [2, 3]], [2, 2])
    assert (dones.tolist(), extras["time_outs"].tolist()) == ([True, False], [False, False])
    assert extras["final_obs"]["policy"][0].tolist() == [2, 3] and extras["log"]["/reward"] == 2
    assert ("/episodes" in extras["log"]) == (mode is DISABLED)
    assert third[3]["time_outs"].tolist() == [False, mode is DISABLED]


def test_a_step_reads_no_value():
    env = to_rsl_rl(TransformedEnv(TensorEnv(Logging(device="meta")), groups()))
    env.get_observations()
    assert env.step(torch.zeros(2, 1, device="meta"))[0]["critic"].is_meta


def runner_of(env, normalises=False, **actor):
    model = {"class_name": "MLPModel", "hidden_dims": [8]}
    config = {
        "num_steps_per_env": 8,
        "save_interval": 99,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}} | actor,
        "critic": model | {"obs_normalization": normalises},
    }
    return OnPolicyRunner(env, config)


def test_ppo_trains_through_it_and_its_actor_is_exported_with_the_chain(tmp_path):
    env = TransformedEnv(GymEnv("Pendulum-v1", num_envs=4), groups(), keep_raw=True)
    runner = runner_of(bridge := to_rsl_rl(env), obs_normalization=True)
    runner.learn(2)
    export_policy(env, tmp_path / "policy.onnx", policy=bridge.policy_of(runner))
    actor = runner.get_inference_policy()
    data = env.rollout(5, lambda root: root.set("action", actor(root)))[0]
    actions = onnx_actions(
        tmp_path / "policy.onnx", data["raw", "observation"].numpy(), np.arange(5) == 0
    )
    np.testing.assert_allclose(actions, data["action"], atol=1e-5)
    assert env.transform[0].statistics.count("observation") == 4 * (1 + 16 + 1 + 5)


def test_random_episode_lengths_reach_the_simulator():
    simulator = Logging(lengths=(9,) * 32)
    runner_of(to_rsl_rl(TransformedEnv(TensorEnv(simulator), groups()))).learn(1, True)
    assert set(simulator.episode_length_buf.tolist()) == {0, 1, 2}


def test_what_would_go_wrong_under_rsl_rl_is_refused():
    env = TransformedEnv(TensorEnv(Logging()), groups())
    with pytest.raises(ValueError, match="obs_normalization would normalise 'critic' again"):
        runner_of(to_rsl_rl(env), normalises=True).learn(1)
    runner = runner_of(to_rsl_rl(env))
    env.transform[1].N = 3
    with pytest.raises(ValueError, match="An edit has changed 'policy'"):
        runner.learn(1)
    with pytest.raises(ValueError, match="one continuous action"):
        to_rsl_rl(GymEnv("CartPole-v1", num_envs=2))


def test_sac_takes_a_chain_only_if_it_is_frozen_and_is_not_normalised_again():
    def learn(env, **critic):
        squashed = {"distribution_cfg": {"class_name": "SquashedGaussianDistribution"}}
        sizes = {"num_updates": 1, "batch_size": 8, "num_warmup_transitions": 8}
        config = {
            "num_steps_per_env": 8,
            "replay_buffer_size": 100,
            "obs_groups": {"actor": ["observation"], "critic": ["observation"]},
            "algorithm": {"class_name": "SAC", **sizes},
            "actor": {"class_name": "MLPModel", "hidden_dims": [8], **squashed},
            "critic": {"class_name": "QMLPModel", "hidden_dims": [8], **critic},
        }
        OffPolicyRunner(to_rsl_rl(env), config).learn(1)

    env = TransformedEnv(GymEnv("Hopper-v5", num_envs=2), T.VecNorm())
    with pytest.raises(ValueError, match="replay buffer would go stale"):
        learn(env)
    env.transform.freeze()
    learn(env)
    with pytest.raises(ValueError, match="obs_normalization would normalise"):
        learn(env, obs_normalization=True)
    env.transform.append(T.RewardNorm())
    with pytest.raises(ValueError, match="reward_normalization would normalise"):
        learn(env)
