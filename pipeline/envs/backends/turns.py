"""PettingZoo games in which the agents take turns, as worlds in which each step is one move.

An agent that waits is still in its episode: it sees the move, and may be paid or lose by it. So
its step is a real one, in which its mask leaves it a single choice. That has probability 1 under
any policy, so no policy learns from it, while values and rewards pass through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from pipeline.envs.backends.adapters.protocol import Space
from pipeline.envs.backends.attributes import Simulator
from pipeline.errors import import_extra
from pipeline.keys import DEFAULT_MASK, Frame, Key
from pipeline.specs import Binary, TensorSpec
from pipeline.specs.masks import has_mask_name


def as_parallel(game: Simulator) -> object:
    """Convert an AEC env. If it changes only once in a round, all its agents act at once."""
    conversions = import_extra("pettingzoo.utils.conversions", "pettingzoo", f"The env {game}")
    if game.metadata.get("is_parallelizable"):
        return conversions.aec_to_parallel(game)
    return conversions.turn_based_aec_to_parallel(game)


def game_inside(env: Simulator) -> object:
    """Return the AEC env under ``turn_based_aec_to_parallel`` and any wrappers, or ``None``."""
    while env is not None and type(env).__name__ != "turn_based_aec_to_parallel_wrapper":
        env = vars(env).get("env")
    return None if env is None else env.aec_env


class Turns:
    """Restricts the agents whose turn it is not.

    Attributes:
        added: The spec of a mask, if the game has none among its ``observed`` entries.
    """

    def __init__(self, game: Simulator, action_space: Space, observed: Sequence[Key]) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise TypeError(
                f"In {game} the agents take turns, which needs a Discrete action space, but it has "
                f"{action_space}. If it changes only once all have acted, set its "
                'metadata["is_parallelizable"], and pass it without any conversion.'
            )
        self.game, self._choices = game, int(action_space.n)
        self._keys = [key for key in observed if has_mask_name(key)]
        self.added: dict[Key, TensorSpec] = (
            {} if self._keys else {DEFAULT_MASK: Binary(self._choices, dtype=torch.bool)}
        )

    def seen_by_next(self, env: Simulator) -> dict[Any, object]:
        """The conversion observes while an agent that has left is selected, so look again."""
        agent = self.game.agent_selection
        is_unwrapped = vars(env).get("aec_env") is self.game
        return {agent: self.game.observe(agent)} if is_unwrapped and self.game.agents else {}

    def masks(self, frame: Frame, agents: Sequence[Any]) -> Frame:
        """Return the masks of a frame, with only the first choice left to those who wait."""
        moves = np.array([agent == self.game.agent_selection for agent in agents])[:, None]
        masks = {key: frame[key] for key in self._keys} or {DEFAULT_MASK: np.True_}
        first_choice = np.arange(self._choices) == 0
        return {key: np.where(moves, mask, first_choice) for key, mask in masks.items()}
