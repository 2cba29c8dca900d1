"""Observations that come from outside the observation space: info entries and pixels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from pipeline.arrays.values import NUMPY_DTYPES, TORCH_DTYPES
from pipeline.envs.backends.attributes import Simulator
from pipeline.envs.backends.old_api import checked_reset
from pipeline.envs.backends.spaces import check_choices, checked_array
from pipeline.envs.infos import Info, as_numbers
from pipeline.errors import MissingKeyError
from pipeline.keys import Frame, Key, as_key, as_keys, path
from pipeline.specs import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from pipeline.specs.composite import specs_of_one
from pipeline.specs.masks import has_mask_name
from pipeline.specs.spec import host_zeros, including

InfoKeys = Key | Iterable[Key] | Mapping[Any, TensorSpec | None] | Composite | None
PIXELS = "pixels"


class Extras:
    """Reads the chosen info entries and the rendered frame of one simulator or vector env."""

    def __init__(
        self, env: Simulator, batch: tuple[int, ...], info_keys: InfoKeys, pixels: bool
    ) -> None:
        self._env, self._batch, self._pixels = env, batch, pixels
        wanted = wanted_specs(info_keys)
        if pixels and env.render_mode != "rgb_array":
            raise ValueError(
                f'from_pixels needs an env made with render_mode="rgb_array", but this one has '
                f"{env.render_mode!r}."
            )
        # What has no spec is learned from a reset, which the first real reset then replaces.
        info = checked_reset(env, None, None)[1] if pixels or None in wanted.values() else {}
        self._info = {key: info_spec(key, spec, info, len(batch)) for key, spec in wanted.items()}
        self.specs: dict[Key, TensorSpec] = dict(self._info)
        if pixels:
            shape = np.shape(env.render())[len(batch) :]
            self.specs[PIXELS] = Bounded(0, 255, shape, None, torch.uint8)

    def read(self, info: Info) -> Frame:
        frame = {}
        for key, spec in self._info.items():
            value, present = lookup(info, key)
            if value is None:
                frame[key] = host_zeros(spec, self._batch)
                continue
            shape, dtype = (*self._batch, *spec.shape), NUMPY_DTYPES[spec.dtype]
            value = as_numbers(value)
            if np.shape(value) == self._batch and spec.shape == (1,):
                value = np.reshape(value, shape)
            frame[key] = checked_array(key, value, shape, dtype)
            if self._batch and present is not None:
                frame[key][~present] = 0
            if isinstance(spec, (Categorical, MultiCategorical)):
                counts = spec.n if isinstance(spec, Categorical) else spec.nvec.tolist()
                check_choices(key, frame[key].astype(np.int64), np.array(counts, np.uint64))
        if self._pixels:
            shape = (*self._batch, *self.specs[PIXELS].shape)
            frame[PIXELS] = checked_array(PIXELS, self._env.render(), shape, np.dtype(np.uint8))
        return frame


def wanted_specs(info_keys: InfoKeys) -> dict[Key, TensorSpec | None]:
    """Return the keys of ``info_keys``, each with its spec if one was given."""
    if isinstance(info_keys, Composite):
        return dict(specs_of_one(info_keys))
    if isinstance(info_keys, Mapping):
        return {as_key(key): spec for key, spec in info_keys.items()}
    return dict.fromkeys(as_keys(info_keys or ()))


def info_spec(key: Key, spec: Any, info: Info, batch_dims: int) -> TensorSpec:
    """Return the spec that was given for an entry, or else the one that a reset's info shows."""
    if spec is not None:
        if not isinstance(spec, TensorSpec) or spec.dtype not in NUMPY_DTYPES:
            raise TypeError(f"info_keys needs a spec for {key!r}, but got {spec!r}.")
        return including(spec, 0)
    value, _ = lookup(info, key)
    if value is None:
        shown = [name for name in info if not str(name).startswith("_")]
        raise MissingKeyError(
            f"The info of a reset has no {key!r}, only {shown}. For an entry that comes "
            f"later, give its spec: info_keys={{{key!r}: Unbounded(())}}."
        )
    array = value if isinstance(value, torch.Tensor) else np.asarray(as_numbers(value))
    dtype = array.dtype if isinstance(array, torch.Tensor) else TORCH_DTYPES.get(array.dtype)
    if dtype is None:
        raise TypeError(f"The info entry {key!r} is {value!r}, which no tensor can hold.")
    shape = array.shape[batch_dims:]
    # A number that is an int at reset may be a float later. float64 holds both.
    is_number = not shape and dtype != torch.bool and not dtype.is_complex
    return Unbounded(shape, None, torch.float64 if is_number else dtype)


def lookup(info: Any, key: Key) -> tuple[Any, Any]:
    """Return an info entry or None, and a vector env's mask of the rows that have it."""
    *branches, name = path(key)
    for branch in branches:
        info = info.get(branch, {})
    value = info.get(name)
    return end_to_end(value) if has_mask_name(key) else value, info.get(f"_{name}")


def end_to_end(mask: Any) -> Any:
    """Join a mask that has a part for each element of its action, also in a vector env's rows."""
    if isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim == 1:
        return np.fromiter(map(end_to_end, mask), object, len(mask))
    is_ragged = isinstance(mask, list) and len({np.shape(part) for part in mask}) > 1
    if not (is_ragged or (isinstance(mask, tuple) and mask)):
        return mask
    if isinstance(mask[0], torch.Tensor):
        return torch.cat(list(mask), -1)
    parts = [np.atleast_1d(end_to_end(part)) for part in mask]
    return np.concatenate(parts, -1)
