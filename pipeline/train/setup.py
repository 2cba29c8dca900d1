"""Putting together the env and the networks of a new or a resumed run."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pipeline import limits
from pipeline.engine.modes import evaluating
from pipeline.envs import EnvBase, TransformedEnv
from pipeline.envs.transformed import chain_core_of
from pipeline.keys import DONE, STATE, as_keys, nest
from pipeline.models import carry_memory
from pipeline.models.networks import build_networks, check_new_networks
from pipeline.models.support import support_for
from pipeline.seeds import seed_globals, seeding_workers
from pipeline.specs import FrameSpecs
from pipeline.train.config import NETWORK_OPTIONS, TrainConfig, network_options
from pipeline.train.defaults import ENVS, ResolvedConfig, with_defaults
from pipeline.train.networks import MakeNetworks, given_networks
from pipeline.train.ranks import Ranks
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.simulators import EnvMaker, MakeBatch
from pipeline.train.spare_envs import SpareEnvs
from pipeline.transforms import Compose


def with_state_for_critic(given: TrainConfig, factory: MakeBatch | None) -> TrainConfig:
    """Ask an env of agents for its state, if ``critic_keys`` has that."""
    reads_state = STATE in as_keys(given.critic_keys or ())
    if not (reads_state and EnvMaker(given.env_id, {}, factory).is_id_with_agents):
        return given
    return dataclasses.replace(given, env_kwargs={"state": True, **given.env_kwargs})


def start_envs(given: TrainConfig, maker: EnvMaker, ranks: Ranks) -> tuple[ResolvedConfig, EnvBase]:
    """Return the options with the defaults that suit the env, and the batch of envs."""
    _check_device(given.device)
    seed = ranks.own_seed(given.seed)
    seed_globals(seed)
    if maker.makes_only_batches:  # A simulator may allow only one instance, so none is tried.
        given = dataclasses.replace(given, envs=given.envs or ENVS)
    else:
        with maker.smallest() as one:
            given = with_defaults(given, one.specs)
    assert given.envs is not None
    _check_sizes(given)
    with seeding_workers(seed):
        batch = maker.batch(given.envs, given.workers, given.ray)
    with closing_on_error(batch):
        if given.device == "cpu":
            # Each rank has a GPU of its own, and they share one checkpoint.
            device = batch.device.type if ranks.size > 1 else str(batch.device)
            given = dataclasses.replace(given, device=device)
        config = with_defaults(given, batch.specs)
        _check_sizes(config)
    return config, batch


def make_networks(
    env: TransformedEnv, config: ResolvedConfig, make: MakeNetworks | None, saved: Checkpoint | None
) -> tuple[Any, Any]:
    """Return the actor and the critic, whose memory ``env`` then carries."""
    specs = chain_core_of(env).specs_after_chain()
    torch.manual_seed(config.seed)
    if saved is not None:
        actor, critic = saved.networks(specs, make)
    elif make is not None:
        actor, critic = given_networks(make, specs)
    else:
        options = network_options(config)
        actor, critic = build_networks(specs, options)
        check_new_networks(env, options, actor, critic)
    carry_memory(env, actor, critic)
    fill_lazy_layers(actor, critic, specs)
    return actor, critic


def fill_lazy_layers(actor: nn.Module, critic: nn.Module, specs: FrameSpecs) -> None:
    """Give layers such as ``LazyLinear`` their sizes, for the specs after the chain."""
    if any(map(is_lazy, [*actor.parameters(), *critic.parameters()])):
        _run_on_zeros(actor, critic, specs)


def try_networks(actor: nn.Module, critic: nn.Module, specs: FrameSpecs) -> None:
    """Raise unless a user's networks fit these specs. That also fills their lazy layers."""
    try:
        with evaluating([actor, critic]):
            _run_on_zeros(actor, critic, specs)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            "The function for the networks must take their sizes from the specs, and read what "
            f"those have. On the new chain they raised {error!r:.200}."
        ) from error


@torch.no_grad()
def _run_on_zeros(actor: Any, critic: nn.Module, specs: FrameSpecs) -> None:
    specs = Compose(*support_for(specs, (actor, critic)).values()).transform_specs(specs)
    blank = nest({key: spec.zero(2) for key, spec in specs.items()}, [2])
    blank[DONE].fill_(True)  # Then no mask has to allow anything.
    actor.to(specs[DONE].device).get_dist(blank)
    critic.to(specs[DONE].device)(blank)


def refuse_network_options(config: TrainConfig) -> None:
    for name in NETWORK_OPTIONS:
        if getattr(config, name) != getattr(TrainConfig, name):
            raise ValueError(
                f"{name} is an option of the default networks, so it would do nothing beside "
                "networks=. Pass it to make_actor_critic in that function, or leave it out."
            )


@contextlib.contextmanager
def closing_on_error(*envs: EnvBase | SpareEnvs) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for each in envs:
            each.close()
        raise


def _check_sizes(config: TrainConfig) -> None:
    envs, steps = config.envs or 1, config.steps or math.inf
    samples = envs * math.ceil(min(config.rollout_steps or 1, steps / envs))
    limits.check_limit("envs times rollout_steps", samples, limits.ROLLOUT_SAMPLES)
    if config.workers > envs:
        raise ValueError(f"{config.workers} workers are too many for {envs} envs.")


def _check_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"The device {name!r} cannot be used: {reason:.200}") from None
