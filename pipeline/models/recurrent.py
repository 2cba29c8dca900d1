"""Recurrent layers whose state is episode state, and which learn through time."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional

from pipeline import limits
from pipeline.arguments import as_count
from pipeline.arrays.values import can_read_freely
from pipeline.envs.policies import check_carried
from pipeline.keys import DONE, NEXT, TIME, Key, as_key, join
from pipeline.specs import Unbounded
from pipeline.transforms import TensorDictPrimer

# Padding episodes to one length pays until it makes the data this many times as large.
_MOST_PADDING = 8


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
            state = self._step(self._from_inputs(inputs), stored)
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
        over_time = self._by_episode if can_look else self._by_step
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
        state, states = stored[:, 0], []
        for t, gates in enumerate(self._from_inputs(inputs).unbind(1)):
            state = self._step(gates, torch.where(starts[:, t], stored[:, t], state))
            states.append(state)
        return torch.stack(states, 1)[..., : self.hidden_size]

    def _by_episode(self, inputs: Tensor, stored: Tensor, starts: Tensor) -> Tensor:
        """The same through torch's own loop, several times as fast: each episode is a sequence."""
        episode = starts.flatten().cumsum(0) - 1
        first_steps = starts.flatten().nonzero()[:, 0]
        time = torch.arange(len(episode)) - first_steps[episode]
        length, count = int(time.max()) + 1, len(first_steps)
        if length * count > _MOST_PADDING * len(episode):
            return self._by_step(inputs, stored, starts)
        places = time * count + episode
        padded = inputs.new_zeros(length * count, inputs.shape[-1])
        padded = padded.index_copy(0, places, inputs.flatten(0, 1)).unflatten(0, (length, count))
        cell = self.cell
        weights = [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]
        outputs = self._sequences(padded, stored[starts[..., 0]].unsqueeze(0), weights)
        return outputs.flatten(0, 1).index_select(0, places).unflatten(0, starts.shape[:2])

    def _from_inputs(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.cell.weight_ih, self.cell.bias_ih)

    def _from_output(self, output: Tensor) -> Tensor:
        return functional.linear(output, self.cell.weight_hh, self.cell.bias_hh)

    def _step(self, gates: Tensor, state: Tensor) -> Tensor:
        """Return the next state. It is written out so that it compiles and exports anywhere."""
        raise NotImplementedError

    def _sequences(self, inputs: Tensor, state: Tensor, weights: list[Tensor]) -> Tensor:
        raise NotImplementedError


def _one_layer() -> dict[str, Any]:
    plain = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False}
    return plain | {"batch_first": False, "train": torch.is_grad_enabled()}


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

    def _step(self, gates: Tensor, state: Tensor) -> Tensor:
        new, old = gates.chunk(3, -1), self._from_output(state).chunk(3, -1)
        reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        candidate = (new[2] + reset * old[2]).tanh()
        return candidate + keep * (state - candidate)

    def _sequences(self, inputs: Tensor, state: Tensor, weights: list[Tensor]) -> Tensor:
        return torch.gru(inputs, state, weights, **_one_layer())[0]


class LSTMModule(Recurrent):
    """An LSTM layer, used as ``GRUModule`` is. Its state is the output and the cell, end to end."""

    _cell_type, _vectors_in_state = nn.LSTMCell, 2

    def _step(self, gates: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        write, keep, candidate, show = (gates + self._from_output(output)).chunk(4, -1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        return torch.cat([show.sigmoid() * cell.tanh(), cell], -1)

    def _sequences(self, inputs: Tensor, state: Tensor, weights: list[Tensor]) -> Tensor:
        parts = [part.contiguous() for part in state.chunk(2, -1)]
        return torch.lstm(inputs, parts, weights, **_one_layer())[0]
