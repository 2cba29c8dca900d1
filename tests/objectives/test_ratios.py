"""The loss meets the policy that collected the data, and measures how far it has moved."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tensordict import nn as tdnn
from torch import distributions, nn

from pipeline.envs import GymEnv, SerialEnv
from pipeline.models import make_actor_critic
from pipeline.objectives import GAE, ClipPPOLoss, KLPENPPOLoss
from pipeline.objectives.networks import predict_value
from tests.train.worlds import train


def actor_of(*layers, distribution=distributions.Categorical):
    return tdnn.ProbabilisticTensorDictSequential(
        tdnn.TensorDictModule(nn.Sequential(*layers), ["observation"], ["logits"]),
        tdnn.ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=distribution, return_log_prob=True
        ),
    )


def moved_ratios(loss, data):
    data = data.reshape(-1).set("advantage", torch.ones(data.numel(), 1))
    return loss(data)["clip_fraction"]


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
def test_ratios_are_one_for_steps_taken_by_hand_once_the_loss_is_built(layer):
    torch.manual_seed(0)
    env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
    actor = actor_of(nn.Linear(4, 8), layer(), nn.Linear(8, 2))
    loss = ClipPPOLoss(actor, clip_epsilon=1e-5)
    data = torch.stack([actor(env.reset(seed=seed)) for seed in range(3)], 1).detach()
    assert moved_ratios(loss, data) == 0
    assert moved_ratios(loss.train(), data) == 0


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_ratios_are_one_for_a_rollout_of_an_actor_in_training_mode(layer, wrapped):
    torch.manual_seed(0)
    env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
    actor = actor_of(nn.Linear(4, 8), layer(), nn.Linear(8, 2))
    data = env.rollout(5, (lambda root: actor(root)) if wrapped else actor)
    assert actor.training
    assert moved_ratios(ClipPPOLoss(actor, clip_epsilon=1e-5), data) == 0


class FlatNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).reshape(x.shape)


def test_a_trainer_starts_each_update_at_ratio_one_and_moves_batch_statistics_between_them():
    learning, frozen = FlatNorm(4), FlatNorm(4).eval()

    def make(specs):
        critic = tdnn.TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
        return actor_of(learning, frozen, nn.Dropout(), nn.Linear(4, 2)), critic

    sizes = {"steps": 64, "envs": 4, "rollout_steps": 8, "minibatch_size": 32, "epochs": 1}
    trainer = train("CartPole-v1", networks=make, clip_epsilon=1e-5, **sizes)
    assert trainer.metrics["clip_fraction"] == 0
    assert (learning.num_batches_tracked, frozen.num_batches_tracked) == (2, 0)


def bernoullis(logits):
    return distributions.Independent(distributions.Bernoulli(logits=logits), 1)


def penalised(distribution, old, new):
    """Return the result of the loss for logits that have moved, and its gradient for them."""
    actor = actor_of(nn.Identity(), distribution=distribution)
    with tdnn.set_interaction_type("random"):
        data = actor(TensorDict(observation=torch.tensor([old]), batch_size=[1]))
    logits = torch.tensor([new], requires_grad=True)
    result = KLPENPPOLoss(actor)(
        data.update({"observation": logits, "advantage": torch.zeros(1, 1)})
    )
    return result["kl"], torch.autograd.grad(result["loss_objective"], logits)[0]


@pytest.mark.parametrize(
    "distribution", [distributions.Categorical, distributions.OneHotCategorical, bernoullis]
)
def test_the_divergence_is_finite_where_a_probability_rounds_to_zero(distribution):
    kl, gradient = penalised(distribution, [0.0, -100.0], [0.0, -110.0])
    assert kl == pytest.approx(0, abs=1e-30) and gradient.isfinite().all()
    kl, gradient = penalised(distribution, [0.0, 0.0], [0.0, -200.0])
    assert kl == pytest.approx(100 - math.log(2)) and gradient.isfinite().all()


def test_a_choice_that_both_policies_forbid_adds_no_divergence():
    old, new = [0.0, 0.0, -math.inf], [0.0, math.log(3), -math.inf]
    kl, gradient = penalised(distributions.Categorical, old, new)
    assert kl == pytest.approx(math.log(4 / 3) / 2)
    torch.testing.assert_close(gradient, torch.tensor([[-0.25, 0.25, 0]]))


@pytest.mark.parametrize(
    "options",
    [
        {"entropy_coeff": 0.1, "entropy_bonus": False},
        {"samples_mc_entropy": 8, "entropy_bonus": False},
        {"critic_coeff": 0.5},
        {"loss_critic_type": "l2"},
        {"clip_value": True},
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} has no effect without"):
        ClipPPOLoss(actor_of(nn.Identity()), **options)


def test_a_compiled_loss_does_not_depend_on_what_is_imported(monkeypatch):
    env = GymEnv("Pendulum-v1")
    actor, critic = make_actor_critic(env)
    data, graphs = GAE(0.9, 0.9, critic)(env.rollout(4, actor)), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    values = torch.compile(lambda data: predict_value(critic, data, "state_value"), backend=backend)
    for name in "one_module", "torchrl.modules":
        monkeypatch.setitem(sys.modules, name, SimpleNamespace())
        assert values(data.copy()).equal(data["state_value"])
    assert len(graphs) == 1
