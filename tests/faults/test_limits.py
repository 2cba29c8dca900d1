"""Input past a limit is refused in one line, under caps on memory and processor time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import transforms as T
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.train import chain_changes, chain_files
from tests.toys import Counting

ROOT = Path(__file__).parents[2]
CAPPED = """
import json, resource, signal, sys, psutil, torch
from pipeline.data import ReplayBuffer
from pipeline.envs import *
from pipeline.specs import Unbounded
from pipeline.train import TrainConfig, Trainer, main
from pipeline.transforms import *

def around(*chain, id="CartPole-v1"):
    TransformedEnv(GymEnv(id), Compose(*chain)).reset()

def stacked(dim):
    return (CatFrames(4, dim) for _ in range(40))

torch.set_num_threads(1)
GymEnv("ALE/Pong-v5").close()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, -1))
for case in json.loads(sys.argv[1]):
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)  # It kills the process after a second of work.
    try:
        print("exit", eval(case), flush=True)
    except ValueError as error:
        print(error, flush=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
"""
CASES = [
    "TimeMaxPool(T=10**9)",
    "CatFrames(10**9, -1)",
    "around(*stacked(-1))",
    "around(VecNorm(), *stacked(-1))",
    "around(*stacked(-3), id='ALE/Pong-v5')",
    "around(OneHotEncode(num_classes=10**12), id='FrozenLake-v1')",
    "around(TensorDictPrimer(hidden=Unbounded(10**12)))",
    "Resize(10**6)",
    "SerialEnv(10**12, lambda: GymEnv('CartPole-v1'))",
    "ParallelEnv(10**4, lambda: GymEnv('CartPole-v1'), workers=10**4)",
    "GymEnv('CartPole-v1', num_envs=10**12)",
    "ReplayBuffer(10**15, alpha=0.5)",
    "ReplayBuffer(10).sample(10**12)",
    "TrainConfig('CartPole-v1', hidden_sizes=(10**9,))",
    "Trainer(TrainConfig('CartPole-v1', envs=10**6))",
    "Trainer(TrainConfig('CartPole-v1', steps=10**15, rollout_steps=10**12))",
]
COMMANDS = [["--envs", "1000000000000"], ["--threads", "100000"]]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_each_is_refused_at_once_in_one_line_that_names_the_limit():
    commands = [f"main({['train', 'CartPole-v1', *words]})" for words in COMMANDS]
    arguments = [sys.executable, "-c", CAPPED, json.dumps(CASES + commands)]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert lines[len(CASES) :] == ["exit 2"] * len(COMMANDS)
    assert all("above the limit of" in line for line in lines[: len(CASES)]), lines
    assert done.stderr.count("above the limit of") == len(COMMANDS)


def calls_made(work):
    """Count Python's and C's function calls, which unlike time is the same in every run."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def scalings(count, start=1):
    return T.Compose(*(T.RewardScaling(0, scale) for scale in range(start, start + count)))


def changing(count):
    chain, config = scalings(count), T.to_config(scalings(count, start=count // 2))
    return lambda: chain_changes.change_chain(chain, config)


def loading_a_chain(count):
    env = TransformedEnv(GymEnv("CartPole-v1"), scalings(count))
    state = env.state_dict()
    return lambda: env.load_state_dict(state)


def loading_a_batch(count):
    env = SerialEnv(count, lambda: TransformedEnv(Counting(), T.VecNorm()))
    state = env.state_dict()
    return lambda: env.load_state_dict(state)


@pytest.mark.parametrize("work", [changing, loading_a_chain, loading_a_batch])
def test_the_work_grows_in_proportion_to_the_length(work):
    assert calls_made(work(200)) < 4.2 * calls_made(work(50))


def test_each_key_of_a_json_object_is_compared_a_few_times():
    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            return str.__eq__(self, other)

    pairs = [(Name(index), 0) for index in range(1000)]
    assert calls_made(lambda: chain_files._unique(pairs)) < 5000


@pytest.mark.slow
def test_a_cache_file_that_was_cut_short_is_made_again(tmp_path):
    script = "from pipeline.envs import *; from pipeline.transforms import *; "
    script += "TransformedEnv(GymEnv('CartPole-v1'), CatFrames(2, -1)).rollout(2)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
        files = list(tmp_path.rglob("*.nb[ic]"))
        assert files and all(file.stat().st_size for file in files)
        for file in files:
            file.write_bytes(b"")
