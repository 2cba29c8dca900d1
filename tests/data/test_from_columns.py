"""Steps from columns, in each form that people hold them."""

import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from pipeline.data import from_columns
from pipeline.envs import GymEnv
from tests.toys import assert_same


def d4rl(data):
    return {
        "observations": data["observation"].numpy(),
        "next_observations": data["next", "observation"].numpy(),
        "actions": data["action"].numpy(),
        "rewards": data["next", "reward"].numpy()[:, 0],
        "terminals": data["next", "terminated"].numpy()[:, 0],
        "timeouts": data["next", "truncated"].numpy()[:, 0],
    }


def as_npz(columns, folder):
    np.savez_compressed(folder / "steps.npz", **columns, notes=np.array([{}], object))
    return str(folder / "steps.npz")


def as_hdf5(columns, folder):
    with h5py.File(folder / "Steps.HDF5", "w") as file:
        for name, x in columns.items():
            file[name] = x.astype(x.dtype.newbyteorder(">"))
        file["metadata/algorithm"], file["infos/qpos"] = "SAC", np.zeros(3)
    return folder / "Steps.HDF5"


def as_arrow(columns, _=None):
    return pa.table({name: list(x) if x.ndim > 1 else x for name, x in columns.items()})


def as_parquet(columns, folder):
    parquet.write_table(as_arrow(columns), folder / "steps.parquet", row_group_size=7)
    return folder / "steps.parquet"


FORMS = {
    "arrays": lambda columns, _: columns,
    "tensors": lambda columns, _: {name: torch.from_numpy(x) for name, x in columns.items()},
    "lists of rows": lambda columns, _: {name: list(x) for name, x in columns.items()},
    "flags as floats": lambda columns, _: (
        columns | {"terminals": 1.0 * columns["terminals"][:, None]}
    ),
    "a DataFrame": lambda columns, _: pd.DataFrame({name: list(x) for name, x in columns.items()}),
    "done for both ends": lambda columns, _: (
        {name: x for name, x in columns.items() if name != "terminals"}
        | {"dones": columns["terminals"] | columns["timeouts"]}
    ),
    "columns that only begin alike": lambda columns, _: (
        columns | {"rewards.shaping": columns["rewards"] + 1, "actions/raw": columns["actions"]}
    ),
    "npz": as_npz,
    "hdf5": as_hdf5,
    "arrow": as_arrow,
    "parquet": as_parquet,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_rollout_that_it_was_made_of(form, tmp_path):
    env = GymEnv("CartPole-v1", max_episode_steps=20)
    env.set_seed(0)
    live = env.rollout(100, break_when_any_done=False)
    assert live["next", "terminated"].any() and live["next", "truncated"].any()
    data = from_columns(FORMS[form](d4rl(live), tmp_path))
    assert data.names == ["time"] and data.pop("is_env_action").all()
    assert_same(data[:-1], live[:-1])
    assert data["next", "done"][-1]


def test_the_layout_of_this_library_is_read_back():
    live = GymEnv("CartPole-v1", max_episode_steps=3).rollout(9, break_when_any_done=False)
    for columns in live.to_dict(), live.flatten_keys().to_dict():
        assert_same(from_columns(columns).exclude("is_env_action"), live)


def steps(data):
    keys = ["observation", ("next", "observation"), ("next", "terminated"), ("next", "truncated")]
    return list(zip(*(data[key].flatten().tolist() for key in [*keys, "index_in_episode"])))


def test_without_next_observations_a_cut_episode_gives_its_last_row_as_one():
    ends = {"terminals": [0, 1, 0, 0, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1, 1, 0]}
    data = from_columns({"obs": [1, 2, 3, 4, 5, 6, 7], "action": range(7), **ends})
    assert steps(data) == [(1, 2, 0, 0, 0), (2, 2, 1, 0, 1), (3, 4, 0, 0, 0), (4, 5, 0, 1, 1)]
    assert data["action"].tolist() == [0, 1, 2, 3] and ("next", "reward") not in data


def test_without_flags_an_episode_ends_where_the_observation_jumps():
    data = from_columns({"observations": [1, 2, 7], "next_obs": [2, 3, 8], "action": [0] * 3})
    assert steps(data) == [(1, 2, 0, 0, 0), (2, 3, 0, 1, 1), (7, 8, 0, 1, 0)]


def test_a_done_that_is_no_termination_cuts_its_episode():
    ends = {"terminated": [0, 0, 0, 1], "done": [0, 1, 0, 1]}
    data = from_columns({"obs": [1, 2, 3, 4], "action": [0] * 4, **ends})
    assert steps(data) == [(1, 2, 0, 1, 0), (3, 4, 0, 0, 0), (4, 4, 1, 0, 1)]


def test_a_folder_as_lerobot_writes_it(tmp_path):
    vector = pa.list_(pa.float32(), 2)
    for number, done in enumerate([[False, True, True], [False] * 3]):
        seen = [[10 * number + t, 0] for t in range(3)]
        table = {
            "observation.state": pa.array(seen, vector),
            "observation.environment_state": pa.array([[[1.0], [2.0]]] * 3),
            "observation.image": [{"bytes": b"", "path": "frame.png"}] * 3,
            "action": pa.array(seen, vector),
            "next.reward": [0.0, 0.5, 1.0],
            "next.done": done,
            "episode_index": [number] * 3,
            "frame_index": [0, 1, 2],
            "task": ["push"] * 3,
        }
        (folder := tmp_path / "data" / f"chunk-00{number}").mkdir(parents=True)
        parquet.write_table(pa.table(table), folder / "file-000.parquet")
    (tmp_path / "meta").mkdir()
    parquet.write_table(pa.table({"task": ["push"]}), tmp_path / "meta" / "tasks.parquet")
    data = from_columns(tmp_path)
    assert data["next", "state"][:, 0].tolist() == [1, 2, 2, 11, 12]
    assert data["environment_state"].shape == (5, 2, 1) and data["action"].dtype == torch.float32
    assert data["next", "reward"][:, 0].tolist() == [0, 0.5, 1, 0, 0.5]
    assert data["next", "terminated"][:, 0].tolist() == [False, False, True, False, False]
    alone = from_columns(tmp_path, observations="observation.state")
    assert alone["observation"].equal(data["state"]) and "environment_state" not in alone


def test_columns_can_be_nested_or_named():
    columns = {"q": [1, 2], "sensors": {"a": [3, 4], "b": [5, 6]}, "u": [0, 1], "run": ["x", "x"]}
    data = from_columns(columns, observations=["q", "sensors"], action="u", episode="run")
    assert (data["q"].item(), data["next", "sensors", "b"].item()) == (1, 6)


GOOD = {"obs": [[1.0], [2.0], [3.0], [4.0]], "action": [0, 1, 0, 1], "episode": [0, 0, 1, 1]}
FAULTS = {
    "short": ({"action": [0, 1, 0]}, "'action' has 3 rows, and column 'obs' has 4. So row 3"),
    "NaN": ({"obs": [[1.0], [2.0], [np.nan], [4.0]]}, "'obs' holds NaN or infinity in row 2"),
    "infinite": ({"reward": [0, np.inf, 0, 0]}, "'reward' holds NaN or infinity in row 1"),
    "huge": ({"reward": [0, 1e60, 0, 0]}, "'reward' is too large for float32 in row 1"),
    "masked": ({"action": np.ma.masked_equal([0, 1, 9, 1], 9)}, "'action' has a missing .* row 2"),
    "ragged": ({"obs": [[1.0], [2.0], [3.0], [4.0, 5.0]]}, "'obs' has another shape in row 3"),
    "missing": ({"action": [0, None, 0, 1]}, "'action' .* in row 1"),
    "text": ({"obs": ["a", "b", "c", "d"]}, "'obs' holds .* in row 0"),
    "no id": ({"episode": [0, 0, np.nan, 1]}, "'episode' has a missing value in row 2"),
    "no ends": ({"episode": None}, "No column ends episodes.* cannot be told"),
    "no end": ({"episode": None, "terminals": [0] * 4}, "'terminals' is true in no row"),
    "mixed": ({"episode": [0, 1, 0, 1]}, "'episode' returns to an earlier episode in row 2"),
    "a gap": ({"frame_index": [0, 1, 0, 2]}, "'frame_index' does not go up by one in row 3"),
    "early": (
        {"terminals": [1, 0, 0, 1]},
        "'terminals' ends an episode in row 0.* 'episode' goes on",
    ),
    "no flag": ({"timeouts": [0, 2, 0, 0]}, "'timeouts' is neither true nor false in row 1"),
    "a jump": ({"next_obs": [[2.0], [9], [9], [9]]}, "'next_obs' differs .* in row 2"),
    "wide": ({"reward": [[0, 1]] * 4}, "'reward' needs one value in each row"),
    "no action": ({"action": None}, "pass action=. The columns are"),
    "lone rows": ({"episode": [0, 1, 2, 3]}, "only one row"),
    "empty": ({"obs": []}, "'obs' has no rows"),
}


@pytest.mark.parametrize("form", [dict, pa.table])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_column_and_its_row(fault, form):
    changes, message = FAULTS[fault]
    columns = {name: x for name, x in (GOOD | changes).items() if x is not None}
    is_a_table = len({len(x) for x in columns.values()}) == 1
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        from_columns(form(columns) if is_a_table else columns)


@pytest.mark.parametrize("name", ["steps.npz", "steps.h5", "steps.parquet", "steps.csv"])
def test_a_file_that_is_not_what_its_name_says_is_refused_by_name(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=name):
        from_columns(tmp_path / name)
    for content in b"", b"obs,action\n1,2\n":
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=name):
            from_columns(tmp_path / name)


def test_pickles_in_an_npz_are_not_run(tmp_path):
    np.savez(tmp_path / "steps.npz", **GOOD | {"obs": np.array([{}] * 4, object)})
    with pytest.raises(ValueError, match="'obs' cannot be read"):
        from_columns(tmp_path / "steps.npz")


@pytest.mark.parametrize(("module", "extra"), [("h5py", "hdf5"), ("pyarrow.parquet", "parquet")])
def test_without_its_library_a_format_names_the_extra(module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (file := tmp_path / f"steps.{extra}").touch()
    with pytest.raises(ImportError, match=rf"rl-pipeline\[{extra}\]"):
        from_columns(file)
