"""Getting a policy ready for a rollout, so that what it records is what a loss later computes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from pipeline.engine.modes import evaluating
from pipeline.envs.core import Core
from pipeline.keys import NEXT, Key, as_keys, is_under, join

Policy = Callable[[TensorDictBase], Any]


class _Carried(NamedTuple):
    """A network's memory, the shapes that it was given to read, and those it was given with."""

    keys: list[Key]
    inputs: dict[Key, torch.Size]
    partners: weakref.WeakSet[nn.Module]


# For each env, in the order in which its networks were given.
_carried: weakref.WeakKeyDictionary[Core, weakref.WeakKeyDictionary[nn.Module, _Carried]]
_carried = weakref.WeakKeyDictionary()


def note_memories(core: Core, keys_by_network: Mapping[nn.Module, list[Key]]) -> None:
    """Have rollouts move these memories on, wherever their policy does not."""
    known = _carried.setdefault(core, weakref.WeakKeyDictionary())
    for network, keys in keys_by_network.items():
        known.pop(network, None)
        if keys and hasattr(network, "in_keys"):
            known[network] = _Carried(
                keys, _inputs(network, core), weakref.WeakSet(keys_by_network)
            )


def check_carried(key: Key, stored: Tensor, firsts: Tensor, starts: Tensor) -> None:
    """Raise if a network is to go on from a memory that nothing wrote.

    Args:
        firsts, starts: Flags of shape ``[rows, time, 1]``, for the first frames of episodes and
            for the steps at which the network reads ``stored``.
    """
    is_blank = not (stored[:, -1].any() or stored.any())  # One step nearly always settles it.
    if is_blank and not firsts[:, 1:].all() and (starts & ~firsts).any():
        raise ValueError(
            f"{key!r} is zero throughout, so the network that has this memory did not run while "
            "the data was collected, and would start in mid-episode without it. Run it at each "
            "step, as the policy TensorDictSequential(actor, critic) does."
        )


@contextlib.contextmanager
def collecting_with(policy: Policy, core: Core) -> Iterator[Policy]:
    """Give the function to call at each step of a rollout of ``core``.

    An actor with a distribution runs without dropout and batch statistics, as in the losses. Other
    policies keep their mode, since they may explore by it.
    """
    networks = _networks_in(policy)
    actors = [n for n in networks if any(hasattr(type(m), "get_dist") for m in n.modules())]
    memories = _memories_beside(networks, core)
    with evaluating(actors):
        yield functools.partial(_with_memories, policy, memories) if memories else policy


def _networks_in(policy: object) -> list[nn.Module]:
    """Return the modules that a policy is or refers to, as in ``lambda root: actor(root)``."""
    found = [policy, getattr(policy, "__self__", None)]
    if isinstance(policy, functools.partial):
        found += [*_networks_in(policy.func), *policy.args, *policy.keywords.values()]
    elif inspect.isfunction(policy):
        found += [policy.__globals__.get(name) for name in policy.__code__.co_names]
        for cell in policy.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                found.append(cell.cell_contents)
    return [each for each in found if isinstance(each, nn.Module)]


def _inputs(network: nn.Module, core: Core) -> dict[Key, torch.Size]:
    specs, read = core.layout.specs, as_keys(cast(list[Key], network.in_keys))
    return {key: specs[key].shape for key in specs if any(is_under(key, each) for each in read)}


def _memories_beside(networks: list[nn.Module], core: Core) -> dict[Key, nn.Module]:
    """Return the network for each memory: one that came with the policy's, or else the latest."""
    modules = {module for network in networks for module in network.modules()}
    known = [item for each in core.walk() for item in _carried.get(each, {}).items()]
    known.sort(key=lambda item: not item[1].partners.isdisjoint(modules))
    return {
        join(NEXT, key): network
        for network, carried in known
        if _inputs(network, core) == carried.inputs  # An edit may have left it behind.
        for key in carried.keys
    }


def _with_memories(policy: Policy, memories: dict[Key, Any], root: TensorDictBase) -> Any:
    given = root.copy()  # The policy may write over what the other networks read.
    data = policy(root)
    data = root if data is None else data
    if not isinstance(data, TensorDictBase):
        return data
    for key, network in memories.items():
        if key in data:
            continue
        inputs = data.exclude(NEXT).copy().update(given)
        if all(each in inputs for each in as_keys(network.in_keys)):
            inputs = inputs.to(next(network.parameters()).device)
            with evaluating([network]):
                getattr(network, "get_dist", network)(inputs)
            data.set(key, inputs[key])
    return data
