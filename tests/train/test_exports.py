"""What is deployed is the policy that was trained: in its bounds, without chance, and proved."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import pipeline.transforms as T
from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv
from pipeline.errors import NonFiniteError
from pipeline.models import make_actor_critic
from pipeline.train import TrainConfig, Trainer, export_policy, load_policy
from tests.toys import Sampling
from tests.train.replays import sharpen, taped
from tests.train.standalone import load
from tests.train.worlds import Bandit, Range, register, small, train

BOX = spaces.Box(-9, 9, (2,))
register("Guarded-v0", lambda token: Bandit())


class File:
    """An exported file, with the methods of a loaded policy."""

    def __init__(self, file):
        manifest, self.step = load(file)
        self.inputs = {n: np.zeros(x["shape"], x["dtype"]) for n, x in manifest["inputs"].items()}
        self.reset()

    def reset(self):
        self.inputs["is_first"] = np.array(True)

    def act(self, observation):
        inputs = self.inputs
        inputs["observation"] = np.array(observation, inputs["observation"].dtype)
        self.outputs = outputs = self.step(inputs)
        inputs |= {name: outputs[f"next_{name}"] for name in inputs if name.startswith("state.")}
        inputs["is_first"] = np.array(False)
        return outputs["action"]


def exported(file, policy, *chain, actions=BOX, observations=BOX):
    env = TransformedEnv(GymWrapper(Sampling(observations, actions)), T.Compose(*chain))
    export_policy(env, file, policy=lambda root: root.set("action", policy(root["observation"])))
    return File(file)


def play(env, policy):
    """Return an episode's observations, actions and return."""
    (observation, _), steps, done = env.reset(seed=0), [], False
    policy.reset()
    while not done:
        seen, action = observation, policy.act(observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((seen, action, reward))
        done = terminated or truncated
    observations, actions, rewards = zip(*steps)
    return observations, actions, sum(rewards)


@pytest.mark.slow
def test_the_onnx_file_of_a_default_ant_run_earns_what_the_loaded_policy_does(tmp_path):
    pytest.importorskip("mujoco")
    with Trainer(TrainConfig("Ant-v5", steps=4096, out=tmp_path)) as trainer:
        trainer.train()
    export_policy(tmp_path, tmp_path / "ant.onnx")
    env, policy = gym.make("Ant-v5"), load_policy(tmp_path)
    observations, actions, earned = play(env, File(tmp_path / "ant.onnx"))
    np.testing.assert_allclose([policy.act(x) for x in observations], actions, rtol=0, atol=1e-5)
    # Contacts are chaotic: a change in each action's last bit moves the return by up to 1%.
    assert earned == pytest.approx(play(env, policy)[2], rel=0.03)


def test_onnx_keeps_constants_that_are_nearly_zero_or_one(tmp_path):
    def policy(x):
        return torch.cat(
            [1e-4 / (x[:1] ** 2 + 1e-8).sqrt(), (x[1:] * (1 + 2**-18) - x[1:]) * 2**18]
        )

    assert exported(tmp_path / "a.onnx", policy).act([0, 2]) == pytest.approx([1, 2])


def test_onnx_takes_the_sign_of_integers(tmp_path):
    counts, sign = spaces.Box(-9, 9, (2,), np.int64), T.SignTransform(["observation"])
    file = exported(tmp_path / "a.onnx", lambda x: x.float(), sign, observations=counts)
    assert file.act([-7, 3]).tolist() == [-1, 1]


def test_a_file_that_hides_a_nan_behind_an_argmax_is_not_written(tmp_path, monkeypatch):
    export = torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: export(*a, **k | {"optimize": True}))
    norm = T.VecNorm(clip=5)
    constant = spaces.Box(np.float32([-9, 3]), np.float32([9, 3]))
    TransformedEnv(GymWrapper(Sampling(constant, BOX)), norm).rollout(9)
    with pytest.raises(ValueError, match="differs from the live policy"):
        exported(tmp_path / "a.onnx", torch.argmax, norm.clone(), actions=spaces.Discrete(2))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.pt2", "a.onnx"])
def test_a_file_that_differs_leaves_the_earlier_one_as_it_was(tmp_path, name):
    calls = []

    def counting(x):  # Tracing takes the count for a constant.
        calls.append(None)
        return x * 0 + len(calls) % 5

    (tmp_path / name).write_bytes(b"earlier")
    with pytest.raises(ValueError, match="differs from the live policy. Its output 'action'"):
        exported(tmp_path / name, counting)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


def test_a_policy_that_only_gives_nan_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="fails for all the inputs tried. It gives NaN"):
        exported(tmp_path / "a.pt2", lambda x: x * torch.nan)


def test_a_trainers_actor_is_exported_after_it_has_followed_a_pending_edit(tmp_path):
    with Trainer(small("Pendulum-v1"), transform=T.Compose(T.ActionClip(), T.VecNorm())) as trainer:
        trainer.update()
        simulator, chain = gym.make("Pendulum-v1"), trainer.env.transform
        observations, _, _, actions = taped(simulator, chain, trainer.actor, 5)
        chain.pop()
        export_policy(trainer.env, tmp_path / "a.pt2", policy=trainer.actor)
    file = File(tmp_path / "a.pt2")
    np.testing.assert_allclose([file.act(x) for x in observations], actions, atol=1e-5)


def test_a_token_in_env_kwargs_is_in_no_file_but_the_private_checkpoint(tmp_path):
    train("Guarded-v0", out=tmp_path, env_kwargs={"token": "hunter2"})
    for name in "a.pt2", "a.onnx":
        export_policy(tmp_path, tmp_path / name)
    [holder] = [file for file in tmp_path.iterdir() if b"hunter2" in file.read_bytes()]
    assert (holder.name, holder.stat().st_mode & 0o077) == ("checkpoint.safetensors", 0)


def test_a_deployed_action_keeps_to_the_simulators_space(tmp_path):
    config = small("Range-v0", out=tmp_path)
    with Trainer(config, transform=T.Compose(T.VecNorm())) as trainer, torch.no_grad():
        trainer.actor.heads[0].linear.bias.fill_(100)
        trainer.save()
        simulator = Range()
        TransformedEnv(GymWrapper(simulator), T.VecNorm()).rollout(1, trainer.actor)
    assert simulator.actions[0].tolist() == [30]
    export_policy(tmp_path, tmp_path / "a.onnx")
    for policy in load_policy(tmp_path), File(tmp_path / "a.onnx"):
        assert policy.act([0.5]).tolist() == [30]


@pytest.mark.parametrize(
    ("name", "actions", "policy", "fault"),
    [
        ("a.onnx", spaces.Discrete(2, start=-1), lambda x: x.argmax(), -(2**63)),
        ("a.onnx", spaces.Box(-1, 1, (2,)), lambda x: x[:2], np.nan),
        ("a.pt2", spaces.MultiBinary(2), lambda x: (x[:2] > 0).to(torch.int8), -128),
    ],
)
def test_a_nan_observation_gives_no_action_and_leaves_the_history(
    tmp_path, name, actions, policy, fault
):
    chain = T.ClipTransform(["observation"], low=-5, high=5), T.CatFrames(2, -1)
    file = exported(tmp_path / name, lambda x: policy(x[:2]), *chain, actions=actions)
    first = file.act([1, -1])
    for bad in np.nan, np.inf:
        assert np.array_equal(file.act([0, bad]), np.full(actions.shape, fault), equal_nan=True)
        assert not file.outputs["valid"]
    assert np.array_equal(file.act([-1, 1]), first) and file.outputs["valid"]


def test_a_mask_that_allows_nothing_gives_no_action(tmp_path):
    train("Masked-v0", out=tmp_path)
    export_policy(tmp_path, tmp_path / "a.onnx")
    file = File(tmp_path / "a.onnx")
    for mask, action in ([0, 0, 1, 0], 2), ([0, 0, 0, 0], -(2**63)):
        outputs = file.step(file.inputs | {"observation.action_mask": np.int8(mask)})
        assert (outputs["action"], outputs["valid"]) == (action, any(mask))


def test_a_tuple_of_masks_is_followed_and_checked(tmp_path):
    masks = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    env = TransformedEnv(Sampling(spaces.Dict(action_mask=masks), spaces.MultiDiscrete([2, 3])))
    export_policy(env, tmp_path / "a.pt2", policy=make_actor_critic(env)[0])
    file = File(tmp_path / "a.pt2")
    inputs = file.inputs | {"observation.action_mask.0": np.int8([0, 1])}
    outputs = file.step(inputs | {"observation.action_mask.1": np.int8([0, 0, 1])})
    assert outputs["action"].tolist() == [1, 2] and outputs["valid"]
    assert not file.step(inputs | {"observation.action_mask.1": np.int8([0, 0, 0])})["valid"]


class MaskedByMethod(Bandit):
    def action_masks(self):
        return np.array([True, True])


def test_a_mask_from_the_simulators_method_is_given_in_info(tmp_path):
    train(env=lambda n: SerialEnv(n, lambda: GymWrapper(MaskedByMethod())), out=tmp_path)
    policy = load_policy(tmp_path)
    assert [policy.act([1.0], {"action_mask": mask}) for mask in np.eye(2, dtype=bool)] == [0, 1]
    with pytest.raises(ValueError, match="info lacks 'action_mask'"):
        policy.act([1.0], {})


def test_an_observation_that_the_chain_mends_is_valid(tmp_path):
    there, back = T.Rename(["observation"], ["x"]), T.Rename(["x"], ["observation"])
    file = exported(tmp_path / "a.pt2", lambda x: x, there, T.ReplaceNonFinite(), back)
    assert file.act([1, 2]).tolist() == file.act([np.nan, 0]).tolist() == [1, 2]


def test_a_nan_that_the_chain_makes_is_no_action_either(tmp_path):
    root = T.UnaryTransform(["observation"], fn=lambda x: (x + 5).sqrt())
    train(transform=root.clone(), out=tmp_path)
    with pytest.raises(NonFiniteError, match="made that of a finite observation"):
        load_policy(tmp_path, transform=root).act([0, -6, 0, 0])
    export_policy(tmp_path, tmp_path / "a.pt2", transform=root)
    assert File(tmp_path / "a.pt2").act([0, -6, 0, 0]) == -(2**63)


def test_noise_random_lag_and_sticking_are_not_deployed(tmp_path):
    chain = [
        T.AddNoise(1.0, ["observation"], ["action"], bias_std=1.0),
        T.AddNoise(1.0, distribution="uniform"),
        T.Delay((0, 3), ["observation"], ["action"]),
        T.StickyAction(1.0),
    ]
    file = exported(tmp_path / "a.onnx", lambda x: x, *chain)
    assert [file.act([t, -t]).tolist() for t in range(4)] == [[t, -t] for t in range(4)]


def test_a_run_with_a_bare_add_noise_acts_as_its_actor_does_without_noise(tmp_path):
    trainer = train("Pendulum-v1", T.AddNoise(1.0), sharpen, out=tmp_path)
    observations, _, _, actions = taped(gym.make("Pendulum-v1"), T.ActionClip(), trainer.actor, 3)
    policy = load_policy(tmp_path)
    np.testing.assert_allclose([policy.act(x) for x in observations], actions, atol=2e-5)


def test_a_random_discretizer_is_deployed_at_the_middle_of_its_interval(tmp_path):
    bins = T.ActionDiscretizer(3, sampling="random")
    file = exported(tmp_path / "a.pt2", lambda x: (x > 0).long() * 2, bins)
    assert file.act([-1, 1]).tolist() == file.act([-1, 1]).tolist() == [-6, 6]


class Jitter(T.Transform):
    def count_draws(self, specs):
        return 2

    def update(self, frame, state, draws):
        return {"shift": draws - 0.25}

    def render(self, frame, state):
        return frame | {"observation": frame["observation"] + state["shift"]}


def test_a_random_transform_of_ones_own_says_what_it_draws_when_deployed(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Jitter at .* is random.*deployed_draw"):
        exported(tmp_path / "a.pt2", lambda x: x, Jitter(["observation"]))
    monkeypatch.setattr(Jitter, "deployed_draw", 0.25, raising=False)
    file = exported(tmp_path / "a.pt2", lambda x: x, Jitter(["observation"]))
    assert file.act([1, 2]).tolist() == [1, 2]


class Dropout(Jitter):
    def render(self, frame, state):
        return frame | {"observation": frame["observation"] * (state["shift"] > 0)}


class DropoutInTraining(Dropout):
    def render(self, frame, state):
        return super().render(frame, state) if self.training else frame


def test_a_transform_that_ignores_its_draws_in_evaluation_is_deployed_as_it_is(tmp_path):
    file = exported(tmp_path / "a.pt2", lambda x: x, DropoutInTraining(["observation"]))
    assert file.act([1, 2]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="Dropout at .* is random"):
        exported(tmp_path / "a.pt2", lambda x: x, Dropout(["observation"]))


def test_a_function_that_draws_its_own_noise_has_to_be_given_without_it(tmp_path):
    noisy = T.UnaryTransform(["observation"], fn=lambda x: x + torch.randn_like(x))
    train(transform=noisy.clone(), out=tmp_path)
    with pytest.raises(ValueError, match="two values for one observation.*Give transform="):
        load_policy(tmp_path, transform=noisy)
    quiet = T.UnaryTransform(["observation"], fn=lambda x: x)
    assert load_policy(tmp_path, transform=quiet).act([0, 0, 0, 0]) in (0, 1)
