"""Transforms with ``arrays = True``, as users write them."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import pipeline.transforms as T
from pipeline import arrays
from pipeline.data import ReplayBuffer
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.errors import NumpyOnlyError
from pipeline.specs import Bounded, Unbounded
from pipeline.testing import BrokenLawError, check_transform
from pipeline.train import export_policy
from tests.toys import Counting, Sampling

KEY = "observation"


class Trace(T.Transform):
    """Has all five hooks: it sums two observations, centres that, and halves the actions."""

    arrays, history = True, 1

    def __init__(self):
        super().__init__([KEY], [KEY], ["action"])
        self.statistics = T.Statistics()

    def transform_specs(self, specs):
        after = specs.with_entry(KEY, Unbounded(specs[KEY].shape, specs[KEY].device))
        if specs.recorded:
            return after
        action = specs["action"]
        return after.with_action("action", Bounded(2 * action.low, 2 * action.high))

    def update(self, frame, state):
        x = frame[KEY]
        return {"last": x, "sum": x if state is None else 0.5 * state["last"] + x}

    def learn(self, frame, state, mask):
        self.statistics.update({KEY: frame[KEY]}, mask)

    def render(self, frame, state):
        x = state["sum"]
        return frame | {KEY: arrays.cast(x - self.statistics.mean(KEY, like=x), x.dtype)}

    def inverse(self, frame):
        return frame | {"action": frame["action"] / 2}


def unary(fn):
    return T.UnaryTransform([KEY], fn=fn, arrays=True)


def rollout(env, steps=6):
    env.set_seed(0)
    return env.rollout(steps, break_when_any_done=False)


def pendulum():
    return GymEnv("Pendulum-v1", max_episode_steps=4)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_hooks_get_arrays_on_the_host_and_tensors_when_compiled(is_compiled):
    class Noting(T.Transform):
        arrays = True

        def update(self, frame, state):
            return {"is_array": arrays.full_like(frame[KEY], isinstance(frame[KEY], np.ndarray))}

        def render(self, frame, state):
            return frame | {KEY: state["is_array"] + 2 * isinstance(state["is_array"], np.ndarray)}

    env = TransformedEnv(Counting(), Noting())
    env = env.compile(backend="eager") if is_compiled else env
    assert rollout(env)["next", KEY].unique().tolist() == [0 if is_compiled else 3]


def test_it_gives_what_is_worked_out_by_hand():
    env = TransformedEnv(Counting(action_space=Box(-2, 2, (1,))), Trace())
    data = env.rollout(3, lambda root: root.set("action", torch.ones(1)), break_when_any_done=False)
    # The sums 1, 2.5, 4, 11 and 17.5, less the means of 1, 2, 3, 11 and 12 so far.
    assert data[KEY].flatten().tolist() == [0, 1, 6.75]
    assert data["next", KEY].flatten().tolist() == pytest.approx([1, 2, 11.7])
    assert np.concatenate(env.get_attr("actions")).tolist() == [0.5] * 3


@pytest.mark.parametrize("make", [Trace, lambda: unary(lambda x: (x * 2).clip(-1, 1))])
def test_it_keeps_the_laws_and_gives_the_same_compiled(make):
    check_transform(make(), pendulum())
    host, compiled = (TransformedEnv(SerialEnv(2, pendulum), make()) for _ in range(2))
    expected = rollout(host).to_dict()
    torch.testing.assert_close(rollout(compiled.compile(backend="eager")).to_dict(), expected)


def test_recorded_data_a_buffer_and_a_pickle_give_what_the_env_gave():
    env = TransformedEnv(pendulum(), Trace(), keep_raw=True)
    rollout(env)
    env.transform.freeze()
    data, buffer = rollout(env, 8), ReplayBuffer(8, env.transform)
    buffer.extend(data["raw"])
    copy = pickle.loads(pickle.dumps(env.transform))
    for again in env.transform(data["raw"]), buffer[:], copy(data["raw"]):
        torch.testing.assert_close(again["next", KEY], data["next", KEY])


def echo(root):
    return root.set("action", root[KEY][..., :1])


def test_it_is_exported(tmp_path):
    env = TransformedEnv(pendulum(), T.Compose(unary(lambda x: x * 3), Trace()))
    rollout(env)
    mean = env.transform[1].statistics.mean(KEY)[0].item()
    manifest = export_policy(env, tmp_path / "policy.pt2", policy=echo)
    inputs = {name: torch.zeros(each["shape"]) for name, each in manifest["inputs"].items()}
    inputs |= {KEY: torch.full((3,), 0.1), "is_first": torch.tensor(True)}
    action = torch.export.load(tmp_path / "policy.pt2").module()(inputs)["action"]
    assert action.item() == pytest.approx((0.3 - mean) / 2, abs=1e-6)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_function_that_only_numpy_has_works_on_the_host_and_is_named_elsewhere(tmp_path):
    env = TransformedEnv(pendulum(), unary(np.cbrt), keep_raw=True)
    data = rollout(env)
    torch.testing.assert_close(data[KEY] ** 3, data["raw", KEY])
    with pytest.warns(UserWarning, match="only on NumPy"):
        check_transform(unary(lambda x: np.cbrt(x.astype(np.float32))), pendulum())
    with pytest.raises(NumpyOnlyError, match="UnaryTransform has arrays=True"):
        export_policy(env, tmp_path / "policy.pt2", policy=echo)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*cannot be traced")
@pytest.mark.parametrize("fn", [lambda x: x.astype(np.float32), lambda x: np.asarray(x) * 2])
def test_a_function_of_numpy_alone_is_refused_when_compiled(fn):
    with pytest.raises(NumpyOnlyError, match="works only on NumPy arrays"):
        rollout(TransformedEnv(pendulum(), unary(fn)).compile(backend="eager"))


class Scribbling(T.Transform):
    arrays = True

    def __init__(self, into):
        super().__init__()
        self.into = into

    def update(self, frame, state):
        if self.into == "old state" and state is not None:
            state["x"][...] = 0
        return {"x": frame[KEY] + 0}

    def render(self, frame, state):
        {"frame": frame[KEY], "state": state["x"]}.get(self.into, np.ones(1))[...] = 0
        return frame

    def inverse(self, frame):
        if self.into == "action":
            frame["action"][...] = 0
        return frame


@pytest.mark.parametrize("into", ["frame", "state", "old state", "action"])
def test_writing_into_an_input_raises(into):
    with pytest.raises(ValueError, match="read-only"):
        rollout(TransformedEnv(Counting(), Scribbling(into)))


def test_a_function_that_reuses_its_output_leaves_earlier_frames_alone():
    reused = np.zeros(1, np.float32)

    def twice(x):
        return np.multiply(x, 2, out=reused) if x.shape == (1,) else x * 2

    env = TransformedEnv(Counting(), T.Compose(unary(twice), T.Delay(1)))
    assert rollout(env, 2)["next", KEY].flatten().tolist() == [2, 4]


def test_numpys_float64_gives_way_to_the_dtype_that_torch_has():
    env = TransformedEnv(GymEnv("FrozenLake-v1"), unary(lambda x: x / 2))
    assert env.observation_spec[KEY].dtype == rollout(env)[KEY].dtype == torch.float32


@pytest.mark.parametrize("base", [Trace, T.VecNorm])
@pytest.mark.parametrize("says_so", [False, True])
def test_a_subclass_that_overrides_a_hook_is_obeyed_and_gets_tensors_unless_it_says_so(
    base, says_so
):
    kinds = set()

    def render(self, frame, state):
        kinds.add(type(frame[KEY]))
        frame = base.render(self, frame, state)
        return frame | {KEY: -frame[KEY]}

    negated = type("Negated", (base,), {"render": render} | ({"arrays": True} if says_so else {}))
    data, plain = (rollout(TransformedEnv(pendulum(), cls())) for cls in (negated, base))
    torch.testing.assert_close(data[KEY], -plain[KEY])
    assert kinds == {np.ndarray if says_so else torch.Tensor}


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_buffer_takes_a_window_at_once_only_by_a_state_after_that_knows_the_update(has_its_own):
    windows = []

    def doubled(frame):
        return frame | {KEY: 2 * frame[KEY]}

    def update(self, frame, state):
        return T.CatFrames.update(self, doubled(frame), state)

    def state_after(self, state, frames):
        windows.append(len(frames))
        return T.CatFrames.state_after(self, state, [doubled(frame) for frame in frames])

    hooks = {"update": update} | ({"state_after": state_after} if has_its_own else {})
    doubling = type("Doubling", (T.CatFrames,), {"arrays": True, **hooks})(3, -1)
    env = TransformedEnv(Counting(4), doubling, keep_raw=True)
    buffer = ReplayBuffer(4, env.transform)
    buffer.extend(env.rollout(4)["raw"])
    assert buffer[:][KEY].tolist() == [[2, 2, 2], [2, 2, 4], [2, 4, 6], [4, 6, 8]]
    assert set(windows) == ({3} if has_its_own else set())


def test_check_transform_finds_a_wrong_state_after():
    def state_after(self, state, frames):
        return T.CatFrames.state_after(self, state, frames[::-1])

    wrong = type("Backward", (T.CatFrames,), {"arrays": True, "state_after": state_after})
    with pytest.raises(BrokenLawError, match="through state_after"):
        check_transform(wrong(3, -1), pendulum())
    right = type("Same", (wrong,), {"arrays": True, "state_after": T.CatFrames.state_after})
    check_transform(right(3, -1), pendulum())


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("base", "name", "hook"),
    [
        (T.TensorTransform, "transform_tensor", lambda x: x.neg()),
        (T.VecNorm, "render", lambda frame, state: frame | {KEY: frame[KEY].neg()}),
    ],
)
def test_a_hook_that_is_put_in_later_gets_tensors(base, name, hook, on_class):
    # Cloudpickle builds a class in this way.
    transform = type("Mine", (base,), {})()
    setattr(*((type(transform), name, staticmethod(hook)) if on_class else (transform, name, hook)))
    assert TransformedEnv(Counting(), transform).reset()[KEY].tolist() == [-1]


def test_a_subclass_of_unary_transform_can_say_that_it_takes_arrays():
    mine = type("Mine", (T.UnaryTransform,), {"arrays": True})(fn=lambda x: x.astype(np.int8))
    assert TransformedEnv(Counting(), mine).reset()[KEY].dtype == torch.int8


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [(lambda x: x.sum(-1), torch.int64), (lambda x: arrays.library_of(x).sqrt(x), torch.float32)],
)
def test_a_function_of_bytes_gets_the_dtype_that_torch_gives(fn, dtype):
    env = TransformedEnv(Sampling(Box(0, 255, (2, 3), np.uint8)), unary(fn))
    assert rollout(env)[KEY].dtype == rollout(env.compile(backend="eager"))[KEY].dtype == dtype


def test_a_subclass_that_calls_a_built_ins_function_keeps_its_attributes_and_is_exported(tmp_path):
    class Shifted(T.ObservationNorm):
        def transform_tensor(self, x):
            return super().transform_tensor(x) + self.constants

    shifted = Shifted(0.0, 2.0)
    shifted.constants = 10
    env = TransformedEnv(Counting(action_space=Box(-20, 20, (1,))), shifted)
    assert env.reset()[KEY].tolist() == [12]
    export_policy(env, tmp_path / "policy.pt2", policy=echo)
    step = torch.export.load(tmp_path / "policy.pt2").module()
    assert step({KEY: torch.ones(1), "is_first": torch.tensor(True)})["action"].tolist() == [12]
