"""An env's simulator and chains, as a policy that is deployed without them has to know them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch

from pipeline.engine.node import is_learning
from pipeline.specs import FrameSpecs
from pipeline.transforms import Compose, Transform
from pipeline.transforms.base import leaves_of


@dataclass(frozen=True)
class Origin:
    """Where the data of one env comes from.

    Attributes:
        observation_space, action_space: The simulator's own, for one env.
        specs: Those before any chain, on the CPU, with the entries that come from ``info``.
        chains: Copies of the chains around the simulator, from the inside out.
        is_uniform: Whether all this holds for each env of a batch.
        has_mask_method: Whether ``"action_mask"`` comes from the simulator's ``action_masks()``.
        learns: Whether the chains of which these are copies go on learning.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    specs: FrameSpecs
    chains: tuple[Transform, ...] = ()
    is_uniform: bool = True
    has_mask_method: bool = False
    learns: bool = False

    def behind(self, *chains: Compose) -> Origin:
        copies = (chain.frozen_copy() for chain in chains if len(chain))
        learns = self.learns or any(is_learning(x) for each in chains for x in leaves_of(each))
        return dataclasses.replace(self, chains=(*self.chains, *copies), learns=learns)


def common_origin(origins: Sequence[Origin]) -> Origin:
    first = origins[0]
    is_uniform = all(each.is_uniform and _are_alike(first, each) for each in origins)
    learns = any(each.learns for each in origins)
    return dataclasses.replace(first, is_uniform=is_uniform, learns=learns)


def _are_alike(one: Origin, other: Origin) -> bool:
    looks = [
        (each.observation_space, each.action_space, repr(each.chains)) for each in (one, other)
    ]
    return looks[0] == looks[1] and all(map(have_equal_state, one.chains, other.chains))


def have_equal_state(one: Transform, other: Transform) -> bool:
    return are_equal_states(one.state_dict(), other.state_dict())


def are_equal_states(one: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(x.equal(other[name]) for name, x in one.items())
