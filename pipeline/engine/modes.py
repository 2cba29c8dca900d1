"""Keeping the caller's gradient, autocast and inference modes away from hooks and simulators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from tensordict.nn.probabilistic import interaction_type, set_interaction_type

F = TypeVar("F", bound=Callable[..., Any])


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


def restoring_modes(function: F) -> F:
    """Put the gradient mode and the interaction type back if ``function`` raises.

    Their context managers are Python code, so an interrupt can stop them half-way. All later
    training would then run without gradients.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        had_gradients, interaction = torch.is_grad_enabled(), interaction_type()
        try:
            return function(*args, **kwargs)
        except BaseException:
            torch.set_grad_enabled(had_gradients)
            if interaction_type() != interaction:
                set_interaction_type(interaction).__enter__()
            raise

    return cast(F, call)
