"""What networks assume of an env's specs, so that an edit that breaks it can be refused."""

from __future__ import annotations

from typing import Any

from torch import nn

from pipeline.keys import NEXT, Key, as_keys, is_under
from pipeline.models.encoder import Input
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.frame import chosen_actions, shown_keys
from pipeline.specs.masks import choices_of, is_continuous
from pipeline.specs.spec import effective

_ADVICE = "Undo the edit, or start a new run with this chain."
_REFIT = "Without refit=False, or --no-refit, the networks are carried over."


def keys_read(network: object, specs: FrameSpecs) -> list[Key]:
    """Return the entries of a root that a network reads: all observations, if it does not say."""
    if not hasattr(network, "in_keys"):
        return specs.observation_keys
    wanted = as_keys(network.in_keys)
    present = [key for key in shown_keys(specs) if key not in specs.action_keys]
    return [key for key in present if any(is_under(key, branch) for branch in wanted)]


def memory_written(network: nn.Module) -> list[Key]:
    return [key for key in as_keys(getattr(network, "out_keys", ())) if is_under(key, NEXT)]


def writes_memory(network: nn.Module) -> bool:
    return bool(memory_written(network))


class Fit:
    """The kinds and shapes of the networks' inputs and actions."""

    def __init__(self, specs: FrameSpecs, *networks: Any) -> None:
        keys = [key for network in networks for key in keys_read(network, specs)]
        self._inputs = {key: Input.of(specs[key]) for key in keys}
        self._actions = _actions(specs)

    def holds_for(self, specs: FrameSpecs) -> bool:
        try:
            self.check(specs)
        except ValueError:
            return False
        return True

    def check(self, specs: FrameSpecs) -> None:
        """Raise unless an env with these specs gives what was read, and takes what is written."""
        for key, known in self._inputs.items():
            found = Input.of(specs[key]) if key in specs else "nothing there"
            if found != known:
                raise ValueError(
                    f"The chain no longer fits the networks: they read {key!r} as {known}, but "
                    f"it gives {found}. {_ADVICE} {_REFIT}"
                )
        if _actions(specs) != self._actions:
            raise ValueError(
                f"The chain no longer fits the networks: they write {self._actions}, but it takes "
                f"{_actions(specs)}. {_ADVICE} {_REFIT}"
            )


def have_same_actions(old: FrameSpecs, new: FrameSpecs) -> bool:
    """Whether the policy's actions have the same specs, with the bounds that a clip gives them."""
    before, after = (
        {key: effective(specs[key]) for key in chosen_actions(specs)} for specs in (old, new)
    )
    return before == after


def _actions(specs: FrameSpecs) -> dict[Key, str]:
    return {key: _described(specs[key]) for key in chosen_actions(specs)}


def _described(action: TensorSpec) -> str:
    if is_continuous(action):
        return f"{action.dtype} numbers of shape {tuple(action.shape)}"
    low, counts = (part.long().tolist() for part in choices_of(action.to("cpu")))
    return f"{action.dtype} of shape {tuple(action.shape)} with {counts} choices from {low}"
