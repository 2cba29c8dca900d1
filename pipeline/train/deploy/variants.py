"""Rewriting the traced step of one env: in float32 throughout, and for many rows at once."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from pipeline.train.deploy.proof import MismatchError, Named, Step

FREE_SIZE = "batch"  # The name of a batch dimension that takes any size.
Values = dict[fx.Node, Any]

_ATEN = torch.ops.aten
_SHIFTS = (_ATEN.add.Tensor, _ATEN.sub.Tensor)
_SCALINGS: dict[object, Any] = {_ATEN.mul.Tensor: torch.mul, _ATEN.div.Tensor: torch.div}
_ROUNDING = torch.finfo(torch.float32).eps / 2
_MOST_ERROR = 0.01


def in_float32(program: ExportedProgram, inputs: Named, unvarying: Tensor) -> ExportedProgram:
    """What depends on no input, such as a deviation, is still worked out in float64.

    ``unvarying`` has the values of those observations that never change.
    """
    graph = _without_writes(program, {})
    exact = fx.Interpreter(graph, garbage_collect_values=False)
    exact.run(inputs)
    varying: set[fx.Node] = set()
    for node in graph.graph.nodes:
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    constants = {node: x for node, x in exact.env.items() if node not in varying}
    _check_offsets(exact.env, constants, unvarying)
    rounded = narrowed(constants)

    def step(inputs: Named) -> Named:
        return _Narrowing(graph).run(inputs, initial_env=dict(rounded))

    return torch.export.export(_Module(step), (narrowed(inputs),), strict=False)


def _check_offsets(values: Values, constants: Values, unvarying: Tensor) -> None:
    """``(x - mean) / deviation`` keeps the rounding error of a number as large as the mean.

    No made-up observation need show that, since one that is far off saturates the policy.
    """
    errors: dict[fx.Node, Tensor] = {}
    for node, value in values.items():
        is_arithmetic = node.target in _SHIFTS or node.target in _SCALINGS
        if node in constants or not is_arithmetic or value.dtype != torch.float64:
            continue
        operands = fx.map_arg(node.args, lambda each: constants.get(each, each))
        fixed = [x for x in operands if isinstance(x, (Tensor, int, float))]
        if len(fixed) != 1:
            continue
        constant = torch.as_tensor(fixed[0], dtype=torch.float64)
        earlier = [errors[each] for each in node.all_input_nodes if each in errors]
        if node.target in _SHIFTS:
            errors[node] = constant.abs() * _ROUNDING * ~torch.isin(constant, unvarying)
        elif earlier:
            errors[node] = _SCALINGS[node.target](earlier[0], constant.abs())
    worst = max((float(each.max()) for each in errors.values() if each.numel()), default=0)
    if worst > _MOST_ERROR:
        raise MismatchError(
            f"Rounding would move a shifted or normalised value by up to {worst:.2g}, and "
            f"{_MOST_ERROR} is the most allowed."
        )


class _Narrowing(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> object:
        return super().call_function(target, tuple(narrowed(args)), narrowed(kwargs))


def narrowed(value: Any) -> Any:
    """Return nested values with float32 in place of float64, both in tensors and as a dtype."""
    if isinstance(value, dict):
        return {name: narrowed(part) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [narrowed(part) for part in value]
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.float64 else value
    return torch.float32 if value is torch.float64 else value


def for_rows(program: ExportedProgram, inputs: Named, size: int) -> ExportedProgram:
    """Give each input and output a first dimension. Under ``vmap``, no row can reach another."""
    known = torch.export.default_decompositions()  # vmap has no rule for recurrent layers.
    recurrent = {op: known[op] for op in known if re.search("gru|lstm|rnn", op.name())}
    step = _Module(torch.vmap(_without_writes(program, recurrent)))
    batched = torch.export.export(step, (_repeated(inputs, size),), strict=False)
    return batched.run_decompositions({})


def for_any_rows(program: ExportedProgram, inputs: Named) -> ExportedProgram:
    """``vmap`` fixes the size. So trace two, and let the numbers in which they differ follow it."""
    two, three = (for_rows(program, inputs, size).module(check_guards=False) for size in (2, 3))
    if len(two.graph.nodes) != len(three.graph.nodes):
        raise ValueError(
            "It has an operation that torch repeats for each row, so give a fixed batch."
        )
    counterparts = dict(zip(two.graph.nodes, three.graph.nodes))

    def step(rows: Named) -> Named:
        return _Resizing(two, counterparts, size=rows["is_first"].shape[0]).run(rows)

    rows, free = _repeated(inputs, 2), Dim(FREE_SIZE, min=1)
    shapes = {name: {0: free} for name in rows}
    return torch.export.export(_Module(step), (rows,), dynamic_shapes=(shapes,), strict=False)


class _Resizing(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, one_row_more: dict[fx.Node, fx.Node], size: int):
        super().__init__(graph)
        self._one_row_more, self._size = one_row_more, size

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        return tuple(self._resized(args, self._one_row_more[node].args)), kwargs

    def _resized(self, value: Any, larger: Any) -> Any:
        """A number that grows is taken for a multiple of the size. The proof tries other sizes."""
        if isinstance(value, (list, tuple)) and isinstance(larger, (list, tuple)):
            return list(map(self._resized, value, larger))
        grows = isinstance(larger, int) and larger != value
        return (larger - value) * self._size if grows else value


def _repeated(inputs: Named, size: int) -> Named:
    return {name: x.expand(size, *x.shape).contiguous() for name, x in inputs.items()}


def _without_writes(program: ExportedProgram, decompositions: dict[Any, Any]) -> fx.GraphModule:
    return program.run_decompositions(decompositions).module(check_guards=False)


class _Module(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = lambda inputs: step(inputs)  # As a submodule, it would bring all it holds.

    def forward(self, inputs: Named) -> Named:
        return self._step(inputs)
