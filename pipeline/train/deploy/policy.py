"""A trained policy with its preprocessing, for a plain Gymnasium loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import InteractionType

from pipeline.engine.modes import interacting, plain_torch, restoring_modes
from pipeline.envs.backends.extras import Extras, lookup
from pipeline.envs.backends.spaces import codec_for
from pipeline.envs.infos import Info
from pipeline.errors import NonFiniteError
from pipeline.keys import ACTION, Frame
from pipeline.train.deploy.deployment import Deployment
from pipeline.train.deploy.program import Program
from pipeline.train.networks import MakeNetworks
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.transforms import Transform

_ATARI_ADVICE = (
    " For Atari, wrap the env as AtariPreprocessing(gym.make(id, frameskip=1)), and pass "
    "observation[None]."
)


def load_policy(
    run: Folder, *, networks: MakeNetworks | None = None, transform: Transform | None = None
) -> Policy:
    """Return the policy of the last checkpoint in ``run``. The simulator is not needed.

    Args:
        networks: The function that made the run's networks, if they were not the default ones.
        transform: The run's chain again, if it holds a function or a module.

    For example::

        policy = load_policy("runs/cartpole")
        observation, _ = env.reset()
        policy.reset()
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
    """
    return Policy(Checkpoint.load(run), networks=networks, transform=transform)


class Policy:
    """Takes one env's own observations, and gives the most likely action as that env takes it.

    It keeps the episode's history and memory, and its statistics are frozen. ``load_policy`` makes
    one.

    Attributes:
        observation_space, action_space: Those of the env that it was trained on.
    """

    def __init__(
        self,
        saved: Checkpoint,
        *,
        networks: MakeNetworks | None = None,
        transform: Transform | None = None,
    ) -> None:
        deployment = Deployment.of_run(saved, networks, transform)
        origin, one_hot = deployment.origin, saved.run["one_hot"]
        self.observation_space, self.action_space = origin.observation_space, origin.action_space
        self._program, self._specs = deployment.program, origin.specs
        self._parts = [(x, codec_for(x.space, x.key, one_hot)) for x in deployment.observations]
        self._info = Extras(None, (), {k: origin.specs[k] for k in deployment.info_keys}, False)
        self._actions = codec_for(self.action_space, ACTION, one_hot)
        from_atari = self.observation_space == gym.spaces.Box(0, 255, (1, 84, 84), np.uint8)
        self._advice = _ATARI_ADVICE if from_atari else ""
        self.reset()

    def reset(self) -> None:
        """Forget the episode. Call this whenever the env is reset."""
        self._is_first, self._state = True, self._program.blank_state

    @restoring_modes
    def act(self, observation: Any, info: Info | None = None) -> Any:
        """Return the action for the episode's next observation. Call it once for each.

        Args:
            observation: Of a Dict, only the entries that the actor reads are needed.
            info: The one that came with it, if the policy reads entries of it.
        """
        frame = {}
        for key, array in self._read(observation, info).items():
            frame[key], spec = torch.from_numpy(array), self._specs[key]
            if not (np.isfinite(array).all() or key in self._program.may_be_non_finite):
                raise NonFiniteError(key, (), "The policy's history is unchanged.")
            if not spec.dtype.is_floating_point and not spec.is_in(frame[key]):
                if key in self._info.specs:
                    raise ValueError(f"The info lacks {key!r}, or has it outside {spec}.")
                raise ValueError(f"{key!r} is outside the space {self.observation_space}.")
        with plain_torch(), interacting(InteractionType.DETERMINISTIC):
            is_first = torch.tensor(self._is_first)
            actions, state, used = self._program(frame, is_first, self._state, may_skip=True)
        for key, value in used.items():
            if not value.equal(value):  # The quickest way to find a NaN.
                advice = "The policy made that of a finite observation. Its history is unchanged."
                raise NonFiniteError(key, (), advice)
        self._is_first, self._state = False, state
        return self._actions.write({key: value.numpy() for key, value in actions.items()})

    def _read(self, observation: Any, info: Info | None) -> Frame:
        if self._info.specs and not isinstance(info, Mapping):
            raise TypeError(
                f"The policy reads {list(self._info.specs)} from the env's info. Call "
                "act(observation, info)."
            )
        for key in self._program.mask_keys & self._info.specs.keys():
            if lookup(info, key)[0] is None:
                raise ValueError(
                    f"The info lacks {key!r}, the policy's mask. If the simulator has the method "
                    "action_masks(), put its result there."
                )
        arrays = self._info.read(info or {})
        try:
            for leaf, codec in self._parts:
                arrays |= codec.read(leaf.within(observation), ())
        except ValueError as error:
            raise ValueError(f"{error}{self._advice}") from None
        return arrays


def program_of(policy: Policy) -> Program:
    return policy._program
