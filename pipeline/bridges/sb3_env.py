"""An env of this library as a Stable-Baselines3 ``VecEnv``."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from pipeline.arrays.values import any_true, as_numpy, as_tensor
from pipeline.bridges.driver import NORMALISERS, Driver, whole_plan
from pipeline.bridges.sb3_checks import check_callers
from pipeline.bridges.sb3_replay import Renormalising
from pipeline.bridges.sb3_spaces import Observations, action_space_of, flags_by_choice, mask_in
from pipeline.envs import EnvBase, stepper
from pipeline.envs.array_stepper import ArrayStepper
from pipeline.envs.backends.attributes import SKIPPED, ByRow
from pipeline.envs.backends.mask_method import METHOD
from pipeline.envs.backends.source import simulators_have, source_of
from pipeline.envs.batches.serial import own_reward, replaces_non_finite
from pipeline.envs.infos import Info, Infos, info_rows
from pipeline.keys import ACTION_MASK, DONE, REWARD, TERMINATED, Frame, flatten

_MONITORS = ("Monitor", "RecordEpisodeStatistics")


def vec_env_of(env: EnvBase) -> VecEnv:
    vec_env = SB3Env(env)
    normalises = any(isinstance(step.transform, NORMALISERS) for step in whole_plan(env).steps)
    return Renormalising(vec_env) if normalises else vec_env


class SB3Env(VecEnv):
    """What ``to_sb3`` gives."""

    def __init__(self, env: EnvBase) -> None:
        self.driver = driver = Driver(env, "SB3", self._check_learner)
        self._env, self._core, self._stepper = env, driver.core, ArrayStepper(env)
        self._source, self._batch = source_of(driver.core), tuple(env.batch_size)
        self.observations, self._mask = Observations(driver.layout), mask_in(driver.layout.specs)
        rows = env.batch_size.numel()
        self._returns, self._lengths = np.zeros(rows), np.zeros(rows, np.int64)
        self._start = time.time()
        super().__init__(rows, self.observations.space, action_space_of(driver.layout.specs))
        self._forgives, self._actions = False, np.zeros(0)
        # One inside knows the true ends of episodes, where a wrapper adds others.
        printed = self._names()[0]
        self._has_monitor = any(f"<{kind}<" in printed for kind in _MONITORS)
        with contextlib.suppress(AttributeError):
            self.metadata = self.metadata | dict(self.get_attr("metadata", 0)[0])

    def _check_learner(self) -> None:
        check_callers(self.driver, self.observations)
        self._forgives = replaces_non_finite(self._core)

    # Stepping.

    def reset(self) -> Any:
        self.driver.check()
        if any(each is not self._options[0] and each != self._options[0] for each in self._options):
            raise ValueError("All envs of a batch are reset with the same options.")
        self._source.log_rewards(True)
        root = self._env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = self._lengths[:] = 0
        self.reset_infos = self._infos()
        return self.observations.read(flatten(root))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self.driver.check_step()
        actions, batch = self._actions, self._batch
        if len(actions) != self.num_envs:
            raise ValueError(f"There are {self.num_envs} envs, and {len(actions)} actions.")
        after = self._stepper.step(
            actions.reshape(batch + actions.shape[1:]) if batch else actions[0]
        )
        self._returns += own_reward(self._core, self._forgives).ravel()
        self._lengths += 1
        observations, infos = self.observations.read(after), self._infos()
        rewards, dones = as_numpy(after[REWARD]).flatten(), as_numpy(after[DONE]).flatten()
        for info in infos:
            info["TimeLimit.truncated"] = False
        if any_true(dones):
            self._note_ends(after, observations, dones, infos)
            observations = self._reset_ended(after, dones)
        return observations, rewards, dones, infos

    def _note_ends(self, after: Frame, seen: Any, dones: np.ndarray, infos: list[Info]) -> None:
        terminated, seconds = as_numpy(after[TERMINATED]).ravel(), time.time() - self._start
        for row in np.flatnonzero(dones).tolist():
            # A simulator that has reset a row by itself has put its last info under "final_info".
            last = infos[row].get("final_info", infos[row])
            episode = {"r": self._returns[row].item(), "l": self._lengths[row].item(), "t": seconds}
            last = last if self._has_monitor else {"episode": episode, **last}
            infos[row] = {**last, "TimeLimit.truncated": not terminated[row]}
            infos[row]["terminal_observation"] = self.observations.row(seen, row)
        self._returns[dones] = self._lengths[dones] = 0

    def _reset_ended(self, after: Frame, dones: np.ndarray) -> Any:
        if self._stepper.has_own_methods:
            mask: Any = {"_reset": as_tensor(after[DONE])}
            root = flatten(self._env.reset(mask))
        else:
            stepper.reset_ended(self._core)
            root = self._core.current().frame
        rows = zip(self.reset_infos, self._infos(), dones)
        self.reset_infos = [new if is_reset else old for old, new, is_reset in rows]
        return self.observations.read(root)

    def _infos(self) -> list[Info]:
        return _rows_of(self._source.last_info(), self._batch)

    def close(self) -> None:
        self._env.close()

    # The simulators.

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == METHOD:
            return self._mask is not None
        return simulators_have(self._core, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode" and not self.has_attr(attr_name):
            return [None for _ in self._get_indices(indices)]
        return self._by_row(self._env.get_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        chosen = self._chosen(indices, f"set {attr_name!r}")
        if self._source.splits_lists():
            kept = self._env.get_attr(attr_name) if not all(chosen) else chosen
            value = [value if is_chosen else old for is_chosen, old in zip(chosen, kept)]
        self._env.set_attr(attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        rows = list(self._get_indices(indices))
        if method_name == METHOD:
            return list(self._masks()[rows])
        # HER asks one env for rewards. That changes none, so a batch that is one piece may answer.
        is_harmless = method_name == "compute_reward" and not self._source.splits_lists()
        chosen = self._chosen(None if is_harmless else rows, f"call {method_name!r}")
        self._core.check_open()
        some = ByRow((args, kwargs) if is_chosen else SKIPPED for is_chosen in chosen)
        results = self._source.reach("call", method_name, (args, kwargs) if all(chosen) else some)
        return self._by_row(results, rows)

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        """It does the work of a ``Monitor`` itself."""
        name = f"<{wrapper_class.__name__}<"
        return [wrapper_class is Monitor or name in each for each in self._names(indices)]

    def _names(self, indices: VecEnvIndices = None) -> list[str]:
        """Gymnasium prints an env with all its wrappers, as in ``<Outer<Inner<Env>>>``."""
        if not self.has_attr("__str__"):
            return ["" for _ in self._get_indices(indices)]
        return self._by_row(self._env.call("__str__"), indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        images = self._env.call("render")
        return list(images) if self._batch else [images]

    def _masks(self) -> np.ndarray:
        if self._mask is None:
            raise AttributeError(f"{METHOD} needs an env that has a mask. See ActionMask.")
        self.driver.check_step()
        frame = self._core.current("give its masks").frame
        parts = [as_tensor(frame.get(key, frame.get(ACTION_MASK))) for key in self._mask.leaves]
        return as_numpy(flags_by_choice(self._mask, parts, self.num_envs))

    def _chosen(self, indices: VecEnvIndices, action: str) -> list[bool]:
        """Return a flag for each part of the batch that can be reached alone."""
        rows = np.zeros(self.num_envs, bool)
        rows[list(self._get_indices(indices))] = True
        by_part = rows.reshape(self._batch[0] if self._source.splits_lists() else 1, -1)
        if (by_part.any(1) != by_part.all(1)).any():
            raise ValueError(
                f"Several rows share one simulator, so it cannot {action} for some of them. Leave "
                "out indices, or use a SerialEnv."
            )
        return [bool(part.all()) for part in by_part]

    def _by_row(self, results: Any, indices: VecEnvIndices) -> list[Any]:
        """Rows that share a simulator have the same result."""
        parts = results if self._source.splits_lists() else [results]
        rows = np.arange(self.num_envs)[list(self._get_indices(indices))]
        return [parts[row * len(parts) // self.num_envs] for row in rows.tolist()]


def _rows_of(info: Infos, batch: tuple[int, ...]) -> list[Info]:
    if not batch:
        return [dict(info or {})]
    parts = info if isinstance(info, list) else info_rows(info, batch[0])
    return [row for part in parts for row in _rows_of(part, batch[1:])]
