"""An agent of Stable-Baselines3 as a chain and a policy."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.bridges.sb3_env import SB3Env
from pipeline.bridges.sb3_replay import Renormalising
from pipeline.bridges.sb3_spaces import Names, flags_by_choice, joined, mask_in, parts_of
from pipeline.engine.statistics import moments_of
from pipeline.envs.backends.mask_method import MaskMethod
from pipeline.envs.backends.spaces import codec_for, observation_key
from pipeline.envs.base import core_of
from pipeline.keys import ACTION, REWARD, Key
from pipeline.specs import FrameSpecs, OneHot
from pipeline.specs.frame import chosen_actions
from pipeline.train.deploy.imported import Imported
from pipeline.transforms import (
    ActionScaling,
    CatFrames,
    Compose,
    PermuteTransform,
    RewardNorm,
    Select,
    Transform,
    VecNorm,
)

_IDLE = (sb3.VecMonitor, sb3.VecCheckNan, sb3.VecVideoRecorder, Renormalising)
_CHANNELS_FIRST = [-1, -3, -2]


def chain_and_policy(model: BaseAlgorithm, vec_env: sb3.VecEnv | None) -> tuple[Compose, Imported]:
    kinds = OnPolicyAlgorithm, OffPolicyAlgorithm
    if not isinstance(model, kinds) or hasattr(model.policy, "lstm_actor"):
        raise TypeError(
            "from_sb3 takes a PPO, A2C, SAC, TD3, DQN or MaskablePPO, but got a "
            f"{type(model).__name__}."
        )
    base: Any = model.get_env() if vec_env is None else vec_env
    if not isinstance(base, sb3.VecEnv):
        raise TypeError(
            f"from_sb3 needs the VecEnv that the model was trained on, but got {base!r:.80}."
        )
    outermost, wrappers = base, list[sb3.VecEnvWrapper]()
    while isinstance(base, sb3.VecEnvWrapper):
        wrappers, base = [base, *wrappers], base.venv

    if _was_normalised(model) and not any(isinstance(x, sb3.VecNormalize) for x in wrappers):
        raise ValueError(
            "The model was trained behind a VecNormalize or a chain that normalises, and this "
            "VecEnv has neither. Load the statistics that were saved with it."
        )
    _check_gymnasium_wrappers(base)
    is_ours = isinstance(base, SB3Env)
    specs, members, names = _under_bridge(base) if is_ours else _under_sb3(base, model)
    for wrapper in wrappers:
        members += _transforms_for(wrapper, names)
        if isinstance(wrapper, sb3.VecExtractDictObs):
            names = {None: names[wrapper.key]}
    members += _as_predict_transposes(model, outermost, names)
    # Behind a bridge, the chain stays the one that the env has, and the policy scales by itself.
    scales = model.policy.squash_output and not is_ours
    chain = Compose(*members, *([ActionScaling()] if scales else [])).freeze()
    return chain, _Policy(model, specs, chain, names, chain_scales=scales)


def _was_normalised(model: BaseAlgorithm) -> bool:
    """Of saved models, only one that learns on policy shows it, by having kept an original."""
    has_original = vars(model).get("_last_original_obs") is not None
    is_shown = has_original and isinstance(model, OnPolicyAlgorithm)
    return is_shown or model.get_vec_normalize_env() is not None


def _under_bridge(base: SB3Env) -> tuple[FrameSpecs, list[Transform], Names]:
    origin = core_of(base.driver.env).origin()
    if not origin.is_uniform:
        raise ValueError(
            "The envs of the batch differ in the chains inside them, so no one chain serves them "
            "all. Put the transforms that learn in one chain around the batch."
        )
    members = [member.clone() for chain in origin.chains for member in chain]  # type: ignore[attr-defined]
    return origin.specs, members, base.observations.names


def _under_sb3(base: sb3.VecEnv, model: BaseAlgorithm) -> tuple[FrameSpecs, list[Transform], Names]:
    space, top = base.observation_space, observation_key(base.observation_space)
    observed = codec_for(space, top, False).specs
    if _takes_masks(model):
        observed |= MaskMethod(base.action_space, observed).specs
    specs = FrameSpecs(observed, codec_for(base.action_space, ACTION, False).specs)
    return specs, [], {name: name or "observation" for name in parts_of(space)}


def _check_gymnasium_wrappers(base: sb3.VecEnv) -> None:
    """They stay with the simulator. Refuse those that learn, or whose lack would not show."""

    def keeps(kind: Any, space: str) -> bool:
        is_there = any(base.env_is_wrapped(kind))
        return is_there and getattr(base, space) == getattr(base.get_attr("unwrapped", 0)[0], space)

    if (
        any(base.env_is_wrapped(gym.wrappers.NormalizeObservation))
        or keeps(gym.ObservationWrapper, "observation_space")
        or keeps(gym.ActionWrapper, "action_space")
    ):
        raise ValueError(
            f"A Gymnasium wrapper in {base.env_method('__str__', indices=0)[0]} changes the "
            "observations or the actions, and cannot be carried over. Give a VecEnv without it, "
            "and insert a transform that does the same at the start of the chain."
        )


def _transforms_for(wrapper: Any, names: Names) -> Iterator[Transform]:
    kind = type(wrapper)
    if kind is sb3.VecNormalize:
        yield from _normalisers(wrapper, names)
    elif kind is sb3.VecFrameStack:
        stacks = getattr(wrapper.stacked_obs, "sub_stacked_observations", wrapper.stacked_obs)
        for name, stack in parts_of(stacks).items():
            dim = -len(stack.stacked_shape) if stack.channels_first else -1
            yield CatFrames(stack.n_stack, dim, [names[name]], padding="constant")
    elif kind is sb3.VecTransposeImage:
        parts = {} if wrapper.skip else parts_of(wrapper.venv.observation_space)
        if images := [names[name] for name, space in parts.items() if is_image_space(space)]:
            yield PermuteTransform(_CHANNELS_FIRST, images)
    elif kind is sb3.VecExtractDictObs:
        yield Select(names[wrapper.key])
    elif kind not in _IDLE:
        raise ValueError(
            f"The {kind.__name__} cannot be carried over. Give a VecEnv without it, and add a "
            "transform that does the same to the chain."
        )


def _normalisers(wrapper: sb3.VecNormalize, names: Names) -> Iterator[Transform]:
    if wrapper.norm_obs:
        learned = {names[name]: each for name, each in parts_of(wrapper.obs_rms).items()}
        yield _loaded(VecNorm(list(learned), eps=wrapper.epsilon, clip=wrapper.clip_obs), learned)
    if wrapper.norm_reward:
        norm = RewardNorm(wrapper.gamma, eps=wrapper.epsilon, clip=wrapper.clip_reward)
        yield _loaded(norm, {REWARD: wrapper.ret_rms})


def _loaded(norm: VecNorm | RewardNorm, learned: dict[Key, RunningMeanStd]) -> Transform:
    for key, known in learned.items():
        shape = (1,) if key == REWARD else np.shape(known.mean)
        mean, m2 = (torch.tensor(x).reshape(shape) for x in (known.mean, known.var * known.count))
        moments_of(norm.statistics).load(key, torch.tensor(np.float64(known.count)), mean, m2)
    return norm


def _as_predict_transposes(model: BaseAlgorithm, env: sb3.VecEnv, names: Names) -> list[Transform]:
    """Return what ``predict`` would do to images, or raise if the model is not for this env."""
    given, wanted, images = parts_of(env.observation_space), parts_of(model.observation_space), []
    for name, space in given.items():
        if name in wanted and is_image_space(wanted[name]) and space.shape != wanted[name].shape:
            images.append(names[name])
            given[name] = sb3.VecTransposeImage.transpose_space(space)
    shapes = [{name: space.shape for name, space in each.items()} for each in (given, wanted)]
    if shapes[0] != shapes[1] or env.action_space != model.action_space:
        raise ValueError(
            f"The model has the spaces {model.observation_space} and {model.action_space}, but the "
            f"VecEnv has {env.observation_space} and {env.action_space}. Give it the wrappers that "
            "the model was trained behind."
        )
    return [PermuteTransform(_CHANNELS_FIRST, images)] if images else []


def _takes_masks(model: BaseAlgorithm) -> bool:
    return hasattr(getattr(model.policy, "action_dist", None), "apply_masking")


class _Policy(Imported):
    """Sets the most likely action in a root of any batch shape."""

    def __init__(
        self,
        model: BaseAlgorithm,
        specs: FrameSpecs,
        chain: Compose,
        names: Names,
        chain_scales: bool,
    ) -> None:
        super().__init__(specs, chain)
        # A deep copy would fail on the distribution of its last update.
        self.network = pickle.loads(cloudpickle.dumps(model.policy)).cpu()
        self.network.optimizer = None
        self.requires_grad_(False).eval()

        after = chain.transform_specs(specs)
        self._names, self._mask = names, mask_in(after) if _takes_masks(model) else None
        self._spaces, self._action_space = parts_of(model.observation_space), model.action_space
        self.in_keys = [*names.values(), *(self._mask.leaves if self._mask else ())]
        self.out_keys = chosen_actions(after)
        self._action, self._chain_scales = after[self.out_keys[0]], chain_scales
        if isinstance(model.action_space, spaces.Box):
            self.register_buffer("low", torch.tensor(model.action_space.low))
            self.register_buffer("high", torch.tensor(model.action_space.high))

    @torch.no_grad()
    def forward(self, root: TensorDictBase) -> TensorDictBase:
        rows = root.numel()
        seen = joined(
            {
                name: root[key].reshape(rows, *self._spaces[name].shape)
                for name, key in self._names.items()
            }
        )
        if self._mask is not None:
            flags = flags_by_choice(self._mask, [root[key] for key in self._mask.leaves], rows)
            action = self.network.get_distribution(seen, flags).mode()
        elif hasattr(self.network, "get_distribution"):
            action = self.network.get_distribution(seen).mode()
        else:
            action = self.network(seen, deterministic=True)
        action = self._for_chain(action.reshape(root.shape + (self._action_space.shape or ())))
        return root.set(self.out_keys[0], action.to(self._action.dtype))

    def _for_chain(self, action: Tensor) -> Tensor:
        if isinstance(self._action, OneHot):
            return action[..., None] == torch.arange(self._action.n, device=action.device)
        if self._chain_scales or not isinstance(self._action_space, spaces.Box):
            return action
        low, high = self.get_buffer("low"), self.get_buffer("high")
        if self.network.squash_output:
            return low + (action + 1) / 2 * (high - low)
        return action.clamp(low, high)
