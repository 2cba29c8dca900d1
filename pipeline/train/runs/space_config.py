"""Gymnasium spaces as JSON, so that a policy loads where its simulator is not installed."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.envs.backends.adapters.protocol import Space
from pipeline.envs.backends.spaces import codec_for, leaves_of, observation_key
from pipeline.envs.origin import Origin
from pipeline.keys import ACTION, as_key, path
from pipeline.specs import Bounded, FrameSpecs, OneHot, TensorSpec
from pipeline.transforms.saved.values import JsonObject, decode, encode


def space_to_config(space: Any) -> dict[str, object]:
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


def space_from_config(config: JsonObject) -> Space:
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


def origin_to_config(origin: Origin) -> dict[str, object]:
    """Return the spaces, and what else it takes to work out the specs before any chain."""
    specs, space = origin.specs, origin.observation_space
    in_space = [leaf.key for leaf in leaves_of(space, observation_key(space))]
    from_info = [key for key in specs.observation_keys if key not in in_space]
    return {
        "observation_space": space_to_config(space),
        "action_space": space_to_config(origin.action_space),
        "info_specs": [[list(path(key)), _spec_to_config(specs[key])] for key in from_info],
        "one_hot": any(isinstance(specs[key], OneHot) for key in [*in_space, *specs.action_keys]),
    }


def _spec_to_config(spec: TensorSpec) -> object:
    if not isinstance(spec, Bounded):
        return encode(spec)
    low, high = (_bound(side.numpy()) for side in (spec.low, spec.high))  # Pixels have millions.
    dtype = str(spec.dtype).removeprefix("torch.")
    fields = {"low": low, "high": high, "shape": list(spec.shape), "dtype": dtype}
    return {"$spec": {"type": "Bounded", **fields}}


def origin_from_config(config: JsonObject) -> Origin:
    seen, taken = (space_from_config(config[f"{side}_space"]) for side in ("observation", "action"))
    observations = codec_for(seen, observation_key(seen), config["one_hot"]).specs
    from_info = {as_key(tuple(key)): decode(spec) for key, spec in config["info_specs"] or ()}
    actions = codec_for(taken, ACTION, config["one_hot"]).specs
    return Origin(seen, taken, FrameSpecs(observations | from_info, actions))
