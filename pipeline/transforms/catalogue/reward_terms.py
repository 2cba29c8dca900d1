"""The reward as a weighted sum of terms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from pipeline.arguments import as_number
from pipeline.arrays import Constant, cast
from pipeline.engine.node import State
from pipeline.keys import REWARD, REWARD_VECTOR, Frame, Key, Keys, as_key
from pipeline.specs import FrameSpecs, Unbounded
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.entries import by_row


class LineariseRewards(Transform):
    """Replaces the reward by a weighted sum of terms.

    A term is an observation, such as one from ``info_keys``, or the reward itself. A schedule may
    assign to ``weights``, or to one of its items.

    Args:
        weights: Numbers by key; or a list with one for each element of ``in_keys``, end to end.
            By default all are 1.
        in_keys: For a list of weights. By default, the ``"reward_vector"`` of an env that has one.
        del_keys: Remove the terms, so that they are no inputs of the policy.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> lake = GymEnv("FrozenLake-v1", info_keys=["prob"], is_slippery=False)
    >>> env = TransformedEnv(lake, terms := LineariseRewards({"reward": 1.0, "prob": -0.5}))
    >>> terms.weights["prob"] = -2.0
    >>> env.rollout(1)["next", "reward"]
    tensor([[-2.]])
    """

    arrays = True
    settings_that_keep_meaning = ("weights",)
    bound_constants: tuple[dict[Key, Constant], list[Key]]

    def __init__(
        self, weights: Any = None, in_keys: KeyList = None, *, del_keys: bool = False
    ) -> None:
        super().__init__(in_keys, [REWARD])
        self.weights, self.del_keys = weights, del_keys

    @property
    def weights(self) -> Any:
        """The weights of the terms. Assigning to them, or to one of them, is an edit."""
        return _LiveWeights(self) if isinstance(self._weights, dict) else self._weights

    @weights.setter
    def weights(self, weights: Any) -> None:
        weights = weights.tolist() if hasattr(weights, "tolist") else weights
        if isinstance(weights, Mapping):
            weights = {as_key(key): _as_weight(value) for key, value in weights.items()}
        elif isinstance(weights, (list, tuple)):
            weights = tuple(map(_as_weight, weights))
        elif weights is not None:
            raise TypeError(f"weights must be a dict or a list of numbers, but got {weights!r}.")
        self._weights = weights

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys.in_keys
        if isinstance(self._weights, dict):
            if keys is not None and set(keys) != set(self._weights):
                raise ValueError(f"It has weights for {list(self._weights)}, not {list(keys)}.")
            keys = tuple(self._weights)
        elif REWARD_VECTOR in specs and keys in (None, (REWARD,)):
            keys = (REWARD_VECTOR,)
        if not keys:
            raise ValueError(
                "It has no terms. Give the weights by key, or in_keys, or make an env that has "
                "several rewards with reward_vector_size."
            )
        return Keys(keys, (REWARD,))

    def _removed(self, specs: FrameSpecs) -> list[Key]:
        return [key for key in specs.observation_keys if self.del_keys and key in self.in_keys]

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        self._weights_by_key(specs)
        reward = Unbounded((1,), specs[REWARD].device)
        return specs.without(*self._removed(specs)).with_entry(REWARD, reward)

    def _weights_by_key(self, specs: FrameSpecs) -> dict[Key, torch.Tensor]:
        sizes = {key: specs[key].shape.numel() for key in self.in_keys}
        weights = self._weights
        if not isinstance(weights, tuple):
            weights = [(weights or {}).get(k, 1.0) for k, n in sizes.items() for _ in range(n)]
        if len(weights) != sum(sizes.values()):
            raise ValueError(f"It has {len(weights)} weights, for terms of the sizes {sizes}.")
        parts = torch.tensor(weights, dtype=torch.float64).split(list(sizes.values()))
        return dict(zip(sizes, parts))

    def make_constants(self, specs: FrameSpecs) -> tuple[dict[Key, Constant], list[Key]]:
        weights = self._weights_by_key(specs)
        return {k: Constant(x, specs[k].device) for k, x in weights.items()}, self._removed(specs)

    def render(self, frame: Frame, state: State) -> Frame:
        reward, (weights, removed) = frame[REWARD], self.bound_constants
        terms = [by_row(frame[key], frame) * each.like(reward) for key, each in weights.items()]
        total = cast(sum(term.sum(-1)[..., None] for term in terms), reward.dtype)
        return {key: x for key, x in frame.items() if key not in removed} | {REWARD: total}

    def extra_repr(self) -> str:
        return f"weights={self._weights!r}"


def _as_weight(value: object) -> float:
    return as_number("A weight", value, low=-math.inf)


class _LiveWeights(MutableMapping[Key, float]):
    """A view in which setting one weight counts as an edit, as it would not in a plain dict."""

    def __init__(self, owner: LineariseRewards) -> None:
        self._owner = owner

    def __getitem__(self, key: Key) -> float:
        return self._owner._weights[key]

    def __setitem__(self, key: Key, weight: float) -> None:
        self._owner.weights = {**self, key: weight}

    def __delitem__(self, key: Key) -> None:
        weights = dict(self)
        del weights[key]
        self._owner.weights = weights

    def __iter__(self) -> Iterator[Key]:
        return iter(self._owner._weights)

    def __len__(self) -> int:
        return len(self._owner._weights)

    def __repr__(self) -> str:
        return repr(dict(self))
