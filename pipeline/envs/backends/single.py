"""A single Gymnasium env, alone or several in a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from pipeline.arrays.rows import Rows
from pipeline.arrays.values import stack_frames
from pipeline.envs.backends.array_reading import ArrayReader, Reading, flags_of, rewards_of
from pipeline.envs.backends.attributes import Simulator
from pipeline.envs.backends.mask_method import method_of
from pipeline.envs.backends.old_api import checked_reset, refuse_step
from pipeline.envs.backends.source import OneSimulator
from pipeline.envs.source import Options
from pipeline.keys import DONE, FIRST, FLAGS, REWARD, TERMINATED, TRUNCATED, Frame

_NO, _YES = np.array([False]), np.array([True])
_FLOAT32 = np.dtype(np.float32)
_GOING_ON: Frame = dict.fromkeys((*FLAGS, FIRST), _NO)


class SingleSource(OneSimulator):
    reader: ArrayReader

    def __init__(self, env: Simulator, reading: Reading, device: torch.device | None) -> None:
        spaces = env.observation_space, env.action_space
        super().__init__(
            env, ArrayReader(env, (), spaces, reading, bool(method_of(env))), (), device
        )
        self._reward = math.nan

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        reader = self.reader
        results = self.simulator.step(reader.write(actions))
        if len(results) != 5:
            refuse_step(results)
        observation, reward, terminated, truncated, self.info = results
        frame = {**_GOING_ON, **actions, **reader.observations.read(observation, ())}
        if not isinstance(reward, float) or reader.reward_vector_size:
            frame |= reader.rewards(reward)
        else:
            if reward != self._reward:  # Many envs give the same one again and again.
                self._reward_array = np.empty(1, _FLOAT32)  # Quicker than from a list.
                self._reward = self._reward_array[0] = reward
            frame[REWARD] = self._reward_array
        if terminated or truncated:
            frame[TERMINATED] = _YES if terminated else _NO
            frame[TRUNCATED] = _YES if truncated else _NO
            frame[DONE] = _YES
        if reader.extras is not None:
            frame |= reader.extras.read(self.info)
        if reader.mask_method is not None:  # A game that is over may have no mask to give.
            frame |= reader.mask_method.read(None if terminated else method_of(self.simulator)())
        return frame

    def start(self, options: Options) -> tuple[object, ...]:
        result = checked_reset(self.simulator, self.next_seed, options)
        self.next_seed, self.info = None, result[1]
        return result

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        frame = self.reader.observed(self.start(options)[0], self.info)
        if self.reader.mask_method is not None:
            frame |= self.reader.mask_method.read(method_of(self.simulator)())
        return self.reader.as_first(frame, ())


def step_each(sources: Sequence[SingleSource], actions: Frame, results: list[object]) -> Frame:
    """Step envs that have equal spaces, and convert all of their results at once.

    ``results`` is filled on the way, so that after an error its length names the env.
    """
    reader, batch = sources[0].reader, (len(sources),)
    for source, action in zip(sources, reader.actions.write_each(actions)):
        result = source.simulator.step(action)
        if len(result) != 5:
            refuse_step(result)
        source.info = result[4]
        results.append(result)
    observations, rewards, terminated, truncated, _ = zip(*results)
    frame = _observed_each(sources, observations) | actions
    frame |= rewards_of(rewards, batch, reader.reward_vector_size)
    return frame | flags_of(terminated, truncated, batch)


def reset_each(sources: Sequence[SingleSource], options: Options, results: list[object]) -> Frame:
    for source in sources:
        results.append(source.start(options)[0])
    return sources[0].reader.as_first(_observed_each(sources, results), (len(sources),))


def _observed_each(sources: Sequence[SingleSource], observations: Sequence[object]) -> Frame:
    frame = sources[0].reader.observations.read_each(observations)
    if sources[0].reader.extras is not None:
        frame |= stack_frames([s.reader.extras.read(s.info) for s in sources if s.reader.extras])
    return frame
