"""Noise, lag, inertia and the ends of episodes, worked out by hand under both executors."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline.transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, GymWrapper, ParallelEnv, SerialEnv, TensorEnv, TransformedEnv
from pipeline.testing import BrokenLawError, check_transform
from tests.tensor_toys import DISABLED, MODES, NEXT_STEP, Counters, on_tensors, play
from tests.toys import Counting, Opaque, assert_same

EXECUTORS = {
    "host": lambda env: env,
    "tensor": on_tensors,
    "compiled": lambda env: env.compile(backend="eager"),
}
WIDE = gym.spaces.Box(-100, 100, (1,))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=EXECUTORS)
def around(request):
    def build(base, *members):
        return EXECUTORS[request.param](TransformedEnv(base, T.Compose(*members), keep_raw=True))

    return build


def act(env, actions, **options):
    values = iter(actions)

    def policy(root):
        spec = env.action_spec
        return root.set("action", torch.full(spec.shape, next(values), dtype=spec.dtype))

    return env.rollout(len(actions), policy, break_when_any_done=False, **options)


def got(simulator):
    return np.ravel(simulator.actions).tolist()


def crowd(rows=4000, length=4, **options):
    return TensorEnv(Counters(lengths=[length] * rows, **options))


def test_delayed_observations_start_as_the_first_frame(around):
    data = play(around(Counting(length=4), T.Delay(2)), 7)
    assert data["observation"].flatten().tolist() == [1, 1, 1, 2, 11, 11, 11]
    assert data["next", "observation"].flatten().tolist() == [1, 1, 2, 3, 11, 11, 12]


@pytest.mark.parametrize(("low", "high", "rest"), [(-9, 9, 0), (1, 9, 1)])
@pytest.mark.parametrize("clipped", [False, True])
def test_delayed_actions_start_as_the_valid_one_nearest_zero(around, low, high, rest, clipped):
    simulator = Counting(length=4, action_space=gym.spaces.Box(low, high, (1,)))
    env = around(simulator, *[T.ActionClip()] * clipped, T.Delay(2, in_keys_inv=["action"]))
    data = act(env, range(2, 9))
    assert got(simulator) == [rest, rest, 2, 3, rest, rest, 6]
    assert data["action"].flatten().tolist() == list(range(2, 9))


def test_a_delayed_one_hot_starts_as_the_first_choice():
    simulator = Counting(length=9, action_space=gym.spaces.Discrete(3))
    base = GymWrapper(simulator, categorical_action_encoding=False)
    env = TransformedEnv(base, T.Delay(1, in_keys_inv=["action"]))
    env.rollout(2, lambda root: root.set("action", torch.tensor([0, 0, 1])))
    assert got(simulator) == [0, 2]


def test_each_episode_of_each_row_draws_its_own_lag(around):
    data = play(around(crowd(), T.Delay((1, 3))), 8)
    lags = (data["raw", "next", "observation"] - data["next", "observation"])[..., 0]
    first, second = lags[:, 3], lags[:, 7]
    assert first.long().bincount()[1:].div(4000).tolist() == pytest.approx([1 / 3] * 3, abs=0.03)
    assert (first == second).float().mean() == pytest.approx(1 / 3, abs=0.03)
    assert lags[:, :4].equal(first[:, None].minimum(torch.arange(1.0, 5)))


def test_smoothing_is_a_low_pass_filter_that_starts_at_rest(around):
    simulator = Counting(length=3, action_space=WIDE)
    env = around(simulator, smoothing := T.ActionSmoothing(0.25))
    act(env, [16, 16, 0, 8])
    smoothing.alpha = 0.5
    act(env, [8], auto_reset=False)
    assert got(simulator) == [4, 7, 5.25, 2, 5]


def test_a_sticky_action_repeats_what_the_env_got_last(around):
    env = around(crowd(), T.LastAction(), T.StickyAction(0.25))
    env.set_seed(0)
    sent = act(env, [0.1, 0.2, 0.3, 0.4, 0.5])["next", "last_action"][..., 0].mul(10).round()
    assert (sent[:, 0] == 1).all() and (sent[:, 4] == 5).all()
    shares = sent[:, 2].long().bincount()[1:] / 4000
    assert shares.tolist() == pytest.approx([1 / 16, 3 / 16, 3 / 4], abs=0.02)


@pytest.mark.parametrize("distribution", ["gaussian", "uniform"])
def test_noise_is_new_at_each_step_and_bias_at_each_episode(around, distribution):
    noise = T.AddNoise(0.3, bias_std=0.4, distribution=distribution)
    data = play(around(crowd(), noise), 8)
    errors = (data["observation"] - data["raw", "observation"])[..., 0]
    same_episode = torch.block_diag(torch.ones(4, 4), torch.ones(4, 4))
    torch.testing.assert_close(
        errors.T.cov(), 0.09 * torch.eye(8) + 0.16 * same_episode, atol=0.02, rtol=0
    )
    assert errors.mean().abs() < 0.02
    assert (errors.abs().max() < 0.7 * 3**0.5) == (distribution == "uniform")
    assert data["next", "observation"][:, :3].equal(data["observation"][:, 1:4])


def test_noise_on_actions_saturates_at_their_bounds(around):
    env = around(crowd(), T.LastAction(), T.AddNoise([0.1], in_keys_inv=["action"]))
    env.set_seed(0)
    sent = act(env, [0.0, 1.0, 3.0])["next", "last_action"][..., 0]
    assert sent[:, 0].std() == pytest.approx(0.1, abs=0.01)
    assert sent.amax(0)[1:].tolist() == [1, 3] and sent[:, 1].min() < 0.8


def noisy(base):
    return TransformedEnv(base, T.AddNoise(1.0))


def test_randomness_repeats_with_the_seed_and_leaves_the_global_stream_alone(around):
    state = torch.get_rng_state()
    runs = []
    for seed in 1, 1, 2:
        env = around(SerialEnv(2, Counting), T.AddNoise(1.0), T.StickyAction(0.5))
        env.set_seed(seed)
        runs.append(env.rollout(5, break_when_any_done=False)["observation"])
    assert runs[0].equal(runs[1]) and not runs[0].equal(runs[2])
    assert torch.get_rng_state().equal(state) and env.observe()["observation"].equal(
        env.observe()["observation"]
    )


def test_no_two_chains_of_one_env_draw_the_same_numbers():
    inner = TransformedEnv(Counting(), T.AddNoise(1.0, ["observation"], out_keys=["inner"]))
    root = TransformedEnv(inner, T.AddNoise(1.0, ["observation"])).reset(seed=0)
    assert root["inner"] != root["observation"]
    serial = SerialEnv(2, lambda: noisy(Counting()))
    with ParallelEnv(2, lambda: noisy(Counting()), workers=2) as workers:
        assert workers.reset()["observation"].unique().numel() == 2
        serial.reset()
        assert_same(workers.reset(seed=3), serial.reset(seed=3))


def test_a_pickled_env_goes_on_with_the_same_numbers():
    env = noisy(Counting(length=9))
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    assert_same(twin.rand_step(), env.rand_step())


def test_a_schedule_of_noise_keeps_the_history_after_it(around):
    env = around(Counting(length=9), noise := T.AddNoise(0.0), T.CatFrames(3, -1))
    play(env, 2)
    noise.std = 1e-9
    assert env.observe()["observation"].tolist() == [1, 2, 3]


def test_an_edit_shows_the_last_action_as_it_was_mapped(around):
    simulator = Counting(length=9, action_space=WIDE)
    members = T.ActionClip(), T.LastAction(), T.Delay(1, in_keys_inv=["action"])
    env = around(simulator, *members)
    act(env, [1, 2, 3])
    for member in T.StepCounter(), T.ActionSmoothing(0.5):
        env.transform.append(member)
        assert env.observe()["last_action"].item() == 2
    act(env, [5, 5], auto_reset=False)
    assert got(simulator) == [0, 1, 2, 3, 4]


class Residual(T.Transform):
    """Adds the observation to the action, and jitters it by a number of its own drawing."""

    history = 0

    def __init__(self, jitter=0.0):
        super().__init__(["observation"], [], ["action"])
        self.jitter = jitter

    def count_draws(self, specs):
        return int(self.jitter > 0)

    def update(self, frame, state, draws=0):
        return {"base": frame["observation"] + self.jitter * draws}

    def inverse(self, frame, state):
        return frame | {"action": (frame["action"] + state["base"]).clamp(-100, 100)}


def test_a_users_inverse_gets_its_state_and_its_draws(around):
    simulator = Counting(action_space=WIDE)
    env = around(simulator, residual := Residual())
    act(env, [0.5] * 3)
    residual.jitter = 0.25
    act(env, [0.0], auto_reset=False)
    assert got(simulator)[:3] == [1.5, 2.5, 11.5] and 12 < got(simulator)[3] < 12.25


def test_the_laws_see_through_an_inverse_with_memory():
    check_transform(Residual(0.1), Counting(action_space=WIDE))

    class Accumulating(Residual):
        def update(self, frame, state):
            return {"base": frame["action"] * 0 if state is None else frame["action"]}

        def inverse(self, frame, state):
            return frame | {"action": frame["action"] + state["base"]}

    with pytest.raises(BrokenLawError, match="Law 5"):
        check_transform(Accumulating(), Counting(action_space=WIDE))


def test_an_inverse_with_another_optional_argument_gets_no_state():
    class Scaled(T.Transform):
        def inverse(self, frame, factor=2):
            return {"action": frame["action"] * factor}

    act(TransformedEnv(simulator := Counting(action_space=WIDE), Scaled()), [3])
    assert got(simulator) == [6]


def test_a_buffer_rebuilds_delayed_observations_and_actions():
    chain = T.Compose(T.LastAction(), T.Delay(2, ["observation"], ["action"]))
    env = TransformedEnv(Counting(length=6, action_space=WIDE), chain, keep_raw=True)
    live, buffer = play(env, 14), ReplayBuffer(20, transform=chain)
    buffer.extend(live["raw"])
    assert_same(buffer[:].exclude("valid", "index"), live.exclude("raw"))


def test_training_only_runs_until_eval_and_survives_json(around):
    env = around(
        Counting(), T.TrainingOnly(T.Compose(T.ObservationNorm(5, 1), T.RewardClipping(0, 0.5)))
    )
    env.transform = T.from_config(T.to_config(env.transform))
    seen = [play(env, 1)["next", "reward"].item()]
    for mode in False, True:
        env.transform.train(mode)
        seen += [env.observe()["observation"].item()]
    assert seen == [0.5, 2, 7]


@pytest.mark.parametrize("member", [T.CatFrames(2, -1), T.StepCounter(), T.ActionScaling()])
def test_training_only_may_not_change_specs(member):
    env = TransformedEnv(GymEnv("Pendulum-v1"), T.TrainingOnly(member))
    with pytest.raises(ValueError, match="TrainingOnly at position 0.*could not run without it"):
        env.reset()
    env.transform[0].transform = T.AddNoise(0.1, ["observation"], ["action"])
    assert env.specs == env.base_env.specs and member.parent is None


def test_a_condition_terminates_only_its_rows_and_no_edit_takes_that_back(around):
    stop = T.TerminateTransform(lambda data: data["observation"][..., 0] % 10 != 2)
    env = around(TensorEnv(Counters(lengths=(1, 9))), stop)
    data = play(env, 4)
    assert data["next", "terminated"][1, :, 0].tolist() == [False, True] * 2
    assert not data["next", "truncated"].any()
    env.transform.insert(0, T.ObservationNorm(0, 1))
    assert env.observe()["done"].all()


def test_a_condition_that_mixes_rows_is_refused():
    stop = T.TerminateTransform(lambda data: data["observation"].sum() > 0)
    with pytest.raises(ValueError, match="one bool for each row"):
        play(TransformedEnv(SerialEnv(3, Counting), stop), 1)


def lengths(data):
    ends = [row.nonzero()[:, 0].tolist() for row in data["next", "truncated"][..., 0]]
    return [np.diff([-1, *row]).tolist() for row in ends]


def test_first_episodes_are_spread_and_later_ones_are_whole(around):
    env = around(crowd(400, 99), member := T.RandomTruncationTransform(3, 5))
    for _ in range(2):  # Resetting the whole batch would bring the rows into step again.
        runs = lengths(env.rollout(15, break_when_any_done=False))
        assert {row[0] for row in runs} == {1, 2, 3, 4, 5} and {row[1] for row in runs} == {5}
    member.prob = 0.6
    later = np.array([row[1] for row in lengths(play(env, 15))])
    assert (np.bincount(later) / 400).tolist() == pytest.approx([0, 0, 0, 0.2, 0.2, 0.6], abs=0.07)
    env.transform.eval()
    assert {length for row in lengths(play(env, 15)) for length in row} == {5}


@pytest.mark.parametrize("seed", range(5))
def test_a_new_horizon_or_mode_holds_for_the_running_episode(seed):
    horizon = T.RandomTruncationTransform(1, 25).eval()
    env = TransformedEnv(Counting(length=99), horizon)
    env.set_seed(seed)
    env.rollout(2)
    horizon.max_horizon = 5
    horizon.train()
    assert len(env.rollout(99, auto_reset=False)) == 3


def test_the_reward_is_a_weighted_sum_that_a_schedule_can_change(around):
    base = TensorEnv(Counters(lengths=(9,)), info_keys=["t"])
    terms = T.LineariseRewards({"reward": 1, "t": 2, "observation": 0.5})
    env = around(base, terms, T.RewardSum())
    # Finding the specs of `info` took one episode, so the observations are 12, 13 and 14.
    assert play(env, 2)["next", "reward"].flatten().tolist() == [1 + 2 + 6, 2 + 4 + 6.5]
    terms.weights["t"] = -1
    data = play(env, 1, auto_reset=False)["next"]
    assert (data["reward"].item(), data["episode_reward"].item()) == (3 - 3 + 7, 28.5)
    assert T.from_config(T.to_config(terms))[0].weights == {
        "reward": 1,
        "t": -1,
        "observation": 0.5,
    }


class TwoRewards(Counting):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, 10.0]), *rest


class TwoTensorRewards(Counters):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, torch.stack([reward, reward * 0 + 10], -1), *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda **size: GymWrapper(TwoRewards(), **size),
        lambda **size: SerialEnv(1, lambda: GymWrapper(TwoRewards(), **size)),
        lambda **size: TensorEnv(TwoTensorRewards(lengths=(2,)), **size),
    ],
)
def test_a_vector_reward_is_weighted_by_element(make):
    env = TransformedEnv(make(reward_vector_size=2), T.LineariseRewards([2, -1], del_keys=True))
    data = play(env, 3)
    assert data["next", "reward"].flatten().tolist() == [-8, -6, -8] and "reward_vector" not in data
    with pytest.raises((ValueError, TypeError), match="reward"):
        play(make(), 1)


def test_skipped_frames_sum_each_reward_of_a_vector():
    env = GymWrapper(TwoRewards(), frame_skip=2, reward_vector_size=2)
    assert play(env, 1)["next", "reward_vector"].tolist() == [[3, 20]]


@pytest.mark.parametrize("mode", MODES)
def test_an_exploding_row_repeats_its_last_observation_and_is_counted(around, mode):
    replace = T.ReplaceNonFinite()
    env = around(
        TensorEnv(Counters(mode, (9, 9), poison=3)), replace, norm := T.VecNorm(out_keys=["normal"])
    )
    data = play(env, 3)["next"]
    ends = mode is DISABLED
    assert data["observation"][..., 0].tolist() == [[2, 3, 4], [2, 2, 12 if ends else 4]]
    assert data["reward"][..., 0].tolist() == [[1, 2, 3], [1, 0, 1 if ends else 3]]
    assert data["truncated"][..., 0].tolist() == [[False] * 3, [False, ends, False]]
    assert replace.replaced == 1 and norm.loc["observation"].isfinite().all()


def test_a_broken_first_frame_becomes_zero_and_a_broken_reward_counts_too(around):
    env = around(
        Counting(poison=1),
        T.UnaryTransform("reward", fn=lambda r: 1 / (2 - r)),
        T.ReplaceNonFinite(),
    )
    data = play(env, 2)
    assert data["observation"].flatten().tolist() == [0, 2]
    assert data["next", "reward"].flatten().tolist() == [1, 0] and env.transform[1].replaced == 2


def test_a_vector_env_that_cannot_reset_rows_refuses_only_what_must_end_them():
    base = GymWrapper(Opaque([lambda: Counting(9, poison=2)] * 2, NEXT_STEP))
    assert play(TransformedEnv(base, T.ReplaceNonFinite()), 2)["observation"].eq(1).all()
    with pytest.raises(ValueError, match="cannot reset single rows"):
        TransformedEnv(base, T.RandomTruncationTransform(1, 2)).reset()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.AddNoise(-1), "at least 0"),
        (lambda: T.AddNoise("much"), "a number or an array"),
        (lambda: T.AddNoise([1, 2]), "does not broadcast"),
        (lambda: T.AddNoise(1, distribution="normal"), '"gaussian" or "uniform"'),
        (lambda: T.AddNoise(1, in_keys_inv="action"), "continuous float"),
        (lambda: T.Delay((3, 1)), r"one lag or \(low, high\)"),
        (lambda: T.Delay(1.5), "integer"),
        (lambda: T.Delay(10**9), "above the limit"),
        (lambda: T.Delay(1, ["action"]), "belongs in in_keys_inv"),
        (lambda: T.ActionSmoothing(0), "above 0"),
        (lambda: T.ActionSmoothing(0.5), "no float action"),
        (lambda: T.StickyAction(1.5), "from 0 to 1"),
        (lambda: T.RandomTruncationTransform(5, 4), "at least 5"),
        (lambda: T.LineariseRewards(["reward"]), "must be a number"),
        (lambda: T.LineariseRewards([1, 2], ["observation"]), "2 weights"),
        (lambda: T.LineariseRewards({"cost": 1}), "no key 'cost'"),
        (lambda: T.LineariseRewards([1]), "no terms"),
        (lambda: T.TerminateTransform(True), "must be a function"),
    ],
)
def test_bad_settings_are_refused_by_name(make, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        TransformedEnv(Counting(), make()).reset()
