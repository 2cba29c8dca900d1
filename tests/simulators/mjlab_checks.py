"""The real mjlab, on the CPU. ``make test-simulators`` installs it and runs this."""

import mjlab.tasks  # noqa: F401 - registers the tasks
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg

from pipeline.envs import GymWrapper, TensorEnv, TransformedEnv
from pipeline.train import TrainConfig, Trainer, export_policy
from pipeline.transforms import CatFrames
from tests.simulators.by_hand import assert_equals_by_hand
from tests.tensor_toys import on_tensors, play
from tests.toys import assert_same


def cartpoles(auto_reset, n=3):
    config = load_env_cfg("Mjlab-Cartpole-Balance")
    config.scene.num_envs, config.auto_reset = n, auto_reset
    config.episode_length_s = 5 * config.decimation * config.sim.mujoco.timestep
    return ManagerBasedRlEnv(config, device="cpu")


def reset_rows(simulator, rows):
    return simulator.reset(env_ids=rows.nonzero()[:, 0])[0]


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("auto_reset", [False, True])
def test_a_rollout_equals_stepping_by_hand(auto_reset, limit):
    settings = iter([auto_reset, False])  # The twin is made as TensorEnv leaves the first.
    assert_equals_by_hand(lambda: cartpoles(next(settings)), "actor", 12, reset_rows, False, limit)


def test_both_executors_give_the_same_also_after_a_reset_of_one_row():
    runs = []
    for wrap in lambda env: env, on_tensors:
        env = wrap(TransformedEnv(TensorEnv(cartpoles(False)), CatFrames(2, -1, ["actor"])))
        play(env, 2)
        env.reset({"_reset": [False, True, False]})
        runs.append(env.rollout(8, break_when_any_done=False, auto_reset=False))
    assert runs[0]["next", "done"][:, 2, 0].tolist() == [True, False, True]
    assert_same(*runs)


def test_its_rsl_rl_wrapper_gives_what_the_env_inside_gives():
    runs = [
        play(TensorEnv(wrap(cartpoles(True)), repeat_last_observation=True), 12)
        for wrap in (RslRlVecEnvWrapper, lambda x: x)
    ]
    assert torch.any(runs[0]["next", "truncated"])
    assert_same(*runs)


def test_gymwrapper_points_to_tensor_env():
    with pytest.raises(TypeError, match="TensorEnv"):
        GymWrapper(cartpoles(True))


def test_the_trainer_logs_its_extras_and_deploys_without_the_critics_group(tmp_path):
    options = {"steps": 40, "envs": 4, "eval_every": 40, "eval_episodes": 2, "log_info": ["log"]}
    config = TrainConfig("mjlab", out=tmp_path, **options)
    with Trainer(config, env=lambda n: cartpoles(False, n)) as trainer:
        metrics = trainer.train()
    assert metrics["episodes"] == 8 and metrics["eval_return"] > 0
    assert any(name.startswith("info/log/Episode_Reward/") for name in metrics)
    inputs = export_policy(tmp_path, tmp_path / "policy.pt2")["inputs"]
    assert list(inputs) == ["observation.actor", "is_first"]
