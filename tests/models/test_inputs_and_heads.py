import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import distributions as D

import pipeline.transforms as T
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.train import load_policy, main
from pipeline.train.runs.checkpoints import Checkpoint
from tests.toys import Sampling
from tests.train.worlds import GROUPS, Range, train


@pytest.mark.parametrize(
    ("options", "for_actor", "for_critic"),
    [
        ({}, {"policy"}, {"policy", "critic"}),
        ({"critic_keys": "critic"}, {"policy"}, {"critic"}),
        ({"actor_keys": ["policy", "critic"]}, {"policy", "critic"}, {"policy", "critic"}),
        ({"in_keys": "critic", "critic_keys": "policy"}, {"critic"}, {"policy"}),
    ],
)
def test_each_network_depends_on_its_own_keys_alone(options, for_actor, for_critic):
    env = TransformedEnv(Sampling(GROUPS))
    actor, critic = make_actor_critic(env, **options)
    root = env.reset(seed=0)
    for key in GROUPS:
        roots = root.copy(), root.copy().set(key, root[key] + 1)
        assert torch.equal(*(actor.get_dist(x).logits for x in roots)) != (key in for_actor)
        assert torch.equal(*(critic(x)["state_value"] for x in roots)) != (key in for_critic)


def test_the_command_line_takes_nested_keys(tmp_path, capsys):
    words = ["train", "Mixed-v0", "--steps", "32", "--out", str(tmp_path), "--memory", "gru"]
    assert main([*words, "--actor-keys", "gear", "panel/0", "--activation", "relu"]) == 0
    assert Checkpoint.load(tmp_path).run["networks"]["actor_keys"] == [["gear"], ["panel", "0"]]
    assert main(["train", "Mixed-v0", "--actor-keys", "gaer", "--out", str(tmp_path / "b")]) == 1
    assert "'gaer'" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(2, 3, 64, 64), (2, 64, 64, 3)])
def test_stacked_colour_frames_are_images(shape):
    env = TransformedEnv(Sampling(gym.spaces.Box(0, 255, shape, np.uint8)))
    actor = make_actor_critic(env)[0]
    assert next(x for x in actor.modules() if isinstance(x, torch.nn.Conv2d)).in_channels == 6
    assert env.rollout(1, actor)["action"].shape == (1,)


@pytest.mark.parametrize(
    "chain",
    [
        lambda: [T.ActionClip()],
        lambda: [T.ActionScaling(), T.ActionClip()],
        lambda: [T.ActionClip(), T.DoubleToFloat(), T.LastAction()],
    ],
)
@pytest.mark.parametrize("squash", [False, True])
def test_a_new_policy_explores_the_whole_range(chain, squash):
    torch.manual_seed(0)
    env = TransformedEnv(SerialEnv(4, Range), T.Compose(*chain()))
    env.set_seed(0)
    actor = make_actor_critic(env, in_keys="observation", squash=squash)[0]
    env.rollout(100, actor, break_when_any_done=False)
    counts = np.histogram(env.get_attr("actions"), bins=3, range=(15, 30))[0]
    assert counts.min() > 60


def test_a_run_finds_the_best_action_far_from_zero(tmp_path):
    sizes = {"steps": 6144, "envs": 16, "minibatch_size": 128, "epochs": 4}
    trainer = train("Range-v0", out=tmp_path, learning_rate=0.01, gamma=0, **sizes)
    assert [type(each) for each in trainer.env.transform] == [T.ActionClip, T.VecNorm, T.RewardNorm]
    assert load_policy(tmp_path).act([0.0]) == pytest.approx(22, abs=0.25)


def squashed(mean):
    """Return our distribution on [15, 30], torch's in float64, and the bias that holds the mean."""
    env = TransformedEnv(Range())
    actor = make_actor_critic(env, squash=True)[0]
    last = actor.heads[0].linear
    last.weight.data.zero_()
    last.bias.data.fill_(mean)
    steps = [D.TanhTransform(), D.AffineTransform(22.5, 7.5)]
    theirs = D.TransformedDistribution(D.Normal(torch.tensor(mean).double(), 0.5), steps)
    return actor.get_dist(env.reset(seed=0)), theirs, last.bias


def test_squashed_probabilities_equal_torchs():
    torch.manual_seed(0)
    ours, theirs, _ = squashed(0.7)
    draws = ours.sample((20_000,))
    expected = theirs.log_prob(draws[:, 0].double()).float()
    torch.testing.assert_close(ours.log_prob(draws), expected, rtol=0, atol=1e-3)
    assert ours.entropy().item() == pytest.approx(-expected.mean().item(), abs=0.02)
    assert ours.mode.item() == pytest.approx(22.5 + 7.5 * np.tanh(0.7))


@pytest.mark.parametrize("mean", [-50.0, -6.0, 6.0, 50.0])
def test_squashed_probabilities_stay_stable_at_the_bounds(mean):
    torch.manual_seed(0)
    ours, _, bias = squashed(mean)
    draws = ours.sample((1000,))
    log_probs = ours.log_prob(draws)
    assert draws.min() >= 15 and draws.max() <= 30 and log_probs.abs().max() < 20
    assert torch.autograd.grad(log_probs.mean() + ours.entropy(), bias)[0].abs() < 10


def test_squash_needs_bounds():
    env = TransformedEnv(Sampling(GROUPS, gym.spaces.Box(0, np.inf, (1,))))
    with pytest.raises(ValueError, match="squash needs finite bounds"):
        make_actor_critic(env, squash=True)


def test_squash_needs_one_continuous_action():
    choice, number = gym.spaces.Discrete(3), gym.spaces.Box(2, 4, (1,))
    with pytest.raises(ValueError, match="squash is for continuous actions"):
        make_actor_critic(TransformedEnv(Sampling(GROUPS, choice)), squash=True)
    env = TransformedEnv(Sampling(GROUPS, gym.spaces.Dict(gear=choice, speed=number)))
    actor = make_actor_critic(env, squash=True, initial_std=10)[0]
    speeds = actor(env.reset(seed=0).expand(100).clone())["action", "speed"]
    assert speeds.min() >= 2 and speeds.max() <= 4


@pytest.mark.parametrize("name", ["Tanh", "ReLU", "ELU", "SiLU", "GELU"])
def test_the_activation_is_the_one_that_is_named(name):
    env = TransformedEnv(Range())
    critic = make_actor_critic(env, activation=name.lower(), hidden_sizes=[8])[1]
    (first, last), root = critic.body, env.reset(seed=0)
    expected = last(getattr(torch.nn, name)()(first.weight @ root["observation"] + first.bias))
    torch.testing.assert_close(critic(root)["state_value"], expected)


@pytest.mark.parametrize("options", [{"activation": "Relu"}, {"memory": "rnn"}, {"memory_size": 0}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_actor_critic(TransformedEnv(Range()), **options)


def with_image(low, high, dtype=np.float32):
    """Return an env with a seeded image, and its critic, whose weights are always the same."""
    env = TransformedEnv(Sampling(gym.spaces.Box(low, high, (1, 36, 36), dtype)))
    env.set_seed(0)
    torch.manual_seed(0)
    return env, make_actor_critic(env)[1]


def value_of(critic, image):
    return critic(TensorDict(observation=image))["state_value"]


PIXELS = torch.arange(36 * 36).remainder(256).reshape(1, 36, 36).float()


@pytest.mark.parametrize(
    ("low", "high", "dtype", "divisor"),
    [
        (0, 255, np.float32, 255),
        (0, 255, np.int32, 255),
        (0, 255, np.uint8, 255),
        (0, 4095, np.int32, 4095),
        (-100, 100, np.float32, 1),
    ],
)
def test_an_image_of_raw_pixels_is_scaled_by_its_upper_bound(low, high, dtype, divisor):
    expected = value_of(with_image(0, 1)[1], PIXELS / divisor)
    image = torch.from_numpy(PIXELS.numpy().astype(dtype))
    torch.testing.assert_close(value_of(with_image(low, high, dtype)[1], image), expected)


def test_raw_pixels_without_an_upper_bound_are_refused():
    assert value_of(with_image(0, np.inf)[1], PIXELS / 255).isfinite()
    with pytest.raises(ValueError, match=r"up to 255.*ClipTransform"):
        value_of(with_image(0, np.inf)[1], PIXELS)


@pytest.mark.parametrize("high", [255, np.inf])
def test_weights_that_were_trained_on_unscaled_floats_still_get_them(high):
    unscaled, old, again = (with_image(0, each)[1] for each in (1, high, high))
    old.load_state_dict({n: x for n, x in unscaled.state_dict().items() if "divisor" not in n})
    again.load_state_dict(old.state_dict())
    for critic in old, again:
        assert value_of(critic, PIXELS) == value_of(unscaled, PIXELS)


@pytest.mark.parametrize(
    "options",
    [
        {"memory_size": 128},
        {"initial_std": 1.0},
        {"activation": "elu", "hidden_sizes": ()},
        {"in_keys": "observation", "actor_keys": "observation", "critic_keys": "observation"},
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} (has no effect|is for)"):
        make_actor_critic(GymEnv("CartPole-v1"), **options)
