"""The main chain in each library, and a function that takes one step with it."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers

from pipeline.transforms import CatFrames, Compose, Exclude, Rename, VecNorm

KEY = ("some", "obs")


def main_chain():
    return Compose(
        Rename(in_keys=["observation"], out_keys=[KEY]),
        VecNorm(in_keys=[KEY]),
        CatFrames(N=4, dim=-1, in_keys=[KEY], out_keys=["stacked"]),
        Exclude(KEY),
    )


def cartpole():
    return gym.make("CartPole-v1")


def torchrl_cartpoles(n=None):
    from torchrl import envs

    def make():
        return envs.GymEnv("CartPole-v1", categorical_action_encoding=True)

    return envs.TransformedEnv(make() if n is None else envs.SerialEnv(n, make), torchrl_chain())


def torchrl_chain():
    from torchrl import envs

    return envs.Compose(
        envs.RenameTransform(in_keys=["observation"], out_keys=[KEY]),
        envs.VecNorm(in_keys=[KEY], new_api=False),
        envs.CatFrames(N=4, dim=-1, in_keys=[KEY], out_keys=["stacked"]),
        envs.ExcludeTransform(KEY),
    )


def gymnasium_cartpole():
    stacked = wrappers.FrameStackObservation(wrappers.NormalizeObservation(cartpole()), 4)
    return wrappers.FlattenObservation(stacked)


def sb3_chain(vector_env):
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    return VecFrameStack(VecNormalize(vector_env, norm_reward=False), 4)


def random_choices(shape=(), count=2):
    """Return the same 997 random actions for every contender, to be taken in a cycle."""
    return np.random.default_rng(0).integers(count, size=(997, *shape))


def cycle(actions):
    while True:
        yield from actions


def tensordict_stepper(env, actions):
    """For this library and TorchRL: set an action and call step_and_maybe_reset."""
    env.set_seed(0)
    root, upcoming = env.reset(), cycle([torch.tensor(action) for action in actions])

    def step():
        nonlocal root
        root["action"] = next(upcoming)
        root = env.step_and_maybe_reset(root)[1]

    return step


def gymnasium_stepper(env, actions):
    env.reset(seed=0)
    upcoming = cycle(actions.tolist() if actions.ndim == 1 else list(actions))

    def step():
        _, _, terminated, truncated, _ = env.step(next(upcoming))
        if terminated or truncated:
            env.reset()

    return step


def vector_stepper(env, actions):
    """For the vector envs of Gymnasium and Stable-Baselines3, which reset by themselves."""
    env.reset()
    upcoming = cycle(list(actions))
    return lambda: env.step(next(upcoming))
