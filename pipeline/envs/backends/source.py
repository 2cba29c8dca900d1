"""What the sources of simulators share, and their state that no chain holds."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv

from pipeline.arrays.values import CPU
from pipeline.envs.backends.adapters.protocol import Space, Value
from pipeline.envs.backends.attributes import SKIPPED, Simulator, reach, unwrapped
from pipeline.envs.backends.mask_method import MaskMethod
from pipeline.envs.backends.normalisers import (
    WrapperStatistics,
    read_statistics,
    set_learning,
    write_statistics,
)
from pipeline.envs.core import Core
from pipeline.envs.layout import Layout
from pipeline.envs.origin import Origin
from pipeline.envs.source import Source
from pipeline.keys import Frame
from pipeline.specs import FrameSpecs


class SimulatorState(NamedTuple):
    """What a new env needs to behave as an old one does, besides its chains.

    Attributes:
        rows: The length of the old env's first batch dimension, or 1.
        attributes: The last value that ``set_attr`` got for each name.
    """

    rows: int
    attributes: Mapping[str, object]
    statistics: WrapperStatistics


class NotSaved(NamedTuple):
    """Stands for an attribute of a class that no file can hold."""

    kind: str


class SimulatorSource(Source):
    """A simulator, or a batch of envs, as the trainer saves and restores it.

    Attributes:
        reward_log: After ``log_rewards``, the simulators' own rewards of each step. It stays
            ``None`` unless chains inside the batch stand between them and its frames.
        is_only_one: Whether no second simulator like it can be made in this process.
    """

    is_only_one = False
    attributes: Mapping[str, object] = {}
    reward_log: list[np.ndarray] | None = None

    def splits_lists(self) -> bool:
        """Whether ``set_attr`` takes a list as one value for each row."""
        return True

    def reach(self, verb: str, name: str, argument: object) -> Any:
        if argument is SKIPPED:
            return None
        result = self.reach_simulators(verb, name, argument)
        if verb == "set":
            earlier = {other: x for other, x in self.attributes.items() if other != name}
            self.attributes = earlier | {name: _copied(argument)}
        return result

    def reach_simulators(self, verb: str, name: str, argument: object) -> object:
        raise NotImplementedError

    def avoid_fillers(self) -> None:
        """Reset ended rows at once from now on, if the simulator can be made to."""

    def log_rewards(self, logging: bool) -> None:
        """Start ``reward_log`` anew, or drop it."""

    def wrapper_statistics(self) -> WrapperStatistics:
        raise NotImplementedError

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        raise NotImplementedError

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

    def _for_own_rows(self, name: str, value: Value, old_rows: int) -> object:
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


class Reader(Protocol):
    """Converts between a simulator's values and frames, on arrays or on tensors."""

    specs: FrameSpecs
    spaces: tuple[Space, Space]
    mask_method: MaskMethod | None

    @property
    def write(self) -> Callable[[Frame], Value]: ...

    def rewards(self, reward: Value) -> Frame: ...

    def flags(self, terminated: Value, truncated: Value) -> Frame: ...

    def as_first(self, frame: Frame) -> Frame: ...


class OneSimulator(SimulatorSource):
    """One object of the user's, with its wrappers. ``device`` is where its data is to be."""

    has_fillers = False
    next_seed: int | None = None

    def __init__(
        self,
        simulator: Simulator,
        reader: Reader,
        batch: Sequence[int],
        device: torch.device | None,
    ) -> None:
        super().__init__(batch)
        self.simulator, self.reader, self.device = simulator, reader, device

    def describe(self) -> Layout:
        specs = self.reader.specs
        return Layout(
            specs if self.device is None else specs.to(self.device),
            self.batch,
            self.device,
            fillers=self.has_fillers,
            on_tensors=self.takes_tensors and self.device != CPU,
            agents=specs.agent_names,
        )

    def seed(self, seed: int) -> None:
        self.next_seed = seed

    def close(self) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()

    def reach_simulators(self, verb: str, name: str, argument: object) -> object:
        return reach(self.simulator, verb, name, argument)

    def splits_lists(self) -> bool:
        return False

    def origin(self) -> Origin:
        has_method = self.reader.mask_method is not None
        return Origin(*self.reader.spaces, self.reader.specs.to(CPU), has_mask_method=has_method)

    def copies_episodes(self) -> bool:
        # EzPickle, as in MuJoCo and ALE, rebuilds a simulator from its arguments.
        inner = unwrapped(self.simulator)
        envs = inner.envs if isinstance(inner, SyncVectorEnv) else [inner]
        return not any(isinstance(unwrapped(env), EzPickle) for env in envs)

    def wrapper_statistics(self) -> WrapperStatistics:
        return read_statistics(self.simulator)

    def load_wrapper_statistics(self, statistics: WrapperStatistics) -> None:
        write_statistics(self.simulator, statistics)

    def set_evaluating(self, evaluating: bool) -> None:
        set_learning(self.simulator, not evaluating)

    def holders(self) -> list[object]:
        layers, inner = {}, self.simulator  # Any wrapper may keep tensors, not only Gymnasium's.
        while inner is not None and id(inner) not in layers:
            layers[id(inner)], inner = inner, getattr(inner, "env", None)
        return [*super().holders(), *layers.values(), unwrapped(self.simulator)]


def source_of(core: Core) -> SimulatorSource:
    """Return what lies under the chains around a core."""
    assert isinstance(core.source, SimulatorSource)
    return core.source


def simulators_have(core: Core, name: str) -> bool:
    core.check_open()
    try:
        core.source.reach("has", name, None)
    except AttributeError:
        return False
    return True


def _length(value: Value) -> int | None:
    is_array = isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim > 0
    return len(value) if is_array or isinstance(value, (list, tuple)) else None


def _copied(value: object) -> object:
    with contextlib.suppress(TypeError, RuntimeError):  # A lock, or a tensor with a gradient.
        return copy.deepcopy(value)
    return value
