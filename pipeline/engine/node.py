"""All that the engine knows of a transform, and what it notes on one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from inspect import getmro
from typing import Any, NamedTuple

from torch import nn

from pipeline.arrays.values import Array
from pipeline.engine.moments import Moments
from pipeline.engine.ownership import ChainHolder, holder_of, note_edit
from pipeline.engine.settings import once_for_each_class
from pipeline.engine.statistics import Statistics, moments_of
from pipeline.keys import Frame, Key, Keys
from pipeline.pickles import is_built_in
from pipeline.specs import FrameSpecs, TensorSpec

Position = tuple[int, ...]  # In a chain, and in the chains nested in it.
EpisodeState = dict[Any, Array]  # Under names that its transform chooses.
State = EpisodeState | None
HOOKS = ("update", "learn", "render", "inverse")  # Those that run on frames.
ON_ENTRIES = ("transform_tensor", "inverse_tensor", "function_for", "inverse_for")
# What ``arrays`` speaks of.
_ON_VALUES = frozenset([*HOOKS, *ON_ENTRIES, "encode", "encode_for", "state_after"])

_ORIGINAL = "_original"


class Revisions(NamedTuple):
    """How many changes of settings there had been at the last one of each kind.

    Attributes:
        state: The kind after which the transform's episode state no longer applies.
        meaning: The kind after which that of later transforms no longer does.
    """

    settings: int = 0
    state: int = 0
    meaning: int = 0


class Node(nn.Module):
    """The names that the engine uses. ``Transform`` defines and describes them."""

    transform_specs: Callable[[FrameSpecs], FrameSpecs]
    update: Callable[..., State]
    learn: Callable[..., None]
    render: Callable[..., Frame]
    inverse: Callable[..., Frame]
    encode: Callable[..., Frame]
    fit_statistics: Callable[[Callable[[], Iterable[Frame]]], None]

    check_settings: Callable[[], None]
    choose_keys: Callable[[FrameSpecs], Keys]
    count_draws: Callable[[FrameSpecs], int]
    idle_hooks: Callable[[FrameSpecs], Collection[str]]
    make_constants: Callable[[FrameSpecs], object]
    guess_env_actions: Callable[[Mapping[Key, TensorSpec]], dict[Key, TensorSpec]]
    clone: Callable[[], Node]
    shared_copy: Callable[[], Node]

    arrays: bool
    history: int | None
    statistics: Statistics | None
    frozen: bool
    is_pairwise: bool
    draws_mark_start: bool
    chunk_length: int
    moves_entries: bool
    settings_that_keep_state: tuple[str, ...]
    settings_that_keep_meaning: tuple[str, ...]
    settings_in_state_dict: tuple[str, ...]

    declared_keys: Keys
    bound_keys: Keys
    key_pairs: tuple[tuple[Key, Key], ...]
    input_specs: FrameSpecs | None = None
    revisions = Revisions()


class Branch(Node):
    """A transform whose work is done by its members."""

    def leaves(self, running: bool) -> Iterator[tuple[Position, Node]]:
        """Yield the transforms that do the work, or only those that are switched on."""
        raise NotImplementedError

    def has_load_hooks(self) -> bool:
        """Whether a user has registered anything to run when a state dict is loaded."""
        return bool(self._load_state_dict_pre_hooks or self._load_state_dict_post_hooks)


def all_leaves(node: Node, running: bool = False) -> Iterator[tuple[Position, Node]]:
    return node.leaves(running) if isinstance(node, Branch) else iter([((), node)])


def running_leaves(node: Node) -> Iterator[tuple[Position, Node]]:
    return all_leaves(node, running=True)


def env_of(node: Node) -> ChainHolder | None:
    """A slice has no owner, and is in the env that its members are in."""
    return holder_of(next(all_leaves(node), ((), node))[1])


def moments_in(node: Node) -> Moments | None:
    return None if node.statistics is None else moments_of(node.statistics)


def is_learning(node: Node) -> bool:
    return "learn" in defined_hooks(type(node)) and not node.frozen


def is_fitted(node: Node) -> bool:
    """Whether its statistics come from ``fit`` alone, and from no live step."""
    return overrides(type(node), "fit_statistics")


def measured_keys(node: Node, keys: Keys, specs: FrameSpecs) -> tuple[Key, ...]:
    """Return the inputs of which it has statistics, if it has any."""
    actions = keys.in_keys_inv if is_fitted(node) and not specs.recorded else None
    return (*(keys.in_keys or ()), *(actions or ()))


def note_new_statistics(node: Node) -> None:
    """That is an edit of each copy that shares them."""
    moments = moments_in(node)
    for user in {node, *(moments.users if moments else ())}:
        note_edit(user)


# Whose code the hooks are.


def author_of(cls: type, name: str) -> type:
    """Return the class that gives ``cls`` this attribute."""
    return next(base for base in cls.__mro__ if name in vars(base))


@once_for_each_class
def overrides(cls: type, name: str) -> bool:
    """Whether ``cls`` has a method other than that of ``Transform``, which does nothing."""
    return Node not in author_of(cls, name).__bases__


@once_for_each_class
def defined_hooks(cls: type) -> frozenset[str]:
    return frozenset(name for name in HOOKS if overrides(cls, name))


def active_hooks(node: Node, specs: FrameSpecs) -> frozenset[str]:
    """A built-in may call its own hooks idle, but not those that a subclass has put in."""
    cls = type(node)
    idle = node.idle_hooks(specs)
    if idle and is_built_in(author_of(cls, "idle_hooks")):
        idle = [name for name in idle if is_built_in(author_of(cls, name))]
    return defined_hooks(cls).difference(idle)


def takes_arrays(transform: Node | type[Node]) -> bool:
    """Whether it says ``arrays = True``, and no method on values has been put in since."""
    is_class = isinstance(transform, type)
    lookup = getmro(transform) if is_class else (transform, *getmro(type(transform)))  # type: ignore[arg-type]
    for attributes in map(vars, lookup):
        if "arrays" in attributes:
            return attributes["arrays"] is True
        if not _ON_VALUES.isdisjoint(attributes):
            return False
    return False


def is_trusted(node: Node, methods: Collection[str] | None = None) -> bool:
    """Whether its hooks, or these methods, are the library's and take both kinds of value."""
    cls = type(node)
    authors = (author_of(cls, name) for name in methods or defined_hooks(cls))
    are_replaced = not vars(node).keys().isdisjoint(methods or HOOKS)
    return not are_replaced and all(is_built_in(each) and takes_arrays(each) for each in authors)


# Notes. They go past ``__setattr__``, which would count them as edits.


def declare_keys(node: Node, keys: Keys) -> None:
    vars(node).update(declared_keys=keys, bound_keys=keys, key_pairs=keys.pairs)


def set_frozen(node: Node, frozen: bool) -> None:
    vars(node)["frozen"] = frozen


def note_change(node: Node, setting: str) -> None:
    """Count a change of this setting as an edit."""
    old = node.revisions
    count = old.settings + 1
    vars(node)["revisions"] = Revisions(
        settings=count,
        state=old.state if setting in node.settings_that_keep_state else count,
        meaning=old.meaning if setting in node.settings_that_keep_meaning else count,
    )
    note_edit(node)


# Copies.


def on_trial(node: Node, keys: Keys, declared: Keys | None = None) -> Node:
    """Return ``node`` with these keys. If they are new to it, that is a copy that shares the rest.

    Its methods read their keys from ``self``, and a chain that fails to resolve changes nothing.
    """
    if keys == node.bound_keys and declared is None:
        return node
    trial = object.__new__(type(node))
    vars(trial).update(vars(node), bound_keys=keys, key_pairs=keys.pairs)
    vars(trial).update({"declared_keys": declared or node.declared_keys, _ORIGINAL: node})
    return trial


def original_of(node: Node) -> Node:
    return vars(node).get(_ORIGINAL, node)


def changes_in(trial: Node) -> dict[str, object]:
    """Return the attributes that a copy on trial has and its original does not."""
    own, kept = vars(original_of(trial)), (_ORIGINAL, "declared_keys")
    if own is vars(trial):
        return {}
    return {n: x for n, x in vars(trial).items() if own.get(n, own) is not x and n not in kept}


def detached(node: Node) -> Node:
    """Return a copy that can be bound to other specs without disturbing ``node``."""
    # A snapshot if other shapes would displace statistics that have yet to be filled.
    every = (moments_in(leaf) for _, leaf in running_leaves(node))
    is_unfilled = any(moments and not moments.learned_keys() for moments in every)
    return node.clone() if is_unfilled else node.shared_copy()
