"""A GRU over ``[time, rows]`` on the CPU, with its gradient, in float32.

A step is one matrix product and one kernel. Torch's own loop spends most of its time between its
many small operations, and cannot restart single rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pipeline.arrays.jit import Kernel

_HALF, _ONE = np.float32(0.5), np.float32(1)  # Python's own would make the arithmetic float64.
_FLAT = np.float32(9)  # From here on, tanh is 1 in float32.
_DEPTH = 14


def _tanh(x: np.float32) -> np.float32:
    """Lambert's continued fraction. The compiler vectorises it, and could not a library call."""
    x = _FLAT if x > _FLAT else -_FLAT if x < -_FLAT else x
    top, bottom = np.float32(2 * _DEPTH + 1), _ONE
    for level in range(_DEPTH - 1, -1, -1):
        top, bottom = np.float32(2 * level + 1) * top + x * x * bottom, top
    return x * bottom / top


def _sigmoid(x: np.float32) -> np.float32:
    return _HALF + _HALF * _tanh(_HALF * x)


def _step(given: ndarray, gates: ndarray, before: ndarray, after: ndarray) -> None:
    """Take one step of all rows, and leave the values of the two gates in ``gates``.

    ``given`` and ``gates`` come with the cell's sums over the input and over the state.
    """
    n = before.shape[1]
    for row in range(len(gates)):
        x, gate, old, new = given[row], gates[row], before[row], after[row]
        for j in range(2 * n):
            gate[j] = _sigmoid(x[j] + gate[j])
        reset, keep, recalled, offered = gate[:n], gate[n:], gate[2 * n :], x[2 * n :]
        for j in range(n):
            candidate = _tanh(offered[j] + reset[j] * recalled[j])
            new[j] = candidate + keep[j] * (old[j] - candidate)


def _step_back(
    given: ndarray, gates: ndarray, before: ndarray, d_state: ndarray, d_sums: ndarray
) -> None:
    """From the derivative by the new state, write those by the sums of ``_step``.

    ``d_state`` becomes the part of the derivative by the old state that passes no weight.
    """
    n = before.shape[1]
    for row in range(len(gates)):
        gate, old, d_new, d_sum = gates[row], before[row], d_state[row], d_sums[row]
        reset, keep, recalled, offered = gate[:n], gate[n:], gate[2 * n :], given[row, 2 * n :]
        d_reset, d_keep, d_recalled, d_offered = d_sum, d_sum[n:], d_sum[2 * n :], d_sum[3 * n :]
        for j in range(n):
            candidate = _tanh(offered[j] + reset[j] * recalled[j])
            d_offered[j] = d_new[j] * (_ONE - keep[j]) * (_ONE - candidate * candidate)
            d_keep[j] = d_new[j] * (old[j] - candidate) * keep[j] * (_ONE - keep[j])
        for j in range(n):
            d_recalled[j] = d_offered[j] * reset[j]
            d_reset[j] = d_recalled[j] * recalled[j] * (_ONE - reset[j])
            d_new[j] *= keep[j]


step, step_back = Kernel(_step, _tanh, _sigmoid), Kernel(_step_back, _tanh)


class GRUOverTime(torch.autograd.Function):
    """Gives the states. Wherever ``starts`` is set, a row goes on from its state in ``stored``.

    ``given`` has the sums over the inputs. ``weight`` and ``bias`` give those over a state.
    ``plain`` is the same function in torch's operations, for gradients of gradients.
    """

    @staticmethod
    def forward(
        context: Any,
        plain: Callable[..., Tensor],
        given: Tensor,
        stored: Tensor,
        starts: Tensor,
        weight: Tensor,
        bias: Tensor,
    ) -> Tensor:
        context.plain, inputs = plain, (given, stored, starts, weight, bias)
        given, gates, by_state = given.contiguous(), bias.expand_as(given).clone(), weight.T
        before = stored.clone(memory_format=torch.contiguous_format)
        after = torch.empty_like(before)
        x, gate, old, new, goes_on = _arrays(given, gates, before, after, ~starts)
        for t, (sums, state) in enumerate(zip(gates, before)):
            if t:
                np.copyto(old[t], new[t - 1], where=goes_on[t])
            sums.addmm_(state, by_state)
            step.run(x[t], gate[t], old[t], new[t])
        context.save_for_backward(given, gates, before, *inputs)
        return after

    @staticmethod
    def backward(context: Any, d_after: Tensor) -> tuple[Tensor | None, ...]:
        given, gates, before, *inputs = context.saved_tensors
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(context.plain, inputs, d_after)
        _, _, starts, weight, _ = inputs
        n = before.shape[-1]
        d_states = d_after.clone(memory_format=torch.contiguous_format)
        d_sums = given.new_empty(*given.shape[:2], 4 * n)
        d_gates = d_sums[..., : 3 * n]
        x, gate, old, d_state, d_sum, goes_on = _arrays(
            given, gates, before, d_states, d_sums, ~starts
        )
        for t, (d_before, d_gate) in reversed([*enumerate(zip(d_states, d_gates))]):
            step_back.run(x[t], gate[t], old[t], d_state[t], d_sum[t])
            d_before.addmm_(d_gate, weight)
            if t:
                d_state[t - 1] += np.where(goes_on[t], d_state[t], 0)
        d_given = torch.cat([d_sums[..., : 2 * n], d_sums[..., 3 * n :]], -1)
        d_weight = d_gates.flatten(0, 1).T @ before.flatten(0, 1)
        return None, d_given, d_states.where(starts, 0), None, d_weight, d_gates.sum((0, 1))


def _differentiable_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], d_result: Tensor
) -> list[Tensor | None]:
    # Through views, as an input that was computed from another would count for both.
    inputs = [each.view_as(each) for each in inputs]
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(function(*inputs), wanted, d_result, create_graph=True))
    return [next(found) if each.requires_grad else None for each in inputs]


def _arrays(*tensors: Tensor) -> list[ndarray]:
    return [each.detach().numpy() for each in tensors]
