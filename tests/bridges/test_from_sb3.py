"""SB3's agents as a chain and a policy, beside their own predict."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common import vec_env as sb3

import pipeline.transforms as T
from pipeline.bridges import from_sb3, to_sb3
from pipeline.envs import GymEnv, TransformedEnv
from pipeline.train import Trainer, export_policy
from tests.bridges.test_to_sb3 import Picky
from tests.toys import Sampling
from tests.train.worlds import small

IMAGE, VECTOR = spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Box(-9, 50, (3,), np.float64)
MIXED = spaces.Dict(image=IMAGE, speed=VECTOR)
TORQUES = spaces.Box(np.float32([-1, 2]), np.float32([3, 2.01]))


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=7)


def normalised(env, **options):
    return sb3.VecNormalize(env, clip_obs=1.2, **options)


def trained(kind, env):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    options = {"buffer_size": 64, "learning_starts": 30, "batch_size": 8}
    if kind not in (DQN, SAC, TD3):
        options = {"n_steps": 32} | ({} if kind is A2C else {"batch_size": 32, "n_epochs": 1})
    model = kind(policy, env, seed=0, policy_kwargs={"net_arch": [16]}, **options).learn(32)
    for weights in model.policy.parameters():  # So that the actions vary, and reach their bounds.
        torch.nn.init.normal_(weights, 0, weights[0].numel() ** -0.5 * (weights.ndim > 1))
    return model


AGENTS = {
    "PPO": (PPO, pendulum, lambda x: sb3.VecFrameStack(normalised(sb3.VecMonitor(x)), 3)),
    "A2C": (
        A2C,
        lambda: Sampling(spaces.Discrete(5), spaces.MultiDiscrete([2, 3])),
        sb3.VecCheckNan,
    ),
    "SAC": (SAC, lambda: Sampling(VECTOR, TORQUES), lambda x: normalised(sb3.VecFrameStack(x, 2))),
    "TD3": (TD3, lambda: Sampling(MIXED, TORQUES), lambda x: sb3.VecExtractDictObs(x, "speed")),
    "DQN": (DQN, lambda: Sampling(IMAGE, spaces.Discrete(9)), lambda x: sb3.VecFrameStack(x, 2)),
    "a Dict": (
        PPO,
        lambda: Sampling(MIXED, TORQUES),
        lambda x: sb3.VecFrameStack(
            sb3.VecTransposeImage(normalised(x, norm_obs_keys=["speed"])), 2
        ),
    ),
    "masks": (MaskablePPO, lambda: Picky(5), normalised),
}


def predicted(model, vec_env, steps=30):
    vec_env.seed(1)
    seen, actions = vec_env.reset(), []
    for _ in range(steps):
        masks = (
            {"action_masks": vec_env.env_method("action_masks")}
            if vec_env.has_attr("action_masks")
            else {}
        )
        actions.append(model.predict(seen, deterministic=True, **masks)[0][0])
        seen = vec_env.step([actions[-1]])[0]
    return np.array(actions)


def from_file(file, env, steps=30):
    """Return the actions of a plain Gymnasium loop."""
    session, actions = onnxruntime.InferenceSession(file), []
    names, wanted = (
        [each.name for each in x] for x in (session.get_outputs(), session.get_inputs())
    )
    dtypes = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(uint8)": "u1"}
    state = {
        x.name: np.zeros(x.shape, dtypes[x.type])
        for x in session.get_inputs()
        if "state." in x.name
    }
    seen, is_first = env.reset(seed=1)[0], True
    for _ in range(steps):
        given = {f"observation.{k}": x for k, x in seen.items()} if isinstance(seen, dict) else {}
        given |= {"observation": seen, "is_first": is_first, **state}
        given["info.action_mask"] = getattr(env, "action_masks", list)()
        outputs = dict(zip(names, session.run(None, {x: np.asarray(given[x]) for x in wanted})))
        state = {name: outputs[f"next_{name}"] for name in state}
        actions.append(outputs["action"])
        seen, _, terminated, truncated, _ = env.step(actions[-1][()])
        if is_first := terminated or truncated:
            seen = env.reset()[0]
    return np.array(actions)


@pytest.mark.parametrize("name", AGENTS)
def test_one_onnx_file_acts_as_predict_does(name, tmp_path):
    kind, make, wrap = AGENTS[name]
    model = trained(kind, vec_env := wrap(sb3.DummyVecEnv([make])))
    chain, policy = from_sb3(model, vec_env)
    export_policy(TransformedEnv(make(), chain), tmp_path / "agent.onnx", policy=policy)
    if norm := model.get_vec_normalize_env():
        norm.training = False
    simulator = make()
    vec_env.set_attr("episode", -1)
    wanted = predicted(model, vec_env)
    assert len(np.unique(wanted, axis=0)) > 1
    np.testing.assert_allclose(from_file(tmp_path / "agent.onnx", simulator), wanted, atol=1e-4)


@pytest.mark.parametrize("kind", [PPO, SAC])
def test_a_policy_from_behind_a_bridge_is_exported_with_its_chain(kind, tmp_path):
    members = T.ActionClip(), T.LastAction(), T.VecNorm(), T.CatFrames(2, -1, ["observation"])
    env = TransformedEnv(pendulum(), T.Compose(*members))
    model = trained(kind, to_sb3(env))
    chain, policy = from_sb3(model)
    env.transform.freeze()
    wanted = predicted(model, model.get_env())
    for whole in env, TransformedEnv(pendulum(), chain.clone()):
        export_policy(whole, tmp_path / "agent.onnx", policy=policy)
        np.testing.assert_allclose(
            from_file(tmp_path / "agent.onnx", pendulum()), wanted, atol=1e-4
        )
    with pytest.raises(ValueError, match="behind 1 ActionClip, but this chain has 2"):
        export_policy(TransformedEnv(env, chain), tmp_path / "agent.onnx", policy=policy)


def test_a_loaded_model_teaches_a_run(tmp_path):
    vec_env = normalised(sb3.VecFrameStack(sb3.DummyVecEnv([pendulum]), 2))
    trained(TD3, vec_env).save(tmp_path / "agent")
    with pytest.raises(TypeError, match="needs the VecEnv"):
        from_sb3(TD3.load(tmp_path / "agent"))
    chain, policy = from_sb3(TD3.load(tmp_path / "agent"), vec_env)
    config = small("Pendulum-v1", refit_steps=8000, hidden_sizes=(64, 64))
    with Trainer(config, transform=chain.clone(), start_from=(chain, policy)) as trainer:
        data = TransformedEnv(GymEnv("Pendulum-v1"), chain).rollout(100, policy)
        error = trainer.actor.get_dist(data).mode - data["action"]
    assert error.square().mean() < 0.1 * data["action"].square().mean()


def test_a_loaded_model_is_refused_without_its_statistics(tmp_path):
    def make():
        return to_sb3(TransformedEnv(pendulum(), T.VecNorm()))

    trained(PPO, make()).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="has seen no 'observation' yet"):
        from_sb3(PPO.load(tmp_path / "agent", make()))
    with pytest.raises(ValueError, match="trained behind a VecNormalize"):
        from_sb3(PPO.load(tmp_path / "agent"), sb3.DummyVecEnv([pendulum]))


class Doubling(sb3.VecMonitor):
    pass


def test_what_cannot_be_carried_or_does_not_fit_is_refused_by_name(tmp_path):
    def around(wrap):
        return sb3.DummyVecEnv([lambda: wrap(pendulum())])

    model = trained(SAC, vec_env := normalised(sb3.DummyVecEnv([pendulum])))
    plain = trained(SAC, sb3.DummyVecEnv([pendulum]))
    with pytest.raises(ValueError, match="trained behind a VecNormalize"):
        from_sb3(model, plain.get_env())
    for other, message in [
        (Doubling(vec_env), "The Doubling cannot be carried"),
        (around(gym.wrappers.NormalizeObservation), "<NormalizeObservation<"),
        (around(lambda x: gym.wrappers.TransformAction(x, np.negative, None)), "<TransformAction<"),
        (sb3.VecFrameStack(vec_env, 2), "Give it the wrappers that the model was trained behind"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_sb3(plain, other)
    with pytest.raises(TypeError, match="RecurrentPPO"):
        from_sb3(RecurrentPPO("MlpLstmPolicy", vec_env))
    chain, policy = from_sb3(model, vec_env)
    (learned_more := TransformedEnv(pendulum(), chain.clone().unfreeze())).rollout(3)
    rescaled = gym.wrappers.RescaleAction(pendulum(), np.float32(0), np.float32(1))
    for env, message in [
        (TransformedEnv(pendulum()), "behind 1 VecNorm, but this chain has 0"),
        (learned_more, "other statistics"),
        (TransformedEnv(rescaled, chain), "the same Gymnasium wrappers"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_policy(env, tmp_path / "agent.pt2", policy=policy)
