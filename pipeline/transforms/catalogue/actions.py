"""Transforms that change which actions the policy may choose from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch

from pipeline.arguments import as_count
from pipeline.arrays import Constant, between, cast, library_of
from pipeline.arrays.values import Array
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import ACTION, ACTION_MASK, DEFAULT_MASK, Frame, Key, Keys, as_key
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
from pipeline.specs.frame import action_spec, chosen_actions
from pipeline.specs.masks import MaskFormat
from pipeline.specs.spec import bounds_of, clipped_to, masked
from pipeline.transforms.base import KeyList, Transform
from pipeline.transforms.catalogue.values import (
    Clipping,
    Numbers,
    as_float64,
    check_broadcast,
    check_continuous,
    rounding_clamp,
)
from pipeline.transforms.guarded_values import plain
from pipeline.transforms.settings import check_names_actions
from pipeline.transforms.tensor import Function, TensorTransform

_OFFSETS = {"low": 0.0, "high": 1.0}


class _OfFloatActions(TensorTransform):
    """By default, it maps all continuous actions."""

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        keys = self.declared_keys.in_keys_inv
        if keys is None:
            keys = tuple(key for key in chosen_actions(specs) if specs[key].dtype.is_floating_point)
            if not keys and not specs.recorded:
                raise ValueError("There is no continuous action for it to map.")
        return Keys((), (), keys, self.declared_keys.out_keys_inv)

    def guess_env_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        check_names_actions(self)
        return super().guess_env_actions(given)


def _check_finite_bounds(spec: TensorSpec) -> None:
    bounds = bounds_of(spec) if isinstance(spec, Bounded) and spec.dtype.is_floating_point else None
    if bounds is None or not all(side.isfinite().all() for side in bounds):
        raise ValueError(f"It needs a continuous action with finite bounds, but got {spec}.")


class ActionScaling(_OfFloatActions):
    """Lets the policy act in ``[-1, 1]``, and maps that linearly onto the env's bounds.

    An action outside that range is mapped by the same line; put ``ActionClip`` after this
    transform to prevent it. As actions run through a chain in reverse,
    ``Compose(ActionScaling(), ActionClip())`` clamps to ``[-1, 1]`` and then scales.

    Args:
        in_keys_inv: By default, all continuous actions.
        loc: With ``scale``, map -1 and 1 to ``loc - scale`` and ``loc + scale`` instead.
        standard_normal: If false, the policy acts in ``[0, 1]``.
    """

    arrays = True

    def __init__(
        self,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        loc: Numbers | None = None,
        scale: Numbers | None = None,
        standard_normal: bool = True,
    ) -> None:
        super().__init__(None, None, in_keys_inv, out_keys_inv)
        self.loc, self.scale, self.standard_normal = loc, scale, standard_normal
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if (self.loc is None) != (self.scale is None):
            raise TypeError("Give both loc and scale, or neither.")
        if self.scale is not None and not (as_float64(self.scale) > 0).all():
            raise ValueError(f"scale must be above 0, but got {self.scale}.")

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

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        check_continuous(spec)
        if self.loc is None:
            _check_finite_bounds(spec)
        for name, value in zip(("loc", "scale"), self._line(spec)):
            check_broadcast(name, value, spec)
        return Bounded(*self._policy_bounds(spec), spec.shape, spec.device, spec.dtype)

    def inverse_for(self, spec: TensorSpec) -> Function:
        offset, slope = (Constant(value, spec.device) for value in self._line(spec))
        clamp = rounding_clamp(self._policy_bounds(spec), _bounds_or_infinity(spec), spec.device)

        def to_env(x: Array) -> Array:
            return cast(
                clamp(x, cast(x, torch.float64) * slope.like(x) + offset.like(x)), spec.dtype
            )

        return to_env

    def encode_for(self, spec: TensorSpec) -> Function:
        loc, scale = self._line(spec)
        offset, slope = (Constant(x, spec.device) for x in (loc, scale.where(scale > 0, 1)))
        return lambda x: cast((cast(x, torch.float64) - offset.like(x)) / slope.like(x), spec.dtype)


def _bounds_or_infinity(spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
    return bounds_of(spec) or (torch.tensor(-torch.inf), torch.tensor(torch.inf))


class ActionClip(_OfFloatActions, Clipping):
    """Lets the policy act without bounds, and clamps its actions to the env's.

    Args:
        in_keys_inv: By default, all continuous actions.
    """

    def __init__(self, in_keys_inv: KeyList = None, out_keys_inv: KeyList = None) -> None:
        super().__init__(None, None, in_keys_inv, out_keys_inv)

    def check_settings(self) -> None:
        TensorTransform.check_settings(self)

    def guess_env_actions(self, given: Mapping[Key, TensorSpec]) -> dict[Key, TensorSpec]:
        if super().guess_env_actions(given):
            raise ValueError("It clips to the env's bounds.")
        return {}

    def _typed_limits(self, spec: TensorSpec) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = _bounds_or_infinity(spec)
        return low.to(spec.dtype), high.to(spec.dtype)

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        if not isinstance(spec, (Bounded, Unbounded)):
            raise ValueError(f"It needs a continuous action, but got {spec}.")
        return clipped_to(Unbounded(spec.shape, spec.device, spec.dtype), spec)

    def encode_for(self, spec: TensorSpec) -> Function:
        return lambda x: x


class ActionDiscretizer(TensorTransform):
    """Splits each element of a bounded action into equal intervals, for the policy to pick from.

    Args:
        num_intervals: One count for all elements, or one for each of the last dimension.
        action_key, out_action_key: The action as the env names it, and as the policy does if that
            differs.
        sampling: Which point of the interval the env gets: ``"median"``, the default, ``"low"``,
            ``"high"`` or ``"random"``, which repeats with the env's seed and is the median once
            deployed.
        categorical: If false, the policy gives a one-hot. The action must then have one element.
    """

    arrays = True
    history = 0
    deployed_draw = 0.5

    class SamplingStrategy(str, enum.Enum):
        """Which point of the chosen interval the env gets."""

        MEDIAN, LOW, HIGH, RANDOM = "median", "low", "high", "random"

        def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
            return str, (self.value,)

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
        self.check_settings()

    def check_settings(self) -> None:
        self.SamplingStrategy(self.sampling)
        for count in np.ravel(plain(self.num_intervals)):
            as_count("num_intervals", count)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        out = self.out_action_key or self.action_key
        return Keys((), (), (as_key(self.action_key),), (as_key(out),))

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        _check_finite_bounds(spec)
        counts = as_float64(self.num_intervals).long()
        check_broadcast("num_intervals", counts, spec)
        if self.categorical and spec.ndim:
            return MultiCategorical(counts.expand(spec.shape), spec.shape, spec.device)
        if spec.shape.numel() != 1:
            raise ValueError(f"categorical=False needs an action of one element, but got {spec}.")
        return (Categorical if self.categorical else OneHot)(int(counts), None, spec.device)

    def inverse_for(self, spec: TensorSpec) -> Callable[..., Array]:
        low, high = (Constant(side.double(), spec.device) for side in _bounds_or_infinity(spec))
        counts = Constant(as_float64(self.num_intervals), spec.device)
        is_one_hot, usual_place = not self.categorical, _OFFSETS.get(self.sampling, 0.5)

        def to_env(x: Array, place: Array = usual_place) -> Array:
            """``place`` is where in its interval the action lies, from 0 to 1."""
            least, most = low.like(x), high.like(x)
            if is_one_hot:
                x = cast(x, torch.int64).argmax(-1).reshape((*x.shape[:-1], *spec.shape))
            share = (cast(x, torch.float64) + place) / counts.like(x)
            return cast(between(least + share * (most - least), least, most), spec.dtype)

        return to_env

    def encode_for(self, spec: TensorSpec) -> Callable[..., Array]:
        low, high = (side.double() for side in _bounds_or_infinity(spec))
        counts, usual_place = as_float64(self.num_intervals), _OFFSETS.get(self.sampling, 0.5)
        widths = ((high - low) / counts).where(high > low, 1)
        least, width, last = (Constant(x, spec.device) for x in (low, widths, counts - 1))
        classes = Constant(torch.arange(int(counts.max())), spec.device)
        dtype, dims = self.policy_spec(spec).dtype, spec.ndim

        def to_policy(x: Array, place: Array = usual_place) -> Array:
            exact = (cast(x, torch.float64) - least.like(x)) / width.like(x) - place
            index = library_of(x).minimum(exact.round().clip(0, None), last.like(x))
            if not self.categorical:
                index = index.reshape((*x.shape[: x.ndim - dims], 1)) == classes.like(x)
            return cast(index, dtype)

        return to_policy

    # With random sampling, the state has the place in its interval that the next action gets.

    def count_draws(self, specs: FrameSpecs) -> int:
        is_random = self.sampling == "random" and not specs.recorded
        return specs[self.in_keys_inv[0]].shape.numel() if is_random else 0

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        idle = super().idle_hooks(specs)
        return idle if self.count_draws(specs) else ["update", *idle]

    def update(self, frame: Frame, state: State, draws: Array = None) -> State:
        if draws is None or self.input_specs is None:
            return None
        key = self.in_keys_inv[0]
        return {key: draws.reshape((*draws.shape[:-1], *self.input_specs[key].shape))}

    def inverse(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        if not state:
            return super().inverse(frame)
        ((chosen, key, to_env),) = self.bound_constants.backward
        others = {name: value for name, value in frame.items() if name != chosen}
        return others | {key: to_env(frame[chosen], state[key])}  # type: ignore[call-arg]

    def encode(self, frame: Frame, state: State = None) -> Frame:
        assert self.input_specs is not None
        ((key, chosen),) = self.bound_keys.action_pairs
        others = {name: value for name, value in frame.items() if name != key}
        to_policy, place = self.encode_for(self.input_specs[key]), [state[key]] if state else []
        return others | {chosen: to_policy(frame[key], *place)}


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

    arrays = True

    def __init__(self, action_key: Key = ACTION, mask_key: Key = DEFAULT_MASK) -> None:
        super().__init__([mask_key], ())
        self.action_key, self.mask_key = as_key(action_key), as_key(mask_key)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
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
        return frame | {ACTION_MASK: cast(frame[self.mask_key] != 0, torch.bool)}

    def idle_hooks(self, specs: FrameSpecs) -> Collection[str]:
        return ["render"] if specs.recorded else []


class ShownMask(Transform):
    """Gives back as ``mask_key`` the mask of an ``ActionMask``, if the chain has since taken it."""

    arrays = True

    def __init__(self, mask_key: Key) -> None:
        super().__init__([ACTION_MASK], [mask_key])
        self.mask_key = mask_key

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        is_hidden = ACTION_MASK in specs and self.mask_key not in specs
        return self.declared_keys if is_hidden else Keys((), ())

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        return specs.with_entry(self.mask_key, specs[ACTION_MASK]) if self.in_keys else specs

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {shown: frame[hidden] for hidden, shown in self.key_pairs}
