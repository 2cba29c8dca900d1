"""A TensorEnv gives hand-computed data in each autoreset mode, whichever executor runs it."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from pipeline import transforms as T
from pipeline.envs import (
    GymEnv,
    GymWrapper,
    SerialEnv,
    TensorEnv,
    TransformedEnv,
    check_env_specs,
    to_gymnasium,
)
from pipeline.errors import EnvStateError
from pipeline.specs import Unbounded
from pipeline.train import evaluate
from tests.devices import without_warnings
from tests.tensor_toys import DISABLED, MODES, NEXT_STEP, SAME_STEP, Counters, on_tensors, play
from tests.toys import assert_same

pytestmark = without_warnings


@pytest.mark.parametrize(
    ("mode", "final"),
    [(DISABLED, None), (SAME_STEP, "final_obs"), (SAME_STEP, "final_observation")],
)
def test_next_holds_the_last_observation_and_each_history_starts_alone(make, mode, final):
    data = play(make(T.CatFrames(2, -1), mode=mode, final=final), 4)
    assert data["observation"].tolist() == [
        [[1, 1], [1, 2], [11, 11], [11, 12]],
        [[1, 1], [1, 2], [2, 3], [11, 11]],
    ]
    assert data["next", "observation"].tolist() == [
        [[1, 2], [2, 3], [11, 12], [12, 13]],
        [[1, 2], [2, 3], [3, 4], [11, 12]],
    ]
    assert data["next", "reward"][..., 0].tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert data["next", "done"][..., 0].int().tolist() == [[0, 1, 0, 1], [0, 0, 1, 0]]
    assert not data["done"].any() and "valid" not in data


def test_next_step_mode_spends_a_filler_on_each_reset(make):
    data = play(make(T.CatFrames(2, -1), T.RewardSum(), mode=NEXT_STEP), 4)[0]
    assert data["valid"][:, 0].tolist() == [True, True, False, True]
    assert data["next", "observation"].tolist() == [[1, 2], [2, 3], [11, 11], [11, 12]]
    assert data["next", "episode_reward"][:, 0].tolist() == [1, 3, 0, 1]


@pytest.mark.parametrize("mode", MODES)
def test_each_frame_is_counted_once(make, mode):
    env = make(norm := T.VecNorm(), mode=mode)
    play(env, 4)
    seen = [1, 2, 3, 11, 12] + [13] * (mode is not NEXT_STEP) + [1, 2, 3, 4, 11]
    seen += [12] * (mode is not NEXT_STEP)
    assert norm.statistics.count("observation") == len(seen)
    assert norm.statistics.mean("observation").item() == pytest.approx(np.mean(seen))
    assert norm.statistics.var("observation").item() == pytest.approx(np.var(seen))


class Aliasing(Counters):
    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"final_obs": results[0]}


def test_a_missing_last_observation_is_an_error_unless_the_one_before_may_be_repeated(make):
    for env in make(mode=SAME_STEP, final="something else"), TensorEnv(Aliasing(SAME_STEP)):
        with pytest.raises(ValueError, match="final_obs.*repeat_last_observation=True.*row 0"):
            play(env, 4)
    with pytest.raises(ValueError, match="leave out repeat_last_observation"):
        TensorEnv(Counters(DISABLED), repeat_last_observation=True)
    data = play(TensorEnv(Counters(SAME_STEP, final="other"), repeat_last_observation=True), 4)
    assert data["next", "observation"][..., 0].tolist() == [[2, 2, 12, 12], [2, 3, 3, 12]]
    assert data["observation"][..., 0].tolist() == [[1, 2, 11, 12], [1, 2, 3, 11]]


def test_no_last_observation_is_needed_while_no_row_ends(make):
    assert play(make(mode=SAME_STEP, final="other", lengths=(9, 9)), 3).batch_size == (2, 3)


def test_a_chain_may_truncate_only_where_rows_can_be_reset(make):
    data = play(make(T.StepCounter(2), lengths=(9, 1)), 3)
    assert data["next", "truncated"][..., 0].int().tolist() == [[0, 1, 0], [0, 0, 0]]
    assert data["observation"][..., 0].tolist() == [[1, 2, 11], [1, 11, 21]]
    for mode in SAME_STEP, NEXT_STEP:
        with pytest.raises(ValueError, match="cannot reset single rows.*DISABLED"):
            make(T.StepCounter(2), mode=mode).reset()


@pytest.mark.parametrize("mode", [DISABLED, SAME_STEP])
def test_stepping_and_resetting_by_hand_equals_a_rollout(make, mode):
    chain = T.Compose(T.VecNorm(decay=0.9), T.CatFrames(2, -1), T.RewardNorm())
    expected = play(make(chain.clone(), mode=mode), 5)
    env = make(chain, mode=mode)
    root = env.reset()
    for t in range(5):
        step = env.step(root.set("action", expected["action"][:, t]))
        assert_same(step, expected[:, t], rtol=1e-6, atol=1e-6)
        root = env.reset({"_reset": step["next", "done"]})


def test_a_partial_reset_leaves_the_other_rows(make):
    env = make(T.CatFrames(2, -1), lengths=(9, 9))
    play(env, 1)
    assert env.reset({"_reset": [False, True]})["observation"].tolist() == [[1, 2], [11, 11]]
    env = make(mode=SAME_STEP, lengths=(9, 9))
    play(env, 1)
    with pytest.raises(ValueError, match="cannot reset some rows"):
        env.reset({"_reset": [False, True]})
    assert env.observe()["observation"].tolist() == [[2], [2]]


def test_stepping_on_after_an_end_is_an_error(make):
    env = make()
    play(env, 2)
    with pytest.raises(EnvStateError, match="ended.*Call reset"):
        env.rand_step()
        env.state_dict()


def test_a_rollout_stops_at_the_first_end_and_the_next_goes_on(make):
    env = make()
    assert env.rollout(9).batch_size == (2, 2)
    assert env.rollout(1, auto_reset=False)["observation"].tolist() == [[[11]], [[3]]]


def test_the_simulator_gets_tensors_of_its_own_and_returned_data_stays(make):
    env = make(T.ActionClip(), T.CatFrames(2, -1), T.LastAction())
    root, action = env.reset(), torch.tensor([[5.0], [-0.5]], device=env.device)
    first, root = env.step_and_maybe_reset(root.set("action", action))
    assert env.get_attr("last_action").tolist() == [[1], [-0.5]]
    kept = first.clone()
    root["observation"].fill_(7)
    second, _ = env.step_and_maybe_reset(env.rand_action(root))
    assert_same(first, kept)
    assert action.tolist() == root["last_action"].tolist() == [[5], [-0.5]]
    assert second["next", "observation"].tolist() == [[2, 3], [2, 3]]


def test_an_edit_in_mid_episode_keeps_the_histories_before_it(make):
    inner = make(T.CatFrames(2, -1), lengths=(9, 9))
    env = TransformedEnv(inner, T.RewardSum(), keep_raw=True)
    play(env, 2)
    inner.append_transform(T.CatFrames(2, -1))
    step = env.rand_step()[0]
    assert step["observation"].tolist() == step["raw", "observation"].tolist() == [2, 3, 2, 3]
    assert step["next", "observation"].tolist() == [2, 3, 3, 4]
    assert step["next", "episode_reward"].tolist() == [6]


@pytest.mark.parametrize("mode", MODES)
def test_raw_data_replays_to_the_live_data(make, mode):
    env = make(T.ActionScaling(), T.CatFrames(3, -1), T.RewardSum(), mode=mode)
    env.keep_raw = True
    check_env_specs(env)
    data = play(env, 7)
    assert_same(env.transform(data["raw"]), data.exclude("raw"))


def test_info_keys_are_those_from_before_a_reset(make):
    keys = {"t": None, ("log", "absent"): Unbounded(2)}
    for mode in DISABLED, SAME_STEP:
        data = play(make(mode=mode, info_keys=keys), 3)[0]
        assert (data["t"].tolist(), data["next", "t"].tolist()) == ([0, 1, 0], [1, 2, 1])
        assert data["log", "absent"].tolist() == [[0, 0]] * 3


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad, torch.autocast])
def test_the_callers_modes_change_nothing(make, context):
    torch.manual_seed(0)
    chain = T.Compose(T.ModuleTransform(torch.nn.Linear(1, 3)), T.VecNorm(), T.CatFrames(2, -1))
    chain.to(make().device)
    plain, env = make(chain.clone()), make(chain)
    expected = [play(plain, 3), play(plain, 3, auto_reset=False)]
    with context(*[plain.device.type] * (context is torch.autocast)):
        inside = play(env, 3)
    assert_same(inside, expected[0])
    assert_same(play(env, 3, auto_reset=False), expected[1])


def test_a_simulator_made_in_inference_mode_can_be_stepped_outside_it():
    with torch.inference_mode():
        env = TransformedEnv(TensorEnv(Counters()), T.VecNorm())
    assert not play(env, 3)["observation"].is_inference()
    assert not play(on_tensors(env), 3)["observation"].is_inference()


def test_a_pickled_env_goes_on_where_it_stood(make):
    env = make(T.VecNorm(), T.CatFrames(2, -1))
    play(env, 3)
    twin = pickle.loads(pickle.dumps(env))
    assert_same(play(twin, 3, auto_reset=False), play(env, 3, auto_reset=False))


def test_the_rest_of_the_env_interface_works(make):
    env = make(T.VecNorm())
    assert "TensorEnv(Counters, batch_size=(2,)" in repr(env)
    seconds = env.profile(3)
    assert seconds["base env"] > 0 and seconds["[0] VecNorm"] > 0
    action = torch.zeros(2, 1, device=env.device)
    assert sorted(evaluate(env, lambda root: root.set("action", action), episodes=2)) == [3, 6]
    wrapped = to_gymnasium(make())
    wrapped.reset()
    wrapped.step(np.zeros((2, 1), np.float32))
    assert wrapped.step(np.zeros((2, 1), np.float32))[4]["final_obs"][0].tolist() == [3]
    env.set_attr("final", "x")
    assert env.get_attr("final") == "x" and env.call("observe").shape == (2, 1)
    env.close()
    assert env.is_closed


def test_a_batch_of_envs_holds_a_tensor_env_only_on_the_host():
    assert play(SerialEnv(3, lambda: TensorEnv(Counters())), 3).batch_size == (3, 2, 3)
    with pytest.raises(ValueError, match="runs on the host"):
        SerialEnv(2, lambda: TensorEnv(Counters(device="meta")))


class Echo:
    """Observes its last action, in a nested space whose choices do not count from zero."""

    single_action_space = single_observation_space = spaces.Dict(
        gear=spaces.Discrete(3, start=-1), pair=spaces.Tuple([spaces.Box(0, 1, ())] * 2)
    )
    num_envs, device, seeds = 2, "cpu", ()

    def reset(self, *, seed=None, options=None):
        self.seeds += (seed,)
        return {"gear": torch.zeros(2, dtype=torch.int32), "pair": (torch.zeros(2),) * 2}, {}

    def step(self, action):
        self.action = action
        return action, torch.zeros(2, 1).double(), torch.zeros(2), torch.zeros(2), {}


@pytest.mark.parametrize("wrap", [lambda env: env, on_tensors], ids=["host", "tensors"])
def test_nested_spaces_and_shifted_choices_go_both_ways(wrap):
    env = wrap(TensorEnv(simulator := Echo(), autoreset_mode="disabled"))
    root = env.rand_action(env.reset(seed=5))
    assert root["gear"].tolist() == [1, 1]
    step = env.step(root.set(("action", "gear"), torch.tensor([0, 2])))
    assert simulator.action["gear"].tolist() == [-1, 1] and type(simulator.action["pair"]) is tuple
    assert_same(step["next"].select("gear", "pair"), step["action"])
    check_env_specs(env)
    assert simulator.seeds == (5, None)


def test_the_mode_comes_from_the_argument_or_the_metadata_or_is_asked_for():
    assert TensorEnv(Counters(SAME_STEP), autoreset_mode=DISABLED).can_reset_rows
    assert not TensorEnv(Counters(SAME_STEP)).can_reset_rows
    with pytest.raises(ValueError, match="Echo does not say how it resets.*autoreset_mode"):
        TensorEnv(Echo())
    with pytest.raises(ValueError, match="must be one of.*'sometimes'"):
        TensorEnv(Echo(), autoreset_mode="sometimes")
    with pytest.raises(TypeError, match="has no device.*GymWrapper"):
        TensorEnv(gym.make_vec("CartPole-v1", 2))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda o, *rest: (o.numpy(), *rest), TypeError, "'observation' as ndarray.*GymWrapper"),
        (
            lambda o, *rest: (o[:1], *rest),
            ValueError,
            r"shape \(1, 1\), but its spec says \(2, 1\)",
        ),
        (lambda o, r, *rest: (o, r.sum(), *rest), ValueError, r"'reward' with shape \(\)"),
        (lambda *results: results[:4], ValueError, "returned 4 values"),
    ],
)
def test_a_simulator_that_breaks_its_contract_is_told_how(spoil, error, message):
    simulator = Counters()
    simulator.step = lambda action: spoil(*Counters.step(simulator, action))
    with pytest.raises(error, match=message):
        TensorEnv(simulator).rollout(1)


@pytest.mark.parametrize("mode", [NEXT_STEP, DISABLED])
@pytest.mark.parametrize("wrap", [lambda env: env, on_tensors], ids=["host", "tensors"])
def test_gymnasiums_own_tensor_wrapper_gives_what_the_env_inside_gives(mode, wrap):
    def cartpoles():
        return gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 3, autoreset_mode=mode)

    env = wrap(TensorEnv(gym.wrappers.vector.NumpyToTorch(cartpoles())))
    expected = play(GymWrapper(cartpoles(), can_reset_rows=mode is DISABLED), 40)
    assert expected["next", "done"].any()
    assert_same(play(env, 40), expected)


def test_gymwrapper_points_to_tensor_env():
    class Vector(Counters, gym.vector.VectorEnv):
        pass

    with pytest.raises(TypeError, match="in TensorEnv"):
        GymWrapper(Counters())
    with pytest.raises(TypeError, match="in TensorEnv"):
        TransformedEnv(Counters())
    with pytest.raises(TypeError, match="in TensorEnv"):
        GymWrapper(Vector(device="meta")).reset()
    with pytest.warns(UserWarning, match="TensorEnv"), pytest.raises(TypeError, match="TensorEnv"):
        GymWrapper(Vector()).rollout(1)
    with pytest.raises(ValueError, match="Only the simulator of a TensorEnv"):
        GymEnv("CartPole-v1").compile(simulator=True)
