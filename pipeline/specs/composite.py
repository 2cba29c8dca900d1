"""The spec of a nested TensorDict."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from tensordict import TensorDict, TensorDictBase

from pipeline.errors import MissingKeyError
from pipeline.keys import Key, as_key, join, nest, path
from pipeline.specs.spec import Device, Immutable, Shape, TensorSpec, as_size, unbatched


class Composite(Immutable):
    """Specs by nested key. ``shape`` is the batch shape, with which every entry's shape begins.

    >>> from pipeline.specs import Unbounded
    >>> spec = Composite({("arm", "angle"): Unbounded((8, 3))}, shape=(8,))
    >>> spec["arm", "angle"].shape
    torch.Size([8, 3])
    >>> spec.keys(include_nested=True, leaves_only=True)
    [('arm', 'angle')]
    """

    shape: torch.Size
    _entries: dict[str, TensorSpec | Composite]

    def __init__(
        self,
        specs: Mapping[Any, Any] | None = None,
        /,
        *,
        shape: Shape | None = None,
        **named: object,
    ) -> None:
        size = as_size(shape)
        groups: dict[str, Any] = {}
        for key, spec in _leaves({**(specs or {}), **named}):
            if spec.shape[: len(size)] != size:
                raise ValueError(
                    f"The shape of {key!r}, {tuple(spec.shape)}, does not begin with the "
                    f"Composite's shape {tuple(size)}."
                )
            name, *rest = path(key)
            if name in groups and not (rest and isinstance(groups[name], dict)):
                raise ValueError(f"Key {name!r} is given twice, or as both a spec and a branch.")
            if rest:
                groups.setdefault(name, {})[tuple(rest)] = spec
            else:
                groups[name] = spec
        entries = {
            name: Composite(group, shape=size) if isinstance(group, dict) else group
            for name, group in groups.items()
        }
        vars(self).update(shape=size, _entries=entries)

    @property
    def ndim(self) -> int:
        """The number of batch dimensions."""
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the entries if they all agree, and otherwise ``None``."""
        dtypes = {spec.dtype for spec in self.values(True, True)}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def device(self) -> torch.device | None:
        """The device of the entries if they all agree, and otherwise ``None``."""
        devices = {spec.device for spec in self.values(True, True)}
        return devices.pop() if len(devices) == 1 else None

    def items(
        self, include_nested: bool = False, leaves_only: bool = False
    ) -> list[tuple[Key, Any]]:
        """Return the keys with their specs, chosen as for ``keys``."""
        items: list[tuple[Key, Any]] = []
        for name, spec in self._entries.items():
            if isinstance(spec, TensorSpec) or not leaves_only:
                items.append((name, spec))
            if isinstance(spec, Composite) and include_nested:
                items += [(join(name, key), sub) for key, sub in spec.items(True, leaves_only)]
        return items

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        """Return the keys: optionally also the nested ones, and only those of leaves."""
        return [key for key, _ in self.items(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        """Return the specs, chosen as for ``keys``."""
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def get(self, key: Key, default: Any = None) -> Any:
        """Return the spec under a key, or ``default`` if there is none."""
        spec: Any = self
        for name in path(as_key(key)):
            if not isinstance(spec, Composite) or name not in spec._entries:
                return default
            spec = spec._entries[name]
        return spec

    def zero(self, shape: Shape = ()) -> TensorDict:
        """Return a TensorDict with zeros for each key."""
        zeros = {key: spec.zero(shape) for key, spec in self.items(True, True)}
        return nest(zeros, as_size(shape) + self.shape)

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> TensorDict:
        """Return a TensorDict with a random valid value for each key."""
        draws = {key: spec.rand(shape, generator=generator) for key, spec in self.items(True, True)}
        return nest(draws, as_size(shape) + self.shape)

    def is_in(self, value: TensorDictBase) -> bool:
        """Whether every entry is in ``value`` and fits. Other keys of ``value`` are ignored."""
        return isinstance(value, (TensorDictBase, Mapping)) and all(
            spec.is_in(value.get(name, None)) for name, spec in self._entries.items()
        )

    def expand(self, *shape: Any) -> Composite:
        """Return this spec with leading dimensions added; ``shape`` is the whole new shape."""
        size = as_size(shape[0] if len(shape) == 1 else shape)
        entries = {key: spec.expand(size + spec.shape[self.ndim :]) for key, spec in self.items()}
        return Composite(entries, shape=size)

    def to(self, device: Device) -> Composite:
        """Return the same specs on another device."""
        return Composite({key: spec.to(device) for key, spec in self.items()}, shape=self.shape)

    def clone(self) -> Composite:
        """Return this spec. As it is immutable, it is as good as a copy."""
        return self

    def __getitem__(self, key: Key) -> Any:
        spec = self.get(key)
        if spec is None:
            raise MissingKeyError(f"No spec for {key!r}. The keys are {self.keys(True, True)}.")
        return spec

    def __setitem__(self, key: Key, spec: object) -> NoReturn:
        raise TypeError("Specs are immutable. Build a new Composite instead.")

    def __contains__(self, key: Key) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Composite)
            and self.shape == other.shape
            and self._entries == other._entries
        )

    def __hash__(self) -> int:
        return hash((self.shape, frozenset(self._entries.items())))

    def __repr__(self) -> str:
        lines = [f"{name}: {spec!r}," for name, spec in self._entries.items()]
        body = textwrap.indent("\n".join([*lines, f"shape={tuple(self.shape)}"]), "    ")
        return f"Composite(\n{body})"


def specs_of_one(composite: Composite) -> dict[Key, TensorSpec]:
    """Return the leaves by key, without the composite's batch dimensions."""
    return {key: unbatched(spec, composite.ndim) for key, spec in composite.items(True, True)}


def _leaves(specs: Mapping[Any, Any] | Composite) -> Iterator[tuple[Key, TensorSpec]]:
    for key, spec in specs.items():
        if isinstance(spec, TensorSpec):
            yield as_key(key), spec
        elif isinstance(spec, (Composite, Mapping)):
            yield from ((join(as_key(key), name), leaf) for name, leaf in _leaves(spec))
        else:
            raise TypeError(f"The entry {key!r} must be a spec, but got {spec!r}.")
