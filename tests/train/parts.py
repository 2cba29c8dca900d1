"""A user's own env, networks and chain, as functions that the commands can be pointed at."""

import gymnasium as gym
import torch
from tensordict import nn as tdnn
from torch import nn

import pipeline.transforms as T
from pipeline.envs import SerialEnv
from pipeline.models import GRUModule


def cartpoles(n, **options):
    return SerialEnv(n, lambda: gym.make("CartPole-v1", **options))


def _sampler():
    return tdnn.ProbabilisticTensorDictModule(
        ["logits"],
        ["action"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def _linear(inputs, outputs, in_key, out_key):
    return tdnn.TensorDictModule(nn.Linear(inputs, outputs), [in_key], [out_key])


def linear_networks(specs):
    (width,), choices = specs["observation"].shape, specs["action"].n
    logits = _linear(width, choices, "observation", "logits")
    actor = tdnn.ProbabilisticTensorDictSequential(logits, _sampler())
    return actor, _linear(width, 1, "observation", "state_value")


def recurrent_networks(specs):
    (width,), choices = specs["observation"].shape, specs["action"].n
    layers = GRUModule(width, 8), _linear(8, choices, "features", "logits"), _sampler()
    return tdnn.ProbabilisticTensorDictSequential(*layers), linear_networks(specs)[1]


def encoding_chain():
    """Its frozen encoder has new random weights each time."""
    encoder = nn.Linear(4, 3).requires_grad_(False)
    return T.Compose(
        T.UnaryTransform(["observation"], ["observation"], fn=torch.asinh),
        T.UnaryTransform(["observation"], ["observation"], fn=encoder),
        T.VecNorm(),
    )
