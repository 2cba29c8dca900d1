"""Adapters for tensor simulators: Isaac Lab, mjlab, ManiSkill and rsl_rl's ``VecEnv``.

None of them is imported: each is known by the package of its class, or by its methods.
"""

from __future__ import annotations

import warnings

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from pipeline.envs.backends.adapters.protocol import Adapter, Reset, Seed, Space, Value, split_mask
from pipeline.envs.backends.attributes import Simulator, is_from, unwrapped
from pipeline.envs.backends.normalisers import layers_around
from pipeline.envs.backends.spaces import widest_box
from pipeline.envs.source import Options
from pipeline.specs.spec import as_device


class TensorAdapter(Adapter):
    """A simulator of tensors, which also has a ``device``.

    Attributes:
        takes_empty_reset: Whether its mask may be all false. If not, a reset waits for the device.
        last_observation_switch: How to make it give the last observation of an episode.
    """

    takes_empty_reset = True
    last_observation_switch = (
        'Give the whole batch\'s observations from before the reset as info["final_obs"].'
    )

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        self.simulator = simulator
        self._attribute("num_envs")  # So that any other object is told this first.
        self.device = as_device(self._attribute("device"))
        super().__init__(simulator, mode)

    def ask_for_last_observations(self) -> None:
        """Switch them on, if the simulator or one inside it has a setting for that."""
        inner = unwrapped(self.simulator)
        if is_from("isaaclab", inner) and hasattr(getattr(inner, "cfg", ()), "compute_final_obs"):
            inner.cfg.compute_final_obs = True


class _OfSingleEnvs(TensorAdapter):
    """Gymnasium's own vector envs, inside ``NumpyToTorch``."""

    takes_empty_reset = False


class _ByIndices(TensorAdapter):
    """A simulator that resets rows by ``reset(env_ids=)``."""

    takes_empty_reset = False

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        mask, others = split_mask(options)
        if mask is None:
            return super().reset(seed=seed, options=options)
        return self._taker_of_ids().reset(seed=seed, env_ids=_indices(mask), options=others)

    def _taker_of_ids(self) -> Simulator:
        return self.simulator


class _IsaacLab(_ByIndices):
    last_observation_switch = "Use a version of Isaac Lab whose configs have compute_final_obs."

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        self.resets_rows = hasattr(unwrapped(simulator), "observation_manager")  # Not if direct.

    def _own_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def _taker_of_ids(self) -> Simulator:
        return unwrapped(self.simulator)  # Gymnasium's wrappers do not pass env_ids on.


class _Mjlab(_ByIndices):
    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        self.resets_rows = True

    def _spaces(self) -> tuple[Space, Space]:
        observations, actions = super()._spaces()
        return _from_mjlab(observations), _from_mjlab(actions)

    def _own_mode(self) -> AutoresetMode:
        return _same_step_if(self._attribute("cfg").auto_reset)

    def ask_for_last_observations(self) -> None:
        self._attribute("cfg").auto_reset = False
        self.metadata["autoreset_mode"] = AutoresetMode.DISABLED


def _from_mjlab(space: Simulator) -> Space:
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict([(name, _from_mjlab(part)) for name, part in space.spaces.items()])
    low, high = (np.full(space.shape, side, space.dtype) for side in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype.type)


class _ManiSkill(TensorAdapter):
    takes_empty_reset = False
    last_observation_switch = "Make the ManiSkillVectorEnv with auto_reset=False."

    def __init__(self, simulator: Simulator, mode: AutoresetMode | str | None) -> None:
        super().__init__(simulator, mode)
        self.resets_rows = True

    def _own_mode(self) -> AutoresetMode:
        # Its metadata says SAME_STEP in any case. Outside its vector wrapper, it never resets.
        layers = layers_around(self.simulator)
        return _same_step_if(any(getattr(layer, "auto_reset", False) for layer in layers))

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        mask, others = split_mask(options)
        options = options if mask is None else {**(others or {}), "env_idx": _indices(mask)}
        return super().reset(seed=seed, options=options)


class _RslRl(TensorAdapter):
    """rsl_rl's ``VecEnv``, which has no spaces, and need not have a ``reset``."""

    last_observation_switch = 'Let its step give them as extras["final_obs"].'
    _has_stepped = False

    def _spaces(self) -> tuple[Space, Space]:
        actions = spaces.Box(-np.inf, np.inf, (self._attribute("num_actions"),), np.float32)
        return _space_like(self.simulator.get_observations()), actions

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
        if seed is not None and hasattr(self.simulator, "seed"):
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


_BY_PACKAGE: dict[str, type[TensorAdapter]] = {
    "isaaclab": _IsaacLab,
    "mjlab": _Mjlab,
    "mani_skill": _ManiSkill,
}


def tensor_adapter_for(simulator: Simulator, mode: AutoresetMode | str | None) -> TensorAdapter:
    """Return the adapter for a simulator. Subclasses and wrappers of a known one count as it."""
    inner = unwrapped(simulator)
    if is_from("vmas", inner):
        raise TypeError("A VMAS env has several agents. Use VmasEnv(scenario, num_envs).")
    cls = next(
        (known for package, known in _BY_PACKAGE.items() if is_from(package, inner)), TensorAdapter
    )
    if _is_rsl_rl(simulator):
        cls = _RslRl
    elif isinstance(inner, (SyncVectorEnv, AsyncVectorEnv)):
        cls = _OfSingleEnvs
    return cls(simulator, mode)


def is_tensor_batch(simulator: Simulator) -> bool:
    """Whether this is a batched tensor simulator that could not run on NumPy arrays."""
    if isinstance(simulator, VectorEnv):
        return is_from("mani_skill", unwrapped(simulator))
    inner = unwrapped(simulator)
    is_batch = hasattr(inner, "num_envs") and hasattr(inner, "device")
    if isinstance(simulator, gym.Env):  # ManiSkill has a wrapper for one env of NumPy arrays.
        return is_batch and (inner.num_envs > 1 or is_from("isaaclab", inner))
    return is_batch or _is_rsl_rl(simulator)


def _is_rsl_rl(simulator: Simulator) -> bool:
    return hasattr(simulator, "get_observations") and hasattr(simulator, "num_actions")


def _same_step_if(resets_itself: bool) -> AutoresetMode:
    return AutoresetMode.SAME_STEP if resets_itself else AutoresetMode.DISABLED


def _indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(-1)
