"""Adding to and sampling from a full replay buffer."""

import itertools

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage
from torchrl.data import ReplayBuffer as TorchRLBuffer

from benchmarks.timing import OURS, Race
from pipeline.data import ReplayBuffer

BATCH, EPISODE = 256, 1000


def episode():
    """Return one episode with the keys of a HalfCheetah rollout, all six flags included."""
    generator = torch.Generator().manual_seed(0)
    frames = torch.randn(EPISODE + 1, 17, generator=generator)
    unset = torch.zeros(EPISODE, 1, dtype=torch.bool)
    last = (torch.arange(EPISODE) == EPISODE - 1)[:, None]
    following = {"observation": frames[1:], "reward": torch.randn(EPISODE, 1, generator=generator)}
    following |= {"done": last, "terminated": unset, "truncated": last}
    root = {"observation": frames[:-1], "action": torch.randn(EPISODE, 6, generator=generator)}
    root |= dict.fromkeys(("done", "terminated", "truncated"), unset)
    return TensorDict(root | {"next": following}, [EPISODE], names=["time"]).clone()


def as_sb3_step(step):
    keys = ["observation", ("next", "observation"), "action"]
    reward, done = step["next", "reward"].numpy(), step["next", "done"].numpy()
    info = {"TimeLimit.truncated": bool(step["next", "truncated"])}
    return *(step[key][None].numpy() for key in keys), reward, done, [info]


def add_and_sample(size):
    data = episode()
    steps = data.unbind(0)
    ours = ReplayBuffer(size, seed=0)
    torchrl = TorchRLBuffer(storage=LazyTensorStorage(size))
    sb3 = SB3Buffer(size, *(gym.spaces.Box(-np.inf, np.inf, (n,)) for n in (17, 6)), device="cpu")
    sb3_steps = [as_sb3_step(step) for step in steps]
    for _ in range(size // EPISODE):
        ours.extend(data)
        torchrl.extend(data.rename(None))
        for step in sb3_steps:
            sb3.add(*step)

    def contender(add, sample, steps):
        source = itertools.cycle(steps)

        def work():
            add(next(source))
            return sample(BATCH)

        return work

    contenders = {
        OURS: contender(ours.add, ours.sample, steps),
        "TorchRL": contender(torchrl.add, torchrl.sample, steps),
        "SB3": contender(lambda step: sb3.add(*step), sb3.sample, sb3_steps),
    }
    return Race(f"Add one and sample {BATCH}, from {size:,} steps", contenders, {"SB3": 1.3})


def replay_buffer(stack):
    return add_and_sample(100_000)


def replay_buffer_tenfold(stack):
    return add_and_sample(1_000_000)


RACES = [replay_buffer, replay_buffer_tenfold]
