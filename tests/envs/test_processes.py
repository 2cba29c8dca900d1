"""ParallelEnv's processes, and Ray's, as the operating system sees them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from retry.api import retry_call

from pipeline.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv
from pipeline.train import evaluate
from pipeline.transforms import Compose, VecNorm
from tests.toys import Counting, assert_same

ROOT = Path(__file__).parents[2]

SCRIPT = """
import multiprocessing, sys, time
import gymnasium as gym
from pipeline.envs import ParallelEnv

class Stuck(gym.Wrapper):
    def step(self, action):
        print("stepping", flush=True)
        time.sleep(600)

multiprocessing.set_start_method("spawn")
env = ParallelEnv(1, lambda: Stuck(gym.make("CartPole-v1")))
env.rollout(1)
"""


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A run that a shell started in the background ignores Ctrl-C, and so would its children."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def assert_gone(processes):
    def check():
        for process in processes:
            assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

    retry_call(check, exceptions=(AssertionError, psutil.NoSuchProcess), tries=100, delay=0.1)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_a_stuck_worker_does_not_outlive_its_parent(how, tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "main.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert parent.stdout.readline() == b"stepping\n"
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(how)
        parent.wait(30)
    assert len(workers) == 1
    assert_gone(workers)


def test_idle_workers_rest_and_close_leaves_nothing(tmp_path):
    class Closing(Counting):
        def close(self):
            (tmp_path / "closed").touch()

    gym.register("Closing-v0", Closing)

    def named_memory(process):  # Other tests make and delete such files meanwhile.
        return {Path(m.path) for m in process.memory_maps() if m.path.startswith("/dev/shm/")}

    me = psutil.Process()
    files, earlier = me.num_fds(), named_memory(me)
    try:
        with ParallelEnv(1, lambda: GymEnv("Closing-v0"), workers=8) as env:
            env.rollout(5)
            (worker,) = map(psutil.Process, env.worker_pids)
            time.sleep(0.2)
            used = worker.cpu_times()
            time.sleep(0.5)
            assert worker.cpu_times() == used
            assert worker.num_threads() == 1
            shared = (named_memory(me) | named_memory(worker)) - earlier
    finally:
        del gym.registry["Closing-v0"]
    assert not worker.is_running() and (tmp_path / "closed").exists()
    assert me.num_fds() == files and not any(path.exists() for path in shared)


def test_the_env_is_usable_after_ctrl_c_in_a_step():
    parent = os.getpid()

    class Interrupting(Counting):
        def step(self, action):
            if self.episode == 0:
                os.kill(parent, signal.SIGINT)
                time.sleep(0.3)
            return super().step(action)

    with ParallelEnv(1, Interrupting) as env:
        with pytest.raises(KeyboardInterrupt):
            env.rollout(1)
        assert env.rollout(5)["next", "observation"].tolist() == [[[12], [13]]]


def test_a_stuck_worker_raises_after_the_timeout():
    class Stuck(Counting):
        def step(self, action):
            time.sleep(600)

    env = ParallelEnv(1, Stuck, timeout=1)
    worker = psutil.Process(env.worker_pids[0])
    with pytest.raises(TimeoutError, match="env 0.*timeout=1"):
        env.rollout(1)
    assert not worker.is_running()


def test_envs_whose_specs_differ_are_refused_at_the_start():
    before = psutil.Process().children()
    with pytest.raises(ValueError, match=r"'action' is Categorical\(n=2.*Categorical\(n=3"):
        ParallelEnv(2, [Counting, lambda: Counting(action_space=gym.spaces.Discrete(3))], 2)
    assert set(psutil.Process().children()) <= set(before)


def test_vector_envs_with_fillers_run_in_workers():
    results = []
    for kind, settings in (SerialEnv, {}), (ParallelEnv, {"workers": 1}):
        with kind(2, lambda: gym.make_vec("CartPole-v1", 3), **settings) as env:
            env.set_seed(0)
            results.append(env.rollout(40, break_when_any_done=False))
    assert not results[0]["valid"].all()
    assert_same(*results)


RAY_SCRIPT = """
import psutil, ray, signal
from ray._private.runtime_env import uv_runtime_env_hook as uv
from pipeline.envs import RayEnv
from tests.toys import Counting

signal.signal(signal.SIGTERM, own := lambda *_: None)
uv._get_uv_run_cmdline, uv.hook = lambda: ["uv", "run"], None  # The hook would upload the folder.
for _ in range(2):
    with RayEnv(1, Counting) as env:
        assert env.rollout(5)["observation"].tolist() == [[[1], [2]]]
        assert signal.getsignal(signal.SIGTERM) is own
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert any(process.name() == "gcs_server" for process in family)
        hosts = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
        assert hosts and all(host.endswith("127.0.0.1") for host in hosts), hosts
    assert not ray.is_initialized()
"""


OTHER_RAY_SCRIPT = """
from pipeline.envs.batches import cluster

cluster.join()
print("running", flush=True)
input()
cluster.leave()
"""


@pytest.mark.slow
def test_ray_env_starts_its_own_cluster_on_loopback_and_leaves_nothing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    options = {"cwd": ROOT, "env": environment | {"HOME": str(tmp_path)}}
    command, pipe = [sys.executable, "-c"], subprocess.PIPE
    with subprocess.Popen(
        [*command, OTHER_RAY_SCRIPT], stdin=pipe, stdout=pipe, **options
    ) as other:
        assert other.stdout.readline() == b"running\n"
        try:  # It must not join the other script's cluster, which may stop at any time.
            subprocess.run([*command, RAY_SCRIPT], check=True, timeout=240, **options)
        finally:
            other.communicate(b"\n", timeout=60)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_ray_env_spans_two_nodes_and_outlives_the_loss_of_one(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    # In a folder of its own, where no other RayEnv finds the address. Sockets need a short path.
    with tempfile.TemporaryDirectory() as private:
        command = [sys.executable, "-m", "tests.envs.on_two_nodes", tmp_path]
        environment |= {"RAY_TMPDIR": private}
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=400)


def test_a_worker_that_dies_between_learning_and_replying_leaves_the_statistics_exact():
    norm = VecNorm("observation", "z")

    def dies_on(data):
        if data["observation"].item() == 103:
            os.kill(os.getpid(), signal.SIGKILL)
        return data

    def make(offset):
        return TransformedEnv(Counting(50, offset), Compose(norm.shared_copy(), dies_on))

    env = ParallelEnv(2, [lambda: make(0), lambda: make(100)], 2, restart=True)
    with env, pytest.warns(RuntimeWarning, match="env 1.*restarted"):
        env.rollout(3, break_when_any_done=False)
    delivered = np.array([1, 2, 3, 4, 101, 102, 101, 102])
    assert norm.statistics.count("observation") == len(delivered)
    assert norm.statistics.var("observation").item() == pytest.approx(delivered.var(), 1e-12)


def test_a_frozen_copy_in_a_worker_stays_frozen_when_the_original_thaws():
    norm = VecNorm().freeze()
    makers = [lambda f=f: TransformedEnv(Counting(), norm.shared_copy(f)) for f in (True, None)]
    with ParallelEnv(2, makers, workers=1) as env:
        norm.unfreeze()
        env.reset()
        assert norm.statistics.count("observation") == 1
        evaluate(env, env.rand_action)
        assert norm.statistics.count("observation") == 1
        env.reset()
        assert norm.statistics.count("observation") == 2
