import datetime as dt
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

from pipeline.data.datasets.interactions import InteractionWindows, collate
from pipeline.keys import flatten
from pipeline.transforms import CatTensors, Compose, Embed, FlattenObservation, OneHotEncode
from tests.toys import assert_same

# In time order: ann has 30, 10, 20, 40; bob has 50 alone; cy has 10, 10, 30.
LOG = {
    "user": ["cy", "ann", "bob", "ann", "cy", "ann", "cy", "ann"],
    "item": [10, 40, 50, 10, 10, 30, 30, 20],
    "reward": [5, 4, 9, 2, 6, 1, 7, 3],
    "time": [1, 9, 0, 5, 1, 2, 3, 5],
}


@pytest.fixture
def windows():
    return InteractionWindows(LOG, 2, time="time")


def three(**columns):
    log = {"user": [0, 0, 0], "item": [0, 1, 2], "reward": [1, 1, 1], "time": [0, 1, 2]}
    return log | columns


@pytest.mark.parametrize(
    "form", [dict, pd.DataFrame, lambda log: pd.DataFrame(log).convert_dtypes()]
)
def test_windows_match_those_worked_out_by_hand(form):
    windows = InteractionWindows(form(LOG), 2, time="time")
    ends, unset = torch.tensor([[False], [True], [True]]), torch.zeros(3, 1, dtype=torch.bool)
    expected = {
        "items": torch.tensor([[2, 0], [0, 1], [0, 0]]),
        "rewards": torch.tensor([[1.0, 2], [2, 3], [5, 6]]),
        "action": torch.tensor([1, 3, 2]),
        **dict.fromkeys(["done", "terminated", "truncated"], unset),
        ("next", "items"): torch.tensor([[0, 1], [1, 3], [0, 2]]),
        ("next", "rewards"): torch.tensor([[2.0, 3], [3, 4], [6, 7]]),
        ("next", "reward"): torch.tensor([[3.0], [4], [7]]),
        ("next", "done"): ends,
        ("next", "terminated"): ends,
        ("next", "truncated"): unset,
    }
    torch.testing.assert_close(flatten(windows[:]), expected)
    assert windows.item_ids.tolist() == [10, 20, 30, 40, 50]
    assert (windows.user_ids.tolist(), windows.skipped_users) == (["ann", "cy"], 1)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=30),
    st.integers(1, 4),
    st.booleans(),
)
def test_windows_match_a_plain_loop(events, size, timed):
    users, items, times = zip(*events)
    log = {"user": users, "item": items, "time": times, "reward": range(len(events))}
    windows = InteractionWindows(log, size, time="time" if timed else None)
    expected, skipped = [], 0
    for user in sorted(set(users)):
        rows = [row for row in range(len(events)) if users[row] == user]
        rows = sorted(rows, key=times.__getitem__) if timed else rows
        skipped += len(rows) <= size
        for i in range(len(rows) - size):
            run = rows[i : i + size + 1]
            expected.append((run[:-1], run[1:], items[run[-1]], run[-1] == rows[-1]))
    data = windows[:]
    actual = data["rewards"], data["next", "rewards"], windows.item_ids[data["action"].numpy()]
    assert list(zip(*(a.tolist() for a in (*actual, data["next", "done"][:, 0])))) == expected
    assert windows.skipped_users == skipped


@pytest.mark.parametrize(
    "ids",
    [
        ["b", "007", "7"],
        np.array(["b", "a", "é"]),
        [5, -3, 0],
        [2**62, -(2**62), 7],
        [2**63 + 1, -1, 2**63],
        np.array([2**64 - 1, 2**64 - 3, 2**64 - 2], np.uint64),
        np.array([3, 1, 2], np.uint64),
        np.array([3.0, 1.0, 2.0]),
        torch.tensor([9, 8, 7]),
        pd.Series(["z", "x", "y"], dtype="category", index=[5, 5, 1]),
    ],
)
def test_ids_map_to_dense_indices_and_back(ids):
    windows = InteractionWindows(three(item=ids), 2)
    indices = windows.histories(0)["items"]
    plain = ids if isinstance(ids, list) else ids.tolist()
    assert indices.tolist() == [sorted(plain).index(id) for id in plain]
    assert windows.item_ids[indices].tolist() == plain
    assert windows.item_indices(ids).tolist() == indices.tolist()


def test_ids_may_span_a_small_dtype():
    log = {"user": [0] * 256, "item": np.arange(-128, 128).astype(np.int8)}
    assert InteractionWindows(log, 1, reward=None)[:]["action"].tolist() == list(range(1, 256))


def test_an_unknown_item_is_named(windows):
    with pytest.raises(KeyError, match="no item '10'"):
        windows.item_indices([20, "10"])


DAYS = ["2024-10-01", "2023-12-31", "2024-02-01"]
ZONED = ["2024-01-01T09:00Z", "2024-01-01T12:00+05:00", "2024-01-01T03:00-05:00"]


@pytest.mark.parametrize(
    "times",
    [
        [10, -1, 9.5],
        [2**60 + 2, 2**60, 2**60 + 1],
        [2**70 + 2, 2**70, 2**70 + 1],
        DAYS,
        ZONED,
        ["2024-01-01 10:00", "2024-01-01", "2024-01-01T09:00"],
        np.array(DAYS, "datetime64[D]"),
        [np.datetime64(day) for day in DAYS],
        [dt.date.fromisoformat(day) for day in DAYS],
        pd.Series(pd.to_datetime(ZONED, utc=True)).dt.tz_convert("Asia/Tokyo"),
        pd.to_timedelta([3, 1, 2], "s"),
    ],
)
def test_events_are_ordered_by_the_moment_that_a_time_means(times):
    windows = InteractionWindows(three(time=times), 1, time="time")
    assert windows.histories(0)["items"].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("user", [0, None, 0]),
        ("user", ["a", "", "a"]),
        ("user", pd.Series(["a", None, "a"])),
        ("item", pd.Series([1, None, 2], dtype="Int64")),
        ("item", ["a", pd.NA, "b"]),
        ("item", np.ma.array([1, 2, 3], mask=[0, 1, 0])),
        ("reward", np.array([1, np.nan, 1])),
        ("time", pd.to_datetime(["2024-01-01", None, "2024-01-02"], utc=True)),
        ("time", [dt.datetime(2024, 1, 1), pd.NaT, dt.datetime(2024, 1, 2)]),
    ],
)
def test_a_missing_value_is_named_by_column_and_row(name, values):
    with pytest.raises(ValueError, match=f"'{name}' has a missing value in row 1"):
        InteractionWindows(three(**{name: values}), 1, time="time")


@pytest.mark.parametrize(
    ("name", "values", "error", "cause"),
    [
        ("item", [1, "1", 2], TypeError, "all integers or all strings"),
        ("item", ["1", 1, "2"], TypeError, "all integers or all strings"),
        ("item", [1, 1.5, 2], ValueError, "all integers or all strings"),
        ("user", np.array([1, 2**24, 2], np.float32), ValueError, "may have merged"),
        ("reward", [1, "good", 2], TypeError, "must be numbers"),
        ("reward", [1, 1e39, 2], ValueError, "finite"),
        ("time", ["2024-01-02", "01/02/2024", "2024-01-03"], ValueError, "ordered safely"),
        ("time", ["2024-01-02", "20240103", "9"], ValueError, "ordered safely"),
        ("time", ["2024-01-02", "2024-13-01", "2024-01-03"], ValueError, "ordered safely"),
        ("time", ["2024-01-02", *ZONED[:2]], ValueError, "time zone"),
        ("time", [1, "2024-01-02", 3], TypeError, "all numbers or all dates"),
        ("time", [1, np.inf, 3], ValueError, "finite"),
        ("time", np.array([1, 1.7e9, 3], np.float32), ValueError, "lost their order"),
    ],
)
def test_an_unusable_value_is_named_by_column_and_row(name, values, error, cause):
    with pytest.raises(error, match=f"'{name}' holds .* in row 1.*{cause}"):
        InteractionWindows(three(**{name: values}), 1, time="time")


@pytest.mark.parametrize(
    ("log", "size", "error", "message"),
    [
        ({"user": [1], "movie": [1]}, 1, KeyError, r"no column 'item'.*\['user', 'movie'\]"),
        (three(item=[1, 2]), 1, ValueError, "'user': 3, 'item': 2"),
        (three(item=np.zeros((3, 2))), 1, ValueError, r"'item'.*shape \(3, 2\)"),
        ({"user": [], "item": [], "reward": []}, 1, ValueError, "no events"),
        ("log.csv", 1, TypeError, "DataFrame or a mapping"),
        (three(), 0, ValueError, "frame_size"),
    ],
)
def test_a_malformed_log_is_refused(log, size, error, message):
    with pytest.raises(error, match=message):
        InteractionWindows(log, size)


@pytest.mark.parametrize(
    ("index", "actions"),
    [
        (1, 3),
        (-1, 2),
        (slice(None, None, -2), [2, 1]),
        ([], []),
        (np.array([2, 0], np.uint8), [2, 1]),
        (torch.tensor([[0], [-2]]), [[1], [3]]),
    ],
)
def test_the_shape_of_an_index_becomes_the_batch_shape(windows, index, actions):
    data, shape = windows[index], np.shape(actions)
    assert (data.batch_size, data["action"].tolist()) == (shape, actions)
    assert (data["items"].shape, data["next", "done"].shape) == ((*shape, 2), (*shape, 1))


def test_a_bad_index_is_refused_and_iteration_ends(windows):
    for index in 3, [0, -4]:
        with pytest.raises(IndexError, match="out of range for 3 windows"):
            windows[index]
    for index in 1.0, "items", [True, False, True], (0, 1):
        with pytest.raises(TypeError, match="window index"):
            windows[index]
    assert [int(step["action"]) for step in windows] == [1, 3, 2]


def test_histories_are_padded_at_the_end_and_masked(windows):
    data = windows.histories()
    assert (data.batch_size, data.names) == ((2, 4), [None, "time"])
    assert data["items"].tolist() == [[2, 0, 1, 3], [0, 0, 2, 0]]
    assert data["rewards"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 0]]
    assert data["mask"].tolist() == [[True] * 4, [True, True, True, False]]
    assert windows.histories([1])["rewards"].tolist() == [[5, 6, 7]]
    with pytest.raises(IndexError, match="2 users"):
        windows.histories(2)


@pytest.mark.parametrize("index", [0, slice(None)])
def test_entries_share_no_memory_with_the_log_the_dataset_or_each_other(index):
    log = three(item=np.arange(3), reward=np.ones(3, np.float32))
    windows = InteractionWindows(log, 2)
    before = windows[index].clone()
    log["item"][:], log["reward"][:] = 7, 7
    for key, value in flatten(windows[index]).items():
        value.fill_(9)
        data = windows[index]
        data[key].copy_(data[key] == 0)
        assert_same(data.exclude(key), before.exclude(key))
    assert_same(windows[index], before)


def test_memory_does_not_grow_with_the_frame_size():
    log = {"user": np.zeros(20_000, int), "item": np.arange(20_000)}
    tracemalloc.start()
    try:
        InteractionWindows(log, 1000, reward=None)[[0, -1]]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * 20_000  # All windows would take 12,000 bytes for each event.


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_every_window_in_order(windows, workers):
    loader = DataLoader(
        windows, 2, num_workers=workers, collate_fn=windows.collate, timeout=60 * workers
    )
    batches = list(loader)
    assert [batch["action"].tolist() for batch in batches] == [[1, 3], [2]]
    assert_same(torch.cat(batches), windows[:])


def test_a_loader_gathers_a_batch_in_one_call():
    calls = []

    class Watched(InteractionWindows):
        def __getitem__(self, index):
            calls.append(index)
            return super().__getitem__(index)

    list(DataLoader(Watched(LOG, 2), 3, collate_fn=collate))
    assert calls == [[0, 1, 2]]


def test_collate_serves_subsets_and_concatenations(windows):
    for dataset, actions in (
        (Subset(windows, [2, 0]), [2, 1]),
        (ConcatDataset([windows, windows]), [1, 3, 2] * 2),
    ):
        (batch,) = DataLoader(dataset, 6, collate_fn=collate)
        assert batch["action"].tolist() == actions


def test_the_dataset_and_collate_pickle_as_spawned_workers_need(windows):
    copy, function = pickle.loads(pickle.dumps((windows, windows.collate)))
    assert_same(function(copy[:]), windows[:])


TABLE = torch.tensor([[0.0, 0.5], [1, 1.5], [2, 2.5], [3, 3.5], [4, 4.5]])


@pytest.mark.parametrize(
    ("encode", "actions"),
    [
        (lambda: [], [1, 2]),
        (lambda: [Embed(TABLE, ["action"])], [[1, 1.5], [2, 2.5]]),
        (lambda: [OneHotEncode(["action"], num_classes=5)], [[0, 1, 0, 0, 0], [0, 0, 1, 0, 0]]),
    ],
    ids=["id", "embedded", "one-hot"],
)
def test_a_chain_gives_an_embedded_state_with_each_form_of_action(windows, encode, actions):
    chain = Compose(
        Embed(TABLE, ["items"]),
        FlattenObservation(-2, -1, ["items"]),
        CatTensors(["items", "rewards"], "state"),
        *encode(),
    )
    data = chain(windows[[0, 2]])
    assert data["state"].tolist() == [[2, 2.5, 0, 0.5, 1, 2], [0, 0.5, 0, 0.5, 5, 6]]
    assert data["next", "state"].tolist() == [[0, 0.5, 1, 1.5, 2, 3], [0, 0.5, 2, 2.5, 6, 7]]
    assert data["action"].tolist() == actions
    assert data["next", "reward"].tolist() == [[3], [7]]
    assert set(data["next"].keys()) == {"state", "reward", "done", "terminated", "truncated"}


def test_windows_need_neither_pandas_nor_minari():
    code = (
        "import sys; sys.modules.update(pandas=None, minari=None)\n"
        "import pipeline.data.datasets.minari\n"
        "from pipeline.data.datasets.interactions import InteractionWindows\n"
        f"assert len(InteractionWindows({LOG}, 2, time='time')[:]) == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
