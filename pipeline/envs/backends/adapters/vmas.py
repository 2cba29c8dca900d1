"""The VMAS simulator, whose worlds and agents are all in tensors."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.envs.backends.adapters.protocol import (
    Reset,
    Seed,
    Space,
    TensorAdapter,
    Value,
    split_mask,
)
from pipeline.envs.backends.agents import AgentOptions, common_space
from pipeline.envs.backends.attributes import Simulator
from pipeline.envs.backends.extras import InfoKeys
from pipeline.envs.backends.tensor import TensorSource
from pipeline.envs.base import EnvBase
from pipeline.envs.core import Core
from pipeline.envs.source import Options
from pipeline.errors import import_extra
from pipeline.keys import AGENT_ID, STATE, flatten
from pipeline.seeds import device_states, keeping_globals, set_device_states
from pipeline.specs import Unbounded
from pipeline.specs.spec import Device, as_device

_PADDING = "Pad the smaller one in a subclass of the scenario."
_FIXED = {"terminated_truncated": True, "dict_spaces": False, "wrapper": None}


class VmasEnv(EnvBase):
    """A VMAS scenario with the batch shape ``[num_envs, agents]``, on any device.

    All agents need the same spaces, and end their episodes together. Actions beyond their bounds
    are clamped. It needs the ``vmas`` extra.

    Args:
        scenario: The name of one of VMAS's scenarios, or a ``BaseScenario``.
        state: Give each agent the observations of all, end to end, as ``"state"``.
        agent_id, team_reward, info_keys: As for ``PettingZooEnv``.
        make_kwargs: For ``vmas.make_env`` and the scenario, such as ``max_steps`` or ``n_agents``.

    >>> env = VmasEnv("navigation", 8, n_agents=3, max_steps=100)
    >>> env.rollout(5)["action"].shape
    torch.Size([8, 3, 5, 2])
    """

    def __init__(
        self,
        scenario: str | object,
        num_envs: int,
        device: Device = "cpu",
        *,
        state: bool = False,
        agent_id: bool = False,
        team_reward: Literal["sum", "mean"] | None = None,
        info_keys: InfoKeys = None,
        **make_kwargs: Any,
    ) -> None:
        options = AgentOptions(state, agent_id, team_reward)
        as_count("num_envs", num_envs, limit=limits.ROWS)
        if taken := [name for name in (*_FIXED, "seed") if name in make_kwargs]:
            raise TypeError(f"VmasEnv takes no {taken[0]}, because it sets that itself.")
        vmas = import_extra("vmas", "vmas", "VmasEnv")
        known = [*vmas.scenarios, *vmas.debug_scenarios, *vmas.mpe_scenarios]
        if isinstance(scenario, str) and scenario not in known:
            raise ValueError(f"VMAS has no scenario {scenario!r}. It has {sorted(known)}.")
        arguments = {"clamp_actions": True, "seed": secrets.randbits(32), **make_kwargs, **_FIXED}
        device = as_device(device)
        with keeping_globals(device):
            adapter = _Vmas(vmas.make_env(scenario, num_envs, device, **arguments), options)
        super().__init__(Core(TensorSource(adapter, info_keys)))
        self._name = scenario if isinstance(scenario, str) else type(scenario).__name__

    def __repr__(self) -> str:
        return f"VmasEnv({self._name}, batch_size={tuple(self.batch_size)}, device={self.device})"


class _Vmas(TensorAdapter):
    """VMAS gives lists by agent, which become the second dimension."""

    takes_empty_reset = False

    def __init__(self, simulator: Simulator, options: AgentOptions) -> None:
        self.agent_names = tuple(agent.name for agent in simulator.agents)
        super().__init__(simulator, AutoresetMode.DISABLED)
        count, self._options = len(self.agent_names), options
        self.added = options.id_spec(count)
        if options.state:
            self.added[STATE] = Unbounded(count * spaces.flatdim(self.single_observation_space))
        self._ids = torch.eye(count, dtype=torch.int64, device=self.device).expand(*self.batch, -1)
        self._random_state = list(simulator.vmas_random_state)
        self._device_states = device_states(self.device)

    def _spaces(self) -> tuple[Space, Space]:
        def common(kind: str) -> Space:
            by_agent = map(_from_old_gym, getattr(self.simulator, f"{kind}_space").spaces)
            return common_space(kind, dict(zip(self.agent_names, by_agent)), _PADDING)

        return common("observation"), common("action")

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """VMAS shares one random state among its envs, and on a device torch's global one."""
        callers = device_states(self.device)
        self.simulator.vmas_random_state[:] = self._random_state
        set_device_states(self._device_states, self.device)
        try:
            yield
        finally:
            self._random_state = list(self.simulator.vmas_random_state)
            self._device_states = device_states(self.device)
            set_device_states(callers, self.device)

    def step(self, action: Tensor) -> tuple[Value, ...]:
        with self._own_randomness():
            seen, rewards, *flags, infos = self.simulator.step(list(action.unbind(1)))
        observation, info = self._joined(seen, infos)
        reward = self._options.shared(torch.stack(rewards, 1).reshape(self.batch))
        return observation, reward, *(flag[:, None].expand(self.batch) for flag in flags), info

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        mask, options = split_mask(options)
        if options:
            raise ValueError(f"VMAS takes no options for a reset, but got {options}.")
        simulator = self.simulator
        worlds = range(self.num_envs) if mask is None else mask[:, 0].nonzero()[:, 0].tolist()
        with self._own_randomness():
            if isinstance(seed, int):
                simulator.seed(seed % 2**32)
            if len(worlds) == self.batch[0]:
                return self._joined(*simulator.reset(return_info=True))
            for world in worlds:
                simulator.reset_at(world, return_observations=False)
            return self._joined(*simulator.get_from_scenario(True, False, True, False))

    def _joined(self, observations: Sequence[Value], infos: Sequence[Value]) -> Reset:
        observation, info = _stacked(observations), _stacked(infos)
        if self._options.agent_id:
            info[AGENT_ID] = self._ids
        if self._options.state:
            parts = [x.reshape(self.batch[0], 1, -1) for x in flatten({"": observation}).values()]
            info[STATE] = torch.cat(parts, -1).expand(*self.batch, -1)
        return observation, info


def _stacked(by_agent: Sequence[Value]) -> Value:
    """Of dicts, keep the entries that all agents have, in one shape."""
    first = by_agent[0]
    if isinstance(first, Tensor):
        return torch.stack(list(by_agent), 1) if first.ndim else torch.stack(list(by_agent))
    columns = {name: [each.get(name) for each in by_agent] for name in first}
    return {name: _stacked(values) for name, values in columns.items() if _are_alike(values)}


def _are_alike(values: Sequence[Value]) -> bool:
    kinds = {value.shape if isinstance(value, Tensor) else type(value) for value in values}
    return len(kinds) == 1 and isinstance(values[0], (Tensor, dict))


def _from_old_gym(space: Simulator) -> Space:
    if hasattr(space, "spaces"):
        return spaces.Dict([(name, _from_old_gym(part)) for name, part in space.spaces.items()])
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    return spaces.Box(space.low, space.high, dtype=space.dtype.type)
