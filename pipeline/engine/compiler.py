"""Compiling the operations of a tensor step, and leaving out those that cannot be traced."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipeline.engine.faults import deferred_checks
from pipeline.engine.graph_outputs import copying_new_tensors, needs_copies
from pipeline.engine.tensor import Operation, Work

Runs = tuple[Callable[[Work], None], ...]
_KEPT_SEGMENTS = 32  # So that a chain like a recent one compiles nothing.
_segment_numbers = itertools.count()


@dataclass
class _Record:
    """What has been found out about one transform or simulator.

    Attributes:
        untraceable: The names of its operations that run uncompiled.
        first_settings: Its settings when it was first compiled.
        scheduled: The float settings that have changed since. Compiled code gets them as these
            tensors, and so holds for any value.
        needs_floats: Whether its hooks cannot be traced with tensors in the place of floats.
    """

    untraceable: set[str] = field(default_factory=set)
    first_settings: dict[str, Any] = field(default_factory=dict)
    scheduled: dict[str, Tensor] = field(default_factory=dict)
    needs_floats: bool = False


class Compiler:
    """The options of ``env.compile``, and all that outlives an edit.

    Each run of traceable operations is a segment, which is compiled as one graph.
    """

    def __init__(self, simulator: bool, options: Mapping[str, Any]) -> None:
        # A graph break inside the loop over operations would leave all of them uncompiled.
        self.simulator, self.options = simulator, {**options, "fullgraph": True}
        _compile(self.options)  # Refuses an unknown option or backend now.
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._functions: OrderedDict[Hashable, _Function] = OrderedDict()

    def record(self, operation: Operation) -> _Record:
        owner = operation.owner
        return _Record() if owner is None else self._records.setdefault(owner, _Record())

    def can_trace(self, operation: Operation) -> bool:
        return operation.traceable and operation.name not in self.record(operation).untraceable

    def function_for(self, structure: Hashable, device: torch.device) -> _Function:
        if structure not in self._functions:
            self._functions[structure] = _Function(_for_device(self.options, device))
            if len(self._functions) > _KEPT_SEGMENTS:
                self._functions.popitem(last=False)
        self._functions.move_to_end(structure)
        return self._functions[structure]

    def follow_settings(self, operation: Operation, device: torch.device) -> Hashable:
        """Bring the scheduled settings up to date, and return those that compiled code holds."""
        if operation.node is None:
            return None
        record, fixed = self.record(operation), []
        for name, value in operation.node.settings().items():
            if isinstance(value, (int, float, str, torch.dtype, type(None))):
                changed = record.first_settings.setdefault(name, value) != value
                is_scheduled = changed or name in record.scheduled
                if isinstance(value, float) and is_scheduled and not record.needs_floats:
                    # One tensor for good, because a CUDA graph holds on to its address.
                    if name not in record.scheduled:
                        record.scheduled[name] = torch.empty((), dtype=torch.float64, device=device)
                    record.scheduled[name].fill_(value)
                else:
                    fixed.append((name, value))
            elif callable(value):
                fixed.append((name, id(getattr(value, "__code__", value))))
        return type(operation.owner).__qualname__, tuple(fixed)

    @contextlib.contextmanager
    def scheduled_as_tensors(self, operations: Sequence[Operation]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for operation in operations:
                if operation.node is not None:
                    settings, scheduled = (
                        operation.node.settings(),
                        self.record(operation).scheduled,
                    )
                    tensors = {n: t for n, t in scheduled.items() if isinstance(settings[n], float)}
                    stack.enter_context(operation.node.with_settings(tensors))
            yield

    def __reduce__(self) -> Any:
        return Compiler, (self.simulator, self.options)


class _Function:
    """A compiled loop over operations. ``has_run`` is whether any version of it has."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.renew()

    def renew(self) -> None:
        self.call, self.has_run = _compile(self._options), False


class Program:
    """A list of operations as segments, with the untraceable ones between them."""

    def __init__(self, compiler: Compiler, operations: list[Operation], device: torch.device):
        self._compiler, self._operations, self._device = compiler, operations, device
        self._parts: list[Callable[[Work], None] | _Segment] | None = None

    def run(self, work: Work) -> None:
        if self._parts is None:
            self._parts = self._split()
        for part in self._parts:
            if not isinstance(part, _Segment):
                part(work)
            elif not part.run(work):
                self._parts = None

    def _split(self) -> list[Callable[[Work], None] | _Segment]:
        parts: list[Callable[[Work], None] | _Segment] = []
        for traceable, group in itertools.groupby(self._operations, self._compiler.can_trace):
            if traceable:
                parts.append(_Segment(self._compiler, list(group), self._device))
            else:
                parts += [operation.run for operation in group]
        return parts


class _Segment:
    def __init__(self, compiler: Compiler, operations: list[Operation], device: torch.device):
        self._compiler, self._operations = compiler, operations
        self._runs = tuple(operation.run for operation in operations)
        structure = tuple(
            (each.name, each.structure, compiler.follow_settings(each, device))
            for each in operations
        )
        self._function = compiler.function_for(structure, device)
        self._inherited = self._function.has_run  # From a chain of the same structure.
        self._scheduled = [each for each in operations if compiler.record(each).scheduled]
        self._copies = needs_copies(device)
        self._drivers = [each.owner for each in operations if each.owner and each.node is None]

    def run(self, work: Work) -> bool:
        """Run the operations, and return whether that was in compiled form."""
        try:
            with contextlib.ExitStack() as stack:
                if self._scheduled:
                    stack.enter_context(self._compiler.scheduled_as_tensors(self._scheduled))
                if self._copies:
                    holders = [holder for each in self._drivers for holder in each.holders()]
                    stack.enter_context(
                        copying_new_tensors([work, *work.levels, deferred_checks(), *holders])
                    )
                self._function.call(self._runs, work)
        except Exception as error:
            if not _is_from_the_compiler(error):
                raise
            failure = error
        else:
            self._function.has_run = True
            return True
        self._recover(work, failure)
        return False

    def _recover(self, work: Work, failure: Exception) -> None:
        """Run the operations one at a time, and take those at fault out of future segments."""
        at_fault = [not self._run_alone(operation, work) for operation in self._operations]
        if any(at_fault):
            return
        if not self._function.has_run:
            raise failure  # Each can be traced, so the backend has failed.
        # Each can be traced, but the code has been compiled again until torch would no more.
        self._function.renew()
        if self._inherited:  # Earlier chains may have used up the versions.
            return
        suspects = [each for each in self._operations if each.is_users]
        for operation in suspects:
            self._compiler.record(operation).untraceable.add(operation.name)
        names = " and ".join(operation.name for operation in suspects)
        warnings.warn(
            "A step has been compiled again and again, because it depends on a Python value that "
            "keeps changing. Keep such values in tensors."
            + (f" From now on, {names} will run uncompiled." if names else ""),
            stacklevel=2,
        )

    def _run_alone(self, operation: Operation, work: Work) -> bool:
        """Run one operation, and return whether it could be traced as it is."""
        if operation.owner is None:
            operation.run(work)
            return True
        record = self._compiler.record(operation)
        with self._compiler.scheduled_as_tensors([operation]):
            reason = _try_tracing(operation, work)
        if reason is None:
            return True
        if record.scheduled and _try_tracing(operation, work) is None:
            message = (
                f"{operation.name} needs {sorted(record.scheduled)} as Python floats, so each new "
                "value compiles it again. Use such settings in tensor arithmetic alone."
            )
            record.scheduled, record.needs_floats = {}, True
        else:
            operation.run(work)  # An error here is the hook's own, and no matter of tracing.
            record.untraceable.add(operation.name)
            message = f"{operation.name} cannot be traced, so it runs uncompiled. {reason}"
        warnings.warn(message, stacklevel=2)
        return False


def _try_tracing(operation: Operation, work: Work) -> str | None:
    """Trace and run an operation, or change nothing and return why it cannot be traced."""
    try:
        _compile({"backend": "eager", "fullgraph": True})((operation.run,), work)
    except Exception as error:
        if not _is_from_the_compiler(error):
            raise
        return str(error).strip().partition("\n")[0]
    return None


def _is_from_the_compiler(error: Exception) -> bool:
    """Such an error comes before anything has run. Those of running code are built-in types."""
    return type(error).__module__.startswith("torch.")


def _for_device(options: Mapping[str, Any], device: torch.device) -> Mapping[str, Any]:
    """Add CUDA graphs to the options, unless the user has chosen a mode or another backend."""
    if (
        device.type != "cuda"
        or options.get("mode")
        or options.get("backend", "inductor") != "inductor"
    ):
        return options
    return {**options, "options": {"triton.cudagraphs": True, **(options.get("options") or {})}}


def _run_all(runs: Runs, work: Work) -> None:
    for run in runs:
        run(work)


def _compile(options: Mapping[str, Any]) -> Callable[[Runs, Work], None]:
    """Return a compiled ``_run_all`` that shares nothing with any other.

    Torch keeps compiled versions with a function's code and in its globals, allows only a few for
    each, and remembers by name which sizes have varied. So each copy has its own of all three.
    """
    name = f"segment_{next(_segment_numbers) % 1024}"
    code = _run_all.__code__.replace(co_name=name)
    namespace = {"__name__": name, "__builtins__": builtins}
    function = types.FunctionType(code, namespace)
    weakref.finalize(function, _free_graphs, code).atexit = False
    return torch.compile(function, **options)


def _free_graphs(code: types.CodeType) -> None:
    """Code and its graphs refer to each other in a way that the garbage collector cannot see.

    Torch's only public remedy would drop the graphs of the user's networks as well.
    """
    from torch._dynamo import reset_code

    reset_code(code)
