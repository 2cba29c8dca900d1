"""Fitting a chain's statistics to recorded data, and RangeNorm."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import pipeline.transforms as T
from pipeline.data import ReplayBuffer, from_columns
from pipeline.engine.recorded.batches import Batches
from pipeline.envs import GymEnv, GymWrapper, ParallelEnv, TransformedEnv
from pipeline.errors import NonFiniteError
from tests.devices import cpu_and_gpu
from tests.toys import Opaque, assert_same
from tests.transforms.chains import Sampler

KEY = "observation"


def episodes(*observations, actions=None):
    """Each list has the observations of an episode, whose rewards count up from 1."""
    columns = {
        "obs": [[float(x)] for each in observations for x in each[:-1]],
        "next_obs": [[float(x)] for each in observations for x in each[1:]],
        "reward": [t for each in observations for t in range(1, len(each))],
        "terminated": [t == len(each) - 1 for each in observations for t in range(1, len(each))],
    }
    return from_columns(columns | {"action": actions or columns["obs"]})


def moments(norm, key=KEY):
    known = norm.statistics
    return known.count(key), known.mean(key).flatten().tolist(), known.var(key).flatten().tolist()


def unordered(data):
    flat = data.reshape(-1)
    flat.names = [None]
    return flat[torch.randperm(len(flat), generator=torch.Generator().manual_seed(0))]


def in_buffer(data, **options):
    (buffer := ReplayBuffer(data.numel(), **options)).extend(data)
    return buffer


def unmarked(data):
    return data.exclude("index_in_episode")


IN_ORDER = {
    "whole": lambda data: data,
    "no index": unmarked,
    "one step at a time": lambda data: data.split(1, -1),
    "cut, with no index": lambda data: unmarked(data).split(2, -1),
    "a buffer": in_buffer,
    "a buffer with no index": lambda data: in_buffer(unmarked(data)),
    "a loader": lambda data: torch.utils.data.DataLoader(
        data.split(3, -1), None, collate_fn=copy.copy
    ),
}
SHUFFLED = {
    "shuffled": lambda data: unordered(data).split(2),
    "shuffled, with no index": lambda data: unordered(unmarked(data)).split(2),
    "shuffled along time": lambda data: unordered(data).refine_names("time").split(7),
    "so, with no index": lambda data: unordered(unmarked(data)).refine_names("time"),
    "the last batch first": lambda data: data.split(2)[::-1],
    "each step alone, mixed": lambda data: unordered(data).refine_names("time").split(1),
    "shuffled into a buffer": lambda data: in_buffer(unordered(unmarked(data))),
}


@pytest.mark.parametrize("form", IN_ORDER | SHUFFLED)
def test_each_observation_counts_once_last_ones_included(form):
    data = (IN_ORDER | SHUFFLED)[form](episodes([1, 2, 3, 4], [10, 20], [5, 6, 7]))
    every = np.array([1, 2, 3, 4, 10, 20, 5, 6, 7])
    chain = T.Compose(
        T.VecNorm([KEY, "reward"], ["a", "b"], decay=0.5), T.RangeNorm([KEY], quantile=0)
    )
    for _ in range(2):  # A second fit replaces the first.
        chain.fit(data)
        assert_close(moments(chain[0]), (9.0, [every.mean()], [every.var()]), check_dtype=False)
        assert moments(chain[0], "reward")[:2] == (6, [pytest.approx(10 / 6)])
        assert (chain[1].low[KEY].item(), chain[1].high[KEY].item()) == (1, 20)
    assert chain[0].decay == 0.5


@pytest.mark.parametrize("part_bytes", [300, 2**26])
@pytest.mark.parametrize("form", IN_ORDER)
def test_a_fit_learns_what_a_live_env_does_from_the_same_steps(form, part_bytes, monkeypatch):
    def chain():
        return T.Compose(T.LastAction(), T.CatFrames(3, -1, [KEY]), T.VecNorm(), T.RewardNorm(0.9))

    monkeypatch.setattr(Batches, "part_bytes", part_bytes)
    env = TransformedEnv(GymEnv("CartPole-v1", num_envs=3), chain(), keep_raw=True)
    env.set_seed(0)
    raw = env.rollout(41, break_when_any_done=False)["raw"]
    assert raw["next", "done"].any() and not raw["next", "done"][:, -1].any()
    assert_same_state(chain().fit(IN_ORDER[form](raw)), env.transform)


def assert_same_state(one, other):
    assert_close(dict(one.state_dict()), dict(other.state_dict()))


def test_fillers_do_not_count():
    def chain():
        return T.Compose(T.CatFrames(2, -1, ["position"]), T.VecNorm(["position", "heat"]))

    env = TransformedEnv(GymWrapper(Opaque([Sampler] * 3)), chain(), keep_raw=True)
    env.set_seed(0)
    raw = env.rollout(30, break_when_any_done=False)["raw"]
    real = raw["valid"][..., 0]
    firsts = real & (raw["index_in_episode"][..., 0] == 0)
    heat = torch.cat([raw["heat"][firsts], raw["next", "heat"][real]]).double()
    for norm in chain().fit(raw.split(7, -1))[1], T.VecNorm(["heat"]).fit(raw):
        assert not real.all() and norm.statistics.count("heat") == len(heat)
        assert_close(norm.statistics.mean("heat"), heat.mean(0))


def test_a_first_observation_counts_even_if_its_episode_began_earlier():
    assert moments(T.VecNorm().fit(episodes([1, 2, 3, 4, 5])[1:].split(2)))[:2] == (4, [3.5])


def test_writers_may_take_turns():
    one, other = episodes([1, 2, 3, 4, 5]).split(2), episodes([11, 12, 13, 14, 15]).split(2)
    chain = T.Compose(T.CatFrames(2, -1), T.VecNorm()).fit([one[0], other[0], one[1], other[1]])
    assert moments(chain[1])[:2] == (10, [pytest.approx(7.2), 8])


def test_a_later_normaliser_is_fitted_on_the_final_output_of_the_earlier():
    data = episodes(list(range(100)), list(range(1000, 1100)))
    chain = T.Compose(T.VecNorm(), T.RangeNorm(quantile=0), T.VecNorm()).fit(data.split(10))
    every = torch.cat([torch.arange(100), torch.arange(1000, 1100)]).double()
    assert_close(
        chain[1].high[KEY][0], (1099 - every.mean()) / every.std(correction=0), atol=1e-6, rtol=0
    )
    assert moments(chain[2])[2] == [pytest.approx(float((every / 549.5).var(correction=0)))]


def test_a_frozen_transform_keeps_what_it_has_and_an_empty_one_is_fitted():
    kept, empty = T.VecNorm().fit(episodes([0, 2])).freeze(), T.VecNorm().freeze()
    T.Compose(kept, empty).fit(episodes([5, 9]))
    assert moments(kept) == (2, [1], [1]) and moments(empty)[1] == [pytest.approx(6)]
    assert kept.frozen and empty.frozen


def test_a_users_learn_is_fitted_too():
    class Largest(T.Transform):
        def __init__(self):
            super().__init__([KEY])
            self.register_buffer("most", torch.zeros(()))

        def learn(self, frame, state):
            self.most.copy_(self.most.maximum(frame[KEY].max()))

    assert Largest().fit(episodes([1, 2], [3, 9]).split(1)).most == 9


def test_data_without_next_or_rewards_fits_what_it_can():
    data = TensorDict(observation=torch.tensor([[1.0], [3.0]]), batch_size=[2])
    chain = T.Compose(T.VecNorm(), T.RewardNorm()).fit(data)
    assert moments(chain[0]) == (2, [2], [1]) and chain(data)[KEY].tolist() == [[-1], [1]]
    stacked = T.Compose(T.CatFrames(2, -1), T.VecNorm()).fit(data.refine_names("time"))
    assert moments(stacked[1])[:2] == (2, [1, 2])


def test_without_rewards_the_last_observations_still_count():
    data = episodes([1, 2, 6]).exclude(("next", "reward"))
    assert moments(T.Compose(T.RewardNorm(), T.VecNorm()).fit(data)[1])[:2] == (3, [3])
    with pytest.raises(KeyError, match="RewardSum at position 0 reads the reward"):
        T.Compose(T.RewardSum(), T.VecNorm()).fit(data)


def test_a_fit_is_an_edit_of_a_running_env_and_shows_in_its_buffer():
    env = TransformedEnv(GymEnv("Pendulum-v1"), T.VecNorm().freeze(), keep_raw=True)
    data = env.rollout(20)
    buffer = in_buffer(data["raw"], transform=env.transform)
    with pytest.raises(ValueError, match="came out of the chain's env"):
        env.transform.fit(data)
    env.transform.fit(buffer)
    every = torch.cat([data["raw", KEY][:1], data["raw", "next", KEY]])
    wanted = (every[-1] - every.mean(0)) / every.std(0, correction=0)
    assert_close(env.observe()[KEY], wanted, atol=1e-3, rtol=1e-3)
    assert_close(buffer[-1]["next", KEY], wanted, atol=1e-3, rtol=1e-3)


class Once:
    def __init__(self, data):
        self.batches = iter([data])

    def __iter__(self):
        yield from self.batches


def with_nan(data):
    data["next", KEY][4], data[KEY][5] = torch.nan, torch.nan
    return data.split(3)


BAD_DATA = {
    "a generator": (lambda data: iter([data]), TypeError, "read several times"),
    "read once": (Once, ValueError, "gave 7 steps, and then 0"),
    "nothing": (lambda data: data[:0], ValueError, "no steps"),
    "dicts": (lambda data: [data.to_dict()], TypeError, "must be a TensorDict"),
    "other keys": (lambda data: [data, data.exclude("action")], ValueError, "a later one"),
    "no order": (unordered, ValueError, 'CatFrames at position 1 needs .* "time"'),
    "no start": (lambda data: data[2:], ValueError, "Row 0 is step 2 .* pad=True"),
    "shuffled": (lambda data: unordered(data).refine_names("time"), ValueError, "unshuffled"),
    "a NaN": (with_nan, NonFiniteError, "'observation' is not finite: row 4 "),
}


@pytest.mark.parametrize("first", [T.VecNorm, T.RangeNorm])
@pytest.mark.parametrize("fault", BAD_DATA)
def test_bad_data_is_named_and_changes_nothing(fault, first):
    chain = T.Compose(first(), T.CatFrames(2, -1), T.VecNorm()).fit(episodes([7, 8, 9]))
    before, (spoil, error, message) = chain.clone(), BAD_DATA[fault]
    with pytest.raises(error, match=message):
        chain.fit(spoil(episodes(list(range(8)))))
    assert_same_state(chain, before)


def test_data_of_another_env_is_refused_by_a_chain_that_is_in_one():
    env = TransformedEnv(GymEnv("Pendulum-v1"), T.VecNorm())
    env.rollout(3)
    with pytest.raises(ValueError, match=r"does not fit the env .* Its VecNorm gets"):
        env.transform.fit(episodes([1, 2]))
    assert env.transform[0].statistics.count(KEY) == 4


def test_memory_holds_a_few_blocks_and_not_the_data(monkeypatch):
    class Stream:
        def __iter__(self):
            for seed in range(100):
                seen = np.random.default_rng(seed).normal(size=(2000, 32))
                ids = np.arange(2000) // 20
                yield from_columns({"obs": seen, "action": ids, "episode": ids})

    monkeypatch.setattr(Batches, "part_bytes", 2**20)
    chain = T.Compose(T.RangeNorm(), T.CatFrames(2, -1), T.VecNorm()).fit([next(iter(Stream()))])
    tracemalloc.start()
    chain.fit(Stream())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chain[2].statistics.count(KEY) == 200_000
    assert peak < 200_000 * 2 * 32 * 8 / 5


# RangeNorm.


@pytest.mark.parametrize("quantile", [0, 0.01, 0.3])
@pytest.mark.parametrize("size", [7, 5000])
def test_the_range_is_that_of_numpys_quantiles_in_any_batches(quantile, size):
    x = np.sort(np.random.default_rng(0).standard_cauchy((5000, 2, 3)), 0)[::-1].copy()
    norm = T.RangeNorm(quantile=quantile).fit(TensorDict(x=x, batch_size=[5000]).split(size))
    assert_close(norm.low["x"].numpy(), np.quantile(x, quantile, 0, method="higher"))
    assert_close(norm.high["x"].numpy(), -np.quantile(-x, quantile, 0, method="higher"))


def test_an_outlier_spoils_nothing_and_constant_or_rare_values_stay_finite():
    x = torch.stack([torch.arange(11.0), torch.full([11], 7.0), torch.zeros(11)], -1).double()
    x[-1, 0], x[5, 2] = 1e12, 4
    data = TensorDict(observation=x, action=x, batch_size=[11])
    norm = T.RangeNorm([KEY], in_keys_inv=["action"]).fit(data)
    out = norm(data, actions="env")
    for key in KEY, "action":
        assert out[key][[1, 5, 9]].tolist() == [[-1, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert (out[KEY].dtype, out["action"].dtype) == (torch.float32, torch.float64)
    assert_close(norm.inv(out)["action"], x)


def test_a_rare_value_has_its_scale_beside_an_outlier_and_a_huge_constant_gives_zero():
    x = torch.tensor([0, 1e20]).repeat(1000, 1).double()
    x[:4, 0] = torch.tensor([2, 2, 2, 1e9])
    data = TensorDict(x=x, batch_size=[1000])
    assert T.RangeNorm().fit(data)(data)["x"][[0, 5]].tolist() == [[1, 0], [0, 0]]


def narrow():
    """Fitted to torques from 0.5 to 1.5."""
    data = GymEnv("Pendulum-v1").rollout(5).set("action", torch.linspace(0.5, 1.5, 5)[:, None])
    return T.RangeNorm([KEY], in_keys_inv=["action"], quantile=0).fit(data)


def torques(env, *actions):
    env.transform.insert(0, T.LastAction())
    chosen = iter(actions)
    data = env.rollout(len(actions), lambda root: root.set("action", torch.tensor([next(chosen)])))
    return data["next", "last_action"].flatten().tolist()


def reloaded(norm):
    chain = T.from_config(T.to_config(norm))
    chain[0].load_state_dict(norm.state_dict())
    return chain


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, reloaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_live_env_gets_the_actions_back_within_its_bounds_and_learns_nothing(copied):
    env = TransformedEnv(GymEnv("Pendulum-v1"), copied(norm := narrow()))
    assert torques(env, -1.0, 1.0, -3.0, 50.0) == [0.5, 1.5, -0.5, 2]
    assert_same_state(env.transform[1], norm)


def test_with_a_clip_the_range_can_be_split_into_bins():
    norm = narrow()
    norm.clip = 1
    env = TransformedEnv(GymEnv("Pendulum-v1"), T.Compose(norm, T.ActionDiscretizer(2)))
    assert torques(env, 0, 1) == [0.75, 1.25]


def test_without_a_fit_it_runs_nowhere():
    env = TransformedEnv(GymEnv("Pendulum-v1"), T.RangeNorm(in_keys_inv=["action"]))
    data, shared = GymEnv("Pendulum-v1").rollout(9), env.transform.shared_copy()
    uses = [env.reset, lambda: env.transform(data, actions="env"), lambda: env.transform.inv(data)]
    for _ in range(2):
        for use in uses:
            with pytest.raises(ValueError, match=r"seen no 'action' yet. First call fit\(data\)"):
                use()
        shared.fit(data)
        assert all(use() is not None for use in uses)
        shared.reset_stats()


def test_a_second_fit_has_to_be_told_whose_the_actions_are():
    norm, data = (
        narrow(),
        GymEnv("Pendulum-v1").rollout(2).set("action", torch.tensor([[-1.0], [0]])),
    )
    for actions in None, "policy":
        with pytest.raises(ValueError, match='pass actions="env"'):
            norm.fit(data, actions=actions)
    assert norm.fit(data, actions="env").low["action"].item() == -1


def test_the_steps_of_its_own_env_are_not_taken_to_have_the_envs_actions():
    env = TransformedEnv(GymEnv("Pendulum-v1"), T.ActionScaling(), keep_raw=True)
    raw = env.rollout(3)["raw"].set("action", torch.tensor([[-0.5], [0], [0.5]]))
    as_envs = env.transform.inv(raw)
    env.transform.insert(0, norm := T.RangeNorm(in_keys_inv=["action"], quantile=0, clip=1))
    with pytest.raises(ValueError, match=r"chain.inv\(data\)"):
        env.transform.fit(raw)
    with pytest.raises(ValueError, match=r"chain.inv\(data\)"):
        T.Compose(norm.clone(), T.ActionChunk(2)).fit(raw)
    assert env.transform.fit(as_envs) and norm.high["action"].item() == 1


def test_statistics_of_actions_are_those_at_their_own_place_in_the_chain():
    env = GymEnv("Pendulum-v1")
    data = env.rollout(2).set("action", torch.tensor([[-1.0], [2.0]]))
    norm = T.RangeNorm(in_keys_inv=["action"], quantile=0)
    chain = T.Compose(T.ActionScaling(), norm, T.LastAction(), T.VecNorm(["last_action"]))
    with pytest.raises(ValueError, match="pass specs="):
        chain.fit(data)
    chain.fit(data, env.specs)
    assert (norm.low["action"].item(), norm.high["action"].item()) == (-0.5, 1)
    assert moments(chain[3], "last_action") == (3, [0], [pytest.approx(2 / 3)])
    inner = T.Compose(T.LastAction(), T.VecNorm(["last_action"]), T.ActionScaling())
    assert moments(inner.fit(data, env.specs)[1], "last_action")[1] == [pytest.approx(2 / 3)]
    assert moments(inner.fit(data, env.specs, actions="env")[1], "last_action")[1] == [
        pytest.approx(1 / 3)
    ]


def test_a_fit_reaches_the_copies_in_workers():
    norm = narrow()
    env = ParallelEnv(2, lambda: TransformedEnv(GymEnv("Pendulum-v1"), norm.shared_copy()))
    with env:
        before = env.reset(seed=0)[KEY]
        norm.fit(data := GymEnv("Pendulum-v1").rollout(50), actions="env")
        alone = TransformedEnv(GymEnv("Pendulum-v1"), norm.clone().fit(data, actions="env"))
        assert_close(env.reset(seed=0)[KEY][0], alone.reset(seed=0)[KEY])
        assert not before[0].equal(alone.reset(seed=0)[KEY])


@cpu_and_gpu()
def test_data_on_a_device_is_fitted_and_transformed_there(device):
    def chain():
        norm = T.RangeNorm([KEY], in_keys_inv=["action"], quantile=0)
        return T.Compose(norm, T.CatFrames(2, -1), T.VecNorm(), T.ActionChunk(2))

    data = episodes([1, 2, 3, 4], [10, 20]).apply(
        lambda x: x.float() if x.is_floating_point() else x
    )
    there = chain().fit(data.to(device).split(3))(data.to(device))
    assert there["action"].device.type == torch.device(device).type
    assert_same(there.cpu(), chain().fit(data)(data).cpu())


@pytest.mark.parametrize("quantile", [-0.1, 0.5, 99, float("nan"), "0.01"])
def test_a_quantile_that_is_none_is_refused(quantile):
    with pytest.raises((TypeError, ValueError), match="quantile"):
        T.RangeNorm(quantile=quantile)
