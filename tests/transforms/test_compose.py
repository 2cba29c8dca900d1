import copy
import pickle
import random
from collections.abc import MutableSequence

import pytest
import torch

from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import (
    CatFrames,
    Compose,
    ExcludeTransform,
    FiniteTensorDictCheck,
    ObservationNorm,
    Rename,
    StepCounter,
    TensorTransform,
    Transform,
    VecNorm,
)
from tests.toys import Counting

KEY = "observation"


def members(count):
    return [Transform() for _ in range(count)]


def cartpole(*transforms):
    return TransformedEnv(GymEnv("CartPole-v1"), Compose(*transforms))


def stack(n=4):
    return CatFrames(N=n, dim=-1)


def is_free(transform):
    try:
        Compose(transform).clear()
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("seed", range(5))
def test_random_edits_do_what_they_do_to_a_list(seed):
    rng, ever = random.Random(seed), members(4)
    chain, model = Compose(*ever), list(ever)
    assert isinstance(chain, MutableSequence)
    for _ in range(60):
        new = members(2)
        ever += new
        i = rng.randrange(-len(model), len(model)) if model else 0
        part = slice(rng.randint(-5, 5), rng.randint(-5, 5))
        edits = [
            ("append", new[0]),
            ("extend", new),
            ("__iadd__", new),
            ("insert", i, new[0]),
            ("__setitem__", part, new),
            ("__delitem__", part),
            ("__delitem__", slice(None, None, -3)),
            ("reverse",),
        ]
        if model:
            edits += [("pop",), ("pop", i), ("__delitem__", i), ("__setitem__", i, new[0])]
            edits += [("remove", model[i])]
        method, *arguments = rng.choice(edits)
        results = [getattr(target, method)(*arguments) for target in (chain, model)]
        assert method != "pop" or results[0] is results[1]
        assert chain.transforms == tuple(model) and list(chain.children()) == model
        assert list(chain[part]) == model[part] and list(reversed(chain)) == model[::-1]
    assert [is_free(transform) for transform in ever] == [t not in model for t in ever]


def test_a_list_of_ints_gets_sets_and_deletes():
    a, b, c, d, e = members(5)
    chain = Compose(a, b, c)
    assert list(chain[[2, 0]]) == [c, a]
    chain[[-1, 0]] = [d, e]
    assert chain.transforms == (e, b, d)
    del chain[[0, 2]]
    assert chain.transforms == (b,)


def test_popping_an_empty_chain_names_the_index():
    with pytest.raises(IndexError, match="index -1 is out of range"):
        Compose().pop()


def test_a_callable_is_a_member_that_can_be_found_again():
    def double(data):
        return data.set(KEY, 2 * data[KEY])

    env = TransformedEnv(Counting(), Compose(StepCounter(), double))
    assert env.reset()[KEY].item() == 2
    assert (double in env.transform, env.transform.index(double)) == (True, 1)
    env.transform.remove(double)
    assert env.observe()[KEY].item() == 1


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda c, new: c.pop(2), IndexError, "index 2 is out of range"),
        (lambda c, new: c.insert(3, new), IndexError, "index 3 is out of range"),
        (lambda c, new: c["a"], TypeError, "int, a slice or a list"),
        (lambda c, new: c.extend([new, 5]), TypeError, "but got 5"),
        (lambda c, new: c.extend(new), TypeError, "list of transforms"),
        (lambda c, new: c.append(VecNorm), TypeError, "not the class"),
        (lambda c, new: c.extend([new, c]), ValueError, "contain itself"),
        (lambda c, new: c[1].append(c), ValueError, "contain itself"),
        (lambda c, new: c.append(c[:1]), ValueError, "clone()"),
        (lambda c, new: c.remove(new), ValueError, "not in the chain"),
        (lambda c, new: c.__setitem__([0, 1], [new]), ValueError, "one transform for each"),
        (lambda c, new: c.__delitem__([0, 7]), IndexError, "index 7"),
        (lambda c, new: c.transforms.append(new), AttributeError, "tuple"),
        (lambda c, new: setattr(c, "transforms", ()), AttributeError, "transforms|set attribute"),
        (lambda c, new: c.add_module("2", new), TypeError, "as a list"),
        (lambda c, new: setattr(c, "0", new), TypeError, "as a list"),
        (lambda c, new: delattr(c, "0"), TypeError, "as a list"),
        (lambda c, new: c[:].append(new), TypeError, "read-only"),
        (lambda c, new: c[:].pop(), TypeError, "read-only"),
    ],
)
def test_a_refused_edit_changes_nothing(edit, error, message):
    before, new = (Transform(), Compose()), Transform()
    chain = Compose(*before)
    with pytest.raises(error, match=message):
        edit(chain, new)
    assert chain.transforms == before and is_free(new) and not is_free(before[0])


@pytest.mark.parametrize(
    ("start", "edit", "lengths"),
    [
        (1, lambda chain: chain.pop(), (16, 4)),
        (1, lambda chain: chain.__delitem__(0), (16, 4)),
        (1, lambda chain: chain.clear(), (16, 4)),
        (1, lambda chain: chain.__setitem__(0, stack(1)), (16, 4)),
        (1, lambda chain: setattr(chain[0], "N", 2), (16, 8)),
        (0, lambda chain: chain.insert(0, stack()), (4, 16)),
        (0, lambda chain: chain.append(stack()), (4, 16)),
        (0, lambda chain: chain.extend([stack()]), (4, 16)),
    ],
)
def test_an_edit_at_any_depth_reaches_the_outermost_specs_and_data(start, edit, lengths):
    deep = Compose(*[stack()] * start)
    inner = cartpole(Compose(deep))
    env = TransformedEnv(inner, StepCounter())
    assert env.observation_spec[KEY].shape == env.reset()[KEY].shape == lengths[:1]
    edit(deep)
    assert env.observation_spec[KEY].shape == env.rand_step()["next", KEY].shape == lengths[1:]
    assert env.base_env is inner and len(env.transform) == 1


def test_several_edits_in_a_row_resolve_once():
    calls = []

    class Counted(Transform):
        def transform_specs(self, specs):
            calls.append(specs)
            return specs

    env = cartpole(Counted())
    env.transform.append(VecNorm("later"))
    env.transform.insert(1, Rename(KEY, "later"))
    assert not calls
    env.rollout(3)
    assert env.observation_spec.keys() == ["later"] and len(calls) == 1


def test_two_members_can_be_swapped():
    env = TransformedEnv(Counting(), Compose(ObservationNorm(1, 1), ObservationNorm(0, 10)))
    chain = env.transform
    assert env.reset()[KEY].item() == 20
    chain[0], chain[1] = chain[1], chain[0]
    assert env.observe()[KEY].item() == 11
    assert not any(map(is_free, chain))


@pytest.mark.parametrize("nested", [False, True])
def test_a_transform_that_is_there_twice_fails_to_resolve_until_mended(nested):
    env = cartpole(twice := stack(), inner := Compose())
    target = inner if nested else env.transform
    target.append(twice)
    with pytest.raises(ValueError, match="CatFrames at position .* is there twice"):
        env.reset()
    target.pop()
    assert env.reset()[KEY].shape == (16,)


def test_a_nested_chain_cannot_be_left_in_two_envs():
    inner = Compose(Compose(stack()))
    env = cartpole(inner)
    env.transform.append(inner[0])
    other = cartpole(env.transform.pop(0))
    with pytest.raises(ValueError, match="there twice"):
        other.reset()


def test_a_failure_to_resolve_names_the_position_the_transform_and_the_keys():
    env = cartpole(norm := VecNorm(), Compose(StepCounter(), CatFrames(2, -1, "absent")))
    with pytest.raises(KeyError, match=r"CatFrames at position 1\.1.*'absent'.*'step_count'"):
        env.reset()
    assert norm.input_specs is None and norm.in_keys == []


def test_a_transform_of_another_chain_is_refused_with_a_pointer_to_clone():
    owner = Compose(transform := VecNorm())
    with pytest.raises(ValueError, match=r"clone\(\)"):
        Compose(transform)
    with pytest.raises(ValueError, match=r"clone\(\)"):
        TransformedEnv(Counting(), transform)
    assert owner.pop() is transform and is_free(transform)


def test_a_popped_normaliser_works_in_another_env_with_its_statistics():
    first = TransformedEnv(Counting(), VecNorm())
    first.rollout(2)
    second = TransformedEnv(Counting(offset=5), first.transform.pop())
    # 1, 2, 3 and now 6 have mean 3 and variance 3.5.
    assert second.reset()[KEY].item() == pytest.approx(3 / 3.5**0.5)


@pytest.mark.parametrize(
    "duplicate",
    [
        Compose.clone,
        Compose.shared_copy,
        Compose.frozen_copy,
        copy.copy,
        copy.deepcopy,
        lambda chain: pickle.loads(pickle.dumps(chain)),
        lambda chain: chain[:].clone(),
    ],
)
def test_a_copy_has_no_owner_and_owns_its_own_members(duplicate):
    env = cartpole(stack())
    twin = duplicate(env.transform)
    assert type(twin) is Compose and twin[0].parent is None and not is_free(twin[0])
    other = TransformedEnv(GymEnv("CartPole-v1"), twin)
    assert other.observation_spec[KEY].shape == (16,)
    twin[0].N = 2
    assert (env.observation_spec[KEY].shape, other.observation_spec[KEY].shape) == ((16,), (8,))


def test_a_slice_owns_nothing():
    chain = Compose(*members(2))
    view = chain[:1]
    assert is_free(chain.pop(0)) and len(view) == 1


def test_a_chain_with_absent_keys_can_be_inspected_and_mended():
    env = cartpole(
        CatFrames(in_keys=["a", "b"], N=2, dim=-1),
        t2 := FiniteTensorDictCheck(),
        ExcludeTransform(),
    )
    parent = t2.parent
    assert isinstance(parent.transform[0], CatFrames)
    env.transform.pop(0)
    assert env.transform[0] is t2
    assert t2.parent is not parent and len(t2.parent.transform) == 0
    assert env.reset()[KEY].shape == (4,)


def test_a_parent_gives_the_specs_before_its_transform_and_is_cached():
    env = cartpole(stack(2), Compose(stack(3), last := stack(5)), stack(7))
    assert isinstance(last.parent, TransformedEnv) and last.parent is last.parent
    assert last.parent.base_env is env.base_env
    assert last.parent.observation_spec[KEY].shape == (24,)
    assert env.transform[1:].parent.observation_spec[KEY].shape == (8,)


def test_there_is_no_parent_outside_an_env():
    env, chain = cartpole(stack()), Compose(stack())
    assert chain[0].parent is None and env.transform.pop().parent is None


@pytest.mark.parametrize(
    "use",
    [
        lambda parent: parent.reset(),
        lambda parent: parent.rollout(1),
        lambda parent: parent.close(),
        lambda parent: parent.append_transform(stack()),
        lambda parent: setattr(parent, "transform", None),
    ],
)
def test_a_parent_is_read_only(use):
    env = cartpole(stack(), last := stack())
    with pytest.raises((RuntimeError, TypeError), match="read-only"):
        use(last.parent)
    assert env.reset()[KEY].shape == (64,)


def test_the_history_of_a_chain_is_the_sum_of_its_members():
    assert Compose(stack(4), Compose(stack(2), VecNorm())).history == 4
    assert Compose(stack(4), StepCounter()).history is None


def test_resolving_leaves_the_random_stream_alone():
    class Noisy(TensorTransform):
        def transform_tensor(self, x):
            return x + torch.randn_like(x)

    env = cartpole(Noisy(), lambda data: data.set("noise", torch.rand(data.batch_size)))
    stream = torch.get_rng_state()
    assert env.observation_spec.keys() == [KEY, "noise"]
    assert torch.equal(torch.get_rng_state(), stream)
