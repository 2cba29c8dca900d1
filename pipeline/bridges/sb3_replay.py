"""A chain's normalisers, behind the calls that Stable-Baselines3 makes of a ``VecNormalize``."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from pipeline.bridges.originals import Originals
from pipeline.bridges.sb3_spaces import joined, parts_of
from pipeline.bridges.scalings import Scaling, scalings_of
from pipeline.envs.origin import are_equal_states
from pipeline.files import write_atomically
from pipeline.keys import REWARD, Frame, Key

_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "obs_rms")
_LAST = "terminal_observation"


class Renormalising(VecNormalize):
    """It passes steps on as they are, and gives a replay buffer their values without normalising.

    Those are noted only for as long as a learner asks for them after each step.
    """

    venv: Any

    def __init__(self, venv: Any) -> None:
        VecEnvWrapper.__init__(self, venv)
        self._env, self._keys = venv.driver.env, venv.observations.names
        self._seen: Any = None
        self._rewards = np.zeros(self.num_envs, np.float32)
        self._originals: Originals | None = None
        self._is_asked = False
        self._lasts: list[tuple[Any, Any]] = []  # Each last observation, with its original.
        self._now: dict[Key, Scaling] | None = None

    def reset(self) -> Any:
        self._stop_noting()
        self._seen, self._now = self.venv.reset(), None
        return self._seen

    def step_wait(self) -> VecEnvStepReturn:
        if not self._is_asked:
            self._stop_noting()
        if (originals := self._originals) is not None:
            originals.follow_edits()
        result = self._seen, self._rewards, dones, infos = self.venv.step_wait()
        self._now, self._is_asked = None, False
        if originals is not None:
            originals.note_step(dones)
            lasts = [(infos[row][_LAST], row) for row in np.flatnonzero(dones)]
            self._lasts = [(x, self._restored(x, originals.following, row)) for x, row in lasts]
        return result

    def _noted(self) -> Originals:
        if self._originals is None:
            self._originals = Originals(self._env)
        return self._originals

    def _stop_noting(self) -> None:
        if self._originals is not None:
            self._originals.stop()
            self._originals = None

    def _restored(self, seen: Any, values: Frame, rows: Any = slice(None)) -> Any:
        numbers, parts = self._noted().scalings.numbers, parts_of(seen)
        for name, x in parts.items():
            key = self._keys[name]
            original = values[key][rows] if key in numbers else x
            parts[name] = np.where(numbers.get(key, 0), original, x)
        return joined(parts)

    def _scalings(self) -> dict[Key, Scaling]:
        if self._now is None:
            known = self._originals.scalings if self._originals else scalings_of(self._env)
            self._now = known.now()
        return self._now

    def _mapped(self, function: Callable[..., np.ndarray], seen: Any) -> Any:
        scalings, parts = self._scalings(), parts_of(seen)
        for name, x in parts.items():
            key = self._keys[name]
            parts[name] = function(scalings[key], x) if key in scalings else x.copy()
        return joined(parts)

    # What an off-policy learner calls.

    def get_original_obs(self) -> Any:
        self._is_asked = True
        return self._restored(self._seen, self._noted().roots)

    def get_original_reward(self) -> np.ndarray:
        self._noted().scalings.check_all_can_be_undone()  # Unfreezing is no edit.
        return self._noted().following.get(REWARD, self._rewards).flatten()

    def normalize_obs(self, obs: Any) -> Any:
        return self._mapped(Scaling.applied, obs)

    def unnormalize_obs(self, obs: Any) -> Any:
        for place, (last, _) in enumerate(self._lasts):
            if all(map(np.array_equal, parts_of(last).values(), parts_of(obs).values())):
                return self._lasts.pop(place)[1]
        return self._mapped(Scaling.undone, obs)

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return scaling.applied(reward) if (scaling := self._scalings().get(REWARD)) else reward

    def unnormalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return scaling.undone(reward) if (scaling := self._scalings().get(REWARD)) else reward

    # What callbacks call.

    @property
    def ret_rms(self) -> Any:
        """``EvalCallback`` copies this from one env to another, so it stands for all statistics."""
        return self._env.state_dict()

    @ret_rms.setter
    def ret_rms(self, state: Any) -> None:
        # It may share them, and have no right to write.
        if not are_equal_states(self._env.state_dict(), state):
            self._env.load_state_dict(state)
            self._now = None

    def save(self, save_path: str) -> None:
        torch.save(self._env.state_dict(), file := io.BytesIO())
        write_atomically(Path(save_path), file.getvalue())

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS:
            raise AttributeError(
                f"The chain does the normalising, so {name} would change nothing. Call freeze() on "
                "the chain, or edit it."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("The statistics are the chain's. Store them with save(path).")
