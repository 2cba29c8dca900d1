"""Recurrent layers whose state is episode state, and which learn through time."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays.values import can_leave_torch, can_read_freely
from pipeline.envs.policies import check_carried
from pipeline.keys import DONE, NEXT, TIME, Key, as_key, join
from pipeline.models.gru_kernels import GRUOverTime
from pipeline.specs import Unbounded
from pipeline.transforms import TensorDictPrimer

_CLOSED = -1e30  # A gate's sum, at which it lets exactly nothing through.
_ONE_LAYER: dict[str, Any] = {"has_biases": True, "num_layers": 1, "dropout": 0.0}
_ONE_LAYER |= {"bidirectional": False, "batch_first": False}


class Recurrent(TensorDictModuleBase):
    """What the two kinds share. A state is one vector, which begins with the layer's output."""

    _cell_type: type[nn.GRUCell | nn.LSTMCell]
    _vectors_in_state: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        in_key: Key = "observation",
        out_key: Key = "features",
        state_key: Key = "recurrent_state",
        init_key: Key = "is_init",
    ) -> None:
        super().__init__()
        self.in_key, self.out_key = as_key(in_key), as_key(out_key)
        self.state_key, self.init_key = as_key(state_key), as_key(init_key)
        self.in_keys: list[Any] = [self.in_key, self.state_key, self.init_key]
        self.out_keys: list[Any] = [self.out_key, join(NEXT, self.state_key)]
        self.hidden_size = as_count("hidden_size", hidden_size, limit=limits.LAYER_WIDTH)
        input_size = as_count("input_size", input_size, limit=limits.ELEMENTS)
        self.cell = self._cell_type(input_size, self.hidden_size)
        self.entrance = nn.Identity()  # The cell is never called, so hooks see its input here.

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """Return the transform that carries the state, for a chain that has an ``InitTracker``."""
        size, dtype = self._vectors_in_state * self.hidden_size, self.cell.weight_hh.dtype
        return TensorDictPrimer({self.state_key: Unbounded(size, None, dtype)})

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Write the features and the next state: over ``"time"`` if there is one, or for a step."""
        return data.set(self.out_key, self.run(data[self.in_key], data))

    def run(self, inputs: Tensor, data: TensorDictBase) -> Tensor:
        """Return the outputs for ``inputs``, with the state from ``data``."""
        inputs, stored = self.entrance(inputs), self._read(data, self.state_key)
        if TIME not in data.names:
            state = self._step(self._from_inputs(inputs), stored, *self._state_weights())
            data.set(self.out_keys[1], state)
            return state[..., : self.hidden_size]

        dim = data.names.index(TIME)
        shape = [*data.shape[:dim], *data.shape[dim + 1 :], data.shape[dim]]

        def by_row(entry: Tensor) -> Tensor:
            return entry.movedim(dim, data.ndim - 1).reshape(-1, shape[-1], entry.shape[-1])

        firsts, stored = by_row(self._read(data, self.init_key)), by_row(stored)
        starts = self._starts(firsts, by_row(data[DONE]) if DONE in data else None)
        can_look = can_read_freely(firsts)
        if can_look:
            check_carried(self.state_key, stored, firsts, starts)
            if self.out_keys[1] in data and (NEXT, DONE) in data:
                written, done = by_row(data[self.out_keys[1]]), by_row(data[NEXT, DONE])
                _check_order(stored, written, firsts[:, 1:] | done[:, :-1])
        is_quick = can_look and can_leave_torch(inputs, stored, *self.parameters())
        over_time = self._on_host if is_quick else self._by_step
        outputs = over_time(by_row(inputs), stored, starts)
        return outputs.reshape(*shape, self.hidden_size).movedim(data.ndim - 1, dim)

    def _read(self, data: TensorDictBase, key: Key) -> Tensor:
        entry: Tensor | None = data.get(key, None)
        if entry is None:
            raise KeyError(
                f"The {type(self).__name__} needs {key!r}, which the data lacks. Call "
                "pipeline.models.carry_memory(env, network) before collecting."
            )
        return entry

    @staticmethod
    def _starts(firsts: Tensor, done: Tensor | None) -> Tensor:
        """Return where the stored state is read. Under "next", only ``done`` marks an episode."""
        later = firsts[:, 1:] if done is None else firsts[:, 1:] | done[:, :-1]
        return torch.cat([torch.ones_like(firsts[:, :1]), later], 1)

    def _by_step(self, inputs: Tensor, stored: Tensor, starts: Tensor) -> Tensor:
        """Run over ``[rows, time]`` with fixed shapes, which needs no look at the data."""
        states = self._loop(*self._by_time(inputs, stored, starts))
        return states.transpose(0, 1)[..., : self.hidden_size]

    def _by_time(self, inputs: Tensor, stored: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments of a loop over ``[time, rows]``."""
        inputs, stored, starts = (each.transpose(0, 1) for each in (inputs, stored, starts))
        return self._from_inputs(inputs), stored, starts, *self._state_weights()

    def _loop(self, given: Tensor, stored: Tensor, starts: Tensor, *weights: Tensor) -> Tensor:
        state, states = stored[0], []
        for t, gates in enumerate(given.unbind()):
            state = self._step(gates, torch.where(starts[t], stored[t], state), *weights)
            states.append(state)
        return torch.stack(states)

    def _on_host(self, inputs: Tensor, stored: Tensor, starts: Tensor) -> Tensor:
        """The same, several times as fast, where the data is float32 and may be looked at."""
        raise NotImplementedError

    def _from_inputs(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.cell.weight_ih, self.cell.bias_ih)

    def _state_weights(self) -> tuple[Tensor, Tensor]:
        return self.cell.weight_hh, self.cell.bias_hh

    def _step(self, gates: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
        """Return the next state. It is written out so that it compiles and exports anywhere."""
        raise NotImplementedError


def _check_order(stored: Tensor, written: Tensor, breaks: Tensor) -> None:
    if not (torch.isclose(stored[:, 1:], written[:, :-1], equal_nan=True) | breaks).all():
        raise ValueError(
            'The steps along "time" do not follow each other, so a recurrent network cannot run '
            "over them. Take whole rows or slices of them, or flatten the data to single steps."
        )


class GRUModule(Recurrent):
    """A GRU layer on a TensorDict, whose state an env carries and clears; see ``carry_memory``.

    On a root it takes one step, and writes the new state under ``"next"``. On data with a
    ``"time"`` dimension it runs over that, from the state stored at step 0 and again from each
    episode's first frame, so gradients flow through time.

    Take whole rows, or slices of them, for minibatches. Flattened data has no ``"time"``, so each
    step starts from its stored state and gets only one step's gradient.

    Args:
        in_key, out_key: The input, ``[*batch, input_size]``, and the output.
        state_key: The state. Each module in one env needs a key of its own.
        init_key: The flag of an episode's first frame.

    >>> from pipeline.envs import GymEnv, TransformedEnv
    >>> from pipeline.models import carry_memory
    >>> env, gru = TransformedEnv(GymEnv("CartPole-v1")), GRUModule(4, 8)
    >>> carry_memory(env, gru)
    >>> data = env.rollout(5, lambda root: env.rand_action(gru(root)))
    >>> torch.allclose(gru(data.copy())["features"], data["features"], atol=1e-6)
    True
    """

    _cell_type, _vectors_in_state = nn.GRUCell, 1

    def _step(self, gates: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
        new, old = gates.chunk(3, -1), functional.linear(state, *weights).chunk(3, -1)
        reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        candidate = (new[2] + reset * old[2]).tanh()
        return candidate + keep * (state - candidate)

    def _on_host(self, inputs: Tensor, stored: Tensor, starts: Tensor) -> Tensor:
        states = GRUOverTime.apply(self._loop, *self._by_time(inputs, stored, starts))
        return states.transpose(0, 1)


class LSTMModule(Recurrent):
    """An LSTM layer, used as ``GRUModule`` is. Its state is the output and the cell, end to end."""

    _cell_type, _vectors_in_state = nn.LSTMCell, 2

    def _step(self, gates: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        write, keep, candidate, show = (gates + functional.linear(output, *weights)).chunk(4, -1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        return torch.cat([show.sigmoid() * cell.tanh(), cell], -1)

    def _on_host(self, inputs: Tensor, stored: Tensor, starts: Tensor) -> Tensor:
        """Torch's own loop is quickest, but cannot restart a row.

        So each later episode gets a step before it that leaves a state of zeros: one more input
        is 1 there, and closes all gates. Rows that are then shorter end with such steps.
        """
        restarts = starts[..., 0].numpy().copy()
        restarts[:, 0] = False
        if stored.requires_grad or stored.numpy()[restarts].any():
            return self._by_step(inputs, stored, starts)
        rows, steps = restarts.shape
        times = np.arange(steps) + restarts.cumsum(1)
        places = torch.from_numpy((times * rows + np.arange(rows)[:, None]).ravel())
        sequence = inputs.new_zeros((times.max() + 1) * rows, inputs.shape[-1] + 1)
        sequence[:, -1] = 1
        sequence.index_copy_(0, places, functional.pad(inputs.flatten(0, 1), (0, 1)))
        cell, state = self.cell, [each.contiguous() for each in stored[None, :, 0].chunk(2, -1)]
        closing = functional.pad(cell.weight_ih, (0, 1), value=_CLOSED)
        weights = [closing, cell.weight_hh, cell.bias_ih, cell.bias_hh]
        outputs, last, _ = torch.lstm(
            sequence.unflatten(0, (-1, rows)),
            state,
            weights,
            train=torch.is_grad_enabled(),
            **_ONE_LAYER,
        )
        if np.isnan(last.detach().numpy()).any():  # No gate keeps a NaN from the later episodes.
            return self._by_step(inputs, stored, starts)
        return outputs.flatten(0, 1).index_select(0, places).unflatten(0, (rows, steps))
