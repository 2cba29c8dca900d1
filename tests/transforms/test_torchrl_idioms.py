"""Code that was written for TorchRL, with its results from TorchRL or worked out by hand."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors, envs, modules

import pipeline.transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv, to_gymnasium
from pipeline.keys import flatten
from pipeline.objectives import GAE, ClipPPOLoss
from tests.tensor_toys import play
from tests.toys import Counting, assert_same

NEXT_X, NEXT_Y, NEXT_REWARD = ("next", "x"), ("next", "y"), ("next", "reward")


def steps(*dropped):
    data = play(TransformedEnv(Counting(length=3), T.Rename("observation", "x")), 5)
    return data.exclude(*dropped)


SAME_AS_TORCHRL = {
    "both": (lambda m: m.ObservationNorm(1.0, 2.0, ["x", NEXT_X]), ()),
    "both, to new keys": (lambda m: m.ObservationNorm(1.0, 2.0, ["x", NEXT_X], ["y", NEXT_Y]), ()),
    "next alone": (lambda m: m.ObservationNorm(1.0, 2.0, [NEXT_X]), ()),
    "next, with no root": (lambda m: m.UnsqueezeTransform(-1, in_keys=[NEXT_X]), ("x",)),
    "root, with no next": (lambda m: m.ObservationNorm(1.0, 2.0, ["x"], ["y"]), (NEXT_X,)),
    "the reward": (lambda m: m.RewardScaling(1.0, 2.0, [NEXT_REWARD]), ()),
    "joined": (lambda m: m.CatTensors([NEXT_X], NEXT_Y), ()),
    "renamed": (lambda m: m.RenameTransform(["x", NEXT_X], ["y", NEXT_Y]), ()),
    "excluded": (lambda m: m.ExcludeTransform(NEXT_X), ()),
    "stacked": (lambda m: m.CatFrames(3, -1, ["x", NEXT_X]), ()),
    "stacked root": (lambda m: m.CatFrames(3, -1, ["x"]), (NEXT_X,)),
    "a chain": (
        lambda m: m.Compose(m.UnsqueezeTransform(-1, in_keys=[NEXT_X]), m.SignTransform([NEXT_X])),
        (),
    ),
}


@pytest.mark.parametrize("name", SAME_AS_TORCHRL)
def test_keys_that_name_a_side_give_what_they_give_in_torchrl(name):
    make, dropped = SAME_AS_TORCHRL[name]
    data = steps(*dropped)
    assert_same(make(T)(data), make(envs)(data.clone()))
    assert_same(data, steps(*dropped))


def test_history_of_next_alone_starts_from_the_root_if_there_is_one():
    stack = T.CatFrames(2, -1, [NEXT_X])
    assert stack(steps())[NEXT_X].tolist() == [[1, 2], [2, 3], [3, 4], [11, 12], [12, 13]]
    assert stack(steps("x"))[NEXT_X].tolist() == [[2, 2], [2, 3], [3, 4], [12, 12], [12, 13]]


def test_a_reward_at_the_root_alone_is_transformed_there():
    data = TensorDict(reward=torch.tensor([[3.0]]), x=torch.ones(1, 2), batch_size=[1])
    assert_same(T.RewardScaling(1, 2)(data), data.clone().set("reward", torch.tensor([[7.0]])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_recorded_reward_may_be_of_any_dtype_and_lack_its_last_dimension(dtype):
    data = steps()
    data[NEXT_REWARD] = data[NEXT_REWARD][:, 0].to(dtype)
    assert T.CatFrames(2, -1)(data)[NEXT_REWARD].equal(data[NEXT_REWARD])
    chain = T.Compose(T.CatFrames(2, -1), T.RewardScaling(1, 2))
    (buffer := ReplayBuffer(9, chain)).extend(data)
    for out in chain(data), buffer[:]:
        assert out[NEXT_REWARD].tolist() == [3, 5, 7, 3, 5]
    assert T.VecNorm(["reward"]).fit(data).loc["reward"].item() == pytest.approx(1.8)


def test_a_transform_for_each_side_would_apply_twice_and_is_refused():
    chain = T.Compose(T.ObservationNorm(1, 2, ["x"]), T.ObservationNorm(1, 2, [NEXT_X]))
    with pytest.raises(ValueError, match="stands for the root and"):
        chain(steps())


def test_joining_the_two_sides_is_refused():
    with pytest.raises(ValueError, match="cannot join"):
        T.CatTensors(["x", NEXT_X], "y")(steps())
    with pytest.raises(ValueError, match="stays there, so 'y' has to be"):
        T.CatTensors([NEXT_X, "action"], "y", unsqueeze_if_oor=True)(steps("x"))


@pytest.mark.parametrize("name", ["both", "next alone", "the reward", "stacked"])
def test_a_buffer_takes_the_same_keys(name):
    make = SAME_AS_TORCHRL[name][0]
    buffer = ReplayBuffer(9, transform=make(T))
    buffer.extend(steps())
    assert_same(buffer[:].exclude("valid", "index"), make(T)(steps()))


def actions(**entries):
    return TensorDict({name: torch.tensor(x) for name, x in entries.items()}, [2])


def test_inv_maps_actions_by_the_specs_of_its_env():
    chain = T.Compose(T.ActionScaling(), T.ActionClip(), T.Rename([], [], ["action"], ["push"]))
    env = TransformedEnv(GymEnv("Pendulum-v1"), chain)
    data = actions(push=[[0.25], [7.0]], other=[1, 2])
    expected = actions(action=[[0.5], [2.0]], other=[1, 2])
    assert_same(chain.inv(data), expected)
    free = T.from_config(T.to_config(chain))
    with pytest.raises(ValueError, match=r"ActionClip at position 1.*specs=env.specs"):
        free.inv(data)
    assert_same(free.inv(data, env.base_env.specs), expected)
    assert env.rand_step(env.reset())["push"].shape == (1,) and "push" in data


def test_inv_needs_no_env_where_it_needs_no_bounds():
    def make(module):
        norm = module.ObservationNorm(1.0, 2.0, ["x"], ["x"], ["action"], ["action"])
        return module.Compose(module.DoubleToFloat([], [], ["action"], ["action"]), norm)

    data = actions(action=[[3.0], [5.0]])
    assert_same(make(T).inv(data), make(envs).inv(data.clone()))
    with pytest.raises(ValueError, match="needs consecutive steps"):
        T.Delay(1, in_keys_inv=["action"]).inv(data)


@pytest.mark.parametrize("standard_normal", [False, True])
def test_init_stats_standardises_what_reaches_it(standard_normal):
    norm = T.ObservationNorm(in_keys=["observation"], standard_normal=standard_normal)
    base = SerialEnv(2, lambda: Counting(length=9))
    env = TransformedEnv(base, T.Compose(T.CatFrames(2, -1, padding="constant"), norm))
    with pytest.raises(ValueError, match="call init_stats"):
        env.reset()
    norm.init_stats(6, reduce_dim=(0, 1), cat_dim=1)
    seen = torch.tensor([[0.0, 1], [1, 2], [2, 3]] * 2)
    expected = (torch.tensor([0.0, 11]) - seen.mean(0)) / seen.std(0)
    torch.testing.assert_close(env.reset()["observation"][0], expected)
    norm.init_stats(6, reduce_dim=(0, 1, -1))
    assert norm.loc.shape == (1,)


@pytest.mark.parametrize("mode", ["reduce", "constant"])
def test_target_return_is_torchrls(mode):
    ours = TransformedEnv(Counting(), T.TargetReturn(10, mode))
    theirs = envs.TransformedEnv(envs.GymWrapper(Counting()), envs.TargetReturn(10, mode))
    keys = "target_return", ("next", "target_return")
    runs = [env.rollout(5, break_when_any_done=False).select(*keys) for env in (ours, theirs)]
    assert_same(*runs)


@pytest.mark.parametrize("safe", [False, True])
def test_a_probabilistic_actor_takes_our_specs(safe):
    env = SerialEnv(3, lambda: GymEnv("Pendulum-v1"))
    space = env.action_spec_unbatched.space
    assert (space.high.tolist(), env.observation_spec_unbatched["observation"].shape) == ([2], (3,))
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    network[0].bias.data.fill_(9)
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        spec=env.action_spec,
        in_keys=["loc", "scale"],
        distribution_class=modules.IndependentNormal,
        return_log_prob=True,
        safe=safe,
    )
    critic = modules.ValueOperator(torch.nn.Linear(3, 1), ["observation"])
    data = GAE(0.9, 0.9, critic)(env.rollout(20, actor))
    assert ClipPPOLoss(actor, critic)(data)["loss_objective"].isfinite()
    assert bool(data["action"].max() <= 2) == safe


@pytest.mark.parametrize(("autoreset", "counts"), [(True, False), (False, False), (False, True)])
def test_a_batch_feeds_torchrls_collector(autoreset, counts):
    def make():
        batch = SerialEnv(2, [lambda: Counting(2), lambda: Counting(3, truncates=True)])
        return TransformedEnv(batch, T.Compose(T.CatFrames(2, -1), *[T.StepCounter()] * counts))

    wrapped = envs.GymWrapper(to_gymnasium(make(), autoreset=autoreset))
    collector = collectors.Collector(wrapped, None, frames_per_batch=14, total_frames=14)
    theirs, ours = flatten(next(iter(collector))), flatten(play(make(), 7))
    for key in ours.keys() - {"action"}:  # TorchRL has taken some episodes to make its specs.
        assert (theirs[key].float() % 10).equal(ours[key].float() % 10), key
