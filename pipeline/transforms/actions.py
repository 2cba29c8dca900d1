"""Transforms that change which actions the policy may choose from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.arguments import as_count
from pipeline.arrays import CPU, NUMPY_DTYPES, Array, as_array
from pipeline.engine.protocol import Hooks, Keys, State
from pipeline.keys import ACTION, ACTION_MASK, DEFAULT_MASK, Frame, Key, as_key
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
from pipeline.specs.frame import chosen_actions
from pipeline.specs.masks import MaskFormat
from pipeline.specs.spec import bounds_of, clipped_to, masked
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.guarded_values import plain
from pipeline.transforms.tensor import ArrayFunction, TensorFunction, TensorTransform, action_spec
from pipeline.transforms.values import (
    Clipping,
    as_float64,
    check_broadcast,
    check_continuous,
    rounding_clamp,
)

_OFFSETS = {"low": 0.0, "high": 1.0}


def _float_actions(declared: Keys, specs: FrameSpecs) -> Keys:
    keys = declared.in_keys_inv
    if keys is None:
        actions = chosen_actions(specs)
        keys = tuple(key for key in actions if specs[key].dtype.is_floating_point)
        if not keys and not specs.recorded:
            raise ValueError("There is no continuous action for it to map.")
    return Keys((), (), keys, declared.out_keys_inv)


def _check_finite_bounds(spec: TensorSpec) -> None:
    bounds = bounds_of(spec) if isinstance(spec, Bounded) and spec.dtype.is_floating_point else None
    if bounds is None or not all(side.isfinite().all() for side in bounds):
        raise ValueError(f"It needs a continuous action with finite bounds, but got {spec}.")


class ActionScaling(TensorTransform):
    """Lets the policy act in ``[-1, 1]``, and maps that linearly onto the env's bounds.

    An action outside that range is mapped by the same line; put ``ActionClip`` after this
    transform to prevent it.

    Args:
        in_keys_inv: By default, all continuous actions.
        loc: With ``scale``, map -1 and 1 to ``loc - scale`` and ``loc + scale`` instead.
        standard_normal: If false, the policy acts in ``[0, 1]``.
    """

    def __init__(
        self,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        loc: Any = None,
        scale: Any = None,
        standard_normal: bool = True,
    ) -> None:
        super().__init__(None, None, in_keys_inv, out_keys_inv)
        self.loc, self.scale, self.standard_normal = loc, scale, standard_normal
        self._check_settings()

    def _check_settings(self) -> None:
        super()._check_settings()
        if (self.loc is None) != (self.scale is None):
            raise TypeError("Give both loc and scale, or neither.")
        if self.scale is not None and not (as_float64(self.scale) > 0).all():
            raise ValueError(f"scale must be above 0, but got {self.scale}.")

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        return _float_actions(self._declared, specs)

    def _maps_unnamed_actions(self) -> bool:
        return True

    def _line(self, spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the offset and the slope of the env's action in the policy's."""
        if self.loc is None:
            low, high = (side.double() for side in _bounds_or_infinity(spec))
            loc, scale = (high + low) / 2, (high - low) / 2
        else:
            loc, scale = as_float64(self.loc), as_float64(self.scale)
        return (loc, scale) if self.standard_normal else (loc - scale, 2 * scale)

    def _policy_bounds(self, spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
        if self.loc is None:
            return torch.tensor(-1.0 if self.standard_normal else 0.0), torch.tensor(1.0)
        offset, slope = self._line(spec)
        low, high = (((side - offset) / slope).to(spec.dtype) for side in _bounds_or_infinity(spec))
        return low, high

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        check_continuous(spec)
        if self.loc is None:
            _check_finite_bounds(spec)
        for name, value in zip(("loc", "scale"), self._line(spec)):
            check_broadcast(name, value, spec)
        return Bounded(*self._policy_bounds(spec), spec.shape, spec.device, spec.dtype)

    def _unmap(self, x: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        return self._tensor_unmap(spec, x.device)(x)

    def _tensor_unmap(self, spec: TensorSpec, device: torch.device) -> TensorFunction:
        offset, slope = (value.to(device) for value in self._line(spec))
        clamp = rounding_clamp(self._policy_bounds(spec), _bounds_or_infinity(spec), device)
        return lambda x: clamp(x, x.double() * slope + offset).to(spec.dtype)

    def _array_unmap(self, spec: TensorSpec) -> ArrayFunction:
        tensors = (*self._line(spec), *self._policy_bounds(spec), *_bounds_or_infinity(spec))
        offset, slope, x_low, x_high, low, high = (value.numpy() for value in tensors)
        dtype = NUMPY_DTYPES[spec.dtype]

        def unmap(x: np.ndarray) -> np.ndarray:
            out = x.astype(np.float64) * slope + offset
            inside = (x_low <= x) & (x <= x_high)
            return np.where(inside, np.minimum(np.maximum(out, low), high), out).astype(dtype)

        return unmap


def _bounds_or_infinity(spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
    return bounds_of(spec) or (torch.tensor(-torch.inf), torch.tensor(torch.inf))


class ActionClip(Clipping):
    """Lets the policy act without bounds, and clamps its actions to the env's.

    Args:
        in_keys_inv: By default, all continuous actions.
    """

    def __init__(self, in_keys_inv: KeyList = None, out_keys_inv: KeyList = None) -> None:
        super().__init__(None, None, in_keys_inv, out_keys_inv)

    def _check_settings(self) -> None:
        TensorTransform._check_settings(self)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        return _float_actions(self._declared, specs)

    def _maps_unnamed_actions(self) -> bool:
        return True

    def _guess_action(self, spec: TensorSpec) -> TensorSpec:
        raise ValueError("It clips to the env's bounds.")

    def _typed_limits(self, spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = _bounds_or_infinity(spec)
        return low.to(spec.dtype).contiguous(), high.to(spec.dtype).contiguous()

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        if not isinstance(spec, (Bounded, Unbounded)):
            raise ValueError(f"It needs a continuous action, but got {spec}.")
        return clipped_to(Unbounded(spec.shape, spec.device, spec.dtype), spec)


class ActionDiscretizer(TensorTransform):
    """Splits each element of a bounded action into equal intervals, for the policy to pick from.

    Args:
        num_intervals: One count for all elements, or one for each of the last dimension.
        sampling: Which point of the interval the env gets: ``"median"``, ``"low"``, ``"high"``
            or ``"random"``, which repeats with the env's seed and is the median once deployed.
        categorical: If false, the policy gives a one-hot. The action must then have one element.
    """

    deployed_draw = 0.5

    class SamplingStrategy(str, enum.Enum):
        """Which point of the chosen interval the env gets."""

        MEDIAN, LOW, HIGH, RANDOM = "median", "low", "high", "random"

    def __init__(
        self,
        num_intervals: int | Sequence[int] | torch.Tensor,
        action_key: Key = ACTION,
        out_action_key: Key | None = None,
        sampling: str | None = None,
        categorical: bool = True,
    ) -> None:
        super().__init__(None, None, [action_key], [out_action_key or action_key])
        self.num_intervals = torch.as_tensor(num_intervals).tolist()
        self.action_key, self.out_action_key = action_key, out_action_key
        self.sampling = self.SamplingStrategy(sampling or "median").value
        self.categorical = categorical
        self._check_settings()

    def _check_settings(self) -> None:
        self.SamplingStrategy(self.sampling)
        for count in np.ravel(plain(self.num_intervals)):
            as_count("num_intervals", count)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        out = self.out_action_key or self.action_key
        return Keys((), (), (as_key(self.action_key),), (as_key(out),))

    def _policy_spec(self, spec: TensorSpec) -> TensorSpec:
        _check_finite_bounds(spec)
        counts = as_float64(self.num_intervals).long()
        check_broadcast("num_intervals", counts, spec)
        if self.categorical and spec.ndim:
            return MultiCategorical(counts.expand(spec.shape), spec.shape, spec.device)
        if spec.shape.numel() != 1:
            raise ValueError(f"categorical=False needs an action of one element, but got {spec}.")
        return (Categorical if self.categorical else OneHot)(int(counts), None, spec.device)

    def _unmap(self, x: torch.Tensor, spec: Any) -> torch.Tensor:
        return self._tensor_unmap(spec, x.device)(x)

    def _tensor_unmap(self, spec: TensorSpec, device: torch.device) -> TensorFunction:
        point, offset = self._point(spec, device), _OFFSETS.get(self.sampling, 0.5)
        return lambda x: point(x, offset)

    def _point(self, spec: TensorSpec, device: torch.device) -> Callable[..., torch.Tensor]:
        """Return the env's action as a function of the policy's, and of a place from 0 to 1."""
        low, high = (side.to(device, torch.float64) for side in _bounds_or_infinity(spec))
        counts = as_float64(self.num_intervals).to(device)

        def point(x: torch.Tensor, offset: torch.Tensor | float) -> torch.Tensor:
            if not self.categorical:
                x = x.long().argmax(-1).reshape(x.shape[:-1] + spec.shape)
            share = (x.double() + offset) / counts
            return (low + share * (high - low)).maximum(low).minimum(high).to(spec.dtype)

        return point

    # With random sampling, the state has the place in its interval that the next action gets.

    def count_draws(self, specs: FrameSpecs) -> int:
        is_random = self.sampling == "random" and not specs.recorded
        return specs[self.in_keys_inv[0]].shape.numel() if is_random else 0

    def _inverse_takes_state(self, specs: FrameSpecs) -> bool:
        return bool(self.count_draws(specs)) or super()._inverse_takes_state(specs)

    def _is_random(self) -> bool:
        return self.input_specs is not None and bool(self.count_draws(self.input_specs))

    def _random_hooks(self, point: Callable[[Array, Array], Array]) -> Hooks:
        (key,), (chosen,) = self.in_keys_inv, self.out_keys_inv
        shape = self._spec(key).shape

        def update(frame: Frame, state: State, draws: Array) -> State:
            return {key: draws.reshape(draws.shape[:-1] + shape)}

        def inverse(frame: Frame, state: Any) -> Frame:
            others = {name: value for name, value in frame.items() if name != chosen}
            return others | {key: point(frame[chosen], state[key])}

        return Hooks(update=update, inverse=inverse)

    def _hooks(self) -> Hooks:
        if not self._is_random():
            return super()._hooks()
        spec = self._spec(self.in_keys_inv[0])
        return self._random_hooks(self._point(spec, spec.device))

    def _tensor_kernel(self) -> Hooks:
        return self._hooks() if self._is_random() else super()._tensor_kernel()

    def _kernel(self) -> Hooks:
        if not self._is_random():
            return super()._kernel()
        point = self._point(self._spec(self.in_keys_inv[0]), CPU)
        return self._random_hooks(lambda x, at: as_array(point(torch.tensor(x), torch.tensor(at))))


class ActionMask(Transform):
    """Names the observation ``mask_key`` as the mask of an action, non-zero for what is allowed.

    Random actions and the default networks respect it; a policy of your own reads it itself. It
    has a flag for each choice. For a ``MultiDiscrete``, those of all elements lie end to end, or
    the mask has the shape ``nvec``, with a flag for each combination.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> env = TransformedEnv(GymEnv("Taxi-v4", info_keys=["action_mask"]), ActionMask())
    >>> data = env.rollout(50)
    >>> bool(data["action_mask"].gather(-1, data["action"][:, None]).all())
    True
    """

    def __init__(self, action_key: Key = ACTION, mask_key: Key = DEFAULT_MASK) -> None:
        super().__init__([mask_key], ())
        self.action_key, self.mask_key = as_key(action_key), as_key(mask_key)

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        return Keys((as_key(self.mask_key),), ())

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        mask = specs[self.mask_key]
        if specs.recorded:  # The action only notes its mask, for default keys to spare.
            if self.action_key not in specs.action_keys:
                return specs
            noted = masked(specs[self.action_key], as_key(self.mask_key))
            return specs.with_action(self.action_key, noted)
        if ACTION_MASK in specs:
            raise ValueError("There is another ActionMask before it, and an env takes only one.")
        action = action_spec(specs, self.action_key)
        MaskFormat.of(action, mask)
        specs = specs.with_action(self.action_key, masked(action, as_key(self.mask_key)))
        return specs.with_entry(ACTION_MASK, Binary(None, mask.shape, mask.device, torch.bool))

    def render(self, frame: Frame, state: State) -> Frame:
        if self.input_specs is not None and self.input_specs.recorded:
            return frame
        return frame | {ACTION_MASK: frame[self.mask_key] != 0}

    def _kernel(self) -> Any:
        return self._hooks()


class ShownMask(Transform):
    """Gives back as ``mask_key`` the mask of an ``ActionMask``, if the chain has since taken it."""

    def __init__(self, mask_key: Key) -> None:
        super().__init__([ACTION_MASK], [mask_key])
        self.mask_key = mask_key

    def _bind_keys(self, specs: FrameSpecs) -> Keys:
        is_hidden = ACTION_MASK in specs and self.mask_key not in specs
        return self._declared if is_hidden else Keys((), ())

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        return specs.with_entry(self.mask_key, specs[ACTION_MASK]) if self.in_keys else specs

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {shown: frame[hidden] for hidden, shown in self._pairs()}

    def _kernel(self) -> Any:
        return self._hooks()
