"""The quick ways to run the default networks give what the plain way gives."""

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torch.autograd import forward_ad
from torch.nn import functional

from pipeline.envs import SerialEnv
from pipeline.models import make_actor_critic
from pipeline.models.actor_critic import Layer
from pipeline.models.host_sampler import host_sampler
from tests.toys import Sampling

VECTOR = gym.spaces.Box(-1, 1, (3,), float)


def sharp_actor(actions=None, **options):
    torch.manual_seed(0)
    env = SerialEnv(20, lambda: Sampling(VECTOR, actions))
    actor = make_actor_critic(env, **options)[0].requires_grad_(False)
    for parameter in actor.parameters():
        parameter.normal_(std=0.2)
    return actor, env.reset(seed=0)


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        (gym.spaces.Discrete(5), {}),
        (gym.spaces.MultiDiscrete([2, 4]), {"activation": "relu"}),
        (gym.spaces.Box(15, 30, (2, 2)), {"hidden_sizes": ()}),
        (gym.spaces.Box(15, 30, (2,)), {"squash": True}),
    ],
)
def test_numpy_samples_what_torch_samples(actions, options):
    actor, root = sharp_actor(actions, **options)
    drawn = []
    for policy in actor, host_sampler(actor, 20):
        torch.manual_seed(1)
        drawn.append(policy(root.copy())["action"])
    assert len(drawn[0].unique()) > 1
    torch.testing.assert_close(*drawn, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda actor: actor.body.append(torch.nn.LayerNorm(64)),
        lambda actor: actor.body[0].register_forward_hook(print),
        lambda actor: actor.encoder.register_forward_pre_hook(print),
        lambda actor: torch.nn.utils.parametrizations.weight_norm(actor.heads[0].linear),
        lambda actor: actor.double(),
    ],
)
def test_an_actor_that_was_changed_stays_in_torch(change):
    actor = sharp_actor()[0]
    assert host_sampler(actor, 20) is not None
    change(actor)
    assert host_sampler(actor, 20) is None


def test_many_rows_give_what_few_rows_give():
    actor = sharp_actor()[0]
    data = TensorDict(observation=torch.randn(3, 2000, 3), batch_size=[3, 2000])
    by_row = torch.stack([actor.get_dist(row).logits for row in data])
    torch.testing.assert_close(actor.get_dist(data).logits, by_row, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(300, 3), (20, 15, 3)])
def test_a_large_tanh_layer_has_torchs_values_and_gradients(shape):
    layer, x = Layer(3, 64, "tanh"), torch.randn(shape, requires_grad=True)

    def plain(x):
        return functional.linear(x, layer.weight, layer.bias).tanh()

    def results(function):
        (first,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.sin()))).tangent
        scaled = torch.vmap(lambda scale: scale * function(x))(torch.arange(2.0))
        return function(x), first, second, tangent, scaled, torch.vmap(function)(x[None])

    assert type(layer(x).grad_fn) is not type(plain(x).grad_fn)
    torch.testing.assert_close(results(layer), results(plain), rtol=1e-4, atol=1e-5)
