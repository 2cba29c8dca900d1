"""Doubles of the simulators that are recognised, each keeping the contract of the real one.

``make test-simulators`` runs the real mjlab, ManiSkill and EnvPool.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline.envs import GymWrapper, TensorEnv, TransformedEnv
from pipeline.specs import Unbounded
from pipeline.transforms import StepCounter
from tests.tensor_toys import DISABLED, SAME_STEP, Counters, on_tensors, play
from tests.toys import Counting

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROOTS = [[1, 2, 11, 12], [1, 2, 3, 11]]
LAST, REPEATED = [[2, 3, 12, 13], [2, 3, 4, 12]], [[2, 2, 12, 12], [2, 3, 3, 12]]


@pytest.fixture(params=[lambda env: env, on_tensors], ids=["host", "tensors"])
def wrap(request):
    return lambda simulator, **options: request.param(TensorEnv(simulator, **options))


def observed(env, key):
    data = play(env, 4)
    return data[key][..., 0].tolist(), data["next", key][..., 0].tolist()


def assert_truncates(env, key):
    data = play(TransformedEnv(env, StepCounter(2)), 3)
    assert (data[key][..., 0] % 10).tolist() == [[1, 2, 1], [1, 2, 1]]
    assert (data[key][:, 2] - data[key][:, 0]).tolist() == [[10], [10]]


def reset_ids(counters, ids):
    if ids is None:
        return counters.reset()[0]
    assert len(ids)
    mask = torch.zeros(2, dtype=torch.bool).index_fill(0, ids, True)
    return counters.reset(options={"reset_mask": mask})[0]


class IsaacDirect(gym.Env):
    """It reuses ``extras``, where ``final_obs`` stays until the next step with a reset."""

    __module__ = "isaaclab.envs"
    is_vector_env, num_envs, device = True, 2, "cpu"
    single_observation_space = gym.spaces.Dict(policy=Counters.single_observation_space)
    single_action_space = Counters.single_action_space

    def __init__(self, compute_final_obs):
        self.counters, self.extras = Counters(SAME_STEP), {}
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs)

    def reset(self, seed=None, options=None):
        return {"policy": self.counters.reset()[0]}, self.extras

    def step(self, action):
        observation, *outcome, info = self.counters.step(action)
        if outcome[1].any():
            self.extras["log"] = {"length": info["final_info"]["t"][outcome[1]].float().mean()}
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {"policy": info["final_obs"]}
        return {"policy": observation}, *outcome, self.extras


class IsaacManagerBased(IsaacDirect):
    observation_manager = None

    def reset(self, seed=None, env_ids=None, options=None):
        return {"policy": reset_ids(self.counters, env_ids)}, self.extras


def test_isaac_lab(wrap):
    made = gym.wrappers.OrderEnforcing(IsaacDirect(True))  # As gym.make returns it.
    assert observed(wrap(made), "policy") == (ROOTS, LAST)
    assert not wrap(made).can_reset_rows
    assert observed(wrap(IsaacDirect(False)), "policy") == (ROOTS, LAST)
    as_it_is = wrap(IsaacDirect(False), repeat_last_observation=True)
    assert observed(as_it_is, "policy") == (ROOTS, REPEATED)
    assert_truncates(wrap(gym.wrappers.OrderEnforcing(IsaacManagerBased(True))), "policy")
    logged = play(wrap(IsaacDirect(True), info_keys={("log", "length"): Unbounded(())}), 3)
    assert logged["next", "log", "length"].tolist() == [[0, 2, 3]] * 2


class Mjlab:
    __module__ = "mjlab.envs"
    num_envs, device = 2, "cpu"
    single_action_space = SimpleNamespace(shape=(1,), dtype="float32", low=-np.inf, high=np.inf)
    single_observation_space = SimpleNamespace(spaces={"actor": single_action_space})

    def __init__(self, auto_reset):
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        self.counters = Counters()

    def reset(self, *, seed=None, env_ids=None, options=None):
        return {"actor": reset_ids(self.counters, env_ids)}, {}

    def step(self, action):
        self.counters.mode = SAME_STEP if self.cfg.auto_reset else DISABLED
        observation, *outcome, _ = self.counters.step(action)
        return {"actor": observation}, *outcome, {}


def test_mjlab(wrap):
    assert observed(wrap(Mjlab(False)), "actor") == (ROOTS, LAST)
    assert_truncates(wrap(Mjlab(False)), "actor")
    assert observed(wrap(Mjlab(True)), "actor") == (ROOTS, LAST)
    assert observed(wrap(Mjlab(True), repeat_last_observation=True), "actor") == (ROOTS, REPEATED)


class ManiSkill(gym.vector.VectorEnv):
    __module__ = "mani_skill.vector"
    num_envs, device = 2, torch.device("cpu")
    single_observation_space = Counters.single_observation_space
    single_action_space = Counters.single_action_space

    def __init__(self, auto_reset):
        self.metadata, self.auto_reset = {"autoreset_mode": SAME_STEP}, auto_reset
        self.counters = Counters(SAME_STEP if auto_reset else DISABLED, final="final_observation")

    def reset(self, *, seed=None, options=None):
        return reset_ids(self.counters, (options or {}).get("env_idx")), {}

    def step(self, action):
        *results, info = self.counters.step(action)
        return *results, info if results[2].any() else {}


@pytest.mark.parametrize("auto_reset", [False, True])
def test_mani_skill(wrap, auto_reset):
    assert observed(wrap(ManiSkill(auto_reset)), "observation") == (ROOTS, LAST)
    assert_truncates(wrap(ManiSkill(auto_reset)), "observation")


class VecEnv:
    """Its second row ends by a time limit."""

    num_envs, num_actions, device = 2, 1, "cpu"

    def __init__(self, gives_last):
        self.counters, self.gives_last = Counters(SAME_STEP), gives_last
        self.counters.reset()

    def get_observations(self):
        return TensorDict(policy=self.counters.observe(), batch_size=[2])

    def step(self, action):
        _, reward, done, _, info = self.counters.step(action)
        extras = {"time_outs": done & torch.tensor([False, True])}
        if self.gives_last:
            extras["final_obs"] = TensorDict(policy=info["final_obs"], batch_size=[2])
        return self.get_observations(), reward, done.long(), extras


def test_rsl_rl(wrap):
    env = wrap(VecEnv(True))
    data = env.rollout(4, break_when_any_done=False)
    assert data["next", "policy"][..., 0].tolist() == LAST
    assert data["next", "terminated"][..., 0].int().tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]
    assert data["next", "truncated"][..., 0].int().tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]
    with pytest.raises(ValueError, match="no reset method.*auto_reset=False"):
        env.reset()
    with pytest.raises(ValueError, match="final_obs.*repeat_last_observation=True"):
        wrap(VecEnv(False)).rollout(4, break_when_any_done=False)
    repeating = wrap(VecEnv(False), repeat_last_observation=True)
    with pytest.warns(UserWarning, match="ignores the seed"):
        assert observed(repeating, "policy") == (ROOTS, REPEATED)


class TimedVecEnv(VecEnv):
    max_episode_length = 3
    episode_length_buf = property(lambda self: self.counters.t)


def test_a_vec_env_without_reset_starts_new_episodes_by_its_time_limit(wrap):
    env = wrap(TimedVecEnv(True))
    env.rollout(1)
    assert env.reset()["policy"].tolist() == [[11], [11]]


@pytest.mark.parametrize("kind", [IsaacDirect, Mjlab, ManiSkill, VecEnv])
def test_gymwrapper_points_to_tensor_env(kind):
    with pytest.raises(TypeError, match="TensorEnv"):
        GymWrapper(kind(True))


class EnvPool(gym.vector.SyncVectorEnv):
    """A reset returns only its own rows, here in reverse order."""

    __module__ = "envpool.python"

    def reset(self, *, seed=None, options=None):
        assert seed is None
        ids = options["reset_mask"].nonzero()[0][::-1] if options else np.arange(self.num_envs)
        return super().reset(options=options)[0][ids], {"env_id": ids}


def test_envpool_resets_rows_and_warns_of_a_seed():
    env = GymWrapper(EnvPool([lambda n=n: Counting(2 + n % 2, 100 * n) for n in range(3)]))
    with pytest.warns(UserWarning, match="Pass seed to envpool.make"):
        data = play(env, 4)
    assert data["observation"][..., 0].tolist() == [
        [1, 2, 11, 12],
        [101, 102, 103, 111],
        [201, 202, 211, 212],
    ]
