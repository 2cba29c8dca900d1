"""The transforms that networks need after the chain: those for memory, and for a hidden mask."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from pipeline.envs import TransformedEnv
from pipeline.envs.policies import note_memories
from pipeline.envs.transformed import chain_core_of
from pipeline.keys import Key
from pipeline.models.recurrent import Recurrent
from pipeline.specs import FrameSpecs
from pipeline.specs.spec import mask_key_of
from pipeline.transforms import InitTracker, Transform
from pipeline.transforms.catalogue.actions import ShownMask


def carry_memory(env: TransformedEnv, *networks: nn.Module) -> None:
    """Make ``env`` carry the state of each ``GRUModule`` and ``LSTMModule`` in ``networks``.

    The state is cleared with each episode. It is added after the chain, so ``env.transform`` stays
    as it is and can be edited freely. A rollout runs those of the networks that its policy leaves
    out, such as a critic, so that their states move on too.

    The trainer calls this for its networks. ``GRUModule`` has an example.
    """
    if not isinstance(env, TransformedEnv):
        raise TypeError(
            f"Only a TransformedEnv can carry a network's memory, but got {env!r}. Wrap it: "
            "TransformedEnv(env)."
        )
    core = chain_core_of(env)
    members = {_written(each): each for each in core.support}
    for key, member in support_for(core.specs_after_chain(), networks).items():
        if repr(members.get(key)) != repr(member):  # An equal one keeps its running episodes.
            members[key] = member
    if list(members.values()) != list(core.support):
        core.set_support(list(members.values()))
    note_memories(core, {n: [each.state_key for each in _recurrent_in(n)] for n in networks})


def support_for(specs: FrameSpecs, networks: Iterable[nn.Module]) -> dict[Key, Transform]:
    """Return what the networks need beyond ``specs``, by the key that each transform writes."""
    modules: dict[Key, Recurrent] = {}
    needed: list[Transform] = []
    masks = [mask_key_of(specs[action]) for action in specs.action_keys]
    for network in networks:
        if not isinstance(network, nn.Module):
            raise TypeError(f"Expected a network, but got {network!r}.")
        needed += [
            ShownMask(key) for key in masks if key and key in getattr(network, "in_keys", ())
        ]
        for module in _recurrent_in(network):
            if modules.setdefault(module.state_key, module) is not module:
                raise ValueError(
                    f"Two recurrent modules keep their state in {module.state_key!r}. Give each "
                    "a state_key of its own."
                )
            needed += [InitTracker(module.init_key), module.make_tensordict_primer()]
    return {_written(member): member for member in needed if _written(member) not in specs}


def _recurrent_in(network: nn.Module) -> list[Recurrent]:
    return [each for each in network.modules() if isinstance(each, Recurrent)]


def _written(member: Transform) -> Key:
    return member.mask_key if isinstance(member, ShownMask) else member.out_keys[0]
