"""What the options, the envs and the learner each put into a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping

from torch import Tensor

from pipeline.envs import TransformedEnv
from pipeline.envs.backends.source import source_of
from pipeline.envs.base import core_of
from pipeline.envs.origin import Origin
from pipeline.keys import path
from pipeline.models.actor_critic import Actor, Critic
from pipeline.models.options import STORED_SWITCHES
from pipeline.seeds import global_states, set_global_states
from pipeline.train.config import TrainConfig
from pipeline.train.ppo import PPO
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.saved_chains import chain_to_config
from pipeline.train.runs.saved_simulators import simulators_to_config
from pipeline.train.runs.space_config import origin_to_config
from pipeline.transforms import Compose

_PATHS = ("out", "chain", "chain_at")  # They mean nothing once the folder has moved.


def saved_options(config: TrainConfig) -> dict[str, object]:
    try:
        json.dumps(config.env_kwargs)
    except TypeError as error:
        raise TypeError(
            f"A run with a folder needs env_kwargs that JSON can hold. {error}."
        ) from None
    return {name: value for name, value in vars(config).items() if name not in _PATHS}


def saved_env(env: TransformedEnv, origin: Origin, from_factory: bool) -> Checkpoint:
    env_chain = Compose(*(chain.clone() for chain in origin.chains))
    simulators, tensors = simulators_to_config(source_of(core_of(env)).simulator_state())
    run = {
        "simulators": simulators,
        "chain": chain_to_config(env.transform),
        "has_env_factory": from_factory,
        "env_chain": chain_to_config(env_chain),
        "envs_are_alike": origin.is_uniform,
        **origin_to_config(origin),
    }
    tensors |= _under("chain", env.transform.state_dict())
    tensors |= _under("env", env.base_env.state_dict() if from_factory else {})
    return Checkpoint(
        run, tensors | _under("env_chain", env_chain.state_dict() if origin.chains else {})
    )


def saved_learner(ppo: PPO, has_default_networks: bool) -> Checkpoint:
    ppo.check_layers()
    frozen = [name for name, x in ppo.networks.named_parameters() if not x.requires_grad]
    rules = _network_rules(ppo.actor, ppo.critic) if has_default_networks else None
    tensors = ppo.state_dict() | _under("random", global_states(ppo.device))
    run = {"networks": rules, "frozen_parameters": frozen, "is_distilled": ppo.is_distilled}
    return Checkpoint(run, tensors)


def restore_learner(ppo: PPO, saved: Checkpoint) -> None:
    for name in saved.run.get("frozen_parameters", ()):
        ppo.networks.get_parameter(name).requires_grad_(False)
    ppo.load_state_dict(saved.tensors)
    ppo.is_distilled = saved.run.get("is_distilled", False)
    set_global_states(saved.under("random."), ppo.device)


def _network_rules(actor: Actor, critic: Critic) -> dict[str, object]:
    """Return what the options do not say of the default networks."""
    return {
        "actor_keys": list(map(path, actor.encoder.inputs)),
        "critic_keys": list(map(path, critic.encoder.inputs)),
        **{name: getattr(actor.options, name) for name in STORED_SWITCHES},
        "separate_encoders": actor.encoder is not critic.encoder,
    }


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor.clone() for name, tensor in tensors.items()}
