"""Adam with a clipped gradient, on all parameters as one vector."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0.0}
_SETTINGS |= {"amsgrad": False, "maximize": False, "fused": True}


class VectorAdam:
    """Parameters begin as views of one vector, so that clipping and a step take one call each.

    A module may move its own at any time, as cuDNN's recurrent layers do. They are then copied.

    Attributes:
        moments: Adam's state, in the order of the networks' parameters.
    """

    def __init__(self, networks: nn.Module, max_grad_norm: float) -> None:
        self._networks, self._max_grad_norm = networks, max_grad_norm
        self._parameters = _of_one_kind(networks)
        self._sizes = [each.numel() for each in self._parameters]
        self._vector = self._joined()
        nn.utils.vector_to_parameters(self._vector, self._parameters)
        self._views = [each.detach() for each in self._parameters]
        for module in networks.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN would otherwise copy them at each call.
                module.flatten_parameters()
        self.moments = {name: torch.zeros_like(self._vector) for name in ("exp_avg", "exp_avg_sq")}
        self.moments["step"] = self._vector.new_zeros((), dtype=torch.float32)

    def follow_networks(self) -> None:
        """Catch up with parameters that have been replaced, frozen or unfrozen."""
        parameters = _of_one_kind(self._networks)
        if [each.numel() for each in parameters] != self._sizes:
            raise ValueError(
                "The networks' parameters have changed in number or size, so the optimiser's "
                "state no longer fits. Start a new run with networks=."
            )
        self._parameters = parameters
        for parameter, momentum in zip(parameters, self.moments["exp_avg"].split(self._sizes)):
            if not parameter.requires_grad:
                momentum.zero_()

    def moments_by_parameter(self) -> dict[str, dict[nn.Parameter, Tensor]]:
        parameters = list(self._networks.parameters())
        parts = {name: self.moments[name].split(self._sizes) for name in ("exp_avg", "exp_avg_sq")}
        return {
            name: {each: part.view_as(each) for each, part in zip(parameters, parts[name])}
            for name in parts
        }

    @contextlib.contextmanager
    def as_vector(self) -> Iterator[Tensor]:
        """Yield the values of all parameters, to be read or changed."""
        if all(map(Tensor.is_set_to, self._parameters, self._views)):
            yield self._vector
            return
        yield (vector := self._joined())
        for parameter, part in zip(self._parameters, vector.split(self._sizes)):
            parameter.detach().copy_(part.view_as(parameter))

    def _joined(self) -> Tensor:
        return torch.cat([each.detach().reshape(-1) for each in self._parameters])

    def descend(self, gradient: Tensor, learning_rate: float | Tensor) -> None:
        excess = torch.linalg.vector_norm(gradient).div_(self._max_grad_norm).clamp_min_(1)
        with self.as_vector() as vector:
            # The functional form spares a step the optimiser class's bookkeeping.
            adam(
                params=[vector],
                grads=[gradient / excess],
                exp_avgs=[self.moments["exp_avg"]],
                exp_avg_sqs=[self.moments["exp_avg_sq"]],
                max_exp_avg_sqs=[],
                state_steps=[self.moments["step"]],
                lr=learning_rate,
                **_SETTINGS,
            )


def _of_one_kind(networks: nn.Module) -> list[nn.Parameter]:
    parameters = list(networks.parameters())
    kinds = {f"{each.dtype} on {each.device}" for each in parameters}
    if len(kinds) != 1:
        raise ValueError(
            f"The parameters must share one dtype and one device, but are {sorted(kinds)}."
        )
    return parameters
