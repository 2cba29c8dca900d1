"""What the cores of simulators and of batches share, and their state that no chain holds."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.envs.backends.normalisers import (
    WrapperStatistics,
    read_statistics,
    set_learning,
    write_statistics,
)
from pipeline.envs.core import Core, Source


class SimulatorState(NamedTuple):
    """What a new env needs to behave as an old one does, besides its chains.

    Attributes:
        rows: The length of the old env's first batch dimension, or 1.
        attributes: The last value that ``set_attr`` got for each name.
    """

    rows: int
    attributes: Mapping[str, Any]
    statistics: WrapperStatistics


class NotSaved(NamedTuple):
    """Stands for an attribute of a class that no file can hold."""

    kind: str


class SimulatorCore(Source):
    """The core of a simulator, or of a batch of envs.

    Attributes:
        reward_log: After ``log_rewards``, the simulators' own rewards of each step. It stays
            ``None`` unless chains inside the batch stand between them and its frames.
    """

    attributes: Mapping[str, Any] = {}
    reward_log: list[np.ndarray] | None = None

    @property
    def simulator(self) -> Any:
        """The user's object with its wrappers. A batch has none."""
        raise NotImplementedError

    def splits_lists(self) -> bool:
        """Whether ``set_attr`` takes a list as one value for each row."""
        return True

    def reach(self, verb: str, name: str, argument: Any) -> Any:
        result = self.reach_simulators(verb, name, argument)
        if verb == "set":
            earlier = {other: x for other, x in self.attributes.items() if other != name}
            self.attributes = earlier | {name: _copied(argument)}
        return result

    def reach_simulators(self, verb: str, name: str, argument: Any) -> Any:
        raise NotImplementedError

    def log_rewards(self, logging: bool) -> None:
        """Start ``reward_log`` anew, or drop it."""

    def wrapper_statistics(self) -> WrapperStatistics:
        return read_statistics(self.simulator)

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        write_statistics(self.simulator, statistics)

    def set_evaluating(self, evaluating: bool) -> None:
        set_learning(self.simulator, not evaluating)

    def simulator_state(self) -> SimulatorState:
        return SimulatorState(self._rows, self.attributes, self.wrapper_statistics())

    def load_simulator_state(self, state: SimulatorState) -> None:
        """Row ``i`` takes over from row ``i``, counted round if there were fewer."""
        self.check_open()
        for name, value in state.attributes.items():
            if isinstance(value, NotSaved) and name not in self.attributes:
                raise ValueError(
                    f"set_attr had given {name!r} a {value.kind}, which no file can hold. Pass a "
                    f"factory as env= that calls set_attr({name!r}, ...) on its batch."
                )
        self.load_wrapper_statistics(state.statistics)
        for name, value in state.attributes.items():
            if not isinstance(value, NotSaved):
                self.reach("set", name, self._for_own_rows(name, _copied(value), state.rows))

    @property
    def _rows(self) -> int:
        return self.batch[0] if self.batch else 1

    def _for_own_rows(self, name: str, value: Any, old_rows: int) -> Any:
        rows = [row % old_rows for row in range(self._rows)]
        if self.splits_lists():
            return [value[row] for row in rows] if isinstance(value, (list, tuple)) else value
        # One simulator holds all rows, so only its own value tells whether this one has rows.
        own = self.reach("get", name, None)
        if (_length(value), _length(own)) == (old_rows, self._rows) and old_rows != self._rows:
            is_list = isinstance(value, (list, tuple))
            value = [value[row] for row in rows] if is_list else value[rows]
        both_tensors = isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor)
        return value.to(own.device) if both_tensors else value


def source_of(core: Core) -> SimulatorCore:
    """Return what lies under the chains around a core."""
    source = core.innermost()
    assert isinstance(source, SimulatorCore)
    return source


def _length(value: Any) -> int | None:
    is_array = isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim > 0
    return len(value) if is_array or isinstance(value, (list, tuple)) else None


def _copied(value: Any) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # A lock, or a tensor with a gradient.
        return copy.deepcopy(value)
    return value
