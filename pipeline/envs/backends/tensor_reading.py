"""Reading the results of a tensor simulator into frames, without reading a value on the host."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.arrays.checks import Fault, deferred_checks, require
from pipeline.arrays.rows import Mask
from pipeline.envs.backends.adapters.protocol import Space, TensorAdapter, Value
from pipeline.envs.backends.array_reading import reward_vector
from pipeline.envs.backends.attributes import unwrapped
from pipeline.envs.backends.extras import InfoKeys, end_to_end, info_spec, lookup, wanted_specs
from pipeline.envs.backends.mask_method import MaskMethod, method_of, rows_have_method
from pipeline.envs.backends.spaces import (
    check_not_observed,
    chosen_entries,
    codec_for,
    leaves_of,
    limits_of,
    observation_key,
    parts_of,
)
from pipeline.envs.infos import Info
from pipeline.keys import (
    ACTION,
    DONE,
    FIRST,
    FLAGS,
    REWARD,
    REWARD_VECTOR,
    TERMINATED,
    TRUNCATED,
    Frame,
    Key,
    join,
)
from pipeline.specs import Categorical, FrameSpecs, MultiCategorical, TensorSpec
from pipeline.specs.frame import with_agents
from pipeline.specs.spec import bounds_of


class TensorReader:
    """Its frames are copies of any buffers that the simulator reuses."""

    mask_method: MaskMethod | None = None

    def __init__(
        self,
        adapter: TensorAdapter,
        info_keys: InfoKeys,
        observation_keys: Key | Iterable[Key] | None,
        reward_vector_size: int | None,
    ) -> None:
        self._simulator, self._batch, device = adapter.simulator, adapter.batch, adapter.device
        space = chosen_entries(adapter.single_observation_space, observation_keys)
        self.spaces = space, adapter.single_action_space
        self.observations = TensorCodec(space, observation_key(space), self._batch, device)
        self._actions = TensorCodec(self.spaces[1], ACTION, self._batch, device)
        wanted = wanted_specs(info_keys)
        # What has no spec is learned from a reset, which the first real reset then replaces.
        info = adapter.reset()[1] if None in wanted.values() else {}
        specs = {key: info_spec(key, spec, info, len(self._batch)) for key, spec in wanted.items()}
        self._info = {key: spec.to(device) for key, spec in (specs | adapter.added).items()}
        check_not_observed(self._info, self.observations.specs)
        vector = {key: spec.to(device) for key, spec in reward_vector(reward_vector_size).items()}
        observed, self._has_vector = self.observations.specs | self._info | vector, bool(vector)
        method = MaskMethod(self.spaces[1], observed)
        if method.specs and method_of(adapter.simulator):
            self.mask_method = method
            observed |= {key: spec.to(device) for key, spec in method.specs.items()}
        elif method.specs and rows_have_method(unwrapped(adapter.simulator)):
            raise TypeError(
                "The envs inside this vector env give masks as NumPy arrays, by action_masks(). "
                "Pass it to GymWrapper, without the wrapper that makes tensors."
            )
        self.specs = with_agents(
            FrameSpecs(observed, self._actions.specs, device=device), adapter.agent_names
        )
        self._choices = {
            key: (bounds[1].to(device), Fault(ValueError, f"{key!r} is outside the space, {spec}."))
            for key, spec in observed.items()
            if isinstance(spec, (Categorical, MultiCategorical)) and (bounds := bounds_of(spec))
        }
        self._unset = self.specs[DONE].zero(self._batch)
        zeros = {
            k: self.specs[k].zero(self._batch) for k in (REWARD, *vector, *self._actions.specs)
        }
        self._first_entries = zeros | dict.fromkeys(FLAGS, self._unset) | {FIRST: ~self._unset}

    def write(self, actions: Frame) -> Value:
        return self._actions.write(actions)

    def rewards(self, reward: Value) -> Frame:
        if not self._has_vector:
            return {REWARD: self._column(REWARD, reward)}
        vector = self._column(REWARD_VECTOR, reward)
        return {REWARD_VECTOR: vector, REWARD: vector.sum(-1, keepdim=True)}

    def flags(self, terminated: Value, truncated: Value) -> Frame:
        flags: Frame = {TERMINATED: self._column(TERMINATED, terminated)}
        flags[TRUNCATED] = self._column(TRUNCATED, truncated)
        return flags | {DONE: flags[TERMINATED] | flags[TRUNCATED], FIRST: self._unset}

    def as_first(self, frame: Frame) -> Frame:
        return frame | self._first_entries

    def observed(self, observation: Value, info: Info) -> Frame:
        observed = self.observations.read(observation) | self.read_info(info)
        self.check_choices(observed)
        if self.mask_method is not None:
            result = method_of(self._simulator)()
            for leaf in self.mask_method.leaves:
                flags = end_to_end(leaf.within(result)).reshape(*self._batch, -1)
                spec, where = self.specs[leaf.key], " from action_masks()"
                observed[leaf.key] = checked_tensor(leaf.key, flags, spec, self._batch, where)
        return observed

    def check_choices(self, observed: Frame) -> None:
        for key, (highest, fault) in self._choices.items():
            require((observed[key] >= 0) & (observed[key] <= highest), fault)

    def read_info(self, info: Info) -> Frame:
        return {key: self._info_entry(info, key, spec) for key, spec in self._info.items()}

    def _column(self, key: Key, value: Value) -> Tensor:
        if isinstance(value, Tensor) and value.shape == self._batch:
            value = value.unsqueeze(-1)
        if isinstance(value, Tensor) and key in FLAGS:
            value = value.bool()
        return checked_tensor(key, value, self.specs[key], self._batch)

    def _info_entry(self, info: Info, key: Key, spec: TensorSpec) -> Tensor:
        value, present = lookup(info, key)
        if value is None:
            return spec.zero(self._batch)
        if isinstance(value, (int, float)):
            value = torch.full((), value, dtype=torch.float64, device=spec.device)
        if isinstance(value, Tensor) and spec.shape.numel() == 1 and value.ndim <= 1:
            # One number, such as a mean for the log, holds for every row.
            value = value.reshape(-1, *spec.shape)
            value = value.expand(*self._batch, *spec.shape) if len(value) == 1 else value
        entry = checked_tensor(key, value, spec, self._batch)
        return entry if present is None else Mask(~present.reshape(-1, 1)).zeroed(entry)


class TensorCodec:
    """Converts the values of one space for a whole batch, without reading any."""

    def __init__(
        self,
        space: Space,
        key: Key | tuple[()],
        batch: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self.specs = {k: s.to(device) for k, s in codec_for(space, key, False).specs.items()}
        self._batch, self._leaves = batch, leaves_of(space, key)
        shifted = [leaf for leaf in self._leaves if leaf.start.any()]
        self._starts = {leaf.key: torch.tensor(leaf.start, device=device) for leaf in shifted}
        self._nesting = _nesting(space, key)
        self._limits = self._limits_on_device()

    def read(self, value: Value, where: str = "") -> Frame:
        """Return copies of a simulator's value. ``where`` is for errors."""
        frame = {}
        for leaf in self._leaves:
            key = leaf.key
            tensor = checked_tensor(key, leaf.within(value), self.specs[key], self._batch, where)
            frame[key] = tensor - self._starts[key] if key in self._starts else tensor
        return frame

    def are_the_same(self, one: Value, other: Value) -> bool:
        """Whether two values of the space have a tensor in common."""
        return any(leaf.within(one) is leaf.within(other) for leaf in self._leaves)

    def write(self, frame: Frame) -> Value:
        """Return a value within the space for the simulator, which it is free to change."""
        return _filled(self._nesting, {key: self._written(key, frame[key]) for key in self.specs})

    def _written(self, key: Key, value: Tensor) -> Tensor:
        if key in self._limits:
            return value.clamp(*self._limits[key])
        return value + self._starts[key] if key in self._starts else value.clone()

    def _limits_on_device(self) -> dict[Key, list[Tensor]]:
        return {
            key: [side.to(spec.device) for side in limits]
            for key, spec in self.specs.items()
            # Torch cannot compare the wider unsigned types.
            if (limits := limits_of(spec)) and (spec.dtype.is_signed or spec.dtype == torch.uint8)
        }


def checked_tensor(
    key: Key, value: Value, spec: TensorSpec, batch: tuple[int, ...], where: str = ""
) -> Tensor:
    """Return a copy of a simulator's tensor in the spec's dtype, which must be able to hold it."""
    if not isinstance(value, Tensor):
        message = f"The simulator gave {key!r} as {type(value).__name__}, not a tensor."
        if isinstance(value, np.ndarray):
            message += " For a simulator of NumPy arrays, use GymWrapper."
        raise TypeError(message)
    if value.shape != (*batch, *spec.shape):
        raise ValueError(
            f"The simulator gave {key!r}{where} with shape {tuple(value.shape)}, but its spec "
            f"says {(*batch, *spec.shape)}."
        )
    cast = value.detach().to(
        spec.device, spec.dtype, copy=True, memory_format=torch.contiguous_format
    )
    checks = deferred_checks()
    if checks is not None and value.dtype != spec.dtype and not spec.dtype.is_floating_point:
        message = f"The simulator gave {key!r} a value that {spec.dtype} cannot hold."
        checks.require(
            cast.double() == value.to(spec.device, torch.float64), Fault(ValueError, message)
        )
    return cast


def _nesting(space: Space, key: Key) -> Value:
    """Return the space's dicts, and its tuples as lists, with a frame's keys for their leaves."""
    parts = {name: _nesting(part, join(key, str(name))) for name, part in parts_of(space)}
    return list(parts.values()) if isinstance(space, spaces.Tuple) else parts or key


def _filled(nesting: Value, values: Frame) -> Value:
    if isinstance(nesting, dict):
        return {name: _filled(part, values) for name, part in nesting.items()}
    if isinstance(nesting, list):
        return tuple(_filled(part, values) for part in nesting)
    return values[nesting]
