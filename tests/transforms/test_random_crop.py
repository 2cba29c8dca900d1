"""RandomCrop."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import pipeline.transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import SerialEnv, TransformedEnv
from tests.devices import cpu_and_gpu

# Each pixel has ten times its row, plus its column.
PLACES = (10 * torch.arange(5)[:, None] + torch.arange(6)).to(torch.uint8)
CORNERS = {10 * top + left for top in range(3) for left in range(3)}


class Still(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (1, 5, 6), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return PLACES[None].numpy(), {}

    def step(self, action):
        return PLACES[None].numpy(), 0.0, False, False, {}


def corners(images):
    """Check that all channels of each image are the same whole part, and return where those lie."""
    assert (images - images[..., :1, :1, :1]).equal(PLACES[:3, :4].to(images).expand_as(images))
    return images[..., 0, 0, 0].flatten().tolist()


@cpu_and_gpu()
def test_each_sample_has_its_own_place_for_all_its_frames_and_keys(device):
    torch.manual_seed(0)
    data = TensorDict(
        x=PLACES.expand(200, 4, 5, 6), y=PLACES.expand(200, 1, 5, 6), batch_size=[200]
    )
    out = T.RandomCrop((3, 4), ["x", "y"])(data.to(device)).cpu()
    assert corners(out["x"]) == corners(out["y"]) and set(corners(out["x"])) == CORNERS


def test_envs_and_buffers_draw_in_training_and_take_the_centre_after_eval():
    chain = T.Compose(T.CatFrames(2, -3), T.RandomCrop((3, 4)))
    env = TransformedEnv(SerialEnv(2, Still), chain, keep_raw=True)
    env.set_seed(0)
    data = env.rollout(60)
    (buffer := ReplayBuffer(200, chain, seed=0)).extend(data["raw"])
    same_step = [0] * 200
    assert (
        set(corners(data["observation"]))
        == set(corners(buffer[same_step]["observation"]))
        == CORNERS
    )
    chain.eval()
    for each in env.observe(), env.rollout(3), buffer[same_step], chain(data["raw"]):
        assert set(corners(each["observation"])) == {11}
    chain.train()
    assert set(corners(buffer[same_step]["observation"])) == CORNERS


def test_frames_are_not_stacked_after_they_have_been_moved():
    chain = T.Compose(T.RandomCrop(3), T.Rename(["observation"], ["x"]), T.CatFrames(2, -3))
    with pytest.raises(ValueError, match="CatFrames at position 2 would then join .* Swap"):
        TransformedEnv(SerialEnv(1, Still), chain).reset()


@pytest.mark.parametrize(
    ("size", "message"), [(6, "reach outside"), (0, "size"), ((1, 2, 3), "size")]
)
def test_a_size_that_does_not_fit_is_refused(size, message):
    with pytest.raises(ValueError, match=message):
        T.RandomCrop(size)(TensorDict(x=PLACES))
