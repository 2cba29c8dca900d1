"""Float settings that keep changing, which compiled code gets as tensors.

A graph holds a Python float as a constant, and so would be compiled again for each new value.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pipeline.engine.compiling.tracing import Trace, trace
from pipeline.engine.node import Node
from pipeline.engine.settings import settings_of, with_settings
from pipeline.engine.work import Operation, Work


class Schedule:
    """The settings of one transform that have changed since it was first compiled.

    Attributes:
        tensors: One for each such float. It is kept for good, as a CUDA graph holds its address.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._first_values: dict[str, object] = {}
        # Those still to be tried. With float64, some arithmetic gives another dtype than a float.
        self._dtypes = [torch.float64, torch.float32]
        self._verified: set[str] = set()

    def follow(self, node: Node, device: torch.device) -> Hashable:
        """Bring the tensors up to date, and return the settings that compiled code will hold."""
        fixed: list[tuple[str, object]] = []
        for name, value in settings_of(node).items():
            if not isinstance(value, (int, float, str, torch.dtype, type(None))):
                # Torch's own guards can take one function for another that has the same code.
                if callable(value):
                    fixed.append((name, value if isinstance(value, Hashable) else id(value)))
                continue
            has_changed = self._first_values.setdefault(name, value) != value
            if isinstance(value, float) and self._dtypes and (has_changed or name in self.tensors):
                if name not in self.tensors:
                    self.tensors[name] = torch.empty((), dtype=self._dtypes[0], device=device)
                    self._verified.clear()
                self.tensors[name].fill_(value)
            else:
                fixed.append((name, value))
        return tuple(fixed)

    def applied(self, node: Node) -> AbstractContextManager[None]:
        floats = {name for name, value in settings_of(node).items() if isinstance(value, float)}
        return with_settings(node, {n: tensor for n, tensor in self.tensors.items() if n in floats})

    def is_unverified(self, operation: Operation) -> bool:
        return bool(self.tensors) and operation.name not in self._verified

    def verify(self, operation: Operation, work: Work) -> None:
        """Keep the tensors only if the operation gives with them what it gives with floats."""
        assert isinstance(operation.owner, Node)
        with_floats = trace(operation.run, work)
        while self.tensors and with_floats.failure is None:
            with self.applied(operation.owner):
                with_tensors = trace(operation.run, work)
            if _reads_no_value(with_tensors) and _agree(with_floats, with_tensors):
                break
            self._try_next_dtype(operation)
        self._verified.add(operation.name)

    def _try_next_dtype(self, operation: Operation) -> None:
        del self._dtypes[0]
        self._verified.clear()
        if not self._dtypes:
            warnings.warn(
                f"{operation.name} needs {sorted(self.tensors)} as Python floats, so each new "
                "value compiles it again. It would not, if a tensor of one number would do.",
                stacklevel=2,
            )
        self.tensors = {
            n: t.to(dtype) for n, t in self.tensors.items() for dtype in self._dtypes[:1]
        }


class _AllOnMeta(torch.overrides.TorchFunctionMode):
    """A graph names the devices that it makes tensors on, and moves them to."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        def on_meta(value: Any) -> Any:
            return torch.device("meta") if isinstance(value, torch.device) else value

        return func(*map(on_meta, args), **{k: on_meta(v) for k, v in (kwargs or {}).items()})


def _reads_no_value(traced: Trace) -> bool:
    """Where torch wants a number, it reads a tensor's value and may keep that in the graph."""
    if traced.graph is None:
        return False
    try:
        with _AllOnMeta():
            traced.graph(*(value.to("meta") for value in traced.inputs))
    except RuntimeError:
        return False
    return True


def _agree(*traces: Trace) -> bool:
    outputs = []
    for graph, inputs, _ in traces:
        assert graph is not None
        gpus = list({value.device for value in inputs if value.is_cuda})
        with torch.random.fork_rng(gpus):
            outputs.append(graph(*(value.clone() for value in inputs)))
    try:
        torch.testing.assert_close(outputs[0], outputs[1], rtol=1e-5, atol=1e-6, equal_nan=True)
    except AssertionError:
        return False
    return True
