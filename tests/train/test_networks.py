import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import InteractionType, set_interaction_type
from torch import distributions

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv, mujoco
from pipeline.objectives import GAE, ClipPPOLoss, KLPENPPOLoss
from pipeline.train import Trainer, load_policy, make_actor_critic
from pipeline.train.ppo import PPO
from pipeline.train.ranks import Ranks
from pipeline.transforms import ActionClip, UnaryTransform, from_config
from tests.toys import Sampling
from tests.train.worlds import MIXED_ACTIONS, MIXED_OBSERVATIONS, Masked, small

VECTOR = spaces.Box(-1, 1, (3,))
FREE = spaces.Box(-np.inf, np.inf, (2, 2), np.float64)
ENVS = {
    "discrete": lambda: GymEnv("CartPole-v1"),
    "one-hot": lambda: GymEnv("FrozenLake-v1", categorical_action_encoding=False),
    "matrix action": lambda: GymWrapper(Sampling(spaces.Discrete(4), FREE)),
    "integer box": lambda: GymWrapper(Sampling(VECTOR, spaces.Box(-2, 1, (2,), np.int32))),
    "one nested action": lambda: GymWrapper(Sampling(VECTOR, spaces.Dict(a=spaces.Discrete(2)))),
    "pixels": lambda: SerialEnv(2, lambda: Sampling(spaces.Box(0, 255, (36, 36, 3), np.uint8))),
    "dict": lambda: TransformedEnv(
        SerialEnv(2, lambda: Sampling(MIXED_OBSERVATIONS, MIXED_ACTIONS)), ActionClip()
    ),
}


@pytest.mark.parametrize("name", ENVS)
def test_the_networks_work_with_rollout_gae_and_the_clipped_loss(name):
    env = ENVS[name]()
    actor, critic = make_actor_critic(env)
    data = GAE(0.9, 0.9, critic)(env.rollout(6, actor, break_when_any_done=False))
    loss = ClipPPOLoss(actor, critic)
    result = loss(data.reshape(-1))
    assert result["kl_approx"].abs() < 1e-5
    (result["loss_objective"] + result["loss_critic"] + result["loss_entropy"]).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in loss.parameters())


def test_the_kl_penalty_is_estimated_for_the_default_actor():
    torch.manual_seed(0)
    env = GymEnv("Pendulum-v1", num_envs=20)
    actor, critic = make_actor_critic(env, initial_std=1.0)
    data = GAE(0.9, 0.9, critic)(env.rollout(200, actor))
    actor.heads[0].linear.bias.data += 0.5
    # Between Gaussians of deviation 1, it is half the squared distance of the means.
    assert KLPENPPOLoss(actor, critic)(data)["kl"].item() == pytest.approx(0.125, abs=0.015)


def scrambled(action_space):
    torch.manual_seed(0)
    env = GymWrapper(Sampling(VECTOR, action_space))
    actor, root = make_actor_critic(env, hidden_sizes=())[0], env.reset(seed=0)
    for parameter in actor.requires_grad_(False).parameters():
        parameter.normal_(std=0.5)
    head = actor.heads[0]
    return actor, root, head, head.linear(root["observation"])


def test_a_continuous_action_follows_torchs_normal():
    actor, root, head, mean = scrambled(spaces.Box(-1, 1, (2,)))
    ours, normal = actor.get_dist(root), distributions.Normal(mean, head.log_std.exp())
    draws = ours.sample((20_000,))
    torch.testing.assert_close(ours.log_prob(draws), normal.log_prob(draws).sum(-1))
    torch.testing.assert_close(ours.entropy(), normal.entropy().sum())
    torch.testing.assert_close(draws.mean(0), mean, atol=0.05, rtol=0)
    torch.testing.assert_close(draws.std(0), normal.scale, atol=0, rtol=0.03)


def test_choices_of_unequal_counts_follow_torchs_categorical():
    actor, root, _, logits = scrambled(spaces.MultiDiscrete([2, 3]))
    first, second = (distributions.Categorical(logits=part) for part in (logits[:2], logits[3:]))
    ours = actor.get_dist(root)
    draws = ours.sample((20_000,))
    expected = first.log_prob(draws[:, 0]) + second.log_prob(draws[:, 1])
    torch.testing.assert_close(ours.log_prob(draws), expected)
    torch.testing.assert_close(ours.entropy(), first.entropy() + second.entropy())
    torch.testing.assert_close(draws[:, 1].bincount() / 20_000, second.probs, atol=0.015, rtol=0)
    with set_interaction_type(InteractionType.DETERMINISTIC):
        assert actor(root)["action"].tolist() == [first.mode, second.mode]


def test_the_networks_do_not_read_the_episodes_return():
    env = mujoco("Pendulum-v1")
    assert "episode_reward" in env.observation_spec
    assert [network.in_keys for network in make_actor_critic(env)] == [["observation"]] * 2


def test_an_update_equals_the_clipped_loss_with_torchs_clipping_and_adam():
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
    env.set_seed(0)
    pairs = []
    for _ in range(2):
        torch.manual_seed(0)
        pairs.append(make_actor_critic(env))
    (actor, critic), ours = pairs
    data = env.rollout(16, actor)
    settings = {"gamma": 0.9, "lmbda": 0.8, "clip_epsilon": 0.05, "entropy_coeff": 0.1}
    config = small(minibatch_size=32, epochs=4, learning_rate=0.01, **settings)
    metrics = PPO(*ours, config, Ranks()).update(data.clone(), env.specs, 0.01)

    flat = GAE(0.9, 0.8, critic)(data).reshape(-1)
    weights = {"entropy_coeff": 0.1, "critic_coeff": 0.5, "loss_critic_type": "l2"}
    loss = ClipPPOLoss(actor, critic, clip_epsilon=0.05, normalize_advantage=True, **weights)
    optimizer, results = torch.optim.Adam(loss.parameters(), 0.01, eps=1e-5), []
    for _ in range(4):
        results.append(result := loss(flat))
        optimizer.zero_grad()
        (result["loss_objective"] + result["loss_critic"] + result["loss_entropy"]).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
        optimizer.step()
    for network, expected in zip(ours, (actor, critic)):
        torch.testing.assert_close(network.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)
    clipped = float(sum(result["clip_fraction"] for result in results)) / 4
    assert 0 < metrics["clip_fraction"] == pytest.approx(clipped)
    assert metrics["explained_variance"] == pytest.approx(
        float(results[0]["explained_variance"]), abs=1e-5
    )


@pytest.mark.parametrize("options", [{"memory_size": 128}, {"initial_std": 1.0}])
def test_a_new_run_refuses_an_option_that_would_do_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Trainer(small(**options))


def test_a_new_run_refuses_old_default_keys_that_would_hand_the_actor_the_critics_group():
    old = from_config({"version": 1, "transforms": [{"type": "CatTensors"}]})
    with pytest.raises(ValueError, match=r"would read \['critic'\].*in_keys"):
        Trainer(small("Groups-v0"), transform=old)


def test_a_stored_run_with_idle_options_and_old_default_keys_acts_as_it_did(tmp_path):
    """Its default VecNorm and CatTensors took the mask and the critic's group."""
    run = shutil.copytree(Path(__file__).with_name("fixtures") / "idle_v3", tmp_path / "run")
    given = UnaryTransform(["reward"], fn=torch.tanh)
    observations = [Masked().reset(seed=seed)[0] for seed in range(16)]
    for _ in range(2):
        policy = load_policy(run, transform=given)
        actions = [policy.act(each) for each in observations]
        assert actions == [0, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 1, 0]  # From its own release.
        with Trainer.resume(run, transform=given) as trainer:
            trainer.save()
