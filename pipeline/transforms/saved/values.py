"""The values of a transform's arguments, to and from plain JSON."""

from __future__ import annotations

import collections.abc
import contextlib
import hashlib
import math
import types
import typing
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from pipeline import specs

Json = Any  # What json.load gives. Its shape is known only once it has been checked.
JsonObject = dict[str, Json]

_DTYPES = {str(v)[len("torch.") :]: v for v in vars(torch).values() if isinstance(v, torch.dtype)}
_SPEC_FIELDS = {
    "Unbounded": (),
    "Bounded": ("low", "high"),
    "Categorical": ("n",),
    "OneHot": ("n",),
    "MultiCategorical": ("nvec",),
    "Binary": (),
}
STORED = "$stored"
_MOST_AS_TEXT = 1024
_by_reference = ContextVar("by_reference", default=False)


class StoredTensor(dict[str, str]):
    """A tensor that is kept beside the JSON, in which it is ``{"$stored": checksum}``."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(self.tensor.view(torch.uint8).numpy().data)
        super().__init__({STORED: digest.hexdigest()[:32]})


@contextlib.contextmanager
def by_reference() -> Iterator[None]:
    """Meanwhile, ``encode`` gives a ``StoredTensor`` for a large tensor, and not its numbers."""
    token = _by_reference.set(True)
    try:
        yield
    finally:
        _by_reference.reset(token)


def stored_in(value: object) -> Iterator[StoredTensor]:
    if isinstance(value, StoredTensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from stored_in(item)


def encode(value: Any, keep_tuples: bool = False) -> Any:
    """Return ``value`` as JSON. What JSON lacks becomes an object with one ``"$tag"``.

    Unless ``keep_tuples``, a tuple becomes a list, which is easier to read and to type.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        items = [encode(item, keep_tuples) for item in value]
        return {"$tuple": items} if keep_tuples and isinstance(value, tuple) else items
    if isinstance(value, torch.dtype):
        return {"$dtype": _name(value)}
    if isinstance(value, (torch.Tensor, np.ndarray)):
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value.copy())
        if _by_reference.get() and tensor.numel() > _MOST_AS_TEXT:
            return StoredTensor(tensor)
        return {"$tensor": {"dtype": _name(tensor.dtype), "values": encode(tensor.tolist())}}
    if isinstance(value, specs.TensorSpec) and type(value).__name__ in _SPEC_FIELDS:
        kind = type(value).__name__
        fields = {name: encode(getattr(value, name)) for name in (*_SPEC_FIELDS[kind], "shape")}
        return {"$spec": {"type": kind, **fields, "dtype": _name(value.dtype)}}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, keep_tuples) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item, keep_tuples)] for key, item in value.items()]}
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def decode(value: Any) -> Any:
    if isinstance(value, StoredTensor):
        return value.tensor.clone()
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if not any(str(key).startswith("$") for key in value):
        return {key: decode(item) for key, item in value.items()}
    tag, body = next(iter(value.items()))
    try:
        if len(value) == 1:
            return _decode_tagged(tag, body)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{value!r:.80} cannot be read: {error!r}") from None
    raise ValueError(f"{tag!r} must be the only entry of its object")


def _decode_tagged(tag: str, body: Any) -> object:
    if tag == "$float":
        return float(body)
    if tag == "$dtype":
        return _DTYPES[body]
    if tag == "$tensor":
        return torch.tensor(decode(body["values"]), dtype=_DTYPES[body["dtype"]])
    if tag == "$dict":
        return {_hashable(decode(key)): decode(item) for key, item in body}
    if tag == "$tuple":
        return tuple(map(decode, body))
    if tag == "$spec":
        fields = {name: decode(body[name]) for name in (*_SPEC_FIELDS[body["type"]], "shape")}
        return getattr(specs, body["type"])(**fields, dtype=_DTYPES[body["dtype"]])
    raise ValueError("the tags are $float, $dtype, $tensor, $dict, $tuple and $spec")


def _hashable(key: Any) -> object:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def conformed(value: Any, hint: object) -> object:
    """Return ``value`` as the annotated type, or raise: Python would take ``"false"`` as true."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return conformed(value, option)
            except TypeError:
                continue
    elif origin is typing.Literal:
        if value in arguments:
            return value
    elif (origin or hint) in (list, tuple, collections.abc.Sequence):
        if isinstance(value, (list, tuple)):
            inner = arguments[0] if arguments and len({*arguments} - {...}) == 1 else Any
            items = [conformed(item, inner) for item in value]
            return tuple(items) if (origin or hint) is tuple else items
    elif (origin or hint) in (dict, Mapping):
        if isinstance(value, Mapping):
            return value
    elif hint in (bool, int, float, str, type(None)):
        if type(value) is hint or (hint is float and type(value) is int):
            return value
        if hint is int and type(value) is float and value.is_integer():
            return int(value)
    elif hint is torch.dtype:
        if isinstance(value, torch.dtype) or (isinstance(value, str) and value in _DTYPES):
            return _DTYPES.get(str(value), value)
    elif hint in (torch.Tensor, np.ndarray):
        if isinstance(value, (torch.Tensor, list)):
            tensor = torch.as_tensor(value)
            return tensor if hint is torch.Tensor else tensor.numpy()
    else:
        return value
    expected = getattr(hint, "__name__", hint) if origin is None else hint
    raise TypeError(f"expected {str(expected).replace('typing.', '')}, but got {value!r:.80}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
