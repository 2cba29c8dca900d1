"""Choosing which entries the networks read after an edit."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from pipeline.engine.plan import Plan
from pipeline.keys import Key, as_key
from pipeline.models.actor_critic import Actor, Critic
from pipeline.models.encoder import Encoder, Input
from pipeline.models.fit import have_same_actions, keys_read
from pipeline.models.networks import default_keys
from pipeline.models.recurrent import Recurrent
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.train.refits.moments import Changes


def with_actions_of(old: FrameSpecs, new: FrameSpecs) -> FrameSpecs:
    """Return the specs for networks that read the new observations, and write the old actions."""
    if have_same_actions(old, new):
        return new
    specs = new.without(*chosen_actions(new))
    for key in chosen_actions(old):
        specs = specs.with_action(key, old[key])
    return specs


class Wiring:
    """Follows entries from one plan to another, by the names of the entries that they come from."""

    def __init__(self, old: Plan, new: Plan) -> None:
        self._old, self._new = old.after, with_actions_of(old.after, new.after)
        self._old_sources, self._new_sources = old.sources(), new.sources()
        self._added = [key for key in new.after.observation_keys if key not in old.after]

    def separate_encoders(self, networks: Sequence[nn.Module], changes: Changes) -> None:
        """Give a critic its own copy of a shared encoder, if it is going to read other entries."""
        actors = [each for each in networks if isinstance(each, Actor)]
        critics = [each for each in networks if isinstance(each, Critic)]
        for critic, actor in itertools.product(critics, actors):
            if actor.encoder is critic.encoder and self.inputs_of(actor) != self.inputs_of(critic):
                critic.encoder = copy.deepcopy(actor.encoder)
                changes.origins.update(zip(critic.encoder.parameters(), actor.encoder.parameters()))

    def connect(self, networks: Sequence[nn.Module]) -> None:
        """Make the networks read the new entries. Their layers stay as they are."""
        actors = [each for each in networks if isinstance(each, Actor)]
        stacks_are_images = all(actor.options.reads_stacked_images for actor in actors)
        encoders: dict[Encoder, Encoder] = {}
        for network in networks:
            if not isinstance(network, (Actor, Critic)):
                self._rename_inputs(network)
                continue
            if network.encoder not in encoders:
                keys = self.inputs_of(network)
                inputs = {key: Input.of(self._new[key], stacks_are_images) for key in keys}
                encoder = network.encoder.with_inputs(inputs)
                encoders[network.encoder] = encoder.to(next(network.parameters()).device)
            network.read_through(encoders[network.encoder], self._new)

    def inputs_of(self, network: Actor | Critic) -> list[Key]:
        """Return what a default network is to read, which is nothing that was kept from it."""
        read, side = list(network.encoder.inputs), isinstance(network, Critic)
        own = self._sources_of(read)
        withheld = self._sources_of(self._old.observation_keys) - own
        if all(key in self._new for key in read):  # A new entry may replace one that it never read.
            withheld |= self._sources_of(
                [k for k in self._old.observation_keys if k not in self._new]
            )
        added = [key for key in self._added if not self._new_sources[key] & withheld]
        if set(read) == set(default_keys(self._old)[side]):
            added = [key for key in added if key in default_keys(self._new)[side]]
        else:  # Its inputs were chosen, so it gets only what comes from them.
            added = [key for key in added if self._new_sources[key] & own]
        keys = [*(key for key in read if key in self._new), *added]
        if not keys:
            raise ValueError(
                f"The {('actor', 'critic')[side]} read {read}. The chain now gives none of "
                "that, or only joined with entries that it did not read."
            )
        return keys

    def _sources_of(self, keys: Sequence[Key]) -> set[Key]:
        return {source for key in keys for source in self._old_sources[key]}

    def _rename_inputs(self, network: nn.Module) -> None:
        gone = [key for key in keys_read(network, self._old) if key not in self._new]
        if not (gone and hasattr(network, "in_keys")):
            return
        names = {key: self._successor(key) for key in gone}
        module: Any
        for module in network.modules():
            keys = getattr(module, "in_keys", None)
            if isinstance(keys, list) and not names.keys().isdisjoint(map(as_key, keys)):
                module.in_keys = [names.get(as_key(key), key) for key in keys]
            if isinstance(module, Recurrent):
                module.in_key = names.get(module.in_key, module.in_key)

    def _successor(self, key: Key) -> Key:
        found = [each for each in self._added if self._new_sources[each] & self._old_sources[key]]
        if len(found) != 1:
            raise ValueError(
                f"The networks read {key!r}, which is gone, and not one new entry comes from it, "
                f"but {found}. Give the entry that they are to read its old name."
            )
        return found[0]
