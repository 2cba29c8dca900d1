"""A policy's program together with the spaces of its env, from a checkpoint or from an env."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import nn

from pipeline.envs import EnvBase
from pipeline.envs.backends.spaces import Leaf, leaves_of, observation_key
from pipeline.envs.base import core_of
from pipeline.envs.origin import Origin
from pipeline.keys import Key
from pipeline.train.deploy.imported import Imported
from pipeline.train.deploy.program import Program
from pipeline.train.networks import MakeNetworks
from pipeline.train.runs.checkpoints import Checkpoint
from pipeline.train.runs.space_config import origin_from_config
from pipeline.transforms import Compose, Transform

_NOT_ALIKE = (
    "The envs of the batch differ in their spaces or in the chains inside them, so no one policy "
    "serves them all. Put the transforms that learn in one chain around the batch."
)


class Deployment(NamedTuple):
    """``input_keys`` are the observations that a user has to give."""

    origin: Origin
    program: Program
    input_keys: list[Key]

    @classmethod
    def of_run(
        cls, saved: Checkpoint, networks: MakeNetworks | None, transform: Transform | None
    ) -> Deployment:
        if not saved.run["envs_are_alike"]:
            raise ValueError(_NOT_ALIKE)
        origin, chain = origin_from_config(saved.run), saved.whole_chain(transform)
        try:
            actor = saved.networks(chain.transform_specs(origin.specs), networks)[0]
        except (KeyError, ValueError) as error:
            if saved.run["info_specs"] is not None:
                raise
            raise ValueError(
                "This run reads entries of info, and was saved without their specs. Add them, "
                "where the simulator is installed, with Trainer.resume(run).save()."
            ) from error
        program = Program(chain, origin.specs, actor.cpu().requires_grad_(False).eval())
        takes_all = (saved.run["networks"] or {}).get("exports_all_observations")
        return cls(
            origin, program, origin.specs.observation_keys if takes_all else program.input_keys
        )

    @classmethod
    def of_env(cls, env: EnvBase, policy: Any) -> Deployment:
        if not callable(policy):
            raise TypeError(f"Beside an env, give the actor as policy=, but got {policy!r}.")
        origin = core_of(env).origin()
        if not origin.is_uniform:
            raise ValueError(_NOT_ALIKE)
        if isinstance(policy, nn.Module):
            policy = copy.deepcopy(policy).cpu().requires_grad_(False).eval()
        chain = Compose(*origin.chains).cpu()
        if isinstance(policy, Imported):
            policy.check_is_behind(chain, origin.specs)
        program = Program(chain, origin.specs, policy, len(env.batch_size))
        return cls(origin, program, program.input_keys)

    @property
    def observations(self) -> list[Leaf]:
        """The parts of the observation space that are needed."""
        space = self.origin.observation_space
        return [x for x in leaves_of(space, observation_key(space)) if x.key in self.input_keys]

    @property
    def info_keys(self) -> list[Key]:
        """The entries of ``info`` that are needed."""
        in_space = [leaf.key for leaf in self.observations]
        return [key for key in self.input_keys if key not in in_space]
