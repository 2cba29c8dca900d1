"""The mask that a simulator gives through ``action_masks()``, as sb3-contrib asks for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from pipeline.envs.backends.adapters.protocol import Space, Value
from pipeline.envs.backends.attributes import Simulator
from pipeline.envs.backends.extras import end_to_end
from pipeline.envs.backends.normalisers import layers_around
from pipeline.envs.backends.spaces import checked_array, leaves_of
from pipeline.keys import DEFAULT_MASK, Frame, Key
from pipeline.specs import Binary, TensorSpec
from pipeline.specs.masks import has_mask_name

METHOD = "action_masks"


def method_of(env: Simulator) -> Any:
    """Return the method of the outermost wrapper that has it, or ``None``."""
    return next(filter(callable, (getattr(x, METHOD, None) for x in layers_around(env))), None)


def rows_have_method(env: Simulator) -> bool:
    """Whether this is a vector env of single envs that each have the method."""
    if isinstance(env, AsyncVectorEnv):
        return all(env.call("has_wrapper_attr", METHOD))
    return isinstance(env, SyncVectorEnv) and all(map(method_of, env.envs))


class MaskMethod:
    """Reads the method's results as ``"action_mask"``, which is nested as the action is.

    Attributes:
        specs: Empty if no action is discrete, or if one of the ``observed`` entries is a mask.
    """

    def __init__(self, action_space: Space, observed: Iterable[Key]) -> None:
        leaves = [] if any(map(has_mask_name, observed)) else leaves_of(action_space, DEFAULT_MASK)
        self.leaves = [leaf for leaf in leaves if _count_flags(leaf.space)]
        self.specs: dict[Key, TensorSpec] = {
            leaf.key: Binary(_count_flags(leaf.space), dtype=torch.bool) for leaf in self.leaves
        }

    def read(self, result: Value) -> Frame:
        """Return the mask of one env. ``None`` allows everything."""
        frame = {}
        for leaf in self.leaves:
            shape = tuple(self.specs[leaf.key].shape)
            flags = np.ones(shape) if result is None else np.ravel(end_to_end(leaf.within(result)))
            if flags.shape != shape:
                raise ValueError(
                    f"{METHOD}() gave {flags.size} flags, but {leaf.space} needs {shape[0]}: one "
                    "for each choice of each element. If it is no mask, rename the method."
                )
            frame[leaf.key] = checked_array(leaf.key, flags, shape, np.dtype(bool))
        return frame


def _count_flags(space: Space) -> int:
    if isinstance(space, spaces.MultiBinary):
        return 2 * math.prod(space.shape)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    return int(space.n) if isinstance(space, spaces.Discrete) else 0
