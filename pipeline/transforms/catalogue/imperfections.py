"""Transforms that make sensors and actuators as imperfect as real ones: noise, lag and inertia."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from pipeline import limits
from pipeline.arguments import as_count, as_number
from pipeline.arrays import Constant, between, cast, library_of, where
from pipeline.arrays.values import Array, in_torch
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import AGENT_ID, DEFAULT_MASK, FIRST, REWARD_VECTOR, Frame, Key, Keys, path
from pipeline.specs import Bounded, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.frame import action_spec, chosen_actions
from pipeline.specs.spec import bounds_of
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.entries import by_row, nearest_to_zero
from pipeline.transforms.catalogue.values import Numbers, check_broadcast
from pipeline.transforms.default_keys import ChoosesMeasurements
from pipeline.transforms.settings import check_names_actions

_NOT_SENSED = (DEFAULT_MASK, "episode_reward", AGENT_ID, REWARD_VECTOR)


class _Imperfection(Transform):
    """Changes the values of observations and of actions, and never their specs."""

    is_pairwise = True
    _takes_only_floats = False
    _defaults_to_actions = False

    def _fits(self, spec: TensorSpec) -> bool:
        is_float = isinstance(spec, (Bounded, Unbounded)) and spec.dtype.is_floating_point
        return is_float or not self._takes_only_floats

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys
        if keys.in_keys is not None or keys.in_keys_inv is not None:
            return keys._replace(in_keys=keys.in_keys or ())
        if self._defaults_to_actions:
            return Keys((), (), self._fitting(specs, chosen_actions(specs), "action"))
        assert isinstance(self, ChoosesMeasurements)
        sensed = [k for k in self._candidates(specs) if path(k)[0] not in _NOT_SENSED]
        return keys._replace(in_keys=self._fitting(specs, sensed, "observation"))

    def _fitting(self, specs: FrameSpecs, keys: list[Key], kind: str) -> tuple[Key, ...]:
        fitting = tuple(key for key in keys if self._fits(specs[key]))
        if not fitting and not (specs.recorded and self._defaults_to_actions):
            wanted = f"float {kind}" if self._takes_only_floats else kind
            raise ValueError(f"There is no {wanted} for it.")
        return fitting

    def _actions(self, specs: FrameSpecs) -> list[Key]:
        """Return the actions to map. Without the env's action spec, there are none."""
        return [] if specs.recorded else self.in_keys_inv

    def _check_entry(self, key: Key, spec: TensorSpec) -> None:
        if not self._fits(spec):
            raise ValueError(f"It takes continuous float entries, but {key!r} is {spec}.")

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs
        for key in self._actions(specs):
            self._check_entry(key, action_spec(specs, key))
        for key, out in self.key_pairs:
            if key in specs.action_keys:
                raise ValueError(f"{key!r} is an action, so it belongs in in_keys_inv.")
            self._check_entry(key, specs[key])
            after = after.with_entry(out, specs[key])
        return after

    def guess_env_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        if self._defaults_to_actions:
            check_names_actions(self)
        return super().guess_env_actions(given)

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        return [] if self._actions(specs) else ["inverse"]

    def _within_bounds(self, key: Key, action: Array) -> Array:
        assert self.input_specs is not None
        return in_torch(self.input_specs[key].project, action)


class _Inert(_Imperfection):
    """Remembers actions. Its constants are those at rest, by which an episode starts."""

    bound_constants: dict[Key, Constant]

    def make_constants(self, specs: FrameSpecs) -> dict[Key, Constant]:
        return {key: nearest_to_zero(specs[key]) for key in self._actions(specs)}

    def _starting_action(self, frame: Frame, key: Key) -> Array:
        """Return the last action if an edit starts this in mid-episode, and else one at rest."""
        last = frame[key]
        is_none = (by_row(last, frame) == 0).all(-1)[..., None]
        return where(is_none, self.bound_constants[key].like(last), last)


class _Noise(NamedTuple):
    """What ``AddNoise`` adds to one entry. ``deviations`` are of the noise and of any bias."""

    deviations: dict[str, Constant]
    bounds: list[Constant]
    size: int


class AddNoise(_Imperfection, ChoosesMeasurements):
    """Adds noise to observations, or to the actions in ``in_keys_inv``.

    Noise never takes a value beyond the bounds of its spec, as a sensor or a motor saturates. A
    deployed policy adds none.

    Args:
        std: The noise's standard deviation: one number, or one for each element.
        in_keys: By default all float measurements but ``"agent_id"``, unless ``in_keys_inv`` is
            given.
        distribution: Of the noise and the bias. ``"uniform"`` reaches ``std * sqrt(3)``.
        bias_std: The standard deviation of an offset that is drawn for each episode.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), AddNoise(0.01, bias_std=0.005))
    >>> env.reset(seed=0)["observation"].equal(env.reset(seed=0)["observation"])
    True
    """

    history = 0
    arrays = _takes_only_floats = True
    bound_constants: dict[Key, _Noise]
    settings_that_keep_state = settings_that_keep_meaning = ("std", "bias_std")

    def __init__(
        self,
        std: Numbers,
        in_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        *,
        out_keys: KeyList = None,
        distribution: Literal["gaussian", "uniform"] = "gaussian",
        bias_std: Numbers = 0.0,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv)
        self.std, self.distribution, self.bias_std = std, distribution, bias_std
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if self.distribution not in ("gaussian", "uniform"):
            raise ValueError(
                f'distribution must be "gaussian" or "uniform", but got {self.distribution!r}.'
            )
        self._deviations()

    def _deviations(self) -> dict[str, torch.Tensor]:
        """Return that of the noise, and that of the bias if there is one."""
        std, bias_std = (_as_deviation(name, getattr(self, name)) for name in ("std", "bias_std"))
        return {"std": std, "bias_std": bias_std} if bias_std.any() else {"std": std}

    def _check_entry(self, key: Key, spec: TensorSpec) -> None:
        super()._check_entry(key, spec)
        for name, deviation in self._deviations().items():
            check_broadcast(name, deviation, spec)

    def count_draws(self, specs: FrameSpecs) -> int:
        elements = sum(specs[key].shape.numel() for key in (*self.in_keys, *self._actions(specs)))
        return elements * len(self._deviations()) * (2 if self.distribution == "gaussian" else 1)

    @property
    def deployed_draw(self) -> float:
        """The draw that gives no noise."""
        return 0.0 if self.distribution == "gaussian" else 0.5

    def make_constants(self, specs: FrameSpecs) -> dict[Key, _Noise]:
        def noise_of(spec: TensorSpec) -> _Noise:
            deviations = {name: Constant(x, spec.device) for name, x in self._deviations().items()}
            bounds = [Constant(side, spec.device) for side in bounds_of(spec) or ()]
            return _Noise(deviations, bounds, spec.shape.numel())

        return {key: noise_of(specs[key]) for key in (*self.in_keys, *self._actions(specs))}

    def update(self, frame: Frame, state: State, draws: Array = None) -> State:
        """The state has unit noise and bias: for this frame's observations, and the next action."""
        new: EpisodeState = {}
        used = 0
        unit = None if draws is None else self._unit_noise(draws)
        for key, noise in self.bound_constants.items():
            x = frame[key]
            for name in noise.deviations:
                drawn = x if unit is None else unit[..., used : used + noise.size].reshape(x.shape)
                new[key, name] = drawn if name == "std" or state is None else state[key, name]
                used += noise.size
        return new

    def _unit_noise(self, draws: Array) -> Array:
        if self.distribution == "uniform":
            return (draws - 0.5) * math.sqrt(12)
        library, half = library_of(draws), draws.shape[-1] // 2
        # Box and Muller's method, which NumPy and ONNX have all the functions for.
        radius = library.sqrt(-2 * library.log(1 - draws[..., :half]))
        return radius * library.cos(math.tau * draws[..., half:])

    def _added(self, key: Key, x: Array, state: EpisodeState) -> Array:
        deviations = self.bound_constants[key].deviations
        return sum(each.like(x) * state[key, name] for name, each in deviations.items())

    def _noisy(self, key: Key, x: Array, state: EpisodeState) -> Array:
        noise, library = self.bound_constants[key], library_of(x)
        noisy = cast(x + self._added(key, x, state), x.dtype)
        if not noise.bounds:
            return noisy
        low, high = (side.like(x) for side in noise.bounds)
        return between(noisy, library.minimum(low, x), library.maximum(high, x))

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        return frame | {out: self._noisy(key, frame[key], state) for key, out in self.key_pairs}

    def inverse(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        return frame | {
            k: self._noisy(k, x, state) for k, x in frame.items() if k in self.bound_constants
        }

    def encode(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        return frame | {
            key: self._within_bounds(key, cast(x - self._added(key, x, state), x.dtype))
            for key, x in frame.items()
            if key in self.bound_constants
        }


def _as_deviation(name: str, value: Numbers) -> torch.Tensor:
    try:
        deviation = torch.as_tensor(value, dtype=torch.float32).detach().to("cpu", copy=True)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or an array, but got {value!r}.") from None
    if not (deviation.isfinite() & (deviation >= 0)).all():
        raise ValueError(f"{name} must be finite and at least 0, but got {value!r}.")
    return deviation


class Delay(_Inert, ChoosesMeasurements):
    """Makes observations, or the actions in ``in_keys_inv``, arrive some steps late.

    Until then, observations are the episode's first, and actions are the valid one nearest to zero.

    Args:
        steps: The lag, or ``(low, high)`` to draw one for each episode, with both ends included.
            All entries of a row have the same lag. A deployed policy has the lag ``low``.
        in_keys: By default all measurements but ``"agent_id"``, unless ``in_keys_inv`` is given.

    >>> from tensordict import TensorDict
    >>> data = TensorDict(x=torch.tensor([1, 2, 3, 4]), batch_size=[4], names=["time"])
    >>> Delay(2)(data)["x"].tolist()
    [1, 1, 1, 2]
    """

    arrays = True
    deployed_draw = 0.0

    def __init__(
        self,
        steps: int | tuple[int, int],
        in_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        *,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv)
        self.steps = steps
        self.check_settings()

    @property
    def history(self) -> int:  # type: ignore[override]
        return self._lags()[-1]

    def _ends(self) -> Sequence[int]:
        return self.steps if isinstance(self.steps, Sequence) else (self.steps, self.steps)

    def _lags(self) -> range:
        low, high = self._ends()
        return range(low, high + 1)

    def check_settings(self) -> None:
        super().check_settings()
        ends = self._ends()
        for end in ends:
            as_count("steps", end, least=0, limit=limits.FRAMES)
        if len(ends) != 2 or ends[0] > ends[1]:
            raise ValueError(f"steps must be one lag or (low, high), but got {self.steps!r}.")

    def count_draws(self, specs: FrameSpecs) -> int:
        return int(len(self._lags()) > 1)

    # The state has earlier values by (key, age), and the draw that sets the episode's lag.

    def update(self, frame: Frame, state: State, draws: Array = None) -> State:
        new: EpisodeState = {}
        if draws is not None:
            new["draw"] = draws if state is None else state["draw"]
        longest = self._lags()[-1]
        for key in self.in_keys:
            for age in range(longest + 1):
                new[key, age] = frame[key] if state is None or age == 0 else state[key, age - 1]
        for key in self.bound_constants:  # The action of age 0 is the one still to come.
            newest = self._starting_action(frame, key) if state is None else frame[key]
            for age in range(1, longest + 1):
                new[key, age] = newest if state is None or age == 1 else state[key, age - 1]
        return new

    def state_after(self, state: EpisodeState, frames: Sequence[Frame]) -> State:
        """Return the state after a window of frames at once, given that after the first."""
        new, longest = dict(state), self._lags()[-1]
        for age, frame in enumerate(reversed(frames)):
            new.update({(key, age): frame[key] for key in self.in_keys})
            if age < longest:
                for key in self.bound_constants:
                    new[key, age + 1] = where(frame[FIRST], state[key, age + 1], frame[key])
        return new

    def _delayed(self, key: Key, state: EpisodeState) -> Array:
        lags = self._lags()
        value = state[key, lags[0]]
        for index in range(1, len(lags)):
            value = where(state["draw"] >= index / len(lags), state[key, lags[index]], value)
        return value

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        return frame | {out: self._delayed(key, state) for key, out in self.key_pairs}

    def inverse(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        with_new = state | {(key, 0): frame[key] for key in self.bound_constants}
        return frame | {key: self._delayed(key, with_new) for key in self.bound_constants}

    def encode(self, frame: Frame, state: State = None) -> Frame:
        return frame


class ActionSmoothing(_Inert):
    """A low-pass filter: the env gets ``alpha * action + (1 - alpha) * what it got last``.

    An episode starts from the valid action nearest to zero.

    Args:
        alpha: Above 0 and at most 1, which is no smoothing.
        in_keys_inv: By default, all continuous actions.
    """

    arrays = _takes_only_floats = _defaults_to_actions = True
    settings_that_keep_state = ("alpha",)

    def __init__(self, alpha: float, in_keys_inv: KeyList = None) -> None:
        super().__init__(in_keys_inv=in_keys_inv)
        self.alpha = alpha
        self.check_settings()

    def check_settings(self) -> None:
        if not as_number("alpha", self.alpha, high=1):
            raise ValueError("alpha must be above 0, or no action would ever reach the env.")

    def update(self, frame: Frame, state: State) -> State:
        if state is None:
            return {key: self._starting_action(frame, key) for key in self.bound_constants}
        return {key: self._smoothed(frame[key], state[key]) for key in self.bound_constants}

    def _smoothed(self, action: Array, last: Array) -> Array:
        mixed = cast(self.alpha * action + (1 - self.alpha) * last, last.dtype)
        library = library_of(last)
        # Rounding could take it beyond both, and so out of bounds.
        return between(mixed, library.minimum(action, last), library.maximum(action, last))

    def inverse(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        return frame | {key: self._smoothed(frame[key], state[key]) for key in self.bound_constants}

    def encode(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        def needed(key: Key, last: Array) -> Array:
            exact = (frame[key] - (1 - self.alpha) * last) / self.alpha
            return self._within_bounds(key, cast(exact, last.dtype))

        return frame | {key: needed(key, state[key]) for key in self.bound_constants}


class StickyAction(_Inert):
    """With this probability, the env gets its last action again, except in an episode's first step.

    The actions of a deployed policy never stick.

    Args:
        in_keys_inv: By default, all actions. Those of a row stick together.
    """

    arrays = _defaults_to_actions = True
    settings_that_keep_state = ("probability",)
    deployed_draw = 1.0

    def __init__(self, probability: float, in_keys_inv: KeyList = None) -> None:
        super().__init__(in_keys_inv=in_keys_inv)
        self.probability = probability
        self.check_settings()

    def check_settings(self) -> None:
        as_number("probability", self.probability, high=1)

    def count_draws(self, specs: FrameSpecs) -> int:
        return 1

    def update(self, frame: Frame, state: State, draws: Array = None) -> State:
        """The state has what the env got last, and under ``None`` whether it gets that again."""
        sticks = (draws < self.probability) & ~frame[FIRST]
        if state is None:
            last = {k: self._starting_action(frame, k) for k in self.bound_constants}
        else:
            last = {k: where(state[None], state[k], frame[k]) for k in self.bound_constants}
        return {None: sticks, **last}

    def inverse(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        return frame | {
            key: where(state[None], state[key], frame[key]) for key in self.bound_constants
        }

    def encode(self, frame: Frame, state: State = None) -> Frame:
        return frame
