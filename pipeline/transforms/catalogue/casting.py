"""Transforms that change the dtype, the device or the encoding of an entry."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from pipeline.arguments import as_count
from pipeline.arrays import Constant, cast, cat, checked_indices, moved
from pipeline.arrays.values import CPU, Array
from pipeline.engine.node import State
from pipeline.keys import REWARD, Frame, Key, Keys
from pipeline.specs import (
    Binary,
    Bounded,
    Categorical,
    FrameSpecs,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)
from pipeline.specs.discrete import holds_choices
from pipeline.specs.frame import chosen_actions
from pipeline.specs.spec import Device, as_device, bounds_of, changed, within
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.default_keys import ChoosesMeasurements
from pipeline.transforms.settings import check_names_actions
from pipeline.transforms.tensor import Function, TensorTransform


class DTypeCastTransform(TensorTransform):
    """Casts entries from ``dtype_in`` to ``dtype_out``, and actions back.

    With no keys given, it takes every observation and action of dtype ``dtype_in``.
    """

    arrays = True
    takes = "entry of dtype_in"

    def __init__(
        self,
        dtype_in: torch.dtype,
        dtype_out: torch.dtype,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dtype_in, self.dtype_out = dtype_in, dtype_out
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        for dtype in self.dtype_in, self.dtype_out:
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"Expected a torch.dtype, but got {dtype!r}.")

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.dtype == self.dtype_in

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        if self.declared_keys.in_keys is not None or self.declared_keys.in_keys_inv is not None:
            return self.declared_keys._replace(in_keys=self.declared_keys.in_keys or ())
        actions = chosen_actions(specs)
        return self.declared_keys._replace(
            in_keys=tuple(key for key in specs.observation_keys if self.accepts(specs[key])),
            in_keys_inv=tuple(key for key in actions if self.accepts(specs[key])),
        )

    def guess_env_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        if self.declared_keys.in_keys is None:
            check_names_actions(self)
        actions = super().guess_env_actions(given)
        return {key: changed(spec, dtype=self.dtype_in) for key, spec in actions.items()}

    def transform_tensor(self, x: Array) -> Array:
        return cast(x, self.dtype_out)

    def inverse_for(self, spec: TensorSpec) -> Function:
        return lambda x: cast(x, spec.dtype)

    def encode_for(self, spec: TensorSpec) -> Function:
        rounds = spec.dtype.is_floating_point and not self.dtype_out.is_floating_point
        return lambda x: cast(x.round() if rounds else x, self.dtype_out)

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        bounds, dtype = bounds_of(spec), self.dtype_out
        if bounds is not None and not dtype.is_floating_point:
            info = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
            highest = 1 if dtype == torch.bool else info.max
            if (bounds[0].double() < info.min).any() or (bounds[1].double() > highest).any():
                bounds = None
        discrete = (Binary, Categorical, MultiCategorical, OneHot)
        if isinstance(spec, discrete) and holds_choices(spec, dtype):
            return changed(spec, dtype=dtype)
        return within(
            bounds and [side.to(dtype) for side in bounds], spec.shape, spec.device, dtype
        )

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        mapped = self.transform_spec(spec)
        if not isinstance(spec, Bounded):
            if type(mapped) is not type(spec):
                raise ValueError(f"{mapped.dtype} cannot hold every action of {spec}.")
            return mapped
        # Round the bounds inward, so that every action of the policy is one of the env.
        own = spec.to(CPU)
        least, most = own.low.double(), own.high.double()
        if not mapped.dtype.is_floating_point:
            low, high = least.ceil(), most.floor()
            if mapped.dtype == torch.bool:
                low, high = low.clamp(min=0), high.clamp(max=1)
            return Bounded(low, high, spec.shape, spec.device, mapped.dtype)
        low, high = own.low.to(mapped.dtype), own.high.to(mapped.dtype)
        low = torch.where(low.double() < least, low.nextafter(high), low)
        high = torch.where(high.double() > most, high.nextafter(low), high)
        return Bounded(low, high, spec.shape, spec.device, mapped.dtype)


class DoubleToFloat(DTypeCastTransform):
    """Casts float64 entries to float32, and actions back; by default all of them."""

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__(torch.float64, torch.float32, in_keys, out_keys, in_keys_inv, out_keys_inv)


class DeviceCastTransform(Transform):
    """Moves whole frames to ``device`` and actions back, or only the observations ``in_keys``."""

    arrays = is_pairwise = True
    bound_constants: torch.device

    def __init__(
        self, device: Device, *, in_keys: KeyList = None, out_keys: KeyList = None
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.device = str(as_device(device))
        self.check_settings()

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        if self.declared_keys.in_keys is not None:
            return self.declared_keys
        return self.declared_keys._replace(in_keys=(*specs.observation_keys, REWARD))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        after = specs.to(self.device) if self.declared_keys.in_keys is None else specs
        for key, out in self.key_pairs:
            after = after.with_entry(out, specs[key].to(self.device))
        return after

    def make_constants(self, specs: FrameSpecs) -> torch.device:
        return as_device(self.device)

    def render(self, frame: Frame, state: State) -> Frame:
        if self.declared_keys.in_keys is None:
            frame = {key: moved(value, self.bound_constants) for key, value in frame.items()}
        return frame | {out: moved(frame[key], self.bound_constants) for key, out in self.key_pairs}

    def inverse(self, frame: Frame) -> Frame:
        assert self.input_specs is not None
        return {key: moved(value, self.input_specs[key].device) for key, value in frame.items()}

    def encode(self, frame: Frame, state: State = None) -> Frame:
        if self.declared_keys.in_keys is not None:
            return frame
        return {key: moved(value, self.bound_constants) for key, value in frame.items()}


class OneHotEncode(TensorTransform, ChoosesMeasurements):
    """Turns integers of shape ``[*shape]`` into one-hots of shape ``[*shape, num_classes]``.

    A ``MultiCategorical`` entry gives the one-hots of its elements end to end, in one dimension.
    By default it takes every ``Categorical`` and ``MultiCategorical`` measurement.

    Args:
        num_classes: Needed only where the spec does not give it, as on recorded data.

    >>> from tensordict import TensorDict
    >>> OneHotEncode(["x"], num_classes=3)(TensorDict(x=torch.tensor(1)))["x"]
    tensor([0., 1., 0.])
    """

    arrays = True
    takes = "integer entry"

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        *,
        num_classes: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.num_classes, self.dtype = num_classes, dtype
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if self.num_classes is not None:
            as_count("num_classes", self.num_classes)

    def accepts(self, spec: TensorSpec) -> bool:
        return not spec.dtype.is_floating_point

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        kinds = (Categorical, MultiCategorical)
        keys = tuple(key for key in self._candidates(specs) if isinstance(specs[key], kinds))
        if keys and self.declared_keys.in_keys is None:
            return self.declared_keys._replace(in_keys=keys)
        return super().choose_keys(specs)

    def _classes(self, spec: TensorSpec) -> int:
        if self.num_classes is None and not isinstance(spec, Categorical):
            raise ValueError(f"{spec} does not say how many classes there are. Pass num_classes.")
        return self.num_classes or spec.n  # type: ignore[attr-defined]

    def _is_ragged(self, spec: TensorSpec) -> bool:
        return isinstance(spec, MultiCategorical) and self.num_classes is None

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        if self._is_ragged(spec):
            return Binary(sum(_counts(spec)), None, spec.device, self.dtype)
        classes = self._classes(spec)
        if isinstance(spec, Categorical) and spec.n > classes:
            raise ValueError(f"num_classes is {classes}, too few for {spec}.")
        return OneHot(classes, (*spec.shape, classes), spec.device, self.dtype)

    def function_for(self, spec: TensorSpec) -> Function:
        counts = _counts(spec) if self._is_ragged(spec) else [self._classes(spec)]
        classes = {count: Constant(torch.arange(count), spec.device) for count in counts}
        name, dtype = _name_of(self), self.dtype

        def encode(x: Array, count: int = counts[0]) -> Array:
            return cast(checked_indices(x, count, name)[..., None] == classes[count].like(x), dtype)

        def encode_each(x: Array) -> Array:
            flat = x.reshape((*x.shape[: x.ndim - spec.ndim], len(counts)))
            return cat([encode(flat[..., i], count) for i, count in enumerate(counts)], -1)

        return encode_each if self._is_ragged(spec) else encode


class Embed(TensorTransform):
    """Looks integers of shape ``[*shape]`` up in a fixed table, giving ``[*shape, *row]``.

    By default it takes the one integer measurement.

    Args:
        table: A tensor or array with one row for each index, or an ``nn.Embedding``. Its memory
            is shared, and no gradient flows through a chain.

    >>> from tensordict import TensorDict
    >>> Embed(torch.eye(3), ["item"])(TensorDict(item=torch.tensor([2])))["item"]
    tensor([[0., 0., 1.]])
    """

    takes = "integer entry"
    table: torch.Tensor

    def __init__(
        self,
        table: torch.Tensor | np.ndarray | nn.Embedding,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        rows = torch.as_tensor(table.weight if isinstance(table, nn.Embedding) else table).detach()
        if rows.ndim < 2:
            raise ValueError(f"table needs shape [indices, *row], but has {tuple(rows.shape)}.")
        self.register_buffer("table", rows)

    def accepts(self, spec: TensorSpec) -> bool:
        return not spec.dtype.is_floating_point and spec.dtype != torch.bool

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        if isinstance(spec, Categorical) and spec.n > len(self.table):
            raise ValueError(f"Its table has {len(self.table)} rows, too few for {spec}.")
        device = spec.device if spec.device.type == "meta" else self.table.device
        return Unbounded(spec.shape + self.table.shape[1:], device, self.table.dtype)

    def transform_tensor(self, x: torch.Tensor) -> torch.Tensor:
        table = self.table.to(x.device) if x.is_meta else self.table
        indices = checked_indices(x, len(table), _name_of(self)).reshape(-1).to(table.device)
        return table.index_select(0, indices).reshape(x.shape + table.shape[1:])


def _counts(spec: TensorSpec) -> list[int]:
    """Return how many choices each element of a discrete entry has."""
    bounds = bounds_of(spec)
    assert bounds is not None
    return (bounds[1].long() + 1).flatten().tolist()


def _name_of(transform: TensorTransform) -> str:
    return f"The {type(transform).__name__} of {transform.in_keys}"
