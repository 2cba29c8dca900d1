"""Driving single Gymnasium envs, alone or several in a loop, in terms of frames."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays import Rows, stack_frames
from pipeline.envs.backends.extras import Extras, InfoKeys
from pipeline.envs.backends.mask_method import MaskMethod, method_of
from pipeline.envs.backends.old_api import checked_reset, refuse_step
from pipeline.envs.backends.spaces import (
    check_not_observed,
    checked_array,
    chosen_entries,
    codec_for,
    observation_key,
)
from pipeline.keys import (
    ACTION,
    DONE,
    FIRST,
    FLAGS,
    REWARD,
    REWARD_VECTOR,
    TERMINATED,
    TRUNCATED,
    Frame,
    Key,
)
from pipeline.specs import FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.spec import host_zeros

_NO, _YES = np.array([False]), np.array([True])
_GOING_ON: Frame = dict.fromkeys((*FLAGS, FIRST), _NO)


class Reading(NamedTuple):
    """The options of ``GymWrapper`` that decide what is read from an env."""

    one_hot: bool
    info_keys: InfoKeys
    pixels: bool
    observation_keys: Key | Iterable[Key] | None
    reward_vector_size: int | None


class Backend:
    """What a single env and a vector env have in common: spaces, extras and first frames."""

    can_reset_rows = True
    fillers = False
    mask_method: MaskMethod | None = None

    def __init__(
        self,
        env: Any,
        batch: tuple[int, ...],
        spaces: tuple[gym.Space[Any], gym.Space[Any]],
        reading: Reading,
    ) -> None:
        one_hot, info_keys, pixels, observation_keys, self.reward_vector_size = reading
        spaces = self.spaces = chosen_entries(spaces[0], observation_keys), spaces[1]
        self.env, self.batch = env, batch
        self.info: Any = {}  # Of the last step or reset.
        self._first_entries: dict[tuple[int, ...], Frame] = {}
        self.observations = codec_for(spaces[0], observation_key(spaces[0]), one_hot)
        self.actions = codec_for(spaces[1], ACTION, one_hot)
        self.extras = Extras(env, batch, info_keys, pixels) if info_keys or pixels else None
        added = (self.extras.specs if self.extras else {}) | reward_vector(self.reward_vector_size)
        check_not_observed(added, self.observations.specs)
        self.specs = FrameSpecs({**self.observations.specs, **added}, self.actions.specs)

    def follow_mask_method(self) -> None:
        method = MaskMethod(self.spaces[1], self.specs.observation_keys)
        for key, spec in method.specs.items():
            self.specs, self.mask_method = self.specs.with_entry(key, spec), method

    def observed(self, observation: Any, info: dict[str, Any]) -> Frame:
        self.info = info
        frame = self.observations.read(observation, self.batch)
        if self.extras is not None:
            frame.update(self.extras.read(info))
        return frame

    def as_first(self, frame: Frame, batch: tuple[int, ...]) -> Frame:
        """Complete observations to a first frame."""
        if batch not in self._first_entries:
            unset = np.zeros((*batch, 1), bool)
            entries: Frame = {
                key: host_zeros(spec, batch) for key, spec in self.actions.specs.items()
            }
            rewards = (REWARD, *reward_vector(self.reward_vector_size))
            entries |= {FIRST: ~unset} | {k: host_zeros(self.specs[k], batch) for k in rewards}
            self._first_entries[batch] = entries | dict.fromkeys(FLAGS, unset)
        return frame | self._first_entries[batch]

    def step(self, actions: Frame) -> Frame:
        raise NotImplementedError

    def reset(self, rows: Rows | None, options: dict[str, Any] | None) -> Frame:
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def reach(self, verb: str, name: str, argument: Any) -> Any:
        raise NotImplementedError

    def holds_first_frames(self, rows: Rows) -> bool:
        """Whether the env has reset these rows by itself, so that nothing is left to do."""
        return False


class Simulator(Backend):
    def __init__(self, env: gym.Env[Any, Any], reading: Reading) -> None:
        super().__init__(env, (), (env.observation_space, env.action_space), reading)
        self._next_seed: int | None = None
        if method_of(env):
            self.follow_mask_method()

    def step(self, actions: Frame) -> Frame:
        results = self.env.step(self.actions.write(actions))
        if len(results) != 5:
            refuse_step(results)
        observation, reward, terminated, truncated, info = results
        frame = {**self.observed(observation, info), **actions, **_GOING_ON}
        if isinstance(reward, float) and not self.reward_vector_size:
            rewards = frame[REWARD] = np.empty(1, np.float32)
            rewards[0] = reward
        else:
            frame |= rewards_of(reward, (), self.reward_vector_size)
        if terminated or truncated:
            frame[TERMINATED] = _YES if terminated else _NO
            frame[TRUNCATED] = _YES if truncated else _NO
            frame[DONE] = _YES
        if self.mask_method is not None:  # A game that is over may have no mask to give.
            frame |= self.mask_method.read(None if terminated else method_of(self.env)())
        return frame

    def start(self, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        result = checked_reset(self.env, self._next_seed, options)
        self._next_seed = None
        return result

    def reset(self, rows: Rows | None, options: dict[str, Any] | None) -> Frame:
        frame = self.observed(*self.start(options))
        if self.mask_method is not None:
            frame |= self.mask_method.read(method_of(self.env)())
        return self.as_first(frame, ())

    def seed(self, seed: int) -> None:
        self._next_seed = seed

    def reach(self, verb: str, name: str, argument: Any) -> Any:
        return reach(self.env, verb, name, argument)


def step_each(simulators: Sequence[Simulator], actions: Frame, results: list[Any]) -> Frame:
    """Step simulators that have equal spaces, and convert all of their results at once.

    ``results`` is filled on the way, so that after an error its length names the simulator.
    """
    for simulator, action in zip(simulators, simulators[0].actions.write_each(actions)):
        result = simulator.env.step(action)
        if len(result) != 5:
            refuse_step(result)
        simulator.info = result[4]
        results.append(result)
    observations, rewards, terminated, truncated, infos = zip(*results)
    frame = _observed_each(simulators, observations, infos) | actions
    frame |= rewards_of(rewards, (len(simulators),), simulators[0].reward_vector_size)
    return with_flags(frame, terminated, truncated, (len(simulators),))


def reset_each(
    simulators: Sequence[Simulator], options: dict[str, Any] | None, results: list[Any]
) -> Frame:
    for simulator in simulators:
        results.append(simulator.start(options))
        simulator.info = results[-1][1]
    observations, infos = zip(*results)
    frame = _observed_each(simulators, observations, infos)
    return simulators[0].as_first(frame, (len(simulators),))


def _observed_each(
    simulators: Sequence[Simulator], observations: Sequence[Any], infos: Sequence[Any]
) -> Frame:
    frame = simulators[0].observations.read_each(observations)
    if simulators[0].extras is not None:
        frame |= stack_frames(
            [s.extras.read(info) for s, info in zip(simulators, infos) if s.extras]
        )
    return frame


def reward_vector(size: int | None) -> dict[Key, TensorSpec]:
    """Return the spec of the entry for several rewards, if the simulator gives several."""
    if size is None:
        return {}
    return {REWARD_VECTOR: Unbounded(as_count("reward_vector_size", size, limit=limits.ELEMENTS))}


def rewards_of(reward: Any, batch: tuple[int, ...], vector_size: int | None) -> Frame:
    if vector_size is None:
        return {REWARD: column(REWARD, reward, np.float32, batch)}
    vector = checked_array(REWARD_VECTOR, reward, (*batch, vector_size), np.dtype(np.float32))
    return {REWARD_VECTOR: vector, REWARD: vector.sum(-1, keepdims=True)}


def with_flags(frame: Frame, terminated: Any, truncated: Any, batch: tuple[int, ...]) -> Frame:
    frame[TERMINATED] = column(TERMINATED, terminated, bool, batch)
    frame[TRUNCATED] = column(TRUNCATED, truncated, bool, batch)
    frame[DONE] = frame[TERMINATED] | frame[TRUNCATED]
    frame[FIRST] = np.zeros((*batch, 1), bool)
    return frame


def column(key: str, values: Any, dtype: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return one number for each env, each of which may have come in an array of its own."""
    try:
        try:
            array = np.array(values, dtype)
        except ValueError:
            array = np.concatenate([np.ravel(np.asarray(value, dtype)) for value in values])
        return array.reshape((*batch, 1))
    except ValueError:
        advice = " For several, pass reward_vector_size." * (key == REWARD)
        raise ValueError(
            f"The simulator must give one {key} for each env, but gave {values!r:.200}.{advice}"
        ) from None


def reach(env: Any, verb: str, name: str, argument: Any) -> Any:
    """Look for ("has"), call, get or set an attribute, on the outermost wrapper that has it."""
    holder = env
    while not hasattr(holder, name):
        if not isinstance(holder, (gym.Wrapper, gym.vector.VectorWrapper)):
            raise AttributeError(f"The simulator {env} has no attribute {name!r}.")
        holder = holder.env
    if verb == "has":
        return True
    if verb == "set":
        # A wrapper shows some attributes of its env as properties that cannot be set.
        while isinstance(holder, gym.Wrapper) and _is_read_only(holder, name):
            holder = holder.env
        return setattr(holder, name, argument)
    value = getattr(holder, name)
    if verb == "get":
        return value
    if not callable(value):
        raise TypeError(f"The simulator's {name!r} is {value!r}, not a method. Use get_attr.")
    args, kwargs = argument
    return value(*args, **kwargs)


def _is_read_only(holder: object, name: str) -> bool:
    attribute = getattr(type(holder), name, None)
    return isinstance(attribute, property) and attribute.fset is None


def one_each(verb: str, argument: Any, count: int) -> Sequence[Any]:
    """Return the argument of ``reach`` for each simulator of a batch."""
    if verb != "set" or not isinstance(argument, (list, tuple)):
        return [argument] * count
    if len(argument) != count:
        raise ValueError(
            f"A list or tuple gives one value for each of the {count} envs, but has "
            f"{len(argument)}. To give all of them the same list, repeat it."
        )
    return argument


def is_from(package: str, simulator: object) -> bool:
    """Whether its class, or a base of that, is from this package, which need not be installed."""
    return any(base.__module__.partition(".")[0] == package for base in type(simulator).__mro__)
