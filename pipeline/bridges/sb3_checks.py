"""Refusing the wrappers and learners of Stable-Baselines3 that would go wrong on a chain."""

from __future__ import annotations

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from pipeline.bridges.driver import Driver, callers, makers_in, whole_plan
from pipeline.bridges.sb3_replay import Renormalising
from pipeline.bridges.sb3_spaces import Observations
from pipeline.bridges.scalings import FREEZE, Scalings, scalings_of
from pipeline.engine.node import is_learning
from pipeline.envs.transformed import steps_around
from pipeline.keys import REWARD, Key
from pipeline.transforms import DeviceCastTransform, DTypeCastTransform

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"


def check_callers(driver: Driver, observations: Observations) -> None:
    for _, caller in callers("stable_baselines3"):
        if isinstance(caller, VecNormalize) and not isinstance(caller, Renormalising):
            names = caller.norm_obs_keys or observations.names
            keys = [key for name, key in observations.names.items() if name in names]
            keys = [*(keys if caller.norm_obs else ()), *([REWARD] if caller.norm_reward else ())]
            driver.check_not_normalised(keys, "VecNormalize")
        elif isinstance(caller, OffPolicyAlgorithm):
            return _check_replay(driver, caller)


def _check_replay(driver: Driver, model: OffPolicyAlgorithm) -> None:
    """What is stored has to mean the same for as long as it is sampled."""
    wrapper, steps = model.get_vec_normalize_env(), steps_around(driver.env)
    restores = isinstance(wrapper, Renormalising)
    if wrapper is not None and restores and wrapper.observation_space != model.observation_space:
        raise ValueError(
            "A wrapper around to_sb3 changes the observations, so a replay buffer cannot normalise "
            "them anew. Do that in the chain, with CatFrames or PermuteTransform([-1, -3, -2])."
        )
    if driver.core.source.origin().learns:
        raise ValueError(
            "A chain inside the batch is learning, so the steps in a replay buffer would go stale. "
            f"Put that chain around the batch. {FREEZE}"
        )
    scalings = scalings_of(driver.env)
    if not restores and any(is_learning(step.transform) for step in steps):
        raise ValueError(
            "The chain is learning, so the steps in a replay buffer would go stale. Give the "
            f"learner a new to_sb3(env), without a VecNormalize around it. {FREEZE}"
        )
    scalings.check_all_can_be_undone()
    if isinstance(model.replay_buffer, HerReplayBuffer):
        _check_goals(driver, scalings if restores else None)


def _check_goals(driver: Driver, scalings: Scalings | None) -> None:
    """HER swaps goals in stored steps, and asks the simulator for their rewards."""
    plan = whole_plan(driver.env)
    makers, sources = makers_in(plan), plan.sources()
    key: Key
    for key in _ACHIEVED, _DESIRED, REWARD:
        casts = DTypeCastTransform, DeviceCastTransform
        changers = [each for each in makers.get(key, ()) if not isinstance(each, casts)]
        undone = 1 if scalings is not None and key in scalings.numbers else 0
        if len(changers) > undone:
            raise ValueError(
                f"HerReplayBuffer computes rewards from the simulator's own goals, but the chain's "
                f"{' and '.join(type(x).__name__ for x in changers)} changes {key!r}. Keep it to "
                "other keys with in_keys. Only a VecNorm or a RewardNorm can be undone there."
            )
    for key in plan.after.observation_keys:
        if key != _DESIRED and _DESIRED in sources[key]:
            raise ValueError(
                f"HerReplayBuffer replaces {_DESIRED!r}, but the chain also puts that into "
                f"{key!r}, where the old goal would stay."
            )
