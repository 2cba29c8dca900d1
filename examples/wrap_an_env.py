"""Wrap CartPole in a chain, collect data, and run the same chain on what was recorded."""

import torch

from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import CatFrames, Compose, Exclude, Rename, VecNorm

key = ("some", "obs")
chain = Compose(
    Rename(in_keys=["observation"], out_keys=[key]),
    VecNorm(in_keys=[key]),
    CatFrames(N=4, dim=-1, in_keys=[key], out_keys=["stacked"]),
    Exclude(key),
)

with TransformedEnv(GymEnv("CartPole-v1"), chain, keep_raw=True) as env:
    print(env, end="\n\n")
    env.set_seed(0)
    env.rollout(200, break_when_any_done=False)
    print("Mean after 200 steps:", chain[1].loc[key])

    # With the statistics frozen, recorded data comes out exactly as the live env gave it.
    chain.freeze()
    live = env.rollout(200, break_when_any_done=False)
    replayed = chain(live["raw"])
    print("Offline equals online:", torch.equal(replayed["stacked"], live["stacked"]))
