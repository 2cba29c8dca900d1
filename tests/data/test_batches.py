import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, TensorDictBase, lazy_stack

from pipeline.data.batches import cat, split, stack

OWN = {stack: torch.stack, cat: torch.cat, split: lambda batch, *args: batch.split(*args)}
cases = settings(derandomize=True, deadline=None, max_examples=150, database=None)
shapes = st.lists(st.integers(0, 4), max_size=3)


def make(shape, offset=0, named=False, device=None, backwards=False):
    def leaf(*tail, dtype=torch.float32):
        size = torch.Size([*shape, *tail])
        return (torch.arange(size.numel()) + 100 * offset).reshape(size).to(dtype)

    agents = TensorDict(c=leaf(2, 3), batch_size=[*shape, 2])
    entries = [("a", leaf(3)), ("i", leaf(dtype=torch.int64)), ("x", {"agents": agents, "no": {}})]
    names = [None, "env", "time"][3 - len(shape) :] if named else None
    return TensorDict(dict(entries[::-1] if backwards else entries), shape, device, names)


def described(value):
    if isinstance(value, tuple):
        return [described(part) for part in value]
    if isinstance(value, TensorDictBase):
        state = (value.batch_size, value.names, value.device, value.is_locked, value.is_shared())
        return type(value), state, [(key, described(entry)) for key, entry in value.items()]
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.dtype, value.requires_grad, value.tolist()
    return type(value), value.tolist()


def outcome(function, *arguments):
    try:
        return described(function(*arguments))
    except Exception as error:
        return type(error), str(error)


def assert_as_own(function, *arguments):
    assert outcome(function, *arguments) == outcome(OWN[function], *arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [stack, cat])
@cases
@given(shapes, st.integers(-4, 4), st.data())
def test_joining_gives_the_result_or_error_of_tensordict(function, shape, dim, data):
    style = st.tuples(st.booleans(), st.sampled_from([None, "cpu"]), st.booleans())
    usual = data.draw(style)
    batches = []
    for offset in range(data.draw(st.integers(1, 3))):
        own = list(shape)
        if own and data.draw(st.integers(0, 3)) == 3:
            own[dim % len(own)] += 1
        batches.append(make(own, offset, *data.draw(st.just(usual) | style)))
    assert_as_own(function, batches, dim)


@cases
@given(
    shapes, st.integers(-1, 5) | st.just([1, 3]), st.integers(-3, 3), st.booleans(), st.booleans()
)
def test_splitting_gives_the_result_or_error_of_tensordict(shape, size, dim, named, placed):
    assert_as_own(split, make(shape, 0, named, "cpu" if placed else None), size, dim)


def renamed_below(batch):
    batch["x"].names = ["inner"]
    return batch


ODD = {
    "an extra key": lambda b: b.set("extra", torch.zeros(4)),
    "a missing key": lambda b: b.exclude("a"),
    "a missing nested key": lambda b: b.exclude(("x", "agents", "c")),
    "another shape": lambda b: b.set("a", torch.zeros(4, 5)),
    "another dtype": lambda b: b.set("i", torch.ones(4)),
    "a leaf for a branch": lambda b: b.set("x", torch.zeros(4)),
    "fewer batch dimensions": lambda b: TensorDict(b.to_dict(), []),
    "text": lambda b: b.set_non_tensor("a", "text"),
    "a parameter": lambda b: b.set("a", torch.nn.Parameter(torch.ones(4, 3))),
    "a lock": lambda b: b.lock_(),
    "a lock below": lambda b: (b["x"].lock_(), b)[1],
    "names below": renamed_below,
    "shared memory": lambda b: b.share_memory_(),
    "a lazy stack": lambda b: lazy_stack(list(b.unbind(0))),
    "a tensor": lambda b: b["a"],
}


@pytest.mark.parametrize("change", ODD.values(), ids=ODD)
def test_irregular_batches_give_the_result_or_error_of_tensordict(change):
    odd, plain = change(make([4])), make([4], 1)
    for batches in [odd, plain], [plain, odd], (odd, odd):
        assert_as_own(stack, batches)
        assert_as_own(cat, batches)
    assert_as_own(split, odd, 2)


@pytest.mark.parametrize("function", [stack, cat])
def test_nothing_to_join_gives_the_error_of_torch(function):
    assert_as_own(function, [])


@pytest.mark.parametrize("named", [False, True])
def test_regular_batches_are_not_handed_over(monkeypatch, named):
    batch = make([2, 4], named=named, device="cpu")
    monkeypatch.setattr(TensorDict, "__torch_function__", None)
    monkeypatch.setattr(TensorDict, "split", None)
    assert stack([batch] * 3, -1).batch_size == (2, 4, 3)
    assert cat([batch, batch[:, :1]], 1).batch_size == (2, 5)
    assert [part.batch_size for part in split(batch, 2, -1)] == [(2, 2), (2, 2)]


def test_parts_are_views_and_joined_batches_are_copies():
    batch = TensorDict(x=torch.zeros(2, 4).T, batch_size=[4])
    split(batch, 2)[1]["x"].add_(1)
    stack([batch])["x"].add_(5)
    cat([batch])["x"].add_(5)
    assert batch["x"].tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]


def test_gradients_pass_through_all_three():
    x = torch.ones(4, requires_grad=True)
    low, high = split(TensorDict(x=x, batch_size=[4]), 2)
    stack([cat([low, low]), cat([low, high])])["x"].sum().backward()
    assert x.grad.tolist() == [3, 3, 1, 1]
