"""Telling raw steps from those that a chain has transformed already, where no index does."""

from __future__ import annotations

import weakref

import torch
from torch import nn

from pipeline.arrays.values import Array, as_tensor
from pipeline.engine.node import Node, env_of
from pipeline.engine.plan import resolve
from pipeline.engine.recorded.specs import last_specs
from pipeline.keys import FLAGS, NEXT, RAW, REWARD, STEP_INDEX, Frame, is_under, without_next
from pipeline.specs import FrameSpecs

# By chain, "next" of the last recorded step that it was given, and what it made of that.
_last_calls: weakref.WeakKeyDictionary[nn.Module, tuple[Frame, Frame]] = weakref.WeakKeyDictionary()


def note_call(chain: Node, given: Frame, result: Frame, batch: torch.Size) -> None:
    if batch.numel():
        _last_calls[chain] = _last_next(given, batch), _last_next(result, batch)


def came_from_its_env(chain: Node, leaves: Frame, batch: torch.Size) -> bool:
    """Whether the data shows that it came out of the env that holds ``chain``."""
    env = env_of(chain)
    if env is None or STEP_INDEX in leaves:
        return False
    if env.keep_raw and any(is_under(key, RAW) for key in leaves):
        return True
    return _ends_with(leaves, batch, *env.last_step())


def check_is_not_from_its_env(chain: Node, leaves: Frame, batch: torch.Size) -> None:
    if came_from_its_env(chain, leaves, batch):
        raise ValueError(
            "This data came out of the chain's env, so it would go through the chain twice. Give "
            'data["raw"] of an env with keep_raw=True. If it is raw, say whose it is with '
            "specs=env.base_env.specs."
        )


def check_is_raw(chain: Node, leaves: Frame, batch: torch.Size) -> None:
    """Raise if steps without an index may have been through this chain already."""
    if (
        came_from_its_env(chain, leaves, batch)
        or _ends_with(leaves, batch, *_last_calls.get(chain, ({}, {})))
        or _has_form_of_output(chain, leaves, len(batch))
    ):
        raise ValueError(
            "These steps look like the output of the buffer's chain, so they would go through it "
            'twice. Give data["raw"] of an env with keep_raw=True. If the chain has not changed '
            "them, pass raw=True."
        )


def _has_form_of_output(chain: Node, leaves: Frame, batch_dims: int) -> bool:
    def fits(specs: FrameSpecs) -> bool:
        return all(
            key in leaves
            and leaves[key].shape[batch_dims:] == specs[key].shape
            and leaves[key].dtype == specs[key].dtype
            for key in specs.observation_keys
        )

    env, specs = env_of(chain), last_specs(chain)
    if specs is None or specs.recorded:
        return False
    # An env that keeps raw steps, or has taken none, has given out none of which this is in doubt.
    if fits(specs) and env is not None and (env.keep_raw or not env.has_stepped):
        return False
    try:
        plan = resolve(chain, specs)
    except (KeyError, TypeError, ValueError):  # The next read says what is wrong with it.
        return False
    written = {key for step in plan.steps for key in step.writes}
    return fits(plan.after) and not written.isdisjoint({REWARD, *plan.after.observation_keys})


def _last_next(leaves: Frame, batch: torch.Size) -> Frame:
    return {
        without_next(key): value[(-1,) * len(batch)].clone()
        for key, value in leaves.items()
        if is_under(key, NEXT) and key[-1] not in FLAGS and isinstance(value, torch.Tensor)
    }


def _ends_with(leaves: Frame, batch: torch.Size, given: Frame, result: Frame) -> bool:
    """Whether "next" of the data's last step is ``result``, which is not just ``given``."""
    if not result or not batch.numel():
        return False
    last = _last_next(leaves, batch)
    if not all(key in last and _equal(last[key], value) for key, value in result.items()):
        return False
    return not all(key in given and _equal(given[key], value) for key, value in result.items())


def _equal(first: Array, second: Array) -> bool:
    a, b = as_tensor(first), as_tensor(second)
    return a.dtype == b.dtype and not (a.is_meta or b.is_meta) and a.equal(b.to(a.device))
