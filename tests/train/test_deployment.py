import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.train import export_policy, load_policy
from tests.train import parts
from tests.train.replays import acts, assert_same_actions, columns, save_inputs, sharpen, taped
from tests.train.worlds import train

HERE = Path(__file__).parent
KEY = ("some", "obs")
CHAINS = {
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
TAXI = {"info_keys": ["action_mask"], "categorical_action_encoding": False}
OPTIONS = {
    "Masked-v0": {"memory": "lstm", "env_kwargs": {"counts": (2, 3), "joint": True}},
    "Groups-v0": {"memory": "gru", "squash": True, "activation": "elu"},
    "Taxi-v4": {"env_kwargs": TAXI},
    "Acrobot-v1": {"networks": parts.recurrent_networks},
}
CASES = [*CHAINS, *OPTIONS]


def given(env_id):
    return {"networks": OPTIONS.get(env_id, {}).get("networks")}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """For each case, a run's folder and whole episodes of its actor behind the live chain."""
    results = {}
    for env_id in CASES:
        folder, options = tmp_path_factory.mktemp(env_id), OPTIONS.get(env_id, {})
        chain = T.Compose(*CHAINS[env_id]()) if env_id in CHAINS else None
        trainer = train(env_id, chain, sharpen, out=folder, steps=32, **options)
        wrapping = TAXI if env_id == "Taxi-v4" else {}
        simulator = gym.make(env_id, **({} if wrapping else options.get("env_kwargs", {})))
        episodes = taped(simulator, trainer.env.transform, trainer.actor, 40, **wrapping)
        results[env_id] = folder, *episodes
    return results


@pytest.mark.parametrize("env_id", CASES)
def test_a_loaded_policy_acts_as_the_live_chain_did(live, env_id):
    folder, *inputs, actions = live[env_id]
    policy = load_policy(folder, **given(env_id))
    chosen = acts(policy, *inputs)
    assert_same_actions(columns("action", chosen), actions)
    env = gym.make(env_id, **(OPTIONS[env_id]["env_kwargs"] if env_id == "Masked-v0" else {}))
    assert (policy.observation_space, policy.action_space) == (
        env.observation_space,
        env.action_space,
    )
    assert all(map(env.action_space.contains, chosen))


def export_from_a_loop_of_ones_own(file):
    """Return the actions that the file is to give."""
    torch.manual_seed(0)
    chain = T.Compose(T.ActionClip(), T.VecNorm(), T.CatFrames(2, -1))
    env = TransformedEnv(SerialEnv(3, lambda: GymEnv("Pendulum-v1")), chain)
    actor = make_actor_critic(env, memory="gru")[0]
    env.rollout(20, actor)
    manifest = export_policy(env, file, policy=actor)
    *inputs, actions = taped(gym.make("Pendulum-v1"), env.transform, actor, 10)
    save_inputs(file.parent, manifest, *inputs)
    return actions


@pytest.mark.slow
def test_exports_act_as_the_live_chain_did_in_a_process_without_the_library(live, tmp_path):
    files = {}
    for env_id, (folder, *inputs, actions) in live.items():
        for file in folder / "policy.pt2", folder / "policy.onnx":
            save_inputs(folder, export_policy(folder, file, **given(env_id)), *inputs)
            files[file] = actions
    files[tmp_path / "own.onnx"] = export_from_a_loop_of_ones_own(tmp_path / "own.onnx")
    for name in "export_v1", "export_v2", "export_v3":
        old = shutil.copytree(HERE / "fixtures" / name, tmp_path / name)
        files[old / "policy.onnx"] = np.load(old / "actions.npy")
    subprocess.run([sys.executable, "-I", HERE / "standalone.py", *files], check=True, timeout=300)
    for file, actions in files.items():
        assert_same_actions(np.load(f"{file}.npz"), actions)


def test_a_version_1_checkpoint_acts_as_it_did_when_it_was_written():
    policy, recorded = load_policy(HERE / "fixtures" / "run_v1"), HERE / "fixtures" / "export_v1"
    actions = [policy.act(x) for x in np.load(recorded / "inputs.npz")["observation"]]
    assert actions == np.load(recorded / "actions.npy").tolist()


def test_a_bad_observation_leaves_the_history_as_it_was(live):
    folder, observations, _, _, actions = live["Pendulum-v1"]
    policy = load_policy(folder)
    policy.act(observations[0])
    for bad, message in ([0, np.nan, 0], "not finite"), ([0, 0], r"shape \(2,\)"):
        with pytest.raises(ValueError, match=message):
            policy.act(bad)
    np.testing.assert_allclose(policy.act(observations[1]), actions[1], atol=2e-5)


def test_a_deployed_policy_needs_only_the_actors_inputs(live, tmp_path):
    folder, observations, _, _, actions = live["Groups-v0"]
    for others in {}, {"critic": "anything", "clock": None}:
        action = load_policy(folder).act({"policy": observations[0]["policy"], **others})
        np.testing.assert_allclose(action, actions[0], atol=2e-5)
    inputs = export_policy(folder, tmp_path / "policy.pt2")["inputs"]
    assert [name for name in inputs if "observation" in name] == ["observation.policy"]


def test_a_policy_that_reads_info_asks_for_it(live):
    folder, observations, *_ = live["Taxi-v4"]
    with pytest.raises(TypeError, match=r"reads \['action_mask'\].*act\(observation, info\)"):
        load_policy(folder).act(observations[0])


def test_loading_a_policy_leaves_the_random_stream_alone(live):
    before = torch.get_rng_state()
    load_policy(live["CartPole-v1"][0])
    assert torch.get_rng_state().equal(before)


def test_a_policy_that_reads_the_reward_is_refused_by_name(tmp_path):
    joined = T.CatTensors(["observation", "episode_reward"])
    train(transform=T.Compose(T.RewardNorm(clip=5), T.RewardSum(), joined), out=tmp_path)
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
