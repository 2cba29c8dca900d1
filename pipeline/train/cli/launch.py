"""Joining the other processes that torchrun has started."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator

import torch
from torch import distributed

from pipeline.collectives import in_process_group

_PATIENCE = datetime.timedelta(minutes=10)  # For a rank that lives, but does not answer.


@contextlib.contextmanager
def with_other_ranks() -> Iterator[None]:
    """Under torchrun, be in its process group, and on this rank's GPU."""
    if in_process_group() or not {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        yield
        return
    gpus = torch.cuda.device_count() if distributed.is_nccl_available() else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        distributed.destroy_process_group()
