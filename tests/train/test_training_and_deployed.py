"""What differs between a chain in training and the same chain in evaluation or deployment."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymWrapper, ParallelEnv, SerialEnv, TransformedEnv
from pipeline.train import Trainer, evaluate, export_policy, load_policy, read_metrics
from tests.tensor_toys import Counters
from tests.toys import Counting
from tests.train.replays import acts, assert_same_actions, sharpen, taped
from tests.train.worlds import small, train
from tests.transforms.test_sim_to_real import WIDE, Residual, TwoRewards


@T.register_transform
class BlindInTraining(T.TensorTransform):
    def transform_tensor(self, x):
        return x * 0 if self.training else x


def onnx_actions(file, observations, firsts):
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_outputs()]
    states = [each for each in session.get_inputs() if each.name.startswith("state.")]
    dtypes = {"tensor(float)": np.float32, "tensor(bool)": bool, "tensor(int64)": np.int64}
    state, actions = {x.name: np.zeros(x.shape, dtypes[x.type]) for x in states}, []
    for observation, first in zip(observations, firsts):
        given = {"observation": observation, "is_first": np.array(first), **state}
        outputs = dict(zip(names, session.run(None, given)))
        state = {name: outputs[f"next_{name}"] for name in state}
        actions.append(outputs["action"])
    return np.array(actions)


def test_evaluation_the_policy_and_its_file_agree(tmp_path):
    penalty = T.UnaryTransform(["reward"], fn=torch.neg)
    chain = T.Compose(
        T.ReplaceNonFinite(),
        T.TrainingOnly(T.Compose(T.AddNoise(9.0), T.StickyAction(0.9), penalty)),
        T.Delay(1, ["observation"], ["action"]),
        BlindInTraining(["observation"]),
        T.LastAction(),
        T.ActionSmoothing(0.5),
        T.ActionClip(),
    )
    given = chain.clone()
    with Trainer(small("Pendulum-v1", out=tmp_path), transform=chain) as trainer:
        sharpen(trainer)
        trainer.save()
        simulator = gym.make("Pendulum-v1", max_episode_steps=9)
        *inputs, actions = taped(simulator, trainer.env.transform.clone().eval(), trainer.actor)
        evaluated = evaluate(TransformedEnv(simulator, chain.clone()), trainer.actor, 1, seed=0)
        assert chain.training and chain[3].training

    policy = load_policy(tmp_path, transform=given)
    assert_same_actions({"action": np.array(acts(policy, *inputs))}, actions)
    export_policy(tmp_path, tmp_path / "policy.onnx", transform=given)
    exported = onnx_actions(tmp_path / "policy.onnx", inputs[0], inputs[2])
    assert_same_actions({"action": exported}, actions)
    simulator.reset(seed=0)
    assert evaluated == pytest.approx([sum(simulator.step(each)[1] for each in actions[:9])])


@pytest.mark.parametrize("kind", [SerialEnv, lambda n, make: ParallelEnv(n, make, workers=1)])
def test_evaluation_switches_the_chains_inside_a_batch_and_switches_them_back(kind):
    def make():
        return TransformedEnv(Counting(9), T.TrainingOnly(T.TerminateTransform(lambda data: True)))

    with kind(2, make) as env:
        assert evaluate(env, lambda root: root.set("action", torch.zeros(2).long()), 2) == [45, 45]
        assert env.rollout(5).shape == (2, 1)


def test_a_residual_controller_deploys_unless_it_may_read_the_reward(tmp_path):
    env = TransformedEnv(Counting(action_space=WIDE), residual := Residual())
    idle = lambda root: root.set("action", root["observation"] * 0)  # noqa: E731
    export_policy(env, tmp_path / "policy.onnx", policy=idle)
    assert onnx_actions(tmp_path / "policy.onnx", np.float32([[7]]), [True]).tolist() == [[7]]
    residual.in_keys = None
    with pytest.raises(ValueError, match="Declare its in_keys"):
        export_policy(env, tmp_path / "policy.onnx", policy=idle)


def test_an_explosion_is_in_the_metrics_and_spoils_no_return(tmp_path):
    def make(n):
        return Counters(lengths=[3] * n, poison=13)

    chain = T.Compose(T.ReplaceNonFinite(), T.VecNorm())
    train(env=make, transform=chain, out=tmp_path, eval_every=64, eval_episodes=4)
    first, second = read_metrics(tmp_path)
    assert (first["non_finite"], second["non_finite"]) == (1, 0)
    assert set(first["returns"]) == {1, 6} and second["eval_return"] == (6 + 6 + 6 + 1) / 4
    policy = load_policy(tmp_path)
    assert policy.act([2.0]) == policy.act([np.nan])


def test_a_vector_reward_is_no_input_of_the_policy(tmp_path):
    def make(n):
        return SerialEnv(n, lambda: GymWrapper(TwoRewards(), reward_vector_size=2))

    trainer = train(env=make, transform=T.LineariseRewards([1, 0]), out=tmp_path)
    assert trainer.critic.in_keys == ["observation"] and trainer.metrics["mean_return"] == 23
    assert load_policy(tmp_path).act([1.0]) in (0, 1)
