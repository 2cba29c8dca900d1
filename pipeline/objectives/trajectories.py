"""Functions of a rollout that look at later steps of the same episode."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.arguments import as_count, as_number, check_same_shape
from pipeline.keys import ACTION, DONE, NEXT, REWARD, STEPS_TO_NEXT, TERMINATED, Key, as_key, join
from pipeline.objectives.advantages import continues, generalized_advantage_estimate
from pipeline.objectives.entries import read, read_column, read_flag, read_valid, rollout_time_dim
from pipeline.objectives.seams import seams

__all__ = ["n_step_transitions", "reward_to_go", "sarsa_transitions", "trajectory_ids"]

_LAYOUT = "Pass transitions as env.rollout returns them."


def n_step_transitions(data: TensorDictBase, n_steps: int, gamma: float) -> TensorDictBase:
    """Return transitions that each span ``k`` steps: ``n_steps``, or as many as are left.

    ``"next"`` is that of the last step spanned, flags included, and its ``reward`` is the
    discounted sum over the span. The root gains ``steps_to_next_obs``, which is ``k``, and
    ``discount``, which is ``gamma ** k`` or 0 after termination; both are ``[*batch, T, 1]``. So a
    target is ``reward + discount * value(next)``. On filler rows all three are 0. The other root
    entries, ``"raw"`` included, may share memory with the input.

    ``data`` is a rollout with a ``"time"`` dimension, and is left unchanged. Nothing looks past an
    episode's end, a filler row or the end of the rollout, even where another is joined to it.

    N-step transitions overlap, so :class:`GAE` and the functions of trajectories, this one
    included, refuse them as input. Their ``"raw"`` entry still holds single steps.

    >>> from tensordict import TensorDict
    >>> ends = torch.tensor([[False], [False], [True]])
    >>> after = {"reward": torch.ones(3, 1), "done": ends, "terminated": ends}
    >>> steps = n_step_transitions(TensorDict({"next": after}, [3], names=["time"]), 2, gamma=0.5)
    >>> steps["next", "reward"].tolist(), steps["discount"].tolist()
    ([[1.5], [1.5], [1.0]], [[0.25], [0.0], [0.0]])
    """
    n_steps, gamma = as_count("n_steps", n_steps), as_number("gamma", gamma, high=1)
    dim, linked, valid = _episodes(data, "n_step_transitions")
    reward = read_column(data, (NEXT, REWARD), _LAYOUT)
    terminated = read_flag(data, (NEXT, TERMINATED), _LAYOUT)

    reward = reward.to(torch.promote_types(reward.dtype, torch.float32))
    total, span, reaches = torch.where(valid, reward, 0), valid.long(), linked
    for ahead in range(1, min(n_steps, data.shape[dim])):
        total = total + gamma**ahead * torch.where(reaches, reward.roll(-ahead, dim), 0)
        span = span + reaches
        reaches = reaches & linked.roll(-ahead, dim)
    last = _positions(linked, dim) + (span - 1).clamp_min(0)

    result = data.contiguous()
    result.set(NEXT, _take(result[NEXT], dim, last).set(REWARD, total))
    bootstraps = valid & ~terminated.gather(dim, last)
    result.set("discount", torch.where(bootstraps, gamma ** span.to(total.dtype), 0))
    return result.set(STEPS_TO_NEXT, span)


def reward_to_go(
    data: TensorDictBase,
    gamma: float = 1.0,
    *,
    next_value: Tensor | None = None,
    reward_key: Key = REWARD,
) -> Tensor:
    """Return the discounted sum of rewards from each step on, ``[*batch, T, 1]``; 0 on fillers.

    An episode that is truncated, or outlasts the rollout, counts only the rewards that were seen.
    Give ``next_value``, the value of each ``"next"`` as ``[*batch, T, 1]``, to bootstrap where
    :class:`GAE` does. ``reward_key`` is read under ``"next"``.
    ``data`` is read as in :func:`n_step_transitions`.

    >>> from tensordict import TensorDict
    >>> ends = torch.tensor([[False], [True], [False]])
    >>> after = {"reward": torch.ones(3, 1), "done": ends, "terminated": ends}
    >>> reward_to_go(TensorDict({"next": after}, [3], names=["time"]), gamma=0.5).tolist()
    [[1.5], [1.0], [1.0]]
    """
    dim, linked, valid = _episodes(data, "reward_to_go")
    reward = read_column(data, join(NEXT, as_key(reward_key)), "Pass its name as reward_key.")
    zero = torch.zeros_like(reward)
    if next_value is None:
        rest, terminated = zero, ~linked
    else:
        check_same_shape(reward=reward, next_value=next_value)
        rest = torch.where(linked, 0, next_value)
        terminated = read_flag(data, (NEXT, TERMINATED), _LAYOUT)
    # With lambda 1 and values of 0 inside an episode, the advantage is the return.
    return generalized_advantage_estimate(
        gamma, 1.0, zero, rest, reward, ~linked, terminated, valid=valid, time_dim=dim
    )[0]


def trajectory_ids(data: TensorDictBase) -> Tensor:
    """Number the episodes from 0, one env after another: int64 ``[*batch, T, 1]``, -1 on fillers.

    The numbers are unique within ``data``, and start again at the next call.
    ``data`` is read as in :func:`n_step_transitions`.

    >>> from tensordict import TensorDict
    >>> done = torch.tensor([[True, False, False], [False, False, True]]).unsqueeze(-1)
    >>> data = TensorDict({"next": {"done": done}}, [2, 3], names=[None, "time"])
    >>> trajectory_ids(data).squeeze(-1).tolist()
    [[0, 1, 1], [2, 2, 2]]
    """
    dim, linked, valid = _episodes(data, "trajectory_ids")
    # The last step is never linked, so the roll makes step 0 a start.
    starts = (valid & ~linked.roll(1, dim)).movedim(dim, -1)
    ids = starts.flatten().cumsum(0).reshape(starts.shape).movedim(-1, dim) - 1
    return torch.where(valid, ids, -1)


def sarsa_transitions(
    data: TensorDictBase, gamma: float, *, action_key: Key = ACTION
) -> TensorDictBase:
    """Return the transitions with the following step's action under ``"next"``.

    The root gains ``discount``, which is ``gamma``, or 0 after termination and on filler rows, and
    the bool ``target_valid``; both are ``[*batch, T, 1]``. The target
    ``reward + discount * Q(next)`` is right where ``target_valid`` is true. It is false on filler
    rows, and where the target needs an action that ``data`` does not hold: after a truncation and
    at the end of the rollout. A step with no following action repeats its own, so that ``Q`` can
    be evaluated. The other entries may share memory with the input.
    ``data`` is read as in :func:`n_step_transitions`.

    >>> from tensordict import TensorDict
    >>> ends = torch.tensor([[False], [True], [False]])
    >>> data = TensorDict(
    ...     {"action": [4, 5, 6], "next": {"done": ends, "terminated": ends}}, [3], names=["time"])
    >>> steps = sarsa_transitions(data, gamma=0.5)
    >>> steps["next", "action"].tolist(), steps["discount"].tolist()
    ([5, 5, 6], [[0.5], [0.0], [0.5]])
    >>> steps["target_valid"].tolist()
    [[True], [True], [False]]
    """
    gamma, action_key = as_number("gamma", gamma, high=1), as_key(action_key)
    dim, linked, valid = _episodes(data, "sarsa_transitions")
    terminated = read_flag(data, (NEXT, TERMINATED), _LAYOUT)
    read(data, action_key, "Pass its name as action_key.")

    result = data.contiguous()
    following = _take(result.select(action_key), dim, _positions(linked, dim) + linked)
    result.set(join(NEXT, action_key), following[action_key])
    result.set("discount", gamma * (valid & ~terminated).float())
    return result.set("target_valid", linked | (valid & terminated))


def _episodes(data: TensorDictBase, needed_by: str) -> tuple[int, Tensor, Tensor]:
    """Return the time dimension, where the following row continues the episode, and ``valid``."""
    dim = rollout_time_dim(data, needed_by)
    done = read_flag(data, (NEXT, DONE), _LAYOUT)
    valid = read_valid(data)
    linked = continues(done, valid, dim)
    linked = linked & ~seams(data, linked, dim)
    return dim, linked, torch.ones_like(done) if valid is None else valid


def _positions(like: Tensor, dim: int) -> Tensor:
    return torch.ones_like(like, dtype=torch.int64).cumsum(dim) - 1


def _take(data: TensorDictBase, dim: int, steps: Tensor) -> TensorDictBase:
    """Return ``data`` with each row replaced by the one at its time in ``steps``."""
    axes = [torch.arange(size, device=steps.device) for size in data.shape]
    index = list(torch.meshgrid(axes, indexing="ij"))
    index[dim] = steps.squeeze(-1)
    taken = data[tuple(index)]
    taken.names = data.names
    return taken
