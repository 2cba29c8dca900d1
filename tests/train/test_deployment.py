import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type

import pipeline.transforms as T
from pipeline.envs import GymWrapper, TransformedEnv
from pipeline.train import export_policy, load_policy
from tests.train.worlds import train

HERE = Path(__file__).parent
KEY = ("some", "obs")
CASES = {
    "CartPole-v1": lambda: [
        T.Rename(["observation"], [KEY]),
        T.RewardSum(),
        T.VecNorm(),
        T.FiniteTensorDictCheck(),
        T.CatFrames(4, -1, [KEY], ["stacked"]),
        T.Exclude(KEY),
        T.RewardNorm(clip=5),
    ],
    "Pendulum-v1": lambda: [
        T.LastAction(out_keys=["torque"]),
        T.ActionScaling(),
        T.ActionClip(),
        T.LastAction(),
        T.StepCounter(9),
        T.InitTracker(),
        T.VecNorm(["observation", "step_count"], clip=1.5),
        T.CatFrames(3, -1, ["observation", "is_init"], padding="constant"),
    ],
    "Mixed-v0": lambda: [T.ActionClip(), T.VecNorm(), T.TimeMaxPool(["position"], T=2)],
    "Camera-v0": lambda: [T.CatFrames(2, -1)],
}


class Tape(gym.Wrapper):
    """Notes what a simulator showed before each action, and the action that it got."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.shown = (observation, True)
        return observation, info

    def step(self, action):
        self.steps.append((*self.shown, action))
        result = self.env.step(action)
        self.shown = (result[0], False)
        return result


def named(name, value):
    if not isinstance(value, (dict, tuple)):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: v for label, part in parts for n, v in named(f"{name}.{label}", part).items()}


def columns(name, values):
    rows = [named(name, value) for value in values]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def assert_same_actions(actual, actions):
    for name, expected in columns("action", actions).items():
        assert actual[name].dtype == expected.dtype
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """For each case, a run's folder and whole episodes of its actor behind the live chain."""

    def sharpen(trainer):
        # A barely trained actor would choose the same action whatever the chain gave it.
        actor, data = trainer.actor, trainer.env.rollout(50, break_when_any_done=False)
        with torch.no_grad():
            for parameter in actor.parameters():
                parameter.mul_(3)
            hidden = actor.body(actor.encoder([data[key] for key in actor.in_keys]))
            for head in actor.heads:
                head.linear.bias.sub_(head.linear(hidden).mean((0, 1)))

    results = {}
    for env_id, members in CASES.items():
        folder = tmp_path_factory.mktemp(env_id)
        trainer = train(env_id, T.Compose(*members()), sharpen, out=folder, steps=32)
        tape = Tape(gym.make(env_id))
        env = TransformedEnv(GymWrapper(tape), trainer.env.transform.frozen_copy())
        env.set_seed(0)
        with set_interaction_type(InteractionType.DETERMINISTIC):
            for _ in range(4):
                env.rollout(500, trainer.actor)
        observations, firsts, actions = zip(*tape.steps)
        assert len(set(map(repr, actions))) > 1
        inputs = columns("observation", observations)
        np.savez(folder / "inputs.npz", is_first=firsts, **inputs)
        results[env_id] = folder, observations, firsts, actions
    return results


@pytest.mark.parametrize("env_id", CASES)
def test_a_loaded_policy_acts_as_the_live_chain_did(live, env_id):
    folder, observations, firsts, actions = live[env_id]
    policy, chosen = load_policy(folder), []
    for observation, first in zip(observations, firsts):
        if first:
            policy.reset()
        chosen.append(policy.act(observation))
    assert_same_actions(columns("action", chosen), actions)
    env = gym.make(env_id)
    assert (policy.observation_space, policy.action_space) == (
        env.observation_space,
        env.action_space,
    )
    assert all(map(env.action_space.contains, chosen))


def test_exports_act_as_the_live_chain_did_in_a_process_without_the_library(live, tmp_path):
    files = {}
    for folder, *_, actions in live.values():
        for file in folder / "policy.pt2", folder / "policy.onnx":
            export_policy(folder, file)
            files[file] = actions
    old = shutil.copytree(HERE / "fixtures" / "export_v1", tmp_path / "old")
    files[old / "policy.onnx"] = np.load(old / "actions.npy")
    subprocess.run([sys.executable, "-I", HERE / "standalone.py", *files], check=True, timeout=300)
    for file, actions in files.items():
        assert_same_actions(np.load(f"{file}.npz"), actions)


def test_a_version_1_checkpoint_acts_as_it_did_when_it_was_written():
    policy, recorded = load_policy(HERE / "fixtures" / "run_v1"), HERE / "fixtures" / "export_v1"
    actions = [policy.act(x) for x in np.load(recorded / "inputs.npz")["observation"]]
    assert actions == np.load(recorded / "actions.npy").tolist()


def test_a_bad_observation_leaves_the_history_as_it_was(live):
    folder, observations, _, actions = live["Pendulum-v1"]
    policy = load_policy(folder)
    policy.act(observations[0])
    for bad, message in ([0, np.nan, 0], "not finite"), ([0, 0], r"shape \(2,\)"):
        with pytest.raises(ValueError, match=message):
            policy.act(bad)
    np.testing.assert_allclose(policy.act(observations[1]), actions[1], atol=2e-5)


def test_loading_a_policy_leaves_the_random_stream_alone(live):
    before = torch.get_rng_state()
    load_policy(live["CartPole-v1"][0])
    assert torch.get_rng_state().equal(before)


def test_a_policy_that_reads_the_reward_is_refused_by_name(tmp_path):
    train(transform=T.Compose(T.RewardNorm(clip=5), T.RewardSum(), T.CatTensors()), out=tmp_path)
    message = "'observation_vector' depends on the reward, through the RewardSum at position 1"
    for deploy in load_policy, lambda run: export_policy(run, tmp_path / "policy.pt2"):
        with pytest.raises(ValueError, match=message):
            deploy(tmp_path)
    assert not (tmp_path / "policy.pt2").exists()


@T.register_transform
class Branching(T.TensorTransform):
    def transform_tensor(self, x):
        return x if x.sum() > 0 else -x


def test_a_hook_that_cannot_be_traced_is_refused_and_writes_nothing(tmp_path):
    train(transform=Branching(), out=tmp_path)
    with pytest.raises(ValueError, match="must not branch on values"):
        export_policy(tmp_path, tmp_path / "policy.pt2")
    assert not (tmp_path / "policy.pt2").exists()
