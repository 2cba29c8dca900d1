"""The main chain written for CartPole alone, as the floor for any library that gives TensorDicts.

It gives the same entries as the library, in memory of their own, and makes the same checks of the
action and the observation. ``check_same_data`` holds it to that before each race.
"""

import gymnasium as gym
import numba
import numpy as np
import torch
from tensordict import TensorDict

FRAMES, WIDTH = 4, 4
tensor = torch.from_numpy


@numba.njit
def normalise_and_stack(observations, starts, seen, moments, old):
    rows = len(observations)
    total, gains = seen + rows, np.empty(WIDTH)
    for j in range(WIDTH):
        shifts = squares = 0.0
        for row in range(rows):
            shift = observations[row, j] - moments[0, j]
            shifts += shift
            squares += shift * shift
        if not np.isfinite(squares):
            raise ValueError("The observation is not finite.")
        moments[0, j] += shifts / total
        moments[1, j] += squares - shifts * shifts / total
        gains[j] = 1 / np.sqrt(moments[1, j] / total + 1e-8)
    new, older = np.empty_like(old), (FRAMES - 1) * WIDTH
    for row in range(rows):
        for j in range(WIDTH):
            new[row, older + j] = (observations[row, j] - moments[0, j]) * gains[j]
        for j in range(older):
            new[row, j] = new[row, older + j % WIDTH] if starts[row] else old[row, WIDTH + j]
    return new


class HandWritten:
    def __init__(self, env, batch):
        self.env, self.batch_size, self.seed = env, torch.Size(batch), None
        self.seen, self.moments = 0, np.zeros((2, WIDTH))
        self.stacks = np.zeros((self.batch_size.numel(), FRAMES * WIDTH), np.float32)
        self.unset = np.zeros((*batch, 1), bool)

    def set_seed(self, seed):
        self.seed = seed

    def observe(self, observations, starts):
        self.stacks = normalise_and_stack(
            observations, starts, self.seen, self.moments, self.stacks
        )
        self.seen += len(observations)

    def entries(self, stacked, terminated, truncated):
        return {
            "stacked": tensor(stacked.copy()),
            "done": tensor(terminated | truncated),
            "terminated": tensor(terminated.copy()),
            "truncated": tensor(truncated.copy()),
        }


class OneCartPole(HandWritten):
    FLAGS = np.array([False]), np.array([True])

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"), ())

    def root(self):
        return TensorDict(self.entries(self.stacks[0], self.unset, self.unset), self.batch_size)

    def reset(self):
        observation, self.seed = self.env.reset(seed=self.seed)[0], None
        self.observe(observation[None], self.FLAGS[True])
        return self.root()

    def step_and_maybe_reset(self, root):
        if (action := root["action"].item()) not in (0, 1):
            raise ValueError("There is no such action.")
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self.observe(observation[None], self.unset)
        after = self.entries(self.stacks[0], self.FLAGS[terminated], self.FLAGS[truncated])
        after["reward"] = tensor(np.array([reward], np.float32))
        root.set("next", TensorDict(after, self.batch_size))
        return root, self.reset() if terminated or truncated else self.root()


class NativeCartPoles(HandWritten):
    """A row whose episode has ended spends the next step on its reset."""

    def __init__(self, rows):
        super().__init__(gym.make_vec("CartPole-v1", rows), (rows,))

    def root(self, ended):
        self.ended, entries = ended, self.entries(self.stacks, self.unset, self.unset)
        return TensorDict(entries | {"valid": tensor(~ended)}, self.batch_size)

    def reset(self):
        self.observe(self.env.reset(seed=self.seed)[0], ~self.unset[:, 0])
        return self.root(self.unset)

    def step_and_maybe_reset(self, root):
        actions = root["action"].numpy()
        if actions.min() < 0 or actions.max() > 1:
            raise ValueError("There is no such action.")
        observations, rewards, terminated, truncated, _ = self.env.step(actions)
        self.observe(observations, self.ended[:, 0])
        terminated, truncated = terminated[:, None], truncated[:, None]
        after = self.entries(self.stacks, terminated, truncated)
        after["reward"] = tensor(rewards[:, None].astype(np.float32))
        root.set("next", TensorDict(after, self.batch_size))
        return root, self.root(terminated | truncated)


def check_same_data(env, floor, steps=60):
    for each in env, floor:
        each.set_seed(0)
    roots, generator = [env.reset(), floor.reset()], torch.Generator().manual_seed(0)
    for _ in range(steps):
        action = torch.randint(2, env.batch_size, generator=generator)
        pairs = zip((env, floor), roots)
        taken, roots = zip(
            *(x.step_and_maybe_reset(root.set("action", action)) for x, root in pairs)
        )
        torch.testing.assert_close(*(step.to_dict() for step in taken), atol=1e-4, rtol=1e-4)
