"""Adding to and sampling from a full replay buffer, and the memory that Atari steps take in one."""

import gc
import itertools
import tracemalloc

import gymnasium as gym
import numpy as np
import psutil
import torch
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage
from torchrl.data import ReplayBuffer as TorchRLBuffer

from benchmarks.timing import OURS, Race
from pipeline.data import ReplayBuffer
from pipeline.envs import atari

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


def main(steps=100_000):
    with atari("ALE/Breakout-v5", keep_raw=True) as env:
        env.set_seed(0)
        # Random play ends a game of Breakout often, and each end costs one more frame.
        raw = env.rollout(EPISODE, break_when_any_done=False)["raw"]

        def fill(count):
            buffer = ReplayBuffer(count, env.transform)
            for _ in range(count // EPISODE):
                buffer.extend(raw, from_reset=True)
            assert buffer.sample(32)["observation"].shape == (32, 4, 84, 84)
            return buffer

        warm = fill(EPISODE)  # Loads the kernels, whose memory is not the buffer's.
        gc.collect()
        process = psutil.Process()
        before = process.memory_info().rss
        tracemalloc.start()
        buffer = fill(steps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        resident = process.memory_info().rss - before
    frames = steps * warm[0]["observation"][0].nbytes
    print(f"\n{steps:,} Atari steps, against {frames / 1e6:,.0f} MB of frames (target: 1.15x)")
    for name, size in ("arrays", buffer.nbytes), ("resident", resident), ("peak allocated", peak):
        print(f"  {name:<22}{size / 1e6:12,.1f} MB   {size / frames:6.3f}x", flush=True)


if __name__ == "__main__":
    main()
