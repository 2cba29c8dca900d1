"""Bad values stay out of statistics and simulators, and are reported although nothing waits."""

import math

import gymnasium as gym
import pytest
import torch

from pipeline import transforms as T
from pipeline.engine import faults
from pipeline.envs import GymWrapper, TensorEnv, TransformedEnv
from pipeline.errors import EnvStateError, NonFiniteError
from pipeline.specs import Unbounded
from tests.devices import without_warnings
from tests.tensor_toys import Counters, Scripted, on_tensors, play
from tests.toys import Counting
from tests.transforms.chains import Sampler


class SlowDevice:
    """Stands in for the events of a GPU whose copies arrive only once the host waits for them."""

    def __init__(self):
        self.waits, self.is_idle = 0, False

    def query(self):
        return self.is_idle

    def synchronize(self):
        self.waits += 1


@pytest.fixture
def slow_device(monkeypatch):
    device = SlowDevice()
    monkeypatch.setattr(faults, "send_to_host", lambda flags: (flags, device))
    return device


def poisoned(*transforms):
    return on_tensors(TransformedEnv(TensorEnv(Counters(poison=2)), T.Compose(*transforms)))


@pytest.mark.parametrize("poison", [3, 11], ids=["in a step", "in a reset"])
@pytest.mark.parametrize("kind", [T.VecNorm, T.FiniteTensorDictCheck])
def test_a_nan_raises_with_its_key_and_row_by_the_end_of_the_rollout(make, kind, poison):
    env = make(kind(), norm := T.VecNorm(), poison=poison)
    with pytest.raises(NonFiniteError, match="'observation' is not finite: row 1"):
        play(env, 6)
    assert norm.statistics.mean("observation").isfinite().all()
    with pytest.raises(EnvStateError, match="Call reset"):
        env.observe()
    env.set_attr("poison", env.get_attr("poison") * 0)
    assert play(env, 1, auto_reset=False)["next", "observation"].isfinite().all()


def test_a_late_fault_never_enters_statistics_and_is_the_first_to_be_raised(slow_device):
    env = poisoned(norm := T.VecNorm())

    def policy(root):  # It turns the NaN into an invalid action one step later.
        return root.set("action", root["observation"])

    with pytest.raises(NonFiniteError, match="'observation' is not finite: row 1"):
        env.rollout(2, policy, break_when_any_done=False)
    # Row 1 loses its NaN, and then the frame after its invalid action.
    assert norm.statistics.count("observation") == 4
    assert norm.statistics.mean("observation").item() == (1 + 2 + 3 + 1) / 4
    assert env.get_attr("last_action")[1].tolist() == [0]


@pytest.mark.parametrize("ask", ["state_dict", "close", "reset", "rand_step"])
def test_steps_by_hand_never_wait_but_saving_and_closing_do(slow_device, ask):
    env = poisoned(T.VecNorm())
    env.rand_step(env.reset())
    assert slow_device.waits == 0
    slow_device.is_idle = ask == "rand_step"
    with pytest.raises(NonFiniteError, match="row 1"):
        getattr(env, ask)()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (("action", "gear"), torch.tensor([0, 3, 0]), "'gear'.* is outside its spec.*row 1"),
        (("action", "gear"), torch.tensor([0, 0, -1]), "'gear'.* is outside its spec.*row 2"),
        (("action", "turn"), torch.tensor([[math.inf], [0], [0]]), "'turn'.* infinity.*row 0"),
        (("action", "push"), torch.tensor([[0, 1e300]] * 3, dtype=float), "'push'.* infinity"),
    ],
)
def test_an_invalid_action_raises_and_reaches_no_statistics(key, value, message):
    norm = T.VecNorm([key], ["seen"])
    env = on_tensors(TransformedEnv(TensorEnv(Scripted(Sampler())), norm))
    with pytest.raises(ValueError, match=message):
        env.step(env.rand_action(env.reset()).set(key, value))
    assert norm.statistics.count(key) == (0 if key[1] == "push" else 2)


@pytest.mark.parametrize("action", [[1, 1], [0, 0], [0.5, 0.5], [2, -1]])
def test_a_simulator_never_gets_what_is_not_a_one_hot(action):
    simulator = Counting()
    env = on_tensors(TransformedEnv(GymWrapper(simulator, categorical_action_encoding=False)))
    with pytest.raises(ValueError, match="'action' is outside its spec"):
        env.step(env.reset().set("action", torch.tensor(action)))
    assert simulator.actions[0] in simulator.action_space


def test_an_action_of_the_wrong_shape_or_kind_raises_before_anything_moves(make):
    env = make()
    root = env.reset()
    with pytest.raises(ValueError, match=r"must have shape \(2, 1\)"):
        env.step(root.set("action", torch.zeros(2, 3)))
    step = env.step(root.set("action", torch.zeros(2, 1, dtype=torch.float64)))
    assert step["next", "observation"].tolist() == [[2], [2]]


def test_an_index_out_of_range_is_flagged_and_not_looked_up():
    chain = T.Compose(T.DTypeCastTransform(torch.float32, torch.int64, ["observation"]))
    env = on_tensors(TransformedEnv(TensorEnv(Counters()), chain))
    chain.append(T.Embed(torch.eye(5)))
    with pytest.raises(
        IndexError, match="Embed of .'observation'. takes integers from 0 to 4.*row 0"
    ):
        play(env, 3)


def test_a_value_that_its_space_cannot_hold_is_an_error():
    class Halves(Counters):
        single_observation_space = gym.spaces.Box(0, 99, (1,), int)

        def observe(self):
            return super().observe() / 2

    for env in TensorEnv(Halves()), on_tensors(TensorEnv(Halves())):
        with pytest.raises(ValueError, match="'observation' a value that torch.int64 cannot hold"):
            env.reset()


class Flagging(T.Transform):
    def __init__(self, out_keys, **flags):
        super().__init__([], out_keys)
        self.flags = flags

    def render(self, frame, state):
        later = ~frame["_first"]
        return frame | {name: later & value for name, value in self.flags.items()}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Flagging([], truncated=True), "changed 'truncated'. Add it to its out_keys"),
        (Flagging(["done"], done=True), 'changed "done" alone'),
        (Flagging(["terminated"], terminated=False), "cleared the done flags"),
    ],
)
def test_flags_are_held_to_the_same_rules_as_on_the_host(make, transform, message):
    with pytest.raises(ValueError, match=message):
        play(make(transform.clone()), 3)


def statistics_of(decay=1.0):
    norm = T.VecNorm(decay=decay)
    TransformedEnv(TensorEnv(Counters()), norm).observation_spec  # noqa: B018
    return norm.statistics


def test_a_mask_chooses_samples_and_an_empty_one_applies_no_decay():
    statistics, samples = statistics_of(decay=0.5), torch.tensor([[1], [math.nan], [3]])
    nothing = torch.zeros(3, 1, dtype=torch.bool)
    statistics.update({"observation": samples}, nothing)
    assert (statistics.count("observation"), statistics.var("observation").item()) == (0, 1)
    statistics.update({"observation": samples}, torch.tensor([True, False, True]))
    statistics.update({"observation": samples}, nothing)
    assert (statistics.count("observation"), statistics.mean("observation").item()) == (2, 2)
    with pytest.raises(NonFiniteError, match="row 1"):
        statistics.update({"observation": samples}, ~nothing)
    with pytest.raises(ValueError, match=r"one bool for each sample.*\(3, 1\)"):
        statistics.update({"observation": samples}, nothing[:2])


class Pooling(T.Transform):
    """Learns from the mean of the rows, so a row that should not count would show."""

    def __init__(self):
        super().__init__(["observation"], [])
        self.statistics = T.Statistics()

    def transform_specs(self, specs):
        return specs.with_entry("observation", Unbounded(1, specs["observation"].device))

    def learn(self, frame, state):
        self.statistics.update({"observation": frame["observation"].reshape(-1, 1).mean(0)})


@pytest.mark.filterwarnings("ignore:learn of the Pooling")
def test_a_learn_without_a_mask_gets_only_the_rows_that_count(make):
    play(make(pooling := Pooling()), 4)
    means = [1, 2, 3, 11, (12 + 4) / 2, 11, (13 + 12) / 2]
    assert pooling.statistics.count("observation") == len(means)
    assert pooling.statistics.mean("observation").item() == pytest.approx(sum(means) / len(means))


def test_a_learn_without_a_mask_is_named_in_a_warning():
    with pytest.warns(UserWarning, match="learn of the Pooling at position 0 takes no mask"):
        play(on_tensors(TransformedEnv(TensorEnv(Counters()), Pooling())), 1)


class Masked(Pooling):
    def learn(self, frame, state, mask):
        self.statistics.update({"observation": frame["observation"]}, mask)


@without_warnings
def test_a_learn_with_a_mask_runs_everywhere_without_a_warning(make):
    play(make(masked := Masked()), 3)
    assert masked.statistics.count("observation") == 9
    assert masked.statistics.mean("observation").item() == pytest.approx((29 + 10) / 9)
