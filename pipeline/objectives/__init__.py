"""Advantages and PPO losses, as modules that read keys and as plain functions of tensors."""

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

__all__ = [
    "GAE",
    "ClipPPOLoss",
    "KLPENPPOLoss",
    "PPOLoss",
    "clipped_surrogate_loss",
    "clipped_value_loss",
    "explained_variance",
    "generalized_advantage_estimate",
    "standardize_advantage",
    "surrogate_loss",
    "value_loss",
]
