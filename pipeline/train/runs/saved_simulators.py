"""The values from ``set_attr`` and the statistics of Gymnasium's wrappers, in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.arrays.values import NUMPY, TORCH_DTYPES
from pipeline.envs.backends.normalisers import WrapperStatistics
from pipeline.envs.backends.source import NotSaved, SimulatorState
from pipeline.transforms.saved.values import Json, JsonObject, decode, encode

_PREFIX = "simulators."


def simulators_to_config(state: SimulatorState) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Return JSON, and the tensors that it names. Each value keeps its type."""
    tensors: dict[str, Tensor] = {}

    def written(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := f"{_PREFIX}{len(tensors)}"] = value.detach().cpu().clone()
            return {"tensor": name}
        if isinstance(value, NUMPY) and value.dtype in TORCH_DTYPES:
            kind = "array" if isinstance(value, np.ndarray) else "number"
            return {kind: written(torch.from_numpy(np.array(value)))}
        if type(value) in (list, tuple):
            return {type(value).__name__: [written(item) for item in value]}
        if type(value) is dict:
            return {"dict": [written(item) for item in value.items()]}
        if value is None or type(value) in (bool, int, float, str):
            return {"plain": encode(value)}
        raise TypeError(type(value).__name__)

    def attribute(value: Any) -> Any:
        try:
            return written(value)
        except TypeError as error:
            return {"not_saved": str(error)}

    def statistics(node: WrapperStatistics) -> JsonObject:
        return {"own": written(node.own), "rows": [statistics(row) for row in node.rows]}

    attributes = [[name, attribute(value)] for name, value in state.attributes.items()]
    config = {"rows": state.rows, "attributes": attributes}
    return config | {"statistics": statistics(state.statistics)}, tensors


def simulators_from_config(config: JsonObject, tensors: Mapping[str, Tensor]) -> SimulatorState:
    readers: dict[str, Callable[[Json], object]] = {
        "tensor": lambda name: tensors[name].clone(),
        "array": lambda body: read(body).numpy(),
        "number": lambda body: read(body).numpy()[()],
        "list": lambda items: [*map(read, items)],
        "tuple": lambda items: (*map(read, items),),
        "dict": lambda items: dict(map(read, items)),
        "plain": decode,
        "not_saved": NotSaved,
    }

    def read(entry: JsonObject) -> Any:
        ((kind, body),) = entry.items()
        return readers[kind](body)

    def statistics(node: JsonObject) -> WrapperStatistics:
        return WrapperStatistics(read(node["own"]), tuple(map(statistics, node["rows"])))

    attributes = {name: read(entry) for name, entry in config["attributes"]}
    return SimulatorState(config["rows"], attributes, statistics(config["statistics"]))
