"""The layers that a map of inputs can be folded into, and watching what they are given."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.models.recurrent import Recurrent
from pipeline.train.refits.affine import AffineMap, Samples

_MOST_ROWS = 2**16  # A convolution has a sample at each pixel.
# By the module that gets a layer's input, that input at each call.
Inputs = dict[nn.Module, list[Tensor]]


class Layer(NamedTuple):
    """A module whose first step is linear in its input, with the names of what that uses.

    Attributes:
        dim: Of the input's features, from the right. In the weight, they are dimension 1.
    """

    module: nn.Module
    weight_name: str
    bias_name: str
    width_name: str
    dim: int = -1

    @property
    def weight(self) -> nn.Parameter:
        return getattr(self.module, self.weight_name)

    def note_width(self) -> None:
        setattr(self.module, self.width_name, self.weight.shape[1])

    def samples(self, old: list[Tensor], new: list[Tensor]) -> Samples:
        """Return its inputs by sample and feature, without those that are not finite."""
        tables = [[x.movedim(self.dim, -1) for x in calls] for calls in (old, new)]
        if [x.shape[:-1] for x in tables[0]] != [x.shape[:-1] for x in tables[1]]:
            raise ValueError(
                f"A {type(self.module).__name__} got the shape {tuple(old[0].shape[1:])}, and "
                f"would get {tuple(new[0].shape[1:])}. Only its features or channels can change."
            )
        both = [torch.cat([x.reshape(-1, x.shape[-1]) for x in calls]) for calls in tables]
        rows = torch.randperm(len(both[0]))[:_MOST_ROWS]
        both = [table[rows].cpu().double() for table in both]
        is_finite = both[0].isfinite().all(1) & both[1].isfinite().all(1)
        return Samples(both[0][is_finite], both[1][is_finite])

    def fold(self, affine: AffineMap) -> None:
        """Make it give for the new inputs what it gave for the old."""
        weight, bias = self.weight, getattr(self.module, self.bias_name, None)
        by_feature = weight.detach().cpu().double().movedim(1, -1)
        if bias is not None:
            shift = (by_feature @ affine.offset).reshape(len(bias), -1).sum(1)
            replace_data(bias, (bias.detach().cpu().double() + shift).to(bias))
        replace_data(weight, affine.folded(by_feature).movedim(-1, 1).to(weight))
        self.note_width()


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Give a parameter values of any shape, so that whoever holds it need not be told."""
    parameter.grad = None
    # Autograd remembers the old shape for as long as any old loss lives, unless the dtype changes.
    other = torch.float16 if data.dtype == torch.float32 else torch.float32
    parameter.data = data.new_empty(0, dtype=other)
    parameter.data = data.contiguous()


def layers_in(networks: Iterable[nn.Module]) -> dict[nn.Module, Layer]:
    """Return each layer by the module that is called with its input."""
    found: dict[nn.Module, Layer | None] = {}
    for module in nn.ModuleList(networks).modules():
        if isinstance(module, Recurrent):
            found[module.entrance] = _as_layer(module.cell)
        else:
            found.setdefault(module, _as_layer(module))
    return {key: x for key, x in found.items() if x and isinstance(x.weight, nn.Parameter)}


def _as_layer(module: nn.Module) -> Layer | None:
    if isinstance(module, nn.Linear):
        return Layer(module, "weight", "bias", "in_features")
    if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and module.groups == 1:
        return Layer(module, "weight", "bias", "in_channels", -1 - len(module.kernel_size))
    if isinstance(module, nn.RNNCellBase):
        return Layer(module, "weight_ih", "bias_ih", "input_size")
    if isinstance(module, nn.RNNBase) and not module.bidirectional:
        return Layer(module, "weight_ih_l0", "bias_ih_l0", "input_size")
    return None


@contextlib.contextmanager
def recording(
    modules: Iterable[nn.Module], instead: Mapping[nn.Module, list[Tensor]] | None = None
) -> Iterator[Inputs]:
    """Record what each module is called with, and let it go on with what it got ``instead``.

    All layers then give what they gave before an edit. So one pass shows the new input of each,
    and it differs from the old one only where it comes from observations.
    """
    inputs: Inputs = defaultdict(list)

    def note(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (arguments and isinstance(arguments[0], Tensor)):
            return None
        earlier, call = (instead or {}).get(module, []), len(inputs[module])
        inputs[module].append(arguments[0])
        return (earlier[call], *arguments[1:]) if call < len(earlier) else None

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(note))
        yield inputs
