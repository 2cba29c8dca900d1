import gymnasium as gym
import pytest
import torch

from pipeline.envs import GymWrapper, SerialEnv, TransformedEnv
from pipeline.specs import Unbounded
from pipeline.transforms import (
    CatFrames,
    ClipTransform,
    Compose,
    ObservationNorm,
    Statistics,
    TensorTransform,
    Transform,
    VecNorm,
)
from tests.toys import Counting, Sampling

KEY = "observation"


def subclass(base=Transform, **hooks):
    return type("Mine", (base,), hooks)


def test_one_method_is_enough_and_its_specs_are_inferred():
    pair = subclass(TensorTransform, transform_tensor=lambda _, x: torch.cat([x, -x], -1).double())
    env = TransformedEnv(SerialEnv(2, Counting), pair())
    assert env.observation_spec[KEY] == Unbounded((2, 2), dtype=torch.float64)
    assert env.reset()[KEY].tolist() == [[1, -1], [1, -1]]


def test_hooks_run_in_order_and_see_zeros_on_a_first_frame():
    calls = []

    class Spy(Transform):
        def update(self, frame, state):
            calls.append(("update", state is None, frame["reward"].item(), frame["action"].item()))
            return {}

        def learn(self, frame, state):
            calls.append("learn")

        def render(self, frame, state):
            calls.append("render")
            return frame

    TransformedEnv(Counting(), Spy()).rollout(1, lambda data: data.set("action", torch.tensor(1)))
    assert calls == [
        ("update", True, 0, 0),
        "learn",
        "render",
        ("update", False, 1, 1),
        *calls[1:3],
    ]


def test_a_subclass_of_a_library_transform_has_its_own_hooks_called():
    class Negated(CatFrames):
        def render(self, frame, state):
            return frame | {KEY: -super().render(frame, state)[KEY]}

    shifted = subclass(ObservationNorm, transform_tensor=lambda _, x: x + 5)
    env = TransformedEnv(Counting(), Compose(shifted(0, 1), Negated(2, -1)))
    assert env.reset()[KEY].tolist() == [-6, -6]


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (Transform, "_apply_transform"),
        (Transform, "_call"),
        (Transform, "_step"),
        (Transform, "_reset"),
        (Transform, "forward"),
        (Transform, "transform_observation_spec"),
        (Transform, "transform_output_spec"),
        (ClipTransform, "transform_tensor"),
    ],
)
def test_a_method_that_would_never_be_called_is_refused(base, name):
    with pytest.raises(TypeError, match=f"defines {name}, which .* never calls"):
        subclass(base, **{name: lambda self, x: x})


def test_writing_into_a_frame_does_not_reach_the_history_upstream():
    def scribble(data):
        data[KEY].zero_()

    env = TransformedEnv(Counting(), Compose(CatFrames(2, -1), scribble))
    env.rand_step(env.reset())
    env.transform.pop()
    assert env.observe()[KEY].tolist() == [1, 2]


@pytest.mark.parametrize("classes", [2, 3, 4, 5])
def test_a_change_in_place_drops_the_bounds_whatever_the_first_trial_draws(classes):
    def double(data):
        data[KEY].mul_(2)

    env = TransformedEnv(Sampling(gym.spaces.Discrete(classes)), double)
    assert env.observation_spec[KEY] == Unbounded((), dtype=torch.int64)


def test_a_callable_can_end_episodes():
    env = TransformedEnv(Counting(9), lambda data: data.set("terminated", data[KEY] % 10 == 3))
    data = env.rollout(3, break_when_any_done=False)
    assert data["next", "done"].flatten().tolist() == [False, True, False]
    assert data[KEY].flatten().tolist() == [1, 2, 11]


def test_a_callable_that_observes_the_reward_needs_time_on_recorded_data():
    chain = Compose(lambda data: data.set("seen", data["reward"].clone()))
    data = GymWrapper(Counting()).rollout(2)
    assert chain(data)["seen"].flatten().tolist() == [0, 1]
    with pytest.raises(ValueError, match='"time"'):
        chain(data.rename(None))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (subclass(render=lambda *_: None), "must return a frame"),
        (subclass(render=lambda _, f, s: f | {"new": f[KEY]}), r"keys \['new'\]"),
        (subclass(render=lambda _, f, s: f | {KEY: f[KEY][0]}), "Count dimensions"),
        (subclass(render=lambda _, f, s: f | {KEY: 1.0}), "not a tensor"),
        (subclass(render=lambda _, f, s: f | {"done": ~f["done"]}), '"done" alone'),
        (lambda: subclass(render=lambda _, f, s: f | {"done": ~f["done"]})(KEY), "its out_keys"),
        (subclass(update=lambda *_: {"n": torch.zeros(())}), "one row for each env"),
        (subclass(transform_specs=lambda *_: None), "must return FrameSpecs"),
        (subclass(transform_specs=lambda _, s: s.with_entry("y", s[KEY])), "no render"),
        (subclass(transform_specs=lambda _, s: s.with_action("action", s[KEY])), "no inverse"),
        (lambda: lambda data: data[KEY], "UnaryTransform"),
        (lambda: lambda data: data.exclude("action"), "cannot remove an action"),
    ],
)
def test_a_faulty_hook_is_told_what_to_mend(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TransformedEnv(SerialEnv(2, Counting), make()).reset()


def test_a_transform_that_raises_keeps_its_statistics_and_the_env_asks_for_a_reset():
    class Fussy(Transform):
        def __init__(self):
            super().__init__(KEY)
            self.statistics = Statistics()

        def learn(self, frame, state):
            self.statistics.update({KEY: frame[KEY]})

        def render(self, frame, state):
            if frame[KEY] == 2:
                raise ArithmeticError
            return frame

    env = TransformedEnv(Counting(), Compose(fussy := Fussy(), later := VecNorm()))
    env.reset()
    with pytest.raises(ArithmeticError):
        env.rand_step()
    assert fussy.statistics.count(KEY) == later.statistics.count(KEY) == 1
    with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
        env.rand_step()
    env.reset()
    assert fussy.statistics.mean(KEY).item() == 6
