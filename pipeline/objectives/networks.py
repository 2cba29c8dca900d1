"""Running a user's actor or critic on transitions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from pipeline.keys import Key
from pipeline.objectives.entries import missing_key, read_column
from pipeline.objectives.sequence_mode import over_time

__all__: list[str] = []

_Result = TypeVar("_Result")


def check_critic(name: str, network: object) -> None:
    if network is not None and not (hasattr(network, "in_keys") and hasattr(network, "out_keys")):
        raise TypeError(
            f"{name} must be a tensordict.nn module or None, but got {type(network).__name__}. "
            'Wrap it: TensorDictModule(module, in_keys=["observation"], out_keys=["state_value"]).'
        )


def run(
    network: Any, call: Callable[[TensorDictBase], _Result], data: TensorDictBase, where: str = ""
) -> _Result:
    """Return ``call(data)``, and if that fails for want of one of ``network.in_keys``, name it."""
    mode = over_time(network, data)
    try:
        with mode:
            return call(data)
    except Exception as error:
        # Looking afterwards costs a good call nothing, and leaves optional inputs optional.
        for key in network.in_keys:
            if data.get(key, None) is None:
                advice = f"The network lists it in its in_keys, and reads it{where}."
                raise missing_key(data, key, advice) from error
        raise


def predict_value(critic: Any, data: TensorDictBase, key: Key, where: str = "") -> Tensor:
    """Return the critic's values, ``[*batch, 1]``. The critic may write into ``data``."""
    # Otherwise the values stored at collection would pass for the critic's answer.
    if key not in critic.out_keys:
        raise KeyError(
            f"The critic must write {key!r}, but its out_keys are {list(critic.out_keys)}. "
            "Change them, or call set_keys(value=...)."
        )
    return read_column(run(critic, critic, data, where), key)


def overwrite_fillers(data: TensorDictBase, valid: Tensor) -> TensorDictBase:
    """Return a copy in which each filler row repeats the first valid row.

    Masking a network's output is not enough, because a NaN input still reaches the gradient and
    any recurrent state. Dropping the rows would take the time dimension from a recurrent network.
    """
    first = valid.reshape(-1).to(torch.uint8).argmax().reshape(1)
    batch = data.batch_size

    def overwrite(leaf: Tensor) -> Tensor:
        features = leaf.shape[len(batch) :]
        stand_in = leaf.reshape(batch.numel(), *features).index_select(0, first)[0]
        return torch.where(valid.reshape(*batch, *[1] * len(features)), leaf, stand_in)

    # A lazy stack would apply the function to each of its members, not to the whole batch.
    return cast(TensorDictBase, data.contiguous().apply(overwrite, filter_empty=False))
