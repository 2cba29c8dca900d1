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

from pipeline.bridges.sb3_spaces import joined, parts_of
from pipeline.bridges.scalings import Scaling, Scalings
from pipeline.envs.core import Prepared
from pipeline.envs.transformed import steps_around
from pipeline.files import write_atomically
from pipeline.keys import REWARD, Key

Moment = dict[Key, Scaling]
_SWITCHES = ("training", "norm_obs", "norm_reward")
_LAST = "terminal_observation"


class Renormalising(VecNormalize):
    """It passes steps on as they are. A replay buffer stores them with the normalising undone."""

    venv: Any

    def __init__(self, venv: Any) -> None:
        VecEnvWrapper.__init__(self, venv)
        self._env, self._core, self._names = (
            venv.driver.env,
            venv.driver.core,
            venv.observations.names,
        )
        self._prepared: Prepared | None = None
        self._now: Moment | None = None
        self._before_reset: Moment | None = None

    def reset(self) -> Any:
        self._seen, self._now = self.venv.reset(), None
        return self._seen

    def step_wait(self) -> VecEnvStepReturn:
        self._now = self._before_reset = None
        result = self._seen, self._rewards, dones, infos = self.venv.step_wait()
        if self._before_reset is not None:
            self._catch_up(self._before_reset, dones, infos)
        return result

    def _note_statistics(self) -> None:
        self._before_reset = self._scalings().now()

    def _catch_up(self, old: Moment, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """First frames have changed the statistics, so bring the others to the new ones."""

        def anew(seen: Any) -> Any:
            return self.normalize_obs(self._mapped(Scaling.undone, old, seen))

        for row in np.flatnonzero(dones):
            infos[row][_LAST] = anew(infos[row][_LAST])
        for x, new in zip(parts_of(self._seen).values(), parts_of(anew(self._seen)).values()):
            x[~dones] = new[~dones]

    def _scalings(self) -> Scalings:
        if self._prepared is not self._core.prepare():
            self._core.build()
            self._known, self._prepared = Scalings(steps_around(self._env)), self._core.prepare()
        return self._known

    def _moment(self) -> Moment:
        if self._now is None:
            self._now = self._scalings().now()
        return self._now

    def _mapped(self, function: Callable[..., np.ndarray], moment: Moment, seen: Any) -> Any:
        keys = self._names
        return joined(
            {
                name: function(moment[keys[name]], x) if keys[name] in moment else x.copy()
                for name, x in parts_of(seen).items()
            }
        )

    # What an off-policy learner calls.

    def get_original_obs(self) -> Any:
        self.venv.before_reset = self._note_statistics
        return self.unnormalize_obs(self._seen)

    def get_original_reward(self) -> np.ndarray:
        return self.unnormalize_reward(self._rewards)

    def normalize_obs(self, obs: Any) -> Any:
        return self._mapped(Scaling.applied, self._moment(), obs)

    def unnormalize_obs(self, obs: Any) -> Any:
        return self._mapped(Scaling.undone, self._moment(), obs)

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return scaling.applied(reward) if (scaling := self._moment().get(REWARD)) else reward

    def unnormalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return scaling.undone(reward) if (scaling := self._moment().get(REWARD)) else reward

    # What callbacks call.

    @property
    def ret_rms(self) -> Any:
        """``EvalCallback`` copies this from one env to another, so it stands for all statistics."""
        return self._env.state_dict()

    @ret_rms.setter
    def ret_rms(self, state: Any) -> None:
        own = self._env.state_dict()  # It may share them, and have no right to write.
        if own.keys() != state.keys() or not all(x.equal(state[name]) for name, x in own.items()):
            self._env.load_state_dict(state)
            self._now = None

    def save(self, save_path: str) -> None:
        torch.save(self._env.state_dict(), file := io.BytesIO())
        write_atomically(Path(save_path), file.getvalue())

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SWITCHES:
            raise AttributeError(
                f"The chain does the normalising, so {name} would change nothing. Call freeze() on "
                "the chain, or edit it."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("The statistics are the chain's. Store them with save(path).")
