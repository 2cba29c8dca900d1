import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer

from pipeline.data.buffer.replay_buffer import ReplayBuffer
from pipeline.data.datasets.minari import from_minari
from pipeline.envs import GymWrapper, TransformedEnv
from pipeline.transforms import ActionScaling, CatFrames, Compose, RewardSum
from tests.toys import Sampling, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

BOX = spaces.Box(-99, 99, (1,))
SHIFTED = spaces.Discrete(3, start=-1)
SPACES = {
    "box": (spaces.Box(-1, 1, (2, 3), np.float64), BOX),
    "discrete": (SHIFTED, spaces.Discrete(4, start=5)),
    "tuple": (spaces.Tuple([BOX, SHIFTED]), spaces.Tuple([SHIFTED, BOX])),
    "dict": (
        spaces.Dict(a=BOX, b=spaces.Dict(c=spaces.MultiBinary(2), d=spaces.Tuple([SHIFTED]))),
        spaces.Dict(move=BOX, pick=spaces.MultiDiscrete([2, 3], start=[1, -1])),
    ),
    "image": (spaces.Box(0, 255, (32, 32, 3), np.uint8), SHIFTED),
}


@pytest.fixture(autouse=True)
def local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


class Recording(gym.Wrapper):
    """Notes what the simulator gets and gives. Minari's own DataCollector would need JAX."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.episodes.append((observation, []))
        return observation, info

    def step(self, action):
        result = self.env.step(action)
        self.episodes[-1][1].append((action, *result[:4]))
        return result

    def buffers(self):
        for first, steps in self.episodes:
            if steps:
                actions, observations, *rest = zip(*steps)
                yield EpisodeBuffer(
                    observations=stacked(self.observation_space, (first, *observations)),
                    actions=stacked(self.action_space, actions),
                    **dict(zip(["rewards", "terminations", "truncations"], map(list, rest))),
                )


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def record(simulator, steps, chain=None, **options):
    """Return a live rollout, and the Minari dataset of the same steps as read from disk."""
    recording = Recording(simulator)
    env = GymWrapper(recording, **options)
    env = env if chain is None else TransformedEnv(env, chain)
    env.set_seed(0)
    torch.manual_seed(0)
    live = env.rollout(steps, break_when_any_done=False)
    minari.create_dataset_from_buffers(
        "toy-v0",
        list(recording.buffers()),
        observation_space=simulator.observation_space,
        action_space=simulator.action_space,
        jpeg_encoding=False,
    )
    assert live["next", "done"][:-1].any()
    if not live["next", "done"][-1]:
        live["next", "done"][-1] = live["next", "truncated"][-1] = True
    return live, minari.load_dataset("toy-v0")


def episode(observations, terminated=False, steps=None):
    steps = steps or len(observations) - 1
    if not isinstance(observations, dict):
        observations = np.array(observations, np.float32).reshape(-1, 1)
    return EpisodeBuffer(
        observations=observations,
        actions=[-1] * steps,
        rewards=list(range(1, steps + 1)),
        terminations=[False] * (steps - 1) + [terminated],
        truncations=[False] * steps,
    )


def written(*episodes, space=BOX):
    return minari.create_dataset_from_buffers(
        "toy-v0", list(episodes), observation_space=space, action_space=SHIFTED
    )


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize("pair", SPACES.values(), ids=SPACES)
def test_a_dataset_equals_the_live_rollout_that_it_recorded(pair, categorical):
    live, dataset = record(Sampling(*pair), 20, categorical_action_encoding=categorical)
    data = from_minari(dataset, categorical_action_encoding=categorical)
    assert_same(data.exclude("is_env_action"), live)
    assert data.names == ["time"]


def test_a_chain_on_the_dataset_equals_the_chain_on_the_live_env():
    chain = Compose(CatFrames(3, dim=-1), RewardSum())
    fresh = chain.clone()
    live, dataset = record(gym.make("CartPole-v1", max_episode_steps=7), 18, chain)
    assert_same(fresh(from_minari(dataset)).exclude("is_env_action"), live)


def test_episodes_lie_end_to_end_and_an_unfinished_one_is_truncated():
    data = from_minari(written(episode([1, 2, 3]), episode([11, 12], terminated=True)))
    assert data["observation"][:, 0].tolist() == [1, 2, 11]
    assert data["action"].tolist() == [0, 0, 0]
    assert {key: value[:, 0].tolist() for key, value in data["next"].items()} == {
        "observation": [2, 3, 12],
        "reward": [1, 2, 1],
        "done": [False, True, True],
        "terminated": [False, False, True],
        "truncated": [False, True, False],
    }


def test_a_filtered_dataset_gives_only_its_episodes():
    dataset = written(episode([1, 2, 3]), episode([11, 12]))
    data = from_minari(dataset.filter_episodes(lambda episode: len(episode) == 1))
    assert data["observation"].tolist() == [[11]]
    with pytest.raises(ValueError, match="no steps"):
        from_minari(dataset.filter_episodes(lambda episode: False))


def test_entries_share_no_memory():
    data = from_minari(written(episode([1, 2, 3])))
    data["observation"].zero_()
    data["done"].fill_(True)
    assert data["next", "observation"].tolist() == [[2], [3]]
    assert not data["terminated"].any()


def test_text_is_refused_by_name_until_it_is_excluded():
    seen = {"view": np.ones((2, 1), np.float32), "mission": ["go", "go"]}
    dataset = written(episode(seen, steps=1), space=spaces.Dict(view=BOX, mission=spaces.Text(5)))
    with pytest.raises(TypeError, match=r"exclude=\['mission'\]"):
        from_minari(dataset)
    with pytest.raises(KeyError, match="Cannot exclude 'goal'"):
        from_minari(dataset, exclude=["goal"])
    with pytest.raises(ValueError, match="no observation"):
        from_minari(dataset, exclude=["view", "mission"])
    data = from_minari(dataset, exclude="mission")
    kept = data.exclude("index_in_episode", "is_env_action")
    assert set(kept.keys()) == {"view", "action", "done", "terminated", "truncated", "next"}


def test_an_observation_with_a_reserved_name_is_refused():
    seen = {"reward": np.ones((2, 1), np.float32)}
    with pytest.raises(ValueError, match="'reward'"):
        from_minari(written(episode(seen, steps=1), space=spaces.Dict(reward=BOX)))


def test_an_episode_without_its_last_observation_is_named():
    with pytest.raises(ValueError, match=r"Episode 1 of toy-v0.*'observation'.*\(2, 1\)"):
        from_minari(written(episode([1, 2]), episode([1, 2], steps=2)))


@pytest.mark.parametrize("claimed", [1, 3])
def test_a_wrong_step_count_in_the_metadata_is_refused(claimed):
    dataset = written(episode([1, 2, 3]))
    file = dataset.storage.data_path / "metadata.json"
    file.write_text(file.read_text().replace('"total_steps": 2', f'"total_steps": {claimed}'))
    with pytest.raises(ValueError, match=f"claims {claimed} steps, but its episodes hold 2"):
        from_minari(minari.load_dataset("toy-v0"))


def test_an_id_in_place_of_a_dataset_points_to_load_dataset():
    with pytest.raises(TypeError, match="minari.load_dataset"):
        from_minari("toy-v0")


def test_without_minari_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r"rl-pipeline\[minari\]"):
        from_minari(None)


def test_a_buffer_with_a_chain_gives_back_the_live_steps():
    chain = Compose(CatFrames(3, dim=-1))
    buffer = ReplayBuffer(18, transform=chain.clone())
    live, dataset = record(gym.make("CartPole-v1", max_episode_steps=7), 18, chain)
    buffer.extend(from_minari(dataset))
    yes = torch.ones(18, 1, dtype=torch.bool)
    assert_same(buffer[:], live.update({"valid": yes, "is_env_action": yes}))


def test_steps_say_where_they_stand_and_that_their_actions_are_the_envs():
    data = from_minari(record(gym.make("Pendulum-v1", max_episode_steps=2), 5)[1])
    assert data["index_in_episode"].flatten().tolist() == [0, 1, 0, 1, 0]
    scaled = ActionScaling()(data, specs=GymWrapper(gym.make("Pendulum-v1")).specs)
    assert scaled["action"].equal(data["action"] / 2)
