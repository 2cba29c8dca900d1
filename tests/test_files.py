"""Who can read a saved file, and what happens when several write it."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.files import replacing, write_atomically

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")

WAITING_WRITER = """
import pathlib, sys
from pipeline.files import replacing

with replacing(pathlib.Path(sys.argv[1])) as stream:
    stream.write(b"slow")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def file(tmp_path):
    earlier = os.umask(0o022)
    yield tmp_path / "saved"
    os.umask(earlier)


def modes_beside(file):
    return [stat.S_IMODE(each.stat().st_mode) for each in file.parent.iterdir()]


def waiting_writer(file):
    command = [sys.executable, "-c", WAITING_WRITER, file]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400], ids=oct)
def test_saving_over_a_file_keeps_its_mode_from_the_first_byte(file, mode):
    file.write_bytes(b"old")
    file.chmod(mode)
    with replacing(file) as stream:
        assert modes_beside(file) == [mode, mode]
        stream.write(b"new")
    assert modes_beside(file) == [mode] and file.read_bytes() == b"new"


def test_a_private_file_is_for_its_owner_alone_and_any_other_follows_the_umask(file):
    with replacing(file, private=True):
        assert modes_beside(file) == [0o600]
    file.unlink()
    write_atomically(file, b"public")
    assert modes_beside(file) == [0o644]
    write_atomically(file, b"token", private=True)
    assert modes_beside(file) == [0o600]


def test_a_save_spares_a_living_writer_and_clears_up_after_a_killed_one(file):
    with waiting_writer(file) as living, waiting_writer(file) as killed:
        killed.kill()
        killed.wait()
        write_atomically(file, b"quick")
        assert len(list(file.parent.glob("*.partial"))) == 1
    assert living.returncode == 0
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == b"slow"


def test_threads_that_save_to_one_path_all_succeed(file):
    contents = [bytes([n]) * 1000 for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_atomically(file, content), contents))
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() in contents
