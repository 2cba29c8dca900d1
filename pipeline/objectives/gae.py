"""The module that writes advantages into a rollout."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from pipeline.arguments import as_number
from pipeline.engine.modes import evaluating, restoring_modes
from pipeline.keys import DONE, NEXT, RAW, REWARD, TERMINATED, VALID, Key, as_keys, join
from pipeline.objectives.advantages import (
    continues,
    generalized_advantage_estimate,
    standardize_advantage,
)
from pipeline.objectives.entries import (
    read_column,
    read_flag,
    read_valid,
    rollout_time_dim,
    with_keys,
)
from pipeline.objectives.networks import check_critic, overwrite_fillers, predict_value
from pipeline.objectives.seams import seams
from pipeline.objectives.sequences import FrameSequence, can_read_in_order

__all__ = ["GAE"]


@dataclass(frozen=True)
class _GAEKeys:
    advantage: Key = "advantage"
    value_target: Key = "value_target"
    value: Key = "state_value"
    reward: Key = REWARD
    done: Key = DONE
    terminated: Key = TERMINATED
    valid: Key = VALID


class GAE(nn.Module):
    """Generalised advantage estimation on a rollout that has a ``"time"`` dimension.

    Reads ``reward``, ``done`` and ``terminated`` under ``"next"``, and ``valid`` if it is there.
    Writes ``advantage`` and ``value_target``, ``[*batch, T, 1]`` and without gradient, into the
    rollout, and returns it. Both are 0 on filler rows. A truncated episode and the end of a
    rollout, also of one that is joined to another, bootstrap from the next value. A terminated
    episode does not.

    Run it before you flatten or sample, since data with no dimension named ``"time"`` is refused.
    Where rollouts are joined along it, sums stop at the seam as at a truncation. The index of raw
    steps shows a seam, and so does an observation whose ``"next"`` is otherwise mostly the
    following root. Only that index shows that steps were shuffled.

    Args:
        gamma: The discount, from 0 to 1.
        lmbda: From 0, for one-step TD errors, to 1, for Monte Carlo returns.
        value_network: A ``tensordict.nn`` critic, whose values are written to the root and to
            ``"next"`` as ``state_value``. With ``None`` they are read from there. It gets each
            row's frames in order, last ones included, so it may read them as a sequence.
        average_gae: Standardise the advantages over all valid steps. Targets are not affected.

    >>> from tensordict import TensorDict
    >>> zero, ends = torch.zeros(2, 1), torch.tensor([[False], [True]])
    >>> after = {"reward": zero + 1, "state_value": zero, "done": ends, "terminated": ends}
    >>> data = TensorDict({"state_value": zero, "next": after}, [2], names=["time"])
    >>> GAE(gamma=0.5, lmbda=1.0, value_network=None)(data)["advantage"].tolist()
    [[1.5], [1.0]]
    """

    def __init__(
        self,
        gamma: float,
        lmbda: float,
        value_network: TensorDictModuleBase | None,
        average_gae: bool = False,
    ) -> None:
        super().__init__()
        check_critic("value_network", value_network)
        self.gamma = as_number("gamma", gamma, high=1)
        self.lmbda = as_number("lmbda", lmbda, high=1)
        self.value_network = value_network
        self.average_gae = average_gae
        self.tensor_keys = _GAEKeys()

    def set_keys(self, **keys: Key) -> None:
        """Change the keys that are read and written; ``tensor_keys`` shows the current ones.

        The arguments are ``advantage``, ``value_target``, ``value`` and ``valid``, and, given
        without their ``"next"``, ``reward``, ``done`` and ``terminated``.
        """
        self.tensor_keys = with_keys(self.tensor_keys, keys)

    @restoring_modes
    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Write ``advantage`` and ``value_target`` into a rollout, and return it."""
        keys = self.tensor_keys
        dim = rollout_time_dim(data, "GAE")
        reward = read_column(data, join(NEXT, keys.reward))
        done = read_flag(data, join(NEXT, keys.done))
        terminated = read_flag(data, join(NEXT, keys.terminated))
        valid = read_valid(data, keys.valid)
        written = () if self.value_network is None else as_keys(self.value_network.out_keys)
        ignored = [keys.value, keys.reward, keys.done, keys.terminated, *written]
        done = done | seams(data, continues(done | terminated, valid, dim), dim, ignored)
        value, next_value = self._values(data, continues(done | terminated, valid, dim), valid, dim)

        advantage, target = generalized_advantage_estimate(
            self.gamma,
            self.lmbda,
            value.detach(),
            next_value.detach(),
            reward.detach(),
            done,
            terminated,
            valid=valid,
            time_dim=dim,
        )
        if self.average_gae:
            advantage = standardize_advantage(advantage, valid=valid, min_std=1e-4)

        data.set(keys.advantage, advantage)
        data.set(keys.value_target, target)
        if self.value_network is not None:
            data.set(keys.value, value)
            data.set(join(NEXT, keys.value), next_value)
        return data

    @torch.no_grad()
    def _values(
        self, data: TensorDictBase, linked: Tensor, valid: Tensor | None, dim: int
    ) -> tuple[Tensor, Tensor]:
        critic, key = self.value_network, self.tensor_keys.value
        if critic is None:
            advice = "Give GAE a value_network, or store values both at the root and under 'next'."
            return read_column(data, key, advice), read_column(data, join(NEXT, key), advice)

        roots, nexts = (side.exclude(NEXT, RAW) for side in (data, data[NEXT]))
        if valid is not None:
            roots, nexts = overwrite_fillers(roots, valid), overwrite_fillers(nexts, valid)
        with evaluating([critic] if isinstance(critic, nn.Module) else []):
            if can_read_in_order(critic, roots, nexts):
                sequence = FrameSequence(critic, roots, nexts, linked, dim)
                value, next_value = sequence.split(predict_value(critic, sequence.frames, key))
            else:
                value = predict_value(critic, roots.copy(), key, " at the root")
                next_value = predict_value(critic, nexts.copy(), key, " under 'next' as well")
        if valid is None:
            return value, next_value
        return torch.where(valid, value, 0), torch.where(valid, next_value, 0)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, lmbda={self.lmbda}, average_gae={self.average_gae}"
