"""The chain and the hyperparameters that suit an env."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import torch

from pipeline.models.encoder import is_image
from pipeline.specs import Bounded, FrameSpecs, Unbounded
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous
from pipeline.train.config import TrainConfig
from pipeline.transforms import ActionClip, CatFrames, Compose, RewardClipping, RewardNorm, VecNorm
from pipeline.transforms.default_keys import measurements

ENVS = 16
_DISCRETE: dict[str, object] = {
    "steps": 100_000,
    "envs": ENVS,
    "rollout_steps": 64,
    "minibatch_size": 256,
    "epochs": 10,
    "learning_rate": 2e-3,
    "gamma": 0.99,
    "lmbda": 0.95,
    "clip_epsilon": 0.2,
    "entropy_coeff": 0.0,
    "hidden_sizes": (64, 64),
    "threads": 1,
}
_CONTINUOUS = _DISCRETE | {
    "steps": 1_000_000,
    "rollout_steps": 128,
    "learning_rate": 6e-4,
    "entropy_coeff": 0.005,  # Without it, the noise can die down while Hopper only stands still.
}
_PIXELS = _DISCRETE | {
    "steps": 10_000_000,
    "envs": 8,
    "rollout_steps": 128,
    "epochs": 4,
    "learning_rate": 2.5e-4,
    "clip_epsilon": 0.1,
    "entropy_coeff": 0.01,
    "hidden_sizes": (),
    "threads": None,
}


class ResolvedConfig(TrainConfig):
    """How a type checker is to see a ``TrainConfig`` whose defaults are filled in."""

    steps: int
    envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int
    learning_rate: float
    gamma: float
    lmbda: float
    clip_epsilon: float
    entropy_coeff: float


def with_defaults(config: TrainConfig, specs: FrameSpecs) -> ResolvedConfig:
    """Fill in the options that were left open, given the specs of the bare env."""
    if any(is_image(specs[key]) for key in specs.observation_keys):
        defaults = _PIXELS
    elif _has_continuous_action(specs):
        defaults = _CONTINUOUS
    else:
        defaults = _DISCRETE
    open_options: Any = {n: value for n, value in defaults.items() if getattr(config, n) is None}
    return cast(ResolvedConfig, dataclasses.replace(config, **open_options))


def _has_continuous_action(specs: FrameSpecs) -> bool:
    return any(is_continuous(specs[k]) for k in chosen_actions(specs))


def default_chain(config: ResolvedConfig, specs: FrameSpecs, is_atari: bool) -> Compose:
    chain = Compose()
    if _has_continuous_action(specs):
        chain.append(ActionClip())
    if is_atari:
        return chain.extend([CatFrames(4, -3, ["observation"]), RewardClipping(-1, 1)])
    measured = [
        key
        for key in measurements(specs)
        if isinstance(specs[key], (Bounded, Unbounded))
        and specs[key].dtype != torch.bool
        and not is_image(specs[key])
    ]
    if measured:
        chain.append(VecNorm(measured, clip=10.0))
    return chain.append(RewardNorm(config.gamma, clip=10.0))
