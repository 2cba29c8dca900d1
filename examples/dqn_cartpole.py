"""Double DQN on CartPole, from a buffer that stores single frames and samples stacks of them.

Run it with: python examples/dqn_cartpole.py
"""

import argparse
import copy

import torch
from torch import nn

from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import CatFrames, Compose, VecNorm

ROUND = 200  # Steps collected between bouts of training.
WARM_UP = 1000
EVALUATE_EVERY = 5000


def epsilon_greedy(q, epsilon):
    def policy(data):
        if epsilon and torch.rand(()) < epsilon:
            return data.set("action", torch.randint(2, ()))
        return data.set("action", q(data["observation"]).argmax(-1))

    return policy


def update(q, target, optimizer, buffer):
    batch = buffer.sample(128)
    following = batch["next", "observation"]
    with torch.no_grad():
        best = q(following).argmax(-1, keepdim=True)
        goal = batch["next", "reward"] + batch["discount"] * target(following).gather(-1, best)
    value = q(batch["observation"]).gather(-1, batch["action"][:, None])
    loss = batch["weight"] * nn.functional.smooth_l1_loss(value, goal, reduction="none")
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()
    buffer.update_priority(batch["index"], (value - goal).abs())


def greedy_return(q, env, episodes):
    policy = epsilon_greedy(q, 0)
    total = sum(env.rollout(500, policy)["next", "reward"].sum() for _ in range(episodes))
    return float(total) / episodes


def main(steps, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    chain = Compose(VecNorm(), CatFrames(N=4, dim=-1))
    env = TransformedEnv(GymEnv("CartPole-v1"), chain, keep_raw=True)
    test_env = TransformedEnv(GymEnv("CartPole-v1"), chain.shared_copy(frozen=True))
    env.set_seed(seed)
    test_env.set_seed(seed + 1)
    # Each sample is stacked when it is drawn, and normalised with the statistics of that moment.
    buffer = ReplayBuffer(50_000, env.transform, alpha=0.6, beta=0.4, n_step=5, gamma=0.99)

    q = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters())

    for step in range(ROUND, steps + 1, ROUND):
        progress = step / steps
        policy = epsilon_greedy(q, max(1 - 4 * progress, 0.05))
        data = env.rollout(ROUND, policy, break_when_any_done=False, auto_reset=False)
        buffer.extend(data["raw"])
        if step >= WARM_UP:
            buffer.beta = 0.4 + 0.6 * progress
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - progress)
            for _ in range(ROUND // 4):
                update(q, target, optimizer, buffer)
            target.load_state_dict(q.state_dict())
        if step % EVALUATE_EVERY == 0:
            print(f"step {step:>7,}   return {greedy_return(q, test_env, 3):5.0f}", flush=True)
    print(f"Greedy return over 10 episodes: {greedy_return(q, test_env, 10):.0f} of at most 500")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30_000, help="env steps to train for")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
