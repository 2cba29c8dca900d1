"""Recording what a live chain and its actor do, to compare a deployed policy with."""

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from pipeline.envs import GymWrapper, TransformedEnv
from pipeline.models import carry_memory


class Tape(gym.Wrapper):
    """Notes what a simulator showed before each action, and the action that it got."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.shown = (observation, info, True)
        return observation, info

    def step(self, action):
        self.steps.append((*self.shown, action))
        result = self.env.step(action)
        self.shown = (result[0], result[4], False)
        return result


def taped(simulator, chain, actor, steps=500, **wrapping):
    """Return the observations, infos, first flags and most likely actions of four episodes."""
    tape = Tape(simulator)
    env = TransformedEnv(GymWrapper(tape, **wrapping), chain.frozen_copy())
    carry_memory(env, actor)
    env.set_seed(0)
    with set_interaction_type(InteractionType.DETERMINISTIC):
        for _ in range(4):
            env.rollout(steps, actor)
    observations, infos, firsts, actions = zip(*tape.steps)
    assert len(set(map(repr, actions))) > 1
    return observations, infos, firsts, actions


def sharpen(trainer):
    """A barely trained actor would choose the same action whatever the chain gave it."""
    actor, data = trainer.actor, trainer.env.rollout(50, break_when_any_done=False)

    def centre(layer, inputs, outputs):
        layer.bias.sub_(outputs.flatten(0, -2).mean(0))

    layers = [each for each in actor.modules() if type(each) is torch.nn.Linear]
    last = [head.linear for head in actor.heads] if hasattr(actor, "heads") else layers[-1:]
    with torch.no_grad():
        for parameter in actor.parameters():
            parameter.mul_(3)
        hooks = [layer.register_forward_hook(centre) for layer in last]
        actor.get_dist(data.reshape(-1))
    for hook in hooks:
        hook.remove()


def acts(policy, observations, infos, firsts):
    chosen = []
    for observation, info, first in zip(observations, infos, firsts):
        if first:
            policy.reset()
        chosen.append(policy.act(observation, info))
    return chosen


def named(name, value):
    if not isinstance(value, (dict, tuple)):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: v for label, part in parts for n, v in named(f"{name}.{label}", part).items()}


def columns(name, values):
    rows = [named(name, value) for value in values]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def assert_same_actions(actual, actions):
    for name, expected in columns("action", actions).items():
        assert actual[name].dtype == expected.dtype
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=2e-5)


def save_inputs(folder, manifest, observations, infos, firsts):
    """Write those inputs that the manifest names, for ``standalone.py``."""
    every = columns("observation", observations) | {"is_first": firsts}
    every |= {f"info.{name}": [info.get(name) for info in infos] for name in infos[0]}
    np.savez(folder / "inputs.npz", **{n: every[n] for n in manifest["inputs"] if n in every})
