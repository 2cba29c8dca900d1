"""TorchRL's recurrent modules, which take single steps unless they are told to run over time."""

from __future__ import annotations

import contextlib
import sys

import torch
from tensordict import TensorDictBase
from torch import nn

from pipeline.arrays.values import can_read_freely
from pipeline.envs.policies import check_carried
from pipeline.keys import TIME

__all__: list[str] = []


def over_time(
    network: nn.Module, data: TensorDictBase
) -> contextlib.AbstractContextManager[object]:
    """Make those in ``network`` run over the data's time, unless the caller has set a mode."""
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
