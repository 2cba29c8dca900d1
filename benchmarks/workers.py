"""Stepping envs in worker processes, and where that starts to pay."""

import contextlib
import functools
import importlib.util
import time

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.chains import image_chain
from benchmarks.steppers import (
    cartpole,
    gymnasium_cartpole,
    main_chain,
    random_choices,
    sb3_chain,
    tensordict_stepper,
    torchrl_chain,
    vector_stepper,
)
from benchmarks.timing import OURS, Race, medians
from pipeline.envs import GymEnv, ParallelEnv, RayEnv, SerialEnv, TransformedEnv


def closing(stack, env):
    stack.callback(env.close)
    return env


def parallel_cartpoles(stack):
    from torchrl import envs

    actions = random_choices((2,))
    theirs = functools.partial(envs.GymEnv, "CartPole-v1", categorical_action_encoding=True)
    torchrl = envs.TransformedEnv(envs.ParallelEnv(2, theirs), torchrl_chain())
    ours = TransformedEnv(ParallelEnv(2, cartpole, workers=2), main_chain())
    sb3 = sb3_chain(SubprocVecEnv([cartpole] * 2))
    gymnasium = gym.vector.AsyncVectorEnv([gymnasium_cartpole] * 2)
    contenders = {
        OURS: tensordict_stepper(closing(stack, ours), actions),
        "TorchRL": tensordict_stepper(closing(stack, torchrl), actions),
        "SB3": vector_stepper(closing(stack, sb3), actions),
        "Gymnasium": vector_stepper(closing(stack, gymnasium), actions),
    }
    title = "Main chain, two CartPoles in two workers, a step"
    targets = {"SB3": 2, "Gymnasium": 2}
    # Turns are long, because the system takes a while to spread woken processes over the cores.
    return Race(title, contenders, targets, turns=11, seconds_per_turn=1)


def pongs_in_threads():
    """The vector envs in C++ give uint8 frames, a quarter of the bytes of the chain's floats."""
    settings = {"num_threads": 2, "repeat_action_probability": 0.25, "use_fire_reset": False}
    peers = {"ALE's vector env": gym.make_vec("ALE/Pong-v5", 16, **settings)}
    if importlib.util.find_spec("envpool"):
        import envpool

        peers["EnvPool"] = envpool.make_gymnasium("Pong-v5", num_envs=16, **settings)
    return peers


def parallel_pongs(stack):
    def make():
        return TransformedEnv(GymEnv("ALE/Pong-v5"), image_chain())

    actions = random_choices((16,), 6)
    contenders = {
        OURS: tensordict_stepper(closing(stack, ParallelEnv(16, make, workers=2)), actions),
        "our SerialEnv": tensordict_stepper(closing(stack, SerialEnv(16, make)), actions),
    }
    for name, env in pongs_in_threads().items():
        contenders[name] = vector_stepper(closing(stack, env), actions)
    title = "Sixteen Pongs with the image chain in two workers, a step"
    return Race(title, contenders, {"our SerialEnv": 1.6}, seconds_per_turn=0.2)


class Busy(gym.Wrapper):
    """CartPole with extra work at each step, standing for a heavier simulator."""

    extra = 0.0

    def step(self, action):
        end = time.perf_counter() + self.extra
        while time.perf_counter() < end:
            pass
        return self.env.step(action)


def break_even():
    count, steps = 8, 100
    actions = random_choices((count,))
    with contextlib.ExitStack() as stack:

        def make():
            return Busy(cartpole())

        envs = {
            "SerialEnv": closing(stack, SerialEnv(count, make)),
            "ParallelEnv": closing(stack, ParallelEnv(count, make, workers=2)),
            "RayEnv": closing(stack, RayEnv(count, make, workers=2)),
        }
        contenders = {name: tensordict_stepper(env, actions) for name, env in envs.items()}
        envs["remote"] = closing(stack, RayEnv(count, make, workers=2))
        remote = {"break_when_any_done": False, "auto_reset": False, "remote_policy": True}
        contenders["RayEnv, remote policy"] = lambda: envs["remote"].rollout(steps, **remote)
        print(f"\nµs for a step of {count} envs in two workers, by extra µs of work in each env")
        print(f"  {'extra':>6}" + "".join(f"{name:>24}" for name in contenders))
        for extra in 0, 10, 30, 100, 300, 1000:
            for env in envs.values():
                env.set_attr("extra", extra / 1e6)
            seconds = medians(Race("", contenders, turns=5))
            seconds["RayEnv, remote policy"] /= steps
            print(
                f"  {extra:>6}" + "".join(f"{s * 1e6:24,.0f}" for s in seconds.values()), flush=True
            )


RACES = [parallel_cartpoles, parallel_pongs]
