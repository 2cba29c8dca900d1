"""Which observations are taken where no keys are given."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.keys import NEXT, REWARD_VECTOR, STATE, Key, Keys, join, path
from pipeline.specs import FrameSpecs, TensorSpec
from pipeline.specs.masks import has_mask_name
from pipeline.specs.spec import mask_key_of

# Where Isaac Lab and mjlab, and MuJoCo Playground, put what no robot can measure.
_PRIVILEGED = ("critic", "privileged_state")


def is_mask(specs: FrameSpecs, key: Key) -> bool:
    named = [mask_key_of(specs[action]) for action in specs.action_keys]
    return key in named or has_mask_name(key)


def is_privileged(specs: FrameSpecs, key: Key) -> bool:
    """Whether an entry is for a critic alone, as a world's state is where agents act."""
    return path(key)[0] in _PRIVILEGED or (key == STATE and bool(specs.agent_names))


def is_reward_record(key: Key) -> bool:
    return key == REWARD_VECTOR or path(key)[-1] == "episode_reward"


def measurements(specs: FrameSpecs) -> list[Key]:
    """Return the observations without masks, records of rewards and a policy's memory.

    Other code reads those by name, and needs them as they are.
    """
    return [
        key
        for key in specs.observation_keys
        if not (is_mask(specs, key) or is_reward_record(key))
        and join(NEXT, key) not in specs.action_keys
    ]


def actor_measurements(specs: FrameSpecs) -> list[Key]:
    """Return the measurements that are not privileged, or if there are no others those that are."""
    keys = measurements(specs)
    return [key for key in keys if not is_privileged(specs, key)] or keys


def or_one_observation(
    declared: Keys,
    specs: FrameSpecs,
    fits: Callable[[TensorSpec], bool] = bool,
    takes: str = "observation",
) -> Keys:
    """Default to the one measurement that fits, or if none does the one other observation."""
    if declared.in_keys is not None:
        return declared
    fitting = [key for key in specs.observation_keys if fits(specs[key])]
    keys = [key for key in measurements(specs) if key in fitting] or fitting
    if len(keys) != 1:
        found = f"{keys} all fit" if keys else "none fits"
        raise ValueError(f"Without in_keys it takes the one {takes}, but {found}. Pass in_keys.")
    return declared._replace(in_keys=(keys[0],))


class ChoosesMeasurements:
    """A transform whose default keys are among the measurements, or with ``takes_all`` any."""

    takes_all = False
    declared_keys: Keys

    def _candidates(self, specs: FrameSpecs) -> list[Key]:
        return specs.observation_keys if self.takes_all else measurements(specs)

    def _float_candidates(self, specs: FrameSpecs) -> tuple[Key, ...]:
        keys = tuple(key for key in self._candidates(specs) if specs[key].dtype.is_floating_point)
        if not keys:
            raise ValueError("There is no float observation to normalise. Pass in_keys.")
        return keys


def takes_all(transform: object) -> bool | None:
    """Return whether its default keys spare no observation, or ``None`` if it uses none."""
    if isinstance(transform, ChoosesMeasurements) and transform.declared_keys.in_keys is None:
        return transform.takes_all
    return None


def set_takes_all(transform: object, value: bool) -> None:
    if isinstance(transform, ChoosesMeasurements) and takes_all(transform) not in (None, value):
        transform.takes_all = value
