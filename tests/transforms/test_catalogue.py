"""Each transform against numbers worked out by hand."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from pipeline import transforms as T
from pipeline.engine.recorded.transitions import run_recorded
from pipeline.engine.stage import with_tensors
from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv
from pipeline.keys import flatten
from pipeline.specs import Bounded, Categorical, Unbounded
from tests.toys import Counting, Opaque, Sampling

KEY = "observation"
GRID = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def u8(values):
    return torch.tensor(values, dtype=torch.uint8)


def f64(values):
    return torch.tensor(values, dtype=torch.float64)


def bf16(values):
    return torch.tensor(values, dtype=torch.bfloat16)


def adding():
    return TensorDictModule(lambda a, b: a + b, ["a", "b"], ["sum"])


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("make", "given", "expected"),
    [
        (lambda: T.Rename(["a", "b"], ["b", "a"]), {"a": 1, "b": 2}, {"a": 2, "b": 1}),
        (lambda: T.Rename("a", "b", create_copy=True), {"a": 1}, {"a": 1, "b": 1}),
        (lambda: T.Rename("a", "b"), {("a", "x"): 1}, {("b", "x"): 1}),
        (lambda: T.Exclude("a"), {("a", "x"): 1, "b": 2}, {"b": 2}),
        (lambda: T.Select(("a", "x")), {("a", "x"): 1, ("a", "y"): 2}, {("a", "x"): 1}),
        (T.CatTensors, {"b": [1], "a": [2.5]}, {"observation_vector": [2.5, 1]}),
        (lambda: T.CatTensors(["b", "a"], "c", sort=False), {"b": [1], "a": [2]}, {"c": [1, 2]}),
        (lambda: T.CatTensors(None, "c", unsqueeze_if_oor=True), {"a": 1, "b": [2]}, {"c": [1, 2]}),
        (lambda: T.CatTensors("a", "c", del_keys=False), {"a": [1]}, {"a": [1], "c": [1]}),
        (T.FlattenObservation, [[1, 2], [3, 4]], [1, 2, 3, 4]),
        (T.FlattenObservation, 7, [7]),
        (lambda: T.FlattenObservation(-3, -2), [[[1], [2]], [[3], [4]]], [[1], [2], [3], [4]]),
        (lambda: T.SqueezeTransform(-2), [[1, 2]], [1, 2]),
        (lambda: T.UnsqueezeTransform(-1), [1, 2], [[1], [2]]),
        (lambda: T.PermuteTransform((-1, -3, -2)), [[[1, 2], [3, 4]]], [[[1, 3]], [[2, 4]]]),
        (T.DoubleToFloat, {"a": f64([1.5]), "b": 2}, {"a": [1.5], "b": 2}),
        (lambda: T.DTypeCastTransform(torch.int64, torch.bfloat16), [3], bf16([3])),
        (lambda: T.DeviceCastTransform("cpu", in_keys="x", out_keys="y"), 1, {"x": 1, "y": 1}),
        (lambda: T.OneHotEncode(num_classes=3), [2, 0], [[0.0, 0, 1], [1, 0, 0]]),
        (lambda: T.Embed(torch.tensor(GRID)), [2, 0], [GRID[2], GRID[0]]),
        (lambda: T.ObservationNorm([1, 2], 3), u8([1, 100]), [4.0, 302]),
        (lambda: T.ObservationNorm(1, 2, standard_normal=True, clip=3), f64([5, 9]), f64([2, 3])),
        (lambda: T.ObservationNorm(1, 2), bf16([3]), bf16([7])),
        (lambda: T.ClipTransform(low=[0, 1], high=2), [-1.0, 3], [0.0, 2]),
        (lambda: T.ClipTransform(low=0.5, high=300), u8([0, 255]), u8([1, 255])),
        (T.SignTransform, [-0.1, 0, 7, math.nan], [-1.0, 0, 1, math.nan]),
        (lambda: T.UnaryTransform(fn=lambda x: x.sum(-1)), [1, 2], 3),
        (lambda: T.ModuleTransform(nn.Sequential(nn.Dropout(), nn.ReLU())), [-1.0, 2], [0.0, 2]),
        (lambda: T.ModuleTransform(adding()), {"a": 1, "b": 2}, {"a": 1, "b": 2, "sum": 3}),
        (T.ToTensorImage, u8([[[0, 51, 255]]]), [[[0.0]], [[0.2]], [[1.0]]]),
        (lambda: T.ToTensorImage(None, True, torch.uint8), u8([[[1, 2]]]), u8([[[[1]], [[2]]]])),
        (T.GrayScale, [[[1.0]], [[10.0]], [[100.0]]], [[[0.2989 + 5.87 + 11.4]]]),
        (T.GrayScale, u8([[[100]], [[0]], [[0]]]), u8([[[29]]])),
        (T.GrayScale, bf16([[[27]]] * 3), bf16([[[27]]])),
        (lambda: T.Resize(1, 1, "area"), u8([[0, 1], [2, 4]]), u8([[2]])),
        (lambda: T.Resize(1, 4), [[0.0, 4.0]], [[0.0, 1, 3, 4]]),
        (lambda: T.Crop(1, 2, top=2, left=1), GRID, [[7, 8]]),
        (lambda: T.CenterCrop(1, 3), GRID, [[3, 4, 5]]),
    ],
)
def test_one_frame_gives_the_values_worked_out_by_hand(make, given, expected, kernels):
    given, expected = (
        TensorDict(x if isinstance(x, dict) else {"x": x}) for x in (given, expected)
    )
    out = run_recorded(make(), given, None, adapt=None if kernels else with_tensors)
    torch.testing.assert_close(flatten(out), flatten(expected), equal_nan=True)


def play(transform, steps=4, base=None):
    actions = iter([1, 0, 1, 1, 0, 1, 1, 1])
    env = TransformedEnv(base or Counting(), transform)

    def policy(data):
        return data.set("action", torch.full(env.batch_size, next(actions)))

    return env.rollout(steps, policy, break_when_any_done=False)


def falling():
    return T.Compose(T.ObservationNorm(0, -1), T.TimeMaxPool(T=2))


# Two episodes: observations 1, 2, 3 and 11, 12, 13, rewards 1, 2 in each, and actions 1, 0, 1, 1.
@pytest.mark.parametrize(
    ("make", "key", "first", "second"),
    [
        (
            lambda: T.CatFrames(3, -1),
            KEY,
            [[1, 1, 1], [1, 1, 2], [1, 2, 3]],
            [[11, 11, 11], [11, 11, 12], [11, 12, 13]],
        ),
        (
            lambda: T.CatFrames(2, -1, padding="constant", padding_value=-1),
            KEY,
            [[-1, 1], [1, 2], [2, 3]],
            [[-1, 11], [11, 12], [12, 13]],
        ),
        (falling, KEY, [[-1], [-1], [-2]], [[-11], [-11], [-12]]),
        (T.LastAction, "last_action", [0, 1, 0], [0, 1, 1]),
        (T.RewardSum, "episode_reward", [[0], [1], [3]], [[0], [1], [3]]),
        (T.StepCounter, "step_count", [[0], [1], [2]], [[0], [1], [2]]),
        (T.InitTracker, "is_init", [[True], [False], [False]], [[True], [False], [False]]),
    ],
)
def test_episode_state_starts_again_with_each_episode(make, key, first, second):
    data = play(make())
    assert data[key].tolist() == first[:2] + second[:2]
    assert data["next", key].tolist() == first[1:] + second[1:]


def test_a_partial_reset_leaves_the_other_rows_alone():
    chain = T.Compose(T.CatFrames(3, -1), T.StepCounter(), T.RewardSum())
    data = play(chain, 3, SerialEnv(2, [lambda: Counting(2), lambda: Counting(9)]))[:, -1]["next"]
    assert data[KEY].tolist() == [[11, 11, 12], [2, 3, 4]]
    assert data["step_count"].tolist() == [[1], [3]]
    assert data["episode_reward"].tolist() == [[1], [6]]


def test_the_observation_of_a_filler_step_starts_the_new_history():
    chain = T.Compose(T.CatFrames(2, -1), T.RewardScaling(5, 1), T.RewardSum(), T.LastAction())
    data = play(chain, 5, GymWrapper(Opaque([lambda: Counting(3), lambda: Counting(9)])))[0]
    assert data["valid"].flatten().tolist() == [True, True, True, False, True]
    assert data["next", KEY].tolist() == [[1, 2], [2, 3], [3, 4], [11, 11], [11, 12]]
    assert data["next", "episode_reward"].flatten().tolist() == [6, 13, 21, 0, 6]
    assert data["next", "last_action"].tolist() == [1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("make", "rewards"),
    [
        (lambda: T.RewardScaling(1, 3), [4, 7]),
        (lambda: T.RewardScaling(1, 4, standard_normal=True), [0, 0.25]),
        (lambda: T.RewardClipping(clamp_max=1.5), [1, 1.5]),
        (lambda: T.SignTransform("reward"), [1, 1]),
    ],
)
def test_rewards_are_mapped(make, rewards):
    assert play(make(), 2)["next", "reward"].flatten().tolist() == rewards


def test_a_step_limit_truncates_and_resets_the_base_env():
    data = play(T.StepCounter(2), 3, Counting(9))
    assert data[KEY].flatten().tolist() == [1, 2, 11]
    assert data["next", "truncated"].flatten().tolist() == [False, True, False]
    assert not data["next", "terminated"].any()


def test_a_step_limit_is_refused_where_rows_cannot_be_reset():
    with pytest.raises(ValueError, match="max_episode_steps"):
        TransformedEnv(Opaque([Counting] * 2), T.StepCounter(2)).reset()


def test_a_primer_carries_the_policy_state_and_clears_it_on_reset():
    def policy(data):
        data["next", "hidden"] = 2 * data["hidden"]
        return data.set("action", torch.tensor(0))

    primer = T.TensorDictPrimer(hidden=Unbounded(()), kept=Unbounded(()), default_value=3)
    data = TransformedEnv(Counting(), primer).rollout(4, policy, break_when_any_done=False)
    assert data["hidden"].tolist() == [3, 6, 3, 6] and data["next", "kept"].tolist() == [3] * 4


def test_the_elements_of_a_multi_discrete_are_encoded_end_to_end():
    simulator = Sampling(spaces.MultiDiscrete([2, 3]))
    encoded = TransformedEnv(simulator, T.OneHotEncode()).reset(seed=0)[KEY]
    expected = spaces.flatten(simulator.observation_space, simulator.observations[0])
    assert encoded.tolist() == expected.tolist()


BOX = spaces.Box(np.float32([0, -4]), np.float32([2, 4]))
CUBE = spaces.Box(0, 9, (1, 2, 3))


@pytest.mark.parametrize(
    ("make", "space", "chosen", "received"),
    [
        (T.ActionScaling, BOX, [-1.0, 0.5], [0, 2]),
        (lambda: T.ActionScaling(standard_normal=False), BOX, [1, 0.25], [2, -2]),
        (lambda: T.ActionScaling(loc=1, scale=0.5), BOX, [-1.0, 4], [0.5, 3]),
        (T.ActionClip, BOX, [-7.0, 3], [0, 3]),
        (lambda: T.Compose(T.ActionScaling(), T.ActionClip()), BOX, [9.0, -0.5], [2, -2]),
        (lambda: T.ActionDiscretizer([2, 4]), BOX, [1, 0], [1.5, -3]),
        (lambda: T.ActionDiscretizer(2, sampling="low"), BOX, [1, 0], [1, -4]),
        (lambda: T.ActionDiscretizer(2, sampling="high"), BOX, [1, 0], [2, 0]),
        (lambda: T.ActionDiscretizer(2, categorical=False), spaces.Box(0, 4), [False, True], [3]),
        (lambda: T.ClipTransform(in_keys_inv="action", high=1), BOX, [2.0, -3], [1, -3]),
        (lambda: T.ObservationNorm(1, 2, in_keys_inv="action"), BOX, [3.0, -5], [1, -3]),
        (lambda: T.SignTransform(in_keys_inv="action"), BOX, [0.3, -0.1], [1, -1]),
        (
            lambda: T.UnaryTransform((), (), "action", fn=abs, inv_fn=torch.sqrt),
            BOX,
            [4.0, 9],
            [2, 3],
        ),
        (lambda: T.UnsqueezeTransform(-1, in_keys_inv="action"), BOX, [[1.0], [2]], [1, 2]),
        (lambda: T.SqueezeTransform(-1, in_keys_inv="action"), spaces.Box(0, 4), 3.0, [3]),
        (
            lambda: T.PermuteTransform((-1, -3, -2), in_keys_inv="action"),
            CUBE,
            [[[1.0, 4]], [[2, 5]], [[3, 6]]],
            [[[1, 2, 3], [4, 5, 6]]],
        ),
    ],
)
def test_the_env_receives_the_mapped_action(make, space, chosen, received):
    simulator = Counting(action_space=space)
    env = TransformedEnv(simulator, make())
    data = env.step(env.reset().set("action", torch.tensor(chosen)))
    assert simulator.actions[0].tolist() == received
    assert torch.equal(data["action"], torch.tensor(chosen))


def test_a_randomly_placed_action_stays_in_its_interval():
    simulator = Counting(20, action_space=spaces.Box(0, 4))
    env = TransformedEnv(simulator, T.ActionDiscretizer(4, sampling="random"))
    env.rollout(20, lambda data: data.set("action", torch.tensor([2])))
    assert 2 <= np.min(simulator.actions) < np.max(simulator.actions) <= 3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_randomly_placed_action_repeats_with_the_envs_seed(compiled):
    def sent(seed):
        simulator = Counting(3, action_space=spaces.Box(0, 4, (2,)))
        chain = T.ActionDiscretizer(4, out_action_key="bin", sampling="random")
        env = TransformedEnv(simulator, chain)
        (env.compile(backend="eager") if compiled else env).set_seed(seed)
        env.rollout(
            6, lambda data: data.set("bin", torch.tensor([2, 0])), break_when_any_done=False
        )
        return np.ravel(simulator.actions).tolist()

    first = sent(0)
    assert first == sent(0) != sent(1)
    assert len(set(first)) == 12 and np.floor(first).tolist() == [2, 0] * 6


def test_a_renamed_action_reaches_the_env():
    env = TransformedEnv(simulator := Counting(), T.Rename([], [], "action", [("my", "move")]))
    env.step(env.reset().set(("my", "move"), torch.tensor(1)))
    assert simulator.actions == [1]


@pytest.mark.parametrize(
    ("space", "dtypes", "bounds"),
    [
        (spaces.Box(0.5, 2.5), (torch.float32, torch.int64), (1, 2)),
        (spaces.Box(-np.inf, 1e3), (torch.float32, torch.int8), (-128, 127)),
        (spaces.Box(0.7, 1.1), (torch.float32, torch.bfloat16), (0.703125, 1.09375)),
    ],
)
def test_a_cast_rounds_the_bounds_of_an_action_inward(space, dtypes, bounds):
    cast = T.DTypeCastTransform(*dtypes, in_keys_inv="action")
    spec = TransformedEnv(Counting(action_space=space), cast).action_spec
    assert (spec.low.item(), spec.high.item()) == bounds


@pytest.mark.parametrize("one_hot", [False, True])
def test_random_actions_respect_a_mask(one_hot):
    base = GymEnv("Taxi-v4", info_keys=["action_mask"], categorical_action_encoding=not one_hot)
    env = TransformedEnv(base, T.ActionMask())
    env.set_seed(0)
    data = env.rollout(40)
    actions = data["action"].long().argmax(-1) if one_hot else data["action"]
    assert data["action_mask"][range(40), actions].all() and len(actions.unique()) > 2


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: T.ObservationNorm(1, -2), Bounded([-3, -7], [1, 9])),
        (lambda: T.ClipTransform(low=-1, high=3), Bounded([0, -1], [2, 3])),
        (lambda: T.CatFrames(2, -1), Bounded([0, -4, 0, -4], [2, 4, 2, 4])),
        (lambda: T.CatFrames(1, -1, None, None, "constant", 3), Bounded([0, -4], [3, 4])),
        (T.SignTransform, Bounded([0, -1], [1, 1])),
        (lambda: T.UnaryTransform(fn=torch.exp), Unbounded(2)),
    ],
)
def test_bounds_follow_the_values(make, expected):
    assert TransformedEnv(Sampling(BOX), make()).observation_spec[KEY] == expected


def test_the_finite_check_names_the_key_and_the_row():
    base = SerialEnv(2, [Counting, lambda: Counting(poison=2)])
    with pytest.raises(ValueError, match="'observation' is not finite: row 1"):
        play(T.FiniteTensorDictCheck(), 1, base)


def test_a_module_is_not_trained_by_the_chain():
    norm = nn.BatchNorm1d(1)
    data = play(T.Compose(T.ModuleTransform(norm)).train())
    assert norm.num_batches_tracked == 0 and not data[KEY].requires_grad


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: T.CatFrames(0, -1), ValueError, "N must be at least 1"),
        (lambda: T.CatFrames(2, 0), ValueError, "negative int"),
        (lambda: T.CatFrames(2, -1, padding="zeros"), ValueError, "padding must be"),
        (lambda: T.CatFrames(2, -1, ["a", "b"], ["c"]), ValueError, "one distinct output key"),
        (lambda: T.CatFrames(2, -1, [3]), TypeError, "A key is"),
        (lambda: T.Rename(["a", "b"], ["c", "c"]), ValueError, "one distinct output key"),
        (lambda: T.VecNorm(decay=0), ValueError, "decay"),
        (lambda: T.VecNorm(eps=-1), ValueError, "eps"),
        (lambda: T.VecNorm(clip=0), ValueError, "clip"),
        (lambda: T.RewardNorm(1.5), ValueError, "gamma"),
        (lambda: T.ObservationNorm(0, 0, standard_normal=True), ValueError, "not be zero"),
        (lambda: T.ObservationNorm(0, None), TypeError, "both loc and scale"),
        (T.ClipTransform, TypeError, "needs a lower limit"),
        (lambda: T.RewardClipping(1, -1), ValueError, "must not exceed"),
        (lambda: T.StepCounter(0), ValueError, "max_steps"),
        (lambda: T.TimeMaxPool(T=1.5), TypeError, "T must be an int"),
        (lambda: T.PermuteTransform((0, 1)), ValueError, "from the right"),
        (lambda: T.FlattenObservation(-1, -2), ValueError, "comes after"),
        (lambda: T.DTypeCastTransform(np.float64, torch.float32), TypeError, "torch.dtype"),
        (lambda: T.Resize(8, interpolation="lanczos"), ValueError, "one of"),
        (lambda: T.ToTensorImage(True, dtype=torch.uint8), ValueError, "fractions"),
        (lambda: T.ActionScaling(loc=0), TypeError, "both loc and scale"),
        (lambda: T.ActionDiscretizer([2, 0]), ValueError, "num_intervals"),
        (lambda: T.UnaryTransform(fn=3), TypeError, "callable"),
        (lambda: T.ModuleTransform(torch.tanh), TypeError, "nn.Module"),
        (lambda: T.Embed(torch.ones(3)), ValueError, "table needs shape"),
        (lambda: T.TensorDictPrimer(h=Categorical(2), default_value=5), ValueError, "outside"),
    ],
)
def test_a_bad_setting_is_refused_when_building(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Exclude("done"), "cannot be removed or renamed"),
        (lambda: T.Rename("truncated", "cut"), "cannot be removed or renamed"),
        (lambda: T.Exclude("action"), "the env needs it"),
        (lambda: T.Exclude("absent"), "no key 'absent'"),
        (lambda: T.Rename("x", "cell"), "exists already"),
        (lambda: T.Rename("x", "next"), "reserved"),
        (lambda: T.Rename("action", "move"), "in_keys_inv"),
        (lambda: T.Rename("action", "a", "action", "b", True), "both read and rename"),
        (lambda: T.CatFrames(2, -1), "all fit"),
        (lambda: T.CatFrames(2, -1, "cell"), "UnsqueezeTransform"),
        (lambda: T.CatFrames(2, -1, "photo", None, "constant", -1), "cannot be held"),
        (lambda: T.CatFrames(2, -1, "reward"), "must keep shape"),
        (T.CatTensors, "cannot join"),
        (T.GrayScale, "none fits"),
        (lambda: T.Resize(8, in_keys="photo"), "takes an image"),
        (lambda: T.CenterCrop(99, in_keys="grid"), "reach outside"),
        (lambda: T.ObservationNorm([0, 0, 0], 1, "x"), "does not broadcast"),
        (lambda: T.OneHotEncode(num_classes=2), "too few"),
        (lambda: T.Embed(torch.eye(2), "cell"), "too few"),
        (lambda: T.ClipTransform(in_keys_inv=[("action", "push")], low=5), "would lie outside"),
        (lambda: T.ObservationNorm(0, 2, in_keys_inv=[("action", "gear")]), "continuous action"),
        (lambda: T.DTypeCastTransform(torch.int64, torch.int8), "cannot hold every action"),
        (lambda: T.Compose(T.ActionClip(), T.ActionScaling()), "finite bounds"),
        (lambda: T.ActionMask(("action", "gear"), "x"), "mask needs shape"),
        (lambda: T.UnaryTransform(in_keys_inv="x", fn=abs), "no inverse"),
        (lambda: T.TensorDictPrimer(x=Unbounded()), "exists already"),
    ],
)
def test_a_transform_that_does_not_fit_fails_to_resolve(make, message):
    observations = gym.spaces.Dict(
        x=BOX,
        cell=spaces.Discrete(5),
        grid=spaces.Box(0, 1, (5, 5)),
        photo=spaces.Box(0, 255, (20, 20, 3), np.uint8),
    )
    nested = spaces.Dict(push=BOX, gear=spaces.Discrete(300))
    flat = "read and rename" in message
    env = TransformedEnv(Sampling(observations, BOX if flat else nested), make())
    with pytest.raises((KeyError, TypeError, ValueError), match=f"Cannot resolve.*{message}"):
        env.reset()
    env.transform.clear()
    assert env.reset()["x"].shape == (2,)


def test_a_module_runs_in_eval_mode_on_copies_and_is_left_in_its_own_mode():
    module = torch.nn.Sequential(torch.nn.Hardtanh(0, 1, inplace=True), torch.nn.Dropout(1.0))
    data = TransformedEnv(Counting(), T.ModuleTransform(module, "observation", "z")).rollout(2)
    assert (data["observation"].tolist(), data["z"].tolist()) == ([[1], [2]], [[1], [1]])
    assert module[1].training
    with pytest.raises(TypeError, match="Use ModuleTransform"):
        T.Compose(module)
