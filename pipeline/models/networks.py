"""The default actor and critic, built from an env's specs."""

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

from pipeline import limits
from pipeline.arguments import as_count, as_number
from pipeline.envs import EnvBase
from pipeline.keys import NEXT, Key, as_keys, is_under, path
from pipeline.models.encoder import Encoder, Input, is_image, orthogonal
from pipeline.models.heads import describe_action, make_head
from pipeline.specs import FrameSpecs


def make_actor_critic(
    env: EnvBase,
    *,
    in_keys: Key | Iterable[Key] | None = None,
    hidden_sizes: Sequence[int] | None = None,
    initial_std: float = 0.5,
) -> tuple[Actor, Critic]:
    """Return an actor and a critic for ``env``, ready for ``rollout``, ``GAE`` and ``ClipPPOLoss``.

    The actor writes the actions and ``action_log_prob``, and samples unless the interaction type
    asks for the mode. The critic writes ``state_value``. They share the convolutions that read
    images, and nothing else.

    Args:
        in_keys: The observations to read; by default all but ``"episode_reward"``.
        hidden_sizes: Widths of the tanh layers; by default ``(64, 64)``, and none after images.
        initial_std: The first standard deviation of continuous actions.

    >>> from pipeline.envs import GymEnv
    >>> env = GymEnv("Pendulum-v1")
    >>> actor, critic = make_actor_critic(env)
    >>> critic(env.rollout(5, actor))["state_value"].shape
    torch.Size([5, 1])
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an env of this library, but got {env!r}. Use GymWrapper.")
    networks = build_networks(env.specs, in_keys, hidden_sizes, initial_std)
    return networks[0].to(env.device), networks[1].to(env.device)


def as_hidden_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    widths = tuple(as_count("hidden_sizes", size, limit=limits.LAYER_WIDTH) for size in sizes)
    limits.check_limit("The number of hidden_sizes", len(widths), limits.LAYERS)
    return widths


def build_networks(
    specs: FrameSpecs,
    in_keys: Key | Iterable[Key] | None,
    hidden_sizes: Sequence[int] | None,
    initial_std: float,
) -> tuple[Actor, Critic]:
    if in_keys is None:
        in_keys = [key for key in specs.observation_keys if path(key)[-1] != "episode_reward"]
    inputs = {leaf: specs[leaf] for key in as_keys(in_keys) for leaf in specs.leaves(key)}
    if not inputs:
        raise ValueError("There is no observation for the networks to read.")
    if hidden_sizes is None:
        hidden_sizes = () if any(map(is_image, inputs.values())) else (64, 64)
    hidden_sizes = as_hidden_sizes(hidden_sizes)
    if not as_number("initial_std", initial_std):
        raise ValueError("initial_std must be above 0.")
    encoder = Encoder(inputs)
    widths = [encoder.width, *(as_count("hidden_sizes", size) for size in hidden_sizes)]
    return Actor(encoder, widths, specs, initial_std), Critic(encoder, widths)


class _TanhLayer(nn.Linear):
    """One module for both steps, because calling a module costs more than a small layer does."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias).tanh_()


def _tanh_layers(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(orthogonal(_TanhLayer(*pair)) for pair in itertools.pairwise(widths)))


def _action_descriptions(specs: FrameSpecs) -> dict[Key, str]:
    return {k: describe_action(specs[k]) for k in specs.action_keys if not is_under(k, NEXT)}


class Actor(TensorDictModuleBase):
    """A policy with one independent head for each action."""

    def __init__(self, encoder: Encoder, widths: list[int], specs: FrameSpecs, initial_std: float):
        super().__init__()
        self._actions = _action_descriptions(specs)
        self.action_keys = list(self._actions)
        self.in_keys: list[Any] = list(encoder.inputs)
        self.out_keys: list[Any] = [*self.action_keys, "action_log_prob"]
        self.encoder, self.body = encoder, _tanh_layers(widths)
        heads = (make_head(key, specs[key], widths[-1], initial_std) for key in self.action_keys)
        self.heads = nn.ModuleList(heads)

    def distributions(self, features: Tensor) -> list[Distribution]:
        hidden = self.body(features)
        return [head(hidden) for head in self.heads]

    def _distributions_at(self, data: TensorDictBase) -> list[Distribution]:
        return self.distributions(self.encoder([data[key] for key in self.encoder.inputs]))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        sampling = interaction_type() in (None, InteractionType.RANDOM)
        distributions = self._distributions_at(data)
        actions = [each.sample() if sampling else each.mode for each in distributions]
        for key, action in zip(self.action_keys, actions):
            data.set(key, action)
        return data.set("action_log_prob", joint_log_prob(distributions, actions))

    def get_dist(self, data: TensorDictBase) -> Distribution:
        """Return the distribution of the actions, as the losses ask for it."""
        distributions = self._distributions_at(data)
        if len(distributions) == 1 and isinstance(self.action_keys[0], str):
            return distributions[0]
        heads: Any = dict(zip(self.action_keys, distributions))
        parameters = TensorDict(batch_size=data.batch_size)
        for key in heads:
            parameters.set(key, TensorDict(batch_size=data.batch_size))
        return CompositeDistribution.from_distributions(parameters, heads)

    def check_fit(self, specs: FrameSpecs) -> None:
        """Raise unless an env with these specs gives what was read, and takes what is written."""
        for key, known in self.encoder.inputs.items():
            found = Input.of(specs[key]) if key in specs else "nothing there"
            if found != known:
                raise ValueError(
                    f"The chain no longer fits the networks: they read {key!r} as {known}, but "
                    f"it gives {found}. Undo the edit, or start a new run with this chain."
                )
        if _action_descriptions(specs) != self._actions:
            raise ValueError(
                f"The chain no longer fits the networks: they write {self._actions}, but it takes "
                f"{_action_descriptions(specs)}. Undo the edit, or start a new run with this chain."
            )


class Critic(TensorDictModuleBase):
    """An estimate of the return from a state."""

    def __init__(self, encoder: Encoder, widths: list[int]) -> None:
        super().__init__()
        self.in_keys: list[Any] = list(encoder.inputs)
        self.out_keys = ["state_value"]
        self.encoder = encoder
        self.body = _tanh_layers(widths).append(orthogonal(nn.Linear(widths[-1], 1), 1.0))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features = self.encoder([data[key] for key in self.encoder.inputs])
        return data.set("state_value", self.body(features))


def joint_log_prob(distributions: Sequence[Distribution], actions: Sequence[Tensor]) -> Tensor:
    terms = [each.log_prob(action) for each, action in zip(distributions, actions)]
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)
