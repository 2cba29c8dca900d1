"""Running a user's actor or critic on transitions."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from pipeline.arrays.values import can_read_freely
from pipeline.envs.policies import check_carried
from pipeline.keys import TIME, Key
from pipeline.objectives.entries import missing_key, read_column

__all__: list[str] = []

_Result = TypeVar("_Result")


def check_critic(name: str, network: object) -> None:
    if network is not None and not (hasattr(network, "in_keys") and hasattr(network, "out_keys")):
        raise TypeError(
            f"{name} must be a tensordict.nn module or None, but got {type(network).__name__}. "
            'Wrap it: TensorDictModule(module, in_keys=["observation"], out_keys=["state_value"]).'
        )


def run(
    network: TensorDictModuleBase,
    call: Callable[[TensorDictBase], _Result],
    data: TensorDictBase,
    where: str = "",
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


def predict_value(
    critic: TensorDictModuleBase, data: TensorDictBase, key: Key, where: str = ""
) -> Tensor:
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
        first_valid = leaf.reshape(batch.numel(), *features).index_select(0, first)[0]
        return torch.where(valid.reshape(*batch, *[1] * len(features)), leaf, first_valid)

    # A lazy stack would apply the function to each of its members, not to the whole batch.
    return cast(TensorDictBase, data.contiguous().apply(overwrite, filter_empty=False))


def over_time(
    network: nn.Module, data: TensorDictBase
) -> contextlib.AbstractContextManager[object]:
    """Make TorchRL's recurrent modules run over the data's time, unless a mode has been set."""
    if TIME not in data.names or not isinstance(network, nn.Module):
        return contextlib.nullcontext()
    found = [each for each in network.modules() if hasattr(type(each), "set_recurrent_mode")]
    if not found:
        return contextlib.nullcontext()
    # Tracing sys.modules fails, since the compiler imports as it goes.
    return torch.compiler.disable(_recurrent_mode)(found, data)


def _recurrent_mode(
    found: list[nn.Module], data: TensorDictBase
) -> contextlib.AbstractContextManager[object]:
    theirs = sys.modules.get("torchrl.modules")  # Whoever has such a module has imported this.
    if theirs is None or theirs.recurrent_mode() is not None:
        return contextlib.nullcontext()
    for module in found:
        if isinstance(module, (theirs.GRUModule, theirs.LSTMModule)):
            _check_data(type(module).__name__, module.in_keys[1], data)
    return theirs.set_recurrent_mode(True)


def _check_data(name: str, state_key: str, data: TensorDictBase) -> None:
    if data.names[-1] != TIME:
        raise ValueError(
            f'TorchRL\'s {name} runs over the last batch dimension, so permute "time" to there.'
        )
    if state_key in data and can_read_freely(data[state_key]):
        firsts = data["is_init"].reshape(-1, data.shape[-1], 1)
        starts = (torch.arange(data.shape[-1]) == 0).reshape(1, -1, 1)
        check_carried(state_key, data[state_key], firsts, starts)
