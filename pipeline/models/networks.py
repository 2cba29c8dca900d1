"""Building the default actor and critic from an env's specs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pipeline.engine.plan import Step
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.transformed import steps_around
from pipeline.keys import DONE, REWARD, STATE, Key
from pipeline.models.actor_critic import MEMORY_KEYS, Actor, Critic, Layer
from pipeline.models.encoder import Encoder, Input
from pipeline.models.gaussian import GaussianHead
from pipeline.models.masks import check_masks_are_followed
from pipeline.models.options import MEMORIES, NetworkOptions
from pipeline.models.support import carry_memory
from pipeline.specs import FrameSpecs
from pipeline.transforms import CatTensors
from pipeline.transforms.default_keys import (
    actor_measurements,
    is_privileged,
    is_reward_record,
    takes_all,
)


def make_actor_critic(
    env: EnvBase | FrameSpecs,
    *,
    in_keys: Key | Iterable[Key] | None = None,
    hidden_sizes: Sequence[int] | None = None,
    initial_std: float = 0.5,
    actor_keys: Key | Iterable[Key] | None = None,
    critic_keys: Key | Iterable[Key] | None = None,
    memory: str | None = None,
    memory_size: int = 64,
    squash: bool = False,
    activation: str = "tanh",
) -> tuple[Actor, Critic]:
    """Return an actor and a critic for ``env``, ready for ``rollout``, ``GAE`` and ``ClipPPOLoss``.

    The actor writes the actions and ``action_log_prob``, and samples unless the interaction type
    asks for the mode. It takes only actions that ``"action_mask"``, or the mask of an
    ``ActionMask``, allows. The critic writes ``state_value``. If both read the same entries, they
    share the convolutions for images; they share nothing else.

    Numbers go in as they are, and choices as one-hots. An image of at least 36 by 36 goes through
    convolutions, and so does a stack of colour frames such as ``(2, 3, 64, 64)``. A uint8 image is
    divided by 255, and any other by its upper bound if that is above 16 and not that of a symmetric
    clip. Raw pixels without an upper bound are refused.

    A continuous action has a Gaussian whose deviation is learned, and is the same in every state.
    It starts in the middle of the bounds that the chain clips to, so a new policy explores the
    whole of a range such as 15 to 30. The simulator gets each draw clamped to its space.

    Args:
        env: An env, or its ``specs``.
        in_keys: The observations that both read; by default all but ``"episode_reward"``. By
            default the actor also leaves out ``"critic"`` and ``"privileged_state"``, in which
            simulators put what no real robot can measure. Both leave out the ``"state"`` of a world
            of agents.
        hidden_sizes: Widths of the layers; by default ``(64, 64)``, and none after images.
        initial_std: The first standard deviation of continuous actions, where 1 is half the
            distance between the action's bounds.
        actor_keys, critic_keys: What one of the two reads, in place of ``in_keys``.
        memory: ``"gru"`` or ``"lstm"`` gives each network a recurrent layer of ``memory_size``
            before the others. ``env`` must be a ``TransformedEnv``, and then carries their states.
        squash: Pass continuous actions through tanh, and stretch them to their bounds, which must
            be finite.
        activation: ``"tanh"``, ``"relu"``, ``"elu"``, ``"silu"`` or ``"gelu"``.

    >>> from pipeline.envs import GymEnv
    >>> env = GymEnv("Pendulum-v1")
    >>> actor, critic = make_actor_critic(env)
    >>> critic(env.rollout(5, actor))["state_value"].shape
    torch.Size([5, 1])
    """
    if not isinstance(env, (EnvBase, FrameSpecs)):
        raise TypeError(f"Expected an env of this library, but got {env!r}. Use GymWrapper.")
    if not (in_keys is None or actor_keys is None or critic_keys is None):
        raise ValueError("in_keys has no effect beside both actor_keys and critic_keys.")
    shared = NetworkOptions(in_keys).actor_keys
    keys = [shared if own is None else own for own in (actor_keys, critic_keys)]
    options = NetworkOptions(
        keys[0], keys[1], hidden_sizes, initial_std, memory, memory_size, squash, activation
    )
    specs = env.specs if isinstance(env, EnvBase) else env
    actor, critic = build_networks(specs, options)
    actor, critic = actor.to(specs[DONE].device), critic.to(specs[DONE].device)
    _check_options_apply(options, actor, critic)
    # A chain whose default keys take the masks too is here for the weights that go with it.
    if isinstance(env, EnvBase) and not _steps_that_take_all(env):
        check_masks_are_followed(env, actor.masks)
    if isinstance(env, TransformedEnv) or (memory and isinstance(env, EnvBase)):
        carry_memory(env, actor, critic)  # type: ignore[arg-type]
    return actor, critic


def check_new_networks(env: EnvBase, options: NetworkOptions, actor: Actor, critic: Critic) -> None:
    """Raise unless networks that have yet to be trained are what the options ask for."""
    _check_options_apply(options, actor, critic)
    if options.actor_keys is None:
        _check_nothing_privileged_is_joined(env)
    check_masks_are_followed(env, actor.masks)


def _check_nothing_privileged_is_joined(env: EnvBase) -> None:
    for step in _steps_that_take_all(env):
        privileged = [key for key in step.reads if is_privileged(step.before, key)]
        if privileged and isinstance(step.transform, CatTensors):
            raise ValueError(
                f"The actor would read {privileged}, because the {step.name} has takes_all set, as "
                "when its file has an earlier version. Give it in_keys, or write "
                '"version": 3 there.'
            )


def _steps_that_take_all(env: EnvBase) -> list[Step]:
    """Return those whose default keys spare no observation, where that makes a difference."""
    return [
        step
        for step in steps_around(env)
        if takes_all(step.transform) and not set(step.reads) <= set(actor_measurements(step.before))
    ]


def _check_options_apply(options: NetworkOptions, actor: Actor, critic: Critic) -> None:
    default = NetworkOptions()
    if options.memory is None and options.memory_size != default.memory_size:
        raise ValueError(f"memory_size has no effect without memory: one of {[*MEMORIES]}.")
    has_gaussian = any(isinstance(head, GaussianHead) for head in actor.heads)
    if options.initial_std != default.initial_std and not has_gaussian:
        raise ValueError("initial_std is for continuous actions, and this env has none.")
    if options.squash and not has_gaussian:
        raise ValueError("squash is for continuous actions, and this env has none.")
    has_layers = any(isinstance(each, Layer) for each in (*actor.body, *critic.body))
    is_as_in_convolutions = options.activation == "relu" and critic.encoder.has_images
    if options.activation != default.activation and not (has_layers or is_as_in_convolutions):
        raise ValueError("activation has no effect without hidden_sizes, such as (256,).")


def default_keys(specs: FrameSpecs) -> tuple[list[Key], list[Key]]:
    """Return what the actor and the critic read, unless they are told."""
    every = [k for k in specs.observation_keys if not (is_reward_record(k) or k in MEMORY_KEYS)]
    if specs.agent_names:  # The world's state is for a critic that asks for it.
        every = [key for key in every if key != STATE] or every
    return [key for key in every if not is_privileged(specs, key)] or every, every


def build_networks(specs: FrameSpecs, options: NetworkOptions) -> tuple[Actor, Critic]:
    measurable, every = default_keys(specs)

    def inputs(given: Sequence[Key] | None, default: list[Key]) -> dict[Key, Input]:
        leaves = [
            leaf for key in (default if given is None else given) for leaf in specs.leaves(key)
        ]
        if not leaves:
            raise ValueError("There is no observation for the networks to read.")
        if others := [leaf for leaf in leaves if leaf in (REWARD, *specs.action_keys)]:
            raise ValueError(
                f"The networks read observations, which are {every}, and {others[0]!r} is none. "
                "LastAction, or Rename with create_copy=True, makes one of it."
            )
        return {leaf: Input.of(specs[leaf], options.reads_stacked_images) for leaf in leaves}

    for_actor = inputs(options.actor_keys, measurable)
    for_critic = inputs(options.critic_keys, every)
    encoder = Encoder(for_actor)
    actor = Actor(encoder, specs, options)
    is_shared = list(for_actor) == list(for_critic) and not options.separate_encoders
    return actor, Critic(encoder if is_shared else Encoder(for_critic), options)
