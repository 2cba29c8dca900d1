"""Envs that take and return TensorDicts: Gymnasium's, batches of them, and transformed ones."""

from pipeline.envs.backends.adapters.vmas import VmasEnv
from pipeline.envs.backends.gym import GymEnv, GymWrapper
from pipeline.envs.backends.tensor import TensorEnv
from pipeline.envs.base import EnvBase
from pipeline.envs.batches.parallel import ParallelEnv
from pipeline.envs.batches.pettingzoo import PettingZooEnv
from pipeline.envs.batches.ray import RayEnv
from pipeline.envs.batches.serial import SerialEnv
from pipeline.envs.inspection.checks import check_env_specs
from pipeline.envs.presets import atari, mujoco
from pipeline.envs.to_gym import to_gymnasium
from pipeline.envs.transformed import TransformedEnv
from pipeline.envs.transitions import step_mdp

__all__ = [
    "EnvBase",
    "GymEnv",
    "GymWrapper",
    "ParallelEnv",
    "PettingZooEnv",
    "RayEnv",
    "SerialEnv",
    "TensorEnv",
    "TransformedEnv",
    "VmasEnv",
    "atari",
    "check_env_specs",
    "mujoco",
    "step_mdp",
    "to_gymnasium",
]
