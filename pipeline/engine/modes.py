"""Keeping the caller's gradient, autocast and inference modes away from hooks and simulators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from tensordict.nn.probabilistic import InteractionType, interaction_type, set_interaction_type
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

_NOTHING_TO_DO = contextlib.nullcontext()
_ACCELERATOR = (torch.accelerator.current_accelerator() or torch.device("cuda")).type


def plain_torch(inference: bool | None = None) -> contextlib.AbstractContextManager[object]:
    """Turn gradients and autocast off. ``inference``, if given, sets the inference mode too."""
    autocasts = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(_ACCELERATOR)
    if autocasts or inference not in (None, torch.is_inference_mode_enabled()):
        return _switching_modes(inference)
    # Both cost less than torch.no_grad(), and a chain enters this for each of a user's functions.
    return torch.set_grad_enabled(False) if torch.is_grad_enabled() else _NOTHING_TO_DO


@contextlib.contextmanager
def _switching_modes(inference: bool | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", _ACCELERATOR)):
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


def make_repeatable(network: nn.Module) -> None:
    """Switch off dropout and batch statistics, so that a sample gives one result in any batch.

    cuDNN's recurrent layers have no gradients in evaluation mode, so those only lose their dropout.
    """
    for module in network.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
        elif module.training:
            module.training = False


def interacting(kind: InteractionType | None) -> set_interaction_type:
    """Set the interaction type for this thread. tensordict's default is the whole process."""
    return set_interaction_type(kind, thread_local=True)


def restoring_modes(function: F) -> F:
    """Put the gradient mode and this thread's interaction type back if ``function`` raises.

    Their context managers are Python code, so an interrupt can stop them half-way. All later
    training would then run without gradients.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        had_gradients = torch.is_grad_enabled()
        # Only a block that has been entered knows whether the thread had a type of its own, and
        # each exit from it restores that. A thread without one must go on following the process.
        block = interacting(interaction_type())
        with block:
            pass
        try:
            return function(*args, **kwargs)
        except BaseException:
            torch.set_grad_enabled(had_gradients)
            block.__exit__(None, None, None)
            raise

    return cast(F, call)
