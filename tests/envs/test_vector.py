import functools

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict import TensorDict

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv, step_mdp
from pipeline.objectives import GAE
from pipeline.specs import Unbounded
from pipeline.transforms import CatFrames, Compose, LastAction, RewardSum, StepCounter, VecNorm
from tests.toys import Counting, Opaque, assert_same

MAKERS = [functools.partial(gym.make, "CartPole-v1", max_episode_steps=25)] * 3


def collect(base, *more):
    with TransformedEnv(base, Compose(VecNorm(), CatFrames(3, -1), RewardSum(), *more)) as env:
        env.set_seed(5)
        return env.rollout(60, break_when_any_done=False)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_every_autoreset_mode_gives_the_data_of_a_serial_env(kind, mode):
    data = collect(GymWrapper(kind(MAKERS, autoreset_mode=mode)), StepCounter(20))
    assert data["next", "terminated"].any() and data["next", "truncated"].any()
    assert_same(data, collect(SerialEnv(3, MAKERS), StepCounter(20)))


def test_an_unknown_same_step_env_needs_no_fillers():
    env = GymWrapper(Opaque(MAKERS, AutoresetMode.SAME_STEP))
    assert not env.can_reset_rows
    assert_same(collect(env), collect(SerialEnv(3, MAKERS)))


def test_a_filler_row_starts_the_new_history_and_is_counted_once():
    chain = Compose(
        norm := VecNorm(out_keys="z"), CatFrames(2, -1, "observation"), RewardSum(), LastAction()
    )
    env = TransformedEnv(Opaque([lambda: Counting(3)] * 2), chain)
    data = env.rollout(
        8, lambda td: td.set("action", torch.ones(2, dtype=torch.long)), break_when_any_done=False
    )[0]
    assert data["valid"].flatten().tolist() == [True, True, True, False] * 2
    assert data["observation"][2:5].tolist() == [[2, 3], [3, 4], [11, 11]]
    assert data["next", "observation"][2:5].tolist() == [[3, 4], [11, 11], [11, 12]]
    assert data["next", "episode_reward"].flatten().tolist() == [1, 3, 6, 0] * 2
    assert data["next", "last_action"].tolist() == [1, 1, 1, 0] * 2
    assert norm.statistics.count("observation") == 2 * 9

    data["state_value"] = data["next", "state_value"] = torch.zeros(8, 1)
    assert GAE(1.0, 1.0, None)(data)["advantage"][:3].flatten().tolist() == [6, 5, 3]


def test_step_mdp_marks_the_filler_that_follows_an_end():
    env = GymWrapper(Opaque([lambda: Counting(1), lambda: Counting(2)]))
    root = step_mdp(env.rand_step(env.reset()))
    assert root["valid"].tolist() == [[False], [True]]
    assert_same(root, env.observe())


def test_the_native_cartpole_refuses_partial_resets_and_truncating_chains():
    env = TransformedEnv(GymEnv("CartPole-v1", num_envs=2))
    root = env.reset()
    with pytest.raises(ValueError, match="cannot reset some rows"):
        env.reset(TensorDict(_reset=torch.tensor([[True], [False]])))
    env.append_transform(StepCounter(5))
    with pytest.raises(ValueError, match="StepCounter.*max_episode_steps"):
        env.observe()
    env.transform.pop()
    assert_same(env.observe(), root)


def test_a_callable_cannot_end_episodes_where_rows_cannot_be_reset():
    def stop(data):
        return data.set("truncated", data["observation"] > 1)

    env = TransformedEnv(Opaque([Counting] * 2), stop)
    with pytest.raises(ValueError, match="max_episode_steps"):
        env.rollout(2)


def test_an_unknown_env_without_autoreset_says_how_to_go_on():
    env = GymWrapper(Opaque([lambda: Counting(1), lambda: Counting(5)], AutoresetMode.DISABLED))
    with pytest.raises(ValueError, match="can_reset_rows=True"):
        env.rollout(3, break_when_any_done=False)


def test_ale_gives_the_true_last_observation_in_both_modes():
    results = []
    for mode in AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP:
        settings = {"max_num_frames_per_episode": 120, "noop_max": 0, "autoreset_mode": mode}
        with GymEnv("ALE/Pong-v5", num_envs=2, repeat_action_probability=0, **settings) as env:
            env.set_seed(0)
            results.append(env.rollout(35, break_when_any_done=False))
    assert_same(*results)
    end = results[1]["next", "done"][0].flatten().nonzero().item()
    assert not results[1]["next", "observation"][0, end].equal(
        results[1]["observation"][0, end + 1]
    )


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_attributes_of_a_vector_env_come_one_for_each_row(kind):
    with GymWrapper(kind(MAKERS)) as env:
        env.set_attr("gravity", [1.0, 2.0, 3.0])
        with pytest.raises(AttributeError, match="gravty"):
            env.get_attr("gravty")
        assert env.get_attr("gravity") == env.call("get_wrapper_attr", "gravity") == [1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    ("make", "mode", "message"),
    [
        (lambda: Opaque([Counting]), "same_stpe", "must be one of"),
        (lambda: Opaque([Counting]), "", "must be one of"),
        (lambda: SyncVectorEnv([Counting]), "disabled", "was made with"),
        (Counting, "same_stpe", "is a single one"),
    ],
)
def test_an_autoreset_mode_that_cannot_be_true_is_refused(make, mode, message):
    with pytest.raises(ValueError, match=message):
        GymWrapper(make(), autoreset_mode=mode)


class ReusingInfo(Counting):
    def __init__(self):
        super().__init__()
        self.info = {"seen": self.array}

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        return *super().step(action)[:4], self.info


def test_same_step_keeps_the_last_results_of_an_env_that_reuses_its_arrays():
    vector = SyncVectorEnv([ReusingInfo] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    following = GymWrapper(vector, info_keys="seen").rollout(3, break_when_any_done=False)["next"]
    for key in "observation", "seen":  # The trial reset for info_keys took the first episode.
        assert following[key].flatten(1).tolist() == [[12, 13, 22]] * 2
    assert type(vector.envs[0]) is ReusingInfo


def test_an_async_same_step_env_is_refused_only_if_it_has_lost_a_last_observation():
    def rollout(make):
        with GymWrapper(AsyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)) as env:
            return env.rollout(3, break_when_any_done=False)["next", "observation"]

    with pytest.raises(ValueError, match="autoreset_mode=AutoresetMode.NEXT_STEP"):
        rollout(Counting)
    even = lambda: gym.wrappers.TransformObservation(Counting(), lambda x: x % 2, None)  # noqa: E731
    assert rollout(even).flatten().tolist() == [0, 1, 0]


def test_final_observations_on_the_memory_of_the_first_ones_are_refused():
    class Aliasing(Opaque):
        def step(self, actions):
            *results, _ = super().step(actions)
            return *results, {"final_obs": results[0][:]}

    with pytest.raises(ValueError, match="as a copy"):
        GymWrapper(Aliasing([Counting], AutoresetMode.SAME_STEP)).rollout(2)


def test_an_atari_id_pays_the_same_rewards_with_and_without_num_envs():
    def rewards(**options):
        with GymEnv("ALE/SpaceInvaders-v5", repeat_action_probability=0, **options) as env:
            env.set_seed(0)
            fire = torch.ones(env.batch_size, dtype=torch.int64)
            paid = env.rollout(200, lambda root: root.set("action", fire))["next", "reward"]
        return paid[paid > 0].tolist()

    assert rewards(num_envs=1) == rewards() and max(rewards()) > 1


class Costing(Counting):
    def __init__(self, cost):
        super().__init__()
        self.cost = cost

    def step(self, action):
        return *super().step(action)[:4], {"cost": self.cost, "nested": {"cost": self.cost}}


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_an_int_in_one_rows_info_does_not_cut_a_float_in_the_next(kind):
    keys = dict.fromkeys(["cost", ("nested", "cost")], Unbounded(()))
    rows = [lambda cost=cost: Costing(cost) for cost in (False, 2, 0.75)]
    with GymWrapper(kind(rows), info_keys=keys) as env:
        after = env.rollout(1)["next"]
    assert [after[key][:, 0].tolist() for key in keys] == [[0, 2, 0.75]] * 2


def test_ales_vector_env_takes_any_seed_and_is_refused_if_it_steps_only_some_rows():
    ale = pytest.importorskip("ale_py")
    env = GymWrapper(ale.AtariVectorEnv("pong", num_envs=2))
    assert env.reset(seed=2**31 - 1)["observation"].equal(env.reset(seed=2**31 - 1)["observation"])
    with pytest.raises(ValueError, match="without batch_size"):
        GymWrapper(ale.AtariVectorEnv("pong", num_envs=2, batch_size=1))
