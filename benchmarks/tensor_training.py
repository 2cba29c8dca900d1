"""Whole PPO updates on the tensor simulator, beside rsl_rl with equal settings."""

import contextlib
import io

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.rsl_rl_settings import settings_of
from benchmarks.tensors import ACTIONS, ROWS, Linear
from benchmarks.timing import OURS, Race
from pipeline.train import TrainConfig, Trainer
from pipeline.transforms import ActionClip, Compose, VecNorm

STEPS, EPOCHS, MINIBATCHES, LAYERS = 24, 5, 4, (256, 128)


class ForRslRl(VecEnv):
    num_envs, num_actions, max_episode_length = ROWS, ACTIONS, 1000

    def __init__(self, device):
        self.simulator, self.device, self.cfg = Linear(device), device, {}

    def get_observations(self):
        return TensorDict({"policy": self.simulator.state.clone()}, [ROWS])

    def step(self, actions):
        _, reward, ended, truncated, _ = self.simulator.step(actions.clamp(-1, 1))
        reward = reward.clone()
        self.simulator.reset(options={"reset_mask": ended})
        return self.get_observations(), reward, ended, {"time_outs": truncated}


def rsl_rl_runner(device):
    model = {"class_name": "MLPModel", "hidden_dims": LAYERS, "obs_normalization": True}
    passes = {"num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES}
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", **passes},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
    }
    return OnPolicyRunner(ForRslRl(device), config, device=str(device))


def tensor_training(stack, device):
    """On a GPU ours is compiled, since that is how it is meant to run there."""
    on_gpu = device.type == "cuda"
    with contextlib.redirect_stdout(io.StringIO()):
        peer = rsl_rl_runner(device)
    settings = settings_of(peer.alg, ROWS, STEPS)
    config = TrainConfig("Linear", steps=10**12, hidden_sizes=LAYERS, compile=on_gpu, **settings)
    chain = Compose(ActionClip(), VecNorm())
    trainer = stack.enter_context(Trainer(config, transform=chain, env=lambda n: Linear(device)))
    if on_gpu:
        trainer.env.compile(simulator=True)
    # Both end by reading their losses, and so wait for the device.
    contenders = {OURS: trainer.update, "rsl_rl": lambda: peer.learn(1)}
    place = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    title = f"A PPO update on a tensor simulator of {ROWS:,} rows on {place}"
    return Race(title, contenders, {"rsl_rl": 2 if on_gpu else 1}, turns=5)


RACES = [tensor_training]
