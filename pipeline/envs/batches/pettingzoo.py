"""A batch of PettingZoo envs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pipeline.arguments import as_count
from pipeline.envs.backends.agents import AgentOptions
from pipeline.envs.backends.extras import InfoKeys
from pipeline.envs.backends.pettingzoo import PettingZooWorld
from pipeline.envs.base import EnvBase, core_of
from pipeline.envs.batches.parallel import ParallelEnv
from pipeline.envs.batches.serial import MakeEnv, SerialEnv, factories
from pipeline.keys import Key


class PettingZooEnv(EnvBase):
    """``n`` PettingZoo envs, with the batch shape ``[n, agents]``.

    Each agent of ``possible_agents`` is a row, and all need the same spaces. While an agent is
    absent, its root has ``valid`` false. A world resets once it has no agent left. An
    ``"action_mask"`` in the observations or in ``info`` becomes an observation. Where agents take
    turns, a step is one move, and the mask of an agent that waits allows only its first choice.

    Args:
        make_env: Returns a new parallel or AEC env; or a list of ``n`` such functions.
        workers: The processes that step the envs. With 0 they step in this one.
        state: Give each agent the world's ``state()`` as ``"state"``, for a central critic.
        agent_id: Give each agent the one-hot of its row as ``"agent_id"``, so that one policy can
            play several roles.
        team_reward: Give each agent, in place of its own reward, the ``"sum"`` or the ``"mean"`` of
            the rewards of the agents that acted in its world.
        info_keys, observation_keys: As for ``GymWrapper``, for one agent.

    >>> import mpe2, pettingzoo
    >>> env = PettingZooEnv(2, lambda: pettingzoo.make("parallel", "mpe/simple_spread-v4"))
    >>> env.agent_names, env.rollout(5)["observation"].shape
    (('agent_0', 'agent_1', 'agent_2'), torch.Size([2, 3, 5, 18]))
    """

    def __init__(
        self,
        n: int,
        make_env: MakeEnv | Sequence[MakeEnv],
        workers: int = 0,
        *,
        state: bool = False,
        agent_id: bool = False,
        team_reward: Literal["sum", "mean"] | None = None,
        info_keys: InfoKeys = None,
        observation_keys: Key | Iterable[Key] | None = None,
    ) -> None:
        options = vars(AgentOptions(state, agent_id, team_reward))
        options = options | {"info_keys": info_keys, "observation_keys": observation_keys}
        makers = [functools.partial(_world, make, options) for make in factories(n, make_env)]
        in_workers = as_count("workers", workers, least=0)
        self._worlds = ParallelEnv(n, makers, workers) if in_workers else SerialEnv(n, makers)
        super().__init__(core_of(self._worlds))

    def __getstate__(self) -> dict[str, Any]:
        # The batch comes first, so that one with workers gives its own refusal.
        return {"_worlds": self._worlds, "_core": self._core}

    def __repr__(self) -> str:
        return f"PettingZooEnv({self.batch_size[0]}, agents={list(self.agent_names)})"


def _world(make_env: MakeEnv, options: dict[str, Any]) -> EnvBase:
    return PettingZooWorld(make_env(), **options)
