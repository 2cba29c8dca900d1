"""One PettingZoo env, as a batch with a row for each agent that it can have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.arrays.rows import Rows
from pipeline.arrays.values import put, stack_frames
from pipeline.envs.backends.adapters.protocol import Value
from pipeline.envs.backends.agents import AgentOptions, common_space
from pipeline.envs.backends.array_reading import ArrayReader, Reading, column, flags_of
from pipeline.envs.backends.attributes import Simulator, is_from, reach
from pipeline.envs.backends.extras import InfoKeys, info_spec, wanted_specs
from pipeline.envs.backends.source import OneSimulator
from pipeline.envs.backends.spaces import check_not_observed, codec_for
from pipeline.envs.backends.turns import Turns, as_parallel, game_inside
from pipeline.envs.base import EnvBase
from pipeline.envs.core import Core
from pipeline.envs.source import Options
from pipeline.keys import AGENT_ID, FIRST, REWARD, STATE, Frame, Key
from pipeline.specs import TensorSpec
from pipeline.specs.frame import with_agents
from pipeline.specs.masks import MASK_NAMES, has_mask_name
from pipeline.specs.spec import host_zeros

_PADDING = "Pad them with SuperSuit's pad_observations_v0 and pad_action_space_v0."


class PettingZooWorld(EnvBase):
    """One of the envs in a ``PettingZooEnv``, which describes the arguments."""

    def __init__(
        self,
        env: Simulator,
        *,
        info_keys: InfoKeys = None,
        observation_keys: Key | Iterable[Key] | None = None,
        **options: Any,
    ) -> None:
        if not is_from("pettingzoo", env):
            raise TypeError(f"make_env must return a PettingZoo env, but gave {env!r}.")
        env = as_parallel(env) if hasattr(env, "agent_iter") else env
        self._world = _World(env, AgentOptions(**options), info_keys, observation_keys)
        super().__init__(Core(self._world))

    def __repr__(self) -> str:
        return f"{self._world.simulator} with the agents {list(self.agent_names)}"


class _World(OneSimulator):
    """An agent's step is a filler while it is absent, and in the step in which it joins."""

    reader: ArrayReader
    has_fillers = True
    _turns: Turns | None = None

    def __init__(
        self,
        env: Simulator,
        options: AgentOptions,
        info_keys: InfoKeys,
        observation_keys: Key | Iterable[Key] | None,
    ) -> None:
        if not hasattr(env, "possible_agents"):
            raise TypeError(f"{env} needs possible_agents, since each agent gets a row.")
        agents = self._agents = list(env.possible_agents)
        seen = common_space("observation", {x: env.observation_space(x) for x in agents}, _PADDING)
        taken = common_space("action", {x: env.action_space(x) for x in agents}, _PADDING)
        self.simulator, self._options = env, options
        reading = Reading(False, self._info_specs(seen, info_keys), False, observation_keys, None)
        reader = ArrayReader(env, (), (seen, taken), reading, has_masks=False)
        super().__init__(env, reader, (len(agents),), None)
        self._row_of = {agent: row for row, agent in enumerate(agents)}
        self._state = codec_for(_state_space(env), STATE, False) if options.state else None
        added = options.id_spec(len(agents)) | (self._state.specs if self._state else {})
        if (game := game_inside(env)) is not None:
            self._turns = Turns(game, taken, self.reader.specs.observation_keys)
            added |= self._turns.added
        check_not_observed(added, self.reader.specs)
        for key, spec in added.items():
            self.reader.specs = self.reader.specs.with_entry(key, spec)
        self.reader.specs = with_agents(self.reader.specs, [str(agent) for agent in agents])
        self._acting: list[Any] = []

    def _info_specs(self, seen: Any, info_keys: InfoKeys) -> dict[Key, TensorSpec]:
        """Learn them from a reset. A mask in the info is read without being asked for."""
        observations, infos = self._start(None)
        # In a game of turns, only the agent that is to move may have a mask.
        each = [infos.get(agent) or {} for agent in observations]
        info = {name: value for own in reversed(each) for name, value in own.items()}
        wanted = wanted_specs(info_keys)
        observes_mask = any(name in getattr(seen, "spaces", ()) for name in MASK_NAMES)
        if not observes_mask and (masks := [name for name in MASK_NAMES if name in info]):
            wanted.setdefault(masks[0], None)
        return {key: info_spec(key, spec, info, 0) for key, spec in wanted.items()}

    def _for_all(self, key: Key, values: np.ndarray, rows: list[int]) -> np.ndarray:
        """Absent agents get a real observation and may do anything, so that any code runs."""
        filler = np.ones_like(values[0]) if has_mask_name(key) else values[0]
        return put(np.repeat(filler[None], len(self._agents), 0), rows, values)

    def _start(self, options: Options) -> tuple[Any, Any]:
        result = self.simulator.reset(seed=self.next_seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise TypeError(f"reset must give observations and infos by agent, not {result!r:.80}.")
        self.next_seed = None
        return result

    def reset(self, rows: Rows, options: Options, before: Frame) -> Frame:
        observations, infos = self._start(options)
        self._acting = list(self.simulator.agents)
        if not self._acting:
            raise ValueError(f"{self.simulator} has no agents after a reset, so nothing can act.")
        frame = self._observed(self._acting, observations, infos)
        frame |= {
            k: host_zeros(self.reader.specs[k], self.batch)
            for k in (REWARD, *self.reader.actions.specs)
        }
        frame |= flags_of(~self._flags(self._acting), self._flags(()), self.batch)
        return frame | {FIRST: ~frame[FIRST]}

    def step(self, actions: Frame, before: Frame, then_reset: bool) -> Frame:
        chosen, acted = self.reader.actions.write_each(actions), self._acting
        observations, rewards, terminations, truncations, infos = self.simulator.step(
            {agent: chosen[self._row_of[agent]] for agent in self.simulator.agents}
        )
        self._acting = [
            agent
            for agent in self.simulator.agents
            if not (terminations.get(agent) or truncations.get(agent))
        ]
        present = list(dict.fromkeys([*acted, *self._acting]))
        if self._turns is not None and len(self._acting) < len(present):
            observations = observations | self._turns.seen_by_next(self.simulator)
        frame = self._observed(present, observations, infos) | actions

        truncated = self._flags(agent for agent in acted if truncations.get(agent))
        terminated = self._flags(agent for agent in acted if terminations.get(agent))
        have_left = ~(self._flags(self._acting) | truncated)
        frame |= flags_of(terminated | have_left, truncated, self.batch)

        own = column(
            REWARD, [rewards.get(agent, 0.0) for agent in acted], np.float32, (len(acted),)
        )
        frame[REWARD] = np.zeros((*self.batch, 1), np.float32)
        frame[REWARD][self._rows_of(acted), 0] = self._options.shared(own[:, 0])
        if len(acted) < len(self._agents):
            fillers = ~self._flags(acted)
            frame[FIRST] = fillers[:, None]
            frame |= {key: put(value, fillers, 0) for key, value in actions.items()}
        return frame

    def _rows_of(self, agents: Iterable[Any]) -> list[int]:
        return [self._row_of[agent] for agent in agents]

    def _flags(self, agents: Iterable[Any]) -> np.ndarray:
        """Return for each row whether its agent is one of these."""
        flags = np.zeros(self.batch, bool)
        if rows := self._rows_of(agents):
            flags[rows] = True
        return flags

    def _observed(self, present: list[Any], observations: Value, infos: Any) -> Frame:
        for agent in present:
            if agent not in self._row_of:
                raise ValueError(f"The agent {agent!r} is not in the env's possible_agents.")
            if agent not in observations:
                raise ValueError(
                    f"The env gave no observation for {agent!r}. An agent needs one when it joins, "
                    "and after each of its steps, its last one included."
                )
        self.info = [infos.get(agent) or {} for agent in self._agents]
        frame = self.reader.observations.read_each([observations[agent] for agent in present])
        if self.reader.extras is not None:
            frame |= stack_frames(
                [self.reader.extras.read(self.info[i]) for i in self._rows_of(present)]
            )
        if present != self._agents:
            rows = self._rows_of(present)
            frame = {key: self._for_all(key, values, rows) for key, values in frame.items()}
        if self._turns is not None:
            frame |= self._turns.masks(frame, self._agents)
        if self._options.agent_id:
            frame[AGENT_ID] = np.eye(len(self._agents), dtype=np.int64)
        if self._state is not None:
            frame |= self._state.read_each([self.simulator.state()] * len(self._agents))
        return frame

    def reach_simulators(self, verb: str, name: str, argument: object) -> object:
        holder = self.simulator if hasattr(self.simulator, name) else self.simulator.unwrapped
        # PettingZoo's wrappers show their env's attributes, but would keep a new value themselves.
        if verb == "set" and hasattr(self.simulator.unwrapped, name):
            holder = self.simulator.unwrapped
        return reach(holder, verb, name, argument)


def _state_space(env: Simulator) -> Any:
    if not hasattr(env, "state_space"):
        raise ValueError(
            f"state=True needs an env with state() and state_space, which {env} lacks."
        )
    return env.state_space
