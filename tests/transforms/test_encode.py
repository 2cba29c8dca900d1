"""The way from the env's actions back to the policy's."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline.transforms as T
from pipeline.engine.executor import Executor
from pipeline.engine.plan import resolve
from pipeline.engine.way_back import encoded, has_encode
from pipeline.envs import GymEnv, GymWrapper
from pipeline.specs import Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from pipeline.testing import BrokenLawError, check_transform
from tests.toys import Sampling
from tests.transforms.chains import TABLE

A = {"in_keys": [], "in_keys_inv": ["action"]}


def env_with(shape=(2,)):
    box = gym.spaces.Box(-1, 3, shape, np.float32)
    return GymWrapper(Sampling(gym.spaces.Box(-1, 1, (2,)), box))


def encode(transform, action, state=None):
    action = torch.tensor(action)
    (stage,) = Executor(resolve(transform, env_with(action.shape[1:]).specs).bind()).stages
    (result,) = encoded(stage, {"action": action}, state).values()
    return result


@pytest.mark.parametrize(
    ("transform", "action", "expected"),
    [
        (T.ActionClip(), [[0.5, 3.0]], [[0.5, 3.0]]),
        (T.ActionScaling(), [[-1.0, 2.0]], [[-1.0, 0.5]]),
        (T.ActionDiscretizer(4), [[-1.0, 0.9], [3.0, 7.0]], [[0, 1], [3, 3]]),
        (T.ActionDiscretizer(4, sampling="low"), [[-0.6, 0.9]], [[0, 2]]),
        (T.ActionDiscretizer(4, categorical=False), [[1.2]], [[False, False, True, False]]),
        (T.ObservationNorm(1, -2, **A), [[0.5, 3.0]], [[0.0, -5.0]]),
        (T.ClipTransform(**A, low=0, high=1), [[-0.5, 0.5]], [[0.0, 0.5]]),
        (T.DTypeCastTransform(torch.float32, torch.int64, **A), [[0.6, 2.4]], [[1, 2]]),
        (T.UnsqueezeTransform(-1, **A), [[0.5, 3.0]], [[[0.5], [3.0]]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_built_in_gives_the_nearest_action_of_the_policy(transform, action, expected):
    assert encode(transform, action).tolist() == expected


def test_a_filter_gives_the_action_that_makes_up_for_it_as_far_as_the_bounds_allow():
    state = {"action": torch.tensor([[1.0, 1.0]])}
    assert encode(T.ActionSmoothing(0.5), [[1.5, 2.5]], state).tolist() == [[2.0, 3.0]]


@pytest.mark.parametrize(
    "transform",
    [
        T.ActionDiscretizer([2, 5], sampling="random"),
        T.ActionDiscretizer(3, sampling="high"),
        T.ActionScaling(loc=1, scale=0.1),
        T.ActionSmoothing(0.1),
        T.AddNoise(3.0, **A, bias_std=0.5),
        T.ClipTransform(**A, low=0, high=1),
        T.Delay(0, **A),
        T.DTypeCastTransform(torch.float32, torch.float16, **A),
        T.ObservationNorm(1, -2, **A, standard_normal=True),
        T.PermuteTransform((-1, -2), **A),
        T.SignTransform(**A),
        T.Compose(T.UnsqueezeTransform(-1, **A), T.SqueezeTransform(-1, **A)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_built_ins_keep_the_laws_on_actions(transform):
    check_transform(transform, env_with((3, 2)), steps=4)


def test_every_built_in_with_an_inverse_has_its_own_way_back():
    classes = [each for each in TABLE if isinstance(each, type)]
    # What a user's function does can only be searched.
    assert [cls for cls in classes if not has_encode(object.__new__(cls))] == [T.UnaryTransform]


class Mapping(T.Transform):
    def __init__(self, spec, function):
        super().__init__(**A)
        self.spec, self.function = spec, function

    def transform_specs(self, specs):
        return specs if specs.recorded else specs.with_action("action", self.spec)

    def inverse(self, frame):
        return frame | {"action": self.function(frame["action"])}


MIXING = torch.tensor([[1.0, 2.0], [0.0, -1.0]])
MOVES = torch.tensor([[0.0, 0.0], [2.0, 0.0], [0.0, 2.0]])


@pytest.mark.parametrize(
    ("spec", "function", "expected"),
    [
        (Unbounded(2), torch.neg, [-0.5, -2]),
        (Unbounded(2), lambda x: x / 100 + 1, [-50, 100]),
        (Unbounded(2), lambda x: x / 10_000, [5000, 20_000]),
        (Unbounded(2), lambda x: x @ MIXING, [0.5, -1]),
        (Unbounded(2), lambda x: 4 * x.tanh(), [np.arctanh(0.125), np.arctanh(0.5)]),
        (Unbounded(2), lambda x: x**3, [0.5 ** (1 / 3), 2 ** (1 / 3)]),
        (Bounded(-1, 1, (2,)), lambda x: 1.5 * x, [1 / 3, 1]),
        (Categorical(3), lambda x: MOVES[x], 2),
        (OneHot(3), lambda x: x.float() @ MOVES, [0, 0, 1]),
        (MultiCategorical([4, 9]), lambda x: x * 0.3, [2, 7]),
    ],
)
def test_without_encode_the_way_back_is_found_through_inverse(spec, function, expected):
    found = encode(Mapping(spec, function), [[0.5, 2.0]] * 50)
    assert found.dtype == spec.dtype
    np.testing.assert_allclose(found[7].double(), expected, rtol=1e-4)


def test_an_action_out_of_reach_comes_back_as_a_modest_one_that_saturates():
    found = encode(Mapping(Unbounded(2), torch.tanh), [[1.0, 3.0], [-1.5, 0.5]] * 25)
    assert found.abs().max() < 10
    np.testing.assert_allclose(found[:2].tanh(), [[1, 1], [-1, 0.5]], atol=0.05)


def test_the_search_is_given_the_state_and_the_kind_of_value_that_inverse_takes():
    class Relative(T.Transform):
        arrays = True

        def update(self, frame, state):
            return {"last": frame["action"]}

        def inverse(self, frame, state):
            return frame | {"action": frame["action"].copy() + state["last"]}

    state = {"last": torch.tensor([[1.0, 0.5]])}
    np.testing.assert_allclose(encode(Relative(**A), [[0.5, 2.0]], state), [[-0.5, 1.5]], 1e-5)


def test_an_inherited_encode_is_not_used_for_another_inverse():
    class Backwards(T.ActionScaling):
        def inverse_for(self, spec):
            return lambda x: 1 - 2 * x

    np.testing.assert_allclose(encode(Backwards(), [[0.5, 2.0]]), [[0.25, -0.5]], 1e-5)


def steps_of_a_half(x):
    return (x.clamp(-1, 0) * 4).round() / 2 + 1


def test_where_the_search_fails_the_error_names_the_hook_and_no_law_is_broken():
    stairs = Mapping(Unbounded(2), steps_of_a_half)
    with pytest.raises(ValueError, match=r"Mapping has no encode.*Define encode\(frame, state\)"):
        encode(stairs, [[0.5, 2.0]] * 50)
    check_transform(stairs, env_with(), steps=4)


@pytest.mark.parametrize("factor", [2, 3])
def test_law_10_holds_a_users_encode_to_its_inverse(factor):
    class Halving(Mapping):
        def encode(self, frame):
            return frame | {"action": frame["action"] * factor}

    transform, broken = Halving(Bounded(-4, 4, (1,)), lambda x: x / 2), {}
    try:
        check_transform(transform, GymEnv("Pendulum-v1"), steps=4)
    except BrokenLawError as error:
        broken = error.broken
        assert "Law 10 (actions come back)" in str(error)
    assert broken == ({} if factor == 2 else {10: "action"})
