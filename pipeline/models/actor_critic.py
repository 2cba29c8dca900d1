"""The default actor and critic: an encoder, perhaps a memory, some layers and a last one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from pipeline.arrays.values import can_read_freely
from pipeline.keys import NEXT, Key, is_under
from pipeline.models.activations import ACTIVATIONS
from pipeline.models.choices import ChoiceHead
from pipeline.models.encoder import Encoder, orthogonal
from pipeline.models.gaussian import GaussianHead
from pipeline.models.masks import Mask, find_masks
from pipeline.models.options import MEMORIES, NetworkOptions
from pipeline.specs import FrameSpecs
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import is_continuous

MEMORY_KEYS = _ACTOR_MEMORY, _CRITIC_MEMORY, _IS_INIT = (
    "actor_memory",
    "critic_memory",
    "memory_is_init",
)
_FEATURES = "_shared_features"
_BLOCK_ROWS = 4096


class Layer(nn.Linear):
    """One module for both steps, because calling a module costs more than a small layer does."""

    def __init__(self, inputs: int, outputs: int, activation: str) -> None:
        super().__init__(inputs, outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](functional.linear(x, self.weight, self.bias))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.activation}"


class _Network(TensorDictModuleBase):
    """All but the last layer. ``width`` is that of its output."""

    def __init__(self, encoder: Encoder, options: NetworkOptions, memory_key: Key) -> None:
        super().__init__()
        self.encoder, width = encoder, encoder.width
        self.out_keys: list[Any] = []
        self.memory = None
        if options.memory is not None:
            cls, size = MEMORIES[options.memory], options.memory_size
            self.memory, width = cls(width, size, state_key=memory_key, init_key=_IS_INIT), size
            self.out_keys = [(NEXT, memory_key)]
        self.in_keys: list[Any] = self._own_keys()
        sizes = options.hidden_sizes
        widths = [width, *((() if encoder.has_images else (64, 64)) if sizes is None else sizes)]
        layers = [
            orthogonal(Layer(*pair, options.activation)) for pair in itertools.pairwise(widths)
        ]
        self.body, self.width = nn.Sequential(*layers), widths[-1]

    def _own_keys(self) -> list[Key]:
        memory = [] if self.memory is None else [self.memory.state_key, _IS_INIT]
        return [*self.encoder.inputs, *memory]

    def read_through(self, encoder: Encoder, specs: FrameSpecs) -> None:
        """Take another encoder, for an env with these specs. The next layer must be refitted."""
        self.encoder = encoder
        self.in_keys = self._own_keys()

    def _through_body(self, data: TensorDictBase) -> Tensor:
        return _in_blocks(self.body, self._before_body(data))

    def _before_body(self, data: TensorDictBase) -> Tensor:
        encoder, memory = self.encoder, self.memory
        features = data.get(_FEATURES, None) if encoder.has_images else None
        if features is None:
            features = encoder([data[key] for key in encoder.inputs])
        return features if memory is None else memory.run(features, data)


def _in_blocks(layers: nn.Module, x: Tensor) -> Tensor:
    """On the CPU, many rows are a fifth quicker in blocks whose results stay in the cache."""
    if x.shape[:-1].numel() <= _BLOCK_ROWS or not can_read_freely(x):
        return layers(x)
    blocks = x.flatten(0, -2).split(_BLOCK_ROWS)
    return torch.cat([layers(block) for block in blocks]).unflatten(0, x.shape[:-1])


class Actor(_Network):
    """A policy with one independent head for each action.

    Attributes:
        masks: By action, for those that have one.
    """

    def __init__(self, encoder: Encoder, specs: FrameSpecs, options: NetworkOptions) -> None:
        super().__init__(encoder, options, _ACTOR_MEMORY)
        self.options = options
        self.write_actions(specs)

    def write_actions(self, specs: FrameSpecs) -> None:
        """Take new heads, for the actions in these specs."""
        options, memory = self.options, [key for key in self.out_keys if is_under(key, NEXT)]
        self.action_keys = self.dist_sample_keys = chosen_actions(specs)
        self.out_keys = [*self.action_keys, "action_log_prob", *memory]
        self.heads = nn.ModuleList(
            GaussianHead(key, specs[key], self.width, options.initial_std, options.squash)
            if is_continuous(specs[key])
            else ChoiceHead(key, specs[key], self.width)
            for key in self.action_keys
        )
        self.follow_masks(specs)

    def follow_masks(self, specs: FrameSpecs) -> None:
        """Take the masks from these specs, as after an edit."""
        self.masks: dict[Key, Mask] = find_masks(specs) if self.options.follows_masks else {}
        masks = (key for mask in self.masks.values() for key in mask.leaves)
        self.in_keys = list(dict.fromkeys([*self._own_keys(), *masks]))

    def read_through(self, encoder: Encoder, specs: FrameSpecs) -> None:
        self.encoder = encoder
        self.follow_masks(specs)

    def distributions(self, data: TensorDictBase) -> list[Distribution]:
        """Return one for each of ``action_keys``."""
        hidden, distributions = self._through_body(data), []
        head: Any
        for key, head in zip(self.action_keys, self.heads):
            mask = self.masks.get(key)
            if mask is None:
                distributions.append(head(hidden))
                continue
            if can_read_freely(hidden):
                mask.raise_for(mask.faults(data).tolist())
            distributions.append(head.masked(hidden, mask.read(data), mask.format))
        return distributions

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        distributions = self.distributions(data)
        actions = actions_from(distributions)
        for key, action in zip(self.action_keys, actions):
            data.set(key, action)
        return data.set("action_log_prob", _joint_log_prob(distributions, actions))

    def get_dist(self, data: TensorDictBase) -> Distribution:
        """Return the distribution of the actions, as the losses ask for it."""
        distributions = self.distributions(data)
        if len(distributions) == 1 and isinstance(self.action_keys[0], str):
            return distributions[0]
        heads: Any = dict(zip(self.action_keys, distributions))
        parameters = TensorDict(batch_size=data.batch_size)
        for key in heads:
            parameters.set(key, TensorDict(batch_size=data.batch_size))
        return CompositeDistribution.from_distributions(parameters, heads)


class Critic(_Network):
    """An estimate of the return from a state."""

    def __init__(self, encoder: Encoder, options: NetworkOptions) -> None:
        super().__init__(encoder, options, _CRITIC_MEMORY)
        self.out_keys = ["state_value", *self.out_keys]
        self.body.append(orthogonal(nn.Linear(self.width, 1), 1.0))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return data.set("state_value", self._through_body(data))

    def remember(self, data: TensorDictBase) -> TensorDictBase:
        """Take a step of the memory alone, as values cost less later, all at once."""
        self._before_body(data)
        return data


def share_features(actor: nn.Module, critic: nn.Module, data: TensorDictBase) -> None:
    """Run the convolutions that both have once, for the next use of ``data`` by both."""
    if isinstance(actor, Actor) and isinstance(critic, Critic):
        encoder = actor.encoder
        if encoder.has_images and encoder is critic.encoder:
            data.set(_FEATURES, encoder([data[key] for key in encoder.inputs]))


def actions_from(distributions: Iterable[Distribution]) -> list[Tensor]:
    """Sample from each, unless the interaction type asks for the mode."""
    sampling = interaction_type() in (None, InteractionType.RANDOM)
    return [each.sample() if sampling else each.mode for each in distributions]


def _joint_log_prob(distributions: Sequence[Distribution], actions: Sequence[Tensor]) -> Tensor:
    terms = [each.log_prob(action) for each, action in zip(distributions, actions)]
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)
