"""Stepping worlds of agents through a normaliser and a stack of four frames."""

import mpe2  # noqa: F401 - registers its envs
import pettingzoo
import supersuit
import torch
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.steppers import cycle, random_choices, tensordict_stepper, vector_stepper
from benchmarks.timing import OURS, Race
from pipeline.envs import PettingZooEnv, TransformedEnv
from pipeline.transforms import CatFrames, Compose, VecNorm

WORLDS, AGENTS = 64, 3


def simple_spread():
    return pettingzoo.make("parallel", "mpe/simple_spread-v4")


def supersuit_stepper(actions):
    """Its own normaliser needs finite bounds, so the running one is SB3's, as is usual with it."""
    stacked = supersuit.frame_stack_v1(simple_spread(), 4)
    rows = supersuit.pettingzoo_env_to_vec_env_v1(stacked)
    batch = supersuit.concat_vec_envs_v1(rows, WORLDS, base_class="stable_baselines3")
    return vector_stepper(VecNormalize(batch, norm_reward=False), actions.reshape(len(actions), -1))


def torchrl_stepper(actions):
    from torchrl import envs

    key = ("agent", "observation")
    batch = envs.SerialEnv(WORLDS, lambda: envs.PettingZooWrapper(simple_spread()))
    frames = envs.CatFrames(4, -1, [key], reset_key="_reset")
    chain = envs.Compose(envs.VecNorm([key], new_api=False), frames)
    env = envs.TransformedEnv(batch, chain)
    root, upcoming = env.reset(), cycle(list(torch.tensor(actions)))

    def step():
        nonlocal root
        root = env.step_and_maybe_reset(root.set(env.action_key, next(upcoming)))[1]

    return step


def bare_stepper(actions):
    worlds, upcoming = [simple_spread() for _ in range(WORLDS)], cycle(actions.tolist())
    for world in worlds:
        world.reset()

    def step():
        for world, chosen in zip(worlds, next(upcoming)):
            world.step(dict(zip(world.agents, chosen)))
            if not world.agents:
                world.reset()

    return step


def agents(stack):
    actions = random_choices((WORLDS, AGENTS), 5)
    ours = TransformedEnv(
        PettingZooEnv(WORLDS, simple_spread), Compose(VecNorm(), CatFrames(4, -1))
    )
    steppers = {
        OURS: tensordict_stepper(ours, actions),
        "SuperSuit": supersuit_stepper(actions),
        "TorchRL": torchrl_stepper(actions),
        "bare envs": bare_stepper(actions),
    }
    # A turn is one whole episode, so that each has one reset.
    contenders = {n: lambda step=step: [step() for _ in range(25)] for n, step in steppers.items()}
    title = "64 simple_spread worlds through VecNorm and CatFrames, a step"
    return Race(title, contenders, {"SuperSuit": 1, "TorchRL": 3}, units=25, turns=5)


RACES = [agents]
