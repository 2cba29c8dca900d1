"""Compiling the operations of a tensor step, and leaving out those that cannot be traced."""

from __future__ import annotations

import contextlib
import itertools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from pipeline.engine.compiling.graph_outputs import copying_new_tensors, needs_copies
from pipeline.engine.compiling.schedules import Schedule
from pipeline.engine.compiling.tracing import Options, compiled_loop, is_from_the_compiler, trace
from pipeline.engine.node import Node
from pipeline.engine.work import Operation, Run, Work, runs_of

_KEPT_SEGMENTS = 32  # So that a chain like a recent one compiles nothing.


@dataclass
class _Record:
    """What is known of one transform or simulator. ``untraceable`` names operations."""

    untraceable: set[str] = field(default_factory=set)
    schedule: Schedule = field(default_factory=Schedule)


class Compiler:
    """The options of ``env.compile``, and all that outlives an edit.

    Each run of traceable operations is a segment, which is compiled as one graph.
    """

    def __init__(self, simulator: bool, options: Options) -> None:
        # A graph break inside the loop over operations would leave all of them uncompiled.
        self.simulator, self.options = simulator, {**options, "fullgraph": True}
        compiled_loop(self.options)  # Refuses an unknown option or backend now.
        self._records: weakref.WeakKeyDictionary[object, _Record] = weakref.WeakKeyDictionary()
        self._functions: OrderedDict[Hashable, _Function] = OrderedDict()

    def record(self, operation: Operation) -> _Record:
        owner = operation.owner
        return _Record() if owner is None else self._records.setdefault(owner, _Record())

    def can_trace(self, operation: Operation) -> bool:
        return operation.traceable and operation.name not in self.record(operation).untraceable

    def function_for(self, operations: list[Operation], device: torch.device) -> _Function:
        def fixed_settings(operation: Operation) -> Hashable:
            owner, schedule = operation.owner, self.record(operation).schedule
            return schedule.follow(owner, device) if isinstance(owner, Node) else None

        structure = tuple((each.name, each.structure, fixed_settings(each)) for each in operations)
        if structure not in self._functions:
            self._functions[structure] = _Function(_for_device(self.options, device))
            if len(self._functions) > _KEPT_SEGMENTS:
                self._functions.popitem(last=False)
        self._functions.move_to_end(structure)
        return self._functions[structure]

    def __reduce__(self) -> tuple[type, tuple[bool, Options]]:
        return Compiler, (self.simulator, self.options)


class _Function:
    """A compiled loop over operations. ``has_run`` is whether any version of it has."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.renew()

    def renew(self) -> None:
        self.call, self.has_run = compiled_loop(self._options), False


class Program:
    """A list of operations as segments, with the untraceable ones between them."""

    def __init__(self, compiler: Compiler, operations: list[Operation], device: torch.device):
        self._compiler, self._operations, self._device = compiler, operations, device
        self._parts: list[Run | _Segment] | None = None

    def run(self, work: Work) -> None:
        if self._parts is None:
            self._parts = self._split()
        for part in self._parts:
            if not isinstance(part, _Segment):
                part(work)
            elif not part.run(work):
                self._parts = None

    def _split(self) -> list[Run | _Segment]:
        parts: list[Run | _Segment] = []
        for traceable, group in itertools.groupby(self._operations, self._compiler.can_trace):
            if traceable:
                parts.append(_Segment(self._compiler, list(group), self._device))
            else:
                parts += [operation.run for operation in group]
        return parts


class _Segment:
    def __init__(self, compiler: Compiler, operations: list[Operation], device: torch.device):
        self._compiler, self._operations = compiler, operations
        self._runs = runs_of(operations)
        self._function = compiler.function_for(operations, device)
        self._inherited = self._function.has_run  # From a chain of the same structure.
        schedules = [(compiler.record(op).schedule, op) for op in operations]
        self._is_unverified = any(schedule.is_unverified(op) for schedule, op in schedules)
        self._schedules = {
            each: op.owner for each, op in schedules if each.tensors and isinstance(op.owner, Node)
        }
        self._copies = needs_copies(device)

    def run(self, work: Work) -> bool:
        """Run the operations. Return false if the segments have to be worked out again."""
        if self._is_unverified:
            self._run_verifying(work)
            return False
        try:
            with contextlib.ExitStack() as stack:
                for schedule, node in self._schedules.items():
                    stack.enter_context(schedule.applied(node))
                if self._copies:
                    stack.enter_context(copying_new_tensors(self._holders(work)))
                self._function.call(self._runs, work)
        except Exception as error:
            if not is_from_the_compiler(error):
                raise
            failure = error
        else:
            self._function.has_run = True
            return True
        self._recover(work, failure)
        return False

    def _holders(self, work: Work) -> list[object]:
        """Return the objects in whose attributes this segment may leave tensors."""
        holders: list[object] = [work]
        for owner in {operation.owner for operation in self._operations if operation.is_users}:
            holders += owner.modules() if isinstance(owner, Node) else owner.holders()  # type: ignore[attr-defined]
        return holders

    def _run_verifying(self, work: Work) -> None:
        for operation in self._operations:
            schedule = self._compiler.record(operation).schedule
            if schedule.is_unverified(operation):
                schedule.verify(operation, work)
            operation.run(work)

    def _recover(self, work: Work, failure: Exception) -> None:
        """Run the operations uncompiled, and take those at fault out of future segments."""
        reasons = {}
        for operation in self._operations:
            reason = None if operation.owner is None else trace(operation.run, work).failure
            operation.run(work)  # An error here is the hook's own, and no matter of tracing.
            if reason is not None:
                self._compiler.record(operation).untraceable.add(operation.name)
                reasons[operation.name] = reason
        for name, reason in reasons.items():
            warnings.warn(f"{name} cannot be traced, so it runs uncompiled. {reason}", stacklevel=2)
        if not reasons and not self._function.has_run:
            raise failure  # Each can be traced, so the backend has failed.
        if not reasons:
            self._stop_compiling_again()

    def _stop_compiling_again(self) -> None:
        """The code has been compiled again and again, until torch would do so no more."""
        self._function.renew()
        if self._inherited:  # Earlier chains may have used up the versions.
            return
        suspects = [each for each in self._operations if each.is_users]
        for operation in suspects:
            self._compiler.record(operation).untraceable.add(operation.name)
        names = " and ".join(dict.fromkeys(operation.name for operation in suspects))
        warnings.warn(
            "A step has been compiled again and again, because it depends on a Python value that "
            "keeps changing. Keep such values in tensors."
            + (f" From now on, {names} will run uncompiled." if names else ""),
            stacklevel=2,
        )


def _for_device(options: Options, device: torch.device) -> Options:
    """Add CUDA graphs to the options, unless the user has chosen a mode or another backend."""
    if (
        device.type != "cuda"
        or options.get("mode")
        or options.get("backend", "inductor") != "inductor"
    ):
        return options
    return {**options, "options": {"triton.cudagraphs": True, **(options.get("options") or {})}}
