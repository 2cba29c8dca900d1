"""The state dict format: tensors only, with a versioned JSON header for each transform."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from pipeline.keys import Key, as_key, path

if TYPE_CHECKING:
    from pipeline.transforms.base import Transform

VERSION = 1
HEADER = "_header"
_MOMENTS = ("count", "mean", "m2")


def entries(transform: Transform, prefix: str) -> dict[str, torch.Tensor]:
    """Return the header and the statistics of one transform, without its members."""
    statistics = transform.statistics
    learned = [] if statistics is None else statistics._learned_keys()
    header = {"version": VERSION, **_identity(transform), "statistics": list(map(path, learned))}
    state = {prefix + HEADER: torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}
    for index, key in enumerate(learned):
        assert statistics is not None
        for name, value in statistics._export(key).items():
            state[f"{prefix}statistics.{index}.{name}"] = value
    return state


def check(chain: Transform, state: Mapping[str, Any]) -> None:
    """Raise unless all of ``state`` can be loaded into ``chain``."""
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a state dict, but got {type(state).__name__}.")
    own = chain.state_dict()
    bound = _is_bound(chain)
    unclaimed = set(state)
    for prefix in [name.removesuffix(HEADER) for name in own if name.endswith(HEADER)]:
        transform: Any = chain.get_submodule(prefix.rstrip("."))
        for key, moments in _read(transform, state, prefix).items():
            if bound:
                _check_shape(transform, key, moments["mean"].shape)
        for names in own, state:
            ours = {
                n for n in names if n == prefix + HEADER or n.startswith(f"{prefix}statistics.")
            }
            unclaimed -= ours
            own = {name: value for name, value in own.items() if name not in ours}
    if unclaimed != own.keys():
        raise _another_chain(
            f"it lacks {sorted(own.keys() - unclaimed)} and has {sorted(unclaimed - own.keys())} "
            "in excess"
        )
    for name, value in own.items():
        if isinstance(value, torch.Tensor) and getattr(state[name], "shape", None) != value.shape:
            raise _another_chain(f"{name!r} does not have shape {tuple(value.shape)}")


def split(chains: Mapping[str, Any], state: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Return each chain with its checked part of an env's state, given the chains by prefix."""
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a state dict, but got {type(state).__name__}.")
    strays = [name for name in state if not str(name).startswith(tuple(chains))]
    if strays:
        raise _another_chain(f"no chain of this env has a place for {strays[:3]}")
    parts = []
    for prefix, chain in chains.items():
        part = {n.removeprefix(prefix): value for n, value in state.items() if n.startswith(prefix)}
        chain._check_state(part)
        parts.append((chain, part))
    return parts


def load_hook(transform: Transform, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load and remove the entries of one transform, before ``nn.Module`` loads the rest."""
    learned = _read(transform, state, prefix)
    del state[prefix + HEADER]
    if transform.statistics is not None:
        transform.statistics._reset()
        for index, (key, moments) in enumerate(learned.items()):
            transform.statistics._import(key, **moments)
            for name in _MOMENTS:
                del state[f"{prefix}statistics.{index}.{name}"]
    transform._changed()


def _identity(transform: Transform) -> dict[str, Any]:
    declared = transform._declared._asdict()
    keys = {name: [list(path(key)) for key in keys] for name, keys in declared.items() if keys}
    settings = {name: bool(getattr(transform, name)) for name in transform._beside_tensors}
    return {"type": type(transform).__name__, **keys, **settings}


def _read(
    transform: Transform, state: Mapping[str, Any], prefix: str
) -> dict[Key, dict[str, torch.Tensor]]:
    """Check one transform's header, and return its saved moments by key."""
    place = f"position {prefix.rstrip('.')}" if prefix else "the top"
    ours = _identity(transform)
    if prefix + HEADER not in state:
        raise _another_chain(f"it has nothing for the {ours['type']} at {place}")
    try:
        header = json.loads(bytes(state[prefix + HEADER].to(torch.uint8).tolist()))
        version = int(header["version"])
        keys = [as_key(tuple(key)) for key in header["statistics"]] if version <= VERSION else []
        learned = {
            key: {name: state[f"{prefix}statistics.{index}.{name}"].double() for name in _MOMENTS}
            for index, key in enumerate(keys)
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The state dict is damaged at {place}: {error!r}. Nothing was loaded."
        ) from error
    if version > VERSION:
        raise ValueError(
            f"The state dict has format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade rl-pipeline. Nothing was loaded."
        )
    theirs = {name: header[name] for name in ours if name in header}
    if any(ours[name] != value for name, value in theirs.items()):
        raise _another_chain(f"at {place} it has {theirs}, where this chain has {ours}")
    for key, moments in learned.items():
        count, mean, m2 = moments.values()
        finite = all(value.isfinite().all() for value in moments.values())
        if not finite or count.ndim or count <= 0 or mean.shape != m2.shape or (m2 < 0).any():
            raise ValueError(
                f"The saved statistics of {key!r} at {place} are damaged. Nothing was loaded."
            )
    return learned


def _is_bound(chain: Transform) -> bool:
    """Whether the chain's inputs are known, because it is in an env that resolves."""
    env = chain._env()
    return env is not None and env._resolves()


def _check_shape(transform: Transform, key: Key, shape: torch.Size) -> None:
    assert transform.input_specs is not None
    inputs = {name: tuple(transform.input_specs[name].shape) for name in transform.in_keys}
    if inputs.get(key) != tuple(shape):
        raise _another_chain(
            f"its {type(transform).__name__} has statistics of shape {tuple(shape)} for {key!r}, "
            f"where the inputs here are {inputs}"
        )


def _another_chain(reason: str) -> ValueError:
    return ValueError(f"The state dict is from another chain: {reason}. Nothing was loaded.")
