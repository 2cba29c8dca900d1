"""Recorded actions that are the env's, in a call of a chain and in a buffer."""

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import pipeline.transforms as T
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, TransformedEnv
from tests.toys import assert_same

KEY = "observation"


def pendulum(**options):
    return GymEnv("Pendulum-v1", max_episode_steps=5, **options)


def recorded(*torques):
    """Episodes of five steps."""
    chosen = iter(torques)
    env = pendulum()
    env.set_seed(0)
    return env.rollout(
        len(torques),
        lambda root: root.set("action", torch.tensor([float(next(chosen))])),
        break_when_any_done=False,
    )


def marked(data, value=True):
    return data.copy().set("is_env_action", torch.full((*data.shape, 1), value))


class FromTheAngle(T.Transform):
    """The policy's action is what it adds to the first element of the observation."""

    history = 0

    def __init__(self):
        super().__init__([KEY], (), ["action"])

    def update(self, frame, state):
        return {"seen": frame[KEY][..., :1]}

    def inverse(self, frame, state):
        return frame | {"action": frame["action"] + state["seen"]}


TORQUES = [1, -1, 0.5, 0, -0.5, 0.25, -0.25]
LAGGED = [-1, 0.5, 0, -0.5, -0.5, -0.25, -0.25]
CHAINS = {
    "a clip": (lambda: [T.ActionClip()], lambda _: TORQUES),
    "a scaling": (lambda: [T.ActionScaling(), T.ActionClip()], lambda _: [x / 2 for x in TORQUES]),
    "bins": (
        lambda: [T.ActionDiscretizer(16, sampling="low")],
        lambda _: [4 * x + 8 for x in TORQUES],
    ),
    "a lag": (lambda: [T.Delay(1, in_keys_inv=["action"])], lambda _: LAGGED),
    "a user's": (lambda: [FromTheAngle()], lambda data: data["action"] - data[KEY][:, :1]),
    "chunks": (lambda: [T.ActionChunk(2)], lambda _: list(zip(TORQUES, LAGGED))),
    "scaled chunks": (
        lambda: [T.ActionChunk(2, 1), T.ActionScaling()],
        lambda _: [(x / 2, y / 2) for x, y in zip(TORQUES, LAGGED)],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_envs_actions_come_out_as_the_policys_in_a_call_and_in_a_buffer(name):
    (make, wanted), data, specs = CHAINS[name], recorded(*TORQUES), pendulum().specs
    chain, before = T.Compose(T.LastAction(), *make(), T.CatFrames(2, -1, [KEY])), data.clone()
    out = chain(data, specs, actions="env")
    assert_close(out["action"].flatten().float(), torch.as_tensor(wanted(data)).flatten().float())
    assert out[KEY][:, 3:].equal(data[KEY])
    assert_same(data, before)
    assert_same(chain(marked(data), specs).exclude("is_env_action"), out)
    told, by_mark = (
        ReplayBuffer(9, chain, actions="env", specs=specs),
        ReplayBuffer(9, chain, specs=specs),
    )
    for part in data.split(3):
        told.extend(part)
        by_mark.extend(marked(part))
    for buffer in told, by_mark:
        assert_close(buffer[:].exclude("valid", "is_env_action").to_dict(), out.to_dict())


@pytest.mark.parametrize(
    "make",
    [CHAINS[name][0] for name in ("a clip", "a scaling", "bins", "chunks", "scaled chunks")]
    + [lambda: [T.ActionSmoothing(0.9)], lambda: [T.Rename([], [], ["action"], ["torque"])]],
)
def test_inv_takes_them_back(make):
    data = marked(recorded(*TORQUES))
    env = TransformedEnv(pendulum(), T.Compose(T.CatFrames(2, -1), *make()))
    back = env.transform.inv(env.transform(data))
    assert_close(back["action"], data["action"])
    assert back["is_env_action"].all() and {"action_is_pad", "torque"}.isdisjoint(back.keys())


def test_the_policys_actions_stay_and_the_envs_are_not_mapped_twice():
    data, chain = recorded(1, -1), TransformedEnv(pendulum(), T.ActionScaling()).transform
    specs = pendulum().specs
    for out in chain(data, specs), chain(marked(data), specs, actions="policy"):
        assert out["action"].equal(data["action"])
    once = chain(marked(data), specs)
    assert chain(once, specs)["action"].tolist() == [[0.5], [-0.5]]
    with pytest.raises(ValueError, match="the env's already"):
        chain.inv(marked(data), specs)
    with pytest.raises(ValueError, match='must be "env" or "policy"'):
        chain(data, actions="robot")


def test_a_chain_with_fitted_actions_asks_whose_unmarked_ones_are():
    data = recorded(1, -1, 0)
    env = TransformedEnv(pendulum(), T.RangeNorm(in_keys_inv=["action"]).fit(data), keep_raw=True)
    chain, live = env.transform, env.rollout(2)["raw"]
    (mixed := ReplayBuffer(9, chain)).extend(live)
    for use in chain, ReplayBuffer(9, chain).extend, mixed.extend:
        with pytest.raises(ValueError, match='RangeNorm .* not say .* Pass actions="env"'):
            use(data)
    assert len(mixed) == 2 and chain(live)["action"].equal(live["action"])
    assert chain(data, actions="policy")["action"].equal(data["action"])


def test_a_policys_steps_from_before_the_chunks_are_not_scaled_again():
    env = TransformedEnv(pendulum(), T.ActionScaling(), keep_raw=True)
    raw = env.rollout(3)["raw"]
    assert T.ActionChunk(2)(raw)["action"][:, 0].equal(raw["action"])
    env.transform.append(T.ActionChunk(2))
    with pytest.raises(ValueError, match="ActionScaling at position 0 maps actions"):
        env.transform(raw)


def test_a_datasets_floats_take_the_width_of_the_envs():
    data = marked(recorded(1, -1, 0.5))
    wide = data.apply(lambda x: x.double() if x.is_floating_point() else x)
    env = TransformedEnv(pendulum(), T.Compose(T.ActionScaling(), T.VecNorm()), keep_raw=True)
    chain = env.transform.fit(wide)
    assert_same(chain(wide), chain(data))
    (buffer := ReplayBuffer(9, chain)).extend(wide)
    buffer.extend(env.rollout(2)["raw"])
    assert buffer[:3]["action"].flatten().tolist() == [0.5, -0.5, 0.25]


def test_specs_are_asked_for_only_where_they_are_needed():
    data = marked(recorded(1, -1))
    assert T.ActionScaling(loc=1, scale=2)(data)["action"].tolist() == [[0], [-1]]
    assert T.ActionClip()(data)["is_env_action"].all()
    chain = T.Compose(T.ActionClip())
    (buffer := ReplayBuffer(9, chain)).extend(data)
    chain.insert(0, T.ActionScaling())
    for use in chain, ReplayBuffer(9, chain).extend, lambda _: buffer.sample(1):
        with pytest.raises(ValueError, match=r"ActionScaling at position 0.*pass specs="):
            use(data)


def test_one_buffer_holds_demonstrations_beside_the_policys_own_steps(tmp_path):
    env = TransformedEnv(pendulum(), T.Compose(T.ActionScaling(), T.LastAction()), keep_raw=True)
    live = env.rollout(2, lambda root: root.set("action", torch.tensor([0.25])))["raw"]
    buffer, other = ReplayBuffer(9, env.transform), ReplayBuffer(9)
    buffer.extend(live)
    other.extend(marked(recorded(1, -2)))
    buffer.merge(other)
    buffer.save(tmp_path / "mixed")
    for each in buffer, ReplayBuffer.load(tmp_path / "mixed", env.transform):
        assert each[:]["action"].flatten().tolist() == [0.25, 0.25, 0.5, -1]
        assert each[:]["last_action"].flatten().tolist() == [0, 0.25, 0, 0.5]


def test_a_buffer_refuses_a_way_back_that_needs_the_whole_episode():
    with pytest.raises(ValueError, match="ActionSmoothing maps an action by the whole episode"):
        ReplayBuffer(9, T.ActionSmoothing(0.5), actions="env").extend(recorded(1, 1))


def test_time_may_be_any_dimension_and_chunks_stay_in_their_rows():
    env = pendulum(num_envs=3)
    data = env.rollout(7, break_when_any_done=False)
    chain = T.Compose(T.ActionSmoothing(0.8), T.ActionChunk(3))
    rows = torch.stack([chain(row, env.specs, actions="env") for row in data])
    assert_same(chain(data, env.specs, actions="env"), rows)
    assert_same(chain(data.permute(1, 0), env.specs, actions="env").permute(1, 0), rows)


# ActionChunk.


def test_chunks_are_padded_with_the_last_action_of_their_episode():
    out = T.ActionChunk(3)(recorded(1, 2, -1, -2, 0, 0.5, 1.5))
    assert out["action"][2:, :, 0].tolist() == [
        [-1, -2, 0],
        [-2, 0, 0],
        [0, 0, 0],
        [0.5, 1.5, 1.5],
        [1.5] * 3,
    ]
    assert out["action_is_pad"].sum(-1).tolist() == [0, 0, 0, 1, 2, 1, 2]
    assert not out["action_is_pad"][:, 0].any()
    sample = out[torch.tensor([6, 0])]
    assert T.ActionChunk(3).inv(sample)["action"].tolist() == [[1.5], [1]]


@pytest.mark.parametrize(
    ("execute", "wanted"),
    [
        (None, [0, 1, 2, 30, 31, 50, 51]),
        (2, [0, 1, 20, 21, 40, 50, 51]),
        (1, [0, 10, 20, 30, 40, 50, 60]),
    ],
)
def test_a_chunk_is_played_for_execute_steps_and_dropped_at_a_reset(execute, wanted):
    chain = T.Compose(T.LastAction(), T.ActionChunk(3, execute))
    env, times = TransformedEnv(pendulum(), chain, keep_raw=True), iter(range(7))

    def policy(root):
        return root.set("action", (10 * next(times) + torch.arange(3.0)[:, None]) / 64)

    data = env.rollout(7, policy, break_when_any_done=False)
    assert env.action_spec.shape == (3, 1)
    assert (64 * data["next", "last_action"]).flatten().tolist() == wanted
    assert (64 * chain.inv(data["raw"])["action"]).flatten().tolist() == wanted
    assert_same(chain(data["raw"]), data.exclude("raw"))


def test_chunks_are_not_made_of_steps_that_were_shuffled_or_picked():
    data, chain = recorded(1, 2, -1, -2, 0), T.ActionChunk(2)
    shuffled = data[[3, 0, 2]].refine_names("time")
    for picked in shuffled, data[1:3]:
        with pytest.raises(ValueError, match="without the next of its episode.* pad=True"):
            chain(picked)
    with pytest.raises(ValueError, match="needs consecutive steps"):
        chain(shuffled.exclude("index_in_episode"))
    assert chain(data[1:3], pad=True)["action"].flatten().tolist() == [2, -1, -1, -1]
    assert chain(data[3:])["action"].flatten().tolist() == [-2, 0, 0, 0]


def test_choices_are_chunked_too():
    env = TransformedEnv(GymEnv("CartPole-v1"), T.Compose(T.LastAction(), T.ActionChunk(2)))
    data = env.rollout(4, lambda root: root.set("action", torch.tensor([1, 0])))
    assert data["next", "last_action"].tolist() == [1, 0, 1, 0]


def test_chunks_that_could_be_misread_are_refused():
    data = TensorDict(action=torch.zeros(4, 2, 1), batch_size=[4], names=["time"])
    with pytest.raises(ValueError, match='may be a chunk .* actions="policy"'):
        T.ActionChunk(2)(data)
    assert T.ActionChunk(2)(data, actions="env")["action"].shape == (4, 2, 2, 1)
    with pytest.raises(ValueError, match="ActionChunk needs consecutive steps"):
        T.ActionChunk(3)(data.rename(None))
    with pytest.raises(ValueError, match="has yet to take. Put it before the ActionChunk"):
        T.Compose(T.ActionChunk(2), T.LastAction())(recorded(1, 2))
    with pytest.raises(ValueError, match="execute is 3, but a chunk has only 2"):
        T.ActionChunk(2, 3)
    masked = T.Compose(T.ActionMask(), T.ActionChunk(2))
    with pytest.raises(ValueError, match="holds for one step"):
        masked.transform_specs(GymEnv("Taxi-v4", info_keys=["action_mask"]).specs)
