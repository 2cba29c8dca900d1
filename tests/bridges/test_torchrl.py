"""Our envs under TorchRL's checker and collector, and its envs under our chain."""

import copy

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs as rl
from torchrl.collectors import Collector
from torchrl.modules import GRUModule

import pipeline.transforms as T
from pipeline.bridges import from_torchrl, to_torchrl
from pipeline.envs import (
    GymEnv,
    GymWrapper,
    PettingZooEnv,
    SerialEnv,
    TensorEnv,
    TransformedEnv,
    VmasEnv,
    check_env_specs,
)
from pipeline.train import Trainer, export_policy
from tests.agent_toys import Shifts
from tests.tensor_toys import SAME_STEP, Counters
from tests.toys import Counting, Sampling, assert_same
from tests.train.test_training_and_deployed import onnx_actions
from tests.train.worlds import MIXED_ACTIONS, MIXED_OBSERVATIONS, small

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
KEY, NESTED = "observation", ("some", "obs")


def chained(base):
    chain = T.Compose(T.Rename([KEY], [NESTED]), T.VecNorm(), T.CatFrames(2, -1, [NESTED]))
    return TransformedEnv(base, chain, keep_raw=True)


def mixed():
    return Sampling(MIXED_OBSERVATIONS, MIXED_ACTIONS)


ENVS = {
    "bare": lambda: GymEnv("CartPole-v1", categorical_action_encoding=False),
    "one env": lambda: chained(GymEnv("CartPole-v1")),
    "native": lambda: chained(GymEnv("CartPole-v1", num_envs=3)),
    "all spaces": lambda: TransformedEnv(SerialEnv(2, mixed), keep_raw=True),
    "tensors": lambda: chained(TensorEnv(Counters(SAME_STEP, (7, 9)))),
    "agents": lambda: chained(PettingZooEnv(2, lambda: Shifts({"a": (0, 3), "b": (0, 3)}))),
    "masks": lambda: TransformedEnv(GymEnv("Taxi-v4", info_keys=["action_mask"]), T.ActionMask()),
}


@pytest.mark.parametrize("name", ENVS)
def test_it_passes_torchrls_check(name):
    env = to_torchrl(ours := ENVS[name]())
    rl.check_env_specs(env, break_when_any_done="both")
    assert env.batch_size == ours.batch_size


def collected(env, policy, steps, **options):
    frames = steps * env.batch_size.numel()
    collector = Collector(env, policy, frames_per_batch=frames, trust_policy=True, **options)
    return next(iter(collector)), collector


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("name", ["bare", "one env", "native", "tensors", "agents"])
def test_a_collector_gives_our_own_rollout(name, appends):
    ours, under = ENVS[name](), ENVS[name]()
    to_torchrl(ours)  # So that neither has filler steps.
    env, action = to_torchrl(under), ours.action_spec.rand()

    def policy(root):
        return root.set("action", action.clone())

    if appends:
        env.append_transform(rl.InitTracker())
    ours.set_seed(3)
    env.set_seed(3)
    data = collected(env, policy, 40)[0]
    wanted = ours.rollout(40, policy, break_when_any_done=False)
    assert wanted["next", "done"].any() and ("is_init" in data) == appends
    assert_same(data.exclude("collector", "is_init", ("next", "is_init")), wanted.exclude("valid"))


def test_a_collectors_state_has_the_statistics():
    first, second = (chained(GymEnv("Pendulum-v1")) for _ in range(2))
    state = collected(to_torchrl(first), None, 9)[1].state_dict()
    Collector(to_torchrl(second), None, frames_per_batch=1).load_state_dict(state, strict=False)
    torch.testing.assert_close(second.state_dict(), first.state_dict())
    assert second.transform[1].statistics.count(NESTED) == 10


def test_policies_keep_their_state_in_the_root_or_by_torchrls_primer():
    def counting(root):
        count = root.get("count", torch.zeros(1)) + 1
        return root.set("count", count).set("action", torch.tensor(0))

    assert (
        collected(to_torchrl(GymWrapper(Counting(9))), counting, 3)[0]["count"]
        .diff(dim=0)
        .eq(1)
        .all()
    )
    gru = GRUModule(1, 4, in_key=KEY, out_key="h")
    head = TensorDictModule(lambda h: h.argmax(-1) % 2, ["h"], ["action"])
    env, policy = to_torchrl(GymWrapper(Counting(3))), TensorDictSequential(gru, head)
    data = collected(env, policy, 6, auto_register_policy_transforms=True)[0]
    assert data["recurrent_state"].flatten(1).any(1).tolist() == [False, True, True] * 2


def test_its_policy_is_exported_with_the_chain(tmp_path):
    env = chained(GymEnv("Pendulum-v1"))
    actor = TensorDictModule(
        torch.nn.Sequential(torch.nn.Linear(6, 1), torch.nn.Tanh()), [NESTED], ["action"]
    )
    collector = collected(to_torchrl(env), actor, 50, reset_at_each_iter=True)[1]
    env.transform.freeze()
    data = collector.rollout()[:5]
    export_policy(env, tmp_path / "policy.onnx", policy=actor)
    actions = onnx_actions(tmp_path / "policy.onnx", data["raw", KEY].numpy(), np.arange(5) == 0)
    np.testing.assert_allclose(actions, data["action"], atol=1e-5)


def test_what_would_go_wrong_under_torchrl_is_refused():
    def make():
        return to_torchrl(chained(GymEnv("Pendulum-v1")))

    def without_raw():
        return to_torchrl(TransformedEnv(GymEnv("Pendulum-v1", num_envs=2), T.VecNorm()))

    root = (env := without_raw()).reset()
    with pytest.raises(ValueError, match="VecNormV2 would normalise 'observation' again"):
        env.append_transform(rl.VecNormV2([KEY])).rand_step(root)
    assert without_raw().append_transform(rl.VecNormV2(["reward"])).rollout(2).shape == (2, 2)
    with pytest.raises(ValueError, match="All rows step together"):
        (env := without_raw()).rand_step(env.reset().set("_step", torch.tensor([True, False])))
    with pytest.raises(ValueError, match='FrameSkipTransform would lose "raw"'):
        make().append_transform(rl.FrameSkipTransform(2)).reset()
    for around in rl.TransformedEnv(make(), rl.StepCounter()), rl.SerialEnv(1, make):
        with pytest.raises(ValueError, match='would lose "raw"'):
            around.reset()
    ours = chained(GymEnv("Pendulum-v1"))
    collector = collected(to_torchrl(ours), None, 2)[1]
    ours.transform.pop()
    with pytest.raises(ValueError, match="An edit has changed .* a learner of TorchRL"):
        collector.rollout()
    with pytest.raises(ValueError, match="An agent is absent"):
        collected(to_torchrl(PettingZooEnv(1, Shifts)), None, 3)


def test_random_actions_keep_to_our_mask_and_follow_torchrls_transforms():
    data = to_torchrl(ENVS["masks"]()).rollout(50)
    assert data["action_mask"].gather(-1, data["action"][:, None]).all()
    bins = rl.TransformedEnv(to_torchrl(GymEnv("Pendulum-v1")), rl.ActionDiscretizer(3))
    assert set(bins.rollout(30)["action"].flatten().tolist()) == {0, 1, 2}


def test_without_raw_steps_torchrls_envs_may_stand_around_it():
    env = to_torchrl(TransformedEnv(Counting(9), T.CatFrames(2, -1)))
    data = collected(env, None, 4, max_frames_per_traj=2)[0]
    assert data[KEY].tolist() == [[1, 1], [1, 2], [11, 11], [11, 12]]


# The other way.


def counters():
    return [lambda: Counting(2, truncates=True), lambda: Counting(3, 100)]


THEIRS = {
    "one env": (lambda: rl.GymWrapper(Counting(3)), lambda: GymWrapper(Counting(3))),
    "a batch": (
        lambda: rl.SerialEnv(2, [lambda make=make: rl.GymWrapper(make()) for make in counters()]),
        lambda: SerialEnv(2, counters()),
    ),
}


@pytest.mark.parametrize("name", THEIRS)
def test_a_torchrl_env_gives_what_the_same_simulator_does_here(name):
    envs = from_torchrl(THEIRS[name][0]()), THEIRS[name][1]()
    action, rollouts = torch.ones(envs[0].batch_size, dtype=torch.int64), []
    for env in (TransformedEnv(each, T.CatFrames(2, -1)) for each in envs):
        data = env.rollout(9, lambda root: root.set("action", action), break_when_any_done=False)
        first = data[KEY][..., :1, :1].clone()  # TorchRL resets an env when it wraps it.
        rollouts.append(data.update({key: data[key] - first for key in (KEY, ("next", KEY))}))
    assert_same(*rollouts)


def test_an_env_that_resets_itself_is_refused_unless_the_observation_before_will_do():
    def make():
        return rl.GymWrapper(gym.vector.SyncVectorEnv(counters(), autoreset_mode="SameStep"))

    with pytest.raises(ValueError, match="TorchRL loses it"):
        from_torchrl(make()).rollout(3)
    with pytest.raises(ValueError, match="TorchRL loses it"):
        from_torchrl(rl.SerialEnv(2, make)).rollout(3)
    data = from_torchrl(make(), repeat_last_observation=True).rollout(4, break_when_any_done=False)
    assert (data["next", KEY][..., 0] % 10).tolist() == [[2, 2, 2, 2], [2, 3, 3, 2]]


def test_a_chain_may_end_the_episodes_of_some_rows():
    env = TransformedEnv(
        from_torchrl(THEIRS["a batch"][0]()), T.TerminateTransform(lambda x: x[KEY] > 100)
    )
    data = env.rollout(4, break_when_any_done=False)
    assert (data[KEY][..., 0] % 10).tolist() == [[1, 2, 1, 2], [1] * 4]


def test_all_spaces_and_a_stateless_env_come_over():
    space = spaces.Dict(
        a=spaces.Dict(b=spaces.Discrete(3)), c=spaces.MultiDiscrete([2, 3]), d=spaces.MultiBinary(2)
    )
    for actions in (
        spaces.MultiDiscrete([2, 4]),
        spaces.Dict(x=spaces.Discrete(2), y=spaces.Box(0, 1)),
    ):
        simulator = Sampling(space, actions, 0)  # TorchRL writes into the dicts that it gets.
        env = from_torchrl(rl.GymWrapper(TransformObservation(simulator, copy.deepcopy, space)))
        check_env_specs(env)
        last = env.rollout(3)[-1]["next"]
        assert last["a", "b"] == simulator.observations[-1]["a"]["b"]
        assert last["c"].tolist() == simulator.observations[-1]["c"].tolist()
    theirs = rl.PendulumEnv()
    theirs.set_seed(0)
    wanted = theirs.rollout(5, lambda root: root.set("action", torch.ones(1)), trust_policy=True)
    (env := from_torchrl(rl.PendulumEnv())).set_seed(0)
    assert env.rollout(5, lambda root: root.set("action", torch.ones(1)))["th"].equal(wanted["th"])


def test_a_group_of_agents_becomes_a_batch_dimension():
    options = {"scenario": "navigation", "num_envs": 2, "max_steps": 3, "n_agents": 3}
    env, same = from_torchrl(rl.VmasEnv(**options)), VmasEnv(**options)
    assert env.agent_names == same.agent_names and env.action_spec == same.action_spec
    check_env_specs(env)
    data = TransformedEnv(env, T.CatFrames(2, -1, [KEY])).rollout(5, break_when_any_done=False)
    assert data.shape == (2, 3, 5) and data["next", "done"][..., 0].sum(-1).eq(1).all()
    assert data[KEY][:, :, 3].equal(data[KEY][:, :, 3, :18].repeat(1, 1, 2))


def test_turns_and_the_attributes_inside_a_batch_are_refused():
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    turns = rl.PettingZooWrapper(game, use_mask=True, group_map={"all": game.possible_agents})
    with pytest.raises(ValueError, match="Not all agents act"):
        from_torchrl(turns)
    with pytest.raises(AttributeError, match="inside a batch of TorchRL's"):
        from_torchrl(THEIRS["a batch"][0]()).set_attr("length", 5)


def test_our_trainer_runs_on_a_torchrl_env():
    def make(n):
        return from_torchrl(rl.SerialEnv(n, lambda: rl.GymEnv("CartPole-v1")))

    with Trainer(small("theirs"), env=make) as trainer:
        assert trainer.train()["mean_return"] > 8
