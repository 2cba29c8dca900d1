"""The real ManiSkill, on the CPU. ``make test-simulators`` installs it and runs this.

It needs a Vulkan driver even without rendering; docs/tensor-simulators.md says how to get one.
"""

import gymnasium as gym
import mani_skill.envs  # noqa: F401 - registers the tasks
import pytest
import torch
from mani_skill.utils.wrappers import CPUGymWrapper
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from pipeline.envs import GymWrapper, TensorEnv, check_env_specs
from pipeline.specs import Unbounded
from tests.simulators.by_hand import assert_equals_by_hand
from tests.tensor_toys import on_tensors, play
from tests.toys import assert_same


def cube(obs_mode="state"):
    options = {"sim_backend": "cpu", "render_backend": "none", "max_episode_steps": 5}
    return gym.make("PickCube-v1", num_envs=1, obs_mode=obs_mode, **options)


def reset_rows(simulator, rows):
    return simulator.reset(options={"env_idx": rows.nonzero()[:, 0]})[0]


@pytest.mark.filterwarnings("error:The simulator reset")
@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("auto_reset", [False, True])
def test_a_rollout_equals_stepping_by_hand(auto_reset, limit):
    def make():
        return ManiSkillVectorEnv(cube(), auto_reset=auto_reset)

    assert_equals_by_hand(make, "observation", 12, reset_rows, auto_reset, limit)


def test_nested_observations_and_info_are_the_same_with_or_without_its_vector_wrapper():
    envs = [
        TensorEnv(ManiSkillVectorEnv(cube("state_dict")), info_keys=["success", "elapsed_steps"]),
        on_tensors(TensorEnv(cube("state_dict"), info_keys=["success", "elapsed_steps"])),
    ]
    runs = []
    for env in envs:
        torch.manual_seed(0)
        runs.append(play(env, 7))
    assert runs[0]["next", "elapsed_steps"].tolist() == [[1, 2, 3, 4, 5, 1, 2]]
    assert_same(*runs)
    check_env_specs(envs[0])


def test_the_metrics_of_its_wrapper_reach_the_last_step_and_not_the_next_first_one():
    key = ("episode", "episode_len")
    simulator = ManiSkillVectorEnv(cube(), record_metrics=True)
    data = play(TensorEnv(simulator, info_keys={key: Unbounded(())}), 7)
    assert data["next"][key].tolist() == [[1, 2, 3, 4, 5, 1, 2]]
    assert data[key].tolist() == [[0, 1, 2, 3, 4, 0, 1]]


def test_gymwrapper_points_to_tensor_env_but_takes_one_env_of_arrays():
    with pytest.raises(TypeError, match="TensorEnv"):
        GymWrapper(ManiSkillVectorEnv(cube()))
    assert GymWrapper(CPUGymWrapper(cube())).rollout(3).batch_size == (3,)
