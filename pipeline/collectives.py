"""Collectives of ``torch.distributed`` on tensors of any device, with gloo or NCCL."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

__all__: list[str] = []


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def sendable(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Return the tensor itself if the group's backend takes its device, and otherwise a copy."""
    kinds = [part.partition(":")[0] for part in distributed.get_backend_config(group).split(",")]
    return tensor if tensor.device.type in kinds else tensor.to(kinds[0])


def gather_tensors(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Return the tensors of all ranks, which have one shape, along a new first dimension."""
    own = sendable(tensor, group).contiguous()
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(parts, own, group)
    return torch.stack(parts).to(tensor.device)


def gather_objects(value: Any, group: ProcessGroup | None = None) -> list[Any]:
    values = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(values, value, group)
    return values
