"""The usual forms of an action mask, from the simulator to the default actor."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from pipeline.envs import GymWrapper, SerialEnv, TensorEnv, check_env_specs, to_gymnasium
from pipeline.models import make_actor_critic
from pipeline.train import TrainConfig, Trainer, load_policy
from tests.tensor_toys import Counters, on_tensors, play


class Picky(gym.Env):
    """At step ``t`` it takes only the choice ``t % n`` of each element, for three steps."""

    def __init__(self, name=None, place="observation", joined=False, nvec=(2, 3)):
        self.name, self.place, self.joined, self.nvec = name, place, joined, nvec
        self.action_space, entries = spaces.MultiDiscrete(nvec), {"t": spaces.Box(0, 3, (1,))}
        if place == "observation":
            parts = spaces.Tuple(map(spaces.MultiBinary, nvec))
            entries[name] = spaces.MultiBinary(sum(nvec)) if joined else parts
        self.observation_space = spaces.Dict(entries)

    def mask(self):
        parts = tuple((np.arange(n) == self.t % n).astype(np.int8) for n in self.nvec)
        return np.concatenate(parts) if self.joined else parts

    def results(self):
        mask = {self.place: {self.name: self.mask()}}
        return {"t": np.float32([self.t]), **mask.get("observation", {})}, mask.get("info", {})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.results()

    def step(self, action):
        assert list(action) == [self.t % n for n in self.nvec]
        self.t += 1
        observation, info = self.results()
        return observation, 1.0, self.t == 3, False, info


class WithMethod(Picky):
    def __init__(self, joined=True):
        super().__init__(place="method", joined=joined)

    def action_masks(self):
        assert self.t < 3, "A game that is over has no mask."
        return self.mask()


def assert_followed(env):
    with env:
        data = play(env, 7, policy=make_actor_critic(env)[0])
    assert data["next", "done"].sum() == 2 * env.batch_size.numel()


@pytest.mark.parametrize("name", ["action_mask", "action_masks"])
@pytest.mark.parametrize("place", ["observation", "info"])
@pytest.mark.parametrize(("joined", "nvec"), [(True, (2, 3)), (False, (2, 3)), (False, (2, 2))])
def test_the_actor_follows_an_entry_of_either_name_whole_or_in_parts(name, place, joined, nvec):
    info_keys = [name] if place == "info" else None
    make = lambda: Picky(name, place, joined, nvec)  # noqa: E731
    assert_followed(GymWrapper(make(), info_keys=info_keys))
    assert_followed(GymWrapper(SyncVectorEnv([make] * 2), info_keys=info_keys))


def test_parts_keep_their_order_beyond_ten():
    assert_followed(GymWrapper(Picky("action_mask", nvec=(2, 3, 4) * 4)))


@pytest.mark.parametrize(
    "mask",
    [
        spaces.Tuple(map(spaces.MultiBinary, (3, 2))),
        spaces.Dict(a=spaces.MultiBinary(2), b=spaces.MultiBinary(3)),
        spaces.MultiBinary(4),
    ],
)
def test_an_entry_that_does_not_fit_is_refused(mask):
    simulator = Picky("action_masks")
    simulator.observation_space["action_masks"] = mask
    with pytest.raises(ValueError, match="'action_masks' does not fit the action"):
        make_actor_critic(GymWrapper(simulator))


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymWrapper(gym.wrappers.TimeLimit(WithMethod(joined=False), 9)),
        lambda: SerialEnv(2, WithMethod),
        lambda: GymWrapper(SyncVectorEnv([WithMethod] * 2)),
        lambda: GymWrapper(SyncVectorEnv([WithMethod] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
        lambda: GymWrapper(AsyncVectorEnv([WithMethod] * 2)),
    ],
)
def test_the_actor_follows_an_action_masks_method(make):
    assert_followed(make())


def test_a_method_that_does_not_fit_is_refused():
    simulator = WithMethod()
    simulator.action_masks = lambda: [True] * 4
    with pytest.raises(ValueError, match="gave 4 flags.*needs 5"):
        GymWrapper(simulator).reset()


@pytest.mark.parametrize("executor", [lambda env: env, on_tensors])
def test_a_tensor_simulator_may_have_the_method_too(executor):
    class Masked(Counters):
        single_action_space = spaces.Discrete(3)

        def action_masks(self):
            return torch.arange(3) == self.t[:, None]

    env = executor(TensorEnv(Masked()))
    assert play(env, 4, policy=make_actor_critic(env)[0])["action"].tolist() == [
        [0, 1, 0, 1],
        [0, 1, 2, 0],
    ]
    check_env_specs(env)


def test_behind_to_gymnasium_a_method_stays_a_method():
    wrapped = to_gymnasium(GymWrapper(WithMethod()))
    assert wrapped.reset()[0].tolist() == [0]
    assert wrapped.get_wrapper_attr("action_masks")().tolist() == [1, 0, 1, 0, 0]


@pytest.mark.parametrize("make", [WithMethod, lambda: Picky("action_masks")])
def test_a_deployed_policy_follows_the_mask(make, tmp_path):
    config = TrainConfig("picky", steps=16, envs=2, rollout_steps=8, out=tmp_path)
    with Trainer(config, env=lambda n: SerialEnv(n, make)) as trainer:
        trainer.train()
    policy, simulator = load_policy(tmp_path), make()
    observation = simulator.reset()[0]
    for _ in range(3):
        action = policy.act(observation, {"action_mask": simulator.mask()})
        observation = simulator.step(action)[0]
    assert observation["t"] == 3
