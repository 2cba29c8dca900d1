"""The root of a transition: from the step before, or anew after an edit."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from pipeline.envs.layout import Layout
from pipeline.errors import MissingKeyError
from pipeline.keys import ACTION, DONE, FLAGS, NEXT, RAW, REWARD, STEP_INDEX, VALID, flatten, path


def step_mdp(
    tensordict: TensorDictBase,
    *,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
) -> TensorDictBase:
    """Return the root of the step after a transition, which shares the transition's tensors.

    Args:
        keep_other: Keep the root's keys that are not in ``"next"``, such as a policy's.

    >>> from pipeline.envs import GymEnv
    >>> env = GymEnv("CartPole-v1")
    >>> sorted(step_mdp(env.rand_step(env.reset())).keys())
    ['done', 'observation', 'terminated', 'truncated']
    """
    following = tensordict.get(NEXT, None)
    if following is None:
        raise MissingKeyError('step_mdp needs a transition, with "next". Call env.step first.')
    if keep_other:
        root = tensordict.exclude(NEXT, RAW, STEP_INDEX).clone(False).update(following.clone(False))
    else:
        root = following.clone(False).update(tensordict.select(ACTION, strict=False))
    if VALID in tensordict:
        # The env spends the step after an end on its reset, so the episode needs none from us.
        root.set(VALID, ~following[DONE])
        root.update({flag: torch.zeros_like(following[flag]) for flag in FLAGS})
    excluded = {REWARD: exclude_reward, ACTION: exclude_action} | dict.fromkeys(FLAGS, exclude_done)
    return root.exclude(*[key for key, is_excluded in excluded.items() if is_excluded])


def replace_root(
    data: TensorDictBase, root: TensorDictBase, layout: Layout, earlier: Sequence[Layout]
) -> None:
    """Put ``root`` in place of one from an earlier step or chain. The policy's keys stay."""
    old = {key for each in earlier for key in each.specs.observation_keys}
    for key in old.difference(layout.action_keys):
        if data.pop(key, None) is not None:
            # Remove the branches that this leaves empty.
            for depth in range(len(path(key)) - 1, 0, -1):
                if not flatten(data[path(key)[:depth]]):
                    del data[path(key)[:depth]]
    for key, value in flatten(root).items():
        data.set(key, value)
