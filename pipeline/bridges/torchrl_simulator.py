"""A TorchRL env as a simulator of tensors."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data as theirs
from torchrl import envs

from pipeline.arrays.checks import Fault, require
from pipeline.envs.backends.adapters.protocol import (
    Reset,
    Seed,
    Space,
    TensorAdapter,
    Value,
    split_mask,
)
from pipeline.envs.backends.attributes import reach
from pipeline.envs.backends.spaces import widest_box
from pipeline.envs.source import Options
from pipeline.keys import DONE, NEXT, TERMINATED, TRUNCATED, Frame, Key, flatten, join, nest, path

_ONE_HOTS = (theirs.OneHot, theirs.MultiOneHot)
_RESETTING = ("AutoResetTransform", "VecGymEnvTransform")
_LEAVES_EARLY = Fault(
    ValueError, "An agent has ended while its world goes on. For such worlds, use PettingZooEnv."
)


class _Closable:
    """An env of TorchRL answers to any name, so it is kept from those who look for one."""

    def __init__(self, env: envs.EnvBase) -> None:
        self.close = functools.partial(env.close, raise_if_closed=False)


class TorchRLAdapter(TensorAdapter):
    """It holds the env's root, since a stateless env keeps its state there."""

    takes_empty_reset = False
    last_observation_switch = (
        "TorchRL loses it in an env that resets itself, so wrap that in GymWrapper or TensorEnv."
    )
    _root: TensorDictBase

    def __init__(self, simulator: envs.EnvBase) -> None:
        if not isinstance(simulator, envs.EnvBase):
            raise TypeError(f"from_torchrl takes an env of TorchRL, but got {simulator!r:.80}.")
        if isinstance(simulator.full_observation_spec, theirs.StackedComposite):
            raise ValueError("The envs of the batch differ in their specs, which no chain takes.")
        self._reward, *others = simulator.reward_keys
        if others:
            raise ValueError(
                f"The env has the rewards {simulator.reward_keys}, and a chain takes one. "
                "Put all agents into one group, or join the rewards with a transform of TorchRL's."
            )
        self._group, rewards = path(self._reward)[:-1], simulator.full_reward_spec
        self._shape = tuple((rewards[self._group] if self._group else rewards).shape)
        if len(self._shape) > len(simulator.batch_size):
            names = vars(_innermost(simulator)).get("group_map", {}).get(self._group[-1])
            self.agent_names = tuple(names or (f"agent_{i}" for i in range(self._shape[-1])))
        self._observed = dict(simulator.full_observation_spec.items(True, True))
        self._actions = dict(simulator.full_action_spec.items(True, True))
        if (*self._group, "mask") in self._observed:
            raise ValueError("Not all agents act in each step. For such worlds, use PettingZooEnv.")
        # A batch of envs shows the transforms inside it only in print.
        resets_itself = any(name in repr(simulator) for name in _RESETTING)
        self._env = simulator
        super().__init__(_Closable(simulator), "SAME_STEP" if resets_itself else "DISABLED")

    @property
    def batch(self) -> tuple[int, ...]:
        return self._shape

    def _attribute(self, name: str) -> Any:
        return int(np.prod(self._shape)) if name == "num_envs" else getattr(self._env, name)

    def reach(self, verb: str, name: str, argument: object) -> object:
        if isinstance(_innermost(self._env), (envs.SerialEnv, envs.ParallelEnv)):
            raise AttributeError(
                f"{name!r} cannot be reached inside a batch of TorchRL's. Put from_torchrl inside "
                "a SerialEnv or a ParallelEnv of this library."
            )
        return reach(self._env, verb, name, argument)

    def _own_device(self) -> torch.device | str:
        return self._env.full_reward_spec[self._reward].device or "cpu"

    def _spaces(self) -> tuple[Space, Space]:
        observed, actions = (
            {self._lifted(key): _space(spec, self._batch_dims(key)) for key, spec in each.items()}
            for each in (self._observed, self._actions)
        )
        if len(observed) < len(self._observed):
            raise ValueError(f"Without the group's name, two of {list(self._observed)} are alike.")
        return _nested(observed), _nested(actions) if len(actions) > 1 else actions.popitem()[1]

    def _is_in_group(self, key: Key) -> bool:
        return path(key)[: len(self._group)] == self._group

    def _lifted(self, key: Key) -> Key:
        return join(path(key)[len(self._group) :]) if self._is_in_group(key) else key

    def _batch_dims(self, key: Key) -> int:
        return len(self._shape if self._is_in_group(key) else self._env.batch_size)

    def _by_row(self, data: TensorDictBase, key: Key) -> Tensor:
        """Each agent gets what its whole world has."""
        value, dims = data[key], self._batch_dims(key)
        if dims == len(self._shape):
            return value
        return value.unsqueeze(dims).expand(*self._shape, *value.shape[dims:])

    def _observation(self, data: TensorDictBase) -> Value:
        frame: Frame = {}
        for key, spec in self._observed.items():
            if not isinstance(spec, theirs.NonTensor):
                value = self._by_row(data, key)
                is_one_hot = isinstance(spec, _ONE_HOTS)
                frame[self._lifted(key)] = (
                    spec.to_categorical(value, False) if is_one_hot else value
                )
        return nest(frame, self._shape)

    def _flag(self, data: TensorDictBase, name: str) -> Tensor:
        """Return the world's flag, or else the group's."""
        key = name if DONE in data else join(self._group, name)
        if key not in data:
            return torch.zeros(self._shape, dtype=torch.bool, device=self.device)
        return self._by_row(data, key).reshape(self._shape)

    def step(self, action: Value) -> tuple[Value, ...]:
        given = flatten(action) if len(self._actions) > 1 else {}
        for key, spec in self._actions.items():
            value = given[self._lifted(key)] if given else action
            if isinstance(spec, _ONE_HOTS):
                value = spec.to_categorical_spec().to_one_hot(value, False)
            self._root.set(key, value.to(spec.dtype))
        if self.mode is AutoresetMode.SAME_STEP:
            transition, self._root = self._env.step_and_maybe_reset(self._root)
        else:
            transition = self._env.step(self._root)
            self._root = self._env.step_mdp(transition)
        after = transition[NEXT]
        done, terminated = self._flag(after, DONE), self._flag(after, TERMINATED)
        if self.agent_names and (own := after.get(join(self._group, DONE), None)) is not None:
            require(own.reshape(*self._shape, 1) == done[..., None], _LEAVES_EARLY)
        truncated = self._flag(after, TRUNCATED) | (done & ~terminated)
        return self._observation(self._root), after[self._reward], terminated, truncated, {}

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        mask, options = split_mask(options)
        if seed is not None:
            self._env.set_seed(seed)
        if mask is None or mask.all():
            self._root = self._env.reset(**options or {})
            return self._observation(self._root), {}
        worlds = mask[..., 0] if self.agent_names else mask
        for key in self._env.done_keys:
            shape = self._root[key].shape
            column = worlds.reshape(*worlds.shape, *[1] * (len(shape) - worlds.ndim))
            self._root.set(key, column.expand(shape).clone())
        self._root = self._env.maybe_reset(self._root).exclude(*self._env.reset_keys)
        return self._observation(self._root), {}


def _innermost(env: envs.EnvBase) -> envs.EnvBase:
    return _innermost(env.base_env) if isinstance(env, envs.TransformedEnv) else env


def _space(spec: Any, batch_dims: int) -> Space:
    """Return that of one row. Where rows have bounds of their own, it has the widest."""
    if isinstance(spec, theirs.NonTensor):
        return spaces.Text(1)  # Its refusal tells how to leave it out.
    if isinstance(spec, theirs.Stacked) or -1 in spec.shape:
        raise ValueError(f"Each entry needs one spec for all rows, but the env has {spec}.")
    if isinstance(spec, _ONE_HOTS):
        spec = spec.to_categorical_spec()
    shape = tuple(spec.shape[batch_dims:])

    def rows_of(values: Tensor) -> np.ndarray:
        return values.expand(spec.shape).reshape(-1, *shape).numpy(force=True)

    if isinstance(spec, theirs.Binary) and spec.dtype != torch.bool:
        return spaces.MultiBinary(shape)
    if isinstance(spec, theirs.MultiCategorical):
        return spaces.MultiDiscrete(rows_of(spec.nvec).max(0))
    if isinstance(spec, theirs.Categorical) and spec.dtype != torch.bool:
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    if isinstance(spec, theirs.Bounded):
        low, high = rows_of(spec.space.low), rows_of(spec.space.high)
        return spaces.Box(np.asarray(low.min(0)), np.asarray(high.max(0)), shape, low.dtype.type)
    return widest_box(shape, spec.dtype)


def _nested(leaves: dict[Key, Space]) -> spaces.Dict:
    parts: dict[str, Space] = {}
    for name in dict.fromkeys(path(key)[0] for key in leaves):
        below = {
            join(path(k)[1:]): x for k, x in leaves.items() if k != name and path(k)[0] == name
        }
        parts[name] = _nested(below) if below else leaves[name]
    return spaces.Dict(list(parts.items()))
