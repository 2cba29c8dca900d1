"""Keeping the caller's gradient, autocast and inference modes away from hooks and simulators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def plain_torch(inference: bool | None = None) -> contextlib.AbstractContextManager[Any]:
    """Turn gradients and autocast off. ``inference``, if given, sets the inference mode too."""
    autocasts = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if autocasts or inference not in (None, torch.is_inference_mode_enabled()):
        return _switching_modes(inference)
    return torch.no_grad()


@contextlib.contextmanager
def _switching_modes(inference: bool | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if inference is not None:
            stack.enter_context(torch.inference_mode(inference))
        with torch.no_grad():  # Last, because leaving inference mode turns gradients on.
            yield
