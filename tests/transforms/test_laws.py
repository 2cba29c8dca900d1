"""The ten laws, on random chains around every kind of batch."""

import copy
import itertools
import os
import pickle

import numpy as np
import pytest
import torch

from pipeline import transforms
from pipeline.engine.recorded.transitions import run_recorded
from pipeline.engine.stage import with_tensors
from pipeline.envs import GymWrapper, TensorEnv, TransformedEnv
from pipeline.envs.inspection.checks import check_transition
from pipeline.envs.transformed import chain_core_of
from pipeline.keys import NEXT, flatten, is_under
from pipeline.testing import check_transform
from pipeline.testing.playback import draw_alike
from pipeline.transforms import Compose, DeviceCastTransform, DTypeCastTransform, Transform
from tests.devices import GPU, cpu_and_gpu
from tests.tensor_toys import DISABLED, MODES, Scripted, on_tensors
from tests.toys import assert_same
from tests.transforms.chains import BASES, TABLE, Picker, Sampler

STEPS = 8
# Set LAW_ROUNDS to search further than the suite has time for.
ROUNDS = int(os.environ.get("LAW_ROUNDS", "1"))
LINES = list(TABLE)
RANDOM = (
    transforms.AddNoise,
    transforms.RandomCrop,
    transforms.RandomTruncationTransform,
    transforms.StickyAction,
)


def name(line):
    return getattr(line, "__name__", line)


class Case:
    """A chain that has a given line first, and a kind of batch. Each seed gives another."""

    def __init__(self, seed):
        self.seed, self.kind = seed, list(BASES)[seed % len(BASES)]
        self.picker = self.pick(seed)
        self.chain = Compose(self.picker.make(LINES[seed % len(LINES)]), *self.picker.chain(5))

    def pick(self, seed):
        return Picker(
            GymWrapper(Sampler()).specs, seed, self.kind in ("single", "serial", "nested")
        )

    def env(self, chain=None):
        chain = self.chain.clone() if chain is None else chain
        return TransformedEnv(BASES[self.kind](), chain, keep_raw=True)

    def without_randomness(self):
        """Draw chains until one has no random member, which laws 2 and 3 leave out."""
        while any(step.draws for step in plan_of(self.env()).steps):
            self.picker = self.pick(self.picker.random.getrandbits(32))
            is_random = isinstance(self.chain[0], RANDOM)
            first = [] if is_random else [self.picker.make(LINES[self.seed % len(LINES)])]
            self.chain = Compose(*first, *self.picker.chain(5))
        return self

    def learned(self):
        env = self.env()
        play(env, self.seed + 1000)
        chain, env.transform = env.transform, None
        return chain


def plan_of(env):
    return chain_core_of(env).prepare().plan


def policy_for(env, seed):
    """Return a policy that draws actions and carried state, and the draws by key."""
    generator = torch.Generator().manual_seed(seed)
    specs = {key: env.specs[key] for key in env.specs.action_keys}
    draws = {k: s.rand((STEPS, *env.batch_size), generator=generator) for k, s in specs.items()}
    return replaying(draws), draws


def replaying(draws):
    times = itertools.count()

    def policy(data):
        t = next(times)
        for key, values in draws.items():
            data[key] = values[t].clone()
        return data

    return policy


def play(env, seed, policy=None):
    env.set_seed(seed)
    return env.rollout(STEPS, policy or policy_for(env, seed)[0], break_when_any_done=False)


def offline(chain, live, **options):
    torch.manual_seed(0)
    data = run_recorded(chain, live["raw"], None, **options)
    carried = [key for key in flatten(data) if is_under(key, NEXT) and key not in flatten(live)]
    return data.exclude(*carried)


def cases(law):
    """Every line leads a chain for the first two laws. The others take every fourth in turn."""
    seeds = range(ROUNDS * len(LINES))
    return pytest.mark.parametrize("seed", seeds if law <= 2 else seeds[law % 4 :: 4])


def test_the_table_has_every_public_transform():
    public = {getattr(transforms, entry) for entry in transforms.__all__}
    classes = {c for c in public if isinstance(c, type) and issubclass(c, Transform)}
    assert classes == set(TABLE) - {"callable"}


@pytest.mark.parametrize("line", LINES, ids=name)
def test_every_transform_passes_check_transform(line):
    env = GymWrapper(Sampler())
    check_transform(Picker(env.specs, 0).make(line), env, steps=4)


@cases(1)
def test_specs_are_true(seed):
    env = Case(seed).env()
    check_transition(env, play(env, seed))


@cases(2)
def test_offline_equals_online(seed):
    case = Case(seed).without_randomness()
    env = case.env(case.learned().frozen_copy())
    live = play(env, seed)
    assert_same(offline(env.transform, live), live.exclude("raw"))


@cases(3)
def test_a_batch_equals_its_rows(seed):
    case = Case(seed).without_randomness()
    case.kind = "nested" if case.kind == "single" else case.kind
    chain = case.learned().freeze()
    env = case.env(chain.clone())
    policy, draws = policy_for(env, seed)
    together = play(env, seed, policy).exclude("raw")
    for number, row in enumerate(np.ndindex(*env.batch_size)):
        expected = together[row]
        real = expected.pop("valid", torch.ones(STEPS, 1, dtype=torch.bool)).squeeze(-1)
        actions = {key: values[(slice(None), *row)][real] for key, values in draws.items()}
        single = TransformedEnv(Sampler(), chain.clone())
        single.set_seed(seed + number)
        alone = single.rollout(int(real.sum()), replaying(actions), break_when_any_done=False)
        assert_same(alone, expected[real], rtol=1e-6, atol=1e-6)


@cases(4)
def test_edited_equals_fresh(seed):
    case = Case(seed)
    env, picker = case.env(), case.picker
    env.reset(seed=seed)
    for round_ in range(1, 4):
        env.step_and_maybe_reset(env.rand_action())
        # Keep a head of the chain, which resolves by itself, and give it a new tail.
        kept = picker.of(*range(len(env.transform) + 1))
        picker = case.pick(seed + 1000 * round_)
        picker.specs = env.transform[:kept].transform_specs(env.base_env.specs)
        env.transform[kept:] = picker.chain(2)
        check_transition(env, env.step_and_maybe_reset(env.rand_action())[0])
    fresh = case.env(Compose(*(member.clone() for member in env.transform)))
    assert_same(play(env, seed), play(fresh, seed))


@cases(5)
def test_actions_arrive_valid(seed):
    case = Case(seed)
    lines = [transforms.ActionScaling, transforms.DoubleToFloat, transforms.ActionClip]
    picker = case.pick(seed)
    env = case.env(Compose(*map(picker.make, lines[: seed % 3 + 1]), *picker.chain(4)))
    env.reset(seed=seed)
    for side in "low", "high":
        data = env.rand_action()
        for key, spec in env.full_action_spec.items(True, True):
            data[key] = getattr(spec, side, data[key])
        env.step_and_maybe_reset(data)  # Sampler asserts that each action is in its space.
    play(env, seed)


@cases(6)
def test_no_aliasing(seed):
    case = Case(seed)
    expected = play(case.env(), seed)
    env = case.env()
    policy = policy_for(env, seed)[0]
    root, kept = env.reset(seed=seed), []
    for t in range(STEPS):
        transition, root = env.step_and_maybe_reset(policy(root))
        assert_same(transition, expected[..., t])
        if t % 2:
            kept.append((t, transition))
        else:
            for value in [*flatten(transition).values(), *flatten(env.observe()).values()]:
                value.fill_(1)
    for t, transition in kept:
        assert_same(transition, expected[..., t])


@cases(7)
@pytest.mark.parametrize("started", [False, True])
def test_state_round_trips(seed, started):
    case = Case(seed)
    original = case.learned() if started else case.chain.clone()
    loaded = case.env()
    loaded.transform.load_state_dict(original.state_dict())
    twins = [
        loaded,
        *map(case.env, (pickle.loads(pickle.dumps(original)), copy.deepcopy(original))),
    ]
    expected = play(case.env(original), seed)
    for env in twins:
        assert_same(play(env, seed), expected)


@cases(8)
def test_fast_equals_reference(seed):
    case = Case(seed)
    env = case.env()
    live = play(env, seed)
    fast, plain = (offline(env.transform, live, adapt=how) for how in (None, with_tensors))
    assert_same(fast, plain, rtol=1e-5, atol=1e-5)


def assert_alike_across_edits(host, tensor, seed, may_truncate, device="cpu"):
    """Both envs learn, and after each run get the same new tail for their chains."""
    draw_alike(host), draw_alike(tensor)
    for round_ in range(2):
        runs = []
        for env in host, tensor:
            env.set_seed(seed + round_)
            policy = policy_for(env, seed)[0]
            runs.append(env.rollout(STEPS, policy, break_when_any_done=False, auto_reset=False))
        # A GPU's compiled kernels skip roundings to half precision.
        halves = any(isinstance(leaf, DTypeCastTransform) for leaf in host.transform.modules())
        tolerance = dict.fromkeys(("rtol", "atol"), 1e-2 if halves and device != "cpu" else 1e-4)
        assert_same(runs[1].cpu(), runs[0], **tolerance)
        learned = tensor.state_dict(), host.state_dict()
        torch.testing.assert_close(*learned, check_device=False, **tolerance)
        for env, where in (host, "cpu"), (tensor, device):
            specs = env.transform[:3].transform_specs(env.base_env.specs)
            tail = Picker(specs, seed + 1000 * (round_ + 1), may_truncate, where).chain(2)
            env.transform[3:] = [member.to(where) for member in tail]


@cases(1)
def test_tensor_equals_host(seed):
    case = Case(seed)
    may_truncate = case.picker.may_truncate
    assert_alike_across_edits(case.env(), on_tensors(case.env()), seed, may_truncate)


@cases(9)
@cpu_and_gpu()
@pytest.mark.slow
def test_a_compiled_tensor_env_equals_the_host(seed, device):
    mode, envs = MODES[seed % len(MODES)], []
    for where in "cpu", device:
        base = TensorEnv(Scripted(Sampler(), mode, where))
        picker = Picker(base.specs, seed, mode is DISABLED, where)
        chain = Compose(picker.make(LINES[seed % len(LINES)]), *picker.chain(5))
        envs.append(TransformedEnv(base, chain.to(where), keep_raw=True))
    envs[1].compile(simulator=True, **({"backend": "eager"} if device == "cpu" else {}))
    assert_alike_across_edits(*envs, seed, mode is DISABLED, device)


@pytest.mark.parametrize("seed", range(5 * ROUNDS))
def test_the_laws_hold_behind_a_bfloat16_entry(seed):
    env = GymWrapper(Sampler())
    cast = DTypeCastTransform(torch.float32, torch.bfloat16)
    picker = Picker(Compose(cast.clone()).transform_specs(env.specs), seed)
    check_transform(Compose(cast, *picker.chain(4)), env, steps=6)


@pytest.mark.gpu
@pytest.mark.parametrize("line", LINES, ids=name)
def test_every_transform_gives_on_a_gpu_what_it_gives_on_the_cpu(line):
    results = []
    for device in "cpu", GPU:
        base = TransformedEnv(BASES["serial"](), DeviceCastTransform(device))
        transform = Picker(base.specs, 0, device=device).make(line).to(device)
        env = TransformedEnv(base, transform)
        draw_alike(env)  # CUDA's generator gives other numbers for a seed.
        results.append(play(env, 0))
        check_transition(env, results[-1])
    assert_same(results[1].cpu(), results[0], rtol=1e-4, atol=1e-4)
