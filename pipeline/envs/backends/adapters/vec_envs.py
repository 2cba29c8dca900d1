"""Adapters for rsl_rl's ``VecEnv``, and for MuJoCo Playground's wrapper, which is nearly one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from pipeline.envs.backends.adapters.protocol import Reset, Seed, Space, TensorAdapter, Value
from pipeline.envs.backends.attributes import Simulator
from pipeline.envs.backends.spaces import widest_box
from pipeline.envs.source import Options
from pipeline.keys import flatten

_LAST = "pipeline_final_obs"


def is_vec_env(simulator: Simulator) -> bool:
    return hasattr(simulator, "get_observations") and hasattr(simulator, "num_actions")


class VecEnvAdapter(TensorAdapter):
    """rsl_rl's ``VecEnv``, which has no spaces, and need not have a ``reset`` or a device."""

    last_observation_switch = 'Let its step give them as extras["final_obs"].'
    _has_stepped = False

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        self._example = simulator.get_observations()
        self.action_limit = getattr(simulator, "clip_actions", None)  # Isaac Lab's and mjlab's.
        super().__init__(simulator, mode)

    def _own_device(self) -> torch.device | str:
        if hasattr(self.simulator, "device"):
            return self.simulator.device
        return next(iter(flatten({"": self._example}).values())).device

    def _spaces(self) -> tuple[Space, Space]:
        actions = spaces.Box(-np.inf, np.inf, (self._attribute("num_actions"),), np.float32)
        return _space_like(self._example), actions

    def _own_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def step(self, action: Value) -> tuple[Value, ...]:
        observation, reward, dones, extras = self.simulator.step(action)
        self._has_stepped, done = True, dones.bool()
        time_outs = extras.get("time_outs")
        truncated = done & (False if time_outs is None else time_outs.bool().reshape(done.shape))
        return observation, reward, done & ~truncated, truncated, extras

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        if options:
            raise ValueError(f"A VecEnv takes no options for a reset, but got {options}.")
        if seed is not None and callable(getattr(self.simulator, "seed", None)):
            self.simulator.seed(seed)
        elif seed is not None:
            warnings.warn("This VecEnv has no seed method, so it ignores the seed.", stacklevel=2)
        if hasattr(self.simulator, "reset"):
            result = self.simulator.reset()
            return result if isinstance(result, tuple) else (result, {})
        if self._has_stepped:
            self._run_out_the_clock()
        return self.simulator.get_observations(), {}

    def _run_out_the_clock(self) -> None:
        """Without ``reset``, only its time limit makes all rows start again."""
        simulator, shape = self.simulator, (*self.batch, *(self.single_action_space.shape or ()))
        if hasattr(simulator, "episode_length_buf") and hasattr(simulator, "max_episode_length"):
            simulator.episode_length_buf[:] = simulator.max_episode_length
            if simulator.step(torch.zeros(shape, device=self.device))[2].all():
                self._has_stepped = False
                return
        raise ValueError(
            "This VecEnv cannot start new episodes: it has no reset method, and no time limit in "
            "episode_length_buf. Give it either, or go on with rollout(auto_reset=False)."
        )


def _space_like(value: Value) -> Space:
    if not isinstance(value, Tensor):
        return spaces.Dict([(name, _space_like(part)) for name, part in value.items()])
    return widest_box(value.shape[1:], value.dtype)


class PlaygroundAdapter(VecEnvAdapter):
    """MuJoCo Playground's ``RSLRLBraxWrapper``, inside which JAX runs Brax's wrappers."""

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        self._seed(simulator.seed)

    def _spaces(self) -> tuple[Space, Space]:
        observations, actions = super()._spaces()
        return observations, spaces.Box(-1, 1, actions.shape)  # Its step clamps them.

    def ask_for_last_observations(self) -> None:
        """Its outermost wrapper overwrites them, so the one inside leaves them in the info."""

        def noting(method: Callable[..., Value]) -> Callable[..., Value]:
            def call(*arguments: object) -> Value:
                state = method(*arguments)
                state.info[_LAST] = state.obs
                return state

            return call

        inner = self.simulator.env.env
        inner.reset, inner.step = noting(inner.reset), noting(inner.step)
        self.simulator.reset_fn.clear_cache()
        self.simulator.step_fn.clear_cache()

    def step(self, action: Value) -> tuple[Value, ...]:
        *results, extras = super().step(action)
        if (last := self.simulator.env_state.info.get(_LAST)) is not None:
            groups = last if isinstance(last, Mapping) else {"state": last}
            extras["final_obs"] = {name: torch.from_dlpack(x) for name, x in groups.items()}
        return *results, extras

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        """Left to itself, it begins the same episodes at each reset."""
        if seed is not None:
            self._seed(seed)
        keys = self.simulator.key_reset  # The sum below stays on their device.
        self.simulator.key_reset = 0 * keys + self._random.integers(2**32, None, keys.shape, "u4")
        return super().reset(options=options)

    def _seed(self, seed: Value) -> None:
        self._random = np.random.default_rng(seed)
