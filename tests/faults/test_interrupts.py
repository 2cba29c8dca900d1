"""A signal handler that raises, at any instant, leaves each change whole or absent."""

import contextlib
import random
import signal
import time

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn.probabilistic import interaction_type

from pipeline import interrupts
from pipeline import transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv, check_env_specs
from pipeline.interrupts import uninterrupted
from tests.toys import Counting, assert_same

# Python drops what a handler raises inside a destructor. The loops below then just go on.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Stop(BaseException):
    pass


@pytest.fixture
def interrupt():
    """Return a function that calls ``work`` again and again, until a random instant."""
    instants, fired = random.Random(0), []

    def stop(number, frame):
        fired.append(number)
        raise Stop

    def repeat(work):  # Python 3.13.0 leaves a loop's jump back outside the "with" around it.
        while not fired:
            work()

    def run(work, within=0.001):
        fired.clear()
        with contextlib.suppress(Stop):
            signal.setitimer(signal.ITIMER_REAL, instants.uniform(1e-5, within))
            repeat(work)

    earlier = signal.signal(signal.SIGALRM, stop)
    yield run
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, earlier)


def numbered(start, count):
    """Return steps of five-step episodes, whose entries all follow from their number."""
    n = torch.arange(start, start + count)
    after = {"x": n + 1, "reward": 2.0 * n[:, None], "done": n[:, None] % 5 == 4}
    return TensorDict({"x": n, "action": -n, "next": after}, [count], names=["time"])


@pytest.mark.parametrize("size", [1, 3], ids=["add", "extend"])
def test_a_buffer_holds_whole_writes_and_saves_what_loads(interrupt, size, tmp_path):
    buffer, steps = ReplayBuffer(7, alpha=0.5), numbered(0, 30)
    writes = list(steps.unbind(0) if size == 1 else steps.split(size))
    write = buffer.add if size == 1 else buffer.extend

    def write_next():
        write(writes[(buffer.oldest_index + len(buffer)) % 30 // size])

    for _ in range(10):
        write_next()
    for _ in range(150):
        interrupt(write_next)
        buffer.save(tmp_path / "buffer.zip")
        held = ReplayBuffer.load(tmp_path / "buffer.zip")[:]
        assert (buffer.oldest_index + len(buffer)) % size == 0
        assert_same(held.exclude("index", "weight"), steps[held["index"] % 30])


def test_a_chain_is_edited_wholly_or_not_at_all(interrupt):
    env = TransformedEnv(GymEnv("CartPole-v1"), T.Compose(T.CatFrames(2, -1)))
    chain, spare = env.transform, T.CatFrames(3, -1)
    first = chain[0]

    def edit():
        chain[:] = [first] if len(chain) == 2 else [spare, first]
        assert env.specs
        first.N = 6 - first.N
        assert env.specs

    for _ in range(300):
        interrupt(edit)
        assert list(chain.children()) == list(chain)
        assert (spare.parent is not None) == (len(chain) == 2)
        assert env.reset()["observation"].shape == (4 * first.N * (3 if len(chain) == 2 else 1),)


def test_statistics_are_loaded_learned_and_reset_wholly(interrupt):
    def make():
        copy = T.Rename(["observation"], ["copy"], create_copy=True)
        return TransformedEnv(GymEnv("Pendulum-v1"), T.Compose(copy, T.VecNorm(), T.VecNorm()))

    env = SerialEnv(2, make)
    env.rollout(3)
    learned, inner = env.state_dict(), make()

    def counts(each):
        return [int(value) for name, value in each.state_dict().items() if name.endswith("count")]

    def load_and_forget():
        env.load_state_dict(learned)
        env.edit_transforms(lambda chain: chain.reset_stats())

    for _ in range(60):
        interrupt(load_and_forget, within=0.01)
        assert counts(env) in ([], [4] * 8)
    inner.reset()
    for _ in range(200):
        interrupt(lambda: inner.rollout(5))
        one, its_twin, two, another_twin = counts(inner)
        assert (one, two) == (its_twin, another_twin)


def test_gradients_and_the_interaction_type_are_as_they_were(interrupt):
    env = TransformedEnv(Counting(), T.Compose(T.UnaryTransform(fn=torch.neg), lambda data: data))
    data = env.rollout(1)
    for work in (
        lambda: env.rollout(1),
        lambda: env.rand_step(env.reset()),
        lambda: env.transform(data),
    ):
        for _ in range(500):
            interrupt(work)
            assert torch.is_grad_enabled() and interaction_type() is None


def test_workers_go_on_at_once_after_any_interrupt(interrupt):
    norm = T.VecNorm()

    def toggle(chain):
        chain.pop() if len(chain) > 1 else chain.append(T.CatFrames(2, -1))

    def make():
        return TransformedEnv(gym.make("CartPole-v1"), norm.shared_copy())

    with ParallelEnv(2, make, workers=2, timeout=10) as env:
        for _ in range(400):
            interrupt(lambda: env.rollout(20, break_when_any_done=False), within=0.003)
        for _ in range(30):
            interrupt(lambda: env.edit_transforms(toggle), within=0.02)
            check_env_specs(env, steps=1)
        norm.reset_stats()
        env.rollout(3)
        assert norm.statistics.count("observation") == 2 * 4


def test_a_wait_for_a_stuck_worker_can_be_interrupted(interrupt):
    class Slow(Counting):
        def step(self, action):
            time.sleep(600)

    with ParallelEnv(1, Slow, timeout=60) as env:
        root = env.rand_action(env.reset())
        with pytest.raises(Stop):  # Not the WorkerError of the timeout.
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            env.step(root)


def test_handlers_run_afterwards_and_are_put_back(monkeypatch):
    seen = []

    def handler(number, frame):
        seen.append("handled")

    @uninterrupted
    def work(times):
        for _ in range(times):
            signal.raise_signal(signal.SIGUSR1)
            time.sleep(0.02)
        seen.append("finished")

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        work(1)
        assert seen == ["finished", "handled"] and signal.getsignal(signal.SIGUSR1) is handler
        monkeypatch.setattr(interrupts, "_PATIENCE_SECONDS", 0.01)
        work(2)  # A signal that comes again after a while stops code that is stuck.
        assert seen[2:] == ["handled", "finished"]
    finally:
        signal.signal(signal.SIGUSR1, earlier)
