"""The choices that make up the default networks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pipeline import limits
from pipeline.arguments import as_count, as_number
from pipeline.keys import as_keys
from pipeline.models.activations import ACTIVATIONS
from pipeline.models.recurrent import GRUModule, LSTMModule, Recurrent

MEMORIES: dict[str, type[Recurrent]] = {"gru": GRUModule, "lstm": LSTMModule}
STORED_SWITCHES = ("follows_masks", "reads_stacked_images", "exports_all_observations")


@dataclass(frozen=True)
class NetworkOptions:
    """The arguments of ``make_actor_critic``, checked, and what only a checkpoint sets.

    Attributes:
        follows_masks: Whether the actor keeps to action masks.
        reads_stacked_images: Whether stacked colour frames are images, and not plain numbers.
        exports_all_observations: Whether an export also takes those that the actor does not need.
        separate_encoders: Share no convolutions, as when a refit has made two sets of keys equal.
    """

    actor_keys: Any = None
    critic_keys: Any = None
    hidden_sizes: Any = None
    initial_std: float = 0.5
    memory: str | None = None
    memory_size: int = 64
    squash: bool = False
    activation: str = "tanh"
    follows_masks: bool = True
    reads_stacked_images: bool = True
    exports_all_observations: bool = False
    separate_encoders: bool = False

    def __post_init__(self) -> None:
        options = vars(self)
        for name in "actor_keys", "critic_keys":
            if options[name] is not None:
                options[name] = as_keys(options[name])
        if self.hidden_sizes is not None:
            options["hidden_sizes"] = _as_hidden_sizes(self.hidden_sizes)
        options["memory_size"] = as_count("memory_size", self.memory_size, limit=limits.LAYER_WIDTH)
        options["initial_std"] = as_number("initial_std", self.initial_std)
        if not self.initial_std:
            raise ValueError("initial_std must be above 0.")
        allowed: dict[str, list[object]] = {
            "memory": [None, *MEMORIES],
            "squash": [False, True],
            "activation": [*ACTIVATIONS],
        }
        for name, values in allowed.items():
            if options[name] not in values:
                raise ValueError(f"{name} must be one of {values}, but got {options[name]!r}.")


def _as_hidden_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    widths = tuple(as_count("hidden_sizes", size, limit=limits.LAYER_WIDTH) for size in sizes)
    limits.check_limit("The number of hidden_sizes", len(widths), limits.LAYERS)
    return widths
