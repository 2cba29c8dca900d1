"""Recording an env's episodes, and playing them back as an env.

The laws compare runs with one another, and cannot count on an env to repeat itself under a seed,
to be copied, or to reset single rows. A playback does all three.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from pipeline.arrays.rows import Rows
from pipeline.arrays.values import CPU, as_array, as_numpy, stack_frames
from pipeline.engine.draws import Generators
from pipeline.engine.plan import Step
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.base import keeping_statistics
from pipeline.envs.layout import Layout
from pipeline.envs.source import Options, Source
from pipeline.envs.transformed import chain_core_of
from pipeline.keys import ACTION_MASK, DONE, FIRST, FLAGS, REWARD, TRUNCATED, VALID, Frame
from pipeline.specs import FrameSpecs
from pipeline.specs.spec import host_zeros

Recording = list[Frame]

# Episodes are cut to these lengths in turn, so that resets occur, and not in all rows at once.
_LENGTHS = (11, 2, 6, 1, 4)


def record(env: EnvBase, steps: int, seed: int) -> tuple[FrameSpecs, list[Recording]]:
    """Return the specs and some episodes of ``env``, and leave its statistics as they were."""
    specs = env.specs.without(ACTION_MASK) if ACTION_MASK in env.specs else env.specs
    with keeping_statistics(env):
        env.set_seed(seed)
        data = env.rollout(steps, break_when_any_done=False).cpu()
    lengths = itertools.cycle(_LENGTHS)
    unset, flagged = np.zeros(1, bool), np.ones(1, bool)
    episodes: list[Recording] = []
    for row in np.ndindex(*env.batch_size):
        left = 0
        for t in range(steps):
            step = data[(*row, t)]
            if VALID in step and not step[VALID]:
                continue
            if not left:
                first: Frame = {key: as_array(step[key]) for key in specs.observation_keys}
                first |= {**dict.fromkeys(FLAGS, unset), FIRST: flagged}
                episodes.append([first | {REWARD: host_zeros(specs[REWARD].to(CPU), ())}])
                left = next(lengths)
            frame: Frame = {
                key: as_array(step["next"][key]) for key in (*specs.observation_keys, REWARD)
            }
            frame.update({flag: as_numpy(step["next", flag]) for flag in FLAGS})
            frame[FIRST] = unset
            episodes[-1].append(frame)
            left = 0 if frame[DONE].any() else left - 1
    for episode in episodes:
        if not episode[-1][DONE].any():
            episode[-1] |= {TRUNCATED: flagged, DONE: flagged}
    return specs, episodes


class Playback(Source):
    """Plays episodes in a loop, whatever the actions are.

    Args:
        starts: The episode to begin with; or a list with one for each env of a batch.
    """

    def __init__(
        self, specs: FrameSpecs, episodes: list[Recording], starts: int | list[int]
    ) -> None:
        super().__init__(np.shape(starts))
        self._specs, self._episodes = specs, episodes
        self._episode = np.ravel(starts) - 1
        self._position = np.zeros_like(self._episode)

    def describe(self) -> Layout:
        return Layout(self._specs, self.batch)

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        self._position += 1
        return self._current(np.arange(len(self._episode))) | actions

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        chosen = rows.pick(np.arange(len(self._episode)))
        self._episode[chosen] += 1
        self._position[chosen] = 0
        batch = chosen.shape if self.batch else ()
        specs = {key: self._specs[key].to(CPU) for key in self._specs.action_keys}
        actions = {key: host_zeros(spec, batch) for key, spec in specs.items()}
        return self._current(chosen) | actions

    def _current(self, rows: np.ndarray) -> Frame:
        frames = [
            self._episodes[self._episode[row] % len(self._episodes)][self._position[row]]
            for row in rows
        ]
        return stack_frames(frames) if self.batch else frames[0]

    def seed(self, seed: int) -> None:
        pass

    def close(self) -> None:
        pass


class _FixedNumbers(Generators):
    def draw(self, step: Step, batch: Sequence[int]) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        numbers = torch.rand(step.draws, generator=generator)
        return numbers.to(step.before[DONE].device).repeat(*batch, 1)


def draw_alike(env: TransformedEnv) -> None:
    """Give each row and frame the same random numbers, since executors draw in other orders."""
    core = chain_core_of(env)
    core.generators = _FixedNumbers()
    core.note_edit()
