"""Gymnasium envs as envs of this library."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.envs.backends.adapters.array_simulators import USE_TENSOR_ENV, array_adapter_for
from pipeline.envs.backends.adapters.atari_ids import is_atari, vector_defaults
from pipeline.envs.backends.adapters.protocol import Value
from pipeline.envs.backends.adapters.tensor_simulators import is_tensor_batch
from pipeline.envs.backends.array_reading import Reading
from pipeline.envs.backends.array_vector import ArrayVectorSource
from pipeline.envs.backends.attributes import is_from
from pipeline.envs.backends.extras import InfoKeys
from pipeline.envs.backends.old_api import THE_WAY_OVER, refuse_step
from pipeline.envs.backends.single import SingleSource
from pipeline.envs.backends.source import OneSimulator
from pipeline.envs.base import EnvBase
from pipeline.envs.core import Core
from pipeline.errors import missing_extra
from pipeline.keys import Key
from pipeline.specs.spec import Device, as_device

_EXTRAS = {"mujoco": "mujoco", "imageio": "mujoco", "pygame": "render"}  # By what they install.


class GymWrapper(EnvBase):
    """A Gymnasium ``Env``, or a ``VectorEnv`` in any autoreset mode.

    A Dict observation space gives its own nested keys, and any other goes under
    ``"observation"``. A Tuple nests under ``"0"``, ``"1"`` and so on. Discrete values count from
    zero, whatever the space's ``start``. Actions are clamped to the bounds of a Box. If the env has
    an ``action_masks()`` method, its result is the observation ``"action_mask"``.

    Args:
        device: Where the returned tensors are.
        categorical_action_encoding: If false, Discrete actions and observations are one-hots.
        info_keys: Entries of ``info`` to add as observations, with zeros where one is missing. A
            list takes their specs from a trial reset. Single numbers become float64, because an int
            at the reset may be a float later. A mapping, such as ``{"cost": Unbounded(())}``, gives
            the spec of each for one env.
        from_pixels: Add the rendered frame as ``"pixels"``, uint8 of shape ``[H, W, C]``.
        frame_skip: Repeat each action this often, summing the rewards.
        can_reset_rows: Whether a vector env honours ``reset_mask``. By default, true only for
            Gymnasium's ``SyncVectorEnv`` and ``AsyncVectorEnv`` and for ALE's and EnvPool's.
        autoreset_mode: How a vector env resets ended episodes, if its ``metadata`` does not say.
        observation_keys: Keep only these entries, or branches, of a Dict observation space.
        reward_vector_size: For an env whose reward is a vector of this length. That becomes the
            observation ``"reward_vector"``, and the reward its sum; see ``LineariseRewards``.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any],
        *,
        device: Device = None,
        categorical_action_encoding: bool = True,
        info_keys: InfoKeys = None,
        from_pixels: bool = False,
        frame_skip: int = 1,
        can_reset_rows: bool | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        observation_keys: Key | Iterable[Key] | None = None,
        reward_vector_size: int | None = None,
    ) -> None:
        as_count("frame_skip", frame_skip)
        if is_tensor_batch(env):
            raise TypeError(f"The {type(env).__name__} takes and gives tensors. {USE_TENSOR_ENV}")
        one_hot = not categorical_action_encoding
        reading = Reading(one_hot, info_keys, from_pixels, observation_keys, reward_vector_size)
        place = None if device is None else as_device(device)
        self._source: OneSimulator
        with _naming_extras(f"The env {env}"):
            if isinstance(env, gym.vector.VectorEnv):
                if frame_skip > 1:
                    raise ValueError(
                        "A vector env cannot repeat actions for single rows. Use "
                        "GymEnv(id, num_envs=..., frame_skip=...) or a SerialEnv."
                    )
                adapter = array_adapter_for(env, autoreset_mode)
                self._source = ArrayVectorSource(adapter, reading, can_reset_rows, place)
            elif isinstance(env, gym.Env):
                if autoreset_mode is not None or can_reset_rows is not None:
                    raise ValueError(
                        f"autoreset_mode and can_reset_rows describe a vector env, and {env} is a "
                        "single one. Leave them out."
                    )
                skipping = _FrameSkip(env, frame_skip) if frame_skip > 1 else env
                self._source = SingleSource(skipping, reading, place)
            elif is_from("pettingzoo", env):
                raise TypeError(f"{env} has several agents. Use PettingZooEnv(n, make_env).")
            elif is_from("gym", env):
                raise TypeError(f"{env} is an env of the old Gym API. {THE_WAY_OVER}")
            else:
                raise TypeError(
                    f"GymWrapper takes a Gymnasium Env or VectorEnv, but got {env!r}. To make one "
                    "from its id, use GymEnv."
                )
        super().__init__(Core(self._source))

    def __repr__(self) -> str:
        env = self._source.simulator
        name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        batch = f", batch_size={tuple(self.batch_size)}" if self.batch_size else ""
        return f"{type(self).__name__}({name}{batch})"


class GymEnv(GymWrapper):
    """A Gymnasium env made from its id. Other keyword arguments go to ``gymnasium.make``.

    Args:
        num_envs: Make a vector env with ``gymnasium.make_vec``, the native one if there is one.
            ALE's shrinks and stacks frames. Its rewards and starts are the bare game's, unless you
            pass ``reward_clipping``, ``noop_max`` or ``use_fire_reset``.
        frame_skip: Repeat each action this often. For Atari it replaces the env's own skip.

    The remaining arguments are those of ``GymWrapper``.

    >>> GymEnv("CartPole-v1").rollout(3)["next", "observation"].shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        id: str,
        device: Device = None,
        *,
        num_envs: int | None = None,
        categorical_action_encoding: bool = True,
        info_keys: InfoKeys = None,
        from_pixels: bool = False,
        frame_skip: int | None = None,
        observation_keys: Key | Iterable[Key] | None = None,
        reward_vector_size: int | None = None,
        **make_kwargs: Any,
    ) -> None:
        if from_pixels:
            make_kwargs.setdefault("render_mode", "rgb_array")
        if frame_skip is not None:
            as_count("frame_skip", frame_skip)
            if is_atari(id):
                make_kwargs["frameskip"], frame_skip = frame_skip, None
        if num_envs is not None and (from_pixels or (frame_skip or 1) > 1):
            # Native vector envs neither repeat actions nor all render.
            make_kwargs.setdefault("vectorization_mode", "sync")
            if frame_skip is not None:
                wrappers = make_kwargs.get("wrappers") or ()
                make_kwargs["wrappers"] = [
                    *wrappers,
                    functools.partial(_FrameSkip, count=frame_skip),
                ]
            frame_skip = None
        if num_envs is not None:
            make_kwargs = vector_defaults(id, make_kwargs.get("vectorization_mode")) | make_kwargs
        env = make_simulator(id, num_envs, **make_kwargs)
        try:
            super().__init__(
                env,
                device=device,
                categorical_action_encoding=categorical_action_encoding,
                info_keys=info_keys,
                from_pixels=from_pixels,
                frame_skip=frame_skip or 1,
                observation_keys=observation_keys,
                reward_vector_size=reward_vector_size,
            )
        except BaseException:
            env.close()
            raise


def make_simulator(id: str, num_envs: int | None, **kwargs: Any) -> Any:
    is_atari(id)  # It checks the id, and registers ALE's envs.
    if num_envs is not None:
        as_count("num_envs", num_envs, limit=limits.ROWS)
    with _naming_extras(f"The env {id}"):
        return gym.make(id, **kwargs) if num_envs is None else gym.make_vec(id, num_envs, **kwargs)


@contextlib.contextmanager
def _naming_extras(feature: str) -> Iterator[None]:
    try:
        yield
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        # Gymnasium raises its own error from the one that names the module.
        missing = error if isinstance(error, ImportError) else error.__cause__
        package = (getattr(missing, "name", None) or "").partition(".")[0]
        if package in _EXTRAS:
            raise missing_extra(_EXTRAS[package], feature) from error
        raise


class _FrameSkip(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Value) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        for _ in range(self._count):
            results = self.env.step(action)
            if len(results) != 5:
                refuse_step(results)
            observation, reward, terminated, truncated, info = results
            total = total + np.asarray(reward, np.float64)[()]
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
