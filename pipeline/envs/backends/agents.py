"""What all simulators with several agents have in common. Each agent is a row of the batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.arguments import check_bool
from pipeline.arrays import library_of
from pipeline.arrays.values import Array
from pipeline.keys import AGENT_ID, Key
from pipeline.specs import OneHot, TensorSpec


@dataclass(frozen=True)
class AgentOptions:
    """What a transform cannot supply, because it sees one row and knows nothing of the others."""

    state: bool = False
    agent_id: bool = False
    team_reward: str | None = None

    def __post_init__(self) -> None:
        check_bool("state", self.state)
        check_bool("agent_id", self.agent_id)
        if self.team_reward not in (None, "sum", "mean"):
            raise ValueError(f'team_reward must be "sum" or "mean", but got {self.team_reward!r}.')

    def id_spec(self, agents: int) -> dict[Key, TensorSpec]:
        return {AGENT_ID: OneHot(agents, dtype=torch.int64)} if self.agent_id else {}

    def shared(self, rewards: Array) -> Array:
        """Return the rewards of the agents along the last dimension, as each is to get them."""
        if self.team_reward is None:
            return rewards
        team = rewards.sum(-1) if self.team_reward == "sum" else rewards.mean(-1)
        return team[..., None] + library_of(rewards).zeros_like(rewards)


def common_space(kind: str, by_agent: Mapping[Any, Any], advice: str) -> Any:
    """Return the one space that all agents have. ``kind`` and ``advice`` are for the error."""
    if not by_agent:
        raise ValueError("The env has no agents.")
    (first, space), *others = by_agent.items()
    for name, other in others:
        if other != space:
            raise ValueError(
                f"All agents need the same {kind} space, but {first!r} has {space} and {name!r} "
                f"has {other}. {advice}"
            )
    return space
