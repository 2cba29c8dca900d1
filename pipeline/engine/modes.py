"""Keeping the caller's gradient, autocast and inference modes away from hooks and simulators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from tensordict.nn.probabilistic import interaction_type, set_interaction_type
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

_NOTHING_TO_DO = contextlib.nullcontext()


def plain_torch(inference: bool | None = None) -> contextlib.AbstractContextManager[Any]:
    """Turn gradients and autocast off. ``inference``, if given, sets the inference mode too."""
    autocasts = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if autocasts or inference not in (None, torch.is_inference_mode_enabled()):
        return _switching_modes(inference)
    # Both cost less than torch.no_grad(), and a chain enters this for each of a user's functions.
    return torch.set_grad_enabled(False) if torch.is_grad_enabled() else _NOTHING_TO_DO


@contextlib.contextmanager
def _switching_modes(inference: bool | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if inference is not None:
            stack.enter_context(torch.inference_mode(inference))
        with torch.no_grad():  # Last, because leaving inference mode turns gradients on.
            yield


@contextlib.contextmanager
def evaluating(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Put each module in evaluation mode, and afterwards back into the mode that it had."""
    training = [module for network in networks for module in network.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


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
