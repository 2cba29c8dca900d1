"""Gymnasium spaces as JSON, so that a policy loads where its simulator is not installed."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.transforms.config_values import decode, encode


def space_to_config(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[n, space_to_config(s)] for n, s in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_config(part) for part in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    common = {"shape": list(space.shape), "dtype": space.dtype.name}
    if isinstance(space, spaces.MultiDiscrete):
        counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **common, **counts}
    return {"type": "Box", **common, "low": _bound(space.low), "high": _bound(space.high)}


def _bound(values: np.ndarray) -> Any:
    distinct = np.unique(values)
    return encode(distinct[0] if len(distinct) == 1 else values.tolist())


def space_from_config(config: dict[str, Any]) -> spaces.Space[Any]:
    kind = config["type"]
    if kind == "Dict":
        return spaces.Dict([(name, space_from_config(part)) for name, part in config["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple([space_from_config(part) for part in config["spaces"]])
    if kind == "Discrete":
        return spaces.Discrete(config["n"], start=config["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(config["n"])
    shape, dtype = config["shape"], config["dtype"]
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(config["nvec"], dtype, start=config["start"])
    low, high = (np.full(shape, decode(config[side]), dtype) for side in ("low", "high"))
    return spaces.Box(low, high, shape, dtype)
