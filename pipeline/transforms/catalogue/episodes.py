"""Transforms that follow the course of an episode."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from pipeline.arguments import as_count
from pipeline.arrays import full_like, zeros_like
from pipeline.engine.node import EpisodeState, State
from pipeline.keys import DONE, FIRST, NEXT, TERMINATED, TRUNCATED, Frame, Key, Keys, as_key, join
from pipeline.specs import Bounded, Composite, FrameSpecs, TensorSpec, Unbounded
from pipeline.specs.composite import specs_of_one
from pipeline.specs.frame import check_size
from pipeline.specs.spec import allows
from pipeline.transforms.base import Transform
from pipeline.transforms.catalogue.entries import check_fill

_MOST_STEPS = torch.iinfo(torch.int64).max


class StepCounter(Transform):
    """Adds ``"step_count"``, int64 of shape ``[1]``, and truncates episodes at ``max_steps``.

    ``step_count_key`` gives the count another name. Its history is the whole episode.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> data = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(3)).rollout(10)
    >>> data["next", "step_count"].flatten(), data["next", "truncated"].flatten()
    (tensor([1, 2, 3]), tensor([False, False,  True]))
    """

    arrays = True
    settings_that_keep_state = ("max_steps",)

    def __init__(self, max_steps: int | None = None, *, step_count_key: Key = "step_count") -> None:
        super().__init__((), [step_count_key])
        self.max_steps, self.step_count_key = max_steps, as_key(step_count_key)
        self.check_settings()

    def check_settings(self) -> None:
        if self.max_steps is not None:
            as_count("max_steps", self.max_steps)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        flags = () if self.max_steps is None else (TRUNCATED, DONE)
        return Keys((), (as_key(self.step_count_key), *flags))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        most = self.max_steps or _MOST_STEPS
        spec = Bounded(0, most, (1,), specs[DONE].device, torch.int64)
        return specs.with_entry(self.out_keys[0], spec)

    # Whether the limit is reached is state, so that a new limit takes effect with the next step.

    def update(self, frame: Frame, state: State) -> State:
        count = zeros_like(frame[FIRST], torch.int64) if state is None else state["count"] + 1
        return {"count": count, "over": count >= (self.max_steps or _MOST_STEPS)}

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        key, count, most = as_key(self.step_count_key), state["count"], self.max_steps
        if most is None:
            return frame | {key: count}
        truncated = frame[TRUNCATED] | state["over"]
        count = count.clip(max=most)
        return frame | {key: count, TRUNCATED: truncated, DONE: frame[TERMINATED] | truncated}


class InitTracker(Transform):
    """Adds ``"is_init"``, bool of shape ``[1]``, which is true on an episode's first frame.

    ``init_key`` gives it another name. Its ``history`` is 1.
    """

    arrays = True
    history = 1

    def __init__(self, init_key: Key = "is_init") -> None:
        super().__init__(FIRST, [init_key])
        self.init_key = as_key(init_key)

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        return Keys((FIRST,), (as_key(self.init_key),))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        return specs.with_entry(self.init_key, specs[FIRST])

    def render(self, frame: Frame, state: State) -> Frame:
        return frame | {as_key(self.init_key): frame[FIRST]}


class TensorDictPrimer(Transform):
    """Carries a recurrent policy's state from step to step, and clears it on reset.

    The policy reads each key at the root and writes its new value under ``"next"``. A key that it
    does not write keeps its value. Its ``history`` is 1.

    Args:
        primers: Specs by key, for one env; they may also be given as keyword arguments. A
            ``Composite`` may have batch dimensions.
        default_value: The value on a first frame: one number, or numbers by key.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), TensorDictPrimer(hidden=Unbounded(1)))
    >>> def policy(data):
    ...     data["next", "hidden"] = data["hidden"] + 1
    ...     return data.set("action", torch.tensor(0))
    >>> env.rollout(3, policy)["hidden"].flatten()
    tensor([0., 1., 2.])
    """

    history = 1
    arrays = is_pairwise = True

    def __init__(
        self,
        primers: Mapping[Key, TensorSpec] | Composite | None = None,
        *,
        default_value: float | Mapping[Key, float] = 0,
        **named: TensorSpec,
    ) -> None:
        if primers is not None and named:
            raise TypeError("Give the specs as one mapping or as keyword arguments, not both.")
        nested = primers if isinstance(primers, Composite) else Composite(primers or named)
        specs = specs_of_one(nested)
        super().__init__([join(NEXT, key) for key in specs], list(specs))
        self.primers, self.default_value = specs, default_value
        self.check_settings()

    def check_settings(self) -> None:
        for key, value in self._defaults().items():
            spec = self.primers[key]
            check_size(key, spec.shape)
            check_fill("default_value", value, spec)
            if not allows(spec, torch.full(spec.shape, value, dtype=spec.dtype)):
                raise ValueError(f"default_value {value} of {key!r} is outside {spec}.")

    def _defaults(self) -> dict[Key, float]:
        if not isinstance(self.default_value, Mapping):
            return dict.fromkeys(self.primers, self.default_value)
        given = {as_key(key): value for key, value in self.default_value.items()}
        if given.keys() != self.primers.keys():
            raise ValueError(f"default_value has keys {list(given)}, not {list(self.primers)}.")
        return given

    def choose_keys(self, specs: FrameSpecs) -> Keys:
        return Keys(tuple(join(NEXT, key) for key in self.primers), tuple(self.primers))

    def transform_specs(self, specs: FrameSpecs) -> FrameSpecs:
        device = specs[DONE].device
        for written, key in self.key_pairs:
            if key in specs and not specs.recorded:
                raise ValueError(f"{key!r} exists already, and would be lost.")
            spec = self.primers[key].to(device)
            specs = specs.with_entry(key, spec)
            specs = specs.with_action(written, Unbounded(spec.shape, device, spec.dtype))
        return specs

    def update(self, frame: Frame, state: State) -> State:
        if state is not None:
            return {key: frame[written] for written, key in self.key_pairs}
        defaults = self._defaults()
        return {key: full_like(frame[written], defaults[key]) for written, key in self.key_pairs}

    def render(self, frame: Frame, state: EpisodeState) -> Frame:
        return frame | state

    def inverse(self, frame: Frame) -> Frame:
        assert self.input_specs is not None
        return {key: frame[key] for key in self.input_specs.action_keys}

    def encode(self, frame: Frame, state: EpisodeState) -> Frame:  # type: ignore[override]
        """No action of the env's tells what a policy carries, so that keeps its value."""
        return frame | {written: state[key] for written, key in self.key_pairs}
