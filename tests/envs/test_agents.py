"""PettingZoo and VMAS envs, with a row for each agent."""

import pickle

import gymnasium as gym
import mpe2  # noqa: F401 - registers its envs
import numpy as np
import pettingzoo
import pytest
import torch
import vmas

import pipeline.transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import (
    GymWrapper,
    PettingZooEnv,
    TensorEnv,
    TransformedEnv,
    VmasEnv,
    check_env_specs,
    step_mdp,
)
from pipeline.errors import EnvStateError
from pipeline.keys import flatten
from pipeline.objectives import GAE
from pipeline.testing import check_transform
from tests.agent_toys import SHIFTS, Shifts
from tests.toys import assert_same


@pytest.fixture(params=["host", "tensor"])
def around(request):
    def build(base, *members):
        env = TransformedEnv(base, T.Compose(*members), keep_raw=True)
        env.set_seed(0)
        return env.compile(backend="eager") if request.param == "tensor" else env

    return build


def play(env, steps, **options):
    return env.rollout(steps, break_when_any_done=False, **options)


def table(data, *key):
    return data[key][0].squeeze(-1).long().tolist()


def test_agents_leave_early_and_join_late(around):
    env = around(PettingZooEnv(1, Shifts))
    data = play(env, 6)
    assert env.agent_names == ("early", "whole", "late") and data.shape == (1, 3, 6)
    assert table(data, "valid") == [[1, 1, 0, 0, 1, 1], [1] * 6, [0, 1, 1, 1, 0, 1]]
    assert table(data, "next", "observation") == [
        [101, 102, 203, 204, 111, 112],  # An absent agent sees what a present one does.
        [201, 202, 203, 204, 211, 212],
        [301, 302, 303, 304, 311, 312],
    ]
    assert table(data, "next", "reward") == [[1, 1, 0, 0, 1, 1], [2] * 6, [0, 3, 3, 3, 0, 3]]
    assert table(data, "next", "terminated") == [[0, 1, 1, 1, 0, 1], [0] * 6, [0] * 6]
    assert table(data, "next", "truncated") == [[0] * 6, *[[0, 0, 0, 1, 0, 0]] * 2]
    check_env_specs(env)


def test_absent_agents_reach_no_statistic_and_no_history(around):
    norm = T.VecNorm(["observation"], ["normalised"])
    env = around(
        PettingZooEnv(1, Shifts), norm, T.RewardNorm(), T.CatFrames(2, -1, ["observation"])
    )
    data = play(env, 5)
    seen = [100, 101, 102, 200, 201, 202, 203, 204, 301, 302, 303, 304, 110, 111, 210, 211, 311]
    assert norm.statistics.count("observation") == len(seen)
    assert norm.loc["observation"].item() == pytest.approx(sum(seen) / len(seen))
    assert env.transform[1].statistics.count("reward") == data["valid"].sum() == 11
    assert data["observation"][0, 2, 1:3].tolist() == [[301, 301], [301, 302]]


def test_an_absent_agent_gives_no_transform_a_value_that_it_would_not_get_otherwise(around):
    logarithm = T.UnaryTransform(fn=lambda x: (x - 100).log())
    env = around(PettingZooEnv(1, lambda: Shifts({"a": (1, 2), "b": (0, 3)})), logarithm)
    assert play(env, 6)["observation"].isfinite().all()


def test_by_hand_an_agent_may_be_done_and_a_world_may_not():
    env = PettingZooEnv(2, Shifts)
    root = env.reset(seed=0)
    for _ in range(4):
        root = step_mdp(env.rand_step(root))
    with pytest.raises(EnvStateError, match="has ended"):
        env.rand_step(root)
    with pytest.raises(ValueError, match="resets as a whole"):
        env.reset({"_reset": torch.tensor([[True, False, True]] * 2)})
    root = env.reset({"_reset": torch.tensor([[True] * 3, [False] * 3])})
    assert root["valid"][..., 0].tolist() == [[True, True, False], [False] * 3]
    assert env.rollout(9).shape == (2, 3, 4)


def test_a_transform_that_ends_one_agent_ends_its_world(around):
    stop = T.TerminateTransform(lambda data: data["observation"][..., 0] == 302)
    makers = [Shifts, lambda: Shifts(SHIFTS | {"late": (3, 4)})]
    env = around(PettingZooEnv(2, makers), stop)
    last = play(env, 2)["next"][..., -1]
    assert last["terminated"][..., 0].tolist() == [[True, False, True], [True, False, True]]
    assert last["truncated"][..., 0].tolist() == [[False, True, False], [False] * 3]
    env.transform.append(T.StepCounter())
    assert play(env, 1, auto_reset=False)["observation"][:, 1].flatten().tolist() == [210, 202]


def long_chain():
    history = [T.CatFrames(3, -1, ["observation"]), T.LastAction(), T.RewardSum()]
    return [T.VecNorm(["observation"]), T.Delay(1), *history, T.StepCounter(3), T.RewardNorm()]


def staggered():
    return PettingZooEnv(
        2, [Shifts, lambda: Shifts({"early": (0, 1), "whole": (0, 2), "late": (1, 7)})]
    )


def test_offline_equals_online_and_a_buffer_stores_only_real_steps(around):
    env = around(staggered(), *long_chain())
    play(env, 9)
    env.transform.freeze()
    data = play(env, 12)
    assert_same(env.transform(data["raw"]), data.exclude("raw"))

    chain = env.transform[:4].clone()
    buffer = ReplayBuffer(99, transform=chain)
    buffer.extend(data["raw"])
    in_order = data.permute(2, 0, 1).reshape(-1)
    real = in_order[in_order["valid"][:, 0]]
    for key in "observation", ("next", "observation"), "last_action":
        assert buffer[:][key].equal(real[key])


def test_an_advantage_stops_where_its_agent_does():
    data = play(PettingZooEnv(1, Shifts), 4)
    data["state_value"], data["next", "state_value"] = (
        torch.zeros(1, 3, 4, 1),
        10 + torch.zeros(1, 3, 4, 1),
    )
    data["next", "state_value"][:, :, :3] = 0
    assert table(GAE(1, 1, None)(data), "advantage") == [
        [2, 1, 0, 0],
        [18, 16, 14, 12],
        [0, 19, 16, 13],
    ]


def test_workers_give_what_one_process_gives():
    runs = []
    for workers in 0, 2:
        makers = [Shifts, lambda: Shifts(SHIFTS | {"late": (2, 6)}), Shifts]
        with TransformedEnv(PettingZooEnv(3, makers, workers, state=True), T.StepCounter(5)) as env:
            env.set_seed(0)
            runs.append(play(env, 12))
            if workers:
                with pytest.raises(TypeError, match="owns running workers"):
                    pickle.dumps(env.base_env)
    assert_same(*runs)


@pytest.mark.parametrize(("team", "rewards"), [("sum", [3, 6, 5, 5]), ("mean", [1.5, 2, 2.5, 2.5])])
def test_the_env_supplies_the_state_the_ids_and_a_team_reward(team, rewards):
    env = PettingZooEnv(1, Shifts, state=True, agent_id=True, team_reward=team, info_keys=["t"])
    env.set_seed(0)
    data = play(env, 4)[0]
    assert data["next", "reward"].equal(torch.tensor(rewards)[:, None] * data["valid"])
    assert data["state"].tolist() == [[[0, t] for t in range(4)]] * 3
    assert data["agent_id"][:, 0].equal(torch.eye(3).long()) and data["t"][1].tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("masks", ["observation", "info"])
def test_random_actions_keep_to_a_mask(masks, around):
    data = play(around(PettingZooEnv(2, lambda: Shifts(masks=masks)), T.ActionMask()), 8)
    assert data["action"][0, 1].tolist() == [0, 1, 2, 0] * 2


def test_simple_spread_is_as_pettingzoo_gives_it():
    def make():
        return pettingzoo.make("parallel", "mpe/simple_spread-v4", max_cycles=5)

    env, theirs = PettingZooEnv(1, make, state=True), make()
    env.set_seed(3)
    theirs.reset(seed=3)
    for step in env.rollout(9)[0].unbind(-1):
        seen, rewards, *_ = theirs.step(dict(zip(env.agent_names, step["action"].tolist())))
        assert step["next", "observation"].tolist() == [x.tolist() for x in seen.values()]
        assert step["next", "reward"][:, 0].tolist() == pytest.approx(list(rewards.values()))
        assert step["next", "state"][2].tolist() == theirs.state().tolist()
    assert not theirs.agents


class Stranger(Shifts):
    def present(self):
        return [*super().present(), *["stranger"] * self.t]

    def observe(self, agents):
        return super().observe([agent for agent in agents if agent != "stranger"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: PettingZooEnv(1, lambda: pettingzoo.make("parallel", "mpe/simple_tag-v4")),
            "'adversary_0' has .* and 'agent_0' has .*pad_observations_v0",
        ),
        (lambda: PettingZooEnv(1, lambda: gym.make("CartPole-v1")), "must return a PettingZoo"),
        (lambda: PettingZooEnv(1, Shifts, team_reward="all"), '"sum" or "mean"'),
        (lambda: PettingZooEnv(1, Stranger).rollout(2), "'stranger' is not in .*possible_agents"),
        (
            lambda: PettingZooEnv(2, [Shifts, lambda: Shifts(dict.fromkeys("abc", (0, 1)))]),
            "agents are",
        ),
        (lambda: GymWrapper(Shifts()), "Use PettingZooEnv"),
        (lambda: TensorEnv(vmas.make_env("navigation", 2)), "Use VmasEnv"),
        (lambda: VmasEnv("simple_tag", 2), "same observation space, but 'adversary_0'"),
        (lambda: VmasEnv("../navigation.py", 2), "no scenario"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


# VMAS.


def navigation(worlds=3, **options):
    return VmasEnv("navigation", worlds, n_agents=2, max_steps=4, **options)


@pytest.mark.parametrize("continuous", [True, False])
def test_vmas_is_as_it_gives_itself_whatever_other_envs_draw(continuous):
    options = {"n_agents": 2, "max_steps": 4, "continuous_actions": continuous}
    env, other = VmasEnv("navigation", 3, state=True, agent_id=True, **options), navigation()
    env.set_seed(5)
    data = play(env, 6, policy=lambda root: other.reset() is not None and env.rand_action(root))
    theirs = vmas.make_env("navigation", 3, **options)
    theirs.reset(seed=5)
    for t, step in enumerate(data.unbind(-1)):
        if t == 4:
            assert torch.stack(theirs.reset(), 1).equal(step["observation"])
        seen, rewards, done, _ = theirs.step(list(step["action"].clone().unbind(1)))
        assert step["next", "observation"].equal(torch.stack(seen, 1))
        assert step["next", "state"][:, 1].equal(torch.cat(seen, -1))
        assert step["next", "reward"][..., 0].equal(torch.stack(rewards, 1))
        assert step["next", "truncated"][:, 1, 0].equal(done)
    check_env_specs(env)


def test_vmas_shares_rewards_and_shows_its_info():
    runs = [
        navigation(info_keys=["pos_rew"], shared_rew=False, team_reward=x) for x in (None, "sum")
    ]
    own, shared = (env.set_seed(0) and play(env, 3)["next"] for env in runs)
    torch.testing.assert_close(
        shared["reward"], own["reward"].sum(1, keepdim=True).expand(3, 2, 3, 1)
    )
    assert own["pos_rew"].shape == (3, 2, 3) and own["pos_rew"].abs().min() > 0


def vmas_chain():
    stop = T.TerminateTransform(lambda data: data["observation"][..., 2] > 0.07)
    return [
        stop,
        T.ActionClip(),
        T.VecNorm(decay=0.9),
        T.CatFrames(3, -1),
        T.RewardNorm(),
        T.RewardSum(),
    ]


def test_law_9_on_vmas_across_resets_and_an_edit():
    runs, states = [], []
    for compiled in False, True:
        env = TransformedEnv(navigation(), T.Compose(*vmas_chain()), keep_raw=True)
        env = env.compile(backend="aot_eager") if compiled else env
        env.set_seed(0)
        first = play(env, 7)
        env.transform[3].N = 2
        runs.append([flatten(first), flatten(play(env, 7, auto_reset=False))])
        states.append(env.state_dict())
    done = runs[0][0]["next", "done"]
    assert done[:, 0].equal(done[:, 1]) and not done[0].equal(done[1])
    torch.testing.assert_close(*runs)
    torch.testing.assert_close(*states)


def test_law_3_on_vmas_each_row_equals_the_chain_on_that_row_alone(around):
    env = around(navigation(), *vmas_chain())
    play(env, 8)
    env.transform.freeze()
    data = play(env, 10)
    for world, agent in (0, 0), (1, 1), (2, 0):
        alone = env.transform(data["raw"][world, agent])
        torch.testing.assert_close(flatten(alone), flatten(data[world, agent].exclude("raw")))


@pytest.mark.parametrize("make", [navigation, staggered])
def test_a_transform_can_be_checked_and_summarized_on_agents(make):
    check_transform(T.CatFrames(2, -1), make())
    values = TransformedEnv(make()).summarize(8)["base env"]["reward"]
    assert make is navigation or (values.min, values.max) == (1, 3)


def test_a_step_looks_each_agent_up_a_fixed_number_of_times():
    class Name(str):
        comparisons, __hash__ = 0, str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return super().__eq__(other)

    class Crowd(Shifts):
        def observe(self, agents):
            return dict.fromkeys(agents, np.float32([100])), {}

        def step(self, actions):
            return self.observe(actions)[0], {}, {}, {}, {}

    env = PettingZooEnv(1, lambda: Crowd({Name(i): (i % 2, 2) for i in range(200)}))
    Name.comparisons = 0
    env.rollout(1)
    assert Name.comparisons < 10 * 200
