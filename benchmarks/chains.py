"""Stepping and editing chains in one process."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import by_hand
from benchmarks.steppers import (
    cartpole,
    gymnasium_cartpole,
    gymnasium_stepper,
    main_chain,
    random_choices,
    sb3_chain,
    tensordict_stepper,
    torchrl_cartpoles,
    vector_stepper,
)
from benchmarks.timing import OURS, Race
from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv, mujoco, to_gymnasium
from pipeline.transforms import CatFrames, Compose, GrayScale, Resize, ToTensorImage, UnaryTransform


def one_cartpole(stack):
    actions = random_choices()
    ours = TransformedEnv(GymEnv("CartPole-v1"), main_chain())
    by_hand.check_same_data(ours, floor := by_hand.OneCartPole())
    contenders = {
        OURS: tensordict_stepper(ours, actions),
        "by hand": tensordict_stepper(floor, actions),
        "TorchRL": tensordict_stepper(torchrl_cartpoles(), actions),
        "SB3": vector_stepper(sb3_chain(DummyVecEnv([cartpole])), actions[:, None]),
        "Gymnasium": gymnasium_stepper(gymnasium_cartpole(), actions),
        "bare env": gymnasium_stepper(cartpole(), actions),
    }
    targets = {"by hand": 0.87, "SB3": 2}
    return Race("Main chain, one CartPole, a step", contenders, targets)


def back_to_gymnasium(stack):
    actions = random_choices()
    ours = to_gymnasium(TransformedEnv(GymEnv("CartPole-v1"), main_chain()))
    contenders = {
        OURS: gymnasium_stepper(ours, actions),
        "Gymnasium": gymnasium_stepper(gymnasium_cartpole(), actions),
    }
    title = "Main chain through to_gymnasium, one CartPole, a step"
    return Race(title, contenders, {"Gymnasium": 3})


def three_functions(arrays):
    """Return our env and Gymnasium's vector wrappers, with the same three one-line functions."""
    scale, clip, halve = (lambda x: x * 2), (lambda x: x.clip(-5, 5)), (lambda x: x * 0.5)
    chain = Compose(
        UnaryTransform(["observation"], fn=scale, arrays=arrays),
        UnaryTransform(["observation"], fn=clip, arrays=arrays),
        UnaryTransform(["reward"], fn=halve, arrays=arrays),
    )
    theirs = gym.make_vec("CartPole-v1", 256)
    for function in scale, clip:
        theirs = wrappers.vector.TransformObservation(theirs, function)
    ours = TransformedEnv(GymEnv("CartPole-v1", num_envs=256), chain)
    return ours, wrappers.vector.TransformReward(theirs, halve)


def own_array_functions(stack):
    actions, (ours, theirs) = random_choices((256,)), three_functions(arrays=True)
    contenders = {
        OURS: vector_stepper(to_gymnasium(ours), actions),
        "Gymnasium": vector_stepper(theirs, actions),
    }
    title = "Three functions with arrays=True on 256 native CartPoles, a step of to_gymnasium"
    return Race(title, contenders, {"Gymnasium": 0.75})


def own_tensor_functions(stack):
    actions, (ours, theirs) = random_choices((256,)), three_functions(arrays=False)
    contenders = {
        OURS: tensordict_stepper(ours, actions),
        "Gymnasium": vector_stepper(theirs, actions),
    }
    title = "Three functions of tensors on 256 native CartPoles, a step with TensorDicts"
    return Race(title, contenders, {"Gymnasium": 0.42})


def rollout(stack):
    action = torch.tensor(1)

    def collect(env):
        return lambda: env.rollout(
            1000, lambda td: td.set("action", action), break_when_any_done=False
        )

    ours = TransformedEnv(GymEnv("CartPole-v1"), main_chain())
    contenders = {OURS: collect(ours), "TorchRL": collect(torchrl_cartpoles())}
    title = "Main chain, one CartPole, a step of rollout(1000) with a fixed action"
    return Race(title, contenders, {"TorchRL": 15}, units=1000, turns=9, seconds_per_turn=0.3)


def serial_cartpoles(stack):
    actions = random_choices((64,))
    contenders = {
        OURS: tensordict_stepper(TransformedEnv(SerialEnv(64, cartpole), main_chain()), actions),
        "TorchRL": tensordict_stepper(torchrl_cartpoles(64), actions),
        "SB3": vector_stepper(sb3_chain(DummyVecEnv([cartpole] * 64)), actions),
        "Gymnasium": vector_stepper(gym.vector.SyncVectorEnv([gymnasium_cartpole] * 64), actions),
    }
    title = "Main chain, 64 CartPoles in a SerialEnv, a step"
    return Race(title, contenders, {"TorchRL": 12, "SB3": 1.2}, seconds_per_turn=0.1)


def native_cartpoles(stack):
    actions = random_choices((1024,))
    ours = TransformedEnv(GymWrapper(gym.make_vec("CartPole-v1", 1024)), main_chain())
    by_hand.check_same_data(ours, floor := by_hand.NativeCartPoles(1024))
    contenders = {
        OURS: tensordict_stepper(ours, actions),
        "by hand": tensordict_stepper(floor, actions),
        "bare env": vector_stepper(gym.make_vec("CartPole-v1", 1024), actions),
    }
    return Race("Main chain, native vector CartPole of 1,024, a step", contenders, {"by hand": 0.9})


def edit(stack):
    from torchrl import envs

    def editor(env, cat_frames, stale_after_pop):
        env.reset()

        def append_and_pop():
            env.append_transform(cat_frames(N=2, dim=-1, in_keys=["stacked"]))
            longer = env.observation_spec["stacked"].shape
            env.transform.pop()
            if stale_after_pop:
                env.empty_cache()
            assert (longer, env.observation_spec["stacked"].shape) == ((32,), (16,))

        return append_and_pop

    contenders = {
        OURS: editor(TransformedEnv(GymEnv("CartPole-v1"), main_chain()), CatFrames, False),
        "TorchRL": editor(torchrl_cartpoles(), envs.CatFrames, True),
    }
    return Race("Append, read the spec, pop, read the spec", contenders, {"TorchRL": 10})


def image_chain():
    return Compose(ToTensorImage(), GrayScale(), Resize(84, 84), CatFrames(N=4, dim=-3))


def pong(stack):
    actions = random_choices(count=6)
    ours = TransformedEnv(GymEnv("ALE/Pong-v5"), image_chain())
    grey = wrappers.ResizeObservation(
        wrappers.GrayscaleObservation(gym.make("ALE/Pong-v5")), (84, 84)
    )
    space = gym.spaces.Box(0, 1, (84, 84), np.float32)
    scaled = wrappers.TransformObservation(grey, lambda x: x.astype(np.float32) / 255, space)
    contenders = {
        OURS: tensordict_stepper(ours, actions),
        "Gymnasium": gymnasium_stepper(wrappers.FrameStackObservation(scaled, 4), actions),
        "bare env": gymnasium_stepper(gym.make("ALE/Pong-v5"), actions),
    }
    title = "Pong to four stacked 84 x 84 grey float frames, a step"
    return Race(title, contenders, {"Gymnasium": 2}, seconds_per_turn=0.1)


def half_cheetah(stack):
    actions = np.random.default_rng(0).normal(size=(997, 6)).astype(np.float32)
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(gym.make("HalfCheetah-v5")))
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    env = wrappers.ClipReward(wrappers.NormalizeReward(env, 0.99), -10, 10)
    contenders = {
        OURS: tensordict_stepper(mujoco("HalfCheetah-v5"), actions),
        "Gymnasium": gymnasium_stepper(env, actions),
        "bare env": gymnasium_stepper(gym.make("HalfCheetah-v5"), actions.clip(-1, 1)),
    }
    return Race("MuJoCo preset on HalfCheetah, a step", contenders, {"Gymnasium": 1.1})


RACES = [
    one_cartpole,
    back_to_gymnasium,
    own_array_functions,
    own_tensor_functions,
    rollout,
    serial_cartpoles,
    native_cartpoles,
    edit,
    pong,
    half_cheetah,
]
