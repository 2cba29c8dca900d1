"""The main chain under other libraries' learners, beside their own wrappers."""

import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from torchrl.collectors import Collector

from benchmarks.steppers import (
    cartpole,
    cycle,
    main_chain,
    random_choices,
    sb3_chain,
    torchrl_cartpoles,
    vector_stepper,
)
from benchmarks.timing import OURS, Race
from pipeline.bridges import to_sb3, to_torchrl
from pipeline.envs import GymEnv, TransformedEnv

STEPS = 500


def bridge_to_sb3(stack):
    actions = random_choices((1,))
    contenders = {
        OURS: vector_stepper(to_sb3(TransformedEnv(GymEnv("CartPole-v1"), main_chain())), actions),
        "SB3": vector_stepper(sb3_chain(DummyVecEnv([cartpole])), actions),
    }
    return Race("Main chain through to_sb3, one CartPole, a step", contenders, {"SB3": 2})


def collecting(env):
    upcoming = cycle([torch.tensor(action) for action in random_choices()])

    def policy(root):
        return root.set("action", next(upcoming))

    batches = iter(Collector(env, policy, frames_per_batch=STEPS, trust_policy=True))
    return lambda: next(batches)


def bridge_to_torchrl(stack):
    ours = to_torchrl(TransformedEnv(GymEnv("CartPole-v1"), main_chain()))
    contenders = {OURS: collecting(ours), "TorchRL": collecting(torchrl_cartpoles())}
    title = "Main chain under TorchRL's Collector, one CartPole, a step"
    return Race(title, contenders, {"TorchRL": 4}, units=STEPS)


RACES = [bridge_to_sb3, bridge_to_torchrl]
