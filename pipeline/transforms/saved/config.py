"""Chains to and from plain JSON. Loading builds only classes that are already registered."""

from __future__ import annotations

import difflib
import inspect
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pipeline.engine.node import Position
from pipeline.engine.plan import describe
from pipeline.engine.settings import parameters_of
from pipeline.files import check_version
from pipeline.keys import Key, Keys, as_key
from pipeline.transforms.base import Transform
from pipeline.transforms.catalogue.training_only import TrainingOnly
from pipeline.transforms.compose import Compose
from pipeline.transforms.default_keys import set_takes_all, takes_all
from pipeline.transforms.saved.old_releases import OWN, idle_settings
from pipeline.transforms.saved.values import JsonObject, conformed, decode, encode

__all__ = ["from_config", "register_transform", "to_config"]

VERSION = 3
_TAKES_ALL = "$takes_all"
C = TypeVar("C", bound=type[Transform])

_built_in: dict[str, type[Transform]] = {}
_registered: dict[str, type[Transform]] = {}


def register_transform(cls: C) -> C:
    """Let ``to_config`` and ``from_config`` handle a class of your own, under its name.

    Each argument of its constructor must be kept, unchanged, as an attribute of the same name.

    >>> from pipeline.transforms import TensorTransform
    >>> @register_transform
    ... class Gain(TensorTransform):
    ...     def __init__(self, factor: float, in_keys=None):
    ...         super().__init__(in_keys)
    ...         self.factor = factor
    ...     def transform_tensor(self, x):
    ...         return x * self.factor
    >>> from_config([{"type": "Gain", "factor": 2}])[0].factor
    2
    """
    if not (isinstance(cls, type) and issubclass(cls, Transform)):
        raise TypeError(f"register_transform takes a subclass of Transform, but got {cls!r}.")
    taken = _known().get(cls.__name__, cls)
    # A class that is defined again, as in a notebook, replaces its earlier self.
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The name {cls.__name__} is taken by {taken!r}. Rename the class, also in chain "
            f"files. Runs that were saved with it look for {OWN}{cls.__name__}."
        )
    if {"type", "frozen"} & parameters_of(cls).keys():
        raise ValueError(f'{cls.__name__} cannot have an argument named "type" or "frozen".')
    _registered[cls.__name__] = cls
    return cls


def to_config(chain: Transform) -> JsonObject:
    """Return a chain's transforms and their arguments, for ``json.dump``.

    Learned statistics are not part of it; ``state_dict`` has those.

    >>> from pipeline.transforms import CatFrames
    >>> to_config(Compose(CatFrames(N=4, dim=-1)))
    {'version': 3, 'transforms': [{'type': 'CatFrames', 'N': 4, 'dim': -1}]}
    """
    if not isinstance(chain, Transform):
        raise TypeError(f"to_config takes a Transform, but got {type(chain).__name__}.")
    members = chain if isinstance(chain, Compose) else [chain]
    entries = [_entry(member, (index,)) for index, member in enumerate(members)]
    return {"version": VERSION, "transforms": entries}


def from_config(config: Mapping[str, Any] | list[Any]) -> Compose:
    """Build a new chain from what ``to_config`` returns, or from its list of transforms.

    >>> from_config([{"type": "VecNorm", "in_keys": [["some", "obs"]]}])[0].in_keys
    [('some', 'obs')]
    """
    if not isinstance(config, Mapping):
        return _chain(config, (), VERSION)
    version = config.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f'The chain\'s "version" must be an int from 1, but is {version!r}.')
    check_version("The chain", version, VERSION)
    _check_names(config, ["version", "transforms"], "A chain has no entry")
    return _chain(config.get("transforms"), (), version)


def register_built_ins(public: Mapping[str, object]) -> None:
    """Let a chain's JSON name the transforms among these, other than the base classes."""
    for name, cls in public.items():
        is_base = name in ("Transform", "TensorTransform")
        if isinstance(cls, type) and issubclass(cls, Transform) and not is_base:
            _built_in[name] = cls


def _known() -> dict[str, type[Transform]]:
    return _built_in | _registered


def _entry(transform: Transform, position: Position) -> JsonObject:
    if isinstance(transform, Compose):
        members = [_entry(m, (*position, i)) for i, m in enumerate(transform)]
        return {"type": "Compose", "transforms": members}
    if type(transform) is TrainingOnly:
        inner = _entry(transform.transform, (*position, 0))
        entry: JsonObject = {"type": "TrainingOnly", "transform": inner}
        return entry | {"frozen": True} if transform.frozen else entry
    name = type(transform).__name__
    try:
        if _known().get(name) is not type(transform):
            raise TypeError("its class is not registered")
        entry = {"type": name, **_arguments(transform)}
        rebuilt = _build(entry, position, VERSION) if name in _registered else None
        if rebuilt is not None and {"type": name, **_arguments(rebuilt)} != entry:
            raise TypeError("its constructor changes its arguments before it keeps them")
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"The {describe(position, transform)} cannot be saved: {error}. Write it as a "
            "subclass of Transform that keeps plain arguments as attributes, and decorate that "
            "with register_transform."
        ) from None
    if takes_all(transform):
        entry[_TAKES_ALL] = True
    return entry | {"frozen": True} if transform.frozen else entry


def _arguments(transform: Transform) -> JsonObject:
    arguments, declared = {}, transform.declared_keys
    for name, parameter in parameters_of(type(transform)).items():
        # Keys as declared, so that defaults bind again wherever the chain is loaded.
        value = getattr(declared if name in Keys._fields else transform, name)
        default = parameter.default
        if not (isinstance(value, type(default)) and _same(value, default)):
            arguments[name] = _encoded(type(transform), name, value)
    return arguments


def _encoded(cls: type, name: str, value: Any) -> Any:
    """Return an argument as JSON, with its tuples tagged if a user's class would get lists."""
    plain = encode(value)
    if cls in _built_in.values() or name.endswith(("_key", "keys", "_keys_inv")):
        return plain
    exact = encode(value, keep_tuples=True)
    is_starred = parameters_of(cls)[name].kind == inspect.Parameter.VAR_POSITIONAL
    if exact == plain or is_starred:
        return plain
    return plain if encode(_read(cls, name, plain), keep_tuples=True) == exact else exact


def _same(value: object, default: object) -> bool:
    return value is default or (isinstance(value, (int, float, str)) and value == default)


def _chain(entries: object, position: Position, version: int) -> Compose:
    if not isinstance(entries, list):
        raise ValueError(f'"transforms" must be a list of objects, but got {entries!r:.80}.')
    return Compose(*(_build(entry, (*position, i), version) for i, entry in enumerate(entries)))


def _build(entry: object, position: Position, version: int) -> Transform:
    place = f"position {'.'.join(map(str, position))}"
    if not isinstance(entry, Mapping) or not isinstance(entry.get("type"), str):
        raise ValueError(
            f'The transform at {place} must be an object with a "type", such as '
            f'{{"type": "VecNorm"}}, but is {entry!r:.80}.'
        )
    known, name = _known(), entry["type"]
    if name not in known:
        raise ValueError(
            f"Unknown transform {name!r} at {place}. {_nearest(name, known)} A class of your own "
            "needs register_transform before loading, which on the command line takes --import."
        )
    parameters = parameters_of(known[name])
    valid = ["type", "frozen", _TAKES_ALL, *parameters]
    _check_names(entry, valid, f"The {name} at {place} has no argument")
    values = {}
    for argument in [key for key in entry if key != "type"]:
        try:
            values[argument] = _read(known[name], argument, entry[argument])
        except (TypeError, ValueError) as error:
            reason = str(error).rstrip(".")
            raise ValueError(f"Bad {argument!r} for the {name} at {place}: {reason}.") from None
    frozen, spares_none = values.pop("frozen", False), values.pop(_TAKES_ALL, version < 3)
    if version < 3:
        values |= idle_settings(known[name], values)
    if known[name] is Compose:
        transform: Transform = _chain(entry.get("transforms"), position, version)
    elif known[name] is TrainingOnly:
        transform = TrainingOnly(_build(entry.get("transform"), (*position, 0), version))
    else:
        # Arguments up to a starred one can only be passed by position.
        star = next((n for n, p in parameters.items() if p.kind == p.VAR_POSITIONAL), None)
        leading = list(parameters)[: list(parameters).index(star)] if star else []
        if absent := [n for n, p in parameters.items() if p.default is p.empty and n not in values]:
            raise ValueError(f"The {name} at {place} needs the argument {absent[0]!r}.")
        positional = [values.pop(n, parameters[n].default) for n in leading]
        try:
            transform = known[name](*positional, *values.pop(star or "", ()), **values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"Cannot build the {name} at {place}. {error}") from error
    set_takes_all(transform, spares_none)
    return transform.freeze() if frozen else transform


def _read(cls: type, name: str, value: Any) -> Any:
    if (cls, name) in ((Compose, "transforms"), (TrainingOnly, "transform")):
        return value
    value = decode(value)
    if name in ("frozen", _TAKES_ALL):
        return conformed(value, bool)
    try:
        hint = typing.get_type_hints(cls.__init__).get(name, Any)  # type: ignore[misc]
    except (NameError, TypeError):
        hint = Any
    if value is not None and hint is not bool:  # As in del_keys=False.
        if name.endswith("_key"):
            return _key(value)
        if name == "keys" or name.endswith(("_keys", "_keys_inv")):
            return [_key(key) for key in (value if isinstance(value, list) else [value])]
    parameter = parameters_of(cls)[name]
    if value is None and parameter.default is None:
        return None
    if isinstance(value, tuple):  # It was tagged, because its annotation would not restore it.
        return value
    return conformed(value, list if parameter.kind == parameter.VAR_POSITIONAL else hint)


def _key(value: object) -> Key:
    return as_key(tuple(value) if isinstance(value, list) else value)


def _check_names(given: Iterable[object], valid: list[str], complaint: str) -> None:
    for name in given:
        if name not in valid:
            raise ValueError(f"{complaint} {name!r}. {_nearest(str(name), valid)}")


def _nearest(name: str, valid: Iterable[str]) -> str:
    by_case = {option.lower(): option for option in valid}
    match = difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=0)[0]
    return f"The nearest valid name is {by_case[match]!r}."
