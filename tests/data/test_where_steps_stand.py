"""Raw steps say where they stand, so buffers and chains need not guess."""

import copy
import gc
import pickle
import random
from pathlib import Path

import pytest
import torch

from pipeline import transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv
from pipeline.objectives import n_step_transitions
from tests.data.test_buffer_chains import KEY, live_env, noise, rollout
from tests.toys import Counting, Opaque, assert_same

INDEX, MARKS = "index_in_episode", ("index_in_episode", "ended_by_chain")


def stacking(base, frames=3):
    return live_env(base, T.CatFrames(frames, -1))


def pair():
    return SerialEnv(2, [lambda: Counting(50), lambda: Counting(5, offset=100)])


def assert_all_whole_and_live(buffer, live):
    read = buffer[:]
    assert read["valid"].all()
    assert_same(read.exclude("valid"), live.exclude("raw", "valid"))


def test_short_rollouts_from_resets_can_all_be_drawn():
    env = stacking(Counting(50), 4)
    buffer, parts = ReplayBuffer(20, env.transform), [env.rollout(5) for _ in range(4)]
    for part in parts:
        buffer.extend(part["raw"])
    assert_all_whole_and_live(buffer, torch.cat(parts))


def test_the_steps_of_an_env_without_chains_are_raw_and_say_where_they_stand():
    plain, other = GymWrapper(Counting(50)), TransformedEnv(Counting(50), T.ObservationNorm(0, 2))
    other.rollout(2)
    stacks, doubled = ReplayBuffer(20, T.CatFrames(4, -1)), ReplayBuffer(20, other.transform)
    for _ in range(4):
        stacks.extend(data := plain.rollout(5))
    doubled.extend(data)
    assert stacks[:]["valid"].all() and doubled[:][KEY].equal(2 * data[KEY])
    with pytest.raises(ValueError, match="step 2 of its episode.*pad=True"):
        T.CatFrames(2, -1)(data[2:])


@pytest.mark.parametrize("seed", range(8))
def test_writers_that_take_turns_in_any_shape_keep_their_own_episodes(seed, tmp_path):
    pick, one = random.Random(seed), lambda: GymWrapper(noise())
    envs = [stacking(base) for base in (one(), one(), SerialEnv(2, one), SerialEnv(2, one))]
    for number, env in enumerate(envs):
        env.set_seed(100 * number)
    chain, expected = T.CatFrames(3, -1), []
    buffer = ReplayBuffer(500, chain)
    for _ in range(30):
        data = rollout(pick.choice(envs), pick.randint(1, 4))
        by_time = (data.transpose(0, 1) if data.ndim == 2 else data).reshape(-1).rename(None)
        form = pick.choice(["rollout", "flat", "flat by time", "steps", "merged"])
        expected.append(data.reshape(-1).rename(None) if form == "flat" else by_time)
        if form == "steps":
            for step in by_time["raw"]:
                buffer.add(step)
        elif form == "merged":
            (other := ReplayBuffer(8)).extend(data["raw"])
            buffer.merge(other)
        else:
            buffer.extend(data["raw"] if form == "rollout" else expected[-1]["raw"])
        if pick.random() < 0.1:
            buffer.save(tmp_path / "saved")
            buffer = ReplayBuffer.load(tmp_path / "saved", chain)
    assert_all_whole_and_live(buffer, torch.cat(expected))


def test_writers_that_take_turns_lose_only_the_oldest_steps_of_a_full_ring():
    envs = [stacking(Counting(1000, offset), 2) for offset in (0, 5000)]
    buffer = ReplayBuffer(8, envs[0].transform)
    for _ in range(20):
        for env in envs:
            buffer.extend(rollout(env, 2)["raw"])
    assert buffer[:]["valid"].flatten().tolist() == [False, True] * 2 + [True] * 4
    assert buffer[-4:][KEY].tolist() == [[38, 39], [39, 40], [5038, 5039], [5039, 5040]]


def test_a_step_that_two_episodes_could_lead_to_gets_the_history_of_neither():
    raw = rollout(stacking(Counting(50)), 3)["raw"]
    other, buffer = raw[:2].clone(), ReplayBuffer(9, T.CatFrames(3, -1))
    other[KEY][0] = 7
    for part in raw[:2], other, raw[:1], raw[2:]:
        buffer.extend(part)
    assert buffer[:]["valid"].flatten().tolist() == [True] * 5 + [False]


def test_an_index_outweighs_from_reset_and_an_equal_observation():
    raw, buffer = rollout(stacking(Counting(50)), 4)["raw"], ReplayBuffer(9, T.CatFrames(2, -1))
    buffer.extend(raw[1:2], from_reset=True)
    buffer.extend(raw[2:3].clone().set(INDEX, torch.tensor([[9]])))
    assert not buffer[:]["valid"].any()


@pytest.mark.parametrize("has_index", [True, False])
def test_a_flattened_rollout_keeps_its_n_step_rewards(has_index):
    raw = rollout(live_env(pair()), 8)["raw"]
    raw = raw if has_index else raw.exclude(*MARKS)
    buffer = ReplayBuffer(16, n_step=3, gamma=0.5)
    buffer.extend(raw.reshape(-1))
    assert buffer[0]["next", "reward"] == 1 + 2 / 2 + 3 / 4
    assert_same(buffer[:], n_step_transitions(raw, 3, 0.5).reshape(-1))


def test_flattened_rollouts_give_the_live_stacks_or_without_an_index_ask_for_time():
    env = stacking(pair())
    buffer, parts = ReplayBuffer(32, env.transform), [rollout(env, 8).reshape(-1) for _ in "ab"]
    with pytest.raises(ValueError, match="unflattened"):
        buffer.extend(parts[0]["raw"].exclude(*MARKS), from_reset=True)
    for part in parts:
        buffer.extend(part["raw"])
    assert_all_whole_and_live(buffer, torch.cat(parts))


def test_steps_with_and_without_marks_share_a_buffer(tmp_path):
    env = stacking(Counting(50))
    live, buffer = rollout(env, 6), ReplayBuffer(6, env.transform)
    buffer.extend(live["raw"][:2].exclude(*MARKS), from_reset=True)
    buffer.save(tmp_path / "saved")
    buffer = ReplayBuffer.load(tmp_path / "saved", env.transform, scratch_dir=tmp_path)
    buffer.extend(live["raw"][2:4])
    buffer.add(live["raw"][4].exclude(*MARKS))
    buffer.add(live["raw"][5])
    assert_all_whole_and_live(buffer, live)
    buffer.transform = None
    assert buffer[:][INDEX].flatten().tolist() == [-1, -1, 2, 3, -1, 5]


class WithoutEnvs(pickle.Unpickler):
    """A pickled env opens only in the release that wrote it."""

    class Dropped:
        def __init__(self, *arguments):
            pass

        def __setstate__(self, state):
            pass

    def find_class(self, module, name):
        of_its_plan = name in ("Plan", "Step", "Binding", "TransformNode")
        is_of_an_env = module.startswith("pipeline.envs") or of_its_plan
        return self.Dropped if is_of_an_env else super().find_class(module, name)


def test_a_buffer_and_a_rollout_that_were_pickled_before_the_index_go_on():
    with Path(__file__).with_name("env_and_buffer_v1.pickle").open("rb") as file:
        _, buffer, data = WithoutEnvs(file).load()
    env = TransformedEnv(Counting(3, offset=10), buffer.transform, keep_raw=True)
    assert env.transform(data["raw"])[KEY].tolist() == [[1, 1], [1, 2], [2, 3]]
    buffer.extend(env.rollout(1)["raw"], from_reset=True)
    env.transform = T.CatFrames(3, -1)
    buffer.extend(env.rollout(1)["raw"])
    assert buffer[2:][KEY].tolist() == [[1, 2, 3], [11, 11, 11], [21, 21, 21]]
    assert buffer[:]["valid"].all()


def test_a_file_from_before_the_index_takes_steps_that_have_one():
    buffer = ReplayBuffer.load(Path(__file__).with_name("buffer-v1.zip"))
    step = buffer[-1].select(*buffer._streams.storage.fields)
    buffer.add(step.set(INDEX, torch.tensor([0])))
    assert buffer[-2:][INDEX].flatten().tolist() == [-1, 0]


@pytest.mark.parametrize(
    "make", [T.VecNorm, lambda: T.CatFrames(2, -1), lambda: T.RewardScaling(0, 2)]
)
@pytest.mark.parametrize("keep_raw", [False, True])
def test_a_transformed_rollout_does_not_go_through_its_chain_again(make, keep_raw):
    env = TransformedEnv(Counting(50), make(), keep_raw=keep_raw)
    buffer, data = ReplayBuffer(9, env.transform), env.rollout(4)
    for use in buffer.extend, env.transform, lambda data: buffer.add(data[-1]):
        for given in data, data.exclude("raw"):
            with pytest.raises(ValueError, match="twice"):
                use(given)
    assert not len(buffer)


def test_steps_that_may_be_an_envs_output_need_raw_and_others_do_not():
    env = TransformedEnv(Counting(50), T.ObservationNorm(0, 2))
    plain = GymWrapper(Counting(50)).rollout(2).exclude(INDEX)
    ReplayBuffer(9, env.transform).extend(plain)  # The env has given out nothing yet.
    earlier = env.rollout(2)
    env.rollout(3)
    for chain in env.transform, env.transform.shared_copy():
        with pytest.raises(ValueError, match="raw=True"):
            ReplayBuffer(9, chain).extend(earlier)
    (buffer := ReplayBuffer(9, env.transform)).extend(plain, raw=True)
    assert buffer[:][KEY].tolist() == [[2], [4]]


def test_what_a_chain_made_of_a_dataset_is_refused_and_the_dataset_is_taken():
    chain, data = T.ObservationNorm(0, 2), GymWrapper(Counting()).rollout(2)
    buffer = ReplayBuffer(9, chain)
    with pytest.raises(ValueError, match="twice"):
        buffer.extend(chain(data))
    buffer.extend(data)
    assert buffer[:][KEY].tolist() == [[2], [4]]


def test_a_buffer_follows_the_chain_that_replaces_its_own_in_the_env():
    env = stacking(Counting(50), 2)
    old, buffer = env.transform, ReplayBuffer(9, env.transform)
    buffer.extend(rollout(env, 2)["raw"])
    twin, pinned = copy.deepcopy(buffer), copy.deepcopy(buffer)
    env.transform = T.CatFrames(5, -1)
    pinned.transform = old
    env.transform = T.CatFrames(3, -1)
    del env
    gc.collect()
    assert buffer[:][KEY].tolist() == [[1, 1, 1], [1, 1, 2]]
    assert twin[:][KEY].tolist() == pinned[:][KEY].tolist() == [[1, 1], [1, 2]]


@pytest.mark.parametrize("make", [lambda: T.CatFrames(3, -1), T.StepCounter, T.InitTracker])
def test_a_slice_from_the_middle_of_an_episode_is_refused(make):
    raw = rollout(live_env(pair()), 8)["raw"]
    for part in raw[:, 2:], raw[:, [0, 1, 3]].refine_names(None, "time"):
        with pytest.raises(ValueError, match="of its episode.*pad=True"):
            make()(part)


def test_pad_takes_a_slice_as_a_start_and_a_chain_without_history_needs_none():
    raw = rollout(live_env(Counting(50)), 4)["raw"][2:]
    assert T.CatFrames(2, -1)(raw, pad=True)[KEY].tolist() == [[3, 3], [3, 4]]
    assert T.ObservationNorm(0, 2)(raw)[KEY].tolist() == [[6], [8]]


@pytest.mark.parametrize("base", [pair, lambda: GymWrapper(Opaque([Counting] * 2))])
def test_joined_rollouts_from_resets_come_out_as_they_were_live(base):
    env = stacking(base())
    live = torch.cat([env.rollout(n, break_when_any_done=False) for n in (3, 1, 2, 4)], -1)
    assert_same(env.transform(live["raw"]), live.exclude("raw"))


@pytest.mark.parametrize("base", [pair, lambda: Counting(3)])
def test_a_copy_of_done_from_before_a_transform_that_ends_episodes_is_the_live_one(base):
    env = live_env(
        base(),
        T.Rename(["done"], ["early"], create_copy=True),
        T.TerminateTransform(lambda data: data[KEY] % 10 == 4),
        T.Rename(["done"], ["late"], create_copy=True),
    )
    live, buffer = rollout(env, 7), ReplayBuffer(20, env.transform)
    assert live["next", "late"].any()
    assert_same(env.transform(live["raw"]), live.exclude("raw"))
    buffer.extend(live["raw"])
    by_time = live.transpose(0, 1).reshape(-1) if live.ndim == 2 else live
    assert_same(buffer[:]["next"], by_time["next"])


def test_a_buffer_gives_a_condition_the_history_that_a_later_transform_removes():
    stop = T.TerminateTransform(lambda data: data["stack"][..., 0] == data["stack"][..., 2] - 1)
    raw = rollout(live_env(Counting(50)), 4)["raw"]
    chain = T.Compose(T.CatFrames(3, -1, [KEY], ["stack"]), stop, T.Exclude("stack"))
    (buffer := ReplayBuffer(4, chain)).extend(raw)
    assert buffer[:]["next", "done"].flatten().tolist() == [True, False, False, False]


def test_statistics_that_have_seen_nothing_are_refused_until_they_have():
    raw, norm = rollout(live_env(Counting(50)), 2)["raw"], T.VecNorm()
    (buffer := ReplayBuffer(4, norm)).extend(raw)
    for use in lambda: norm(raw), lambda: norm.frozen_copy()(raw), lambda: buffer.sample(1):
        with pytest.raises(ValueError, match="VecNorm has seen no 'observation'"):
            use()
    norm.statistics.update({KEY: raw[KEY]})
    for out in norm(raw), buffer[:]:
        torch.testing.assert_close(out[KEY], torch.tensor([[-1.0], [1.0]]))


@pytest.mark.parametrize("more", [[], [T.OneHotEncode(["action"], num_classes=2)]])
def test_a_buffers_seed_covers_its_noise_also_after_loading(more, tmp_path):
    raw = rollout(live_env(Counting(50)), 1)["raw"]

    def filled(seed):
        chain = T.Compose(T.AddNoise(1.0, [KEY]), *copy.deepcopy(more))
        (buffer := ReplayBuffer(1, chain, seed=seed)).extend(raw)
        return buffer

    buffer, state = filled(0), torch.get_rng_state()
    first = buffer.sample(8)[KEY]
    assert torch.get_rng_state().equal(state) and len(first.unique()) == 8
    assert filled(0).sample(8)[KEY].equal(first) and not filled(1).sample(8)[KEY].equal(first)
    buffer.save(tmp_path / "saved")
    loaded = ReplayBuffer.load(tmp_path / "saved", buffer.transform)
    assert_same(loaded.sample(8), buffer.sample(8))


def test_an_episodes_first_frame_has_one_noise_throughout_its_stack():
    chain = T.Compose(T.AddNoise(1.0), T.CatFrames(4, -1))
    (buffer := ReplayBuffer(2, chain)).extend(rollout(live_env(Counting(50)), 2)["raw"])
    assert [len(stack.unique()) for stack in buffer[:][KEY]] == [1, 2]


@pytest.mark.parametrize("make", [T.Delay, lambda n: T.Delay((0, n)), lambda n: T.TimeMaxPool(T=n)])
def test_a_sample_updates_a_long_history_no_more_often_than_a_short_one(make, monkeypatch):
    raw, counts = rollout(live_env(Counting(99)), 50)["raw"], []
    update = type(make(2)).update

    def counting(*args):
        counts[-1] += 1
        return update(*args)

    monkeypatch.setattr(type(make(2)), "update", counting)
    for length in 4, 40:
        (buffer := ReplayBuffer(50, make(length))).extend(raw)
        counts.append(0)
        buffer.sample(8)
    assert counts == [2, 2]
