"""Whole PPO updates, collection included, with equal settings on both sides."""

import functools

import gymnasium as gym
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from benchmarks.timing import OURS, Race
from examples.hidden_velocity import CARTPOLE
from pipeline.train import TrainConfig, Trainer
from pipeline.transforms import ActionClip

ENV_ID, ROLLOUT = "HalfCheetah-v4", 2048


def settings_of(peer):
    return {
        "steps": 10**9,
        "envs": peer.n_envs,
        "rollout_steps": peer.n_steps,
        "minibatch_size": peer.batch_size,
        "epochs": peer.n_epochs,
        "learning_rate": peer.learning_rate,
        "anneal": False,
        "gamma": peer.gamma,
        "lmbda": peer.gae_lambda,
        "clip_epsilon": peer.clip_range(1),
        "entropy_coeff": peer.ent_coef,
        "critic_coeff": peer.vf_coef,
        "max_grad_norm": peer.max_grad_norm,
        "hidden_sizes": peer.policy.net_arch["pi"],
    }


def race(title, trainer, name, peer, target):
    steps = peer.n_envs * peer.n_steps
    learn = functools.partial(peer.learn, steps, reset_num_timesteps=False)
    contenders = {OURS: trainer.update, name: learn}
    return Race(title, contenders, {name: target}, units=steps, turns=9)


def training(stack, compile=False):
    """At Stable-Baselines3's defaults, which clip actions and normalise nothing."""
    peer = PPO("MlpPolicy", ENV_ID, seed=0, device="cpu")
    stack.callback(peer.env.close)
    assert (peer.n_steps, peer.n_envs, peer.policy.net_arch) == (
        ROLLOUT,
        1,
        {"pi": [64, 64], "vf": [64, 64]},
    )
    config = TrainConfig(ENV_ID, compile=compile, initial_std=1.0, **settings_of(peer))
    trainer = stack.enter_context(Trainer(config, transform=ActionClip()))
    title = f"A step of {'compiled ' * compile}PPO on {ENV_ID}"
    return race(title, trainer, "SB3", peer, 3 if compile else 2)


def training_compiled(stack):
    return training(stack, compile=True)


def training_with_memory(stack):
    """At RL Zoo's settings, with an LSTM each for the actor and the critic, and both norms."""
    envs = VecNormalize(make_vec_env(lambda: gym.make(CARTPOLE), 8, seed=0), gamma=0.98)
    stack.callback(envs.close)
    layers = {"net_arch": {"pi": [64], "vf": [64]}, "activation_fn": nn.ReLU}
    peer = RecurrentPPO(
        "MlpLstmPolicy",
        envs,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        learning_rate=1e-3,
        gamma=0.98,
        gae_lambda=0.8,
        policy_kwargs={"lstm_hidden_size": 64, "ortho_init": False, **layers},
        seed=0,
        device="cpu",
    )
    config = TrainConfig(CARTPOLE, memory="lstm", activation="relu", **settings_of(peer))
    trainer = stack.enter_context(Trainer(config))
    return race(f"A step of recurrent PPO on {CARTPOLE}", trainer, "sb3-contrib", peer, 6)


RACES = [training, training_compiled, training_with_memory]
