"""Calls into ``torch.compile``: functions that can be freed, and traces that run nothing."""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from pipeline.engine.work import Run, Work, run_all

Options = Mapping[str, Any]  # For torch.compile.
R = TypeVar("R")
_COMPILER = (
    "torch._dynamo",
    "torch._inductor",
    "torch._functorch",
    "torch._subclasses",
    "torch.fx",
)
_numbers = itertools.count()


def compiled_loop(options: Options) -> Callable[[tuple[Run, ...], Work], None]:
    return compiled_apart(run_all, options)


def compiled_apart(plain: Callable[..., R], options: Options) -> Callable[..., R]:
    """Compile a copy of a function that uses no globals, to share nothing with any other copy.

    Torch keeps compiled versions with a function's code and in its globals, allows only a few for
    each, and remembers by name which sizes have varied. So each copy has its own of all three.
    """
    name = f"segment_{next(_numbers) % 1024}"
    code = plain.__code__.replace(co_name=name)
    function = types.FunctionType(code, {"__name__": name, "__builtins__": builtins})
    weakref.finalize(function, _free_graphs, code).atexit = False
    return torch.compile(function, **options)


def _free_graphs(code: types.CodeType) -> None:
    """Code and its graphs refer to each other in a way that the garbage collector cannot see.

    Torch's only public remedy would drop the graphs of the user's networks as well.
    """
    from torch._dynamo import eval_frame, reset_code

    if entries_of := getattr(eval_frame, "_debug_get_cache_entry_list", None):
        _free_guards([entry.guard_manager for entry in entries_of(code)])
    reset_code(code)


def _free_guards(guards: list[object]) -> None:
    """Finalisers keep a graph's guards until any class that they check is deleted, which is never.

    The guards of a graph that torch has dropped by itself go too.
    """
    for finaliser in list(getattr(weakref.finalize, "_registry", ())):
        held = _guards_kept_by(finaliser)
        is_dropped = type(held).__name__ == "DeletedGuardManagerWrapper"
        if is_dropped or any(held is each for each in guards):
            finaliser.detach()


def _guards_kept_by(finaliser: weakref.finalize) -> object:
    _, callback, *_ = finaliser.peek() or (None, None)
    if not (isinstance(callback, functools.partial) and inspect.ismethod(callback.func)):
        return None
    owner = callback.func.__self__
    return vars(owner).get("guard_manager") if is_from_the_compiler(owner) else None


def is_from_the_compiler(value: object) -> bool:
    """Such an error means that tracing or a backend has failed, before anything has run."""
    return type(value).__module__.startswith(_COMPILER)


class Trace(NamedTuple):
    """A graph with its inputs, or why there is none."""

    graph: Callable[..., object] | None = None
    inputs: tuple[torch.Tensor, ...] = ()
    failure: str | None = None


class _Traced(Exception):
    pass


def trace(run: Run, work: Work) -> Trace:
    """Trace one operation, and leave ``work`` as it is."""
    traces = []

    def backend(graph: Callable[..., object], _: object) -> Callable[..., None]:
        def stop(*inputs: torch.Tensor) -> None:
            traces.append(Trace(graph, inputs))
            raise _Traced  # Before the graph has run, and so before any effect of the code.

        return stop

    def run_with_a_graph(work: Work) -> None:
        run(work)
        work.draws = {0: torch.zeros(1)}  # Without any tensor, torch would skip the backend.

    try:
        compiled_loop({"backend": backend, "fullgraph": True, "dynamic": False})(
            (run_with_a_graph,), work
        )
    except _Traced:
        pass
    except Exception as error:
        if not is_from_the_compiler(error):
            raise
        return Trace(failure=str(error).strip().partition("\n")[0])
    return traces[0]
