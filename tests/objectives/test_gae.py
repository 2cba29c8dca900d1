import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from pipeline.objectives import GAE, generalized_advantage_estimate, standardize_advantage
from tests.devices import GPU

NAN = float("nan")


def rollout(*shape, seed=0, fillers=False, dtype=torch.float32):
    torch.manual_seed(seed)
    done = torch.rand(*shape, 1) < 0.25

    def side():
        return {
            "observation": torch.randn(*shape, 3),
            "state_value": torch.randn(*shape, 1, dtype=dtype),
        }

    after = {"reward": torch.randn(*shape, 1), "done": done}
    after["terminated"] = done & (torch.rand(*shape, 1) < 0.5)
    data = TensorDict({**side(), "next": side() | after}, shape).refine_names(..., "time")
    if fillers:
        data["valid"] = torch.rand(*shape, 1) < 0.8
    return data


def critic():
    torch.manual_seed(1)
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])


def columns(data):
    after = [data["next", key] for key in ("state_value", "reward", "done", "terminated")]
    return [data["state_value"], *after]


def advantages_by_definition(data, gamma, lmbda):
    """Each step's forward sum of discounted TD errors, in Python floats."""
    steps = data.shape[-1]
    valid = data.get("valid", torch.ones(*data.shape, 1, dtype=torch.bool))
    rows = zip(*(column.reshape(-1, steps).tolist() for column in [*columns(data), valid]))
    result = []
    for value, next_value, reward, done, terminated, real in rows:
        for start in range(steps):
            total = 0.0
            for t in range(start, steps):
                if not real[t]:
                    break
                error = reward[t] + (0 if terminated[t] else gamma * next_value[t]) - value[t]
                total += (gamma * lmbda) ** (t - start) * error
                if done[t]:
                    break
            result.append(total)
    return torch.tensor(result, dtype=data["state_value"].dtype).reshape(*data.shape, 1)


@pytest.mark.parametrize(
    ("done", "terminated", "expected"), [(True, False, 10), (True, True, 1), (False, False, 10)]
)
def test_only_termination_stops_the_bootstrap(done, terminated, expected):
    after = {"reward": [[1.0]], "state_value": [[10.0]]}
    after |= {"done": [[done]], "terminated": [[terminated]]}
    data = TensorDict({"state_value": [[0.0]], "next": after}, [1], names=["time"])
    assert GAE(0.9, 0.95, None)(data)["advantage"].item() == pytest.approx(expected)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    steps=st.integers(1, 20),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
    lmbda=st.sampled_from([0.0, 0.7, 1.0]),
    fillers=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 1000),
)
def test_kernel_and_torch_agree_with_the_definition(
    batch, steps, gamma, lmbda, fillers, dtype, seed
):
    data = rollout(*batch, steps, seed=seed, fillers=fillers, dtype=dtype)
    expected = advantages_by_definition(data, gamma, lmbda)
    valid = data.get("valid", None)
    value, next_value, reward, done, terminated = columns(data)
    next_value[terminated] = NAN
    if fillers:
        value[~valid] = next_value[~valid] = reward[~valid] = NAN
    rest = (next_value, reward, done, terminated)

    kernel = generalized_advantage_estimate(gamma, lmbda, value, *rest, valid=valid)
    tracked = value.clone().requires_grad_()
    plain = generalized_advantage_estimate(gamma, lmbda, tracked, *rest, valid=valid)

    assert plain[0].requires_grad
    assert_close(kernel, plain)
    assert_close(kernel, (expected, (expected + value).nan_to_num(0)))


@pytest.mark.parametrize("track", [False, True])
def test_a_long_episode_sums_to_the_geometric_series(track):
    zero, never = torch.zeros(300, 1, dtype=torch.float64), torch.zeros(300, 1, dtype=torch.bool)
    reward = (zero + 1).requires_grad_(track)
    advantage, _ = generalized_advantage_estimate(0.99, 1.0, zero, zero, reward, never, never)
    left = torch.arange(300, 0, -1, dtype=torch.float64)
    assert_close(advantage[:, 0], (1 - 0.99**left) / 0.01)


@pytest.mark.parametrize("average_gae", [False, True])
def test_values_match_torchrl(average_gae):
    peer = pytest.importorskip("torchrl.objectives.value")
    data = rollout(4, 30).exclude("state_value", ("next", "state_value"))
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": critic(), "average_gae": average_gae}
    ours, theirs = GAE(**options)(data.clone()), peer.GAE(**options)(data.clone())
    for key in ("advantage", "value_target", "state_value", ("next", "state_value")):
        assert_close(ours[key], theirs[key])
        assert not ours[key].requires_grad


def test_gradients_of_the_function_match_torchrl():
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    tensors = columns(rollout(3, 11))
    inputs = [tensor.requires_grad_() for tensor in tensors[:3]]
    weights = torch.randn(2, 3, 11, 1)

    def gradients(estimate):
        total = (torch.stack(estimate(0.9, 0.8, *tensors)) * weights).sum()
        return torch.autograd.grad(total, inputs)

    assert_close(
        gradients(generalized_advantage_estimate), gradients(peer.generalized_advantage_estimate)
    )


@pytest.mark.parametrize("with_critic", [False, True])
def test_filler_rows_change_nothing_even_when_they_hold_nan(with_critic):
    real = rollout(9)
    real["next", "done"] = (torch.arange(9) % 3 == 2)[:, None]
    real["next", "terminated"] = (torch.arange(9) == 5)[:, None]
    valid = torch.arange(12) % 4 != 3
    padded = real.apply(lambda x: x.new_full((12, *x.shape[1:]), 0), batch_size=[12])
    padded.apply_(lambda x: x.fill_(NAN) if x.is_floating_point() else x)
    padded[valid] = real
    padded = padded.refine_names("time").set("valid", valid[:, None])

    gae = GAE(0.9, 0.8, critic() if with_critic else None, average_gae=True)
    gae(real), gae(padded)

    for key in ("advantage", "value_target"):
        assert_close(padded[key][valid], real[key])
        assert padded[key][~valid].eq(0).all()


def test_time_may_be_any_batch_dimension():
    data = rollout(3, 7)
    expected = advantages_by_definition(data, 0.9, 0.8)
    assert_close(GAE(0.9, 0.8, None)(data.permute(1, 0))["advantage"], expected.transpose(0, 1))


def test_a_lazy_stack_gives_the_advantages_of_a_dense_one():
    data, gae = rollout(2, 6, fillers=True), GAE(0.9, 0.8, critic())
    assert_close(gae(lazy_stack(list(data.clone())))["advantage"], gae(data)["advantage"])


def test_runs_on_a_device_that_numpy_cannot_read():
    data = rollout(2, 5, fillers=True).to("meta")
    advantage = GAE(0.9, 0.8, critic().to("meta"), average_gae=True)(data)["advantage"]
    assert (advantage.device.type, advantage.shape) == ("meta", (2, 5, 1))


@pytest.mark.gpu
def test_a_gpu_gives_the_values_of_the_definition():
    data = rollout(4, 50, fillers=True)
    advantage = GAE(0.9, 0.8, None)(data.to(GPU))["advantage"]
    assert_close(advantage.cpu(), advantages_by_definition(data, 0.9, 0.8))


def test_values_without_a_last_dimension_do_not_broadcast():
    data = rollout(6)
    expected = advantages_by_definition(data, 0.9, 0.8)
    data["state_value"] = data["state_value"].squeeze(-1)
    assert_close(GAE(0.9, 0.8, None)(data)["advantage"], expected)
    with pytest.raises(ValueError, match=r"shape of state_value, \(6,\), but has \(6, 1\)"):
        generalized_advantage_estimate(0.9, 0.8, *columns(data))


def test_set_keys_redirects_inputs_and_outputs():
    data = rollout(2, 6, fillers=True)
    expected = advantages_by_definition(data, 0.9, 0.8)
    data.rename_key_(("next", "reward"), ("next", "task", "cost")).rename_key_("valid", "real")
    gae = GAE(0.9, 0.8, None)
    gae.set_keys(reward=("task", "cost"), advantage=("task", "advantage"), valid="real")
    assert_close(gae(data)["task", "advantage"], expected)
    with pytest.raises(KeyError, match="'real'"):
        gae(data.exclude("real"))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda d: d.reshape(-1), ValueError, '"time"'),
        (lambda d: d.flatten(), ValueError, '"time"'),
        (lambda d: d[torch.tensor([1, 0]), torch.tensor([4, 2])], ValueError, '"time"'),
        (lambda d: d.exclude(("next", "terminated")), KeyError, "'terminated'"),
        (lambda d: d.exclude(("next", "observation")), KeyError, "'observation'.*under 'next'"),
        (lambda d: d.set(("next", "done"), torch.zeros(2, 5, 1)), TypeError, "must be bool"),
        (lambda d: d.set(("next", "reward"), torch.zeros(2, 5, 2)), ValueError, "one number per"),
    ],
)
def test_bad_data_is_refused_and_left_as_it_was(spoil, error, message):
    data = spoil(rollout(2, 5))
    before = data.clone()
    with pytest.raises(error, match=message):
        GAE(0.9, 0.8, critic())(data)
    assert (data == before).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GAE(1.1, 0.9, None), ValueError, "gamma must be from 0 to 1"),
        (lambda: GAE(0.9, NAN, None), ValueError, "lmbda"),
        (lambda: GAE("0.9", 0.9, None), TypeError, "gamma must be a number"),
        (lambda: GAE(0.9, 0.9, nn.Linear(3, 1)), TypeError, "TensorDictModule"),
        (lambda: GAE(0.9, 0.9, None)({}), TypeError, "takes a TensorDict"),
        (lambda: GAE(0.9, 0.9, None).set_keys(vale="v"), TypeError, "'value'.*'vale'"),
        (lambda: GAE(0.9, 0.9, None)(rollout(3).exclude("state_value")), KeyError, "value_network"),
    ],
)
def test_bad_arguments_say_what_was_expected(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_standardizing_keeps_a_lone_sample_and_zeroes_equal_ones():
    assert standardize_advantage(torch.tensor([3.0])).tolist() == [3]
    assert standardize_advantage(torch.tensor([3.0, 3.0])).tolist() == [0, 0]
    values = torch.tensor([3.0, NAN])
    assert standardize_advantage(values, valid=torch.tensor([True, False])).tolist() == [3, 0]
    assert standardize_advantage(values, valid=torch.tensor([False, False])).tolist() == [0, 0]
