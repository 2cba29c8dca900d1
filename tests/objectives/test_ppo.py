import copy
import math
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_composite_lp_aggregate,
)
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

from pipeline.objectives import GAE, ClipPPOLoss, KLPENPPOLoss, PPOLoss

LOSSES = [PPOLoss, ClipPPOLoss, KLPENPPOLoss]


def independent(loc, scale):
    return D.Independent(D.Normal(loc, scale), 1)


class Opaque(D.Distribution):
    """Offers only samples and log-probabilities: no entropy, and no registered divergence."""

    def __init__(self, base):
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)
        self.has_rsample = base.has_rsample
        self.sample, self.rsample, self.log_prob = base.sample, base.rsample, base.log_prob


def head(inputs, outputs, distribution, **options):
    return ProbabilisticTensorDictModule(
        inputs,
        outputs,
        distribution_class=distribution,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
        **options,
    )


def logits_net(*prefix):
    return TensorDictModule(nn.Linear(4, 3), ["observation"], [(*prefix, "logits")])


def normal_net(*prefix):
    net = nn.Sequential(nn.Linear(4, 6), NormalParamExtractor())
    return TensorDictModule(net, ["observation"], [(*prefix, "loc"), (*prefix, "scale")])


def discrete(distribution):
    return ProbabilisticTensorDictSequential(logits_net(), head(["logits"], "action", distribution))


def continuous(distribution):
    last = head(["loc", "scale"], "action", distribution)
    return ProbabilisticTensorDictSequential(normal_net(), last)


def composite(out_keys=None):
    parts = {
        "distribution_map": {"gear": D.Categorical, "push": independent},
        "name_map": {"gear": ("action", "gear"), "push": ("action", "push")},
    }
    last = head(["params"], out_keys, CompositeDistribution, distribution_kwargs=parts)
    nets = logits_net("params", "gear"), normal_net("params", "push")
    return ProbabilisticTensorDictSequential(*nets, last)


def two_heads():
    return ProbabilisticTensorDictSequential(
        logits_net(),
        normal_net(),
        head(["logits"], [("action", "gear")], D.Categorical),
        head(["loc", "scale"], [("action", "push")], independent),
        return_composite=True,
    )


def from_torchrl(name):
    return getattr(pytest.importorskip("torchrl.modules"), name)


ACTORS = {
    "discrete": lambda: discrete(D.Categorical),
    "one_hot": lambda: discrete(D.OneHotCategorical),
    "normal": lambda: continuous(D.Normal),
    "independent": lambda: continuous(independent),
    "opaque": lambda: continuous(lambda loc, scale: Opaque(independent(loc, scale))),
    "composite": composite,
    "branch": lambda: composite(["action"]),
    "two_heads": two_heads,
    "peer_one_hot": lambda: discrete(from_torchrl("OneHotCategorical")),
    "peer_tanh": lambda: continuous(from_torchrl("TanhNormal")),
}


def collect(kind="discrete", shape=(32,)):
    """An actor, a critic, and a batch that they collected before a few updates moved them."""
    torch.manual_seed(0)
    actor = ACTORS[kind]()
    critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
    data = TensorDict(
        observation=torch.randn(*shape, 4),
        advantage=torch.randn(*shape, 1),
        value_target=2 * torch.randn(*shape, 1),
        batch_size=shape,
    )
    with torch.no_grad():
        critic(actor(data))
        for parameter in [*actor.parameters(), *critic.parameters()]:
            parameter += 0.1 * torch.randn_like(parameter)
    return actor, critic, data


def evaluate(loss, data, *networks):
    """The result of a loss, and the gradient of its total."""
    torch.manual_seed(1)
    result = dict(loss(data).items())
    total = sum(value for key, value in result.items() if key.startswith("loss_"))
    parameters = [p for network in networks or [loss] for p in network.parameters()]
    return result, torch.autograd.grad(total, parameters)


def assert_matches_torchrl(loss_class, kind, **options):
    peer_class = getattr(pytest.importorskip("torchrl.objectives"), loss_class.__name__)
    actor, critic, data = collect(kind)
    if loss_class is KLPENPPOLoss:
        # TorchRL changes beta in place before backward, so its gradient is right only if it stays.
        options |= {"beta": 0.7, "increment": 1.0, "decrement": 1.0}
    peer = peer_class(actor, critic, functional=False, **options)
    expected, expected_gradients = evaluate(peer, data.clone(), actor, critic)
    result, gradients = evaluate(loss_class(actor, critic, **options), data, actor, critic)
    extras = {"ESS", "max_ratio", "mean_ratio", "composite_entropy"}
    assert_close(result, {key: expected[key].mean() for key in expected.keys() - extras})
    assert_close(gradients, expected_gradients)


@pytest.mark.parametrize("kind", ["discrete", "one_hot", "independent"])
@pytest.mark.parametrize("loss_class", LOSSES)
def test_defaults_give_the_values_and_gradients_of_torchrl(loss_class, kind):
    assert_matches_torchrl(loss_class, kind)


@pytest.mark.parametrize("kind", ["composite", "opaque", "peer_one_hot", "peer_tanh"])
def test_other_distributions_give_the_values_and_gradients_of_torchrl(kind):
    assert_matches_torchrl(ClipPPOLoss, kind, samples_mc_entropy=3)


@pytest.mark.parametrize(
    "options",
    [
        {"normalize_advantage": True, "loss_critic_type": "l2", "critic_coeff": 0.5},
        {"clip_value": 0.1, "loss_critic_type": "l1", "entropy_coeff": 0.3},
        {"clip_value": True, "clip_epsilon": 0.1},
        {"entropy_bonus": False, "log_explained_variance": False},
    ],
)
def test_options_give_the_values_and_gradients_of_torchrl(options):
    assert_matches_torchrl(ClipPPOLoss, "independent", **options)


@pytest.mark.parametrize("loss_class", LOSSES)
@pytest.mark.parametrize("stored_as", ["per_dimension", "summed", "column"])
def test_a_plain_normal_gives_one_ratio_per_sample(loss_class, stored_as):
    actor, critic, data = collect("independent")
    expected = evaluate(loss_class(actor, critic), data)
    actor, critic, data = collect("normal")
    assert data["action_log_prob"].shape == (32, 3)
    if stored_as != "per_dimension":
        data["action_log_prob"] = data["action_log_prob"].sum(-1, keepdim=stored_as == "column")
    assert_close(evaluate(loss_class(actor, critic), data), expected)


@pytest.mark.parametrize("kind", ["composite", "branch", "two_heads", "aggregated"])
def test_the_heads_of_a_dict_action_are_summed(kind):
    with set_composite_lp_aggregate(kind == "aggregated"):
        actor, _, data = collect("composite" if kind == "aggregated" else kind)
        result = KLPENPPOLoss(actor)(data)

    def heads(td):
        gear, push = (td, td) if kind == "two_heads" else td["params"].values()
        return D.Categorical(logits=gear["logits"]), independent(push["loc"], push["scale"])

    old, new = heads(data), heads(actor[1](actor[0](data.clone())))
    actions = data["action", "gear"], data["action", "push"]
    log_ratio = sum(q.log_prob(a) - p.log_prob(a) for p, q, a in zip(old, new, actions))
    kl = sum(D.kl_divergence(p, q) for p, q in zip(old, new)).mean()
    assert_close(result["kl"], kl)
    assert_close(result["entropy"], sum(q.entropy() for q in new).mean())
    assert_close(result["loss_objective"], kl - (log_ratio.exp() * data["advantage"][:, 0]).mean())


@pytest.mark.parametrize("reparameterised", [False, True])
def test_sampled_entropy_and_divergence_approach_the_exact_values_and_gradients(reparameterised):
    actor, _, data = collect("independent" if reparameterised else "discrete", shape=(4,))
    if reparameterised:
        opaque = continuous(lambda loc, scale: Opaque(independent(loc, scale)))
    else:
        opaque = discrete(lambda logits: Opaque(D.Categorical(logits=logits)))
    opaque.load_state_dict(actor.state_dict())
    options = {"entropy_coeff": 1.0, "samples_mc_entropy": 50_000, "samples_mc_kl": 50_000}
    exact = evaluate(KLPENPPOLoss(actor, **options), data)
    # Terms of unit variance, averaged over 200,000 draws, have a standard error near 0.002.
    assert_close(evaluate(KLPENPPOLoss(opaque, **options), data), exact, atol=0.015, rtol=0)


@pytest.mark.parametrize("names", [None, [None, "time"]])
@pytest.mark.parametrize("kind", ["discrete", "one_hot", "normal", "composite"])
@pytest.mark.parametrize("loss_class", LOSSES)
def test_filler_rows_change_no_loss_metric_or_gradient(loss_class, kind, names):
    actor, critic, data = collect(kind, shape=(4, 8))
    options = {"normalize_advantage": True, "clip_value": 0.1}
    valid = (torch.arange(32) % 3 != 0).reshape(4, 8)
    expected = evaluate(loss_class(actor, critic, **options), data[valid])
    for leaf in data.values(True, True):
        leaf[~valid] = math.nan if leaf.is_floating_point() else -7
    data["valid"], data.names = valid[..., None], names
    assert_close(evaluate(loss_class(actor, critic, **options), data), expected)


def test_a_recurrent_critic_still_sees_sequences_when_there_are_filler_rows():
    actor, _, data = collect(shape=(2, 5))
    data = data.refine_names(None, "time").set("note", "kept as it is")
    data["valid"] = (torch.arange(5) < 4).expand(2, 5)[..., None]
    data["observation"][:, 4] = math.nan
    critic = TensorDictModule(nn.GRU(4, 1, batch_first=True), ["observation"], ["state_value", "_"])
    loss, seen = ClipPPOLoss(actor, critic), []
    critic.register_forward_pre_hook(lambda _, args: seen.append((args[0].names, args[0]["note"])))
    assert_close(evaluate(loss, data), evaluate(loss, data[:, :4]))
    assert seen[0] == ([None, "time"], "kept as it is")


@pytest.mark.parametrize("loss_class", LOSSES)
def test_a_batch_of_only_fillers_gives_zeros_and_trains_nothing(loss_class):
    actor, critic, data = collect()
    loss = loss_class(actor, critic, clip_value=0.1)
    keys, before = set(loss(data).keys()), copy.deepcopy(loss.state_dict())
    result = loss(data.set("valid", torch.zeros(32, 1, dtype=torch.bool)))
    (result["loss_objective"] + result["loss_critic"]).backward()
    assert {key: value.item() for key, value in result.items()} == dict.fromkeys(keys, 0)
    assert all(parameter.grad is None for parameter in loss.parameters())
    assert_close(loss.state_dict(), before)


@pytest.mark.parametrize("kind", ACTORS)
@pytest.mark.parametrize("loss_class", LOSSES)
def test_the_input_is_unchanged_and_only_losses_have_gradients(loss_class, kind):
    actor, critic, data = collect(kind, shape=(2, 3))
    before = data.clone()
    loss = loss_class(actor, critic, clip_value=0.1)
    result = loss(data)
    assert (data == before).all()
    assert set(result.keys()) == set(loss.out_keys)
    for key, value in result.items():
        assert (value.shape, value.requires_grad) == ((), key.startswith("loss_"))


def test_stored_entries_that_carry_gradients_count_as_constants():
    actor, critic, data = collect("independent")
    critic(actor(data))
    data["advantage"] = data["value_target"] = data["state_value"] + 1
    losses = [KLPENPPOLoss(actor, critic, clip_value=0.1) for _ in range(2)]
    assert_close(evaluate(losses[0], data), evaluate(losses[1], data.detach()))


@pytest.mark.parametrize("key", ["advantage", "value_target", "state_value", "critic"])
def test_columns_without_a_last_dimension_do_not_broadcast(key):
    actor, critic, data = collect()
    expected = evaluate(ClipPPOLoss(actor, critic, clip_value=0.1), data)
    if key == "critic":
        critic.module = nn.Sequential(critic.module, nn.Flatten(0))
    else:
        data[key] = data[key].squeeze(-1)
    assert_close(evaluate(ClipPPOLoss(actor, critic, clip_value=0.1), data), expected)


def test_set_keys_redirects_every_input():
    actor, critic, data = collect()
    data["valid"] = torch.arange(32)[:, None] > 3
    expected = evaluate(ClipPPOLoss(actor, critic, clip_value=0.1), data)
    names = {name: name for name in ("advantage", "value_target", "action", "valid")}
    names |= {"value": "state_value", "sample_log_prob": "action_log_prob"}
    for old in names.values():
        data.rename_key_(old, ("mine", old))
    critic = TensorDictModule(critic.module, ["observation"], [("mine", "state_value")])
    loss = ClipPPOLoss(actor, critic, clip_value=0.1)
    loss.set_keys(**{name: ("mine", old) for name, old in names.items()})
    assert_close(evaluate(loss, data), expected)


@pytest.mark.parametrize(("over_target", "beta"), [(2.0, 2.0), (1.4, 1.0), (0.7, 1.0), (0.5, 0.5)])
def test_beta_adapts_after_the_loss_and_its_gradient_are_fixed(over_target, beta):
    actor, critic, data = collect()
    expected = evaluate(KLPENPPOLoss(actor, critic, increment=1, decrement=1), data)
    loss = KLPENPPOLoss(actor, critic, dtarg=expected[0]["kl"] / over_target)
    assert_close(evaluate(loss, data), expected)
    assert loss.beta == beta


def test_beta_never_decays_to_zero():
    actor, _, data = collect()
    loss = KLPENPPOLoss(actor, dtarg=100, decrement=1e-30)
    loss(data), loss(data)
    assert loss.beta.item() == pytest.approx(1e-6)


def test_beta_is_saved_and_can_be_reset():
    actor, critic, data = collect()
    loss, fresh = KLPENPPOLoss(actor, critic, dtarg=100), KLPENPPOLoss(actor, critic)
    loss(data)
    fresh.load_state_dict(loss.state_dict())
    assert fresh.beta == pickle.loads(pickle.dumps(loss)).beta == 0.5
    loss.reset()
    assert loss.beta == 1


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda d: d.exclude("advantage"), KeyError, "'advantage'.*Run GAE"),
        (lambda d: d.exclude("value_target"), KeyError, "'value_target'.*Run GAE"),
        (lambda d: d.exclude("action_log_prob"), KeyError, "return_log_prob=True"),
        (lambda d: d.exclude("observation"), KeyError, "'observation'.*in_keys"),
        (lambda d: d.exclude("logits"), KeyError, "'logits'.*KL penalty"),
        (lambda d: d.set("action", d["action"][:, None]), ValueError, r"\(32,\), but has \(32, 1"),
        (lambda d: d.set("advantage", torch.zeros(32, 32)), ValueError, "one number per step"),
        (lambda d: d.set("valid", torch.ones(32, 1)), TypeError, "must be bool"),
        (lambda d: d[:0], ValueError, "at least one sample"),
        (lambda d: d.to_dict(), TypeError, "takes a TensorDict"),
    ],
)
def test_bad_data_is_refused_before_beta_changes(spoil, error, message):
    actor, critic, data = collect()
    loss = KLPENPPOLoss(actor, critic, dtarg=100)
    with pytest.raises(error, match=message):
        loss(spoil(data.clone()))
    assert loss.beta == 1
    loss(data)
    assert loss.beta == 0.5


def test_stored_values_never_pass_for_a_critic_that_writes_elsewhere():
    actor, critic, data = collect()
    critic = TensorDictModule(critic.module, ["observation"], ["v"])
    with pytest.raises(KeyError, match=r"set_keys\(value="):
        PPOLoss(actor, critic)(data)


def test_heads_that_depend_on_each_others_samples_are_refused():
    actor = ProbabilisticTensorDictSequential(
        logits_net(),
        head(["logits"], "first", D.OneHotCategorical),
        TensorDictModule(nn.Linear(3, 2), ["first"], ["later"]),
        head({"logits": "later"}, "second", D.Categorical),
        return_composite=True,
    )
    with pytest.raises(ValueError, match="independent.*'later'"):
        PPOLoss(actor)


@pytest.mark.parametrize(
    ("loss_class", "options", "error", "message"),
    [
        (PPOLoss, {"actor_network": nn.Identity()}, TypeError, "get_dist"),
        (PPOLoss, {"critic_network": nn.Identity()}, TypeError, "TensorDictModule"),
        (PPOLoss, {"loss_critic_type": "mse"}, ValueError, "'l2'.*'mse'"),
        (PPOLoss, {"clip_value": True}, TypeError, "clip_value must be a number"),
        (PPOLoss, {"samples_mc_entropy": 0}, ValueError, "at least 1"),
        (ClipPPOLoss, {"clip_epsilon": -0.1}, ValueError, "clip_epsilon"),
        (ClipPPOLoss, {"entropy_coef": 0.1}, TypeError, "entropy_coef"),
        (KLPENPPOLoss, {"increment": 0.5}, ValueError, "increment"),
        (KLPENPPOLoss, {"decrement": 2}, ValueError, "decrement"),
    ],
)
def test_bad_options_are_refused_by_name(loss_class, options, error, message):
    with pytest.raises(error, match=message):
        loss_class(**{"actor_network": discrete(D.Categorical), **options})


def test_gae_and_the_clipped_loss_learn_a_contextual_bandit():
    actor, critic, _ = collect()
    gae, loss = GAE(0.9, 0.95, critic), ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.1)
    ends = torch.ones(128, 1, dtype=torch.bool)
    for _ in range(40):
        observation = torch.randn(128, 4)
        with torch.no_grad():
            data = actor(TensorDict({"observation": observation}, [128], names=["time"]))
        reward = (data["action"] == observation[:, :3].argmax(-1)).float()[:, None]
        data["next"] = {"observation": observation, "reward": reward}
        data["next"].update({"done": ends, "terminated": ends})
        result = loss(gae(data))
        optimizer.zero_grad()
        (result["loss_objective"] + result["loss_critic"] + result["loss_entropy"]).backward()
        optimizer.step()
    assert reward.mean() > 0.8
