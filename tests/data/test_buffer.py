"""The ring, its input checks and its priorities, on data that is written out by hand."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from pipeline.data import ReplayBuffer
from tests.toys import assert_same

FLAGS = ("done", "terminated", "truncated")


def items(start, stop):
    return TensorDict(x=torch.arange(start, stop), batch_size=[stop - start])


def filled(count, capacity=10, **settings):
    buffer = ReplayBuffer(capacity, seed=0, **settings)
    buffer.extend(items(0, count))
    return buffer


def episode(observations):
    """One env's unfinished episode through these observations."""
    flags = {name: torch.zeros(len(observations) - 1, 1, dtype=bool) for name in FLAGS}
    after = {"observation": observations[1:], "reward": flags["done"] + 1.0, **flags}
    source = {"observation": observations[:-1], "next": after}
    return TensorDict(source, [len(observations) - 1], names=["time"]).clone()


def test_the_ring_keeps_the_newest_items_and_replaces_the_oldest():
    buffer = filled(3, capacity=5)
    buffer.extend(items(3, 7))
    assert (len(buffer), buffer.capacity) == (5, 5)
    assert buffer[:]["x"].tolist() == [2, 3, 4, 5, 6]
    buffer.add(items(7, 8)[0])
    assert buffer[:]["x"].tolist() == [3, 4, 5, 6, 7]
    buffer.extend(items(10, 23))
    assert buffer[:]["x"].tolist() == [18, 19, 20, 21, 22]
    assert buffer.oldest_index == 8 + 13 - 5


@pytest.mark.parametrize("names", [[None, "time"], ["time", None]])
def test_a_rollout_is_stored_in_order_of_time(names):
    x = torch.tensor([[0, 2, 4], [1, 3, 5]])
    x = x if names[1] else x.T
    buffer = ReplayBuffer(4)
    buffer.extend(TensorDict({"x": x}, x.shape, names=names))
    assert buffer[:]["x"].tolist() == [2, 3, 4, 5]
    assert buffer[:].names == buffer.sample(2).names == [None]


@pytest.mark.parametrize(
    "index",
    [0, -1, slice(1, None, 2), slice(3, 3), [4, 0, -2], [], torch.tensor([[1, 2], [3, 0]])],
)
def test_indexing_works_as_on_a_tensor_of_the_items(index):
    buffer = filled(4, capacity=5)
    buffer.extend(items(4, 8))
    expected = torch.arange(3, 8)[index]
    assert_same(buffer[index], TensorDict({"x": expected}, expected.shape))


def test_masks_reversed_slices_and_iteration_follow_the_order_of_age():
    buffer = filled(3)
    assert buffer[np.array([True, False, True])]["x"].tolist() == [0, 2]
    assert buffer[::-1]["x"].tolist() == [2, 1, 0]
    assert [int(step["x"]) for step in buffer] == [0, 1, 2]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (3, IndexError, "Index 3 is out of range for a buffer that holds 3"),
        ([0, -4], IndexError, "Index -4"),
        ([True], IndexError, "mask"),
        (1.0, TypeError, "integers"),
        (True, TypeError, "integers"),
        ("x", TypeError, r"buffer\[:\]\[key\]"),
    ],
)
def test_a_bad_index_is_refused(index, error, message):
    with pytest.raises(error, match=message):
        filled(3)[index]


def test_an_empty_buffer_refuses_to_sample_and_works_once_it_is_written():
    cleared = filled(3)
    cleared.clear()
    for buffer in ReplayBuffer(5), cleared:
        buffer.extend(items(0, 0))
        assert len(buffer) == len(buffer[:]) == 0
        for read in buffer.sample, buffer.minibatches, lambda n, b=buffer: b.sample_slices(n, 1):
            with pytest.raises(ValueError, match="empty"):
                read(1)
        buffer.extend(items(7, 8))
        assert buffer.sample(2)["x"].tolist() == [7, 7]


def test_samples_are_uniform_and_follow_their_seed():
    draws = filled(4).sample(20_000)["x"]
    assert (draws.bincount() / 20_000).tolist() == pytest.approx([0.25] * 4, abs=0.015)
    again = filled(4)
    assert again.sample(20_000)["x"].equal(draws)
    again.set_seed(1)
    assert not again.sample(20_000)["x"].equal(draws)


def test_without_a_seed_the_samples_follow_torch():
    def draw(seed):
        torch.manual_seed(seed)
        buffer = ReplayBuffer(10)
        buffer.extend(items(0, 10))
        return buffer.sample(30)["x"].tolist()

    with torch.random.fork_rng():
        assert draw(0) == draw(0) != draw(1)


def test_minibatches_yield_each_item_once_in_a_new_order():
    buffer = filled(25, capacity=20)
    passes = [[batch["x"].tolist() for batch in buffer.minibatches(8)] for _ in range(2)]
    assert [len(batch) for batch in passes[0]] == [8, 8, 4]
    assert sorted(x for batch in passes[0] for x in batch) == list(range(5, 25))
    assert passes[0] != passes[1]


@pytest.mark.parametrize("disturb", [ReplayBuffer.clear, lambda b: b.extend(items(0, 1))])
def test_a_pass_stops_with_an_error_if_its_items_are_lost(disturb):
    buffer = filled(10)
    batches = buffer.minibatches(2)
    next(batches)
    disturb(buffer)
    with pytest.raises(RuntimeError, match="new pass"):
        next(batches)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.int64, torch.complex64]
)
@pytest.mark.parametrize("shape", [(), (3,), (2, 0), (2, 3)])
def test_any_dtype_and_shape_comes_back_unchanged(dtype, shape):
    values = torch.randint(3, (7, *shape), generator=torch.Generator().manual_seed(0))
    data = episode(values.to(dtype))
    data["info", "cost"] = torch.arange(6.0, requires_grad=True)
    buffer = ReplayBuffer(5)
    buffer.extend(data[:4])
    buffer.add(data[4])
    buffer.add(data[5].detach())
    assert_same(buffer[:], data[1:].detach())


def test_lazy_stacks_and_strided_tensors_are_stored_like_any_other():
    data = episode(torch.arange(30.0).reshape(5, 2, 3))
    strided = data.apply(lambda x: x.mT.contiguous().mT if x.ndim == 3 else x)
    buffer = ReplayBuffer(12)
    buffer.extend(strided)
    buffer.extend(lazy_stack(list(data.unbind(0))))
    for step in strided.unbind(0):
        buffer.add(step)
    for start in 0, 4, 8:
        assert_same(buffer[start : start + 4], data)


def test_neither_written_nor_read_data_shares_memory_with_the_buffer():
    data = episode(torch.arange(4.0)[:, None])
    buffer, given = ReplayBuffer(5), data.clone()
    buffer.extend(given)
    for touched in given, buffer[:], buffer[0], buffer.sample(9):
        touched.zero_()
    assert_same(buffer[:], data)


def test_an_observation_with_nan_still_continues_its_stream():
    data = episode(torch.full((5, 1), torch.nan))
    buffer = ReplayBuffer(5)
    buffer.extend(data[:3])
    buffer.add(data[3])
    assert buffer.sample_slices(1, 4).shape == (1, 4)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_observations_that_arrive_in_order_are_stored_once(one_by_one):
    frames = torch.arange(301, dtype=torch.uint8)[:, None, None, None].repeat(1, 1, 84, 84)
    data, buffer = episode(frames), ReplayBuffer(200)
    data["next", "done"][49::50] = True
    for part in data.unbind(0) if one_by_one else data.split(7):
        (buffer.add if one_by_one else buffer.extend)(part)
    assert_same(buffer[:], data[100:])
    assert 200 * 84 * 84 < buffer.nbytes < 1.05 * 200 * 84 * 84


BAD_WRITES = {
    "missing key": (lambda d: d.exclude(("next", "reward")), KeyError, "lacks.*reward"),
    "extra key": (lambda d: d.set("cost", d["observation"]), KeyError, "no place for.*cost"),
    "other key": (lambda d: d.rename_key_("observation", "x"), KeyError, "lacks.*observation"),
    "shape": (lambda d: d.set("observation", d["observation"][..., :1]), ValueError, r"\(2,\)"),
    "float64": (lambda d: d.set("observation", d["observation"].double()), TypeError, "float64"),
    "int32": (lambda d: d.set("observation", d["observation"].int()), TypeError, "int32"),
    "text": (lambda d: d.set_non_tensor("observation", "hi"), TypeError, "holds tensors"),
    "dict": (lambda d: d.to_dict(), TypeError, "TensorDict"),
}


@pytest.mark.parametrize("verb", ["add", "extend"])
@pytest.mark.parametrize(("spoil", "error", "message"), BAD_WRITES.values(), ids=BAD_WRITES)
def test_a_bad_write_changes_nothing(verb, spoil, error, message):
    data, buffer = episode(torch.arange(10.0).reshape(5, 2)), ReplayBuffer(3)
    buffer.extend(data[:3])
    last = data[3] if verb == "add" else data[3:]
    with pytest.raises(error, match=message):
        getattr(buffer, verb)(spoil(last.clone()))
    assert_same(buffer[:], data[:3])
    getattr(buffer, verb)(last)
    assert_same(buffer.sample_slices(1, 3)[0], data[1:])


@pytest.mark.parametrize(
    ("held", "lossless", "lossy"),
    [
        (torch.int64, torch.int32, torch.float32),
        (torch.float64, torch.int32, torch.int64),
        (torch.float32, torch.bfloat16, torch.complex64),
        (torch.bfloat16, torch.uint8, torch.float16),
        (torch.uint8, torch.bool, torch.int8),
    ],
)
def test_another_dtype_is_taken_only_if_none_of_its_values_can_be_lost(held, lossless, lossy):
    buffer = ReplayBuffer(5)
    for dtype in held, lossless:
        buffer.add(TensorDict(x=torch.ones((), dtype=dtype)))
    with pytest.raises(TypeError, match="cannot hold every"):
        buffer.add(TensorDict(x=torch.ones((), dtype=lossy)))
    torch.testing.assert_close(buffer[:]["x"], torch.ones(2, dtype=held))


@pytest.mark.parametrize(
    ("settings", "source", "error", "message"),
    [
        ({}, {}, ValueError, "no entries"),
        ({}, {("next", "done"): [0.0]}, ValueError, "one bool"),
        ({"alpha": 0.6}, {"weight": [1.0]}, ValueError, "adds 'weight'"),
        ({"n_step": 2, "gamma": 0.9}, {"x": [1.0]}, KeyError, "n-step samples need"),
    ],
)
def test_a_refused_first_write_fixes_no_keys(settings, source, error, message):
    buffer = ReplayBuffer(5, **settings)
    with pytest.raises(error, match=message):
        buffer.extend(TensorDict(source, [1]))
    buffer.extend(episode(torch.zeros(3, 1)))
    assert len(buffer) == 2


def test_add_and_extend_point_to_each_other():
    with pytest.raises(ValueError, match="Use extend"):
        filled(1).add(items(0, 2))
    with pytest.raises(ValueError, match="Use add"):
        filled(1).extend(items(0, 2)[0])


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"capacity": 0}, ValueError),
        ({"capacity": 1e6}, TypeError),
        ({"alpha": -1}, ValueError),
        ({"beta": 0.4}, ValueError),
        ({"n_step": 3}, TypeError),
        ({"gamma": 1.5}, ValueError),
        ({"seed": -1}, ValueError),
        ({"transform": "stack"}, TypeError),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, error):
    with pytest.raises(error, match=f"(?i){next(iter(settings))}"):
        ReplayBuffer(**{"capacity": 5} | settings)


def test_merging_other_entries_is_refused_and_changes_nothing():
    buffer = filled(2)
    for source, error in ({"y": 1}, KeyError), ({"x": 1.0}, ValueError), ({"x": [1]}, ValueError):
        other = ReplayBuffer(2)
        other.add(TensorDict(source))
        with pytest.raises(error, match="'x'"):
            buffer.merge(other)
    with pytest.raises(ValueError, match="itself"):
        buffer.merge(buffer)
    assert buffer[:]["x"].tolist() == [0, 1]


@pytest.mark.parametrize("capacity", [3, 4, 7])
def test_chances_and_weights_follow_the_priorities(capacity):
    buffer = filled(3, capacity, alpha=0.5, beta=1.0)
    buffer.update_priority(torch.arange(3), torch.tensor([[1.0], [4.0], [25.0]]))
    batch = buffer.sample(20_000)
    assert (batch["x"].bincount() / 20_000).tolist() == pytest.approx(
        [1 / 8, 2 / 8, 5 / 8], abs=0.015
    )
    assert batch["index"].equal(batch["x"])
    torch.testing.assert_close(batch["weight"], torch.tensor([[1], [1 / 2], [1 / 5]])[batch["x"]])
    buffer.beta = 0.0
    assert buffer.sample(50)["weight"].eq(1).all()


def test_an_index_outlives_later_writes_and_is_skipped_once_overwritten():
    buffer = filled(3, capacity=3, alpha=1.0)
    index = buffer[:]["index"]
    buffer.extend(items(3, 4))
    buffer.update_priority(index, [1e12, 1e9, 0])
    assert set(buffer.sample(100)["x"].tolist()) == {1}
    assert buffer[index[1] - buffer.oldest_index]["x"] == 1


@pytest.mark.parametrize(
    ("index", "priority", "error"),
    [
        ([0, 3], 9.0, IndexError),
        ([0, -1], 9.0, IndexError),
        ([0.0], 9.0, TypeError),
        ([0, 1], [9.0], ValueError),
        ([0, 1], [9.0, -1.0], ValueError),
        ([0, 1], [9.0, np.nan], ValueError),
        ([0, 1], [9.0, np.inf], ValueError),
    ],
)
def test_a_bad_priority_update_changes_nothing(index, priority, error):
    buffer = filled(3, alpha=1.0)
    with pytest.raises(error):
        buffer.update_priority(index, priority)
    assert buffer.sample(50)["weight"].eq(1).all()


def test_a_uniform_buffer_has_no_priorities_to_update():
    with pytest.raises(ValueError, match="alpha"):
        filled(3).update_priority([0], [1.0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_goes_on_alike_and_apart(clone, tmp_path):
    buffer = filled(4, alpha=0.6, scratch_dir=tmp_path)
    twin = clone(buffer)
    assert_same(twin.sample(20), buffer.sample(20))
    twin.extend(items(10, 20))
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]
