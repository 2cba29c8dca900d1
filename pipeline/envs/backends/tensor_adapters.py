"""The calls of each known tensor simulator, as Gymnasium's vector calls.

None of the simulators is imported: each is known by the package of its class, or by its methods.
"""

from __future__ import annotations

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from pipeline.arguments import as_count
from pipeline.envs.backends.normalisers import layers_around
from pipeline.envs.backends.old_api import checked_reset
from pipeline.envs.backends.simulators import is_from
from pipeline.envs.backends.spaces import widest_box
from pipeline.envs.core import Options
from pipeline.keys import Key
from pipeline.specs import TensorSpec
from pipeline.specs.spec import as_device

Reset = tuple[Any, Any]  # The observations of all rows, and the info.
ASK_FOR_MODE = (
    "does not say how it resets ended episodes. Pass autoreset_mode when you wrap it, or set its "
    'metadata["autoreset_mode"]: SAME_STEP if step resets them at once, NEXT_STEP if the following '
    'step does, or DISABLED if only reset(options={"reset_mask": mask}) does.'
)


class Adapter:
    """A simulator that follows Gymnasium's vector calls.

    Attributes:
        added: The specs of observations that the adapter supplies, in ``info``.
        resets_rows: Whether ``reset_rows`` may be called.
        last_observation_switch: How to make it give the last observation of an episode.
    """

    last_observation_switch = (
        'Give the whole batch\'s observations from before the reset as info["final_obs"].'
    )
    agent_names: tuple[str, ...] = ()

    def __init__(self, simulator: Any, mode: AutoresetMode | None) -> None:
        self.simulator = simulator
        self.batch: tuple[int, ...] = (as_count("num_envs", self._attribute("num_envs")),)
        self.added: dict[Key, TensorSpec] = {}
        self.device = as_device(self._attribute("device"))
        self.observation_space, self.action_space = self._spaces()
        self.mode = mode or self._own_mode()
        self.resets_rows = self.mode is AutoresetMode.DISABLED

    def _attribute(self, name: str) -> Any:
        for holder in self.simulator, unwrapped(self.simulator):
            if hasattr(holder, name):
                return getattr(holder, name)
        raise TypeError(
            "A TensorEnv needs a simulator with num_envs, single_observation_space, "
            f"single_action_space, device, reset and step, but {self.simulator!r} has no {name}. "
            "For an env of NumPy arrays, use GymWrapper."
        )

    def _spaces(self) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
        for method in "reset", "step":
            self._attribute(method)
        return self._attribute("single_observation_space"), self._attribute("single_action_space")

    def _own_mode(self) -> AutoresetMode:
        mode = (getattr(self.simulator, "metadata", None) or {}).get("autoreset_mode")
        if mode is None:
            raise ValueError(f"The {type(self.simulator).__name__} {ASK_FOR_MODE}")
        return as_mode(mode)

    def ask_for_last_observations(self) -> None:
        """Switch them on, if the simulator or one inside it has a setting for that."""
        inner = unwrapped(self.simulator)
        if is_from("isaaclab", inner) and hasattr(getattr(inner, "cfg", ()), "compute_final_obs"):
            inner.cfg.compute_final_obs = True

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.simulator.step(action)

    def reset(self, seed: int | None, options: Options) -> Reset:
        return checked_reset(self.simulator, seed, options)

    def reset_rows(self, mask: Tensor, seed: int | None, options: Options) -> Reset:
        return self.reset(seed, {**(options or {}), "reset_mask": mask.clone()})

    def is_known_empty(self, mask: Tensor) -> bool:
        """Whether no row is to be reset, if that can be told without waiting for a device."""
        return not torch.compiler.is_compiling() and mask.is_cpu and not mask.any()


class IndexedAdapter(Adapter):
    """A simulator that takes no empty reset, so that resetting rows waits for the device."""

    def is_known_empty(self, mask: Tensor) -> bool:
        return not mask.is_meta and not mask.any()


class _IsaacLab(IndexedAdapter):
    last_observation_switch = "Use a version of Isaac Lab whose configs have compute_final_obs."

    def __init__(self, simulator: Any, mode: AutoresetMode | None) -> None:
        super().__init__(simulator, mode)
        self.resets_rows = hasattr(unwrapped(simulator), "observation_manager")  # Not if direct.

    def _own_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def reset_rows(self, mask: Tensor, seed: int | None, options: Options) -> Reset:
        # Gymnasium's wrappers do not pass env_ids on.
        return unwrapped(self.simulator).reset(seed=seed, env_ids=_indices(mask), options=options)


class _Mjlab(IndexedAdapter):
    def __init__(self, simulator: Any, mode: AutoresetMode | None) -> None:
        super().__init__(simulator, mode)
        self.resets_rows = True

    def _spaces(self) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
        observations, actions = super()._spaces()
        return _from_mjlab(observations), _from_mjlab(actions)

    def _own_mode(self) -> AutoresetMode:
        return _same_step_if(self._attribute("cfg").auto_reset)

    def ask_for_last_observations(self) -> None:
        self._attribute("cfg").auto_reset, self.mode = False, AutoresetMode.DISABLED

    def reset_rows(self, mask: Tensor, seed: int | None, options: Options) -> Reset:
        return self.simulator.reset(seed=seed, env_ids=_indices(mask), options=options)


def _from_mjlab(space: Any) -> spaces.Space[Any]:
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict([(name, _from_mjlab(part)) for name, part in space.spaces.items()])
    low, high = (np.full(space.shape, side, space.dtype) for side in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype.type)


class _ManiSkill(IndexedAdapter):
    last_observation_switch = "Make the ManiSkillVectorEnv with auto_reset=False."

    def __init__(self, simulator: Any, mode: AutoresetMode | None) -> None:
        super().__init__(simulator, mode)
        self.resets_rows = True

    def _own_mode(self) -> AutoresetMode:
        # Its metadata says SAME_STEP in any case. Outside its vector wrapper, it never resets.
        layers = layers_around(self.simulator)
        return _same_step_if(any(getattr(layer, "auto_reset", False) for layer in layers))

    def reset_rows(self, mask: Tensor, seed: int | None, options: Options) -> Reset:
        return self.reset(seed, {**(options or {}), "env_idx": _indices(mask)})


class _RslRl(Adapter):
    """rsl_rl's ``VecEnv``, which has no spaces, and need not have a ``reset``."""

    last_observation_switch = 'Let its step give them as extras["final_obs"].'
    _has_stepped = False

    def _spaces(self) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
        actions = spaces.Box(-np.inf, np.inf, (self._attribute("num_actions"),), np.float32)
        return _space_like(self.simulator.get_observations()), actions

    def _own_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, dones, extras = self.simulator.step(action)
        self._has_stepped, done = True, dones.bool()
        time_outs = extras.get("time_outs")
        truncated = done & (False if time_outs is None else time_outs.bool().reshape(done.shape))
        return observation, reward, done & ~truncated, truncated, extras

    def reset(self, seed: int | None, options: Options) -> Reset:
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
        simulator, shape = self.simulator, (*self.batch, *(self.action_space.shape or ()))
        if hasattr(simulator, "episode_length_buf") and hasattr(simulator, "max_episode_length"):
            simulator.episode_length_buf[:] = simulator.max_episode_length
            if simulator.step(torch.zeros(shape, device=self.device))[2].all():
                self._has_stepped = False
                return
        raise ValueError(
            "This VecEnv cannot start new episodes: it has no reset method, and no time limit in "
            "episode_length_buf. Give it either, or go on with rollout(auto_reset=False)."
        )


def _space_like(value: Any) -> spaces.Space[Any]:
    if not isinstance(value, Tensor):
        return spaces.Dict([(name, _space_like(part)) for name, part in value.items()])
    return widest_box(value.shape[1:], value.dtype)


_BY_PACKAGE: dict[str, type[Adapter]] = {
    "isaaclab": _IsaacLab,
    "mjlab": _Mjlab,
    "mani_skill": _ManiSkill,
}


def adapter_for(simulator: Any, mode: AutoresetMode | str | None) -> Adapter:
    """Return the adapter for a simulator. Subclasses and wrappers of a known one count as it."""
    inner = unwrapped(simulator)
    if is_from("vmas", inner):
        raise TypeError("A VMAS env has several agents. Use VmasEnv(scenario, num_envs).")
    cls = next(
        (known for package, known in _BY_PACKAGE.items() if is_from(package, inner)), Adapter
    )
    if _is_rsl_rl(simulator):
        cls = _RslRl
    elif isinstance(inner, (SyncVectorEnv, AsyncVectorEnv)):  # Inside NumpyToTorch.
        cls = IndexedAdapter
    return cls(simulator, None if mode is None else as_mode(mode))


def is_tensor_batch(simulator: Any) -> bool:
    """Whether this is a batched tensor simulator that could not run on NumPy arrays."""
    if isinstance(simulator, VectorEnv):
        return is_from("mani_skill", unwrapped(simulator))
    inner = unwrapped(simulator)
    is_batch = hasattr(inner, "num_envs") and hasattr(inner, "device")
    if isinstance(simulator, gym.Env):  # ManiSkill has a wrapper for one env of NumPy arrays.
        return is_batch and (inner.num_envs > 1 or is_from("isaaclab", inner))
    return is_batch or _is_rsl_rl(simulator)


def _is_rsl_rl(simulator: Any) -> bool:
    return hasattr(simulator, "get_observations") and hasattr(simulator, "num_actions")


def as_mode(mode: Any) -> AutoresetMode:
    """Return the mode of a member of ``AutoresetMode``, of its name or of its value."""
    for known in AutoresetMode:
        if mode is known or str(mode).replace("_", "").lower() == known.value.lower():
            return known
    raise ValueError(
        f"autoreset_mode must be one of {[known.name for known in AutoresetMode]} of "
        f"gymnasium.vector.AutoresetMode, but got {mode!r}."
    )


def _same_step_if(resets_itself: bool) -> AutoresetMode:
    return AutoresetMode.SAME_STEP if resets_itself else AutoresetMode.DISABLED


def unwrapped(simulator: Any) -> Any:
    return getattr(simulator, "unwrapped", simulator)


def _indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(-1)
