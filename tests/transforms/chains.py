"""Random chains for the law tests. A transform joins them by one line in ``TABLE``."""

# ruff: noqa: E501

import contextlib
import functools
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from pipeline import transforms as T
from pipeline.envs import GymWrapper, SerialEnv
from pipeline.keys import NEXT, is_under, nest
from pipeline.specs import Bounded, Categorical, MultiCategorical, Unbounded
from pipeline.specs.frame import chosen_actions
from pipeline.specs.spec import mask_key_of
from tests.toys import Opaque, Sampling

# fmt: off
TABLE = {
    T.ActionChunk: lambda p: T.ActionChunk(2, p.of(None, 1), p.action(unmasked)),
    T.ActionClip: lambda p: T.ActionClip(p.action(real)),
    T.ActionDiscretizer: lambda p: T.ActionDiscretizer(3, *p.action(boxed), *p.new(), p.of("median", "low", "high")),
    T.ActionMask: lambda p: T.ActionMask(*p.action(maskable), p.named("mask", Sampler.mask)),
    T.ActionScaling: lambda p: T.ActionScaling(p.action(boxed), p.maybe_new(), standard_normal=p.flag()),
    T.ActionSmoothing: lambda p: T.ActionSmoothing(p.of(0.3, 1.0), p.action(real)),
    T.AddNoise: lambda p: T.AddNoise(0.4, [p.key(real)], p.of(None, p.action(real)), out_keys=p.maybe_new(), distribution=p.of("gaussian", "uniform"), bias_std=p.of(0.0, 0.2)),
    T.CatFrames: lambda p: T.CatFrames(p.of(1, 2, 3), -1, *p.pair(vector), p.of("same", "constant")),
    T.CatTensors: lambda p: T.CatTensors([p.key(flat), p.key(flat)], p.new()[0], del_keys=p.flag()),
    T.CenterCrop: lambda p: T.CenterCrop(3, 2, *p.pair(image)),
    T.ClipTransform: lambda p: T.ClipTransform(*p.pair(number), low=p.of(None, -0.5), high=1.5),
    T.Compose: lambda p: T.Compose(*p.chain(2)),
    T.Crop: lambda p: T.Crop(2, 3, 1, 0, *p.pair(image)),
    T.Delay: lambda p: T.Delay(p.of(0, 2, (0, 2)), [p.key()], p.of(None, p.action()), out_keys=p.maybe_new()),
    T.DeviceCastTransform: lambda p: T.DeviceCastTransform(p.device),
    T.DoubleToFloat: lambda p: T.DoubleToFloat(),
    T.DTypeCastTransform: lambda p: T.DTypeCastTransform(torch.float32, p.of(torch.bfloat16, torch.float16, torch.float64), *p.pair(single)),
    T.Embed: lambda p: T.Embed(torch.arange(10.0, device=p.device).view(5, 2), *p.pair(choice)),
    T.ExcludeTransform: lambda p: T.Exclude(p.key()),
    T.FiniteTensorDictCheck: lambda p: T.FiniteTensorDictCheck(),
    T.FlattenObservation: lambda p: T.FlattenObservation(None, -1, *p.pair()),
    T.GrayScale: lambda p: T.GrayScale(*p.pair(rgb)),
    T.InitTracker: lambda p: T.InitTracker(*p.new()),
    T.LastAction: lambda p: T.LastAction(p.action(), p.new()),
    T.LineariseRewards: lambda p: T.LineariseRewards({"reward": 0.5, p.key(): -0.25}, del_keys=p.flag()),
    T.ModuleTransform: lambda p: T.ModuleTransform(nn.Tanh(), *p.pair(real)),
    T.ObservationNorm: lambda p: T.ObservationNorm(0.5, p.of(2, -3), *p.pair(number), standard_normal=p.flag()),
    T.OneHotEncode: lambda p: T.OneHotEncode(*p.pair(choices)),
    T.PermuteTransform: lambda p: T.PermuteTransform((-1, -2), *p.pair(matrix)),
    T.RandomCrop: lambda p: T.RandomCrop(p.of(2, (3, 4)), [p.key(image)], [("moved", f"by{p.random.getrandbits(32)}")]),
    T.RandomTruncationTransform: lambda p: T.RandomTruncationTransform(2, 4, 0.5) if p.may_truncate else T.Compose(),
    T.RangeNorm: lambda p: p.fitted(T.RangeNorm(*p.pair(number), p.of(None, p.action(real)), quantile=p.of(0.0, 0.1), clip=p.of(None, 1.5))),
    T.RenameTransform: lambda p: T.Rename([p.key()], p.new(), p.action(), p.new(), p.flag()),
    T.ReplaceNonFinite: lambda p: T.ReplaceNonFinite(p.of(None, [p.key()])),
    T.Resize: lambda p: T.Resize(5, 3, p.of("bilinear", "bicubic", "nearest", "area"), *p.pair(image)),
    T.RewardClipping: lambda p: T.RewardClipping(p.of(-0.5, 0.25), 0.5),
    T.RewardNorm: lambda p: T.RewardNorm(0.9, clip=p.of(None, 2.0)),
    T.RewardScaling: lambda p: T.RewardScaling(1, 2, out_keys=p.maybe_new()),
    T.RewardSum: lambda p: T.RewardSum(out_keys=p.new()),
    T.SelectTransform: lambda p: T.Select(p.key(), p.key(), p.key()),
    T.SignTransform: lambda p: T.SignTransform(*p.pair(number)),
    T.SqueezeTransform: lambda p: T.SqueezeTransform(-1, in_keys=[p.key(column)]),
    T.StepCounter: lambda p: T.StepCounter(p.of(None, 3) if p.may_truncate else None, step_count_key=p.new()[0]),
    T.StickyAction: lambda p: T.StickyAction(p.of(0.25, 0.9), p.action()),
    T.TargetReturn: lambda p: T.TargetReturn(3.0, p.of("reduce", "constant"), out_keys=p.new()),
    T.TensorDictPrimer: lambda p: T.TensorDictPrimer({p.new()[0]: Unbounded(2)}, default_value=0.5),
    T.TensorTransform: lambda p: Halve(*p.pair(number)),
    T.TerminateTransform: lambda p: T.TerminateTransform(is_well_paid) if p.may_truncate else T.Compose(),
    T.TimeMaxPool: lambda p: T.TimeMaxPool(*p.pair(), T=p.of(1, 3)),
    T.ToTensorImage: lambda p: T.ToTensorImage(None, p.flag(), p.of(None, torch.uint8), in_keys=[p.key(photo)]),
    T.TrainingOnly: lambda p: T.TrainingOnly(T.Delay(1, [p.key()], p.action())),
    T.Transform: lambda p: Difference([p.key(real)], p.new()),
    T.UnaryTransform: lambda p: T.UnaryTransform(*p.pair(real), fn=torch.tanh),
    T.UnsqueezeTransform: lambda p: T.UnsqueezeTransform(-1, in_keys=[p.key()]),
    T.VecNorm: lambda p: T.VecNorm(*p.pair(), decay=p.of(1.0, 0.9), clip=p.of(None, 1.5)),
    "callable": lambda p: functools.partial(add_reward, p.key(single_vector), p.new()[0]),
}

def anything(spec): return True
def number(spec): return spec.dtype != torch.bool
def real(spec): return spec.dtype.is_floating_point and isinstance(spec, (Bounded, Unbounded))
def single(spec): return spec.dtype == torch.float32
def boxed(spec): return real(spec) and isinstance(spec, Bounded)
def vector(spec): return spec.ndim >= 1
def flat(spec): return spec.ndim == 1
def single_vector(spec): return single(spec) and flat(spec)
def matrix(spec): return spec.ndim >= 2
def column(spec): return spec.shape[-1:] == (1,)
def choice(spec): return isinstance(spec, Categorical) and spec.dtype == torch.int64
def choices(spec): return choice(spec) or isinstance(spec, MultiCategorical)
def maskable(spec): return choice(spec) and spec.n == 3 and not spec.shape
def unmasked(spec): return mask_key_of(spec) is None
def photo(spec): return spec.dtype == torch.uint8 and spec.shape == (6, 5, 3)
def rgb(spec): return spec.shape[-3:-2] == (3,)
def image(spec): return matrix(spec) and spec.shape[-2] >= 3 and spec.shape[-1] >= 5 and number(spec)
# fmt: on


class Halve(T.TensorTransform):
    def transform_tensor(self, x):
        return x / 2


class Difference(T.Transform):
    history = 1

    def transform_specs(self, specs):
        spec = specs[self.in_keys[0]]
        return specs.with_entry(self.out_keys[0], Unbounded(spec.shape, spec.device, spec.dtype))

    def update(self, frame, state):
        now = frame[self.in_keys[0]]
        return {"before": now if state is None else state["now"], "now": now}

    def render(self, frame, state):
        return frame | {self.out_keys[0]: state["now"] - state["before"]}


def is_well_paid(data):
    return data["reward"] > 0.5


def add_reward(key, out, data):
    return data.set(out, data[key] + data["reward"])


class Sampler(Sampling):
    """Has an entry and an action for every transform, and ends at random."""

    mask = Bounded(1, 2, (3,), dtype=torch.int8)

    def __init__(self):
        observations = {
            "position": spaces.Box(-2, 3, (2,), np.float32),
            "arm": spaces.Dict(
                angle=spaces.Box(-np.inf, np.inf, (1,), np.float64),
                load=spaces.Box(-1, 1, (), np.float32),
            ),
            "cell": spaces.Discrete(4),
            "dice": spaces.MultiDiscrete([2, 3]),
            "mask": spaces.Box(1, 2, (3,), np.int8),
            "photo": spaces.Box(0, 255, (6, 5, 3), np.uint8),
            "planes": spaces.Box(0, 255, (3, 4, 6), np.uint8),
            "heat": spaces.Box(0, 1, (3, 4, 5), np.float32),
        }
        actions = spaces.Dict(
            gear=spaces.Discrete(3),
            push=spaces.Box(np.float32([-0.3, 1]), np.float32([0.7, 1.1])),
            turn=spaces.Box(-0.1, 0.7, (1,), np.float64),
        )
        super().__init__(spaces.Dict(observations), actions, end_probability=0.3)

    def observe(self):
        # One stream for all entries, because seeding each space at each step is slow.
        def draw(space):
            if isinstance(space, spaces.Dict):
                return {name: draw(entry) for name, entry in space.items()}
            if isinstance(space, spaces.Box) and space.dtype.kind == "f":
                low, high = space.low.clip(-9), space.high.clip(None, 9)
                return np.asarray(self.np_random.uniform(low, high), space.dtype)
            if isinstance(space, spaces.Box):
                return self.np_random.integers(space.low, space.high, None, space.dtype, True)
            return self.np_random.integers(getattr(space, "nvec", None) if space.shape else space.n)

        return draw(self.observation_space)


BASES = {
    "single": lambda: GymWrapper(Sampler()),
    "serial": lambda: SerialEnv(3, Sampler),
    "nested": lambda: SerialEnv(2, lambda: SerialEnv(2, Sampler)),
    "fillers": lambda: GymWrapper(Opaque([Sampler] * 3)),
    "same step": lambda: GymWrapper(Opaque([Sampler] * 2, gym.vector.AutoresetMode.SAME_STEP)),
}


class NothingFits(Exception):
    pass


class Picker:
    """Draws the arguments of a table line, so that it fits the specs at its place in a chain."""

    def __init__(self, specs, seed, may_truncate=True, device="cpu"):
        self.specs, self.may_truncate, self.device = specs, may_truncate, device
        self.random = random.Random(seed)

    def of(self, *options):
        if not options:
            raise NothingFits
        return self.random.choice(options)

    def flag(self):
        return self.of(False, True)

    def key(self, fits=anything):
        # What a RandomCrop has moved may not be stacked.
        keys = [key for key in self.specs.observation_keys if not is_under(key, "moved")]
        return self.of(*(key for key in keys if fits(self.specs[key])))

    def named(self, key, spec):
        free = "_action_mask" not in self.specs
        return self.of(*[key] * (free and self.specs.get(key) == spec.to(self.device)))

    def action(self, fits=anything):
        keys = [key for key in self.specs.action_keys if not is_under(key, NEXT)]
        return [self.of(*(key for key in keys if fits(self.specs[key])))]

    def new(self):
        name = f"new{self.random.getrandbits(32)}"
        return [self.of(name, ("made", name))]

    def maybe_new(self):
        return self.of(None, self.new())

    def pair(self, fits=anything):
        return [self.key(fits)], self.maybe_new()

    def fitted(self, transform):
        if self.specs["done"].device.type == "meta":  # What is learned would stay on the CPU.
            return transform
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        specs = self.specs.to("cpu")
        keys = [*specs.observation_keys, *chosen_actions(specs)]
        data = nest({key: specs[key].rand(20, generator=generator) for key in keys}, [20])
        return transform.fit(data, specs)

    def make(self, line):
        """Return the transform of a line, and move on to the specs after it."""
        before = self.specs
        chain = T.Compose(TABLE[line](self))
        self.specs = chain.transform_specs(before)
        return chain.pop()

    def chain(self, length):
        members = []
        while len(members) < length:
            with contextlib.suppress(NothingFits):
                members.append(self.make(self.of(*TABLE)))
        return members
