import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import pipeline.transforms as T
from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TensorEnv, TransformedEnv, mujoco
from pipeline.train import main
from tests.tensor_toys import Counters, on_tensors
from tests.toys import Counting, Opaque, Sampling


def sampling(low, high, shape=(3,), dtype=np.float32, **options):
    return Sampling(gym.spaces.Box(low, high, shape, dtype), **options)


@pytest.mark.parametrize(
    ("base", "steps", "executor"),
    [
        (Counting, 4, lambda env: env),
        (lambda: SerialEnv(2, Counting), 4, lambda env: env),
        (lambda: GymWrapper(Opaque([Counting] * 2)), 6, lambda env: env),
        (lambda: TensorEnv(Counters(lengths=(2, 2))), 4, on_tensors),
        (lambda: TensorEnv(Counters(lengths=(2, 2))), 4, lambda env: env.compile(backend="eager")),
    ],
)
def test_each_frame_counts_once_at_each_stage(base, steps, executor, recwarn):
    chain = T.Compose(T.ClipTransform(high=12), T.TrainingOnly(T.RewardScaling(0, 2)))
    summary = executor(TransformedEnv(base(), chain)).summarize(steps)
    seen = np.array([1, 2, 3, 11, 12, 13, 21])
    assert list(summary) == ["base env", "[0] ClipTransform", "[1.0] RewardScaling"]
    raw, clipped = (summary[stage]["observation"] for stage in list(summary)[:2])
    assert (raw.min, raw.max, raw.mean, raw.std) == pytest.approx((1, 21, seen.mean(), seen.std()))
    assert raw.at_limit is None and (clipped.max, clipped.at_limit) == (12, pytest.approx(3 / 7))
    assert summary["[1.0] RewardScaling"]["reward"].mean == 3
    assert not [each for each in recwarn if each.category is UserWarning]


def test_statistics_stay_as_they_were_at_every_depth():
    inner = SerialEnv(2, lambda: TransformedEnv(GymEnv("CartPole-v1"), T.VecNorm()))
    env = TransformedEnv(TransformedEnv(inner, T.VecNorm()), T.RewardNorm())
    env.rollout(3)
    state = copy.deepcopy(env.state_dict())
    assert list(env.summarize(20)) == ["base env", "base_env.[0] VecNorm", "[0] RewardNorm"]
    torch.testing.assert_close(env.state_dict(), state, rtol=0, atol=0)


def image():
    return sampling(0, 255, (20, 20, 3), np.uint8)


class Liar(Counting):
    observation_space = gym.spaces.Box(0, 2, (1,))


NARROW = gym.spaces.Box(-0.1, 0.1, (2,))
MISTAKES = {
    "reaches 5,000": (lambda: sampling(4999.8, 5000), []),
    "deviation of only": (lambda: sampling(0, 1e-4), []),
    "constant in elements 0, 2": (lambda: sampling(0, np.float32([0, 1, 0])), []),
    "never changes": (lambda: sampling(1, 1), []),
    "'action' is mostly clipped by the ActionClip": (
        lambda: sampling(0, 1, action_space=NARROW),
        [T.ActionClip()],
    ),
    "'observation' is clipped by the ClipTransform": (
        lambda: sampling(0, 1),
        [T.ClipTransform(high=0.5)],
    ),
    "from the base env has NaN or infinity in element 0": (
        lambda: Counting(99, poison=3),
        [T.VecNorm()],
    ),
    "from the UnaryTransform at position 0 has NaN": (
        lambda: sampling(-1, 1),
        [T.UnaryTransform(fn=torch.log)],
    ),
    "reward is always zero": (lambda: sampling(0, 1), [T.RewardScaling(0, 0)]),
    "large for a critic": (lambda: sampling(0, 1), [T.RewardScaling(0, 1000)]),
    "Keep it uint8": (image, [T.DTypeCastTransform(torch.uint8, torch.float32)]),
    "scaled down twice": (image, [T.ToTensorImage(), T.ObservationNorm(0, 1 / 255)]),
    "leaves the bounds": (Liar, [T.VecNorm()]),
}


@pytest.mark.parametrize("sentence", MISTAKES)
def test_each_likely_mistake_gets_its_sentence_and_no_other(sentence):
    make, members = MISTAKES[sentence]
    env = TransformedEnv(make(), T.Compose(*members))
    env.set_seed(0)
    findings = env.summarize(60).findings
    assert len(findings) == 1, findings
    assert sentence in findings[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: mujoco("Pendulum-v1"),
        lambda: TransformedEnv(GymEnv("CartPole-v1"), T.RewardClipping(-1, 1)),
        lambda: TransformedEnv(sampling(0, 5000), T.VecNorm()),
        lambda: TransformedEnv(image(), T.Compose(T.ToTensorImage(), T.CatFrames(2, -3))),
        lambda: TransformedEnv(GymEnv("Taxi-v4", info_keys=["action_mask"]), T.ActionMask()),
    ],
)
def test_a_sound_chain_has_no_finding(make):
    env = make()
    env.set_seed(0)
    assert str(env.summarize(200)).endswith("No likely mistake was found.")


def test_a_policy_chooses_the_actions():
    env = mujoco("Pendulum-v1")
    summary = env.summarize(9, lambda root: root.set("action", torch.tensor([5.0])))
    assert summary["base env"]["action"].mean == 2
    assert summary["[0] ActionClip"]["action"].at_limit == 1


def test_the_plot_shows_frames_and_takes_keys_as_plain_text(tmp_path):
    red = np.zeros((20, 20, 3), np.uint8)
    red[..., 0] = 255
    chain = T.Compose(T.Rename("observation", "$\\bad{$"), T.ToTensorImage(), T.CatFrames(2, -3))
    env = TransformedEnv(sampling(red, red, red.shape, np.uint8), chain)
    env.summarize(3).plot(tmp_path / "values.png")
    pixels = np.asarray(Image.open(tmp_path / "values.png").convert("RGB"))
    assert (pixels == [255, 0, 0]).all(-1).mean() > 0.05


def test_inspect_shows_and_draws_the_values(tmp_path, capsys):
    words = ["inspect", "Pendulum-v1", "--steps", "50", "--values", "--plot"]
    assert main([*words, str(tmp_path / "values.svg")]) == 0
    assert (
        "at limit" in capsys.readouterr().out and "VecNorm" in (tmp_path / "values.svg").read_text()
    )
    assert main([*words, str(tmp_path / "values.txt")]) == 1
    assert "must end in .png" in capsys.readouterr().err
