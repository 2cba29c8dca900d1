"""A run's networks, which are the default ones or the user's, and how to make any actor act."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn

from pipeline.arrays.values import has_float64
from pipeline.envs import EnvBase
from pipeline.envs.policies import Policy
from pipeline.keys import ACTION, DONE, Key, flatten
from pipeline.models.actor_critic import Actor, actions_from
from pipeline.objectives import policy
from pipeline.objectives.networks import check_critic
from pipeline.specs import FrameSpecs

MakeNetworks = Callable[[FrameSpecs], Any]
Data = TypeVar("Data", bound=TensorDictBase)


def given_networks(make: MakeNetworks, specs: FrameSpecs) -> tuple[nn.Module, nn.Module]:
    if isinstance(make, nn.Module) or not callable(make):
        raise TypeError(
            "networks must be a function that takes the env's specs and returns an actor and a "
            f"critic, but got a {type(make).__name__}. Loading a run needs new networks."
        )
    made = make(specs)
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and isinstance(made[1], nn.Module)):
        raise TypeError(f"networks must return an actor and a critic, but gave {made!r:.80}.")
    policy.check_actor(made[0])
    check_critic("The critic", made[1])
    return made[0], made[1]


def action_key_of(actor: nn.Module) -> Key:
    """Return the key of an actor's action, if its distribution has a single head."""
    return (getattr(actor, "dist_sample_keys", None) or [ACTION])[0]


def act(actor: Policy, root: TensorDictBase) -> TensorDictBase:
    """Return ``root`` with the actions. The default actor leaves out their log-probability."""
    if type(actor) is Actor:
        heads = dict(zip(actor.action_keys, actor.distributions(root)))
    elif isinstance(actor, nn.Module) and type(actor).forward is nn.Module.forward:
        heads = policy.heads_of(actor.get_dist(root), action_key_of(actor))  # type: ignore[operator]
    else:
        acted = actor(root)
        return root if acted is None else acted
    for key, action in zip(heads, actions_from(heads.values())):
        root.set(key, action)
    return root


def device_of(network: object) -> torch.device | None:
    """Return the one device of a module's parameters, if there is one."""
    parameters = network.parameters() if isinstance(network, nn.Module) else ()
    devices = {each.device for each in parameters}
    return devices.pop() if len(devices) == 1 else None


def for_networks(data: Data, device: torch.device) -> Data:
    """Return an env's data on the networks' device, in float32 if that has no float64."""
    if not has_float64(device):
        data = data.apply(lambda x: x.float() if x.dtype == torch.float64 else x)  # type: ignore[assignment]
    return data.to(device)


def acting_on(device: torch.device | None, policy: Policy, env: EnvBase) -> Policy:
    """Return a policy for ``env`` that runs on ``device``, and brings back what it writes."""
    if device is None or all(spec.device == device for spec in env.specs.values()):
        return policy

    def from_afar(root: TensorDictBase) -> TensorDictBase:
        moved = for_networks(root, device)
        given = flatten(moved)
        for key, value in flatten(act(policy, moved)).items():
            if value is not given.get(key):
                root.set(key, value.to(root[DONE].device))
        return root

    return from_afar
