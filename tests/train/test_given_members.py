"""Members of one name, which no file can hold, load in the order that the run had."""

import functools
import json

import pytest
import torch
from tensordict import TensorDict

import pipeline.transforms as T
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.train import Trainer
from pipeline.train.runs.saved_chains import chain_to_config, chains_from_configs, take_over_chains
from tests.train.worlds import small

KEYS = ["observation"]


def unary(*functions):
    return T.Compose(*(T.UnaryTransform(KEYS, fn=each) for each in functions))


def line(slope, offset):
    return lambda x: x * slope + offset


def affine(x, slope, offset):
    return x * slope + offset


def saved(chain):
    return json.loads(json.dumps(chain_to_config(chain)))


def of_one(chain):
    return chain(TensorDict(observation=torch.ones(1, 1), batch_size=[1]))["observation"].item()


# Each makes a chain of two members, and has what they make of 1 after they have changed places.
PAIRS = {
    "operators": (lambda: unary(lambda x: x + 2, lambda x: x * 2), 4),
    "operands": (lambda: unary(lambda x: x - 3, lambda x: 3 - x), -1),
    "closures": (lambda: unary(line(1, 2), line(2, 0)), 4),
    "tensors": (lambda: unary(line(1, torch.ones(1)), line(1 + torch.ones(1), 0)), 3),
    "defaults": (lambda: unary(*(lambda x, n=n: x * n + 1 for n in (2, 3))), 9),
    "partials": (lambda: unary(*(functools.partial(affine, slope=n, offset=1) for n in (2, 3))), 9),
    "modules": (
        lambda: T.Compose(
            T.ModuleTransform(torch.nn.Threshold(5, -4), KEYS),
            T.ModuleTransform(torch.nn.ReLU(), KEYS),
        ),
        -4,
    ),
}


@pytest.mark.parametrize(("make", "expected"), PAIRS.values(), ids=PAIRS)
def test_members_that_changed_places_load_in_their_new_order(make, expected):
    chain = make()
    chain.append(chain.pop(0))
    for given in make(), chain:
        assert of_one(chains_from_configs([saved(chain)], given)[0]) == expected


def test_a_run_resumes_with_its_lambdas_where_it_left_them(tmp_path):
    def make():
        return unary(lambda x: x + 2, lambda x: x * 2)

    with Trainer(small(out=tmp_path), transform=make()) as trainer:
        trainer.env.transform.append(trainer.env.transform.pop(0))
        trainer.save()
    with Trainer.resume(tmp_path, transform=make()) as trainer:
        assert [each.fn(3) for each in trainer.env.transform] == [6, 5]


def test_one_rewritten_lambda_takes_the_place_that_is_left_and_two_are_refused():
    config = saved(unary(lambda x: x * 2, lambda x: x + 2))
    assert of_one(chains_from_configs([config], unary(lambda y: y + 2, lambda x: x + x))[0]) == 4
    with pytest.raises(ValueError, match="order is unknown. Give transform="):
        chains_from_configs([config], unary(lambda x: x + 1 + 1, lambda x: x + x))


def test_values_that_changed_in_the_run_do_not_hide_which_lambda_is_which():
    def make(now):
        return unary(lambda x: x + now["size"], lambda x: x * now["size"])

    chain = make({"size": 7})
    chain.append(chain.pop(0))
    assert of_one(chains_from_configs([saved(chain)], make({"size": 2}))[0]) == 4


def test_a_chain_that_was_saved_without_marks_takes_the_given_order():
    config = saved(unary(lambda x: x * 2, lambda x: x + 2))
    del config["marks"]
    assert of_one(chains_from_configs([config], unary(lambda x: x + 2, lambda x: x * 2))[0]) == 6


def test_an_env_whose_own_lambdas_stand_in_another_order_is_not_the_runs():
    env = TransformedEnv(GymEnv("CartPole-v1"), unary(line(1, 2), line(2, 0)))
    for functions, is_same in ((line(1, 2), line(2, 0)), True), ((line(2, 0), line(1, 2)), False):
        config = saved(T.Compose(unary(*functions).freeze()))
        assert take_over_chains(env, config, env.state_dict()) == is_same
