"""Saving, loading and memory-mapped storage."""

import json
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.transforms import ActionScaling, CatFrames
from tests.toys import assert_same

# Capacity 4, after five steps through the observations 1, 2, 3, 4, end, 11, 12, 13.
VERSION_1 = Path(__file__).parent / "buffer-v1.zip"


def test_a_file_of_version_1_loads_with_its_episodes_and_priorities():
    buffer = ReplayBuffer.load(VERSION_1, CatFrames(2, -1))
    assert (buffer.capacity, buffer.alpha, buffer.beta, buffer.n_step) == (4, 1.0, 1.0, 2)
    steps = buffer[:]
    assert steps["index"].tolist() == [1, 2, 3, 4]
    assert steps["valid"][:, 0].tolist() == [False, True, True, True]
    assert steps["observation"][1:].tolist() == [[2, 3], [11, 11], [11, 12]]
    assert steps["next", "observation"][1:].tolist() == [[3, 4], [12, 13], [12, 13]]
    assert steps["next", "reward"][:, 0].tolist() == [3.5, 3, 2, 2]
    batch = buffer.sample(50)
    torch.testing.assert_close(batch["weight"][:, 0], 1 / batch["index"])


def test_a_file_of_version_2_goes_on_taking_actions_as_the_envs():
    # It holds the actions 2 and 4.
    buffer = ReplayBuffer.load(VERSION_1.with_name("buffer-v2.zip"), ActionScaling(loc=2, scale=2))
    buffer.extend(
        TensorDict(observation=torch.ones(1, 1), action=torch.zeros(1, 1), batch_size=[1])
    )
    assert buffer.actions == "env" and buffer[:]["action"].tolist() == [[0], [1], [-1]]
    assert ReplayBuffer.load(VERSION_1).actions is None


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_a_loaded_buffer_goes_on_exactly_as_the_saved_one(alpha, tmp_path):
    env = TransformedEnv(GymEnv("CartPole-v1", num_envs=2), CatFrames(3, -1), keep_raw=True)
    env.set_seed(0)
    raw = env.rollout(60, break_when_any_done=False)["raw"]
    raw["half"] = raw["observation"].bfloat16()
    saved = ReplayBuffer(50, env.transform, alpha=alpha, n_step=2, gamma=0.9, seed=0)
    saved.extend(raw[:, :40])
    batch = saved.sample(30)
    if alpha:
        saved.update_priority(batch["index"], torch.arange(30.0))
        saved.beta = 0.7
    saved.save(tmp_path / "new" / "buffer.zip")
    loaded = ReplayBuffer.load(tmp_path / "new" / "buffer.zip", env.transform)
    for part in raw[:, 40:].split(10, -1):
        assert_same(loaded.sample(64), saved.sample(64))
        for buffer in saved, loaded:
            buffer.extend(part)
        assert_same(loaded[:], saved[:])


def test_a_buffer_that_was_never_written_can_be_saved(tmp_path):
    ReplayBuffer(7).save(tmp_path / "empty")
    loaded = ReplayBuffer.load(tmp_path / "empty")
    assert (len(loaded), loaded.capacity) == (0, 7)


def test_numpy_reads_the_file_without_pickle():
    with np.load(VERSION_1, allow_pickle=False) as members:
        assert members["previous"].tolist() == [3, -2, 1, -1]


def rewritten(tmp_path, name, change):
    """Return a copy of the fixture with one member changed, and sound checksums."""
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(tmp_path / "changed", "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return tmp_path / "changed"


def as_npy(values):
    np.save(file := BytesIO(), np.array(values))
    return file.getvalue()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"format": "other"}, "format is 'other'"),
        ({"count": 3}, "previous does not have shape"),
        ({"settings": {}}, "not a whole file"),
    ],
)
def test_a_newer_or_foreign_header_is_refused(tmp_path, changes, message):
    path = rewritten(tmp_path, "header.json", lambda old: json.dumps(json.loads(old) | changes))
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(path)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("previous", [4, -2, 1, -1], "links are broken"),
        ("previous", [1, -2, 1, -1], "links are broken"),
        ("previous", [3, 0, 1, -1], "against time"),
        ("heads", [5], "streams"),
        ("heads", [3], "streams"),
        ("parked", [4], "priorities"),
        ("priorities", [1, 1, 1, np.nan], "priorities"),
        ("field0", [None] * 4, "field0"),
    ],
)
def test_arrays_that_make_no_sense_are_refused(tmp_path, name, values, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(rewritten(tmp_path, f"{name}.npy", lambda _: as_npy(values)))


def test_a_truncated_damaged_or_foreign_file_is_refused_by_name(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "bad"
    eleven, other = np.float32(11).tobytes(), np.float32(12).tobytes()
    torch.save({"x": torch.ones(3)}, foreign := BytesIO())
    cuts = [whole[:length] for length in range(0, len(whole), 97)]
    for content in *cuts, whole.replace(eleven, other), foreign.getvalue(), b"text":
        path.write_bytes(content)
        with pytest.raises(ValueError, match="bad is not a whole file"):
            ReplayBuffer.load(path)
    with pytest.raises(FileNotFoundError):
        ReplayBuffer.load(tmp_path / "absent")


# The system kills this process once it has written 1 MB of its 8 MB file.
KILLED_SAVE = """
import resource, signal, sys, torch
from tensordict import TensorDict
from pipeline.data import ReplayBuffer

buffer = ReplayBuffer(1000)
buffer.extend(TensorDict(x=torch.ones(1000, 2000), batch_size=[1000]))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
buffer.save(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_save_that_is_killed_half_way_leaves_the_previous_one_whole(tmp_path):
    path = tmp_path / "buffer.zip"
    path.write_bytes(VERSION_1.read_bytes())
    process = subprocess.run([sys.executable, "-c", KILLED_SAVE, path], timeout=300)
    assert process.returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in tmp_path.glob("*.partial")] == [10**6]
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_a_save_that_fails_leaves_nothing_behind(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ReplayBuffer.load(VERSION_1).save(tmp_path / "buffer.zip")
    assert not list(tmp_path.iterdir())


def test_mapped_storage_keeps_the_data_out_of_ram_also_when_saving_and_loading(tmp_path):
    rows = torch.arange(2, dtype=torch.uint8)[:, None].repeat(1, 500_000)
    data = TensorDict({"x": rows, ("next", "x"): rows + 2}, [2])
    warm = ReplayBuffer(2)
    warm.extend(data)
    warm.sample(1)
    tracemalloc.start()
    try:
        buffer = ReplayBuffer(64, scratch_dir=tmp_path)
        for _ in range(32):
            buffer.extend(data)
        buffer.save(tmp_path / "saved")
        loaded = ReplayBuffer.load(tmp_path / "saved")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16e6 < 64e6 <= loaded.nbytes
    assert_same(loaded[-2:], data)
    assert [file.name for file in tmp_path.iterdir()] == ["saved"]
