"""Advantages, PPO losses and functions of whole trajectories."""

from pipeline.objectives.advantages import generalized_advantage_estimate, standardize_advantage
from pipeline.objectives.gae import GAE
from pipeline.objectives.losses import (
    clipped_surrogate_loss,
    clipped_value_loss,
    explained_variance,
    surrogate_loss,
    value_loss,
)
from pipeline.objectives.ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from pipeline.objectives.trajectories import (
    n_step_transitions,
    reward_to_go,
    sarsa_transitions,
    trajectory_ids,
)

__all__ = [
    "GAE",
    "ClipPPOLoss",
    "KLPENPPOLoss",
    "PPOLoss",
    "clipped_surrogate_loss",
    "clipped_value_loss",
    "explained_variance",
    "generalized_advantage_estimate",
    "n_step_transitions",
    "reward_to_go",
    "sarsa_transitions",
    "standardize_advantage",
    "surrogate_loss",
    "trajectory_ids",
    "value_loss",
]
