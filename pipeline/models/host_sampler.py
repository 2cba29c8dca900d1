"""A shortcut for sampling from the plainest default actor, with its layers in NumPy.

For a few rows, calling torch's modules costs more than a step of a MuJoCo env does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from pipeline.models.actor_critic import Actor, Layer

_ACTIVATIONS: dict[str, Any] = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}
# In one layer. For more, torch is as quick, and NumPy would start threads of its own.
_MOST_MULTIPLICATIONS = 2**17


def host_sampler(actor: Any, rows: int) -> Callable[[TensorDictBase], TensorDictBase] | None:
    """Return a policy for ``rows`` envs on the CPU, if ``actor`` is small and as it was built.

    It holds only until the actor's modules or parameters are replaced.
    """
    if not (_is_plain(actor) and _is_small(actor, rows)) or any(map(_has_hooks, actor.modules())):
        return None
    (in_key,), (out_key,), (head,) = actor.encoder.inputs, actor.action_keys, actor.heads
    layers = [(*_as_arrays(layer), _ACTIVATIONS[layer.activation]) for layer in actor.body]
    last_weight, last_bias = _as_arrays(head.linear)

    def sample(root: TensorDictBase) -> TensorDictBase:
        x = root[in_key].numpy().astype(np.float32, copy=False)
        for weight, bias, activation in layers:
            x = activation(x.dot(weight) + bias)
        outputs = torch.from_numpy(x.dot(last_weight) + last_bias)
        return root.set(out_key, head.distribution(outputs).sample())

    return sample


def _is_plain(actor: Any) -> bool:
    """Whether it maps one vector to one action, through layers that NumPy has."""
    if type(actor) is not Actor or actor.memory is not None or actor.masks:
        return False
    body: Any = actor.body
    return (
        getattr(actor.encoder, "is_vector", False)
        and [type(head.linear) for head in actor.heads] == [nn.Linear]
        and type(body) is nn.Sequential
        and all(type(layer) is Layer and layer.activation in _ACTIVATIONS for layer in body)
    )


def _is_small(actor: Actor, rows: int) -> bool:
    return all(
        each.is_cpu and each.dtype == torch.float32 and rows * each.numel() <= _MOST_MULTIPLICATIONS
        for each in actor.parameters()
    )


def _has_hooks(module: nn.Module) -> bool:
    """Torch shows a module's hooks only through the handle of one."""
    for register in module.register_forward_pre_hook, module.register_forward_hook:
        with register(print) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


def _as_arrays(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.detach().numpy().T, layer.bias.detach().numpy()
