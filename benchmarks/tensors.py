"""A batched tensor simulator through a robotics chain, on the CPU or on a GPU."""

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.steppers import cycle
from benchmarks.timing import OURS, Race
from pipeline.envs import TensorEnv, TransformedEnv
from pipeline.transforms import ActionClip, CatFrames, Compose, RewardNorm, VecNorm

ROWS, OBSERVED, ACTIONS, FRAMES, GAMMA = 4096, 48, 12, 4, 0.99
STEPS = 20  # Of one timed call, which then waits for the device.


class Linear(torch.nn.Module):
    """Steps by one matrix product, and ends about 1% of its rows each time."""

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (OBSERVED,))
    single_action_space = gym.spaces.Box(-1, 1, (ACTIONS,))

    def __init__(self, device, rows=ROWS):
        super().__init__()
        self.num_envs = rows
        self.device, self.metadata = device, {"autoreset_mode": "Disabled"}
        generator = torch.Generator().manual_seed(0)
        self.register_buffer(
            "weights", torch.randn(OBSERVED + ACTIONS, OBSERVED, generator=generator) / 10
        )
        self.register_buffer("start", torch.randn(rows, OBSERVED, generator=generator))
        self.register_buffer("state", self.start.clone())
        self.register_buffer("never", torch.zeros(rows, dtype=torch.bool))
        self.to(device)

    def reset(self, *, seed=None, options=None):
        rows = options["reset_mask"] if options else ~self.never
        return self.state.copy_(torch.where(rows[:, None], self.start, self.state)), {}

    def step(self, action):
        self.state.copy_(torch.cat([self.state, action], -1) @ self.weights)
        ended = torch.rand(self.num_envs, device=self.device) < 0.01
        return self.state, self.state[:, 0], ended, self.never, {}


def ours(device):
    chain = Compose(ActionClip(), VecNorm(), CatFrames(FRAMES, -1), RewardNorm(GAMMA))
    return TransformedEnv(TensorEnv(Linear(device)), chain)


def torchrl(device):
    """It has no norm by the discounted return, so it normalises the reward itself, for less."""
    from torchrl import data, envs

    class Env(envs.EnvBase):
        def __init__(self):
            super().__init__(device=device, batch_size=[ROWS])
            self.simulator = Linear(device)
            observation = data.Unbounded((ROWS, OBSERVED))
            self.observation_spec = data.Composite(observation=observation, shape=[ROWS])
            self.action_spec = data.Bounded(-1, 1, (ROWS, ACTIONS))
            self.reward_spec = data.Unbounded((ROWS, 1))

        def _reset(self, tensordict):
            mask = None if tensordict is None else tensordict.get("_reset", None)
            options = None if mask is None else {"reset_mask": mask[:, 0]}
            observation = self.simulator.reset(options=options)[0].clone()
            return TensorDict({"observation": observation}, [ROWS], device)

        def _step(self, tensordict):
            observation, reward, ended, _, _ = self.simulator.step(tensordict["action"])
            entries = {"observation": observation.clone(), "reward": reward[:, None].clone()}
            flags = {"done": ended[:, None], "terminated": ended[:, None].clone()}
            return TensorDict(entries | flags, [ROWS], device)

        def _set_seed(self, seed):
            pass

    chain = envs.Compose(
        envs.ClipTransform(in_keys_inv=["action"], low=-1, high=1),
        envs.VecNormV2(["observation"], reduce_batch_dims=True),
        envs.CatFrames(N=FRAMES, dim=-1, in_keys=["observation"]),
        envs.VecNormV2(["reward"], reduce_batch_dims=True),
    )
    return envs.TransformedEnv(Env(), chain)


class RunningMoments:
    def __init__(self, size, device):
        self.count = torch.full((), 1e-8, dtype=torch.float64, device=device)
        self.mean, self.m2 = torch.zeros(2, size, dtype=torch.float64, device=device)

    def add(self, x, rows):
        added = rows.sum()
        mean = torch.where(rows, x, 0).sum(0, dtype=torch.float64) / added.clamp(min=1)
        m2 = torch.where(rows, x - mean, 0).square().sum(0)
        shift, share = mean - self.mean, added / (self.count + added)
        self.m2 += m2 + shift * shift * self.count * share
        self.mean += shift * share
        self.count += added

    def deviation(self):
        return (self.m2 / self.count + 1e-8).sqrt()


class ByHand:
    """The same chain with no checks and no TensorDict, in buffers that a CUDA graph can hold."""

    def __init__(self, device):
        self.simulator = Linear(device)
        self.observed, self.returns = RunningMoments(OBSERVED, device), RunningMoments(1, device)
        self.action = torch.zeros(ROWS, ACTIONS, device=device)
        self.stack = torch.zeros(ROWS, FRAMES * OBSERVED, device=device)
        self.sums = torch.zeros(ROWS, 1, dtype=torch.float64, device=device)
        self.every_row = torch.ones(ROWS, 1, dtype=torch.bool, device=device)

    def normalised(self, observation, rows):
        self.observed.add(observation, rows)
        return ((observation - self.observed.mean) / self.observed.deviation()).float()

    def step(self):
        observation, reward, ended, _, _ = self.simulator.step(self.action.clamp(-1, 1))
        reward, done = reward[:, None], ended[:, None]
        newest = self.normalised(observation, self.every_row)
        following = torch.cat([self.stack[:, OBSERVED:], newest], -1)
        sums = self.sums * GAMMA + reward
        self.returns.add(sums, self.every_row)
        reward = (reward / self.returns.deviation()).float()
        first = self.normalised(self.simulator.reset(options={"reset_mask": ended})[0], done)
        self.stack.copy_(torch.where(done, first.repeat(1, FRAMES), following))
        self.sums.copy_(torch.where(done, 0, sums))
        return following, reward, done


def captured(step):
    """Return a function that replays ``step`` as a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def timed_steps(step, device):
    """Return a function that calls ``step(action)`` ``STEPS`` times, and waits for the device."""
    generator = torch.Generator().manual_seed(0)
    actions = cycle(torch.randn(7, ROWS, ACTIONS, generator=generator).to(device).unbind())

    def work():
        for _ in range(STEPS):
            step(next(actions))
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return work


def through(env, device):
    root = env.reset()

    def step(action):
        nonlocal root
        root["action"] = action
        root = env.step_and_maybe_reset(root)[1]

    return timed_steps(step, device)


def by_hand(device):
    chain = ByHand(device)
    run = captured(chain.step) if device.type == "cuda" else chain.step
    return timed_steps(lambda action: (chain.action.copy_(action), run()), device)


def bare(device):
    simulator = Linear(device)

    def step(action):
        simulator.reset(options={"reset_mask": simulator.step(action)[2]})

    return timed_steps(step, device)


def race(title, env, device, targets):
    hand = "by hand, captured" if device.type == "cuda" else "by hand"
    contenders = {
        OURS: through(env, device),
        "TorchRL": through(torchrl(device), device),
        hand: by_hand(device),
        "bare simulator": bare(device),
    }
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return Race(f"{title} of {ROWS:,} rows on {place}, a step", contenders, targets, units=STEPS)


def tensor_simulator(stack, device):
    targets = {"TorchRL": 1.5 if device.type == "cuda" else 2.4}
    return race("A tensor simulator", ours(device), device, targets)


def tensor_simulator_compiled(stack, device):
    targets = {"TorchRL": 8, "by hand, captured": 1 / 1.5} if device.type == "cuda" else {}
    env = ours(device).compile(simulator=True, backend="inductor")  # Named, for the CPU too.
    return race("A compiled tensor simulator", env, device, targets)


RACES = [tensor_simulator, tensor_simulator_compiled]
