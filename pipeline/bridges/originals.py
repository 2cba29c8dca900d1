"""The values that a chain's normalisers have got, in the places where their results end up."""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np
import torch

from pipeline.arrays import cast
from pipeline.arrays.values import as_numpy
from pipeline.bridges.scalings import is_norm, scalings_of
from pipeline.engine.node import Node
from pipeline.engine.stage import Stage
from pipeline.engine.work import Operation, Work
from pipeline.envs import EnvBase
from pipeline.envs.base import core_of
from pipeline.envs.transformed import chain_core_of, layers_of
from pipeline.keys import Frame


class Originals:
    """Notes them from the env's current frame on. Undoing a result would lose what was clipped.

    Attributes:
        roots, following: The values in the current frame, and in the last step's before any reset,
            with one dimension of rows.
    """

    def __init__(self, env: EnvBase) -> None:
        self._env, self._core = env, core_of(env)
        self._chains = [chain_core_of(layer) for layer in layers_of(env)[1]]
        # For each normaliser, what it has got in a step, and perhaps in the reset after that.
        self._noted: defaultdict[Node, deque[Frame]] = defaultdict(_last_two)
        self._attach()
        self._core.current()  # After an edit, that takes the frame through the chains again.
        written = {norm: frames[-1] for norm, frames in self._noted.items()}
        self.roots, self._states = self.scalings.follow(written, env.batch_size.numel(), {})
        self.following = self.roots

    def _attach(self) -> None:
        for chain in self._chains:
            chain.adapt = self._noting
            chain.note_edit()
        self._noted.clear()
        self.scalings, self._prepared = scalings_of(self._env), self._core.prepare()

    def _noting(self, stage: Stage) -> Stage:
        step = stage.step

        def note(work: Work) -> None:
            inputs = {}
            for key, out in step.keys.pairs:
                x = as_numpy(cast(work.frame[key], torch.float32))
                inputs[out] = x.reshape((-1, *step.before[key].shape))
            self._noted[step.transform].append(inputs)

        if is_norm(step):
            stage.outward = [Operation("noting the input", note, False), *stage.outward]
        return stage

    def follow_edits(self) -> None:
        """Call this before each step. The histories go on, as the chain's own do."""
        if self._core.prepared is not self._prepared:
            self._attach()

    def note_step(self, dones: np.ndarray) -> None:
        """Follow the step just taken, and the reset of these rows."""
        ended, follow = int(dones.sum()), self.scalings.follow
        written = {norm: frames[-2 if ended else -1] for norm, frames in self._noted.items()}
        self.following, self._states = follow(written, len(dones), self._states)
        self.roots = self.following
        if ended:
            # On a device, a reset is computed for all rows.
            firsts = {
                norm: {key: x if len(x) == ended else x[dones] for key, x in frames[-1].items()}
                for norm, frames in self._noted.items()
            }
            roots, states = follow(firsts, ended, {})
            self.roots = _put(self.roots, dones, roots)
            self._states = {
                i: x and _put(x, dones, states[i] or {}) for i, x in self._states.items()
            }

    def stop(self) -> None:
        for chain in self._chains:
            chain.adapt = None
            chain.note_edit()


def _last_two() -> deque[Frame]:
    return deque(maxlen=2)


def _put(values: Frame, rows: np.ndarray, new: Frame) -> Frame:
    result = {key: x.copy() for key, x in values.items()}
    for key, x in result.items():
        x[rows] = new[key]
    return result
