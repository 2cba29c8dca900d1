"""A buffer fed with raw steps, against what live envs gave."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline import transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv
from pipeline.objectives import n_step_transitions
from pipeline.specs import Unbounded
from tests.toys import Counting, Opaque, Sampling, assert_same

KEY = "observation"
BOX = gym.spaces.Box(-2, 2, (2,), np.float32)


def noise():
    return Sampling(BOX, BOX)


BASES = {
    "one env": lambda: GymWrapper(noise()),
    "three envs": lambda: SerialEnv(3, lambda: GymWrapper(noise())),
    "fillers": lambda: GymWrapper(Opaque([noise] * 2)),
}
CHAINS = {
    "empty": lambda: [],
    "stack": lambda: [T.CatFrames(4, -1), T.RewardClipping(-0.5, 0.5)],
    "stack of stacks": lambda: [
        T.CatFrames(2, -1, padding="constant", padding_value=7),
        T.TimeMaxPool(T=2),
        T.CatFrames(3, -1, [KEY], [("deep", "stack")]),
    ],
    "actions and rewards": lambda: [
        T.LastAction(),
        T.ActionScaling(),
        T.CatFrames(2, -1, ["reward", "last_action"], ["rewards", "actions"]),
        T.InitTracker(),
    ],
    "pooled reward": lambda: [T.TimeMaxPool(["reward"], T=3)],
    "carried state": lambda: [
        T.TensorDictPrimer(hidden=Unbounded(2)),
        T.CatFrames(2, -1, "hidden"),
    ],
    "callable": lambda: [lambda d: d.set("sum", d[KEY] + d["reward"]), T.Exclude(KEY)],
    "late": lambda: [
        T.LastAction(),
        T.Delay(3, [KEY], ["action"]),
        T.CatFrames(3, -1, [KEY], padding="constant", padding_value=1),
    ],
    "unused counter": lambda: [T.StepCounter(), T.Exclude("step_count")],
}


def live_env(base, *chain):
    env = TransformedEnv(base, T.Compose(*chain), keep_raw=True)
    env.set_seed(0)
    return env


def rollout(env, steps):
    def policy(data):
        env.rand_action(data)
        if "hidden" in data:
            data["next", "hidden"] = data["action"] * 3
        return data

    return env.rollout(steps, policy, break_when_any_done=False, auto_reset=False)


def oldest_first(data):
    """Return a live rollout as a buffer orders it: by time, then by env, with no fillers."""
    data = data.exclude("raw")
    data = (data.transpose(0, 1) if data.ndim == 2 else data).reshape(-1)
    return data[data["valid"][:, 0]] if "valid" in data else data


def assert_like_live(read, live, **tolerances):
    assert_same(read.exclude("valid", "index", "weight"), live.exclude("valid"), **tolerances)


@pytest.mark.parametrize("n_step", [None, 3])
@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("chain", CHAINS)
def test_samples_equal_the_live_steps_across_rollouts_and_wrap_around(chain, base, n_step):
    env = live_env(BASES[base](), *CHAINS[chain]())
    buffer = ReplayBuffer(29, env.transform, alpha=1, n_step=n_step, gamma=n_step and 0.9, seed=0)
    parts = [rollout(env, steps) for steps in (1, 9, 2, 17, 11)]
    for number, part in enumerate(parts):
        buffer.extend(part["raw"], from_reset=number == 0)
    live = torch.cat(parts, -1).refine_names(..., "time")
    live = oldest_first(n_step_transitions(live, n_step, 0.9) if n_step else live)
    close = {"rtol": 1e-6, "atol": 1e-6} if n_step else {}

    batch = buffer.sample(400)
    assert (
        len(batch["index"].unique()) >= 29 - (5 if chain == "late" else 4) * env.batch_size.numel()
    )
    assert_like_live(batch, live[batch["index"]], **close)
    slices = buffer.sample_slices(20, 3)
    assert slices.names == [None, "time"]
    assert_like_live(slices, live[slices["index"]], **close)


def test_a_stack_starts_afresh_with_each_episode():
    env = live_env(GymWrapper(Counting(length=3)), T.CatFrames(3, -1))
    buffer = ReplayBuffer(10, env.transform)
    data = env.reset()
    for t in range(5):
        step, data = env.step_and_maybe_reset(env.rand_action(data))
        buffer.add(step["raw"], from_reset=t == 0)
    assert buffer[:][KEY].tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [11, 11, 11], [11, 11, 12]]
    assert buffer[2]["next", KEY].tolist() == [2, 3, 4]
    assert buffer[:]["valid"].all()
    assert buffer[:0][KEY].shape == (0, 3)


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_steps_after_a_gap_are_not_sampled_until_their_history_is_whole(alpha):
    env = live_env(GymWrapper(Counting(length=50)), T.CatFrames(3, -1))
    raw, buffer = rollout(env, 12)["raw"], ReplayBuffer(20, env.transform, alpha=alpha, seed=0)
    buffer.extend(raw[2:6])
    buffer.extend(raw[8:])
    assert buffer.sample(200)[KEY].unique(dim=0).tolist() == [
        [3, 4, 5],
        [4, 5, 6],
        [9, 10, 11],
        [10, 11, 12],
    ]
    assert buffer[:]["valid"][:, 0].tolist() == [False, False, True, True] * 2
    env.transform[0].N = 1
    assert buffer.sample(200)[KEY].unique().tolist() == [3, 4, 5, 6, 9, 10, 11, 12]


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_lone_steps_ask_for_time_and_one_whole_step_among_many_is_found(alpha):
    env = live_env(GymWrapper(Counting(length=5)), T.CatFrames(2, -1))
    raw, buffer = rollout(env, 2500)["raw"], ReplayBuffer(2000, env.transform, alpha=alpha, seed=0)
    for flat in raw[1::5], raw[3::5]:
        buffer.extend(flat.rename(None))
    with pytest.raises(ValueError, match='dimension named "time"'):
        buffer.sample(1)
    buffer.add(raw[0])
    assert buffer.sample(100)[KEY].tolist() == [[1, 1]] * 100


def test_old_steps_come_out_as_an_env_with_the_edited_chain_would_have_given_them():
    env = live_env(BASES["three envs"](), T.CatFrames(2, -1))
    buffer = ReplayBuffer(100, env.transform)
    buffer.extend(rollout(env, 20)["raw"], from_reset=True)
    buffer.sample(1)
    env.transform[0] = T.CatFrames(5, -1)
    env.transform.insert(0, T.ObservationNorm(1.0, 2.0, [KEY]))
    fresh = live_env(BASES["three envs"](), T.ObservationNorm(1.0, 2.0, [KEY]), T.CatFrames(5, -1))
    assert_like_live(buffer[:], oldest_first(rollout(fresh, 20)))
    buffer.transform = None
    assert buffer[:][KEY].shape == (60, 2)


def test_statistics_are_those_at_sampling_and_sampling_leaves_them_alone():
    env = live_env(GymWrapper(Counting(length=50)), norm := T.VecNorm())
    buffer = ReplayBuffer(10, env.transform)
    buffer.extend(rollout(env, 2)["raw"])
    early = env.transform.state_dict()

    def check(frames_seen):
        seen = torch.arange(1.0, frames_seen + 1)
        expected = (seen[:2] - seen.mean()) / seen.std(correction=0)
        torch.testing.assert_close(buffer[:][KEY][:, 0], expected)
        assert norm.statistics.count(KEY) == frames_seen

    check(3)
    rollout(env, 6)
    check(9)
    env.transform.load_state_dict(early)
    check(3)


def test_sampling_does_not_disturb_the_live_env():
    def run(sampling):
        env = live_env(BASES["three envs"](), T.VecNorm(), T.CatFrames(3, -1), T.RewardNorm())
        buffer, parts = ReplayBuffer(20, env.transform), []
        for _ in range(4):
            parts.append(rollout(env, 5))
            if sampling:
                buffer.extend(parts[-1]["raw"])
                buffer.sample(7).zero_()
        return torch.cat(parts, -1)

    assert_same(run(True), run(False))


def test_entries_of_a_sample_share_no_memory():
    env = live_env(GymWrapper(Counting()), T.Rename([KEY], ["copy"], create_copy=True))
    buffer = ReplayBuffer(5, env.transform)
    buffer.extend(rollout(env, 2)["raw"])
    batch = buffer[:]
    batch["copy"].zero_()
    assert batch[KEY].tolist() == [[1], [2]]


def test_a_copied_buffer_has_a_chain_of_its_own():
    env = live_env(GymWrapper(Counting()), T.CatFrames(2, -1))
    buffer = ReplayBuffer(5, env.transform)
    buffer.extend(rollout(env, 2)["raw"], from_reset=True)
    twin = copy.deepcopy(buffer)
    env.transform[0].N = 3
    assert twin[:][KEY].tolist() == [[1, 1], [1, 2]]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (T.RewardSum, "RewardSum at position 1"),
        (T.StepCounter, "StepCounter at position 1"),
        (lambda: T.Compose(T.StepCounter(3), T.Exclude("step_count")), "StepCounter at .* 1.0"),
    ],
)
def test_a_transform_with_no_bounded_window_is_refused_by_name(make, name):
    env = live_env(GymWrapper(Counting()), T.CatFrames(2, -1))
    raw, buffer = rollout(env, 2)["raw"], ReplayBuffer(5, env.transform)
    buffer.extend(raw)
    env.transform.append(make())
    for use in partial(buffer.sample, 1), partial(ReplayBuffer(5, env.transform).extend, raw):
        with pytest.raises(ValueError, match=f"{name}.*inner env"):
            use()
    env.transform.pop()
    assert buffer.sample(20)[KEY].unique(dim=0).tolist() == [[1, 1], [1, 2]]


def test_an_unbounded_transform_works_from_an_inner_env():
    inner = TransformedEnv(GymEnv("CartPole-v1"), T.Compose(T.RewardSum(), T.StepCounter(6)))
    env = live_env(inner, T.CatFrames(2, -1, [KEY]))
    live, buffer = rollout(env, 20), ReplayBuffer(20, env.transform)
    buffer.extend(live["raw"], from_reset=True)
    assert_like_live(buffer[:], oldest_first(live))


def test_data_that_has_been_through_the_chain_is_refused():
    env = live_env(GymWrapper(Counting()), T.VecNorm())
    with pytest.raises(ValueError, match=r'Give data\["raw"\]'):
        ReplayBuffer(5, env.transform).extend(rollout(env, 2))


def test_an_n_step_sample_stops_where_an_added_transform_ends_the_episode():
    class EndAtThree(T.Transform):
        def render(self, frame, state):
            return frame | {"terminated": frame["terminated"] | (frame[KEY] == 3)}

    raw = rollout(live_env(GymWrapper(Counting(length=9))), 5)["raw"]
    buffer = ReplayBuffer(5, EndAtThree([KEY], ["terminated"]), n_step=4, gamma=0.5)
    buffer.extend(raw)
    step = buffer[0]
    assert (step["next", KEY], step["next", "reward"], step["discount"]) == (3, 2, 0)


def test_a_chain_may_encode_the_stored_action():
    data = TensorDict({"x": [[1.0], [2.0]], "action": [2, 0], ("next", "x"): [[2.0], [3.0]]}, [2])
    chain = T.Compose(T.OneHotEncode(["action"], num_classes=3))
    buffer = ReplayBuffer(5, chain)
    buffer.extend(data)
    assert buffer[:]["action"].tolist() == [[0, 0, 1], [1, 0, 0]]
    chain.append(T.CatFrames(2, -1, ["x"]))
    with pytest.raises(ValueError, match="overwrites the action.*CatFrames"):
        buffer.sample(1)


def test_a_chain_runs_on_data_with_no_next_unless_it_has_history():
    buffer = ReplayBuffer(5, T.UnaryTransform(["x"], fn=torch.neg))
    buffer.extend(TensorDict({"x": [[1.0], [2.0]]}, [2]))
    with pytest.raises(ValueError, match='with "next"'):
        buffer.transform = T.CatFrames(2, -1)
    assert buffer[:]["x"].tolist() == [[-1], [-2]]


def test_the_dqn_example_runs():
    example = Path(__file__).parents[2] / "examples" / "dqn_cartpole.py"
    command = [sys.executable, example, "--steps", "1200"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert "Greedy return" in result.stdout
