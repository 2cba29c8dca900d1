"""A trained policy with its preprocessing, for a plain Gymnasium loop."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from pipeline.engine.modes import plain_torch, restoring_modes
from pipeline.envs.backends.spaces import codec_for
from pipeline.errors import NonFiniteError
from pipeline.keys import ACTION
from pipeline.models.networks import Actor, build_networks
from pipeline.specs import FrameSpecs
from pipeline.train.deploy.program import Program
from pipeline.train.runs.checkpoints import Checkpoint, Folder
from pipeline.train.runs.space_config import space_from_config

_ATARI_ADVICE = (
    " For Atari, wrap the env as AtariPreprocessing(gym.make(id, frameskip=1)), and pass "
    "observation[None]."
)


def load_policy(run: Folder) -> Policy:
    """Return the policy of the last checkpoint in ``run``. The simulator is not needed.

    For example::

        policy = load_policy("runs/cartpole")
        observation, _ = env.reset()
        policy.reset()
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
    """
    return Policy(Checkpoint.load(run))


def load_actor(saved: Checkpoint, specs: FrameSpecs) -> Actor:
    """Return a checkpoint's actor, given the specs after its chain."""
    config = saved.config()
    # The first weights are thrown away, so drawing them must not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        actor = build_networks(specs, saved.in_keys(), config.hidden_sizes, config.initial_std)[0]
    actor.load_state_dict(saved.under("actor."))
    return actor.requires_grad_(False).eval()


class Policy:
    """Takes one env's own observations, and gives the most likely action as that env takes it.

    It keeps the episode's history, and its statistics are frozen. ``load_policy`` makes one.

    Attributes:
        observation_space, action_space: Those of the env that it was trained on.
    """

    def __init__(self, saved: Checkpoint) -> None:
        self.observation_space = space_from_config(saved.run["observation_space"])
        self.action_space = space_from_config(saved.run["action_space"])
        top: Any = () if isinstance(self.observation_space, gym.spaces.Dict) else "observation"
        self._observations = codec_for(self.observation_space, top, one_hot=False)
        self._actions = codec_for(self.action_space, ACTION, one_hot=False)
        specs, chain = FrameSpecs(self._observations.specs, self._actions.specs), saved.chain()
        self._program = Program(chain, specs, load_actor(saved, chain.transform_specs(specs)))
        from_atari = self.observation_space == gym.spaces.Box(0, 255, (1, 84, 84), np.uint8)
        self._advice = _ATARI_ADVICE if from_atari else ""
        self.reset()

    def reset(self) -> None:
        """Forget the episode. Call this whenever the env is reset."""
        self._is_first, self._state = True, self._program.blank_state

    @restoring_modes
    def act(self, observation: Any) -> Any:
        """Return the action for the episode's next observation. Call it once for each."""
        try:
            arrays, frame = self._observations.read(observation, ()), {}
        except ValueError as error:
            raise ValueError(f"{error}{self._advice}") from None
        for key, array in arrays.items():
            frame[key], spec = torch.from_numpy(array), self._observations.specs[key]
            if not np.isfinite(array).all():
                raise NonFiniteError(key, (), "The policy's history is unchanged.")
            if not spec.dtype.is_floating_point and not spec.is_in(frame[key]):
                raise ValueError(f"{key!r} is outside the space {self.observation_space}.")
        with plain_torch():
            actions, self._state = self._program(frame, torch.tensor(self._is_first), self._state)
        self._is_first = False
        return self._actions.write({key: value.numpy() for key, value in actions.items()})


def program_of(policy: Policy) -> Program:
    return policy._program
