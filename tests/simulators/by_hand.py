"""Comparing a rollout with what a twin of the simulator gives when it is stepped by hand."""

import torch

from pipeline.envs import TensorEnv, TransformedEnv, check_env_specs
from pipeline.transforms import CatFrames, Compose, StepCounter, VecNorm


def assert_equals_by_hand(make, key, steps, reset_rows, resets_itself, limit=None):
    """Compare observations under ``key``, rewards and flags, and return the rollout.

    Args:
        make: Returns a new simulator.
        reset_rows: Given a simulator and a mask, resets those rows and returns the observations.
        limit: The chain truncates episodes at this length.
    """

    def read(observation):
        return (observation if key == "observation" else observation[key]).clone()

    chain = Compose(StepCounter(limit), CatFrames(2, -1, [key], ["two"]), VecNorm(["two"]))
    with TransformedEnv(TensorEnv(make()), chain) as env:
        env.set_seed(3)
        torch.manual_seed(0)  # ManiSkill draws all but its first episode from this stream.
        data = env.rollout(steps, break_when_any_done=False)
        check_env_specs(env, steps=2)
    simulator = make()
    torch.manual_seed(0)
    observation = read(simulator.reset(seed=3)[0])
    count = torch.zeros(len(data), dtype=torch.int64)
    for step in data.unbind(1):
        torch.testing.assert_close(step[key], observation)
        after, reward, terminated, truncated, info = simulator.step(step["action"].clone())
        ended, count, after = terminated | truncated, count + 1, read(after)
        last = after
        if resets_itself and ended.any():
            last = torch.where(ended[:, None], read(info["final_observation"]), after)
        cut = count >= (limit or steps + 1)
        expected = [last, reward.float(), terminated, truncated | cut]
        names = (key, "reward", "terminated", "truncated")
        torch.testing.assert_close([step["next", name].squeeze(-1) for name in names], expected)
        rows = cut & ~ended if resets_itself else cut | ended
        if rows.any():
            after = torch.where(rows[:, None], read(reset_rows(simulator, rows)), after)
        observation, count = after, torch.where(cut | ended, 0, count)
    assert data["next", "done"].sum() >= 2 * len(data)
    return data
