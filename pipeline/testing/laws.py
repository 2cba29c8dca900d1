"""The ten laws, each as one check of a transform."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cloudpickle
import torch
from tensordict import TensorDict, TensorDictBase

from pipeline.arguments import as_count
from pipeline.arrays.rows import ALL
from pipeline.arrays.values import as_array, as_tensor, stack_frames
from pipeline.data import ReplayBuffer
from pipeline.engine.executor import Executor
from pipeline.engine.node import State, is_trusted
from pipeline.engine.plan import resolve
from pipeline.engine.stage import Stage, with_tensors
from pipeline.engine.way_back import encoded, has_encode
from pipeline.engine.work import Received
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.base import core_of
from pipeline.envs.batches.serial import as_env
from pipeline.envs.core import Core
from pipeline.envs.transformed import chain_core_of
from pipeline.errors import HookError, NumpyOnlyError
from pipeline.keys import FIRST, NEXT, RAW, Frame, Key, flatten, is_under, without_next
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.spec import bounds_of, host_zeros
from pipeline.testing.comparisons import Mismatch, expect_equal, expect_specs
from pipeline.testing.playback import Playback, Recording, draw_alike, record
from pipeline.testing.watched_hooks import watched
from pipeline.transforms import CatFrames, Compose, ObservationNorm, Transform
from pipeline.transforms.compose import Member, as_transform

_ROWS = [0, 1, 2]  # Each env of the batch begins with the episode of its own number.
_TRIED_ACTIONS = 32


class BrokenLawError(AssertionError):
    """A transform breaks laws. ``broken`` maps the number of each to the key at fault, or None."""

    def __init__(self, message: str, broken: dict[int, Key | None] | None = None) -> None:
        super().__init__(message)
        self.broken = broken or {}


def check_transform(transform: Member, env: object, *, steps: int = 30, seed: int = 0) -> None:
    """Check that a transform, a chain or a callable keeps the ten laws.

    Episodes are recorded from ``env`` with random actions, and played back to copies of the
    transform, alone and in a batch. The transform, all statistics and torch's random stream are
    left as they were. The env is seeded, reset and stepped. Law 9 is tried once the others hold.
    A hook that cannot be compiled, or that only NumPy can run, breaks no law and gives a warning.
    Laws 2 and 3 leave out a transform that has ``count_draws``, and law 9 gives it the same numbers
    on the host and on tensors. Law 10 leaves out one that has no ``encode`` of its own.

    Args:
        env: What the transform would be put around: an env of this library, single or batched,
            or a Gymnasium env.
        steps: The length of the recording, and of each run.

    Raises:
        BrokenLawError: With the number, the name and the key of each law that is broken. If the
            transform cannot run on this env at all, its own error is raised instead.

    >>> from pipeline.envs import GymEnv
    >>> from pipeline.transforms import TensorTransform
    >>> class Centre(TensorTransform):
    ...     def transform_tensor(self, x):
    ...         return x - x.mean()  # Should be x.mean(-1, keepdim=True).
    >>> try:
    ...     check_transform(Centre(), GymEnv("CartPole-v1"))
    ... except BrokenLawError as error:
    ...     print(error.broken)
    {2: 'observation', 3: 'observation'}
    """
    as_count("steps", steps)
    subject, base = as_transform(transform), as_env(env)
    with torch.random.fork_rng(devices=[]):
        found = dict(sorted(_breaches(subject, *record(base, steps, seed), steps, seed)))
    if found:
        lines = [f"The {type(subject).__name__} breaks {len(found)} of the ten laws."]
        broken = {}
        for law, error in found.items():
            expected = isinstance(error, (HookError, Mismatch))
            key = broken[law] = getattr(error, "key", None)
            where = "" if key is None else f", at key {key!r}"
            what = error if expected else f"It raised {error!r}."
            lines.append(f"Law {law} ({_LAWS[law][0]}){where}: {what}")
        raise BrokenLawError("\n".join(lines), broken) from next(iter(found.values()))


def _breaches(
    transform: Transform, specs: FrameSpecs, episodes: list[Recording], steps: int, seed: int
) -> Iterator[tuple[int, Exception]]:
    try:
        transform = transform.clone()
    except Exception as error:
        yield 7, error
        return
    try:
        trial = _Trial(transform, specs, episodes, steps, seed)
    except HookError as error:
        yield 1, error
        return
    others_hold = True
    for law in sorted(_LAWS, key=lambda law: law in (8, 9)):  # Those two need tensors.
        check = _LAWS[law][1]
        try:
            if law != 9 or others_hold:
                check(trial)
        except NumpyOnlyError as error:  # It can run only on the host, and breaks no law there.
            warnings.warn(f"Laws 8 and 9 are left out. {error}", stacklevel=3)
            return
        except Exception as error:
            others_hold = False
            yield law, error
            if law == 1 and isinstance(error, HookError):
                return  # Every other check would stop at the same place.


class _Trial:
    """Runs copies of one transform on the same episodes and the same actions."""

    def __init__(
        self,
        transform: Transform,
        specs: FrameSpecs,
        episodes: list[Recording],
        steps: int,
        seed: int,
    ) -> None:
        self.specs, self.steps, self.episodes, self._seed = specs, steps, episodes, seed
        self.untouched = transform
        self.generator = torch.Generator().manual_seed(seed)
        plan = resolve(transform, specs)
        self.outer, self.is_random = plan.after, any(step.draws for step in plan.steps)
        windowed = [s.transform for s in plan.steps if hasattr(s.transform, "state_after")]
        has_own = not all(is_trusted(each, ["state_after"]) for each in windowed)
        self.takes_windows = has_own and all(step.history is not None for step in plan.steps)
        self._actions = {key: self._draw(key) for key in self.outer.action_keys}
        self.learned = self.after_learning()

    def _draw(self, key: Key) -> torch.Tensor:
        spec = self.outer[key]
        # State that the policy carries comes back as an observation, whose bounds it has to keep.
        observed = self.outer.get(without_next(key)) if is_under(key, NEXT) else None
        if observed is not None and (observed.shape, observed.dtype) == (spec.shape, spec.dtype):
            spec = observed
        return spec.rand((len(_ROWS), self.steps), generator=self.generator)

    def after_learning(self) -> Transform:
        """Return a copy that has learned from one run, and is in no chain."""
        env = self.env(self.untouched.clone().unfreeze(), 0)
        self.play(env, 0)
        return env.transform.pop()

    def env(self, transform: Transform, rows: int | list[int] = _ROWS) -> TransformedEnv:
        base = Playback(self.specs, self.episodes, rows)
        return TransformedEnv(EnvBase(Core(base)), Compose(transform), keep_raw=True)

    def act(self, data: TensorDictBase, rows: int | list[int], t: int) -> TensorDictBase:
        for key, actions in self._actions.items():
            data.set(key, actions[rows, t].clone())
        return data

    def play(self, env: TransformedEnv, rows: int | list[int] = _ROWS) -> TensorDict:
        torch.default_generator.manual_seed(self._seed)
        env.set_seed(self._seed)
        times = iter(range(self.steps))
        return env.rollout(
            self.steps, lambda data: self.act(data, rows, next(times)), break_when_any_done=False
        )

    def run(self, transform: Transform, rows: int | list[int] = _ROWS) -> TensorDict:
        return self.play(self.env(transform, rows), rows)


def _specs_are_true(trial: _Trial) -> None:
    # A running chain holds keys, shapes and dtypes to the specs itself, which leaves the values.
    for rows in 0, _ROWS:
        env = trial.env(trial.untouched.clone(), rows)
        specs = {
            k: s for k, s in core_of(env).layout.transition_specs.items() if not is_under(k, RAW)
        }
        expect_specs(trial.play(env, rows), specs)


def _offline_equals_online(trial: _Trial) -> None:
    if trial.is_random:
        return
    for rows in 0, _ROWS:
        live = trial.run(trial.learned.frozen_copy(), rows)
        recorded = trial.learned.frozen_copy()(live[RAW], specs=trial.specs)
        carried = [k for k in trial.outer.action_keys if k not in flatten(live)]
        expect_equal(live.exclude(RAW), recorded.exclude(*carried), "live and on recorded data")
    if trial.takes_windows:
        env = trial.env(trial.learned.frozen_copy(), 0)
        live, buffer = trial.play(env, 0), ReplayBuffer(trial.steps, env.transform)
        buffer.extend(live[RAW])
        expect_equal(live[NEXT], buffer[:][NEXT], "live and through state_after in a buffer")


def _a_batch_equals_its_rows(trial: _Trial) -> None:
    together = trial.run(trial.learned.frozen_copy())
    if trial.is_random:  # It has to run in a batch, but each row draws other numbers there.
        return
    for row in _ROWS:
        alone = trial.run(trial.learned.frozen_copy(), row)
        expect_equal(together[row], alone, f"in row {row} of a batch and alone")


def _edited_equals_fresh(trial: _Trial) -> None:
    fresh = trial.run(trial.untouched.frozen_copy(), 0)
    floats = [k for k in trial.specs.observation_keys if trial.specs[k].dtype.is_floating_point]
    vectors = [key for key in floats if trial.specs[key].ndim]
    for upstream in Compose(), CatFrames(2, -1, vectors), ObservationNorm(1, 2, floats):
        transform = trial.untouched.frozen_copy()
        env = trial.env(transform, 0).insert_transform(0, upstream)
        try:
            env.rand_step(env.reset())
        except Exception:
            continue  # A transform need not accept other inputs than those of its env.
        del env.transform[0]
        expect_equal(env.observe(), env.observe(), "between two calls of observe()")
        env.transform.pop()
        expect_equal(trial.run(transform, 0), fresh, "after an edit and in a new chain")


class _Sending(NamedTuple):
    executor: Executor
    states: Sequence[State]
    chosen: Frame
    received: Received
    sent: Frame


def _sendings(trial: _Trial) -> Iterator[_Sending]:
    """Send actions from all over the policy's spec. A chain with memory gets them many times."""
    plan = resolve(trial.learned.frozen_copy(), trial.specs).bind()
    executor = Executor(plan)
    actions = {key: _far_and_wide(trial.outer[key], trial) for key in trial.outer.action_keys}
    first = stack_frames([trial.episodes[0][0]] * _TRIED_ACTIONS)
    first |= {k: host_zeros(trial.specs[k], (_TRIED_ACTIONS,)) for k in trial.specs.action_keys}
    states = executor.forward(first, executor.no_states, ALL, {})[1]
    later = first | {FIRST: ~first[FIRST]}
    for _ in range(trial.steps):
        sent, received = executor.inverse({k: as_array(x) for k, x in actions.items()}, states)
        yield _Sending(executor, states, actions, received, sent)
        if not any(step.remembered_actions for step in plan.steps):
            return
        states = executor.forward(later | sent, states, None, received)[1]


def _actions_arrive_valid(trial: _Trial) -> None:
    for sending in _sendings(trial):
        _check_arrived(trial, sending.chosen, sending.sent)


def _actions_come_back(trial: _Trial) -> None:
    for executor, states, _, received, _ in _sendings(trial):
        for stage in executor.stages:
            if stage.inward and has_encode(stage.step.transform):
                state = states[stage.index]
                sent = stage.sent(received[stage.index], state)
                _check_same_actions(stage, sent, stage.sent(encoded(stage, sent, state), state))


def _check_same_actions(stage: Stage, sent: Frame, again: Frame) -> None:
    for key, value in sent.items():
        one, other = value.cpu().double(), again[key].cpu().double()
        rounding = 100 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        differs = (one - other).abs() > rounding * (one.abs() + one.abs().median())
        if (differs := differs | (other.isnan() & ~one.isnan())).any():
            row = differs.nonzero()[0, 0]
            raise Mismatch(
                f"Through encode and inverse of the {stage.step.name}, {value[row].tolist()} "
                f"comes back as {again[key][row].tolist()}.",
                key,
            )


def _check_arrived(trial: _Trial, actions: Frame, sent: Frame) -> None:
    arrived: Frame = {key: as_tensor(value) for key, value in sent.items()}
    for key in trial.specs.action_keys:
        for index, action in enumerate(arrived[key]):
            if not trial.specs[key].is_in(action):
                chosen = {name: value[index].tolist() for name, value in actions.items()}
                raise Mismatch(
                    f"The policy's {chosen} arrives as {action.tolist()}, outside of "
                    f"{trial.specs[key]}.",
                    key,
                )


def _far_and_wide(spec: TensorSpec, trial: _Trial) -> torch.Tensor:
    """Return members of ``spec``: random ones, large ones, and those at its finite bounds."""
    draws = spec.rand(_TRIED_ACTIONS, generator=trial.generator)
    far = (-1000, 1000) if draws.is_floating_point() else ()
    extremes = [torch.full_like(draws[0], value) for value in far]
    extremes += [side.to(spec.device) for side in bounds_of(spec) or ()]
    for index, extreme in enumerate(extremes):
        if spec.is_in(extreme) and extreme.isfinite().all():
            draws[index] = extreme
    return draws


def _no_aliasing(trial: _Trial) -> None:
    # An env copies whatever it takes and returns, so only the hooks can break this law.
    trial.run(watched(trial.learned.clone()))


def _state_round_trips(trial: _Trial) -> None:
    original = trial.after_learning()
    loaded = trial.untouched.clone().unfreeze()
    loaded.load_state_dict(original.state_dict())
    copies = {
        "load_state_dict": loaded,
        "pickling": cloudpickle.loads(cloudpickle.dumps(original)),
        "deepcopy": copy.deepcopy(original),
    }
    expected = trial.run(original, 1)
    for how, copied in copies.items():
        expect_equal(expected, trial.run(copied, 1), f"before and after {how}")


def _fast_equals_reference(trial: _Trial) -> None:
    fast, plain = (trial.env(trial.learned.clone()) for _ in range(2))
    chain_core_of(plain).adapt = with_tensors
    expect_equal(trial.play(fast), trial.play(plain), "between NumPy arrays and tensors")


def _tensor_equals_host(trial: _Trial) -> None:
    host, tensor = (trial.env(trial.learned.clone().unfreeze()) for _ in range(2))
    tensor.compile(backend="eager")  # It traces the hooks, and needs no C++ compiler.
    for env in host, tensor:
        draw_alike(env)
    expect_equal(trial.play(host), trial.play(tensor), "between the host and a compiled env")
    ours, theirs = (TensorDict(dict(env.state_dict())) for env in (host, tensor))
    expect_equal(ours, theirs, "between what the host and a compiled env have learned")


_LAWS: dict[int, tuple[str, Callable[[_Trial], None]]] = {
    1: ("specs are true", _specs_are_true),
    2: ("offline equals online", _offline_equals_online),
    3: ("a batch equals its rows", _a_batch_equals_its_rows),
    4: ("edited equals fresh", _edited_equals_fresh),
    5: ("actions arrive valid", _actions_arrive_valid),
    6: ("no aliasing", _no_aliasing),
    7: ("state round-trips", _state_round_trips),
    8: ("fast equals reference", _fast_equals_reference),
    9: ("tensor equals host", _tensor_equals_host),
    10: ("actions come back", _actions_come_back),
}
