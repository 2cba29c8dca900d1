"""Transforms that end episodes: on a condition, at random, or when a simulator explodes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from pipeline.arguments import as_count, as_number
from pipeline.arrays import Constant, library_of, where, zeros_like
from pipeline.arrays.values import Array, any_true
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import DONE, FIRST, FLAGS, REWARD, TERMINATED, TRUNCATED, Frame, Key, Keys, nest
from pipeline.specs import FrameSpecs
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.entries import by_row, nearest_to_zero
from pipeline.transforms.probe import probe

_LONGEST_HORIZON = 2**24  # Float32 counts exactly up to here.


def _ended(frame: Frame, flag: str, rows: Array) -> Frame:
    return frame | {flag: frame[flag] | rows, DONE: frame[DONE] | rows}


class TerminateTransform(Transform):
    """Terminates an episode at the first step after which ``stop`` is true.

    Its ``history`` is 0.

    Args:
        stop: Gets the observations, the reward and the flags as a TensorDict, and returns one bool
            for each row. It is not asked on an episode's first frame.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> off_centre = TerminateTransform(lambda data: data["observation"][..., 0].abs() > 0)
    >>> TransformedEnv(GymEnv("CartPole-v1"), off_centre).rollout(10).shape
    torch.Size([1])
    """

    history = 0
    settings_that_keep_state = ("stop",)

    def __init__(self, stop: Callable[[TensorDictBase], torch.Tensor | bool]) -> None:
        # It declares no inputs, so that no edit before it can take back an end that it has made.
        super().__init__((), (TERMINATED, DONE))
        self.stop = stop
        self.check_settings()

    def check_settings(self) -> None:
        if not callable(self.stop):
            raise TypeError(f"stop must be a function on a TensorDict, but got {self.stop!r}.")

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        def trial(batch: tuple[int, ...], generator: torch.Generator) -> None:
            self._stops(
                {k: spec.rand(batch, generator=generator) for k, spec in specs.items()}, specs
            )

        probe(trial)
        return specs

    def _stops(self, frame: Frame, specs: FrameSpecs) -> torch.Tensor:
        done, shown = frame[DONE], (*specs.observation_keys, REWARD, *FLAGS)
        result = self.stop(nest({key: frame[key] for key in shown}, done.shape[:-1]))
        if isinstance(result, bool):
            return torch.full_like(done, result)
        if not torch.is_tensor(result) or result.shape not in (done.shape, done.shape[:-1]):
            found = f"shape {tuple(result.shape)}" if torch.is_tensor(result) else repr(result)
            raise ValueError(
                f"stop must return one bool for each row, as {tuple(done.shape)}, but gave "
                f"{found}. Index with [..., i], and reduce with any(-1) or all(-1)."
            )
        return result.reshape(done.shape).bool()

    def update(self, frame: Frame, state: State) -> State:
        assert self.input_specs is not None
        if state is None:
            return {"stops": torch.zeros_like(frame[DONE])}
        return {"stops": self._stops(frame, self.input_specs)}

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        return _ended(frame, TERMINATED, state["stops"])


class RandomTruncationTransform(Transform):
    """Truncates episodes at ``max_horizon``, and spreads out their ends among the rows of a batch.

    The first episodes last from 1 to ``max_horizon`` steps at random. They are those after the env
    is seeded, after a whole batch is reset, or after this transform is added. In evaluation, every
    episode may last ``max_horizon`` steps. Its history is the whole episode.

    Args:
        max_horizon: A new value holds from the next step, also for the episodes that are running.
        prob: The chance that a later episode lasts from ``min_horizon`` to ``max_horizon`` steps.
    """

    arrays = draws_mark_start = True
    settings_that_keep_state = ("min_horizon", "max_horizon", "prob")

    def __init__(self, min_horizon: int, max_horizon: int, prob: float = 0.0) -> None:
        super().__init__((), (TRUNCATED, DONE))
        self.min_horizon, self.max_horizon, self.prob = min_horizon, max_horizon, prob
        self.check_settings()

    def check_settings(self) -> None:
        least = as_count("min_horizon", self.min_horizon)
        as_count("max_horizon", self.max_horizon, least, limit=_LONGEST_HORIZON)
        as_number("prob", self.prob, high=1)

    def count_draws(self, specs: FrameSpecs) -> int:
        return 3

    def update(self, frame: Frame, state: State, draws: Array = None) -> State:
        """``horizon`` is infinite unless the episode has been shortened."""
        if state is not None:
            count, horizon = state["count"] + 1, state["horizon"]
            ends = (count >= self.max_horizon) | ((count >= horizon) & self.training)
            return {"count": count, "horizon": horizon, "ends": ends}
        zero = zeros_like(frame[FIRST], torch.float32)
        horizon, longest = zero + math.inf, zero + self.max_horizon
        if self.training:
            is_start, chance, share = draws[..., :1] > 0, draws[..., 1:2], draws[..., 2:]
            choices = where(is_start, longest, longest - (self.min_horizon - 1))
            shortened = longest - library_of(zero).floor(share * choices)
            horizon = where(is_start | (chance < self.prob), shortened, horizon)
        return {"count": zero, "horizon": horizon, "ends": zero > 0}

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        return _ended(frame, TRUNCATED, state["ends"])


class ReplaceNonFinite(Transform):
    """Keeps a row whose simulator gives NaN or infinity from ending the run. Put it first.

    That row repeats its last finite observations and gets no reward. Its episode is truncated, if
    the env can reset single rows. On a first frame, the observations become the valid ones nearest
    to zero.

    Args:
        in_keys: By default, all float observations. The reward is always checked.

    Attributes:
        replaced: How many frames of rows it has replaced while it was not frozen.
    """

    arrays = is_pairwise = True
    replaced: torch.Tensor
    bound_constants: dict[Key, Constant]

    def __init__(self, in_keys: KeyList = None) -> None:
        super().__init__(in_keys)
        self.register_buffer("replaced", torch.zeros((), dtype=torch.int64))

    @property
    def history(self) -> int | None:  # type: ignore[override]
        return 0 if self._ends_episodes() else None

    def _ends_episodes(self) -> bool:
        return DONE in self.out_keys

    def check_settings(self) -> None:
        """It writes the flags too, which are no pair with any input."""

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        declared = self.declared_keys.in_keys
        keys = specs.observation_keys if declared is None else declared
        floats = [key for key in keys if specs[key].dtype.is_floating_point and key != REWARD]
        flags = (TRUNCATED, DONE) if specs.can_end_episodes else ()
        return Keys((*floats, REWARD), (*floats, REWARD, *flags))

    def _observations(self) -> list[Key]:
        return self.in_keys[:-1]

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        for key in self._observations():
            specs.with_entry(key, specs[key])  # Refuses an action.
        return specs

    def make_constants(self, specs: FrameSpecs) -> dict[Key, Constant]:
        device = specs[DONE].device
        if device.type != "meta":  # There the count would be lost.
            self.replaced = self.replaced.to(device)
        return {key: nearest_to_zero(specs[key]) for key in self.in_keys}

    def update(self, frame: Frame, state: State) -> State:
        """The state has the last finite observations, and under the reward the rows to replace."""
        library, broken = library_of(frame[FIRST]), zeros_like(frame[FIRST])
        for key in self.bound_constants:
            broken = broken | ~library.isfinite(by_row(frame[key], frame)).all(-1)[..., None]
        new: Frame = {REWARD: broken}
        for key in self._observations():
            last = self.bound_constants[key].like(broken) if state is None else state[key]
            new[key] = where(broken, last, frame[key])
        return new

    def learn(self, frame: Frame, state: EpisodeState, mask: Array = None) -> None:
        broken = state[REWARD] if mask is None else state[REWARD] & mask
        if not isinstance(broken, torch.Tensor):
            if any_true(broken):
                self.replaced.add_(int(broken.sum()))
        elif not broken.is_meta:
            self.replaced.add_(broken.sum())

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        broken = state[REWARD]
        frame = frame | {key: state[key] for key in self._observations()}
        frame[REWARD] = where(broken, self.bound_constants[REWARD].like(broken), frame[REWARD])
        return _ended(frame, TRUNCATED, broken & ~frame[FIRST]) if self._ends_episodes() else frame
