"""Edit a chain in the middle of an episode."""

from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import CatFrames, Compose, Exclude, StepCounter, VecNorm

env = TransformedEnv(
    GymEnv("Pendulum-v1"), Compose(StepCounter(), VecNorm(), CatFrames(4, -1, "observation"))
)


def step_and_show(what):
    root = env.rollout(3, auto_reset=False)[-1]["next"]
    spec = env.observation_spec["observation"]
    assert root["observation"].shape == spec.shape
    print(f"{what:<24} step {root['step_count'].item():>2}, observation {tuple(spec.shape)}")


step_and_show("four frames:")

env.transform[2] = CatFrames(2, -1, "observation")
step_and_show("two frames:")

env.transform.pop()
step_and_show("no stack:")

# A chain that does not fit says why at its next use, and loses nothing.
env.append_transform(Exclude("velocity"))
try:
    env.observe()
except KeyError as error:
    print(error)
env.transform.pop()
step_and_show("mended:")
