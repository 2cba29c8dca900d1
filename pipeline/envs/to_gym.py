"""Envs of this library as Gymnasium envs."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate
from tensordict import TensorDictBase

from pipeline.arrays import NUMPY_DTYPES
from pipeline.envs import stepper
from pipeline.envs.base import EnvBase, core_of
from pipeline.envs.core import Options
from pipeline.envs.infos import Info, batched_info, info_rows
from pipeline.envs.layout import Layout
from pipeline.keys import DONE, NEXT, REWARD, TERMINATED, TRUNCATED, Key, join
from pipeline.specs import Binary, Categorical, Composite, MultiCategorical, OneHot, TensorSpec
from pipeline.specs.spec import bounds_of


def to_gymnasium(env: EnvBase) -> Any:
    """Return a ``gymnasium.Env`` that steps ``env``, or a ``VectorEnv`` if it is a batch.

    One observation gives its own space and several give a nested Dict, and likewise for actions.
    The spaces follow edits of the chain, and the simulators' ``info`` comes through. A vector env
    is in ``SAME_STEP`` mode, with ``info["final_obs"]``, unless ``env`` has filler steps, in which
    case it is in ``NEXT_STEP``.

    >>> from pipeline.envs import GymEnv
    >>> to_gymnasium(GymEnv("CartPole-v1")).action_space
    Discrete(2)
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an env of this library, but got {env!r}.")
    if len(env.batch_size) > 1:
        raise ValueError(f"A VectorEnv has one batch dimension, but the env has {env.batch_size}.")
    return _VectorEnv(env) if env.batch_size else _Env(env)


class _Side:
    """The observations or the actions, as one space."""

    def __init__(self, layout: Layout, keys: list[Key], is_action: bool) -> None:
        if not keys:
            raise ValueError("A Gymnasium env needs an observation, but the chain leaves none.")
        self._is_action = is_action
        self._root: Any = keys[0] if len(keys) == 1 else ()
        self._specs = Composite({key: layout.specs[key] for key in keys})
        if is_action and len(self._specs) == 1:
            self._root = next(iter(self._specs))
        self._spec = self._specs[self._root] if self._root else self._specs
        self.space = self._space(self._spec)
        self.batched = batch_space(self.space, layout.batch[0]) if layout.batch else self.space

    def _space(self, spec: Any) -> spaces.Space[Any]:
        if isinstance(spec, Composite):
            return spaces.Dict({name: self._space(part) for name, part in spec.items()})  # type: ignore[misc]
        if isinstance(spec, OneHot) and self._is_action:
            spec = Categorical(spec.n, spec.shape[:-1])
        if isinstance(spec, Categorical) and not spec.shape:
            return spaces.Discrete(spec.n)
        bits = isinstance(spec, Binary) or spec.dtype == torch.bool
        if bits and spec.shape and not spec.dtype.is_floating_point:
            return spaces.MultiBinary(spec.shape[0] if spec.ndim == 1 else list(spec.shape))
        bounds = bounds_of(spec)
        if isinstance(spec, (Categorical, MultiCategorical)) and spec.shape and bounds:
            return spaces.MultiDiscrete(bounds[1].long().numpy() + 1)
        return _box(spec)

    def read(self, data: TensorDictBase) -> Any:
        return _as_value(data[self._root] if self._root else data, self.batched)

    def write(self, data: TensorDictBase, value: Any, spec: Any = None, key: Any = None) -> None:
        if spec is None:
            spec, key = self._spec, self._root
        if isinstance(spec, Composite):
            for name, part in spec.items():
                self.write(data, value[name], part, join(key, name))
            return
        action = torch.as_tensor(np.array(value))
        if isinstance(spec, OneHot):
            action = action[..., None] == torch.arange(spec.n)
        data.set(key, action)


def _box(spec: TensorSpec) -> spaces.Box:
    dtype = NUMPY_DTYPES.get(spec.dtype, np.dtype(np.float32))
    bounds, shape = bounds_of(spec), tuple(spec.shape)
    if bounds is not None:
        low, high = (
            (b if spec.dtype in NUMPY_DTYPES else b.float()).numpy().copy() for b in bounds
        )
        return spaces.Box(low, high, shape, dtype.type)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(*limits, shape, dtype.type)


def _as_value(data: Any, space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _as_value(data[name], part) for name, part in space.items()}
    tensor = data if data.dtype in NUMPY_DTYPES else data.float()
    array = tensor.cpu().numpy().astype(space.dtype, copy=False)
    return array[()] if isinstance(space, spaces.Discrete) else array


class _Bridge:
    """What the single and the vector env share."""

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self._layout: Layout | None = None
        self.metadata: dict[str, Any] = {"render_modes": []}
        self.render_mode: str | None = None
        with contextlib.suppress(AttributeError):
            mode, metadata = (_first(env.get_attr(name)) for name in ("render_mode", "metadata"))
            if mode is not None:
                self.render_mode = mode
                self.metadata = {"render_modes": [mode], "render_fps": metadata.get("render_fps")}
        self._sides()

    def _sides(self) -> tuple[_Side, _Side]:
        layout = core_of(self._env).layout
        # Spaces are kept while the specs are, because each holds its own random state.
        if self._layout is None or (layout is not self._layout and layout.difference(self._layout)):
            self._observations = _Side(layout, layout.specs.observation_keys, False)
            self._actions = _Side(layout, layout.action_keys, True)
        self._layout = layout
        return self._observations, self._actions

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self._sides()[0].batched

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self._sides()[1].batched

    def _with_action(self, action: Any) -> TensorDictBase:
        data = self._env.observe()
        self._sides()[1].write(data, action)
        return data

    def render(self) -> Any:
        return None if self.render_mode is None else self._env.call("render")


def _first(value: Any) -> Any:
    return _first(value[0]) if isinstance(value, list) else value


class _Env(_Bridge, gym.Env[Any, Any]):  # type: ignore[override]
    def reset(
        self, *, seed: int | None = None, options: Options = None
    ) -> tuple[Any, dict[str, Any]]:
        gym.Env.reset(self, seed=seed)
        root = self._env.reset(seed=seed, options=options)
        return self._sides()[0].read(root), dict(core_of(self._env).last_info() or {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        after = self._env.step(self._with_action(action))[NEXT]
        outcome = float(after[REWARD]), bool(after[TERMINATED]), bool(after[TRUNCATED])
        return self._sides()[0].read(after), *outcome, dict(core_of(self._env).last_info() or {})

    def close(self) -> None:
        self._env.close()


class _VectorEnv(_Bridge, gym.vector.VectorEnv[Any, Any, Any]):  # type: ignore[override]
    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self.num_envs = env.batch_size[0]
        fillers = core_of(env).layout.fillers
        self.metadata["autoreset_mode"] = (
            AutoresetMode.NEXT_STEP if fillers else AutoresetMode.SAME_STEP
        )

    @property
    def single_observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return self._sides()[0].space

    @property
    def single_action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return self._sides()[1].space

    def reset(
        self, *, seed: int | None = None, options: Options = None
    ) -> tuple[Any, dict[str, Any]]:
        rest = dict(options or {})
        mask: Any = {"_reset": rest.pop("reset_mask", None)}
        root = self._env.reset(mask, seed=seed, options=rest or None)
        gym.vector.VectorEnv.reset(self, seed=seed)
        chosen = np.ravel(mask["_reset"]) if mask["_reset"] is not None else [True] * self.num_envs
        rows = [row if is_reset else {} for row, is_reset in zip(self._infos(), chosen)]
        return self._sides()[0].read(root), batched_info([_without_final(row) for row in rows])

    def _infos(self) -> list[Info]:
        return info_rows(core_of(self._env).last_info(), self.num_envs)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        after, side = self._env.step(self._with_action(actions))[NEXT], self._sides()[0]
        rows = self._infos()
        stepper.reset_ended(core_of(self._env))
        reward, terminated, truncated, done = (
            after[key][:, 0].cpu().numpy() for key in (REWARD, TERMINATED, TRUNCATED, DONE)
        )
        extra: Info = {}
        if done.any() and self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP:
            final = np.full(self.num_envs, None)
            for row, observation in enumerate(iterate(side.batched, side.read(after))):
                final[row] = observation if done[row] else None
            # A simulator that has reset a row by itself has put its last info under "final_info".
            last: list[Info] = [
                row.get("final_info", row) if ended else {} for row, ended in zip(rows, done)
            ]
            rows = [new if ended else row for row, new, ended in zip(rows, self._infos(), done)]
            extra = {"final_obs": final, "_final_obs": done}
            extra |= {"final_info": batched_info(last), "_final_info": done.copy()}
        info = batched_info([_without_final(row) for row in rows]) | extra
        return (
            side.read(self._env.observe()),
            reward.astype(np.float64),
            terminated,
            truncated,
            info,
        )

    def close_extras(self, **kwargs: Any) -> None:
        self._env.close()


def _without_final(info: Info) -> Info:
    return {name: value for name, value in info.items() if name != "final_info"}
