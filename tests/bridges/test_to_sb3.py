"""Our envs as SB3's VecEnv, beside SB3's own and under its learners."""

import functools
import subprocess
import sys

import gymnasium as gym
import gymnasium_robotics
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import pipeline.transforms as T
from pipeline.bridges import to_sb3
from pipeline.envs import (
    GymEnv,
    GymWrapper,
    ParallelEnv,
    PettingZooEnv,
    SerialEnv,
    TensorEnv,
    TransformedEnv,
    mujoco,
)
from tests.agent_toys import Shifts
from tests.tensor_toys import DISABLED, SAME_STEP, Counters, on_tensors
from tests.toys import Counting, Opaque, Sampling

gym.register_envs(gymnasium_robotics)
KEY = "observation"


def tiny():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


def pole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def halved():
    return T.Compose(T.CatFrames(2, -1, padding="constant"), T.RewardScaling(0, 0.5))


BATCHES = {
    "one env": lambda: TransformedEnv(pole(), halved()),
    "serial": lambda: TransformedEnv(SerialEnv(3, pole), halved()),
    "chains in workers": lambda: ParallelEnv(2, lambda: TransformedEnv(pole(), halved())),
    "a batch of batches": lambda: TransformedEnv(
        SerialEnv(2, lambda: SerialEnv(2, pole)), halved()
    ),
    **{
        mode.name: lambda mode=mode: TransformedEnv(
            SyncVectorEnv([pole] * 2, autoreset_mode=mode), halved()
        )
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("batch", BATCHES)
def test_it_gives_what_sb3s_own_wrappers_do(batch):
    ours = to_sb3(BATCHES[batch]())
    theirs = VecFrameStack(VecMonitor(DummyVecEnv([pole] * ours.num_envs)), 2)
    assert ours.action_space == theirs.action_space and ours.seed(5) == theirs.seed(5)
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    cuts = set()
    for actions in np.random.default_rng(0).random((150, ours.num_envs)) < 0.7:
        (seen, rewards, dones, infos), wanted = (x.step(actions * 1) for x in (ours, theirs))
        np.testing.assert_equal((seen, 2 * rewards, dones), wanted[:3])
        assert (seen.dtype, rewards.dtype, dones.dtype) == (np.float32, np.float32, bool)
        for info in infos + wanted[3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(infos, wanted[3])
        cuts |= {info["TimeLimit.truncated"] for info in infos if "episode" in info}
    assert cuts == {False, True}
    ours.close()


@pytest.mark.parametrize("mode", [DISABLED, SAME_STEP])
def test_a_tensor_simulator_gives_its_last_observations_and_infos(mode):
    env = to_sb3(TensorEnv(Counters(mode)))
    env.reset()
    seen, rewards, dones, infos = [env.step(np.zeros((2, 1))) for _ in range(2)][1]
    assert (seen.tolist(), rewards.tolist(), dones.tolist()) == ([[11], [3]], [2, 2], [True, False])
    assert (infos[0]["terminal_observation"], infos[0]["t"], infos[0]["episode"]["r"]) == (3, 2, 3)


def test_native_cartpoles_spend_no_step_on_a_reset_and_other_such_envs_are_refused():
    env = to_sb3(TransformedEnv(GymEnv("CartPole-v1", num_envs=4), T.StepCounter(15)))
    env.seed(0)
    last, lengths = env.reset()[KEY], []
    for _ in range(60):
        seen, rewards, dones, infos = env.step(np.array([0, 1, 0, 1]))
        moved = last[:, 0] + 0.02 * last[:, 1]  # Euler's step of the cart.
        np.testing.assert_allclose(seen[KEY][~dones, 0], moved[~dones], atol=1e-6)
        assert (rewards == 1).all() and (np.abs(seen[KEY][dones]) <= 0.05).all()
        last, lengths = seen[KEY], lengths + [x["episode"]["l"] for x in infos if "episode" in x]
    assert len(lengths) > 20 and set(lengths) <= {8, 9, 10, 11}
    with pytest.raises(ValueError, match="spends a step on each reset"):
        to_sb3(GymWrapper(Opaque([Counting] * 2)))


def test_agents_are_rows_unless_one_is_absent():
    env = to_sb3(PettingZooEnv(2, lambda: Shifts({"a": (0, 2), "b": (0, 2)})))
    env.seed(0)
    assert env.reset().ravel().tolist() == [100, 200] * 2 and env.get_attr("t") == [0] * 4
    seen, rewards, _, infos = [env.step(np.zeros(4, int)) for _ in range(2)][1]
    assert (seen.ravel().tolist(), rewards.tolist()) == ([110, 210] * 2, [1, 2] * 2)
    assert [x["episode"]["r"] for x in infos] == [2, 4] * 2 and infos[1]["t"] == 2
    (env := to_sb3(PettingZooEnv(1, Shifts))).reset()
    with pytest.raises(ValueError, match="An agent is absent"):
        env.step(np.zeros(3, int))


def test_nested_observations_make_a_flat_dict_that_ppo_takes():
    space = gym.spaces.Dict(
        a=gym.spaces.Dict(b=gym.spaces.Box(0, 1, (2,))), c=gym.spaces.Discrete(3)
    )
    base = SerialEnv(2, lambda: Sampling(space, gym.spaces.Box(-2, 2, (1,))))
    env = to_sb3(TransformedEnv(base, T.Compose(T.ActionClip(), T.VecNorm())))
    assert list(env.observation_space) == ["a/b", "c"] and env.action_space.high == 2
    model = PPO("MultiInputPolicy", env, n_steps=32, **tiny()).learn(64)
    assert model.rollout_buffer.observations["a/b"].min() < 0 and len(model.ep_info_buffer) > 3


def test_a_preset_gives_one_observation_and_a_monitor_inside_has_the_word_on_episodes():
    assert to_sb3(mujoco("Pendulum-v1")).observation_space.shape == (3,)
    env = to_sb3(TransformedEnv(gym.wrappers.TimeLimit(Monitor(Counting(9)), 1)))
    env.reset()
    assert "episode" not in env.step([0])[3][0]


class Tuned(Counting):
    gain = 1

    def double(self, more=0):
        self.gain = 2 * self.gain + more
        return self.gain


@pytest.mark.parametrize(
    "batch", [SerialEnv, ParallelEnv, lambda n, make: GymWrapper(SyncVectorEnv([make] * n))]
)
def test_attributes_and_methods_reach_only_the_chosen_envs(batch):
    env = to_sb3(batch(3, Tuned))
    env.set_attr("gain", 5, indices=1)
    assert env.env_method("double", more=1, indices=[2, 1]) == [3, 11]
    assert env.get_attr("gain") == [1, 11, 3] and env.get_attr("gain", [2, 0]) == [3, 1]
    env.set_attr("gain", [7])
    assert env.get_attr("gain") == [[7]] * 3 and not env.has_attr("absent")
    env.set_options({"level": 2})
    assert env.reset().shape == (3, 1) and env.get_attr("options") == [{"level": 2}] * 3
    env.close()


def test_one_simulator_for_all_rows_is_not_changed_for_some():
    env = to_sb3(GymEnv("CartPole-v1", num_envs=2))
    with pytest.raises(ValueError, match="cannot set 'gravity' for some"):
        env.set_attr("gravity", 1.0, indices=0)
    env.set_attr("gravity", 2.0)
    assert env.get_attr("gravity") == [2, 2]


def test_it_renders_and_evaluation_reports_the_simulators_returns():
    env = to_sb3(TransformedEnv(GymEnv("CartPole-v1", render_mode="rgb_array"), halved()))
    returns, lengths = evaluate_policy(
        PPO("MlpPolicy", env, **tiny()), env, 3, return_episode_rewards=True
    )
    assert returns == lengths and env.render().shape == (400, 600, 3)
    assert env.env_is_wrapped(gym.wrappers.TimeLimit) != env.env_is_wrapped(gym.wrappers.ClipAction)


class Picky(Counting):
    def action_masks(self):
        return np.arange(2) == self.t % 2

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


@pytest.mark.parametrize("chain", [[], [T.ActionMask(), T.Exclude("action_mask")]])
def test_maskable_ppo_gets_the_masks(chain):
    env = to_sb3(TransformedEnv(SerialEnv(2, lambda: Picky(5)), T.Compose(*chain)))
    MaskablePPO("MlpPolicy", env, n_steps=32, **tiny()).learn(64)
    assert env.get_attr("actions", 0)[0][:6] == [0, 1, 0, 1, 0, 0]
    assert not to_sb3(GymWrapper(Counting())).has_attr("action_masks")


def test_an_edit_shows_at_once_unless_it_changes_the_specs():
    env = TransformedEnv(Counting(9), T.CatFrames(2, -1))
    (bridge := to_sb3(env)).reset()
    env.transform.append(T.CatFrames(2, -1))
    for call in bridge.reset, functools.partial(bridge.step, [0]):
        with pytest.raises(ValueError, match=r"changed 'observation' from .*\(2,\).* to .*\(4,\)"):
            call()
    env.transform[1] = T.RewardScaling(0, 3)
    assert [x.tolist() for x in bridge.step([0])[:2]] == [[[1, 2]], [3]]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_second_normaliser_is_refused_for_the_entries_that_have_one(is_inside):
    def make():
        if is_inside:
            return to_sb3(SerialEnv(1, lambda: TransformedEnv(pole(), T.VecNorm())))
        return to_sb3(TransformedEnv(pole(), T.Compose(T.VecNorm(), T.CatFrames(2, -1))))

    with pytest.raises(ValueError, match="VecNormalize would normalise 'observation' again"):
        PPO("MlpPolicy", VecNormalize(make()), **tiny()).learn(1)
    assert VecNormalize(make(), norm_obs=False).reset().shape[0] == 1
    with pytest.raises(AttributeError, match="freeze"):
        make().training = False


# Replay buffers.


def counting(n=2):
    return SerialEnv(n, [functools.partial(Counting, 3 + i, 100 * i) for i in range(n)])


def filled(env, steps=40):
    return DQN("MlpPolicy", env, buffer_size=99, learning_starts=99, **tiny()).learn(steps)


def test_a_replay_buffer_holds_raw_values_and_samples_with_the_newest_statistics():
    chain = T.Compose(T.VecNorm(), T.Rename([KEY], ["x"]), T.RewardNorm())
    model, plain = filled(to_sb3(TransformedEnv(counting(), chain))), filled(to_sb3(counting()))
    for name in "observations", "next_observations", "rewards":
        ours, raw = (getattr(each.replay_buffer, name)[:20] for each in (model, plain))
        np.testing.assert_allclose(ours, raw, rtol=1e-5, atol=1e-4)
    samples = []
    for each in model, plain:
        np.random.seed(0)
        each.replay_buffer.device = "cpu"  # SB3 takes a GPU if there is one.
        samples.append(each.replay_buffer.sample(9, each.get_vec_normalize_env()))
    wanted = (samples[1].observations - chain[0].loc[KEY]) / chain[0].scale[KEY]
    torch.testing.assert_close(samples[0].observations, wanted.float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        samples[0].rewards, (samples[1].rewards / chain[2].scale["reward"]).float()
    )


@pytest.mark.parametrize("tensors", [False, True])
def test_clipped_stacked_and_joined_values_are_stored_as_they_were(tensors):
    def stored(*norms):
        join = T.CatTensors([KEY, "step_count"], "all")
        chain = T.Compose(T.StepCounter(), *norms, join, T.CatFrames(2, -1, ["all"]))
        base = on_tensors(TensorEnv(Counters())) if tensors else counting()
        env = to_sb3(whole := TransformedEnv(base, chain))
        kind = SAC if tensors else DQN
        model = kind("MlpPolicy", env, buffer_size=99, learning_starts=99)
        # As under a schedule, the chain is resolved again in each step.
        buffer = model.learn(40, lambda *_: whole.empty_cache() or True).replay_buffer
        return buffer.observations, buffer.next_observations, buffer.rewards

    np.testing.assert_equal(stored(T.VecNorm([KEY], clip=0.5), T.RewardNorm(clip=0.5)), stored())


def test_a_chain_that_begins_to_learn_in_mid_run_is_refused_too():
    env = TransformedEnv(pole(), T.Compose(T.VecNorm(), T.UnaryTransform([KEY], fn=torch.tanh)))
    env.rollout(9)
    env.transform.freeze()
    model = filled(to_sb3(env))
    assert np.abs(model.replay_buffer.observations).max() <= 1
    env.transform.unfreeze()
    with pytest.raises(ValueError, match="cannot be undone"):
        model.learn(9, reset_num_timesteps=False)


STALE = {
    "cannot be undone in 'observation'": lambda: to_sb3(
        TransformedEnv(pole(), T.Compose(T.VecNorm(), T.UnaryTransform([KEY], fn=torch.tanh)))
    ),
    "inside the batch is learning": lambda: to_sb3(
        SerialEnv(1, lambda: TransformedEnv(pole(), T.VecNorm()))
    ),
    "without a VecNormalize": lambda: VecNormalize(
        to_sb3(TransformedEnv(pole(), T.VecNorm())), norm_obs=False
    ),
    "Do that in the chain": lambda: VecFrameStack(to_sb3(TransformedEnv(pole(), T.VecNorm())), 2),
}


@pytest.mark.parametrize("message", STALE)
def test_what_would_go_stale_in_a_replay_buffer_is_refused_there_alone(message):
    with pytest.raises(ValueError, match=message):
        filled(STALE[message]())
    assert PPO("MlpPolicy", STALE[message](), n_steps=64, **tiny()).learn(1).num_timesteps == 64


@pytest.mark.parametrize("frozen", [0, 1])
def test_one_learning_chain_inside_a_batch_is_enough_to_be_refused(frozen):
    envs = [TransformedEnv(pole(), T.VecNorm()) for _ in range(2)]
    envs[frozen].rollout(9)
    envs[frozen].transform.freeze()
    with pytest.raises(ValueError, match="inside the batch is learning"):
        filled(to_sb3(SerialEnv(2, [lambda env=env: env for env in envs])))


def her(*chain):
    base = SerialEnv(2, lambda: gym.make("PointMaze_UMazeDense-v3", max_episode_steps=10))
    env = to_sb3(TransformedEnv(base, T.Compose(*chain)))
    options = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 99, "learning_starts": 99}
    return SAC("MultiInputPolicy", env, **options, **tiny()).learn(60)


def test_hindsight_gets_the_rewards_of_the_simulators_own_goals():
    norms = T.VecNorm(), T.RewardNorm()
    model = her(T.DoubleToFloat(), *norms, T.CatFrames(2, -1, [KEY]))
    sample = model.replay_buffer.sample(50, model.get_vec_normalize_env())
    achieved, desired = (
        sample.next_observations[key].cpu() * norms[0].scale[key] + norms[0].loc[key]
        for key in ("achieved_goal", "desired_goal")
    )
    wanted = torch.exp(-(achieved - desired).norm(dim=1, keepdim=True)) / norms[1].scale["reward"]
    torch.testing.assert_close(sample.rewards.cpu(), wanted.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.CatFrames(2, -1, ["achieved_goal"]), "CatFrames changes 'achieved_goal'"),
        (T.RewardScaling(0, 2), "RewardScaling changes 'reward'"),
        (T.CatTensors([KEY, "desired_goal"], "x", del_keys=False), "also puts that into 'x'"),
    ],
)
def test_hindsight_is_refused_where_the_chain_changes_what_it_relabels(transform, message):
    with pytest.raises(ValueError, match=message):
        her(transform)


@pytest.mark.parametrize("shares", [False, True])
def test_callbacks_evaluate_with_the_statistics_of_training_and_save_them(shares, tmp_path):
    env = TransformedEnv(pole(), T.VecNorm())
    judge = TransformedEnv(
        pole(), env.transform.shared_copy(frozen=True) if shares else T.VecNorm().freeze()
    )
    callbacks = [
        EvalCallback(to_sb3(judge), n_eval_episodes=1, eval_freq=64, verbose=0),
        CheckpointCallback(64, tmp_path, save_vecnormalize=True),
    ]
    PPO("MlpPolicy", to_sb3(env), n_steps=64, **tiny()).learn(64, callbacks)
    saved = torch.load(tmp_path / "rl_model_vecnormalize_64_steps.pkl")
    for state in judge.state_dict(), saved:
        torch.testing.assert_close(state, env.state_dict())
    assert judge.transform[0].statistics.count(KEY) > 64


def test_a_bridge_imports_its_library_on_use_and_names_the_extra():
    program = """
import sys
from pipeline import bridges
extras = {"stable_baselines3": "sb3", "torchrl": "torchrl", "rsl_rl": "rsl-rl"}
assert not extras.keys() & sys.modules.keys()
sys.modules.update(dict.fromkeys(extras))
for name in bridges.__all__:
    try:
        getattr(bridges, name)(None)
    except ImportError as error:
        print(name, str(error).split('"')[1])
"""
    shown = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert dict(zip(shown[::2], shown[1::2])) == {
        **dict.fromkeys(["from_sb3", "to_sb3"], "sb3"),
        **dict.fromkeys(["from_torchrl", "to_torchrl"], "torchrl"),
        "to_rsl_rl": "rsl-rl",
    }
