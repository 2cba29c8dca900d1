"""Making the bare envs of a run, from an id or from the user's factory."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import torch

from pipeline import envs
from pipeline.arrays.values import has_float64
from pipeline.envs import EnvBase
from pipeline.envs.backends.adapters.atari_ids import is_atari
from pipeline.envs.backends.adapters.tensor_simulators import is_tensor_batch
from pipeline.envs.backends.gym import make_simulator
from pipeline.envs.backends.pettingzoo import PettingZooWorld
from pipeline.envs.batches.serial import as_env
from pipeline.envs.transformed import layers_of
from pipeline.errors import import_extra

_VMAS = "vmas/"
_FOR_THE_WORLD = ("state", "agent_id", "team_reward", "info_keys", "observation_keys")
MakeBatch = Callable[..., Any]
_FOR_THE_WRAPPER = ("info_keys", "observation_keys", "reward_vector_size")


@dataclass(frozen=True)
class EnvMaker:
    """Makes envs with ``factory(n, **kwargs)``, or without a factory from ``env_id``.

    Attributes:
        device: For a VMAS scenario, unless ``kwargs`` has one, or no env can be on it.
    """

    env_id: str
    kwargs: Mapping[str, Any] = field(repr=False)
    factory: MakeBatch | None = None
    device: str = "cpu"
    _made: list[Any] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if self.factory is not None and not callable(self.factory):
            raise TypeError(
                f"env must be a function that takes n and returns a batch of n envs, but got "
                f"{self.factory!r:.80}. Evaluating and resuming need new envs."
            )
        if "num_envs" in self.kwargs:
            raise ValueError("env_kwargs are for one env, so they cannot have num_envs. Use envs.")

    @property
    def is_atari(self) -> bool:
        return self.factory is None and is_atari(self.env_id)

    @property
    def makes_only_batches(self) -> bool:
        if self.factory is not None or vmas_scenario(self._name):
            return True
        return self._name in gym.registry and gym.registry[self._name].entry_point is None

    @property
    def is_id_with_agents(self) -> bool:
        return self.factory is None and bool(vmas_scenario(self._name) or self._pettingzoo_spec)

    @functools.cached_property
    def _pettingzoo_spec(self) -> Any:
        return pettingzoo_spec(self._name)

    @property
    def _name(self) -> str:
        """The id without its module, which is imported."""
        module, _, name = self.env_id.rpartition(":")
        if module:
            _explained(self.env_id, lambda: __import__(module))
        return name

    def smallest(self) -> envs.EnvBase:
        """Return one env, or a batch of one. For Atari, it has the preset's wrappers."""
        if self.makes_only_batches:
            return self.batch(1)
        if spec := self._pettingzoo_spec:
            return _explained(self.env_id, lambda: pettingzoo_world(spec, self.kwargs))
        make = envs.atari if self.is_atari else envs.GymEnv
        return layers_of(_explained(self.env_id, lambda: make(self.env_id, **self.kwargs)))[0]

    def batch(self, n: int, workers: int = 0, ray: bool = False) -> envs.EnvBase:
        if not self.makes_only_batches:
            one = self.smallest
            if ray:
                return envs.RayEnv(n, one, workers=workers or None)
            return envs.ParallelEnv(n, one, workers=workers) if workers else envs.SerialEnv(n, one)
        if workers or ray:
            raise ValueError(
                f"{'ray' if ray else 'workers'} cannot split {self.env_id}, which comes as a whole "
                "batch. Leave it out. A factory can return a ParallelEnv or a RayEnv."
            )
        if self.factory is not None:
            env = _wrapped(self._new(self.factory(n, **self.kwargs)))
        elif scenario := vmas_scenario(self._name):
            device = self.device if has_float64(torch.device(self.device)) else "cpu"
            options: Any = {"device": device, **self.kwargs}
            env = _explained(self.env_id, lambda: envs.VmasEnv(scenario, n, **options))
        else:
            env = _explained(self.env_id, functools.partial(self._from_vector_entry_point, n))
        if env.batch_size[: -1 if env.agent_names else None] != (n,):
            env.close()
            raise ValueError(
                f"The env factory was asked for a batch of {n} envs, but gave the batch shape "
                f"{tuple(env.batch_size)}. For single envs, return SerialEnv(n, make_env) or "
                "PettingZooEnv(n, make_env)."
            )
        return env

    def _new(self, made: Any) -> object:
        if any(made is each for each in self._made):
            raise ValueError(
                "The env factory gave the same env twice, so evaluating would disturb training. "
                "Make it build a new one, or leave out eval_every."
            )
        self._made.append(made)
        return made

    def takes(self, argument: str) -> bool:
        if self.factory is None:
            return not vmas_scenario(self._name)
        parameters = inspect.signature(self.factory).parameters.values()
        return any(each.name == argument or each.kind == each.VAR_KEYWORD for each in parameters)

    def _from_vector_entry_point(self, n: int) -> envs.EnvBase:
        own = {name: value for name, value in self.kwargs.items() if name not in _FOR_THE_WRAPPER}
        others = {name: value for name, value in self.kwargs.items() if name not in own}
        return _wrapped(make_simulator(self.env_id, n, **own), **others)


def _wrapped(made: Any, **options: Any) -> envs.EnvBase:
    is_vector = isinstance(made, gym.vector.VectorEnv)
    if is_tensor_batch(made) or (is_vector and hasattr(made, "device")):
        return envs.TensorEnv(made, **options)
    return envs.GymWrapper(made, **options) if is_vector else as_env(made)


def _explained(env_id: str, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise ValueError(
            f"Unknown env id {env_id!r}. {error} If a module registers it, import that first: "
            "pass --import MODULE, or give the id as 'module:Name-v0'."
        ) from None
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        message, found, _ = str(error).partition(" with kwargs (")
        if found:  # Gymnasium lists their values, which may hold a token.
            error.args = (f"{message}.",)
        raise ValueError(f"Cannot make the env {env_id!r}. {error}") from error


def without_module(env_id: str) -> str:
    """Drop the ``module:`` that Gymnasium would import, which no file may make us do."""
    return env_id.rpartition(":")[2]


def vmas_scenario(name: str) -> str | None:
    is_vmas = name.startswith(_VMAS) and name not in gym.registry
    return name.removeprefix(_VMAS) if is_vmas else None


def pettingzoo_spec(name: str) -> tuple[str, object] | None:
    """Return the env's kind and its entry in PettingZoo's registry, which workers need not have."""
    if name in gym.registry or importlib.util.find_spec("pettingzoo") is None:
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    known = {
        id: (kind, spec)
        for kind in ("aec", "parallel")  # An id of both kinds is taken as the second.
        for id, spec in getattr(pettingzoo, f"{kind}_registry", {}).items()
    }
    if name in known:
        return known[name]
    unversioned = name.rpartition("-v")[0] or name
    for other in known:
        if other.rpartition("-v")[0] == unversioned:
            raise ValueError(f"Unknown env id {name!r}. PettingZoo has {other!r}.")
    return None


def pettingzoo_world(entry: tuple[str, Any], kwargs: Mapping[str, Any]) -> EnvBase:
    kind, spec = entry
    own = {name: value for name, value in kwargs.items() if name not in _FOR_THE_WORLD}
    others = {name: value for name, value in kwargs.items() if name in _FOR_THE_WORLD}
    pettingzoo = import_extra("pettingzoo", "pettingzoo", f"The env {spec.id}")
    try:
        return PettingZooWorld(pettingzoo.make(kind, spec, **own), **others)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise ImportError(str(error)) from error
