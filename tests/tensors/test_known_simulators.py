"""Doubles of the simulators that are recognised, each keeping the contract of the real one.

``make test-simulators`` runs the real mjlab, ManiSkill, MuJoCo Playground and EnvPool.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pipeline.envs import GymWrapper, TensorEnv, TransformedEnv
from pipeline.specs import Unbounded
from pipeline.train import Trainer, evaluate, export_policy, load_policy, read_metrics
from pipeline.transforms import StepCounter
from tests.tensor_toys import DISABLED, SAME_STEP, Counters, on_tensors, play
from tests.toys import Counting
from tests.train.worlds import small, train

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
    observation_manager = SimpleNamespace(_group_obs_term_history_buffer={"policy": {}})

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


class History:
    """Like its ``CircularBuffer``: the first frame after a row's reset fills that row."""

    def __init__(self):
        self.buffer, self.is_new = torch.zeros(2, 3, 1), torch.ones(2, dtype=torch.bool)

    def append(self, frame):
        self.buffer = torch.cat([self.buffer[:, 1:], frame[:, None]], 1)
        self.buffer[self.is_new] = frame[self.is_new, None]
        self.is_new = torch.zeros_like(self.is_new)


class IsaacWithHistory(IsaacManagerBased):
    """Each step and each reset, also of some rows, appends to the history of all."""

    single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(-np.inf, np.inf, (3,)))

    def __init__(self):
        super().__init__(compute_final_obs=False)
        self.counters, self.history = Counters(SAME_STEP, lengths=(9, 9)), History()
        terms = {"policy": {"count": self.history}}
        self.observation_manager = SimpleNamespace(_group_obs_term_history_buffer=terms)

    def observe(self):
        self.history.append(self.counters.observe().clone())
        return {"policy": self.history.buffer.flatten(1)}

    def reset(self, seed=None, env_ids=None, options=None):
        super().reset(env_ids=env_ids)
        self.history.is_new[slice(None) if env_ids is None else env_ids] = True
        return self.observe(), self.extras

    def step(self, action):
        _, *others = super().step(action)
        return self.observe(), *others


def test_resetting_one_row_of_isaac_lab_leaves_the_history_of_the_others(wrap):
    env = wrap(IsaacWithHistory())
    env.rollout(2)
    assert env.reset({"_reset": [True, False]})["policy"].tolist() == [[11, 11, 11], [1, 2, 3]]
    assert env.rand_step()["next", "policy"].tolist() == [[11, 11, 12], [2, 3, 4]]


@pytest.mark.parametrize("has_state", [False, True])
def test_a_chain_cannot_truncate_where_that_would_advance_the_filters_of_other_rows(has_state):
    simulator = IsaacWithHistory()
    modifier = SimpleNamespace(func=SimpleNamespace(reset=print) if has_state else torch.clamp)
    terms = [SimpleNamespace(modifiers=None), SimpleNamespace(modifiers=[modifier])]
    simulator.observation_manager._group_obs_term_cfgs = {"policy": terms}
    assert TensorEnv(simulator).can_reset_rows is not has_state


def test_a_run_on_isaac_lab_evaluates_without_a_second_simulator(tmp_path):
    made = []

    def make(n):
        if made:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        made.append(IsaacDirect(True))
        return made[0]

    def evaluate_too(trainer):
        assert evaluate(trainer.env, trainer.actor, 2) == [3, 6]

    options = {"eval_every": 32, "eval_episodes": 2, "out": tmp_path, "steps": 96}
    train("Isaac", env=make, callback=evaluate_too, **options)
    rows = read_metrics(tmp_path)
    assert [row["eval_return"] for row in rows] == [4.5] * 3
    assert {value for row in rows for value in row["returns"]} == {3, 6}  # Of whole episodes.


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


@pytest.mark.parametrize("kind", [IsaacDirect, Mjlab])
@pytest.mark.parametrize("is_finite", [False, True])
def test_the_time_limit_of_a_finite_horizon_terminates(wrap, kind, is_finite):
    class TimingOut(kind):
        def step(self, action):
            observation, reward, ended, never, extras = super().step(action)
            return observation, reward, never, ended, extras

    simulator = TimingOut(True)
    simulator.cfg.is_finite_horizon = is_finite
    last = play(wrap(simulator), 2)[0, -1]["next"]
    assert (last["terminated"].item(), last["truncated"].item()) == (is_finite, not is_finite)


class ManiSkill(gym.vector.VectorEnv):
    __module__ = "mani_skill.vector"
    num_envs, device = 2, torch.device("cpu")
    single_observation_space = Counters.single_observation_space
    single_action_space = Counters.single_action_space

    def __init__(self, auto_reset):
        self.metadata, self.auto_reset = {"autoreset_mode": SAME_STEP}, auto_reset
        self.counters = Counters(SAME_STEP if auto_reset else DISABLED, final="final_observation")

    def reset(self, *, seed=None, options=None):
        observation = reset_ids(self.counters, (options or {}).get("env_idx"))
        return observation, {"elapsed_steps": self.counters.t}

    def step(self, action):
        """After a reset of any row, only ``final_info`` has what the step gave."""
        steps = self.counters.t + 1
        *results, given = self.counters.step(action)
        info, done = {"elapsed_steps": steps, "episode": {"episode_len": steps}}, results[2]
        if self.auto_reset and done.any():
            masks = dict.fromkeys(["_final_info", "_final_observation", "_elapsed_steps"], done)
            finals = {"final_observation": given["final_observation"], "final_info": info}
            info = {"elapsed_steps": self.counters.t} | finals | masks
        return *results, info


@pytest.mark.parametrize("auto_reset", [False, True])
def test_mani_skill(wrap, auto_reset):
    assert observed(wrap(ManiSkill(auto_reset)), "observation") == (ROOTS, LAST)
    assert_truncates(wrap(ManiSkill(auto_reset)), "observation")


@pytest.mark.parametrize("auto_reset", [False, True])
def test_mani_skills_info_is_right_in_the_rows_that_go_on(wrap, auto_reset):
    keys = {"elapsed_steps": None, ("episode", "episode_len"): Unbounded(())}
    data = play(wrap(ManiSkill(auto_reset), info_keys=keys), 4)
    for key in keys:
        assert data[key].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
        assert data["next"][key].tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    config = small("ManiSkill", steps=12, log_info=["elapsed_steps", "episode"])
    with Trainer(config, env=lambda n: wrap(ManiSkill(auto_reset))) as trainer:
        metrics = trainer.update()
    assert metrics["info/elapsed_steps"] == metrics["info/episode/episode_len"] == 21 / 12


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


class ClippingVecEnv(TimedVecEnv):
    clip_actions = 0.25

    def seed(self, seed):
        pass


@pytest.mark.parametrize("was_known", [True, False])
def test_a_deployed_policy_keeps_to_the_limit_that_its_vec_env_kept(was_known, tmp_path):
    def make(n, limit=0.25):
        simulator = ClippingVecEnv(True)
        simulator.clip_actions = limit
        return simulator

    train("clipped", env=lambda n: make(n, 0.25 if was_known else None), out=tmp_path)
    with Trainer.resume(tmp_path, env=make) as trainer, torch.no_grad():
        trainer.actor.heads[0].linear.bias.fill_(9)
        trainer.save()
    assert load_policy(tmp_path).act({"policy": [1.0]}).tolist() == [0.25]


class Jitted:
    def clear_cache(self):
        pass


class BraxEpisodes:
    """Its states are NumPy arrays, where the real ones are JAX's. The key is the offset."""

    def reset(self, keys):
        return self.state(keys[:, :1] % 1000 * 10.0 + 1, {})

    def step(self, state, action):
        return self.state(state.obs["state"] + 1, state.info)

    def state(self, count, info):
        groups = {"state": count.astype("f4"), "privileged_state": -count.astype("f4")}
        return SimpleNamespace(obs=groups, info=info)


class Playground:
    """It has no device, its seed is a number, and it ends each episode after two steps."""

    __module__ = "mujoco_playground._src.wrapper_torch"
    num_actions, seed, reset_fn, step_fn = 1, 0, Jitted(), Jitted()

    def __init__(self, n):
        self.num_envs, self.env = n, SimpleNamespace(env=BraxEpisodes())
        self.key_reset = np.zeros((n, 2), np.uint32)

    def reset(self):
        self.env_state = self.env.env.reset(self.key_reset)
        self.first = self.env_state.obs
        return TensorDict(self.first, [self.num_envs])

    get_observations = reset

    def step(self, action):
        assert action.abs().max() <= 1
        state = self.env_state = self.env.env.step(self.env_state, action)
        done = torch.from_numpy(state.obs["state"][:, 0] % 10 == 3).float()
        state.obs = self.first if done.all() else state.obs
        return TensorDict(state.obs, [self.num_envs]), done, done, {"time_outs": done}


def test_playground_gives_its_last_observations_and_follows_a_seed(wrap):
    env = wrap(Playground(2))
    data = play(env, 4)
    assert (data["state"][..., 0] % 10).tolist() == [[1, 2, 1, 2]] * 2
    assert (data["next", "state"][..., 0] % 10).tolist() == [[2, 3, 2, 3]] * 2
    assert env.reset()["state"].tolist() != data["state"][:, 0].tolist()
    assert play(env, 4)["state"].equal(data["state"])


def test_playground_trains_as_it_is_and_deploys_on_its_state_alone(tmp_path):
    trainer = train("Playground", env=Playground, out=tmp_path, eval_every=32, initial_std=9)
    assert trainer.critic.in_keys == ["state", "privileged_state"]
    inputs = export_policy(tmp_path, tmp_path / "policy.pt2")["inputs"]
    assert list(inputs) == ["observation.state", "is_first"]


@pytest.mark.parametrize("kind", [IsaacDirect, Mjlab, ManiSkill, VecEnv])
def test_gymwrapper_points_to_tensor_env(kind):
    with pytest.raises(TypeError, match="TensorEnv"):
        GymWrapper(kind(True))


class PoolSpec(dict):
    id, gen_config = "Counting", dict


class EnvPool(gym.vector.SyncVectorEnv):
    """It takes seeds when it is made. A reset returns only its own rows, here in reverse order."""

    __module__ = "envpool.python"

    def __init__(self, spec):
        seeds = enumerate(spec["env_seed"])
        super().__init__([lambda n=n, s=s: Counting(2 + n % 2, 100 * s) for n, s in seeds])
        self.spec = self.config = spec

    def reset(self, *, seed=None, options=None):
        assert seed is None
        ids = options["reset_mask"].nonzero()[0][::-1] if options else np.arange(self.num_envs)
        return super().reset(options=options)[0][ids], {"env_id": ids}


def test_envpool_resets_rows_and_takes_a_seed_for_all_of_them():
    env = GymWrapper(EnvPool(PoolSpec(env_seed=[7, 8, 9])))
    assert play(env, 4)["observation"][..., 0].tolist() == [
        [1, 2, 11, 12],
        [101, 102, 103, 111],
        [201, 202, 211, 212],
    ]
    with pytest.warns(UserWarning, match="only in a reset of all rows"):
        env.reset({"_reset": [True, False, False]}, seed=1)
