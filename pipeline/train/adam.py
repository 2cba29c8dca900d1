"""Adam with a clipped gradient, on all parameters as one vector."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0.0}
_SETTINGS |= {"amsgrad": False, "maximize": False, "fused": True}


class VectorAdam:
    """Each parameter is a view of ``vector``, so that clipping and a step take one call each.

    Attributes:
        moments: Adam's state, in the order of the networks' parameters.
    """

    def __init__(self, networks: nn.Module, max_grad_norm: float) -> None:
        self._networks, self._max_grad_norm = networks, max_grad_norm
        self._tie()
        self.moments = {name: torch.zeros_like(self.vector) for name in ("exp_avg", "exp_avg_sq")}
        self.moments["step"] = self.vector.new_zeros((), dtype=torch.float32)
        self.follow_networks()

    def follow_networks(self) -> None:
        """Catch up with parameters that have been replaced, frozen or unfrozen."""
        parameters = list(self._networks.parameters())
        if [each.numel() for each in parameters] != self._sizes:
            raise ValueError(
                "The networks' parameters have changed in number or size, so the optimiser's "
                "state no longer fits. Start a new run with networks=."
            )
        storage = self.vector.untyped_storage().data_ptr()
        if any(each.untyped_storage().data_ptr() != storage for each in parameters):
            self._tie()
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

    def _tie(self) -> None:
        parameters = list(self._networks.parameters())
        kinds = {f"{each.dtype} on {each.device}" for each in parameters}
        if len(kinds) != 1:
            raise ValueError(
                f"The parameters must share one dtype and one device, but are {sorted(kinds)}."
            )
        self._sizes = [each.numel() for each in parameters]
        self.vector = torch.cat([each.detach().reshape(-1) for each in parameters])
        nn.utils.vector_to_parameters(self.vector, parameters)

    def descend(self, gradient: Tensor, learning_rate: float | Tensor) -> None:
        excess = torch.linalg.vector_norm(gradient).div_(self._max_grad_norm).clamp_min_(1)
        # The functional form spares a step the optimiser class's bookkeeping.
        adam(
            params=[self.vector],
            grads=[gradient / excess],
            exp_avgs=[self.moments["exp_avg"]],
            exp_avg_sqs=[self.moments["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[self.moments["step"]],
            lr=learning_rate,
            **_SETTINGS,
        )
