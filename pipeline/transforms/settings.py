"""Assigning to a transform's settings and keys, which is an edit, and checks of their values."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import nn

from pipeline.engine.node import Node, declare_keys, note_change
from pipeline.engine.settings import built_in_setting_names, parameters_of, setting_names
from pipeline.interrupts import uninterrupted
from pipeline.keys import Key, Keys, as_keys
from pipeline.pickles import is_built_in
from pipeline.transforms.guarded_values import guarded, plain


def is_edit(transform: Node, name: str, value: object) -> bool:
    """Changing a setting is an edit. A counter that a hook keeps on ``self`` is not."""
    cls = type(transform)
    if name in Keys._fields and is_built_in(cls) and name not in parameters_of(cls):
        raise AttributeError(
            f"{cls.__name__} works out its own {name}. Its settings are {list(parameters_of(cls))}."
        )
    if torch.compiler.is_compiling() or name not in setting_names(cls):
        return False
    old = vars(transform).get(name, transform)
    is_plain = type(value) in (bool, int, float, str, type(None))
    return not (is_plain and type(old) is type(value) and old == value)


def change(transform: Node, name: str, value: object) -> None:
    def assign() -> None:
        nn.Module.__setattr__(transform, name, plain(value))  # type: ignore[arg-type]
        _guard(transform, name)
        note_change(transform, name)

    if transform.input_specs is None:  # As in the constructor, nothing depends on it yet.
        assign()
    else:
        uninterrupted(assign)()


@uninterrupted
def assign_keys(transform: Node, **lists: Key | Iterable[Key] | None) -> None:
    changes = {name: None if keys is None else as_keys(keys) for name, keys in lists.items()}
    declare_keys(transform, transform.declared_keys._replace(**changes))


def guard_all(transform: Node) -> None:
    for name in built_in_setting_names(type(transform)):
        _guard(transform, name)


def _guard(transform: Node, name: str) -> None:
    """Keep a setting in a form that shows writes. Users' own hooks read theirs afresh."""
    owner = weakref.ref(transform)  # A transform is freed as soon as its last user lets go.

    def note() -> None:
        if (alive := owner()) is not None:
            note_change(alive, name)

    if name in vars(transform) and name in built_in_setting_names(type(transform)):
        vars(transform)[name] = guarded(vars(transform)[name], note)


def shown(transform: Node) -> str:
    parts = []
    for name in parameters_of(type(transform)):
        value = getattr(transform, name, None)
        if isinstance(value, torch.Tensor):
            readable = value.numel() == 1 and not value.is_meta
            value = value.item() if readable else f"<{tuple(value.shape)}>"
        is_keys = isinstance(value, list) and value
        if is_keys or isinstance(value, (int, float, str, tuple, torch.dtype)):
            parts.append(f"{name}={value!r}")
    return ", ".join(parts)


def check_pairs(transform: Node, keys: Keys) -> None:
    if keys.in_keys is None:
        return
    for ins, written in (keys.in_keys, keys.out_keys), (keys.in_keys_inv or (), keys.out_keys_inv):
        outs = ins if written is None else written
        if len(ins) != len(outs) or (len(outs) > 1 and len(set(outs)) != len(outs)):
            raise ValueError(
                f"{type(transform).__name__} needs one distinct output key for each input key, "
                f"but got {list(ins)} and {list(outs)}."
            )


def check_names_actions(transform: Node) -> None:
    if transform.declared_keys.in_keys_inv is None:
        raise ValueError("It chooses its actions by their specs.")


def check_dim(name: str, dim: object) -> None:
    if not isinstance(dim, int) or dim >= 0:
        raise ValueError(
            f"{name} must be a negative int, counted from the right so that it holds for any "
            f"batch shape, but got {dim!r}."
        )
