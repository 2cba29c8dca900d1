"""Which observations are taken where no keys are given."""

from __future__ import annotations

from pipeline.keys import NEXT, REWARD_VECTOR, STATE, Key, is_under, join, path
from pipeline.specs import FrameSpecs
from pipeline.specs.masks import has_mask_name
from pipeline.specs.spec import mask_key_of

_PRIVILEGED = "critic"  # The group in which Isaac Lab and mjlab put what no robot can measure.


def is_mask(specs: FrameSpecs, key: Key) -> bool:
    named = [mask_key_of(specs[action]) for action in specs.action_keys]
    return key in named or has_mask_name(key)


def is_privileged(specs: FrameSpecs, key: Key) -> bool:
    """Whether an entry is for a critic alone, as a world's state is where agents act."""
    return is_under(key, _PRIVILEGED) or (key == STATE and bool(specs.agent_names))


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
