"""Copying frames into new TensorDicts, which is most of what a step of a small env costs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from tensordict import TensorDict
from torch import from_numpy

from pipeline.arrays.values import as_tensor, copy
from pipeline.keys import FLAGS, Frame, Key, nest
from pipeline.specs import TensorSpec
from pipeline.specs.spec import fits_numpy

MakeTensorDict = Callable[[Frame], TensorDict]


def tensordict_maker(
    specs: Mapping[Key, TensorSpec],
    batch: torch.Size,
    device: torch.device | None,
    on_tensors: bool,
) -> MakeTensorDict:
    """Return a function that copies these entries of a frame into a new TensorDict."""
    keys, shape = list(specs), batch or ()  # The constructor takes an empty tuple quickest.
    build: Callable[..., TensorDict] = TensorDict if all(type(key) is str for key in keys) else nest
    if device is not None:
        build = functools.partial(build, device=device)

    def from_any(frame: Frame) -> TensorDict:
        return build({key: as_tensor(copy(frame[key]), specs[key].device) for key in keys}, batch)

    def from_tensors(frame: Frame) -> TensorDict:
        return build({key: frame[key].clone() for key in keys}, batch)

    def from_arrays(frame: Frame) -> TensorDict:
        tensors = {}
        for key in keys:
            tensors[key] = from_numpy(frame[key].copy())
        return build(tensors, shape)

    if on_tensors:
        return from_tensors
    return from_arrays if all(map(fits_numpy, specs.values())) else from_any


def root_maker_for_policy(
    specs: Mapping[Key, TensorSpec], batch: torch.Size, make_root: MakeTensorDict
) -> MakeTensorDict:
    """Return ``make_root`` for one env's rollout. No flag is set in its roots, so they share three.

    Only the policy sees those roots, and the flags would be most of the tensors that a step makes.
    """
    if batch or not all(type(key) is str and fits_numpy(spec) for key, spec in specs.items()):
        return make_root
    flags = np.zeros((len(FLAGS), 1), bool)
    unset: Frame = dict(zip(FLAGS, map(from_numpy, flags)))
    others, as_made = [key for key in specs if key not in FLAGS], flags.tobytes()

    def make(frame: Frame) -> TensorDict:
        if flags.tobytes() != as_made:  # The policy has written into one.
            return make_root(frame)
        tensors = unset.copy()
        for key in others:
            tensors[key] = from_numpy(frame[key].copy())
        return TensorDict(tensors, ())

    return make
