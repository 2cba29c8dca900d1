"""A buffer across threads, and buffers and workers in a forked child."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from tensordict.nn.probabilistic import interaction_type
from torch.utils.data import DataLoader, IterableDataset

from pipeline.data import ReplayBuffer
from pipeline.envs import ParallelEnv, TransformedEnv
from pipeline.train import evaluate, make_actor_critic
from tests.envs.test_processes import ROOT, assert_gone
from tests.faults.test_interrupts import numbered
from tests.toys import Counting


def is_true(batch):
    x, after = batch["x"], batch["next"]
    return bool(
        ((after["x"] == x + 1) & (batch["action"] == -x) & (after["reward"][..., 0] == 2 * x)).all()
    )


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_one_thread_samples_only_what_another_has_written(alpha, tmp_path):
    buffer, stop = ReplayBuffer(64, alpha=alpha), threading.Event()
    buffer.extend(numbered(0, 64))

    def write():
        while not stop.is_set():
            buffer.extend(numbered((buffer.oldest_index + 64) % 10**6, 16))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(300):
            assert is_true(buffer.sample(32)) and is_true(buffer.sample_slices(4, 3))
            assert is_true(buffer[:])
        for _ in range(20):
            buffer.save(tmp_path / "buffer.zip")
            assert is_true(ReplayBuffer.load(tmp_path / "buffer.zip")[:])
    finally:
        stop.set()
        writer.join()
        sys.setswitchinterval(interval)
    assert buffer.oldest_index > 1000


def test_an_evaluation_in_one_thread_leaves_a_rollout_in_another_sampling():
    is_evaluating, may_end = threading.Event(), threading.Event()

    def wait(root):
        is_evaluating.set()
        assert may_end.wait(60) and interaction_type() == "deterministic"
        return root.set("action", torch.tensor(0))

    torch.manual_seed(0)
    env = TransformedEnv(Counting(50))
    actor = make_actor_critic(env)[0]
    with ThreadPoolExecutor(1) as pool:
        evaluation = pool.submit(evaluate, TransformedEnv(Counting()), wait, episodes=1)
        assert is_evaluating.wait(60)
        try:
            actions = env.rollout(20, actor)["action"]
        finally:
            may_end.set()
    evaluation.result()
    assert 5 <= actions.sum() <= 15


def in_a_fork(work, meanwhile=lambda: None):
    """Return what ``work`` returns or raises in a child, once the parent has done ``meanwhile``."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def main():
        theirs.recv()
        try:
            theirs.send(work())
        except Exception as error:
            theirs.send(repr(error))

    child = context.Process(target=main)
    child.start()
    meanwhile()
    ours.send(None)
    assert ours.poll(60)
    child.join()
    return ours.recv()


class Samples(IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        yield self.buffer.sample(8)["x"].tolist()


@pytest.mark.parametrize("start", ["fork", "pickle"])
def test_dataloader_workers_draw_batches_of_their_own_that_a_seed_repeats(start):
    def draws():
        torch.manual_seed(0)
        buffer = ReplayBuffer(100, seed=0)
        buffer.extend(numbered(0, 100))
        samples = Samples(buffer)

        def unpickle(worker):  # As a worker that is spawned gets it.
            samples.buffer = pickle.loads(pickle.dumps(buffer))

        initialise = unpickle if start == "pickle" else None
        loader = DataLoader(
            samples, None, num_workers=2, worker_init_fn=initialise, multiprocessing_context="fork"
        )
        return [tuple(batch) for _ in range(2) for batch in loader]

    assert len(set(first := draws())) == 4 and draws() == first


def test_forked_children_draw_differently_and_leave_the_parents_draws_alone():
    buffer, twin = ReplayBuffer(100, seed=0), ReplayBuffer(100, seed=0)
    for each in buffer, twin:
        each.extend(numbered(0, 100))
    drawn = [in_a_fork(lambda: buffer.sample(8)["x"].tolist()) for _ in range(2)]
    assert drawn[0] != drawn[1]
    assert buffer.sample(8)["x"].tolist() == twin.sample(8)["x"].tolist() not in drawn


def test_a_child_gets_true_data_from_a_mapped_buffer_or_a_refusal(tmp_path):
    mapped, in_ram = ReplayBuffer(20, scratch_dir=tmp_path), ReplayBuffer(20)
    for buffer in mapped, in_ram:
        buffer.extend(numbered(0, 20))
        assert in_a_fork(lambda b=buffer: is_true(b.sample(50))) is True
    assert in_a_fork(lambda: is_true(in_ram[:]), lambda: in_ram.extend(numbered(20, 7))) is True
    read = in_a_fork(lambda: is_true(mapped[:]), lambda: mapped.extend(numbered(20, 7)))
    assert "parent process has written" in read
    assert "cannot write" in in_a_fork(lambda: mapped.extend(numbered(27, 5)))
    assert mapped[:]["x"].tolist() == list(range(7, 27)) and is_true(mapped[:])


def test_a_child_cannot_use_or_close_its_parents_workers():
    with TransformedEnv(ParallelEnv(2, lambda: Counting(9), workers=1)) as env:
        root = env.rand_action(env.reset())
        for use in lambda: env.step(root), env.reset, lambda: env.get_attr("t"):
            assert "belong to the parent" in in_a_fork(use)
        assert in_a_fork(env.close) is None
        assert env.step(root)["next", "observation"].tolist() == [[2], [2]]


FORKING_SCRIPT = """
import os, time
from pipeline.envs import ParallelEnv
from tests.toys import Counting

env = ParallelEnv(1, Counting)
if child := os.fork():
    print(child, *env.worker_pids, flush=True)
time.sleep(600)
"""


def test_a_child_does_not_keep_a_killed_parents_workers_alive():
    command = [sys.executable, "-c", FORKING_SCRIPT]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as parent:
        child, worker = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        parent.kill()
        try:
            assert_gone([worker])
        finally:
            child.kill()


def test_only_one_module_sets_the_interaction_type():
    """Without ``thread_local=True``, tensordict's function holds for every thread."""
    files = (ROOT / "pipeline").rglob("*.py")
    assert [file.name for file in files if "set_interaction_type(" in file.read_text()] == [
        "modes.py"
    ]
