import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

from pipeline.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv
from pipeline.specs import Bounded, Unbounded
from pipeline.testing import BrokenLawError, check_transform
from pipeline.transforms import (
    ActionMask,
    CatFrames,
    Compose,
    SignTransform,
    Statistics,
    StepCounter,
    TensorDictPrimer,
    TensorTransform,
    Transform,
    UnaryTransform,
    VecNorm,
)
from tests.toys import Counting, Opaque

KEY = "observation"


def pendulum():
    return GymEnv("Pendulum-v1")


class Smooth(Transform):
    """Keeps every law, with episode state and statistics."""

    def __init__(self):
        super().__init__([KEY], ["smooth"])
        self.statistics = Statistics()

    def transform_specs(self, specs):
        return specs.with_entry("smooth", Unbounded(specs[KEY].shape))

    def update(self, frame, state):
        return {"mean": frame[KEY] if state is None else (state["mean"] + frame[KEY]) / 2}

    def learn(self, frame, state):
        self.statistics.update({KEY: frame[KEY]})

    def render(self, frame, state):
        return frame | {"smooth": state["mean"] - self.statistics.mean(KEY).float()}


class NarrowBounds(TensorTransform):
    def transform_tensor(self, x):
        return 100 * x

    def transform_spec(self, spec):
        return spec


class UndeclaredKey(Transform):
    def render(self, frame, state):
        return frame | {"extra": frame[KEY]}


class WrongDtype(NarrowBounds):
    def transform_tensor(self, x):
        return x.double()


class CountsFromTheLeft(TensorTransform):
    def transform_tensor(self, x):
        return x[:2]


class NeverRenders(Transform):
    def transform_specs(self, specs):
        return specs.without(KEY)


class HidesItsHistory(Smooth):
    history = 0


class MixesRows(Smooth):
    def render(self, frame, state):
        return frame | {"smooth": state["mean"] - state["mean"].mean()}


class KeepsItsFirstSpec(TensorTransform):
    high = None

    def transform_spec(self, spec):
        if self.high is None:
            self.high = spec.high.max()
        return Unbounded(spec.shape)

    def transform_tensor(self, x):
        return x / self.high


class OverreachingActions(Transform):
    def transform_specs(self, specs):
        return specs.with_action("action", Bounded(-1, 1, (1,)))

    def inverse(self, frame):
        return frame | {"action": 2.001 * frame["action"]}


class WritesIntoItsInput(TensorTransform):
    def transform_tensor(self, x):
        return x.mul_(2)


class WritesIntoItsState(Smooth):
    def update(self, frame, state):
        return {"mean": frame[KEY].clone() if state is None else state["mean"].add_(frame[KEY])}


class ReusesABuffer(TensorTransform):
    def __init__(self):
        super().__init__()
        self.outputs = {}

    def transform_tensor(self, x):
        return self.outputs.setdefault(x.shape, torch.empty_like(x)).copy_(x)


class LearnsWhileRendering(Smooth):
    def render(self, frame, state):
        self.learn(frame, state)
        return frame | {"smooth": state["mean"]}


class LearnsIntoAnAttribute(TensorTransform):
    seen = 0

    def learn(self, frame, state):
        self.seen += 1

    def transform_tensor(self, x):
        return x + self.seen


class HoldsALock(Transform):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class WrongKernel(SignTransform):
    arrays = True

    def transform_tensor(self, x):
        return -np.sign(x) if isinstance(x, np.ndarray) else x.sign()


@pytest.mark.parametrize(
    ("make", "broken", "name"),
    [
        (NarrowBounds, {1: KEY}, "specs are true"),
        (UndeclaredKey, {1: "extra"}, "specs are true"),
        (WrongDtype, {1: KEY}, "specs are true"),
        (CountsFromTheLeft, {1: KEY}, "specs are true"),
        (NeverRenders, {1: KEY}, "specs are true"),
        (HidesItsHistory, {2: "smooth"}, "offline equals online"),
        (MixesRows, {3: "smooth", 2: "smooth"}, "a batch equals its rows"),
        (KeepsItsFirstSpec, {4: KEY}, "edited equals fresh"),
        (OverreachingActions, {5: "action"}, "actions arrive valid"),
        (WritesIntoItsInput, {6: KEY}, "no aliasing"),
        (WritesIntoItsState, {6: "mean"}, "no aliasing"),
        (ReusesABuffer, {6: KEY}, "no aliasing"),
        (LearnsWhileRendering, {6: KEY, 4: None}, "no aliasing"),
        (LearnsIntoAnAttribute, {7: KEY}, "state round-trips"),
        (HoldsALock, {7: None}, "state round-trips"),
        (WrongKernel, {8: KEY}, "fast equals reference"),
    ],
)
def test_a_faulty_transform_is_told_its_law_and_key(make, broken, name):
    with pytest.raises(AssertionError) as caught:
        check_transform(make(), pendulum(), steps=16)
    law, key = next(iter(broken.items()))
    assert caught.value.broken == broken
    assert f"Law {law} ({name})" + (f", at key {key!r}" if key else ":") in str(caught.value)


def test_an_unbounded_policy_is_tried_far_from_zero():
    shrink = UnaryTransform(in_keys_inv="action", fn=lambda x: 10 * x, inv_fn=lambda x: x / 10)
    with pytest.raises(BrokenLawError) as caught:
        check_transform(shrink, pendulum(), steps=4)
    assert caught.value.broken == {5: "action"}


@pytest.mark.parametrize(
    "make_env",
    [
        pendulum,
        lambda: gym.make("CartPole-v1"),
        lambda: SerialEnv(2, lambda: SerialEnv(2, Counting)),
        lambda: GymWrapper(Opaque([Counting, lambda: Counting(3)])),
        lambda: TransformedEnv(
            pendulum(), Compose(StepCounter(3), TensorDictPrimer(h=Unbounded()))
        ),
    ],
    ids=["single", "gymnasium", "nested batch", "fillers", "transformed"],
)
def test_a_lawful_transform_passes_on_any_kind_of_env(make_env):
    check_transform(Smooth(), make_env(), steps=10)


def test_an_env_that_masks_its_actions_can_be_recorded():
    env = TransformedEnv(GymEnv("Taxi-v4", info_keys=["action_mask"]), ActionMask())
    check_transform(StepCounter(4), env, steps=10)


def test_a_callable_may_change_its_tensordict_in_place():
    def double(data):
        data[KEY].mul_(2)

    check_transform(double, pendulum(), steps=10)


def test_the_transform_the_statistics_and_the_random_stream_are_left_alone():
    owner = TransformedEnv(pendulum(), Compose(norm := VecNorm(), CatFrames(2, -1)))
    owner.rollout(5)
    inner = TransformedEnv(pendulum(), inner_norm := VecNorm())
    mean, stream = norm.statistics.mean(KEY), torch.get_rng_state()
    check_transform(owner.transform, inner, steps=10)
    assert (norm.statistics.count(KEY), inner_norm.statistics.count(KEY)) == (6, 0)
    assert torch.equal(norm.statistics.mean(KEY), mean) and not norm.frozen
    assert torch.equal(torch.get_rng_state(), stream)
    assert owner.rand_step()["next", KEY].shape == (6,)


def test_a_transform_that_does_not_fit_the_env_raises_its_own_error():
    with pytest.raises(KeyError, match="no key 'pixels'"):
        check_transform(VecNorm("pixels"), pendulum())


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="instance, not the class"):
        check_transform(VecNorm, pendulum())
    with pytest.raises(TypeError, match="Gymnasium env"):
        check_transform(VecNorm(), "Pendulum-v1")
    with pytest.raises(ValueError, match="steps"):
        check_transform(VecNorm(), pendulum(), steps=0)


def test_the_error_survives_pickling():
    error = pickle.loads(pickle.dumps(BrokenLawError("text", {3: KEY})))
    assert (str(error), error.broken) == ("text", {3: KEY})
