"""The usual preprocessing for Atari and MuJoCo, as ordinary editable envs."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym

from pipeline.arguments import as_count
from pipeline.envs.backends.adapters.atari_ids import is_atari
from pipeline.envs.backends.gym import GymEnv, GymWrapper, make_simulator
from pipeline.envs.transformed import TransformedEnv
from pipeline.errors import import_extra
from pipeline.specs.spec import Device
from pipeline.transforms import (
    ActionClip,
    CatFrames,
    Compose,
    RewardClipping,
    RewardNorm,
    RewardSum,
    VecNorm,
)


def atari(
    id: str,
    frames: int = 4,
    *,
    noop_max: int = 30,
    frame_skip: int = 4,
    end_of_life: bool = False,
    max_episode_steps: int | None = None,
    num_envs: int | None = None,
    keep_raw: bool = False,
    device: Device = None,
    **make_kwargs: Any,
) -> TransformedEnv:
    """The DQN recipe: ``"observation"`` is uint8 ``[frames, 84, 84]``, with rewards in [-1, 1].

    The base env does no-op starts, frame skip with max-pooling and the 84 x 84 grey image, and
    adds the unclipped return as ``"episode_reward"``. The chain stacks frames and clips rewards,
    so it suits a replay buffer that stores single frames.

    Args:
        frame_skip: Emulator frames for each step, in place of the env's own skip.
        end_of_life: End an episode at each lost life, and go on with the same game after the
            reset. ``"episode_reward"`` is then the return of one life.
        max_episode_steps: Truncate a game after this many steps, each of ``frame_skip`` frames.
        num_envs: Use ALE's own vector env, which supports neither of the last two.
    """
    if not is_atari(id):
        raise ValueError(f'{id!r} is not an Atari env, such as "ALE/Pong-v5".')
    if "frameskip" in make_kwargs:
        raise TypeError("The preset does the skipping itself. Pass frame_skip, not frameskip.")
    if num_envs is not None and (end_of_life or max_episode_steps is not None):
        raise ValueError(
            "ALE's vector env starts a new game after each lost life, and limits episodes by "
            "max_num_frames_per_episode. For end_of_life or max_episode_steps, put single presets "
            "in a SerialEnv or ParallelEnv."
        )
    chain = Compose(CatFrames(frames, -3, ["observation"]), RewardClipping(-1, 1))
    if num_envs is None:
        import_extra("cv2", "atari", "The Atari preset")
        env = make_simulator(id, None, **{"obs_type": "grayscale", **make_kwargs}, frameskip=1)
        env = gym.wrappers.AtariPreprocessing(env, noop_max=noop_max, frame_skip=frame_skip)
        if max_episode_steps is not None:
            env = gym.wrappers.TimeLimit(env, as_count("max_episode_steps", max_episode_steps))
        env = gym.wrappers.ReshapeObservation(_EndOfLife(env) if end_of_life else env, (1, 84, 84))
    else:
        recipe: dict[str, Any] = {"stack_num": 1, "reward_clipping": False, "use_fire_reset": False}
        recipe |= {"noop_max": noop_max, "frameskip": frame_skip}
        id, settings = _with_vector_entry_point(id)
        recipe = settings | recipe
        env = make_simulator(id, num_envs, **{**recipe, **make_kwargs})
    base = TransformedEnv(GymWrapper(env, device=device), RewardSum())
    return TransformedEnv(base, chain, keep_raw=keep_raw)


def _with_vector_entry_point(id: str) -> tuple[str, dict[str, Any]]:
    """Return an id of the same game that ALE's vector env has, and this id's settings."""
    spec = gym.spec(id.rpartition(":")[2])
    if spec.vector_entry_point is None:
        for name, other in gym.registry.items():
            if other.vector_entry_point and other.kwargs.get("game") == spec.kwargs["game"]:
                return name, spec.kwargs
    return id, {}


def mujoco(
    id: str, *, gamma: float = 0.99, clip: float = 10.0, keep_raw: bool = False, **env_kwargs: Any
) -> TransformedEnv:
    """The PPO recipe: clipped actions, and normalised and clipped observations and rewards.

    ``"episode_reward"`` is the raw return. Other keyword arguments, such as ``num_envs``, go to
    ``GymEnv``.
    """
    chain = Compose(ActionClip(), VecNorm(clip=clip), RewardSum(), RewardNorm(gamma, clip=clip))
    return TransformedEnv(GymEnv(id, **env_kwargs), chain, keep_raw=keep_raw)


class _EndOfLife(gym.Wrapper[Any, Any, Any, Any]):
    """Ends an episode at a lost life. The reset after that leaves the game where it is."""

    _lives = 0
    _resume: tuple[Any, dict[str, Any]] | None = None

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Some games show no lives for a few frames before they end.
        lost, self._lives = 0 < info["lives"] < self._lives, info["lives"]
        self._resume = (observation, info) if lost and not (terminated or truncated) else None
        return observation, reward, terminated or lost, truncated, info

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        resume, self._resume = self._resume, None
        if resume is None or seed is not None or options is not None:
            resume = self.env.reset(seed=seed, options=options)
        self._lives = resume[1]["lives"]
        return resume
