import copy
import math
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    Unbounded,
)
from tests.devices import GPU

SPECS = [
    Unbounded((2, 3)),
    Unbounded((), dtype=torch.bfloat16),
    Unbounded(2, dtype=torch.int8),
    Unbounded(2, dtype=torch.bool),
    Bounded([-1, 0.1], [1, 0.3]),
    Bounded(0.1, 0.3, 2, dtype=torch.bfloat16),
    Bounded([-math.inf, 5, -math.inf], [-5, math.inf, math.inf]),
    Bounded(-1.7e308, 1.7e308, 2, dtype=torch.float64),
    Bounded(0, 255, 2, dtype=torch.uint8),
    Bounded(3, 9, 2, dtype=torch.uint16),
    Bounded(2**60, 2**60 + 5, 2, dtype=torch.int64),
    Bounded(-math.inf, math.inf, 2, dtype=torch.int64),
    Categorical(3),
    Categorical(2, (1,), dtype=torch.bool),
    MultiCategorical([2, 5], (3, 2)),
    Binary(4),
    OneHot(3, (2, 3)),
    Composite(a=Categorical(2, (4,)), b={"c": Unbounded((4, 1))}, shape=(4,)),
]


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: " ".join(repr(spec).split()))
class TestEverySpec:
    def test_random_values_are_members(self, spec):
        draws = spec.rand(100, generator=seeded())
        assert draws.shape == (100, *spec.shape) and spec.is_in(draws)

    def test_zeros_have_its_shape(self, spec):
        zeros = spec.zero((5,))
        assert zeros.shape == (5, *spec.shape) and (zeros == 0).all()

    def test_a_generator_repeats_draws_and_spares_the_global_stream(self, spec):
        stream = torch.get_rng_state()
        assert (spec.rand(generator=seeded()) == spec.rand(generator=seeded())).all()
        assert torch.equal(torch.get_rng_state(), stream)

    def test_copies_are_equal_and_other_specs_are_not(self, spec):
        for twin in copy.deepcopy(spec), pickle.loads(pickle.dumps(spec)):
            assert twin == spec and hash(twin) == hash(spec)
        assert SPECS.count(spec) == 1

    def test_it_cannot_be_changed(self, spec):
        with pytest.raises(AttributeError, match="immutable"):
            spec.shape = (7,)
        with pytest.raises(AttributeError, match="immutable"):
            del spec.shape

    def test_expanding_adds_leading_dimensions(self, spec):
        expanded = spec.expand((7, *spec.shape))
        assert expanded.shape == (7, *spec.shape) and spec.is_in(expanded.rand(generator=seeded()))


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (Bounded(-1, 1, (), dtype=torch.int64), [-1, 0, 1]),
        (Bounded(0.5, 2.5, (), dtype=torch.int64), [1, 2]),
        (Categorical(3), [0, 1, 2]),
        (MultiCategorical([1, 4]), [0, 1, 2, 3]),
    ],
)
def test_random_integers_reach_both_ends(spec, values):
    assert spec.rand(200, generator=seeded()).unique().tolist() == values


@pytest.mark.parametrize(
    ("spec", "inside", "outside"),
    [
        (Unbounded(1), [math.inf], [math.nan]),
        (Unbounded(2), [[1.0, 2.0]], [1.0]),
        (Unbounded(1), [1.0], [1]),
        (Bounded([0, 2], [1, 3]), [1.0, 2.0], [2.0, 2.0]),
        (Bounded(0, 1, 1), [0.0], [math.nan]),
        (Categorical(3), 2, 3),
        (Categorical(3), 0, -1),
        (Categorical(3, dtype=torch.float32), 1.0, 0.5),
        (MultiCategorical([2, 5]), [1, 4], [2, 4]),
        (Binary(2, dtype=torch.int64), [1, 1], [2, 0]),
        (OneHot(2), [False, True], [True, True]),
        (OneHot(2), [True, False], [False, False]),
    ],
)
def test_membership_takes_shape_dtype_and_values_into_account(spec, inside, outside):
    assert spec.is_in(torch.tensor(inside)) and not spec.is_in(torch.tensor(outside))


def test_bounds_cannot_be_changed_through_a_tensor():
    high = torch.ones(2)
    spec = Bounded(0, high)
    high += 1
    spec.high.add_(1)
    assert spec.high.tolist() == [1, 1]


def test_specs_with_other_bounds_or_counts_differ():
    assert Bounded(0, 1, 2) == Bounded([0, 0], [1, 1]) != Bounded(0, [1, 2])
    assert Categorical(2) != Categorical(3)


def test_a_numpy_shape_is_shown_as_plain_ints():
    assert repr(Unbounded(np.array([2, 3]))) == "Unbounded(shape=(2, 3), dtype=float32)"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Bounded(1, 0), ValueError, "must not exceed"),
        (lambda: Bounded(math.nan, 0), ValueError, "must not exceed"),
        (lambda: Bounded(math.nan, 0, dtype=torch.int64), ValueError, "NaN"),
        (lambda: Bounded([0, 0], 1, (3,)), ValueError, "do not broadcast"),
        (lambda: Unbounded((-1,)), ValueError, "negative"),
        (lambda: Unbounded(1, dtype=np.float32), TypeError, "torch.dtype"),
        (lambda: Unbounded(2).expand(3), ValueError, "does not end in"),
        (lambda: Categorical(0), ValueError, "at least 1"),
        (lambda: Categorical(257, dtype=torch.uint8), ValueError, "more choices"),
        (lambda: Categorical(1000, dtype=torch.bfloat16), ValueError, "more choices"),
        (lambda: MultiCategorical([2, 0]), ValueError, "at least 1"),
        (lambda: OneHot(3, (2,)), ValueError, "must end in n=3"),
        (lambda: Binary(), TypeError, "n or shape"),
        (lambda: Composite(a=Unbounded(2), shape=(3,)), ValueError, "does not begin with"),
        (lambda: Composite(a=torch.ones(1)), TypeError, "must be a spec"),
        (lambda: Composite({"a": Unbounded(), ("a", "b"): Unbounded()}), ValueError, "twice"),
    ],
)
def test_an_impossible_spec_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


class TestComposite:
    spec = Composite({"a": Categorical(2), ("b", "c"): Unbounded(1)})

    def test_keys_are_listed_at_any_depth(self):
        assert self.spec.keys() == ["a", "b"]
        assert self.spec.keys(True) == ["a", "b", ("b", "c")]
        assert self.spec.keys(True, True) == ["a", ("b", "c")]

    def test_every_spelling_of_a_key_finds_the_entry(self):
        assert self.spec["b", "c"] is self.spec["b"]["c"] is self.spec[("b",), "c"]
        assert ("a",) in self.spec and ("a", "x") not in self.spec

    def test_a_missing_key_is_told_the_keys(self):
        with pytest.raises(KeyError, match=r"'x'.*\['a', \('b', 'c'\)\]"):
            self.spec["x"]

    def test_entries_cannot_be_assigned(self):
        with pytest.raises(TypeError, match="immutable"):
            self.spec["a"] = Unbounded()

    def test_data_may_have_more_keys_but_not_fewer(self):
        data = TensorDict({"a": 1, ("b", "c"): [0.5], "other": 7})
        assert self.spec.is_in(data) and not self.spec.is_in(data.exclude("b"))


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS[:-1], ids=repr)
def test_a_spec_on_a_gpu_draws_the_same_values_there(spec):
    moved = spec.to(torch.device(GPU).type)
    draws = moved.rand(generator=seeded())
    assert draws.device == torch.device(GPU) and moved.is_in(draws) and moved == spec.to(GPU)
    assert draws.tolist() == spec.rand(generator=seeded()).tolist()
