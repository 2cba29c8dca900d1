"""Whatever a policy or a chain gives, a simulator gets an action from its space."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from pipeline.envs import GymWrapper, PettingZooEnv, SerialEnv, TensorEnv, TransformedEnv
from pipeline.transforms import LastAction
from tests.agent_toys import Shifts
from tests.tensor_toys import Counters, on_tensors
from tests.toys import Counting

SPACE = gym.spaces.Box(np.float32([0, -np.inf, -1]), np.float32([10, 1, 1]))
GIVEN, CLAMPED = [22.5, -50, -3], [10, -50, -1]


def bounded():
    return Counting(action_space=SPACE)


def step(env, action):
    root = env.reset()
    return env.step(root.set("action", torch.tensor(action).expand(env.action_spec.shape)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymWrapper(bounded()),
        lambda: SerialEnv(2, bounded),
        lambda: GymWrapper(gym.vector.SyncVectorEnv([bounded] * 2)),
    ],
)
def test_a_gymnasium_env_gets_the_clamped_action_and_the_data_keeps_the_policys(make):
    env = TransformedEnv(make(), LastAction())
    data = step(env, GIVEN)
    assert (np.array(env.get_attr("actions")) == CLAMPED).all()
    for action in data["action"], data["next", "last_action"]:
        assert (action == torch.tensor(GIVEN)).all()


def test_each_part_of_a_nested_action_stays_an_array_of_its_space():
    space = gym.spaces.Dict(one=gym.spaces.Box(0, 1, ()), free=gym.spaces.Box(-np.inf, np.inf))
    env = GymWrapper(Counting(action_space=space))
    env.step(env.reset().update({"action": {"one": torch.tensor(3.0), "free": torch.ones(1) * 9}}))
    (action,) = env.get_attr("actions")
    assert action == {"one": 1, "free": 9} and type(action["one"]) is np.ndarray


@pytest.mark.parametrize("executor", [lambda env: env, on_tensors])
def test_a_tensor_simulator_gets_the_clamped_action(executor):
    simulator = Counters()
    step(executor(TensorEnv(simulator)), [[-7.0], [0.5]])
    assert simulator.last_action.tolist() == [[-1], [0.5]]


def test_each_agent_gets_the_clamped_action():
    class Continuous(Shifts):
        def action_space(self, agent):
            return SPACE

        def step(self, actions):
            self.taken = [action.tolist() for action in actions.values()]
            return super().step(actions)

    env = PettingZooEnv(1, Continuous)
    step(env, GIVEN)
    assert env.get_attr("taken") == [[CLAMPED] * 2]
