"""Adapters for Isaac Lab, mjlab and ManiSkill, and the choice of one for any tensor simulator.

None of them is imported: each is known by the package of its class, or by its methods.
"""

from __future__ import annotations

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from pipeline.arrays import where
from pipeline.envs.backends.adapters.protocol import (
    Reset,
    Seed,
    Space,
    TensorAdapter,
    Value,
    split_mask,
)
from pipeline.envs.backends.adapters.vec_envs import PlaygroundAdapter, VecEnvAdapter, is_vec_env
from pipeline.envs.backends.attributes import Simulator, is_from, unwrapped
from pipeline.envs.backends.normalisers import layers_around
from pipeline.envs.infos import Info
from pipeline.envs.source import Options


class _OfSingleEnvs(TensorAdapter):
    """Gymnasium's own vector envs, inside ``NumpyToTorch``."""

    takes_empty_reset = False


class _ByIndices(TensorAdapter):
    """Isaac Lab, or mjlab, which follows it. They reset rows by ``reset(env_ids=)``."""

    takes_empty_reset = False

    def step(self, action: Value) -> tuple[Value, ...]:
        """They leave it to a wrapper to treat the time limit of a finite horizon as the end."""
        observation, reward, terminated, truncated, extras = super().step(action)
        if getattr(unwrapped(self.simulator).cfg, "is_finite_horizon", False):
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        return observation, reward, terminated, truncated, extras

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
        manager = getattr(unwrapped(simulator), "observation_manager", None)  # None if direct.
        groups = getattr(manager, "_group_obs_term_history_buffer", None)
        self.resets_rows = groups is not None and not _has_filters(manager)
        self._histories = [each for terms in (groups or {}).values() for each in terms.values()]

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        """It appends to the history of every row, so those that go on get theirs back."""
        mask = split_mask(options)[0]
        earlier = [] if mask is None else [each.buffer.clone() for each in self._histories]
        result = super().reset(seed=seed, options=options)
        for history, old in zip(self._histories, earlier):
            for frame in where(mask[:, None], history.buffer, old).unbind(1):
                history.append(frame)
        return result

    def _own_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def _taker_of_ids(self) -> Simulator:
        return unwrapped(self.simulator)  # Gymnasium's wrappers do not pass env_ids on.


def _has_filters(manager: Value) -> bool:
    """Any reset feeds all rows to a modifier with a state, and that cannot be taken back."""
    terms = [
        each for group in getattr(manager, "_group_obs_term_cfgs", {}).values() for each in group
    ]
    return any(hasattr(each.func, "reset") for term in terms for each in term.modifiers or ())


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

    def step(self, action: Value) -> tuple[Value, ...]:
        """Once any row has ended, its wrapper gives the info of a reset for all of them."""
        *results, info = super().step(action)
        if "final_info" in info:
            info = _completed(info, info["final_info"], running=~info["_final_info"])
            info.pop("_elapsed_steps", None)  # They are the done flags, and no mask of presence.
        return *results, info


def _completed(of_reset: Info, of_step: Info, running: Tensor) -> dict[str, Value]:
    """Add the entries that only a step has, for the rows that were not reset."""
    info = dict(of_reset)
    for name, value in of_step.items():
        if isinstance(value, dict):
            info[name] = _completed(info.get(name, {}), value, running)
        elif name not in info:
            info |= {name: value, f"_{name}": running}
    return info


_BY_PACKAGE: dict[str, type[TensorAdapter]] = {
    "isaaclab": _IsaacLab,
    "mjlab": _Mjlab,
    "mani_skill": _ManiSkill,
}


def tensor_adapter_for(simulator: Simulator, mode: AutoresetMode | str | None) -> TensorAdapter:
    """Return the adapter for a simulator. Subclasses and wrappers of a known one count as it."""
    if isinstance(simulator, TensorAdapter):
        return simulator
    inner = unwrapped(simulator)
    if is_from("vmas", inner):
        raise TypeError("A VMAS env has several agents. Use VmasEnv(scenario, num_envs).")
    cls = next(
        (known for package, known in _BY_PACKAGE.items() if is_from(package, inner)), TensorAdapter
    )
    if is_vec_env(simulator):
        cls = PlaygroundAdapter if is_from("mujoco_playground", simulator) else VecEnvAdapter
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
    return is_batch or is_vec_env(simulator)


def _same_step_if(resets_itself: bool) -> AutoresetMode:
    return AutoresetMode.SAME_STEP if resets_itself else AutoresetMode.DISABLED


def _indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(-1)
