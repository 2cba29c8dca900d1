"""Other libraries' learners on our envs, and their envs and agents under our chain.

Each function imports its library when it is called.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from pipeline.envs import EnvBase, TensorEnv
from pipeline.errors import import_extra
from pipeline.transforms import Compose

__all__ = ["from_sb3", "from_torchrl", "to_rsl_rl", "to_sb3", "to_torchrl"]


def to_sb3(env: EnvBase) -> Any:
    """Return a Stable-Baselines3 ``VecEnv`` that steps ``env``, with a row for each env or agent.

    Several observations make a flat Dict, with slashes in nested names. It leaves out
    ``"episode_reward"``, ``"reward_vector"`` and a mask, which is given as ``action_masks()``.
    ``info["episode"]`` has the simulator's own return.

    If the chain normalises, the result is a ``VecNormalize`` that leaves the work to the chain. So
    a replay buffer samples with the newest statistics, and ``EvalCallback`` copies them to its env.
    Its ``save(path)`` writes what ``env.load_state_dict(torch.load(path))`` takes.

    >>> from pipeline.envs import GymEnv
    >>> to_sb3(GymEnv("CartPole-v1", num_envs=8)).reset().shape
    (8, 4)
    """
    import_extra("stable_baselines3", "sb3", "to_sb3")
    from pipeline.bridges.sb3_env import vec_env_of

    return vec_env_of(env)


def from_sb3(model: Any, vec_env: Any = None) -> tuple[Compose, nn.Module]:
    """Return a frozen chain and a policy that act as ``model.predict(deterministic=True)`` does.

    Both are copies. The chain holds all that lies between the simulator and the networks, so put it
    around an env that has none. It takes ``VecNormalize``, ``VecFrameStack``,
    ``VecTransposeImage`` and ``VecExtractDictObs``, and the chains under a ``to_sb3``.

    Args:
        model: A PPO, A2C, SAC, TD3, DQN or MaskablePPO.
        vec_env: The ``VecEnv`` with the wrappers that it was trained behind; by default its own.
    """
    import_extra("stable_baselines3", "sb3", "from_sb3")
    from pipeline.bridges.sb3_agent import chain_and_policy

    return chain_and_policy(model, vec_env)


def to_torchrl(env: EnvBase) -> Any:
    """Return a TorchRL ``TransformedEnv`` that steps ``env``, with the same keys and dtypes.

    Its transitions have ``"raw"`` if ``env`` keeps that. Its ``state_dict``, and so a
    ``Collector``'s, has the chain's statistics. Add TorchRL's transforms with ``append_transform``.
    They are no part of the chain, and so of no export. Closing it, as a ``Collector`` does when it
    ends, closes ``env``.

    >>> from pipeline.envs import GymEnv
    >>> to_torchrl(GymEnv("CartPole-v1")).rollout(3)["next", "done"].dtype
    torch.bool
    """
    import_extra("torchrl", "torchrl", "to_torchrl")
    from pipeline.bridges.torchrl_env import TorchRLEnv

    return TorchRLEnv(env)


def from_torchrl(env: Any, **options: Any) -> TensorEnv:
    """Return a TorchRL env as one of this library, with the same batch shape and observations.

    One-hots become integers. A group of agents becomes a further batch dimension, and its entries
    lose the group's name. Whatever transforms ``env`` has count as a part of the simulator, and are
    neither saved nor exported.

    Args:
        options: ``observation_keys``, ``reward_vector_size`` and ``repeat_last_observation``, as
            for ``TensorEnv``.

    >>> from torchrl.envs import PendulumEnv
    >>> from_torchrl(PendulumEnv()).rollout(3)["next", "th"].shape
    torch.Size([3])
    """
    import_extra("torchrl", "torchrl", "from_torchrl")
    from pipeline.bridges.torchrl_simulator import TorchRLAdapter

    return TensorEnv(TorchRLAdapter(env), **options)


def to_rsl_rl(env: EnvBase) -> Any:
    """Return an rsl_rl ``VecEnv`` that steps a batch, and has a float32 group for each observation.

    Its extras are ``"time_outs"``, ``"final_obs"``, and the simulator's ``"log"``. On a device, a
    step reads no value on the host. ``policy_of(runner)`` gives the actor for ``export_policy``.
    """
    import_extra("rsl_rl", "rsl-rl", "to_rsl_rl")
    from pipeline.bridges.rsl_rl_env import RslRlEnv

    return RslRlEnv(env)
