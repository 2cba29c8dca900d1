"""Whole PPO updates, collection included, at Stable-Baselines3's default settings on both sides."""

from stable_baselines3 import PPO

from benchmarks.timing import OURS, Race
from pipeline.train import TrainConfig, Trainer
from pipeline.transforms import ActionClip

ENV_ID, ROLLOUT = "HalfCheetah-v4", 2048


def training(stack):
    peer = PPO("MlpPolicy", ENV_ID, seed=0, device="cpu")
    stack.callback(peer.env.close)
    assert (peer.n_steps, peer.n_envs, peer.policy.net_arch) == (
        ROLLOUT,
        1,
        {"pi": [64, 64], "vf": [64, 64]},
    )
    config = TrainConfig(
        ENV_ID,
        envs=1,
        rollout_steps=ROLLOUT,
        minibatch_size=peer.batch_size,
        epochs=peer.n_epochs,
        learning_rate=peer.learning_rate,
        anneal=False,
        gamma=peer.gamma,
        lmbda=peer.gae_lambda,
        clip_epsilon=peer.clip_range(1),
        entropy_coeff=peer.ent_coef,
        critic_coeff=peer.vf_coef,
        max_grad_norm=peer.max_grad_norm,
        hidden_sizes=(64, 64),
        initial_std=1.0,
    )
    # SB3 clips actions and normalises nothing by default.
    trainer = stack.enter_context(Trainer(config, transform=ActionClip()))
    contenders = {
        OURS: trainer.update,
        "SB3": lambda: peer.learn(ROLLOUT, reset_num_timesteps=False),
    }
    return Race(f"A step of PPO on {ENV_ID}", contenders, {"SB3": 2}, units=ROLLOUT, turns=5)


RACES = [training]
