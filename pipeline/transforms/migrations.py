"""What earlier releases accepted in a stored transform, and a constructor now refuses."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.transforms.settings import is_built_in


def idle_settings(cls: type, stored: Mapping[str, object]) -> dict[str, object]:
    """Return the defaults to use in place of those stored settings that did nothing."""
    names = {base.__name__ for base in cls.__mro__ if is_built_in(base)}
    idle: dict[str, object] = {}
    if "CatFrames" in names and stored.get("padding", "same") == "same":
        idle["padding_value"] = 0
    if "RenameTransform" in names and not stored.get("in_keys"):
        idle["create_copy"] = False
    if "UnaryTransform" in names and not stored.get("in_keys_inv"):
        idle["inv_fn"] = None
    return {name: value for name, value in idle.items() if name in stored}
