"""The same results as TorchRL, Gymnasium, OpenCV and torch."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict

from pipeline import transforms
from pipeline.engine.recorded.transitions import run_recorded
from pipeline.engine.stage import with_tensors
from pipeline.envs import GymEnv, TransformedEnv
from tests.toys import Sampling, assert_same

KEY = "observation"
KEYS = {"in_keys": [KEY]}
F32, F64 = torch.float32, torch.float64

# Each line builds the same chain from either library's module.
CHAINS = {
    "CatFrames": lambda m: [m.CatFrames(3, -1, **KEYS)],
    "constant padding": lambda m: [m.CatFrames(3, -1, [KEY], ["x"], "constant", 0.5)],
    "Rename and CatTensors": lambda m: [
        m.RenameTransform([KEY], ["a"], create_copy=True),
        m.ObservationNorm(1.0, 2.0, ["a"]),
        m.CatTensors([KEY, "a"]),
    ],
    "shapes": lambda m: [
        m.UnsqueezeTransform(-2, **KEYS),
        m.CatFrames(2, -2, **KEYS),
        m.PermuteTransform((-1, -2), **KEYS),
        m.FlattenObservation(-2, -1, **KEYS),
    ],
    "values": lambda m: [
        m.ObservationNorm(0.1, 2.0, standard_normal=True, **KEYS),
        m.ClipTransform(low=-0.2, high=0.3, **KEYS),
        m.SignTransform([KEY], ["sign"]),
        m.UnaryTransform([KEY], ["exp"], fn=torch.exp),
        m.DTypeCastTransform(F32, F64, **KEYS),
    ],
    "rewards": lambda m: [m.RewardScaling(1.0, 0.5), m.RewardClipping(-1.0, 0.5), m.RewardSum()],
    "episodes": lambda m: [m.StepCounter(4), m.InitTracker()],
    "ActionScaling": lambda m: [m.ActionScaling()],
    "ActionDiscretizer": lambda m: [m.ActionDiscretizer(5)],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHAINS)
def test_a_rollout_equals_that_of_torchrl(name):
    peer = pytest.importorskip("torchrl.envs")
    ours = TransformedEnv(GymEnv("Pendulum-v1"), transforms.Compose(*CHAINS[name](transforms)))
    ours.reset(seed=0)  # TorchRL's set_seed spends the seed on a reset of its own.
    data = ours.rollout(6)
    theirs = peer.TransformedEnv(peer.GymEnv("Pendulum-v1"), peer.Compose(*CHAINS[name](peer)))
    actions = iter(data["action"])
    with torch.random.fork_rng(devices=[]):
        theirs.set_seed(0)
        expected = theirs.rollout(6, lambda tensordict: tensordict.set("action", next(actions)))
    assert_same(data.exclude("action"), expected.exclude("action"), rtol=1e-5, atol=1e-5)


def photos(dtype=torch.uint8, shape=(2, 3, 21, 16)):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def apply(transform, x, kernels=True):
    return run_recorded(
        transform,
        TensorDict(x=x, batch_size=x.shape[:1]),
        None,
        adapt=None if kernels else with_tensors,
    )["x"]


@pytest.mark.parametrize("dtype", [torch.uint8, F32])
def test_image_conversions_equal_those_of_torchrl(dtype):
    peer = pytest.importorskip("torchrl.envs")
    for name, x in ("GrayScale", photos(dtype)), ("ToTensorImage", photos(dtype, (2, 5, 6, 3))):
        expected = getattr(peer, name)(in_keys=["x"])(TensorDict(x=x.clone()))["x"]
        torch.testing.assert_close(apply(getattr(transforms, name)(), x), expected)


@pytest.mark.parametrize("size", [(8, 7), (30, 20)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_resizing_equals_torch_interpolation(mode, size):
    expected = F.interpolate(photos(F64), size, mode=mode, antialias=mode != "nearest")
    resize = transforms.Resize(*size, mode)
    torch.testing.assert_close(apply(resize, photos(F32)), expected.float(), rtol=0, atol=1e-3)
    assert (apply(resize, photos()) - expected.clamp(0, 255)).abs().max() < 0.75


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "area"])
def test_resized_bytes_are_the_same_with_and_without_the_kernel(mode):
    x = photos(shape=(8, 3, 210, 160))
    resize = transforms.Resize(84, 84, mode)
    assert torch.equal(apply(resize, x), apply(resize, x, kernels=False))


def test_area_resizing_equals_opencv():
    cv2 = pytest.importorskip("cv2")
    x = photos(F32, (1, 21, 16))
    expected = cv2.resize(x[0].numpy(), (7, 8), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(apply(transforms.Resize(8, 7, "area"), x)[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("wrap", "chain"),
    [
        (
            lambda env: gym.wrappers.FrameStackObservation(env, 3),
            lambda: [transforms.UnsqueezeTransform(-3), transforms.CatFrames(3, -3)],
        ),
        (gym.wrappers.FlattenObservation, lambda: [transforms.FlattenObservation()]),
        (gym.wrappers.ClipAction, lambda: [transforms.ActionClip()]),
        (
            lambda env: gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)),
            lambda: [transforms.ActionScaling()],
        ),
        (
            lambda env: gym.wrappers.ClipReward(env, -0.5, 0.5),
            lambda: [transforms.RewardClipping(-0.5, 0.5)],
        ),
        (lambda env: gym.wrappers.TimeLimit(env, 3), lambda: [transforms.StepCounter(3)]),
    ],
)
def test_a_chain_equals_the_gymnasium_wrapper(wrap, chain):
    ours, theirs = (Sampling(gym.spaces.Box(0, 1, (2, 2)), gym.spaces.Box(1, 4)) for _ in range(2))
    env, peer = TransformedEnv(ours, transforms.Compose(*chain())), wrap(theirs)
    env.set_seed(0)
    data = env.rollout(12, break_when_any_done=False)
    observation = peer.reset(seed=0)[0]
    for step in data:
        np.testing.assert_allclose(step[KEY], observation)
        observation, reward, terminated, truncated, _ = peer.step(step["action"].numpy())
        np.testing.assert_allclose(step["next", KEY], observation)
        assert step["next", "reward"].item() == pytest.approx(reward)
        assert (step["next", "terminated"], step["next", "truncated"]) == (terminated, truncated)
        if terminated or truncated:
            observation = peer.reset()[0]
    np.testing.assert_allclose(ours.actions, theirs.actions, rtol=1e-6)
