"""All that the engine knows of a transform, and of the env that holds it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import nn

from pipeline.arrays import Rows
from pipeline.keys import Frame, Key
from pipeline.specs import FrameSpecs, TensorSpec

Position = tuple[int, ...]  # In a chain, and in the chains nested in it.
State = dict[Any, Any] | None
States = list[State]
# The actions as each step with an inverse received them, by the step's index.
Received = dict[int, Frame]
# What to do with a frame: everything, all but learning, or rendering alone.
# LEARN_PRESENT learns nothing from an absent agent, whose frame is a first frame that is done.
LEARN, LEARN_PRESENT, UPDATE, RENDER = range(4)
# On the host, which rows of a frame begin an episode: none (None), all (True), or some.
First = Rows | bool | None
Inverse = Callable[[Frame, State], Frame]
Run = Callable[[Frame, State, First, int], tuple[Frame, State]]


# Given a step's position and transform, wraps one of its functions in order to time it.
Timer = Callable[[Position, nn.Module, Callable[..., Any]], Callable[..., Any]]


class Keys(NamedTuple):
    """The keys of a transform. ``None`` stands for a list that was left out."""

    in_keys: tuple[Key, ...] | None = None
    out_keys: tuple[Key, ...] | None = None
    in_keys_inv: tuple[Key, ...] | None = None
    out_keys_inv: tuple[Key, ...] | None = None


class Hooks(NamedTuple):
    """The hooks that run on frames. ``None`` stands for one that does nothing."""

    update: Callable[..., State] | None = None
    learn: Callable[..., None] | None = None
    render: Callable[[Frame, State], Frame] | None = None
    inverse: Callable[..., Frame] | None = None


HOOKS = Hooks._fields


class Binding(NamedTuple):
    """What a transform makes of the specs that reach it.

    Attributes:
        keys: Its keys, with the defaults filled in.
        after: The specs that leave it.
        history: How many past frames its output depends on, or ``None`` if there is no bound.
        pairwise: Whether each of ``out_keys`` depends on its own entry of ``in_keys`` alone.
        lagged: Whether ``history`` already counts the step that brought the reward or action.
        revision: Changes with the settings that give its output its meaning.
        state_revision: Changes with the settings that its episode state depends on.
        attributes: What the transform is to store if the whole chain resolves.
        inverse_takes_state: Whether its ``inverse`` is to get its episode state.
        draws: How many random numbers its ``update`` takes for each row.
        marks_start: Whether the first of those is instead 1 in an env's first episodes, and then 0.
    """

    keys: Keys
    after: FrameSpecs
    history: int | None
    pairwise: bool
    lagged: bool
    revision: int
    state_revision: Hashable
    attributes: Mapping[str, Any]
    inverse_takes_state: bool
    draws: int
    marks_start: bool


class Learned(Protocol):
    def learned_keys(self) -> list[Key]:
        """Return the keys of which there has been a sample."""


class Node(Protocol):
    """A transform, or a chain of them."""

    @property
    def transform(self) -> nn.Module:
        """The user's object, which the engine only names and compares."""

    @property
    def input_specs(self) -> FrameSpecs | None:
        """The specs that it was last bound to."""

    @property
    def written_keys(self) -> list[Key]:
        """Its ``out_keys``, as far as they are known before it is resolved."""

    @property
    def declared_keys(self) -> Keys: ...

    @property
    def frozen(self) -> bool: ...

    @property
    def moments(self) -> Learned | None:
        """Its statistics, if it has any."""

    @property
    def learn_takes_mask(self) -> bool:
        """Whether its ``learn`` has an argument ``mask``, for the rows that count."""

    def leaves(self) -> Iterator[tuple[Position, Node]]:
        """Yield the transforms that do the work, without those that are switched off."""

    def holder(self) -> ChainHolder | None:
        """Return the env that it is in."""

    def has_two_owners(self, depth: int) -> bool:
        """Whether it, or a chain around it up to this depth, is held in two places."""

    def resolve(self, specs: FrameSpecs) -> Binding:
        """Check it against ``specs``, and change nothing."""

    def bind(self, specs: FrameSpecs, binding: Binding | None = None) -> None:
        """Store what ``resolve`` has worked out. A chain has no binding of its own."""

    def detached(self) -> Node:
        """Return a copy that can be bound to other specs without disturbing this one."""

    def on_plain_keys(self) -> Node:
        """Return a detached copy whose keys have no "next" in front."""

    def on_actions_alone(self) -> Node:
        """Return a detached copy that reads and writes no observation."""

    def guess_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        """Return the env's side of the actions that it maps, given the policy's, or raise."""

    def hooks(self) -> Hooks:
        """Return its plain torch hooks."""

    def kernel(self) -> Hooks | None:
        """Return hooks that do the same on NumPy arrays, if it has any."""

    def tensor_kernel(self) -> Hooks | None:
        """Return hooks that need no guard and have their constants on the device, if it has any."""

    def settings(self) -> dict[str, Any]:
        """Return those of its constructor's arguments that it keeps as plain attributes."""

    def with_settings(self, values: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Give it these settings for a while. That is no edit."""

    def move_statistics(self) -> None:
        """Bring its statistics to the device of its inputs."""

    def snapshot(self) -> Callable[[], None] | None:
        """Return a function that puts its statistics back as they are now, if it has any."""


class ChainHolder:
    """An env, as the chain that it holds sees it."""

    keep_raw: bool

    @property
    def has_stepped(self) -> bool:
        raise NotImplementedError

    def last_step(self) -> tuple[Frame, Frame]:
        """Return the last row's current observations and reward, before and after the chain."""
        raise NotImplementedError

    def note_edit(self) -> None:
        """Drop whatever was worked out from the chain."""
        raise NotImplementedError

    def resolves(self) -> bool:
        """Resolve the chain if it can be, and say whether it could."""
        raise NotImplementedError

    def specs_before(self, transform: nn.Module) -> FrameSpecs | None:
        """Return the base env's specs if ``transform`` is the whole chain."""
        raise NotImplementedError

    def sample_before(self, transform: nn.Module, frames: int) -> Frame:
        """Return at least this many roots of random steps, as they would reach ``transform``."""
        raise NotImplementedError

    def parent_of(self, transform: nn.Module) -> Any:
        """Return a read-only env of all that comes before ``transform``."""
        raise NotImplementedError
