"""Random use of a buffer, against a model that keeps a list of steps and walks it."""

import itertools
import random
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from pipeline.data import ReplayBuffer
from pipeline.transforms import CatFrames, Compose, RewardScaling

GAMMA = 0.5


@dataclass(eq=False)
class Step:
    """Each observation is a number that no other frame has, so it identifies its step."""

    seen: int
    after: int
    terminated: bool
    truncated: bool
    valid: bool = True
    earlier: "Step | None" = None
    first: bool = False
    priority: float = 1.0

    @property
    def done(self):
        return self.terminated or self.truncated

    @property
    def reward(self):
        return self.after % 7


class World:
    def __init__(self, seed):
        self.random, self.numbers, self.last = random.Random(seed), itertools.count(), {}

    def step(self, env):
        last = self.last.get(env)
        if last and last.done and self.random.random() < 0.5:
            step = Step(last.after, next(self.numbers), False, False, valid=False)
        else:
            seen = last.after if last and not last.done else next(self.numbers)
            luck = self.random.random()
            step = Step(seen, next(self.numbers), luck < 0.08, luck > 0.92)
        self.last[env] = step
        return step


class Model:
    def __init__(self, capacity):
        self.capacity, self.steps, self.last, self.highest = capacity, [], [], 1.0

    def write(self, rows, from_reset):
        running = [s if s and s.valid and not s.done else None for s in self.last]
        broken = any(s in self.steps and s.after != row[0].seen for s, row in zip(running, rows))
        if broken or len(rows) != len(self.last):
            self.last = (running + [None] * len(rows))[: len(rows)]
        for t, column in enumerate(zip(*rows)):
            for step, last in zip(column, self.last):
                step.first = (from_reset and t == 0) or bool(last and (last.done or not last.valid))
                if last and not step.first and last.after == step.seen:
                    step.earlier = last
                if step.valid:
                    step.priority = self.highest
                    self.steps = [*self.steps, step][-self.capacity :]
            self.last = list(column)

    def later(self, step):
        return next((other for other in self.steps if other.earlier is step), None)

    def run(self, step, length):
        steps = [step]
        while len(steps) < length and (step := self.later(step)):
            steps.append(step)
        return steps

    def stack(self, step, frames):
        """Return the last frames up to this root, and whether none of them had to be made up."""
        seen, whole = [step.seen], True
        while len(seen) < frames:
            if step.earlier in self.steps:
                step = step.earlier
            elif not step.first:
                whole = False
            seen.insert(0, step.seen)
        return seen, whole

    def transition(self, step, frames, scale, n_step):
        run = self.run(step, n_step or 1)
        seen = self.stack(step, frames)[0]
        expected = {
            "observation": seen,
            ("next", "observation"): (seen + [s.after for s in run])[-frames:],
            ("next", "reward"): [sum(GAMMA**k * scale * s.reward for k, s in enumerate(run))],
            ("next", "done"): [run[-1].done],
            ("next", "truncated"): [run[-1].truncated],
        }
        if n_step:
            expected["discount"] = [0 if run[-1].terminated else GAMMA ** len(run)]
            expected["steps_to_next_obs"] = [len(run)]
        return expected


def as_rollout(rows):
    def column(name, dtype=bool):
        return torch.tensor([[[getattr(step, name)] for step in row] for row in rows], dtype=dtype)

    after = {name: column(name) for name in ("done", "terminated", "truncated")}
    after |= {"observation": column("after", int), "reward": column("reward", torch.float32)}
    source = {"observation": column("seen", int), "valid": column("valid"), "next": after}
    return TensorDict(source, [len(rows), len(rows[0])], names=[None, "time"])


def write(buffer, model, world, envs, length, stepwise, from_reset):
    rows = [[world.step(env) for _ in range(length)] for env in envs]
    model.write(rows, from_reset)
    data = as_rollout(rows)
    if not stepwise:
        buffer.extend(data, from_reset=from_reset)
    for t in range(length if stepwise else 0):
        verb, step = (buffer.add, data[0, t]) if len(rows) == 1 else (buffer.extend, data[:, t])
        verb(step, from_reset=from_reset and t == 0)


def check(buffer, model, frames, scale):
    by_root = {step.seen: step for step in model.steps}
    usable = [step for step in model.steps if model.stack(step, frames)[1]]
    expected = {s: model.transition(s, frames, scale, buffer.n_step) for s in model.steps}

    def steps_of(batch):
        steps = [by_root[seen] for seen in batch["observation"][:, -1].tolist()]
        for key in expected[steps[0]]:
            assert batch[key].tolist() == [expected[step][key] for step in steps], key
        return steps

    assert len(buffer) == len(model.steps)
    if model.steps:
        assert steps_of(everything := buffer[:]) == model.steps
        assert everything["valid"][:, 0].tolist() == [step in usable for step in model.steps]
    if not usable:
        with pytest.raises(ValueError, match="empty|nowhere"):
            buffer.sample(1)
        return
    passed = [step for batch in buffer.minibatches(8) for step in steps_of(batch)]
    assert sorted(passed, key=model.steps.index) == usable

    drawn = steps_of(batch := buffer.sample(600))
    assert set(drawn) == set(usable)
    if buffer.alpha:
        least = min(step.priority for step in model.steps)
        weights = torch.tensor([[least / step.priority] for step in drawn])
        torch.testing.assert_close(batch["weight"], weights)
        positions = batch["index"] - buffer.oldest_index
        assert [model.steps[position] for position in positions.tolist()] == drawn

    runs = {tuple(run) for step in usable if len(run := model.run(step, 3)) == 3}
    if runs:
        sliced = iter(steps_of(buffer.sample_slices(200, 3).reshape(-1)))
        assert set(zip(sliced, sliced, sliced)) == runs
    else:
        with pytest.raises(ValueError, match="nowhere 3 consecutive steps"):
            buffer.sample_slices(1, 3)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("buffers")


OPERATIONS = ["write"] * 6 + ["skip", "regroup", "edit", "prioritise", "merge", "reload", "clear"]


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(
    capacity=st.integers(1, 16),
    n_step=st.sampled_from([None, 1, 3]),
    prioritised=st.booleans(),
    frames=st.integers(0, 4),
    operations=st.lists(st.sampled_from(OPERATIONS), min_size=3, max_size=10),
    seed=st.integers(0, 1000),
)
def test_a_buffer_agrees_with_a_list_of_steps(
    directory, capacity, n_step, prioritised, frames, operations, seed
):
    world, model, pick = World(seed), Model(capacity), random.Random(seed)
    options = {"n_step": n_step, "gamma": n_step and GAMMA, "seed": seed}
    options |= {"alpha": 1.0, "beta": 1.0} if prioritised else {}
    chain = Compose(CatFrames(frames, -1, ["observation"]), RewardScaling(0, 2)) if frames else None
    buffer, envs = ReplayBuffer(capacity, chain, **options), range(pick.randint(1, 3))
    for number, operation in enumerate(operations):
        how = pick.randint(1, 7), pick.random() < 0.4, pick.random() < 0.2
        if operation == "write":
            write(buffer, model, world, envs, *how)
        elif operation == "skip":
            world.step(pick.choice(envs))
        elif operation == "regroup":
            envs = range(pick.randint(1, 3))
        elif operation == "edit" and frames:
            frames = pick.randint(1, 4)
            if pick.random() < 0.5:
                chain[0].N = frames
            else:
                chain[0] = CatFrames(frames, -1, ["observation"])
        elif operation == "prioritise" and prioritised and model.steps:
            for position in pick.choices(range(len(model.steps)), k=3):
                priority = model.steps[position].priority = pick.choice([1.0, 1.5, 2.0])
                model.highest = max(model.highest, priority)
                buffer.update_priority([buffer.oldest_index + position], [priority])
        elif operation == "merge":
            other, theirs = ReplayBuffer(size := pick.randint(1, 12), **options), Model(size)
            write(other, theirs, world, [(number, 0), (number, 1)], *how)
            buffer.merge(other)
            model.steps = (model.steps + theirs.steps)[-capacity:]
        elif operation == "reload":
            buffer.save(directory / "saved")
            mapped = directory if pick.random() < 0.5 else None
            buffer = ReplayBuffer.load(directory / "saved", chain, scratch_dir=mapped)
        elif operation == "clear":
            buffer.clear()
            model = Model(capacity)
        check(buffer, model, frames or 1, 2 if frames else 1)
